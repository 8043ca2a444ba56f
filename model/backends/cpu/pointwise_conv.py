"""A 1 x 1 convolution as a matrix product on a channels-last map, fused with a residual addition and a ReLU."""

from typing import Any

import torch
from torch import Tensor

from .matmul import use_onednn_matmul
from .memory import allocate_tensor
from .winograd import permute_to_nhwc


def _flatten_pixels(x: Tensor) -> Tensor:
    """Return `x` (B, channels, h, w) as (B * h * w, channels). A channels-last `x` is not copied."""
    return permute_to_nhwc(x).flatten(0, 2)


class PointwiseConvFunction(torch.autograd.Function):
    """`apply(x, weight, bias, residual, use_relu)` computes `conv2d(x, weight, bias) + residual`, and any ReLU."""

    @staticmethod
    @use_onednn_matmul()
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor | None, use_relu: bool) -> Tensor:
        """Return (B, K, h, w), in channels-last format.

        Args:
            ctx: the autograd context.
            x: (B, C, h, w).
            weight: (K, C).
            bias: (K,).
            residual: (B, K, h, w), or None to add nothing.
            use_relu: whether to apply the ReLU.
        """
        batch_size, _, height, width = x.shape
        output = allocate_tensor(batch_size, height, width, len(weight))
        output_rows = output.flatten(0, 2)
        if residual is None:
            torch.addmm(bias, _flatten_pixels(x), weight.T, out=output_rows)
        else:
            torch.add(_flatten_pixels(residual), bias, out=output_rows)
            output_rows.addmm_(_flatten_pixels(x), weight.T)
        if use_relu:
            output.relu_()
        output = output.permute(0, 3, 1, 2).detach()  # Autograd forbids in-place changes to a function's view.
        ctx.save_for_backward(x, weight, output if use_relu else None)
        return output

    @staticmethod
    @use_onednn_matmul()
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradients of `x`, `weight`, `bias` and `residual` for `grad_output` (B, K, h, w)."""
        x, weight, relu_output = ctx.saved_tensors
        needs_grad_x, needs_grad_weight, needs_grad_bias, needs_grad_residual, _ = ctx.needs_input_grad
        grad_sum = permute_to_nhwc(grad_output)  # the gradient before the ReLU
        if relu_output is not None:
            buffer = allocate_tensor(*grad_sum.shape)
            grad_sum = torch.ops.aten.threshold_backward(grad_sum, permute_to_nhwc(relu_output), 0, grad_input=buffer)
        grad_rows = grad_sum.flatten(0, 2)

        grad_x = None
        if needs_grad_x:
            grad_x = allocate_tensor(*grad_sum.shape[:3], x.shape[1])
            torch.mm(grad_rows, weight, out=grad_x.flatten(0, 2))
            grad_x = grad_x.permute(0, 3, 1, 2)
        grad_weight = grad_rows.T @ _flatten_pixels(x) if needs_grad_weight else None
        grad_bias = grad_rows.sum(0) if needs_grad_bias else None
        grad_residual = grad_sum.permute(0, 3, 1, 2) if needs_grad_residual else None
        return grad_x, grad_weight, grad_bias, grad_residual, None
