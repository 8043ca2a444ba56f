"""Multi-level RoIAlign with mean pooling. A bin is a weighted sum of 16 cells, so a level is one sparse product."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...structures import FeatureMap
from ..base import POINTS_PER_BIN_SIDE
from .memory import allocate_tensor
from .sparse import CSRMatrix
from .winograd import permute_to_nhwc

CELLS_PER_BIN = (2 * POINTS_PER_BIN_SIDE) ** 2
ROIS_PER_CHUNK = 16  # A chunk stays in the cache until it is transposed.


def _compute_axis_weights(
    starts: Tensor, lengths: Tensor, cell_counts: Tensor, output_size: int
) -> tuple[Tensor, Tensor]:
    """Return the indices and the weights, (N, output_size, 4) each, of the cells of every bin along one axis.

    Args:
        starts: (N,) lower coordinates of the RoIs, in cells.
        lengths: (N,) their lengths.
        cell_counts: (N,) the valid size of each RoI's feature map along this axis.
        output_size: bins per side.
    """
    point_count = output_size * POINTS_PER_BIN_SIDE
    fractions = (torch.arange(point_count, dtype=torch.float32) + 0.5) / point_count
    points = starts[:, None] + lengths[:, None] * fractions  # (N, point_count)
    last_cells = cell_counts[:, None] - 1
    is_inside = (points >= -1) & (points <= last_cells + 1)
    points = points.nan_to_num(0).clamp(min=0).minimum(last_cells)
    lower_cells = points.floor()
    upper_weights = points - lower_cells
    cells = torch.stack([lower_cells, (lower_cells + 1).minimum(last_cells)], 2)
    weights = torch.stack([1 - upper_weights, upper_weights], 2) * is_inside[..., None] / POINTS_PER_BIN_SIDE
    shape = (len(starts), output_size, 2 * POINTS_PER_BIN_SIDE)
    return cells.int().view(shape), weights.view(shape)


def _compute_bin_weights(
    level: FeatureMap, rois: Tensor, image_indices: Tensor, output_size: int, aligned: bool
) -> tuple[Tensor, Tensor]:
    """Return each bin's cells, as indices into the B * h * w cells of `level`, and their weights: (N, bins, 16) each.

    Args:
        level: the feature map.
        rois: (N, 4) in image pixels.
        image_indices: (N,), the image of each RoI.
        output_size: bins per side.
        aligned: as in `Backend.mean_roi_align`.
    """
    starts = rois[:, :2] / level.stride
    lengths = rois[:, 2:] / level.stride - starts
    if aligned:
        starts = starts - 0.5
    else:
        lengths = lengths.clamp(min=1)
    valid_sizes = level.valid_sizes[image_indices].float()
    columns, x_weights = _compute_axis_weights(starts[:, 0], lengths[:, 0], valid_sizes[:, 0], output_size)
    rows, y_weights = _compute_axis_weights(starts[:, 1], lengths[:, 1], valid_sizes[:, 1], output_size)
    height, width = level.tensor.shape[2:]
    rows += image_indices.int()[:, None, None] * height
    indices = (rows * width)[:, :, None, :, None] + columns[:, None, :, None, :]
    weights = y_weights[:, :, None, :, None] * x_weights[:, None, :, None, :]
    shape = (len(rois), output_size**2, CELLS_PER_BIN)
    return indices.view(shape), weights.view(shape)


def _make_bin_matrix(indices: Tensor, weights: Tensor) -> CSRMatrix:
    """Return the matrix (N * bins, cells) for the `indices` and `weights` (N, bins, 16) of `_compute_bin_weights`."""
    crow_indices = torch.arange(0, indices.numel() + 1, CELLS_PER_BIN, dtype=torch.int32)
    return CSRMatrix(crow_indices, indices.flatten(), weights.flatten())


class _PoolLevelsFunction(torch.autograd.Function):
    """`apply(level_weights, *maps)` pools every level's RoIs into their rows of one output."""

    @staticmethod
    def forward(ctx: Any, level_weights: Sequence[tuple[Tensor, Tensor, Tensor]], *maps: Tensor) -> Tensor:
        """Return (RoIs, C, bins).

        Args:
            ctx: the autograd context.
            level_weights: for each level, its RoIs' output rows (N,), and the two results of `_compute_bin_weights`.
            maps: the levels, (B, C, h, w) each.
        """
        ctx.level_weights = level_weights
        ctx.map_shapes = [level_map.shape for level_map in maps]
        channel_count = maps[0].shape[1]
        bin_count = level_weights[0][1].shape[1]
        output = allocate_tensor(sum(len(rows) for rows, _, _ in level_weights), channel_count, bin_count)
        for level_map, (rows, indices, weights) in zip(maps, level_weights, strict=True):
            cells = permute_to_nhwc(level_map).view(-1, channel_count)
            for start in range(0, len(rows), ROIS_PER_CHUNK):
                chunk = slice(start, start + ROIS_PER_CHUNK)
                bins = _make_bin_matrix(indices[chunk], weights[chunk]) @ cells
                output.index_copy_(0, rows[chunk], bins.view(-1, bin_count, channel_count).mT)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradient of each level for `grad_output` (RoIs, C, bins). A level without RoIs has none."""
        grad_maps: list[Tensor | None] = []
        for shape, (rows, indices, weights) in zip(ctx.map_shapes, ctx.level_weights, strict=True):
            batch_size, channel_count, height, width = shape
            if len(rows) == 0:
                grad_maps.append(None)
                continue
            grad_bins = grad_output[rows].mT.reshape(-1, channel_count).contiguous()
            grad_cells = _make_bin_matrix(indices, weights).transpose(batch_size * height * width) @ grad_bins
            grad_maps.append(grad_cells.view(batch_size, height, width, channel_count).permute(0, 3, 1, 2))
        return None, *grad_maps


def mean_roi_align(
    features: Sequence[FeatureMap], rois: Tensor, level_indices: Tensor, output_size: int, aligned: bool
) -> Tensor:
    """Return `Backend.mean_roi_align`, up to rounding errors. That method documents the arguments."""
    level_weights = []
    for level_index, level in enumerate(features):
        image_indices, roi_indices = (level_indices == level_index).nonzero(as_tuple=True)
        level_rois = rois[image_indices, roi_indices].detach()
        rows = image_indices * rois.shape[1] + roi_indices
        level_weights.append((rows, *_compute_bin_weights(level, level_rois, image_indices, output_size, aligned)))
    pooled = _PoolLevelsFunction.apply(level_weights, *(level.tensor for level in features))
    return pooled.unflatten(2, (output_size, output_size))
