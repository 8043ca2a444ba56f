"""The user's runs and their visdom environments, so that each run has one name and the dashboard finds all of them.

The registry is a directory with one file per environment, which contains the path of its run directory.
"""

import os
import re
from contextlib import suppress
from pathlib import Path

from ....config import TrainConfig
from ...files import iterate_numbered_paths

MAX_NAME_LENGTH = 60  # in characters, of up to 4 bytes each in a file name


def _get_registry_directory() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "frcnn", "runs")


def _has_run(directory: Path) -> bool:
    return os.path.isfile(directory / "config.json")


def list_registered_runs() -> dict[str, Path]:
    """Return the run directories that still exist, by environment name."""
    runs = {}
    for entry_path in _get_registry_directory().glob("*"):
        with suppress(OSError):
            runs[entry_path.name] = Path(os.fsdecode(entry_path.read_bytes()))
    return {name: directory for name, directory in runs.items() if directory.is_absolute() and _has_run(directory)}


def _make_environment_name(directory: Path, env: str | None) -> str:
    """Return `env` unless it is the default; else the path of `directory` in runs/ or the working directory.

    visdom hides a name with `_` in a group, splits it at `+`, and puts it into URLs and HTML unescaped. So all
    characters but letters, digits and periods become hyphens.
    """
    if env in (None, TrainConfig.env):
        roots = [root for root in (Path("runs").resolve(), Path.cwd()) if root in directory.parents]
        env = str(directory.relative_to(roots[0])) if roots else directory.name
    return re.sub(r"(?:[^\w.]|_)+", "-", env)[-MAX_NAME_LENGTH:].strip("-.") or "run"


def register_run(directory: Path, env: str | None) -> str:
    """Return the environment of the run in `directory`: its existing one, or else a new one that no other run has.

    Args:
        directory: the run directory, which has its config.json.
        env: the run's --env if --out was passed too, and otherwise None, since the directory is named after it.
    """
    directory = directory.resolve()
    runs = list_registered_runs()
    if existing_names := [name for name, run_directory in runs.items() if run_directory == directory]:
        return existing_names[0]
    preferred_name = _make_environment_name(directory, env)
    with suppress(OSError):  # Without a writable home directory, the run is not registered.
        _get_registry_directory().mkdir(mode=0o700, parents=True, exist_ok=True)
        for entry_path in iterate_numbered_paths(_get_registry_directory() / preferred_name):
            with suppress(FileNotFoundError):
                registered_path = os.fsdecode(entry_path.read_bytes())  # It is empty while a process writes it.
                if registered_path and not _has_run(Path(registered_path)):
                    entry_path.unlink()
            with suppress(FileExistsError), entry_path.open("xb") as file:
                file.write(os.fsencode(directory))
                return entry_path.name
    return preferred_name
