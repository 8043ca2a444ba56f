"""The output directories of the commands other than `train`. A command replaces only its own earlier files.

A command keeps three hidden entries in the directory:

- `.frcnn-<command>.lock` is an exclusive lock, held while the command runs.
- `.frcnn-<command>.staging/` receives the new files, so that a failure leaves the earlier ones unchanged.
- `.frcnn-<command>.manifest` lists the name and checksum of each file that the command wrote. The files of the
  directory are looked up in it. Its names are never opened, so they cannot refer to a path outside the directory.
"""

import json
import os
import shutil
import zlib
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Literal

from ..data.readers.file_index import normalize_unicode
from ..options import InputError
from .files import encode_json, iterate_numbered_paths, open_atomic, replace_file, try_lock
from .output_signatures import has_output_signature

type CommandName = Literal["eval", "predict", "explain", "check", "compare"]

DEFAULT_DIRECTORIES = {"predict": "predictions", "explain": "explained", "check": "checked", "compare": "compared"}
DATASET_DIRECTORY_NAME = "dataset"  # of `predict --save_labels`, which is numbered and never replaced
HIDDEN_NAME_PREFIX = ".frcnn-"
TRAINED_IMAGES_SUFFIX = ".trained_images"  # of a hidden output; see evaluation/trained_images_file.py
MATCHES_SUFFIX = ".matches"  # of another; see evaluation/bootstrap.py
CHECKSUM_BLOCK_BYTES = 2**20


def _compute_checksum(path: Path) -> str:
    """Return the length and the CRC-32 of the file at `path`."""
    crc = 0
    with path.open("rb") as file:
        while block := file.read(CHECKSUM_BLOCK_BYTES):
            crc = zlib.crc32(block, crc)
        return f"{file.tell()}:{crc:08x}"


def _normalize_name(name: str) -> str:
    """Return a key that is equal for all names that a case-insensitive file system maps to one file."""
    return normalize_unicode(name).casefold()


