"""The 3 x 3 convolution with a fused ReLU: its autograd function, and its dispatch with and without gradients."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import sparse_conv, winograd
from .memory import allocate_tensor
from .sparse import estimate_density
from .weight_cache import WeightCache

MAX_SPARSE_GRADIENT_DENSITY = 0.1  # Above this, the Winograd backward pass is faster than the sparse one.
# Below these sizes, PyTorch's convolution is as fast.
MIN_WINOGRAD_CHANNELS = 64
MIN_WINOGRAD_PIXELS = 100


class ConvFunction(torch.autograd.Function):
    """`apply(x, weight, bias, tile_size, use_relu)` computes `conv2d(x, weight, bias, padding=1)`, and any ReLU."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, tile_size: int, use_relu: bool) -> Tensor:
        """Return (B, K, h, w). `tile_size` is Winograd's, and `run_winograd_conv` documents the other arguments."""
        filters = winograd.transform_filters(weight, tile_size)
        output = winograd.run_conv(x, filters, bias, tile_size, use_relu=use_relu)
        ctx.save_for_backward(x, weight, filters, output if use_relu else None)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, Tensor, Tensor, None, None]:
        """Return the gradients of `x`, `weight` and `bias` for `grad_output` (B, K, h, w)."""
        x, weight, filters, relu_output = ctx.saved_tensors
        x = winograd.permute_to_nhwc(x)
        grad_conv = winograd.permute_to_nhwc(grad_output)  # the gradient before the ReLU
        if relu_output is not None:
            relu_output = winograd.permute_to_nhwc(relu_output)
            buffer = allocate_tensor(*grad_conv.shape)
            grad_conv = torch.ops.aten.threshold_backward(grad_conv, relu_output, 0, grad_input=buffer)

        needs_grad_x = ctx.needs_input_grad[0]
        if estimate_density(grad_conv) < MAX_SPARSE_GRADIENT_DENSITY:
            grad_x, grad_taps = sparse_conv.compute_gradients(x, weight, grad_conv, needs_grad_x)
        else:
            grad_x, grad_taps = winograd.compute_gradients(x, filters, grad_conv, needs_grad_x)

        if grad_x is not None:
            grad_x = grad_x.permute(0, 3, 1, 2)
        grad_weight = grad_taps.unflatten(0, (3, 3)).permute(2, 3, 0, 1)
        grad_bias = grad_conv.sum((0, 1, 2))
        return grad_x, grad_weight, grad_bias, None, None


def needs_grad(*tensors: Tensor) -> bool:
    """Return whether autograd records an operation on `tensors`."""
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def scale_filters(weight: Tensor, scale: Tensor | None) -> Tensor:
    """Return `weight` (K, C, rows, columns) with each filter multiplied by its `scale` (K,), unless that is None."""
    return weight if scale is None else weight * scale[:, None, None, None]


def should_use_winograd(x: Tensor) -> bool:
    """Return whether `x` (B, C, h, w) is large enough for `run_winograd_conv` to be faster than PyTorch."""
    return x.shape[1] >= MIN_WINOGRAD_CHANNELS and x.shape[2:].numel() >= MIN_WINOGRAD_PIXELS


def run_winograd_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    cache: WeightCache,
    use_relu: bool = True,
    use_max_pool: bool = False,
    scale: Tensor | None = None,
) -> Tensor:
    """Return `relu(conv2d(x, weight, bias, padding=1))`, (B, K, h, w).

    Args:
        x: (B, C, h, w).
        weight: (K, C, 3, 3).
        bias: (K,).
        cache: keeps the transformed weight if no gradient is needed.
        use_relu: whether to apply the ReLU.
        use_max_pool: also apply `max_pool2d(2)`.
        scale: (K,) constants that multiply the filters, or None.
    """
    requires_grad = needs_grad(x, weight, bias)
    tile_size = winograd.select_tile_size(x.shape[2:].numel(), x.shape[1], requires_grad)
    if requires_grad:
        x = ConvFunction.apply(x, scale_filters(weight, scale), bias, tile_size, use_relu)
        return F.max_pool2d(x, 2) if use_max_pool else x

    def transform_weight(weight: Tensor) -> Tensor:
        # The product is faster with the output channels innermost.
        return winograd.transform_filters(scale_filters(weight, scale).transpose(0, 1), tile_size).mT

    variant = tile_size, None if scale is None else scale.numpy().tobytes()
    filters = cache.get_transformed(weight, transform_weight, variant)
    return winograd.run_conv(x, filters, bias, tile_size, use_max_pool, use_relu)
