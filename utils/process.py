"""Process-wide tuning. Only the command line applies it; the Python API leaves its caller's process unchanged."""

import ctypes
import platform

M_TRIM_THRESHOLD = -1  # from glibc's malloc.h
M_MMAP_THRESHOLD = -3


def configure_malloc() -> None:
    """Make glibc's malloc keep up to 256 MB of freed memory, which avoids page faults for torch's temporaries."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 2**25)
        libc.mallopt(M_TRIM_THRESHOLD, 2**28)