def _get_file_identity(path: str | Path) -> tuple[int, int] | None:
    """Return the device and inode of `path`, following symbolic links, or None if it does not exist."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino


class StagedOutput:
    """The files of one command in one directory. Write them to `staging_directory`, then call `commit`."""

    def __init__(self, command_name: CommandName, directory: Path) -> None:
        """Compute the paths. Use `open_output`, which also locks and validates `directory`."""
        self.command_name = command_name
        self.directory = directory
        self.staging_directory = directory / f"{HIDDEN_NAME_PREFIX}{command_name}.staging"
        self.lock_path = self.staging_directory.with_suffix(".lock")
        self.has_started_commit = False
        self._manifest_path = self.staging_directory.with_suffix(".manifest")
        self._kept_identities: set[tuple[int, int]] = set()

    def keep_files(self, paths: Iterable[str | Path]) -> None:
        """Prevent `commit` from deleting or overwriting `paths`, even if they are earlier output."""
        self._kept_identities.update(filter(None, map(_get_file_identity, paths)))

    def _is_kept(self, name: str) -> bool:
        return _get_file_identity(self.directory / name) in self._kept_identities

    def _read_manifest(self) -> dict[str, list[str]] | None:
        """Return the checksums by normalized file name, or None if the manifest is missing or corrupt."""
        checksums_by_name: dict[str, list[str]] = {}
        try:
            for name, checksum in json.loads(self._manifest_path.read_bytes())["files"]:
                checksums_by_name.setdefault(_normalize_name(name), []).append(checksum)
        except (OSError, ValueError, TypeError, KeyError, RecursionError):
            return None
        return checksums_by_name

    def _write_manifest(self, entries: Iterable[tuple[str, str]]) -> None:
        with open_atomic(self._manifest_path) as file:
            file.write(encode_json({"files": sorted(set(entries))}) + b"\n")

    def find_earlier_files(self) -> dict[str, str]:
        """Return the checksums, by name, of the files that the command wrote and that were not modified since."""
        manifest = self._read_manifest()
        with os.scandir(self.directory) as entries:
            paths = [self.directory / entry.name for entry in entries if entry.is_file(follow_symlinks=False)]
        checksums = {}
        for path in paths:
            with suppress(OSError):  # An unreadable file counts as foreign.
                if manifest is None:
                    is_own_hidden_file = path.stem == self.staging_directory.stem
                    is_hidden_output = is_own_hidden_file and path.suffix in (TRAINED_IMAGES_SUFFIX, MATCHES_SUFFIX)
                    if is_hidden_output or has_output_signature(self.command_name, path):
                        checksums[path.name] = _compute_checksum(path)
                elif expected_checksums := manifest.get(_normalize_name(path.name)):
                    checksum = _compute_checksum(path)
                    if checksum in expected_checksums:
                        checksums[path.name] = checksum
        return checksums

    def find_conflicts(self, file_names: Iterable[str], earlier_names: Collection[str]) -> list[str]:
        """Return the `file_names` that exist in the directory, and are kept or are not among `earlier_names`."""
        replaceable_identities = {_get_file_identity(self.directory / name) for name in earlier_names}
        replaceable_identities -= self._kept_identities
        paths = (self.directory / name for name in file_names)
        return [
            path.name
            for path in paths
            if path.is_symlink() or (path.exists() and _get_file_identity(path) not in replaceable_identities)
        ]

    def check_conflicts(self, file_names: Iterable[str], earlier_names: Collection[str]) -> None:
        """Raise `InputError` if `find_conflicts` finds any."""
        conflicts = self.find_conflicts(file_names, earlier_names)
        if not conflicts:
            return
        is_input = self._is_kept(conflicts[0])
        reason = "is its input" if is_input else "it did not write, or which was modified since"
        others = f" (and {len(conflicts) - 1} more)" if len(conflicts) > 1 else ""
        raise InputError(
            f"--out={self.directory}: {self.command_name} would overwrite {self.directory / conflicts[0]}{others}, "
            f"which {reason}. Choose another --out, or move the file"
        )

    def commit(self) -> None:
        """Replace all earlier files of the command, except the kept ones, by the files in `staging_directory`."""
        new_files = {path.name: _compute_checksum(path) for path in self.staging_directory.iterdir()}
        earlier_files = self.find_earlier_files()
        self.has_started_commit = True
        try:
            self.check_conflicts(new_files, earlier_files)  # Another program may have written since `open_output`.
        except InputError as error:
            raise InputError(f"{error}. The new output is in {self.staging_directory} until the next run") from None
        kept_files = {name: checksum for name, checksum in earlier_files.items() if self._is_kept(name)}

        # While both versions are listed, the next run recognizes every file, wherever this process is killed.
        self._write_manifest([*earlier_files.items(), *new_files.items()])
        for name in earlier_files.keys() - new_files.keys() - kept_files.keys():
            (self.directory / name).unlink(missing_ok=True)
        for name in new_files:
            replace_file(self.staging_directory / name, self.directory / name)
        self._write_manifest([*kept_files.items(), *new_files.items()])
        self.staging_directory.rmdir()


def _lock_default_directory(command_name: CommandName, file_names: Collection[str], stack: ExitStack) -> StagedOutput:
    """Return the output in the first unused one of the numbered default directories, locked until `stack` closes."""

    def is_unused(output: StagedOutput) -> bool:
        if not output.directory.is_dir():
            return not os.path.lexists(output.directory)
        return not output.find_conflicts(file_names, ()) and not output.find_earlier_files()

    for directory in iterate_numbered_paths(Path(DEFAULT_DIRECTORIES[command_name])):
        output = StagedOutput(command_name, directory)
        with ExitStack() as attempt:
            # The second check finds files that another process committed just before the lock was acquired.
            if is_unused(output) and try_lock(output.lock_path, attempt, wait=False) and is_unused(output):
                stack.push(attempt.pop_all())
                break
    return output


@contextmanager
def open_output(
    command_name: CommandName, out: str | None, file_names: Collection[str], input_paths: Iterable[str | Path] = ()
) -> Iterator[StagedOutput]:
    """Lock and validate an output directory, and yield its `StagedOutput`. Without `commit`, no visible file changes.

    Args:
        command_name: the command that writes the files.
        out: the value of `--out`. None selects the first unused one of `predictions`, `predictions-2` and so on, or
            of the command's other `DEFAULT_DIRECTORIES` entry.
        file_names: all files that the command may write.
        input_paths: files that must be neither deleted nor overwritten.

    Raises:
        InputError: if `out` is not writable, if another process is running the same command in it, or if one of
            `file_names` would overwrite an input or a file that the command did not write.
    """
    with ExitStack() as stack:
        if out is None:
            output = _lock_default_directory(command_name, file_names, stack)
        else:
            output = StagedOutput(command_name, Path(out).expanduser())
            if not try_lock(output.lock_path, stack, wait=True):
                raise InputError(
                    f"--out={out}: another {command_name} is writing to this directory; wait, or choose another --out"
                )
            output.keep_files(input_paths)
            output.check_conflicts(file_names, output.find_earlier_files())
        shutil.rmtree(output.staging_directory, ignore_errors=True)  # A killed process leaves it.
        output.staging_directory.mkdir()
        try:
            yield output
        finally:
            if not output.has_started_commit:  # After a failed commit, it has the only copy of the new files.
                shutil.rmtree(output.staging_directory, ignore_errors=True)
