"""RoI max pooling by lookup in a two-dimensional sparse table, the data structure for range maximum queries.

The maximum over a rectangle is the maximum over four overlapping windows whose sides are powers of two. The maxima of
all such windows are computed once, so a bin of any size costs four lookups. The level of a window is log2 of its side.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...poolers import round_to_cells
from .memory import allocate_tensor

ROIS_PER_CHUNK = 16
INDEX_BITS = 32  # The low bits of an int64 key, which hold the index of the value in its high bits.


class _BinWindows(NamedTuple):
    """The two windows that cover every bin along one axis."""

    levels: Tensor  # (R, output_size)
    starts: Tensor  # (2, R, output_size) cell indices
    is_empty: Tensor  # (R, output_size): the bin is outside the feature map


def _compute_bin_windows(starts: Tensor, stops: Tensor, cell_count: int, stride: int, output_size: int) -> _BinWindows:
    """Return the windows of RoIs from `starts` (R,) to `stops` (R,), in pixels, on an axis of `cell_count` cells."""
    first_cells = round_to_cells(starts, stride)
    last_cells = round_to_cells(stops, stride)
    # This order of operations reproduces torchvision's rounding.
    bin_sizes = (last_cells - first_cells + 1).clamp(min=1) / output_size
    bin_edges = torch.arange(output_size + 1, dtype=torch.float32) * bin_sizes[:, None]
    bin_starts = (bin_edges[:, :-1].floor() + first_cells[:, None]).clamp(0, cell_count).long()
    bin_stops = (bin_edges[:, 1:].ceil() + first_cells[:, None]).clamp(0, cell_count).long()

    bin_lengths = (bin_stops - bin_starts).clamp(min=1)
    levels = torch.frexp(bin_lengths.float()).exponent.long() - 1  # floor(log2(bin_lengths))
    window_starts = torch.stack([bin_starts, bin_stops - 2**levels]).clamp(0, cell_count - 1)
    return _BinWindows(levels, window_starts, is_empty=bin_stops <= bin_starts)


def _build_table(features: Tensor, y_level_count: int, x_level_count: int) -> Tensor:
    """Return the window maxima of `features` (h, w, C), as (y_level_count * x_level_count * h * w + 1, C).

    The last row is zero, the value of an empty bin. The rows of windows that cross the border are undefined.
    """
    height, width, channel_count = features.shape
    table = allocate_tensor(y_level_count * x_level_count * height * width + 1, channel_count, dtype=features.dtype)
    table[-1] = 0
    maxima = table[:-1].view(y_level_count, x_level_count, height, width, channel_count)
    maxima[0, 0] = features
    for level in range(1, x_level_count):
        shift = 2 ** (level - 1)
        previous_maxima = maxima[0, level - 1]
        torch.maximum(previous_maxima[:, :-shift], previous_maxima[:, shift:], out=maxima[0, level, :, :-shift])
    for level in range(1, y_level_count):
        shift = 2 ** (level - 1)
        previous_maxima = maxima[level - 1]
        torch.maximum(previous_maxima[:, :-shift], previous_maxima[:, shift:], out=maxima[level, :, :-shift])
    return table


def _pool_image(features: Tensor, rois: Tensor, output: Tensor, stride: int, output_size: int) -> None:
    """Pool `rois` (R, 4) from `features` (h, w, C) into `output` (R, C, output_size, output_size)."""
    height, width, channel_count = features.shape
    x_windows = _compute_bin_windows(rois[:, 0], rois[:, 2], width, stride, output_size)
    y_windows = _compute_bin_windows(rois[:, 1], rois[:, 3], height, stride, output_size)
    x_level_count = int(x_windows.levels.max()) + 1
    y_level_count = int(y_windows.levels.max()) + 1
    table = _build_table(features, y_level_count, x_level_count)

    y_offsets = (y_windows.levels * x_level_count * height + y_windows.starts) * width
    x_offsets = x_windows.levels * height * width + x_windows.starts
    indices = y_offsets[:, None, :, :, None] + x_offsets[None, :, :, None, :]
    indices = indices.flatten(0, 1)  # (4, R, output_size, output_size)
    is_empty = y_windows.is_empty[:, :, None] | x_windows.is_empty[:, None, :]
    indices.masked_fill_(is_empty, len(table) - 1)

    for chunk_indices, chunk_output in zip(indices.split(ROIS_PER_CHUNK, 1), output.split(ROIS_PER_CHUNK), strict=True):
        top_left, top_right, bottom_left, bottom_right = (
            table.index_select(0, window_indices.flatten()) for window_indices in chunk_indices
        )
        pooled = torch.maximum(torch.maximum(top_left, top_right), torch.maximum(bottom_left, bottom_right))
        chunk_output.copy_(pooled.view(-1, output_size, output_size, channel_count).permute(0, 3, 1, 2))


def _pool_batch(features: Tensor, rois: Tensor, stride: int, output_size: int) -> Tensor:
    """Return (B * R, C, output_size, output_size) for `features` (B, h, w, C) of any dtype and `rois` (B, R, 4)."""
    output = allocate_tensor(*rois.shape[:2], features.shape[-1], output_size, output_size, dtype=features.dtype)
    if rois.numel() > 0:
        for image_features, image_rois, image_output in zip(features, rois, output, strict=True):
            _pool_image(image_features, image_rois, image_output, stride, output_size)
    return output.flatten(0, 1)


def roi_pool(features: Tensor, rois: Tensor, stride: int, output_size: int) -> Tensor:
    """Return exactly `Backend.roi_pool`, which documents the arguments. `features` and `rois` must be nonnegative."""
    features = features.permute(0, 2, 3, 1)
    if not (torch.is_grad_enabled() and features.requires_grad):
        return _pool_batch(features, rois, stride, output_size)

    # The gradient needs the argmax. Nonnegative floats sort in the order of their bit patterns, so this pools integer
    # keys that consist of a value and its index. The indices descend, so that a tie selects the first cell.
    features = features.contiguous()
    value_bits = features.detach().abs().view(torch.int32).long()  # abs clears the sign bit of -0.0.
    descending_indices = torch.arange(features.numel(), 0, -1, dtype=torch.int64).view(features.shape)
    keys = (value_bits << INDEX_BITS) | descending_indices
    argmax_indices = _pool_batch(keys, rois, stride, output_size).bitwise_and_(2**INDEX_BITS - 1)
    values_by_index = F.pad(features.flatten().flip(0), (1, 0))  # An empty bin has index 0 and value 0.
    return values_by_index.gather(0, argmax_indices.flatten()).view(argmax_indices.shape)
