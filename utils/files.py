"""Atomic file writes, JSON encoding, and the creation, numbering and locking of directories."""

import itertools
import json
import os
import re
import secrets
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

from ..options import InputError

if sys.platform != "win32":
    import fcntl

# On Windows, replacing a file fails while another process, such as `eval`, has it open.
REPLACE_RETRY_COUNT = 60 if os.name == "nt" else 0
REPLACE_RETRY_DELAY_SECONDS = 0.5
LOCK_TIMEOUT_SECONDS = 8  # A killed process holds its lock until the system has freed its memory.


def replace_file(source: Path, destination: Path) -> None:
    """Rename `source` to `destination`, retrying up to `REPLACE_RETRY_COUNT` times after a `PermissionError`."""
    for _ in range(REPLACE_RETRY_COUNT):
        try:
            os.replace(source, destination)
        except PermissionError:
            time.sleep(REPLACE_RETRY_DELAY_SECONDS)
        else:
            return
    os.replace(source, destination)


def _try_lock_descriptor(descriptor: int) -> bool:
    """Lock an open file until it is closed. Return False if another writer holds the lock.

    Windows needs no lock, because it does not delete an open file.
    """
    if sys.platform != "win32":
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:  # Any other error means that the file system has no locks.
            return not isinstance(error, BlockingIOError)
    return True


def _remove_orphaned_temporary_files(path: Path) -> None:
    """Delete the temporary files of `path` that killed processes left. Those of running writers are locked."""
    name_pattern = re.compile(re.escape(f".{path.name}.") + r"[0-9a-f]{8}\.partial")
    for temporary_path in path.parent.glob(".*.partial"):
        if name_pattern.fullmatch(temporary_path.name):
            with suppress(OSError), temporary_path.open("r+b") as file:
                if _try_lock_descriptor(file.fileno()):
                    if sys.platform == "win32":
                        file.close()
                    temporary_path.unlink()


def _create_temporary_file(path: Path) -> tuple[Path, BinaryIO]:
    """Create and lock a hidden file with a unique name beside `path`. Return its path and the open file."""
    while True:
        temporary_path = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
        file = temporary_path.open("xb")
        # Until it is locked, another writer can mistake the file for an orphan and delete it.
        if _try_lock_descriptor(file.fileno()) and temporary_path.exists():
            return temporary_path, file
        file.close()


@contextmanager
def open_atomic(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary binary file that replaces `path` after the context exits normally and the data is on disk.

    Concurrent writers have separate temporary files, so `path` receives the complete content of the last to finish.

    Raises:
        InputError: if an `OSError` occurs. After any exception, `path` is unchanged.
    """
    temporary_path = None
    try:
        _remove_orphaned_temporary_files(path)
        temporary_path, file = _create_temporary_file(path)
        with file:
            yield file
            file.flush()
            os.fsync(file.fileno())
            if sys.platform == "win32":  # Windows cannot rename an open file. Elsewhere, closing releases the lock.
                file.close()
            replace_file(temporary_path, path)
    except (OSError, RuntimeError) as error:
        # torch.save raises a RuntimeError whose context is the OSError.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        message = f"{path}: it could not be written: {cause.strerror}"
        if path.is_file():
            message += "; the previous file is intact"
        raise InputError(message) from None
    finally:
        if temporary_path:
            temporary_path.unlink(missing_ok=True)


def encode_json(value: object, indent: int | None = None) -> bytes:
    """Return `value` as UTF-8 JSON. Lone surrogates, which undecodable file names contain, are escaped."""
    text = json.dumps(value, indent=indent, ensure_ascii=False, allow_nan=False)
    return text.encode(errors="backslashreplace")


def write_json(path: Path, value: object) -> None:
    """Write `value` atomically to `path` as indented JSON."""
    with open_atomic(path) as file:
        file.write(encode_json(value, indent=2) + b"\n")


def create_output_directory(path: str | Path) -> Path:
    """Create the directory `path`, the value of `--out`, and return it with `~` expanded.

    Call this before any long computation, so that an unwritable `path` raises `InputError` early.
    """
    output_directory = Path(path).expanduser()
    try:
        output_directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        reason = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise InputError(f"--out={path}: cannot create the directory: {reason}") from None
    if not os.access(output_directory, os.W_OK):
        raise InputError(f"--out={path}: the directory is not writable")
    return output_directory


def iterate_numbered_paths(base: Path) -> Iterator[Path]:
    """Yield `base`, `base-2`, `base-3` and so on."""
    yield base
    named_base = base.resolve() if base.name in ("", "..") else base
    for number in itertools.count(2):
        yield named_base.with_name(f"{named_base.name}-{number}")


def try_lock(lock_path: Path, stack: ExitStack, wait: bool) -> bool:
    """Create the directory of `lock_path`, and hold that lock until `stack` closes or the process ends.

    Returns:
        False if the lock has another holder: immediately, or with `wait`, after `LOCK_TIMEOUT_SECONDS`.
    """
    create_output_directory(lock_path.parent)
    try:
        stack.enter_context(FileLock(lock_path, timeout=LOCK_TIMEOUT_SECONDS if wait else 0))
    except Timeout:
        return False
    return True


def require_file(path: Path) -> None:
    """Raise `InputError` unless `path` is a regular file."""
    if not path.is_file():
        reason = "not a regular file" if path.exists() else "no such file"
        raise InputError(f"{path}: {reason}")
