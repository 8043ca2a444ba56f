"""The model's inputs, its feature maps, and the padding that lets images of several sizes share a batch."""

from typing import NamedTuple

import torch
from torch import Tensor

IGNORE_INDEX = -1  # The label of padding, and of anchors that contribute no loss.


class ImageBatch(NamedTuple):
    """Resized images, padded on the right and at the bottom to a common size."""

    tensor: Tensor  # (B, 3, H, W) float32 RGB in 0..255
    image_sizes: Tensor  # (B, 2) width and height of each resized image, without the padding
    original_sizes: Tensor  # (B, 2) width and height before resizing
    scales: Tensor  # (B,) the resize factor, before the sizes were rounded
    has_padding: bool  # whether any image may be smaller than H x W
    body_features: "tuple[FeatureMap, ...]" = ()  # the cached result of `Backbone.run_body`, which replaces `tensor`

    def to(self, device: torch.device | str) -> "ImageBatch":
        """Return this batch with its tensors on `device`."""
        return self._replace(
            tensor=self.tensor.to(device),
            image_sizes=self.image_sizes.to(device),
            original_sizes=self.original_sizes.to(device),
            scales=self.scales.to(device),
        )


class GroundTruth(NamedTuple):
    """The objects in each training image."""

    boxes: Tensor  # (B, G, 4), zero in the padding
    labels: Tensor  # (B, G) class indices from 0, or IGNORE_INDEX in the padding
    seeds: Tensor  # (B,) int64 below 2^32, which determine the sampled anchors and RoIs

    def to(self, device: torch.device | str) -> "GroundTruth":
        """Return this batch with its tensors on `device`."""
        return GroundTruth(*(tensor.to(device) for tensor in self))


class FeatureMap(NamedTuple):
    """One level of a backbone's output."""

    tensor: Tensor  # (B, channels, h, w), zero in the padding
    valid_sizes: Tensor  # (B, 2) columns and rows that each image covers
    stride: int  # image pixels per cell

    def split_images(self) -> list[Tensor]:
        """Return each image's (1, channels, rows, columns), without the padding. This synchronizes with the device."""
        if torch.compiler.is_exporting():  # An exported graph has one image.
            return [self.tensor]
        valid_sizes = self.valid_sizes.int().tolist()
        images = self.tensor.split(1) if len(self.tensor) > 1 else [self.tensor]
        # Even a slice that keeps everything would cost a copy in the backward pass.
        return [
            image if image.shape[2:] == (row_count, column_count) else image[:, :, :row_count, :column_count]
            for image, (column_count, row_count) in zip(images, valid_sizes, strict=True)
        ]


def make_valid_mask(x: Tensor, valid_sizes: Tensor) -> Tensor:
    """Return a (B, 1, h, w) mask that is false in the padding.

    Args:
        x: (B, channels, h, w). Only its shape and device are used.
        valid_sizes: (B, 2) columns and rows that each image covers.
    """
    column_counts, row_counts = valid_sizes[:, :, None, None, None].unbind(1)  # each (B, 1, 1, 1)
    valid_rows = torch.arange(x.shape[2], device=x.device)[:, None] < row_counts
    valid_columns = torch.arange(x.shape[3], device=x.device) < column_counts
    return valid_rows & valid_columns


def zero_padding(x: Tensor, valid_sizes: Tensor | None) -> Tensor:
    """Return `x` with zeros in the padding.

    Args:
        x: (B, channels, h, w).
        valid_sizes: (B, 2) columns and rows that each image covers, or None if there is no padding.
    """
    return x if valid_sizes is None else x * make_valid_mask(x, valid_sizes)
