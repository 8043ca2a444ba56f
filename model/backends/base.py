"""The expensive operations in their plain form. `cpu/` and `cuda/` override them with faster equivalents."""

from collections.abc import Callable, Sequence
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..structures import FeatureMap, ImageBatch, zero_padding
from .module_checks import is_standard_conv

MAX_BOXES_PER_NMS_CALL = 48_000
POINTS_PER_BIN_SIDE = 2


def _import_torchvision_ops() -> ModuleType:
    """Import `torchvision.ops` on first use. That takes as long as importing torch, and the CPU backend avoids it."""
    return import_module("torchvision.ops")


class Backend:
    """The interface between the model and its kernels. One instance serves all modules of a model.

    A subclass replaces the computation of a module only while `module_checks` shows that the module is exactly what
    its kernel implements. For any other module it uses these methods, which call the module.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        """Give a copied or unpickled model a new backend, without this one's caches and locks."""
        return type(self), ()

    def run_conv_block(
        self, x: Tensor, conv: nn.Module, activation: nn.Module, pool: nn.Module | None, valid_sizes: Tensor | None
    ) -> Tensor:
        """Return `pool(activation(conv(x)))`, with zeros in the padding.

        Args:
            x: (B, channels, h, w).
            conv: a convolution.
            activation: its nonlinearity.
            pool: a pooling layer, or None.
            valid_sizes: (B, 2) columns and rows that each image covers in the result, or None if there is no padding.
        """
        x = activation(conv(x))
        if pool is not None:
            x = pool(x)
        return zero_padding(x, valid_sizes)

    def run_conv(self, x: Tensor, conv: nn.Module, residual: Tensor | None = None) -> Tensor:
        """Return `conv(x)` for `x` (B, channels, h, w), plus any `residual` (B, out_channels, h, w)."""
        return conv(x) if residual is None else conv(x) + residual

    def run_body(self, x: Tensor, body: nn.Module) -> list[Tensor]:
        """Return the outputs, each (B, channels, h, w), of timm's feature extractor `body` for `x` (B, 3, H, W)."""
        return body(x)

    def run_transformer(self, x: Tensor, transformer: nn.Module) -> list[Tensor]:
        """Return the outputs, each (B, channels, h, w), of the vision `transformer` for `x` (B, 3, H, W)."""
        return transformer(x)

    def compute_attention(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Return the scaled dot-product attention of `queries`, `keys` and `values`, each (B, heads, N, C)."""
        return F.scaled_dot_product_attention(queries, keys, values)

    def run_linear_block(self, x: Tensor, linear: nn.Module, activation: nn.Module) -> Tensor:
        """Return `activation(linear(x))`, (N, out_features), for `x` (N, in_features)."""
        return activation(linear(x))

    def run_pointwise_conv(self, x: Tensor, conv: nn.Module) -> Tensor:
        """Return the 1 x 1 convolution `conv` of `x` (B, channels, h, w), permuted to (B, h, w, out_channels).

        As a matrix product it keeps full float32 precision, whereas cuDNN would round to TF32.
        """
        if is_standard_conv(conv, 1):
            return F.linear(x.permute(0, 2, 3, 1), conv.weight.flatten(1), conv.bias)
        return conv(x).permute(0, 2, 3, 1)

    def roi_pool(self, features: Tensor, rois: Tensor, stride: int, output_size: int) -> Tensor:
        """Return the maximum in each bin of a grid on each RoI: (B * R, channels, output_size, output_size).

        Args:
            features: (B, channels, h, w).
            rois: (B, R, 4) in image pixels. They are rounded to whole cells.
            stride: image pixels per cell.
            output_size: bins per side.
        """
        if features.is_mps and features.requires_grad:  # torchvision's Metal gradient is wrong in some releases.
            return self.roi_pool(features.cpu(), rois.cpu(), stride, output_size).to(features.device)
        return _import_torchvision_ops().roi_pool(features.float(), list(rois), output_size, 1 / stride)

    def roi_align(self, features: Tensor, rois: Tensor, stride: int, grid_size: int, pool: nn.Module) -> Tensor:
        """Return `pool` of the points that `sample_roi_grid` interpolates. Out-of-bounds cells are zero.

        Args:
            features: (B, channels, h, w).
            rois: (B, R, 4) in image pixels.
            stride: image pixels per cell.
            grid_size: points per side.
            pool: reduces the points (B * R, channels, grid_size, grid_size) to bins.
        """
        # torchvision repeats the border cells, which would differ between a padded and an unpadded image.
        padded_features = F.pad(features.float(), (1, 1, 1, 1))
        return pool(self.sample_roi_grid(padded_features, rois + stride, stride, grid_size))

    def sample_roi_grid(self, features: Tensor, rois: Tensor, stride: int, grid_size: int) -> Tensor:
        """Return `features` bilinearly interpolated on a grid in each RoI: (B * R, channels, grid_size, grid_size).

        The arguments are those of `roi_align`.
        """
        roi_align = _import_torchvision_ops().roi_align
        return roi_align(features, list(rois), grid_size, 1 / stride, sampling_ratio=1, aligned=True)

    def mean_roi_align(
        self, features: Sequence[FeatureMap], rois: Tensor, level_indices: Tensor, output_size: int, aligned: bool
    ) -> Tensor:
        """Return the mean of 2 x 2 interpolated points in each bin: (B * R, channels, output_size, output_size).

        A point up to one cell outside an image's feature map has the value of the border, and any other is zero.

        Args:
            features: the levels.
            rois: (B, R, 4) in image pixels.
            level_indices: (B, R), the level that each RoI is pooled from.
            output_size: bins per side.
            aligned: cell i is at (i + 0.5) * stride. Otherwise it is at i * stride, and a RoI spans at least one cell.
        """
        pooled_groups, row_groups = [], []
        for level_index, level in enumerate(features):
            for image_index, image_features in enumerate(level.split_images()):
                roi_indices = (level_indices[image_index] == level_index).nonzero()[:, 0]
                level_rois = rois[image_index, roi_indices]
                pooled_groups.append(self.align_rois(image_features, level_rois, level.stride, output_size, aligned))
                row_groups.append(image_index * rois.shape[1] + roi_indices)
        pooled = torch.cat(pooled_groups)
        output = pooled.new_zeros(rois.shape[0] * rois.shape[1], *pooled.shape[1:])
        return output.index_put((torch.cat(row_groups),), pooled)

    def align_rois(self, features: Tensor, rois: Tensor, stride: int, output_size: int, aligned: bool) -> Tensor:
        """Return `mean_roi_align` for `rois` (N, 4) on one image's `features` (1, channels, h, w) at `stride`."""
        roi_align = _import_torchvision_ops().roi_align
        return roi_align(features.float(), [rois], output_size, 1 / stride, POINTS_PER_BIN_SIDE, aligned)

    def nms(self, boxes: Tensor, iou_threshold: float, max_keep: int) -> Tensor:
        """Run greedy non-maximum suppression on each image.

        Args:
            boxes: (B, N, 4), sorted by descending score and clipped to the image.
            iou_threshold: a box is suppressed if its IoU with a kept box exceeds this.
            max_keep: the mask is defined only up to the first `max_keep` kept boxes of each image.

        Returns:
            A (B, N) boolean keep mask.
        """
        # torchvision's NMS synchronizes with the device, so on a GPU several images share a call, offset so that they
        # cannot overlap. Its cost is quadratic in the number of boxes.
        images_per_call = 1 if boxes.is_cpu else max(1, MAX_BOXES_PER_NMS_CALL // boxes.shape[1])
        keep_masks = []
        for group in boxes.split(images_per_call):
            offsets = torch.arange(len(group), device=boxes.device) * (group.max() + 1)
            offset_boxes = (group + offsets[:, None, None]).flatten(0, 1)
            scores = torch.arange(len(offset_boxes), 0, -1, device=boxes.device, dtype=boxes.dtype)
            keep_indices = _import_torchvision_ops().nms(offset_boxes, scores, iou_threshold)
            keep_masks.append(torch.zeros_like(scores, dtype=torch.bool).index_fill_(0, keep_indices, True))
        return torch.cat(keep_masks).view(boxes.shape[:2])

    def batched_nms(self, boxes: Tensor, scores: Tensor, labels: Tensor, iou_threshold: float) -> Tensor:
        """Run non-maximum suppression within each class, and return the kept indices by descending score.

        Args:
            boxes: (N, 4).
            scores: (N,).
            labels: (N,) class indices.
            iou_threshold: a box is suppressed if its IoU with a kept box of its class exceeds this.
        """
        return _import_torchvision_ops().batched_nms(boxes, scores, labels, iou_threshold)

    def run_graphed[Result](
        self, model: nn.Module, function: Callable[[ImageBatch], Result], images: ImageBatch
    ) -> Result:
        """Return `function(images)`, a pass through `model` with static shapes, which CUDA can capture as a graph."""
        return function(images)

    def set_training_memory_format(self, model: nn.Module) -> None:
        """Convert the weights of `model` to the memory format in which the backward pass is fastest."""
        if next(model.parameters()).is_cpu:  # oneDNN's channels-last backward pass is slow.
            model.to(memory_format=torch.contiguous_format)

    def finish_training(self) -> None:
        """Disable any optimization that is valid only inside `fit`."""

    def clear_weight_cache(self) -> None:
        """Discard anything that was derived from the weights."""

    def free_memory(self) -> None:
        """Free all memory that is kept between calls."""
