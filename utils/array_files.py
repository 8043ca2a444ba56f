"""Files of named NumPy arrays, in the .npz format."""

import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .files import open_atomic


def write_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    """Write `arrays` atomically to `path`."""
    with open_atomic(path) as file:
        np.savez(file, **arrays)


def read_arrays(path: Path, names: Sequence[str]) -> list[np.ndarray] | None:
    """Return the arrays with `names` in `path`, or None if the file is missing or corrupt. It runs no code."""
    try:
        with path.open("rb") as file, np.load(file) as arrays:
            return [arrays[name] for name in names]
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error):
        return None
