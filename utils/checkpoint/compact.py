"""Compact checkpoints: the trained weights in float16, and a hash in place of the frozen pretrained ones."""

import hashlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...model.backbones.base import get_backbone_class
from ...options import InputError
from ..tensor_hash import hash_tensor
from .conversion import convert_state_dict
from .format import Checkpoint
from .pretrained import HUB_FILE_NAME, fetch_hub_weights
from .tensor_files import read_tensor_file

OMITTED_WEIGHTS_KEY = "omitted_weights"
OFFLINE_ADVICE = (
    "To work offline, copy ~/.cache/huggingface from a machine that has opened this checkpoint, or write a "
    "self-contained one there with Detector.load(path).save('full.pt')."
)


def _load_hub_tensors(backbone: str, revision: str | None = None) -> tuple[dict[str, Tensor], Path]:
    """Return the pretrained tensors of `--backbone=backbone` at `revision`, by the model's names, and their file."""
    pretrained = get_backbone_class(backbone).get_pretrained_config(backbone)
    if pretrained is None or pretrained.hub_id is None:
        raise InputError(f"--backbone={backbone} has no weights on the hub, so its checkpoints cannot be compact")
    path = fetch_hub_weights(pretrained.hub_id, OFFLINE_ADVICE, revision)
    return convert_state_dict(read_tensor_file(path), pretrained.key_map), path


def _compute_sha256(tensors: dict[str, Tensor]) -> str:
    """Return the hash of the names and values of `tensors`, which does not depend on the format of their file."""
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(name.encode())
        hash_tensor(digest, tensors[name])
    return digest.hexdigest()


def _convert_floats(tensor: Any, dtype: torch.dtype) -> Any:
    """Return `tensor` in `dtype` if it is a floating-point tensor. A state dict may also hold other values."""
    return tensor.to(dtype) if isinstance(tensor, Tensor) and tensor.is_floating_point() else tensor


def save_compact_checkpoint(checkpoint: Checkpoint, path: Path) -> None:
    """Write `checkpoint` to `path` in float16, without the tensors that equal the backbone's weights on the hub."""
    hub_tensors, hub_path = _load_hub_tensors(checkpoint.model_config.backbone)
    omitted_tensors = {
        name: tensor
        for name, tensor in hub_tensors.items()
        if name in checkpoint.state_dict and torch.equal(tensor, checkpoint.state_dict[name].cpu())
    }
    stored_tensors = {}
    for name, tensor in checkpoint.state_dict.items():
        if name in omitted_tensors:
            continue
        stored_tensors[name] = _convert_floats(tensor, torch.float16)
        if isinstance(tensor, Tensor) and stored_tensors[name].isinf().any():
            raise InputError(f"{path}: {name} exceeds the range of float16; pass compact=False")
    revision = hub_path.parent.name  # The cache has a directory for each commit.
    omitted_weights = {
        "names": sorted(omitted_tensors),
        "sha256": _compute_sha256(omitted_tensors),
        "revision": revision,
    }
    replace(checkpoint, state_dict=stored_tensors).save(path, {OMITTED_WEIGHTS_KEY: omitted_weights})


def _load_omitted_tensors(backbone: str, omitted_weights: dict[str, Any]) -> dict[str, Tensor]:
    """Return the tensors of `--backbone=backbone` that `omitted_weights` describes."""
    for revision in (None, omitted_weights["revision"]):  # The newest weights are usually unchanged, and cached.
        hub_tensors, hub_path = _load_hub_tensors(backbone, revision)
        tensors = {name: hub_tensors[name] for name in omitted_weights["names"] if name in hub_tensors}
        if _compute_sha256(tensors) == omitted_weights["sha256"]:
            return tensors
    raise InputError(
        f"it was trained with other backbone weights (SHA-256 {omitted_weights['sha256']}) than those in "
        f"{hub_path}. Delete that repository's directory from the cache to download {HUB_FILE_NAME} again"
    )


def expand_compact_checkpoint(checkpoint: Checkpoint, omitted_weights: dict[str, Any]) -> Checkpoint:
    """Return `checkpoint` in float32, with the tensors that `omitted_weights`, its entry of that name, describes."""
    state_dict = {name: _convert_floats(tensor, torch.float32) for name, tensor in checkpoint.state_dict.items()}
    if omitted_weights["names"]:
        state_dict |= _load_omitted_tensors(checkpoint.model_config.backbone, omitted_weights)
    return replace(checkpoint, state_dict=state_dict)
