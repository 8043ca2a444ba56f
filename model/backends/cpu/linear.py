"""fc6 and fc7. Their inputs are ReLU outputs, and five in six of fc6's are zero, so a sparse product is faster."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from . import matmul
from .memory import allocate_tensor
from .sparse import CSRMatrix, estimate_density

OUTPUTS_PER_BLOCK = 64  # An accumulator of this many floats fits in the registers.
INPUTS_PER_BLOCK = 1344  # This many rows of a weight block fit in the L2 cache.

# With fewer weights or a denser input than these limits, the dense product is as fast.
MIN_SPARSE_WEIGHTS = 2**22
MAX_DENSITY = 0.35
MAX_DENSITY_WITH_ONEDNN = 0.2
MAX_DENSITY_BACKWARD = 0.22
DENSE_COLUMN_FRACTION = 0.25  # A column of the input is dense if it is nonzero in more than this fraction of the rows.

DENSE_COLUMNS_PER_CHUNK = 512


def should_use_sparse_matmul(x: Tensor, weight: Tensor) -> bool:
    """Return whether a sparse product of `x` (N, in_features) and `weight` (in_features, out_features) is faster."""
    if weight.numel() < MIN_SPARSE_WEIGHTS or weight.shape[1] % OUTPUTS_PER_BLOCK != 0 or len(x) == 0:
        return False
    max_density = MAX_DENSITY_WITH_ONEDNN if matmul.should_use_onednn() else MAX_DENSITY
    return estimate_density(x) < max_density


def _view_as_blocks(weight: Tensor) -> Tensor:
    """Return a view of `weight` (in_features, out_features) as (blocks, in_features, OUTPUTS_PER_BLOCK)."""
    return weight.detach().unflatten(1, (-1, OUTPUTS_PER_BLOCK)).transpose(0, 1)


def pack_weight(weight: Tensor) -> Tensor:
    """Return a contiguous copy of `weight` (in_features, out_features) as (blocks, in_features, OUTPUTS_PER_BLOCK)."""
    blocks = _view_as_blocks(weight)
    return allocate_tensor(*blocks.shape).copy_(blocks)


def run_sparse_linear(x: Tensor, weight_blocks: Iterable[Tensor], bias: Tensor) -> Tensor:
    """Return `x @ weight + bias`, (N, out_features), for use without gradients.

    Args:
        x: (N, in_features), mostly zeros.
        weight_blocks: the contiguous blocks of `weight`, as `pack_weight` returns them.
        bias: (out_features,).
    """
    input_blocks = [CSRMatrix.from_dense(block) for block in x.split(INPUTS_PER_BLOCK, 1)]
    block_diagonal = CSRMatrix.from_diagonal_blocks(input_blocks, INPUTS_PER_BLOCK)
    output_blocks = []
    for weight_block in weight_blocks:
        partial_sums = (block_diagonal @ weight_block).view(len(input_blocks), len(x), -1)
        output_blocks.append(partial_sums.sum(0))
    return torch.cat(output_blocks, 1).add_(bias)


class LinearFunction(torch.autograd.Function):
    """`apply(x, weight, bias, skip_zero_inputs)` computes `x @ weight + bias`, for few rows and a large weight."""

    @staticmethod
    @matmul.use_onednn_matmul()
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, skip_zero_inputs: bool) -> Tensor:
        """Return (N, out_features).

        Args:
            ctx: the autograd context.
            x: (N, in_features).
            weight: (in_features, out_features).
            bias: (out_features,).
            skip_zero_inputs: allow a gradient of zero where `x` is zero, because a preceding ReLU discards it there.
        """
        ctx.skip_zero_inputs = skip_zero_inputs
        ctx.save_for_backward(x, weight)
        if not should_use_sparse_matmul(x, weight):
            return torch.addmm(bias, x, weight)
        # A block is used only once, so it is packed immediately before its use, into a buffer that stays in the cache.
        blocks = _view_as_blocks(weight)
        buffer = allocate_tensor(*blocks.shape[1:])
        return run_sparse_linear(x, (buffer.copy_(block) for block in blocks), bias)

    @staticmethod
    @matmul.use_onednn_matmul()
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, Tensor, Tensor, None]:
        """Return the gradients of `x`, `weight` and `bias` for `grad_output` (N, out_features)."""
        x, weight = ctx.saved_tensors
        grad_output = grad_output.contiguous()
        grad_weight = allocate_tensor(*weight.shape)
        grad_bias = grad_output.sum(0)

        if not should_use_sparse_matmul(x, weight) or estimate_density(x) > MAX_DENSITY_BACKWARD:
            torch.mm(x.T, grad_output, out=grad_weight)
            return (weight @ grad_output.T).T, grad_weight, grad_bias, None

        x_transposed = CSRMatrix.from_dense(x).transpose(len(weight))
        grad_output_blocks = grad_output.split(OUTPUTS_PER_BLOCK, 1)
        grad_weight_blocks = grad_weight.split(OUTPUTS_PER_BLOCK, 1)
        for grad_output_block, grad_weight_block in zip(grad_output_blocks, grad_weight_blocks, strict=True):
            grad_weight_block.copy_(x_transposed @ grad_output_block.contiguous())

        if not ctx.needs_input_grad[0]:
            grad_x = None
        elif ctx.skip_zero_inputs:
            grad_x = _compute_sparse_input_gradient(x_transposed, weight, grad_output)
        else:
            grad_x = (weight @ grad_output.T).T
        return grad_x, grad_weight, grad_bias, None


def _compute_sparse_input_gradient(x_transposed: CSRMatrix, weight: Tensor, grad_output: Tensor) -> Tensor:
    """Return (N, in_features), which equals `grad_output @ weight.T` at least where `x` is nonzero.

    A few columns of `x` contain many of its nonzero values. Those columns use a dense product.

    Args:
        x_transposed: (in_features, N).
        weight: (in_features, out_features).
        grad_output: (N, out_features).
    """
    row_count = len(grad_output)
    grad_x = allocate_tensor(row_count, len(weight)).zero_()

    is_dense_column = x_transposed.get_row_lengths() > DENSE_COLUMN_FRACTION * row_count
    for column_indices in is_dense_column.nonzero()[:, 0].split(DENSE_COLUMNS_PER_CHUNK):
        weight_rows = allocate_tensor(len(column_indices), weight.shape[1])
        torch.index_select(weight, 0, column_indices, out=weight_rows)
        grad_x[:, column_indices] = (weight_rows @ grad_output.T).T

    remainder = x_transposed.mask_rows(~is_dense_column)
    grad_x[remainder.col_indices, remainder.get_row_indices()] = remainder.sampled_matmul(weight, grad_output)
    return grad_x
