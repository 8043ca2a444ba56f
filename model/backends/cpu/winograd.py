"""A 3 x 3 convolution and any ReLU by Winograd's algorithm, which needs a third to a fifth of the multiplications.

An image is processed in strips of whole tile rows. A strip stays in the cache from the input transform, through one
batched matrix product, to the ReLU and the pooling. The backward pass applies the transposes of the same transforms.
In the shapes, C and K are the input and output channels, and n is `tile_size + 2`.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .matmul import use_onednn_matmul
from .memory import allocate_tensor
from .tiles import AxisTiling, get_filter_transform, transform_filters_adjoint, transform_tiles, transform_tiles_adjoint

MAX_TILES_PER_STRIP = 240
MIN_TILES_PER_STRIP = 120  # Fewer tiles do not amortize reading the filters.
VALUES_PER_STRIP = 40_000  # Tiles times channels. malloc returns larger blocks to the operating system.


class _Strip(NamedTuple):
    input_rows: slice  # the output rows, and one more on either side
    output_rows: slice
    input_tilings: tuple[AxisTiling, AxisTiling]  # vertical, horizontal
    output_tilings: tuple[AxisTiling, AxisTiling]


def _iterate_strips(height: int, width: int, out_channels: int, tile_size: int) -> Iterator[_Strip]:
    """Yield the strips of an output of `height` x `width` x `out_channels`, in tiles of `tile_size`."""
    tile_row_count = math.ceil(height / tile_size)
    tile_column_count = math.ceil(width / tile_size)
    tiles_per_strip = min(MAX_TILES_PER_STRIP, max(MIN_TILES_PER_STRIP, VALUES_PER_STRIP // out_channels))
    strip_count = max(1, round(tile_row_count * tile_column_count / tiles_per_strip))
    rows_per_strip = tile_size * math.ceil(tile_row_count / strip_count)
    rows_per_strip = math.lcm(rows_per_strip, 2)  # A pooling window must not span two strips.

    for top in range(0, height, rows_per_strip):
        bottom = min(top + rows_per_strip, height)
        input_top = max(top - 1, 0)
        input_bottom = min(bottom + 1, height)
        strip_tile_row_count = math.ceil((bottom - top) / tile_size)
        yield _Strip(
            input_rows=slice(input_top, input_bottom),
            output_rows=slice(top, bottom),
            input_tilings=(
                AxisTiling(input_bottom - input_top, strip_tile_row_count, start=top - 1 - input_top),
                AxisTiling(width, tile_column_count, start=-1),
            ),
            output_tilings=(
                AxisTiling(bottom - top, strip_tile_row_count, start=0),
                AxisTiling(width, tile_column_count, start=0),
            ),
        )


def permute_to_nhwc(x: Tensor) -> Tensor:
    """Return `x` (B, C, h, w) as a contiguous (B, h, w, C) tensor. A channels-last `x` is not copied."""
    return x.permute(0, 2, 3, 1).contiguous()


def select_tile_size(pixel_count: int, channel_count: int, needs_grad: bool) -> int:
    """Return the tile size for an input of `pixel_count` pixels and `channel_count` channels.

    Larger tiles save more arithmetic, but have larger filters to read and, if `needs_grad`, to transform in every step.
    """
    if needs_grad and pixel_count < channel_count * 1.5:
        return 3
    min_pixels_per_channel = 12 if needs_grad else 8
    return 6 if pixel_count >= channel_count * min_pixels_per_channel else 4


def transform_filters(weight: Tensor, tile_size: int) -> Tensor:
    """Return the coefficients (n * n, K, C) of `weight` (K, C, 3, 3) for `tile_size`."""
    out_channels, in_channels = weight.shape[:2]
    taps = weight.detach().permute(2, 3, 0, 1).reshape(9, -1)
    filters = allocate_tensor((tile_size + 2) ** 2, out_channels * in_channels)
    torch.mm(get_filter_transform(tile_size), taps, out=filters)
    return filters.view(-1, out_channels, in_channels)


def _max_pool_strip(pixels: Tensor) -> Tensor:
    """Return the 2 x 2 max pooling (h // 2, w // 2, K) of `pixels` (h, w, K)."""
    height, width, _ = pixels.shape
    pixels = pixels[: height // 2 * 2, : width // 2 * 2]
    row_maxima = torch.maximum(pixels[::2], pixels[1::2])
    return torch.maximum(row_maxima[:, ::2], row_maxima[:, 1::2])


@use_onednn_matmul()
def run_conv(
    x: Tensor, filters: Tensor, bias: Tensor, tile_size: int, use_max_pool: bool = False, use_relu: bool = True
) -> Tensor:
    """Return `relu(conv2d(x, weight, bias, padding=1))`, in channels-last format. No gradient is recorded.

    Args:
        x: (B, C, h, w).
        filters: (n * n, K, C), from `transform_filters(weight, tile_size)`.
        bias: (K,).
        tile_size: 3, 4 or 6 output pixels per side.
        use_max_pool: also apply `max_pool2d(2)`.
        use_relu: whether to apply the ReLU.
    """
    batch_size, _, height, width = x.shape
    out_channels = len(bias)
    stride = 2 if use_max_pool else 1
    output = allocate_tensor(batch_size, height // stride, width // stride, out_channels)
    for image, image_output in zip(permute_to_nhwc(x.detach()), output, strict=True):
        for strip in _iterate_strips(height, width, out_channels, tile_size):
            tiles = transform_tiles(image[strip.input_rows], tile_size, "input", *strip.input_tilings)
            products = torch.bmm(tiles, filters.mT, out=allocate_tensor(*tiles.shape[:2], out_channels))
            pixels = transform_tiles_adjoint(products, tile_size, "output", *strip.output_tilings)
            if use_max_pool:  # The bias and the ReLU are monotonic, so they can follow the pooling.
                pixels = _max_pool_strip(pixels)
            strip_output = image_output[strip.output_rows.start // stride : strip.output_rows.stop // stride]
            torch.add(pixels, bias.detach(), out=strip_output)
            if use_relu:
                strip_output.relu_()
    return output.permute(0, 3, 1, 2)


@use_onednn_matmul()
def compute_gradients(
    x: Tensor, filters: Tensor, grad_output: Tensor, needs_grad_x: bool
) -> tuple[Tensor | None, Tensor]:
    """Return the gradient of `x`, or None unless `needs_grad_x`, and the gradient of the weight as (9, K, C).

    Args:
        x: (B, h, w, C).
        filters: (n * n, K, C), from `transform_filters`.
        grad_output: (B, h, w, K), the gradient before the ReLU.
        needs_grad_x: whether to compute the gradient of `x`.
    """
    batch_size, height, width, out_channels = grad_output.shape
    tile_size = math.isqrt(len(filters)) - 2
    grad_x = allocate_tensor(*x.shape).zero_() if needs_grad_x else None
    grad_filters = allocate_tensor(*filters.shape)
    for image_index in range(batch_size):
        for strip in _iterate_strips(height, width, out_channels, tile_size):
            grad_strip = grad_output[image_index, strip.output_rows]
            grad_products = transform_tiles(grad_strip, tile_size, "output", *strip.output_tilings)
            tiles = transform_tiles(x[image_index, strip.input_rows], tile_size, "input", *strip.input_tilings)
            is_first_strip = image_index == 0 and strip.output_rows.start == 0
            # With beta=0, the uninitialized values of `grad_filters` are ignored.
            grad_filters.baddbmm_(grad_products.mT, tiles, beta=0 if is_first_strip else 1)
            if grad_x is not None:
                grad_tiles = torch.bmm(grad_products, filters, out=tiles)
                grad_pixels = transform_tiles_adjoint(grad_tiles, tile_size, "input", *strip.input_tilings)
                grad_x[image_index, strip.input_rows] += grad_pixels
    return grad_x, transform_filters_adjoint(grad_filters, tile_size)
