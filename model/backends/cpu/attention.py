"""Attention as matrix products, which oneDNN can run. PyTorch's fused kernel uses MKL on AMD's processors."""

import torch
from torch import Tensor

from .matmul import use_onednn_matmul

MAX_SCORES_PER_CHUNK = 2**21  # Bounds the memory, which would be quadratic in the number of tokens.


@use_onednn_matmul()
def compute_attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Return `Backend.compute_attention`, one head at a time. That method documents the arguments."""
    token_count, channel_count = queries.shape[2:]
    queries_per_chunk = max(1, MAX_SCORES_PER_CHUNK // token_count)
    heads = (tensor.flatten(0, 1).contiguous() for tensor in (queries * channel_count**-0.5, keys, values))
    outputs = []
    for head_queries, head_keys, head_values in zip(*heads, strict=True):
        for chunk in head_queries.split(queries_per_chunk):
            outputs.append((chunk @ head_keys.T).softmax(1) @ head_values)
    return torch.cat(outputs).view(queries.shape)
