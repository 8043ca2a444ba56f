"""Dispatches each operation to a CUDA kernel, or to the plain backend if a module is not what the kernel implements."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
import triton
from torch import Tensor, nn

from ...structures import ImageBatch, zero_padding
from ..base import Backend
from ..module_checks import is_standard_conv_block, is_standard_linear
from .activation import BiasReLUFunction, run_epilogue
from .graphs import CUDAGraphCache
from .nms import nms


def _supports_triton(x: Tensor) -> bool:
    """Return whether the kernels can read `x`. Triton's interpreter runs them on CPU tensors."""
    return x.is_cuda or triton.knobs.runtime.interpret


class _MixedPrecisionLinear(torch.autograd.Function):
    """A 16-bit `x @ weight + bias` that writes the weight gradient in float32, so that it needs no separate cast."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        """Return (N, out) for 16-bit `x` (N, in), and float32 `weight` (in, out) and `bias` (out,)."""
        weight = weight.to(x.dtype)
        ctx.save_for_backward(x, weight)
        return torch.addmm(bias.to(x.dtype), x, weight)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the gradients of `x`, `weight` and `bias` for `grad_output` (N, out)."""
        x, weight = ctx.saved_tensors
        grad_weight = torch.mm(x.T, grad_output, torch.float32)
        return grad_output @ weight.T, grad_weight, grad_output.sum(0, dtype=torch.float32)


class CUDABackend(Backend):
    """`Backend` documents the arguments. No copy of a weight is kept, so any change to one takes effect."""

    def __init__(self) -> None:
        self._graph_cache = CUDAGraphCache()

    def run_conv_block(
        self, x: Tensor, conv: nn.Module, activation: nn.Module, pool: nn.Module | None, valid_sizes: Tensor | None
    ) -> Tensor:
        if not (_supports_triton(x) and is_standard_conv_block(conv, activation, pool)):
            return super().run_conv_block(x, conv, activation, pool, valid_sizes)
        assert conv.bias is not None
        x = F.conv2d(x, conv.weight, padding=1)
        if not (torch.is_grad_enabled() and (x.requires_grad or conv.bias.requires_grad)):
            return run_epilogue(x, conv.bias, valid_sizes, pool is not None)
        if pool is not None:
            return zero_padding(pool(BiasReLUFunction.apply(x, conv.bias, None)), valid_sizes)
        return BiasReLUFunction.apply(x, conv.bias, valid_sizes)

    def run_linear_block(self, x: Tensor, linear: nn.Module, activation: nn.Module) -> Tensor:
        if not (x.is_cuda and torch.is_autocast_enabled("cuda") and is_standard_linear(linear)):
            return super().run_linear_block(x, linear, activation)
        x = x.to(torch.get_autocast_dtype("cuda"))
        return activation(_MixedPrecisionLinear.apply(x, linear.weight, linear.bias))

    def nms(self, boxes: Tensor, iou_threshold: float, max_keep: int) -> Tensor:
        if not _supports_triton(boxes):
            return super().nms(boxes, iou_threshold, max_keep)
        return nms(boxes, iou_threshold, max_keep)

    def run_graphed[Result](
        self, model: nn.Module, function: Callable[[ImageBatch], Result], images: ImageBatch
    ) -> Result:
        # A graph has no autograd history, and would outlive the weight copies in autocast's cache.
        if not images.tensor.is_cuda or torch.is_grad_enabled() or torch.is_autocast_cache_enabled():
            return function(images)
        return self._graph_cache.run(model, function, images)

    def free_memory(self) -> None:
        self._graph_cache.clear()
