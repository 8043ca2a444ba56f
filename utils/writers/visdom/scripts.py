"""The JavaScript and CSS dependencies of visdom's web client.

visdom downloads them from CDNs. This module prefers npm, which also works with a registry mirror.
"""

import logging
import os
import re
import shutil
import subprocess
import tarfile
import tempfile
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

from filelock import FileLock

from ....options import InputError

logger = logging.getLogger(__name__)

# npm package, at the version that visdom 0.3 requests -> {path in the package: path in visdom's static directory}
NPM_PACKAGES = {
    "layout-bin-packer@1.4.0": {"dist/layout-bin-packer.js": "js/layout_bin_packer.js"},
    "plotly.js-dist-min@3.7.0": {"plotly.min.js": "js/plotly-plotly.min.js"},
    "react-grid-layout@2.2.3": {"css/styles.css": "css/react-grid-layout-styles.css"},
    "react-resizable@3.1.3": {"css/styles.css": "css/react-resizable-styles.css"},
}
CDN_URL = "https://unpkg.com"
CDN_TIMEOUT_SECONDS = 15


def _download_from_npm(npm_executable: str, static_directory: Path) -> None:
    """Download `NPM_PACKAGES` and extract the listed files into `static_directory`."""
    with tempfile.TemporaryDirectory() as download_directory:
        npm_options = ["--ignore-scripts", "--fetch-retries=0", "--fetch-timeout=60000"]
        command = [npm_executable, "pack", *npm_options, *NPM_PACKAGES]
        process = subprocess.run(command, cwd=download_directory, capture_output=True, text=True, errors="replace")
        if process.returncode != 0:
            raise OSError(f"npm failed: {' '.join(process.stderr.splitlines()[:3])}")
        for package, static_paths in NPM_PACKAGES.items():
            archive_path = Path(download_directory, f"{package.replace('@', '-')}.tgz")
            with tarfile.open(archive_path) as archive:
                for member_path, static_path in static_paths.items():
                    member_file = archive.extractfile(f"package/{member_path}")
                    assert member_file is not None
                    destination = static_directory / static_path
                    destination.parent.mkdir(exist_ok=True)
                    destination.write_bytes(member_file.read())


def _download_from_cdn(static_directory: Path) -> None:
    """Download the files of `NPM_PACKAGES` into `static_directory`.

    visdom's own downloader also requests MathJax, which no pane uses, and has no timeout.
    """
    for package, static_paths in NPM_PACKAGES.items():
        for member_path, static_path in static_paths.items():
            with urlopen(f"{CDN_URL}/{package}/{member_path}", timeout=CDN_TIMEOUT_SECONDS) as response:
                (static_directory / static_path).write_bytes(response.read())


def _download_scripts(static_directory: Path) -> None:
    """Download the files of `NPM_PACKAGES` into `static_directory`, or raise `OSError` or `HTTPException`."""
    if npm_executable := shutil.which("npm"):
        _download_from_npm(npm_executable, static_directory)
    else:
        _download_from_cdn(static_directory)


def _create_script_stubs(static_directory: Path) -> None:
    """Create empty files for the other scripts in index.html. They render formulas and graphs, which no pane uses."""
    index_html = (static_directory / "index.html").read_text("utf-8")
    for static_path in re.findall(r"static_url\(.(js/[^'\"]+)", index_html):
        script_path = static_directory / static_path
        script_path.parent.mkdir(parents=True, exist_ok=True)
        script_path.touch()


def get_cache_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "frcnn")


def prepare_static_directory() -> Path:
    """Return a cached copy of visdom's static directory that includes the scripts, creating it on first use."""
    import visdom

    cache_directory = get_cache_directory() / f"visdom-{visdom.__version__}"
    static_directory = cache_directory / "static"
    completion_marker = cache_directory / "complete"
    cache_directory.mkdir(parents=True, exist_ok=True)
    with FileLock(cache_directory / "lock"):
        if completion_marker.exists():
            return static_directory
        logger.info(f"Downloading the dashboard's scripts to the cache directory {cache_directory}")
        shutil.copytree(Path(visdom.__file__).with_name("static"), static_directory, dirs_exist_ok=True)
        try:
            _download_scripts(static_directory)
        except (OSError, HTTPException) as error:
            raise InputError(
                f"cannot download the dashboard's scripts ({str(error)[:200]}). They are npm packages: install npm "
                f"and configure a reachable registry, or copy {cache_directory} from another machine"
            ) from None
        _create_script_stubs(static_directory)
        completion_marker.touch()
    return static_directory
