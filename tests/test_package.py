import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from support import ROOT, TINY_OPTIONS, find_free_port, format_flags


def test_every_package_is_listed_for_the_wheel():
    listed_packages = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    package_paths = [
        path.parent.relative_to(ROOT)
        for directory_name in ("data", "model", "utils")
        for path in (ROOT / directory_name).rglob("__init__.py")
    ]
    assert set(listed_packages) == {"frcnn", *(".".join(["frcnn", *path.parts]) for path in package_paths)}


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "git URL"])
def test_installed_package_has_one_top_level_name_and_trains(dataset_directory, origin):
    excluded = {".git", ".venv", "runs", "datasets", "build"}
    shutil.copytree(ROOT, "source", ignore=lambda directory, _: excluded if Path(directory) == ROOT else ())
    uv = [sys.executable, "-m", "uv", "--quiet"]
    if origin == "wheel":
        subprocess.run([*uv, "build", "--wheel", f"--python={sys.executable}", "--out-dir=.", "source"], check=True)
        (requirement,) = Path().resolve().glob("frcnn-*.whl")
    else:
        git = ["git", "-C", "source", "-c", "user.name=test", "-c", "user.email=test@localhost"]
        for arguments in (["init", "-q"], ["add", "."], ["commit", "-q", "-m", "Add the source"]):
            subprocess.run([*git, *arguments], check=True)
        requirement = f"git+{Path('source').resolve().as_uri()}"
    install = [*uv, "pip", "install", "--no-deps", f"--python={sys.executable}", "--target=site", requirement]
    subprocess.run(install, check=True)
    assert {path.name.split("-")[0] for path in Path("site").glob("[!.]*")} == {"frcnn", "bin"}
    assert Path("site/frcnn/weights/voc.pt").is_file()
    script = shutil.which("frcnn", path="site/bin")
    command = [
        script,
        "train",
        *format_flags(**TINY_OPTIONS, voc_data_dir=dataset_directory, max_steps=2, port=find_free_port()),
    ]
    subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": "site"})
    assert Path("runs/faster-rcnn/model.pt").is_file()
