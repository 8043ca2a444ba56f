"""Layers without gradients as one oneDNN call each. A convolution includes a residual addition and a ReLU.

The weight is kept in oneDNN's blocked layout, and the output is written once instead of in three passes. These are the
operators that `torch.compile` uses for a frozen model.
"""

import math

import torch
from torch import Tensor, nn

from .conv import needs_grad, scale_filters
from .matmul import should_use_onednn
from .weight_cache import WeightCache

# A smaller linear layer gains nothing, and a second copy of a larger one would cost too much memory.
PACKED_LINEAR_WEIGHT_COUNTS = range(2**22, 2**24)  # VGG16's fc6 and fc7 are larger.


def should_use_onednn_layer(*tensors: Tensor | None) -> bool:
    """Return whether PyTorch has oneDNN, and none of `tensors`, the operands of a layer, needs a gradient."""
    has_onednn = torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled)
    return has_onednn and not needs_grad(*(tensor for tensor in tensors if tensor is not None))


def run_fused_conv(
    x: Tensor,
    conv: nn.Conv2d,
    bias: Tensor,
    cache: WeightCache,
    residual: Tensor | None = None,
    use_relu: bool = True,
    scale: Tensor | None = None,
) -> Tensor:
    """Return `relu(conv2d(x, conv.weight, bias) + residual)`, (B, K, h', w'), in channels-last format.

    Args:
        x: (B, C, h, w).
        conv: supplies the weight, and the zero padding, stride, dilation and groups.
        bias: (K,).
        cache: keeps the reordered weight.
        residual: (B, K, h', w'), or None to add nothing.
        use_relu: whether to apply the ReLU.
        scale: (K,) constants that multiply the filters, or None.
    """
    x = x.detach().contiguous(memory_format=torch.channels_last)
    geometry = conv.padding, conv.stride, conv.dilation, conv.groups

    def reorder_weight(weight: Tensor) -> Tensor:
        weight = scale_filters(weight.detach(), scale).contiguous(memory_format=torch.channels_last)
        return torch.ops.mkldnn._reorder_convolution_weight(weight, *geometry, x.shape)

    # The best layout changes only rarely with the input's size, and oneDNN converts a weight that has another one. So
    # sizes within a factor of 4 share a weight.
    size_class = int(math.log(max(1, x.numel() // x.shape[1]), 4))
    variant = geometry, size_class, None if scale is None else scale.numpy().tobytes()
    weight = cache.get_transformed(conv.weight, reorder_weight, variant)
    convolve = torch.ops.mkldnn._convolution_pointwise
    if residual is None:
        return convolve(x, weight, bias.detach(), *geometry, "relu" if use_relu else "none", [], None)
    if residual.shape[2:] == (1, 1):  # torch 2.11 fails on it, because its memory format is ambiguous.
        output = convolve(x, weight, bias.detach(), *geometry, "none", [], None) + residual
        return output.relu_() if use_relu else output
    residual = residual.detach().contiguous(memory_format=torch.channels_last)
    return convolve.binary(
        x, residual, weight, bias.detach(), *geometry, "add", None, "relu" if use_relu else None, [], None
    )


def should_use_packed_linear(x: Tensor, weight: Tensor, bias: Tensor) -> bool:
    """Return whether `run_packed_linear` can take `x`, `weight` and `bias`, and is faster. With only AVX2, MKL is."""
    is_faster = should_use_onednn() and weight.numel() in PACKED_LINEAR_WEIGHT_COUNTS and len(x) > 0
    return is_faster and should_use_onednn_layer(x, weight, bias)


def run_packed_linear(x: Tensor, weight: Tensor, bias: Tensor, cache: WeightCache) -> Tensor:
    """Return `x @ weight + bias`, for `x` (N, in_features). `cache` keeps the reordered `weight` (in_features, K)."""

    def reorder_weight(weight: Tensor) -> Tensor:
        return torch.ops.mkldnn._reorder_linear_weight(weight.detach().T.contiguous(), len(x))

    packed_weight = cache.get_transformed(weight, reorder_weight, len(x))
    return torch.ops.mkldnn._linear_pointwise(x.detach(), packed_weight, bias.detach(), "none", [], "")
