"""A directory of tensors by key, with a size limit. Several processes can share it, and any of them can be killed."""

import logging
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

import safetensors.torch
from torch import Tensor

from ..options import InputError
from .files import open_atomic

logger = logging.getLogger(__name__)

FILE_SUFFIX = ".features"
MIN_FREE_DISK_BYTES = 4 * 10**9  # left for the checkpoints
SCANS_PER_CAPACITY = 20  # A process measures the directory each time that it has written 1/20 of the limit.


class FeatureStore:
    """When it is full, the least recently used entries are deleted, except those used since it was opened.

    Training reads its images cyclically, so deleting those would turn every read into a miss.
    """

    def __init__(self, directory: Path, max_bytes: int) -> None:
        """Open `directory`, which is created on the first write, with a limit of `max_bytes`."""
        self.directory = directory
        self.max_bytes = max_bytes
        self._opening_time = time.time()
        self._remaining_bytes = 0  # what may be written before the next scan
        self._is_writable = True

    def _get_path(self, key: str) -> Path:
        return self.directory / key[:2] / f"{key}{FILE_SUFFIX}"

    def read_tensors(self, key: str) -> dict[str, Tensor] | None:
        """Return the entry for the hexadecimal `key`, or None if it is missing or corrupt."""
        path = self._get_path(key)
        try:
            tensors = safetensors.torch.load(path.read_bytes())
        except (OSError, safetensors.SafetensorError):
            return None
        with suppress(OSError):
            os.utime(path)
        return tensors

    def _list_files(self) -> list[tuple[float, int, Path]]:
        """Return the time of last use, the size and the path of each entry and of each temporary file, oldest first."""
        files = []
        for path in self.directory.glob(f"??/*{FILE_SUFFIX}*"):
            with suppress(FileNotFoundError):  # Another process has deleted it.
                status = path.stat()
                files.append((status.st_mtime, status.st_size, path))
        return sorted(files)

    def _reserve_space(self, byte_count: int) -> int:
        """Delete old entries until `byte_count` bytes are available, and return the available bytes up to that."""
        self.directory.mkdir(parents=True, exist_ok=True)
        files = self._list_files()
        free_disk_bytes = shutil.disk_usage(self.directory).free - MIN_FREE_DISK_BYTES
        available_bytes = min(self.max_bytes - sum(size for _, size, _ in files), free_disk_bytes)
        for last_use_time, size, path in files:
            if available_bytes >= byte_count or last_use_time >= self._opening_time:
                break
            path.unlink(missing_ok=True)
            available_bytes += size
        return min(available_bytes, byte_count)

    def _stop_writing(self, cause: str) -> None:
        self._is_writable = False
        logger.warning(f"the feature cache in {self.directory} {cause}, so further features are recomputed each time")

    def write_tensors(self, key: str, tensors: dict[str, Tensor]) -> None:
        """Store `tensors` under `key` if there is space. A failure is a warning, since they can be recomputed."""
        if not self._is_writable:
            return
        content = safetensors.torch.save(tensors)
        path = self._get_path(key)
        try:
            if len(content) > self._remaining_bytes:
                self._remaining_bytes = self._reserve_space(max(len(content), self.max_bytes // SCANS_PER_CAPACITY))
            if len(content) > self._remaining_bytes:
                self._stop_writing("has reached --feature_cache_gb, or its disk is nearly full")
                return
            path.parent.mkdir(exist_ok=True)
            with open_atomic(path) as file:
                file.write(content)
            self._remaining_bytes -= len(content)
        except (OSError, InputError) as error:
            self._stop_writing(f"is not writable ({error})")
