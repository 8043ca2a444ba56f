"""Finding, creating and locking run directories."""

import json
import logging
import os
import re
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from ...config import TrainConfig
from ...options import InputError
from ..checkpoint.format import FORMAT_1_OPTIONS
from ..files import create_output_directory, iterate_numbered_paths, try_lock

logger = logging.getLogger(__name__)

RUN_FILE_NAMES = ("config.json", "metrics.jsonl", "curves.png", "last.pt", "best.pt", "model.pt")
LOCK_FILE_NAME = ".lock"
# These keys distinguish a run's files, in every format, from another program's files with the same names.
CONFIG_KEYS = {"format", "env", "voc_data_dir", "rpn_sigma"}
LOG_RECORD_KEYS = ({"step", "rpn_loc_loss", "images_per_second"}, {"step", "lr", "skipped"}, {"after_step", "map_area"})
MAX_LOG_LINE_BYTES = 2**20


def get_matches_path(run_directory: Path, role: str) -> Path:
    """Return the file in `run_directory` with the `ImageMatches` of the last evaluation of `role`, "val" or "test"."""
    return run_directory / f".frcnn-train.{role}-matches"


def _get_requested_directory(config: TrainConfig) -> Path:
    return Path(config.out).expanduser() if config.out else Path("runs", config.env)


def _find_run_files(directory: Path) -> list[str]:
    """Return the `RUN_FILE_NAMES` that exist in `directory`, whichever program wrote them."""
    return [name for name in RUN_FILE_NAMES if os.path.lexists(directory / name)]


def _find_unused_directory(base: Path) -> Path:
    """Return the first of `base`, `base-2`, `base-3` and so on that has no file that a run would overwrite."""
    return next(path for path in iterate_numbered_paths(base) if not _find_run_files(path))


def create_demo_directory(base: str) -> Path:
    """Return the first of `base`, `base-2` and so on without a run or a `data` subdirectory, and create the latter."""
    for directory in iterate_numbered_paths(Path(base).expanduser()):
        if not _find_run_files(directory):
            with suppress(FileExistsError):  # Of concurrent calls, only one creates the subdirectory.
                (create_output_directory(directory) / "data").mkdir()
                break
    return directory


def create_run_directory(config: TrainConfig, stack: ExitStack) -> Path:
    """Return a directory for `config` with no file that a run would overwrite, locked until `stack` closes."""
    requested_directory = _get_requested_directory(config)
    for directory in iterate_numbered_paths(requested_directory):
        if _find_run_files(directory):
            continue
        with ExitStack() as attempt:
            # The second check finds a run that another process wrote just before the lock was acquired.
            if try_lock(directory / LOCK_FILE_NAME, attempt, wait=False) and not _find_run_files(directory):
                stack.push(attempt.pop_all())
                break
    if directory != requested_directory:
        content = " and ".join(_find_foreign_files(requested_directory)) or "a run"
        logger.info(f"{requested_directory} already contains {content}, so this run uses {directory}")
    return directory


def read_run_options(directory: Path) -> dict[str, Any]:
    """Return the options in the config.json of `directory`, or {} if it is missing, corrupt or not a run's."""
    try:
        options = dict(json.loads((directory / "config.json").read_bytes()))
    except (OSError, ValueError, TypeError, RecursionError):
        return {}
    if not options.keys() >= CONFIG_KEYS:
        return {}
    if options.pop("format") == 1:
        options |= FORMAT_1_OPTIONS
    return options


def _is_run_log(path: Path, has_run_config: bool) -> bool:
    """Return whether a run wrote the metrics.jsonl at `path`. `has_run_config` decides if its first line is corrupt."""
    try:
        with path.open("rb") as file:
            record = json.loads(file.readline(MAX_LOG_LINE_BYTES))
    except (OSError, ValueError, RecursionError):
        return has_run_config
    return isinstance(record, dict) and any(record.keys() >= keys for keys in LOG_RECORD_KEYS)


def _find_foreign_files(directory: Path) -> list[str]:
    """Return the names of the non-empty files in `directory` that a run would overwrite, and that no run wrote."""
    has_run_config = bool(read_run_options(directory))
    has_run_log = _is_run_log(directory / "metrics.jsonl", has_run_config)
    # A run writes curves.png after the other two, and never starts in a directory that already has one.
    is_own = {"config.json": has_run_config, "metrics.jsonl": has_run_log, "curves.png": has_run_config or has_run_log}
    paths = [directory / name for name in is_own if not is_own[name]]
    return [path.name for path in paths if path.exists() and path.stat().st_size > 0]


def _find_newest_run(base: Path, env: str) -> Path | None:
    """Return the run of `env` that started last, among `base` and its numbered siblings."""
    name_pattern = re.compile(re.escape(env) + r"(-\d+)?")
    candidates = [path for path in base.parent.glob("*") if name_pattern.fullmatch(path.name)]
    runs = [path for path in candidates if read_run_options(path).get("env") == env]
    return max(runs, key=lambda path: (path / "config.json").stat().st_mtime_ns, default=None)


def lock_run_to_resume(config: TrainConfig, stack: ExitStack) -> Path:
    """Return `config.out`, or the newest run of `config.env`, locked until `stack` closes. It may be empty."""
    directory = _get_requested_directory(config)
    if not config.out:
        directory = _find_newest_run(directory, config.env) or _find_unused_directory(directory)
    if foreign_names := _find_foreign_files(directory):
        raise InputError(
            f"--out={directory}: training would overwrite {' and '.join(foreign_names)}, which no run wrote. "
            "Choose another --out, or move the file(s)"
        )
    if not try_lock(directory / LOCK_FILE_NAME, stack, wait=True):
        raise InputError(f"{directory}: another run is writing to this directory; stop it, or choose another --out")
    has_final_weights = any((directory / name).exists() for name in ("model.pt", "best.pt"))
    if has_final_weights and not (directory / "last.pt").exists():
        raise InputError(f"{directory}: its run has no last.pt to resume from; --load_path starts from its weights")
    return directory
