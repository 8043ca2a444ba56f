"""Reading tensors from an untrusted file. No code in it is ever run."""

import pickle
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from ...options import InputError
from ..files import require_file
from .legacy import load_legacy_checkpoint

# The reference stores its best mAP as a NumPy scalar, under either of the names that NumPy has had for them.
_SCALAR_CONSTRUCTOR = np.float64(0).__reduce__()[0]  # the function that unpickles a NumPy scalar
_NUMPY_SCALARS: list[Any] = [
    *((_SCALAR_CONSTRUCTOR, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
    np.dtype,
    *(type(np.dtype(kind)) for kind in (np.float64, np.float32, np.int64)),
]


def _load_torch_file(path: Path) -> Any:
    """Load either format of `torch.save`. Only the zip format reaches `torch.load`, on every torch version."""
    with path.open("rb") as file:
        header = file.read(512)
        if header.startswith(b"PK\x03\x04"):
            with torch.serialization.safe_globals(_NUMPY_SCALARS), warnings.catch_warnings(action="ignore"):
                return torch.load(path, map_location="cpu", weights_only=True)
        if header[257:].startswith((b"ustar\0", b"ustar  \0")):
            raise InputError(
                f"{path}: it is a tar archive. Extract the checkpoint from it; "
                "the tar format of torch 0.1 is not supported"
            )
        file.seek(0)
        return load_legacy_checkpoint(file)


def read_tensor_file(path: Path) -> dict[str, Any]:
    """Return the dict in `path`, a safetensors file or one that `torch.save` wrote."""
    require_file(path)
    if path.stat().st_size == 0:
        raise InputError(f"{path}: it is empty (0 bytes); its download or copy was probably truncated")
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        content = _load_torch_file(path)
    except PermissionError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except pickle.UnpicklingError:
        raise InputError(f"{path}: it is not a checkpoint, or it contains code, which is never run") from None
    except (InputError, MemoryError):
        raise
    except Exception:  # torch.load raises many exception types for a corrupt file.
        raise InputError(f"{path}: it is truncated, corrupt or not a checkpoint") from None
    if not isinstance(content, dict):
        raise InputError(f"{path}: it is not a checkpoint: it contains a {type(content).__name__}")
    return content
