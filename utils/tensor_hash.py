"""Hashing of tensors, for the feature cache's keys and for compact checkpoints."""

import hashlib

import torch
from torch import Tensor


def hash_tensor(digest: "hashlib._Hash", tensor: Tensor) -> None:
    """Add the shape, dtype and values of `tensor` to `digest`. Compact checkpoints store the result."""

    digest.update(f"{tuple(tensor.shape)} {tensor.dtype}".encode())
    digest.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
