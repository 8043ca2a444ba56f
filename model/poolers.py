"""Poolers extract a feature map of fixed size for each RoI."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .backends.base import Backend
from .boxes import EPSILON, get_box_sizes
from .structures import FeatureMap, make_valid_mask

ROI_SIZE = 7  # bins per side
# In the FPN paper, a RoI of `CANONICAL_BOX_SIZE` pixels per side is pooled from the level of `CANONICAL_STRIDE`.
CANONICAL_BOX_SIZE = 224
CANONICAL_STRIDE = 16
MAX_POOLED_STRIDE = 32  # A level of larger stride is used only by the RPN.


def round_to_cells(coordinates: Tensor, stride: int) -> Tensor:
    """Return the cell indices (...) that RoI pooling rounds `coordinates` (...) to, at `stride` pixels per cell."""
    return (coordinates / stride + 0.5).floor()


def select_pooled_levels(features: Sequence[FeatureMap]) -> list[FeatureMap]:
    """Return the levels of `features` that RoIs are pooled from: the first, and those up to `MAX_POOLED_STRIDE`."""
    return [features[0], *(level for level in features[1:] if level.stride <= MAX_POOLED_STRIDE)]


def assign_rois_to_levels(rois: Tensor, strides: Sequence[int]) -> Tensor:
    """Return the level index (B, R) of each of `rois` (B, R, 4), by equation 1 of the FPN paper.

    `strides` are those of the levels, finest first, each twice the one before.
    """
    box_sizes = get_box_sizes(rois).prod(-1).sqrt()
    canonical_level = math.log2(CANONICAL_STRIDE / strides[0])
    levels = (canonical_level + torch.log2(box_sizes / CANONICAL_BOX_SIZE + EPSILON)).floor().nan_to_num(0)
    return levels.clamp(0, len(strides) - 1).long()


class Pooler(nn.Module):
    """Pools each RoI from the level that `assign_rois_to_levels` selects."""

    backend = Backend()

    def forward(self, features: Sequence[FeatureMap], rois: Tensor) -> Tensor:
        """Return (B * R, channels, 7, 7) for the levels `features` and `rois` (B, R, 4) in image pixels."""
        features = select_pooled_levels(features)
        pooled = self.pool_level(features[0], rois)
        if len(features) == 1:
            return pooled
        # Selecting with a mask keeps the shapes static, at the cost of pooling every RoI from every level.
        level_indices = assign_rois_to_levels(rois, [level.stride for level in features]).view(-1, 1, 1, 1)
        for index, level in enumerate(features[1:], 1):
            pooled = torch.where(level_indices == index, self.pool_level(level, rois), pooled)
        return pooled

    def pool_level(self, level: FeatureMap, rois: Tensor) -> Tensor:
        """Return (B * R, channels, 7, 7) for `rois` (B, R, 4) on one `level`."""
        raise NotImplementedError


class RoIPool(Pooler):
    """Fast R-CNN's pooling: a RoI is rounded to whole cells, and each bin is the maximum of its cells."""

    def __init__(self, has_nonnegative_input: bool = False) -> None:
        """Store `has_nonnegative_input`. If it is true, the padding's zeros cannot change a maximum."""
        super().__init__()
        self.has_nonnegative_input = has_nonnegative_input

    def pool_level(self, level: FeatureMap, rois: Tensor) -> Tensor:
        if self.has_nonnegative_input:
            return self.backend.roi_pool(level.tensor, rois, level.stride, ROI_SIZE)
        # A bin at the image's border may include padding, which must not be its maximum. An empty bin is zero.
        padding_value = torch.finfo(torch.float32).min
        valid_mask = make_valid_mask(level.tensor, level.valid_sizes)
        features = level.tensor.float().masked_fill(~valid_mask, padding_value)
        pooled = self.backend.roi_pool(features, rois, level.stride, ROI_SIZE)
        return pooled.masked_fill(pooled == padding_value, 0)


class RoIAlign(Pooler):
    """Pooling without rounding: each bin is the maximum of 2 x 2 interpolated points.

    Mask R-CNN takes their mean, but VGG16's fc6 was trained on maxima. For the mean, see `MeanRoIAlign`.
    """

    def __init__(self) -> None:
        super().__init__()
        self.pool: nn.Module = nn.MaxPool2d(2)

    def pool_level(self, level: FeatureMap, rois: Tensor) -> Tensor:
        return self.backend.roi_align(level.tensor, rois, level.stride, 2 * ROI_SIZE, self.pool)


class MeanRoIAlign(nn.Module):
    """Mask R-CNN's RoIAlign: each bin is the mean of 2 x 2 interpolated points.

    Unlike a `Pooler`, it pools a RoI from its own level only, so the shapes of its intermediate tensors vary.
    """

    backend = Backend()

    def __init__(self, aligned: bool) -> None:
        """Store `aligned`, which `Backend.mean_roi_align` documents."""
        super().__init__()
        self.aligned = aligned

    def forward(self, features: Sequence[FeatureMap], rois: Tensor) -> Tensor:
        """Return (B * R, channels, 7, 7) for the levels `features` and `rois` (B, R, 4) in image pixels."""
        features = select_pooled_levels(features)
        level_indices = assign_rois_to_levels(rois, [level.stride for level in features])
        return self.backend.mean_roi_align(features, rois, level_indices, ROI_SIZE, self.aligned)
