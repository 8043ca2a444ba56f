"""A convolution's epilogue in one pass over memory: bias, ReLU, max pooling, and zeros in the padding."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

PIXELS_PER_PROGRAM = 32
CHANNELS_PER_PROGRAM = 64


@triton.jit(do_not_specialize=["pixel_count", "height", "width"])
def _compute_epilogue(
    x: tl.tensor, bias: tl.tensor, valid_sizes: tl.tensor, output: tl.tensor,
    pixel_count: tl.tensor, height: tl.tensor, width: tl.tensor, channel_count: tl.tensor,
    POOL_SIZE: tl.constexpr, BLOCK_PIXELS: tl.constexpr, BLOCK_CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    """Write a block of `output` (`pixel_count`, `channel_count`) from `x` (B, `height`, `width`, `channel_count`).

    `bias` and `valid_sizes` are as in `run_epilogue`. A block is `BLOCK_PIXELS` x `BLOCK_CHANNELS`, and `POOL_SIZE` is
    the side of the pooling window, or 1 for no pooling.
    """
    pixel = tl.program_id(0) * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS)[:, None]
    channel = tl.program_id(1) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)[None, :]
    output_width = width // POOL_SIZE
    output_height = height // POOL_SIZE
    column = pixel % output_width
    row = pixel // output_width % output_height
    image = pixel // output_width // output_height
    in_bounds = (pixel < pixel_count) & (channel < channel_count)

    window_pixel = (image * height + row * POOL_SIZE) * width + column * POOL_SIZE
    window = x + window_pixel.to(tl.int64) * channel_count + channel
    value = tl.load(window, in_bounds).to(tl.float32)
    for index in tl.static_range(1, POOL_SIZE * POOL_SIZE):
        offset = (index // POOL_SIZE * width + index % POOL_SIZE) * channel_count
        value = tl.maximum(value, tl.load(window + offset, in_bounds).to(tl.float32), tl.PropagateNan.ALL)
    value = tl.maximum(value + tl.load(bias + channel, channel < channel_count), 0.0, tl.PropagateNan.ALL)

    if valid_sizes is not None:
        valid_width = tl.load(valid_sizes + 2 * image, pixel < pixel_count)
        valid_height = tl.load(valid_sizes + 2 * image + 1, pixel < pixel_count)
        value = tl.where((column < valid_width) & (row < valid_height), value, 0.0)
    tl.store(output + pixel.to(tl.int64) * channel_count + channel, value, in_bounds)


def run_epilogue(x: Tensor, bias: Tensor, valid_sizes: Tensor | None, use_max_pool: bool = False) -> Tensor:
    """Return `relu(x + bias)`, channels-last, without autograd history.

    Args:
        x: (B, channels, h, w).
        bias: (channels,).
        valid_sizes: (B, 2) columns and rows that each image covers in the result, or None. The rest is zero.
        use_max_pool: also apply 2 x 2 max pooling.
    """
    batch_size, channel_count, height, width = x.shape
    pool_size = 2 if use_max_pool else 1
    x = x.permute(0, 2, 3, 1).contiguous()
    valid_sizes = None if valid_sizes is None else valid_sizes.contiguous()
    output = x.new_empty(batch_size, height // pool_size, width // pool_size, channel_count)
    pixel_count = output.shape[:3].numel()
    grid = triton.cdiv(pixel_count, PIXELS_PER_PROGRAM), triton.cdiv(channel_count, CHANNELS_PER_PROGRAM)
    with torch.cuda.device_of(x):
        _compute_epilogue[grid](
            x, bias.contiguous(), valid_sizes, output, pixel_count, height, width, channel_count,
            pool_size, PIXELS_PER_PROGRAM, CHANNELS_PER_PROGRAM,
        )  # fmt: skip
    return output.permute(0, 3, 1, 2)


class BiasReLUFunction(torch.autograd.Function):
    """`run_epilogue` without pooling, for autograd. The gradient is zero wherever the output is zero."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor, valid_sizes: Tensor | None) -> Tensor:
        """Return `run_epilogue(x, bias, valid_sizes)`, which documents the arguments."""
        output = run_epilogue(x, bias, valid_sizes)
        ctx.save_for_backward(output)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor, None]:
        """Return the gradients of `x` and `bias` for `grad_output` (B, channels, h, w)."""
        (output,) = ctx.saved_tensors
        grad_x = torch.ops.aten.threshold_backward(grad_output, output, 0)
        return grad_x, grad_x.sum((0, 2, 3), dtype=torch.float32), None
