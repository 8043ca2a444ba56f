"""An arena allocator for large temporary tensors.

Memory that is newly mapped by the operating system costs a page fault and a zero fill for every page. A training step
allocates more than a gigabyte, and torch unmaps a large block as soon as it is freed.
"""

import math
import threading
import weakref
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

MIN_ALLOCATION_BYTES = 2**22  # malloc already reuses smaller blocks.
ARENA_BYTES = 2**31  # Only the pages that have been written occupy physical memory.
MAX_MALLOC_REUSE_BYTES = 31 * 2**20  # just below the limit of glibc's dynamic mmap threshold
ALIGNMENT_BYTES = 64  # Constant, because the rounding of BLAS can depend on the alignment.


class _Allocation(NamedTuple):
    start: int  # byte offset in the arena
    stop: int
    array_reference: weakref.ref[np.ndarray]  # expires with the last tensor that uses the memory


def _align_up(offset: int) -> int:
    """Return the smallest multiple of `ALIGNMENT_BYTES` that is at least `offset`."""
    return math.ceil(offset / ALIGNMENT_BYTES) * ALIGNMENT_BYTES


class _Arena:
    """A contiguous buffer with first-fit allocation."""

    def __init__(self, byte_count: int) -> None:
        """Reserve `byte_count` bytes, aligned to `ALIGNMENT_BYTES`."""
        # glibc keeps freed memory for reuse in proportion to the largest block that has been freed. Without this one,
        # the results of torch's own operations on a small image are unmapped and faulted in again in every call.
        np.empty(MAX_MALLOC_REUSE_BYTES, np.uint8)
        unaligned_buffer = np.empty(byte_count + ALIGNMENT_BYTES, np.uint8)  # NumPy requests huge pages.
        start = -unaligned_buffer.ctypes.data % ALIGNMENT_BYTES
        self.buffer = unaligned_buffer[start : start + byte_count]
        self.allocations: list[_Allocation] = []  # sorted by offset

    def allocate(self, byte_count: int) -> np.ndarray | None:
        """Return `byte_count` bytes of the first free range that is large enough, or None if there is none."""
        self.allocations = [allocation for allocation in self.allocations if allocation.array_reference() is not None]
        free_starts = [0, *(_align_up(allocation.stop) for allocation in self.allocations)]
        free_stops = [*(allocation.start for allocation in self.allocations), len(self.buffer)]
        for index, (start, free_stop) in enumerate(zip(free_starts, free_stops, strict=True)):
            stop = start + byte_count
            if stop <= free_stop:
                array = self.buffer[start:stop]
                self.allocations.insert(index, _Allocation(start, stop, weakref.ref(array)))
                return array
        return None


_arenas: list[_Arena] = []
_lock = threading.RLock()  # Reentrant: garbage collection can finalize a backend, which calls `release_arenas`.


def _allocate_bytes(byte_count: int) -> np.ndarray:
    """Return `byte_count` bytes from the first arena that has enough free space, or from a new arena."""
    with _lock:
        for arena in _arenas:
            array = arena.allocate(byte_count)
            if array is not None:
                return array
        arena = _Arena(max(ARENA_BYTES, 2 * byte_count))
        _arenas.append(arena)
        array = arena.allocate(byte_count)
        assert array is not None
        return array


def allocate_tensor(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Return an uninitialized CPU tensor of `shape` and `dtype`, as `torch.empty` does."""
    byte_count = math.prod(shape) * dtype.itemsize
    if byte_count < MIN_ALLOCATION_BYTES:
        return torch.empty(shape, dtype=dtype)
    return torch.from_numpy(_allocate_bytes(byte_count)).view(dtype).view(shape).detach()


def release_arenas() -> None:
    """Drop all arenas. The memory of an arena is unmapped once no tensor uses it."""
    with _lock:
        _arenas.clear()
