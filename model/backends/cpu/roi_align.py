"""RoIAlign as weighted sums of the channel vectors of a channels-last feature map."""

import torch
import torch.nn.functional as F
from torch import Tensor

ROIS_PER_CHUNK = 16


def _compute_interpolation_weights(
    starts: Tensor, stops: Tensor, cell_count: int, stride: int, grid_size: int
) -> tuple[Tensor, Tensor]:
    """Return the indices and the weights of the two cells around every grid point along one axis.

    Args:
        starts: (R,) lower coordinates of the RoIs, in image pixels.
        stops: (R,) their upper coordinates.
        cell_count: the size of the feature map along this axis. Cells outside it get a weight of zero.
        stride: image pixels per cell.
        grid_size: points per side.

    Returns:
        Two tensors (R, grid_size, 2).
    """
    grid_centers = torch.arange(grid_size, dtype=torch.float32) + 0.5
    offsets = (stops - starts)[:, None] * grid_centers / grid_size
    points = (starts[:, None] + offsets) / stride - 0.5
    cells = points.floor()[..., None] + torch.arange(2, dtype=torch.float32)
    is_inside = (cells >= 0) & (cells < cell_count)
    weights = (1 - (cells - points[..., None]).abs()) * is_inside
    return cells.long().clamp(0, cell_count - 1), weights


def roi_align(features: Tensor, rois: Tensor, stride: int, grid_size: int) -> Tensor:
    """Return `Backend.roi_align` with 2 x 2 max pooling, up to rounding errors. That method documents the arguments."""
    batch_size, channel_count, height, width = features.shape
    channel_vectors = features.permute(0, 2, 3, 1).reshape(-1, channel_count).contiguous()
    x1, y1, x2, y2 = rois.flatten(0, 1).T
    x_indices, x_weights = _compute_interpolation_weights(x1, x2, width, stride, grid_size)
    y_indices, y_weights = _compute_interpolation_weights(y1, y2, height, stride, grid_size)
    image_indices = torch.arange(batch_size, dtype=torch.int64).repeat_interleave(rois.shape[1])
    y_indices += image_indices[:, None, None] * height

    # Both are (B * R, grid_size, grid_size, 2, 2).
    indices = (y_indices * width)[:, :, None, :, None] + x_indices[:, None, :, None, :]
    weights = y_weights[:, :, None, :, None] * x_weights[:, None, :, None, :]

    pooled_chunks = []
    for chunk_indices, chunk_weights in zip(indices.split(ROIS_PER_CHUNK), weights.split(ROIS_PER_CHUNK), strict=True):
        points = F.embedding_bag(
            chunk_indices.view(-1, 4), channel_vectors, mode="sum", per_sample_weights=chunk_weights.view(-1, 4)
        )
        grids = points.view(-1, grid_size, grid_size, channel_count).permute(0, 3, 1, 2)
        pooled = F.max_pool2d(grids, 2)
        if pooled.requires_grad:  # The backward pass would otherwise convert the four times larger `grids`.
            pooled.register_hook(lambda gradient: gradient.contiguous(memory_format=torch.channels_last))
        pooled_chunks.append(pooled.contiguous())
    return torch.cat(pooled_chunks)
