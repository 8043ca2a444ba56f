"""Anchors: a few reference boxes, repeated at every cell of a feature map."""

import math

import torch
from torch import Tensor

from ..config import AnchorConfig
from .structures import FeatureMap


def generate_cell_anchors(config: AnchorConfig, stride: int) -> Tensor:
    """Return the anchors centered on the first cell: (ratios * scales, 4), with the ratio as the outer loop.

    Caffe's published table counts pixels inclusively, so its x2 and y2 are one less than these.

    Args:
        config: supplies `anchor_ratios`, `anchor_scales` and `geometry`.
        stride: image pixels per cell. An anchor of ratio 1 has the side `scale * stride`.
    """
    sizes = []
    for ratio in config.anchor_ratios:
        width = stride / math.sqrt(ratio)
        height = stride * math.sqrt(ratio)
        if config.geometry == "caffe":
            width = round(width)
            height = round(width * ratio)
        sizes += [(width * scale, height * scale) for scale in config.anchor_scales]
    half_sizes = torch.tensor(sizes, dtype=torch.float64) / 2
    if config.geometry == "torchvision":  # Its anchors are centered on the cell's top left corner.
        return torch.cat([-half_sizes, half_sizes], 1).float().round()
    center = stride / 2
    return torch.cat([center - half_sizes, center + half_sizes], 1).float()


def generate_grid_anchors(cell_anchors: Tensor, row_count: int, column_count: int, stride: int | Tensor) -> Tensor:
    """Return all anchors of a feature map: (row_count * column_count * K, 4), ordered by row, column and anchor.

    Args:
        cell_anchors: (K, 4), the anchors of the first cell.
        row_count: the feature map's height.
        column_count: the feature map's width.
        stride: image pixels per cell; or (4,), for x1, y1, x2 and y2.
    """
    rows = torch.arange(row_count, device=cell_anchors.device)
    columns = torch.arange(column_count, device=cell_anchors.device)
    y, x = torch.meshgrid(rows, columns, indexing="ij")
    shifts = stride * torch.stack([x, y, x, y], -1)  # (row_count, column_count, 4)
    return (shifts[:, :, None] + cell_anchors).view(-1, 4)


def generate_torchvision_anchors(cell_anchors: Tensor, level: FeatureMap, padded_sizes: Tensor) -> Tensor:
    """Return each image's anchors as torchvision spaces them: (B, h * w * K, 4).

    Its spacing is the padded image size divided by the number of cells, rounded down. That is less than the stride
    where the division is inexact: 800 pixels have 13 cells at stride 64, which it spaces by 61.

    Args:
        cell_anchors: (K, 4), the anchors of the first cell.
        level: the feature map, of h x w cells.
        padded_sizes: (B, 2), the width and height to which each image is padded when it is alone.
    """
    row_count, column_count = level.tensor.shape[2:]
    spacings = (padded_sizes / level.valid_sizes).floor().tile(2)  # (B, 4)
    return torch.stack([generate_grid_anchors(cell_anchors, row_count, column_count, spacing) for spacing in spacings])
