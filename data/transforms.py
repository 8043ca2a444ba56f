"""Resizing and flipping of images and boxes. Sizes are (width, height)."""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..config import AnchorConfig, SizeConfig

type Size = tuple[int, int]

MAX_VALUES_PER_RESIZE = 2**25  # A larger image is converted to float32 one channel at a time, to bound memory.


class ScalarOps(NamedTuple):
    """The arithmetic of the resize rule. The ONNX export substitutes tensor operations, which it can trace."""

    min: Callable[[Any, Any], Any]
    max: Callable[[Any, Any], Any]
    divide: Callable[[Any, Any], Any]
    round: Callable[[Any], Any]
    floor: Callable[[Any], Any]


PYTHON_OPS = ScalarOps(min, max, operator.truediv, round, math.floor)


def get_resize_scale(size: Size, config: SizeConfig, ops: ScalarOps = PYTHON_OPS) -> float:
    """Return the largest factor that keeps the sides of `size` within `min_size` (short) and `max_size` (long)."""
    width, height = size
    short_side_scale = ops.divide(config.min_size, ops.min(width, height))
    long_side_scale = ops.divide(config.max_size, ops.max(width, height))
    return ops.min(short_side_scale, long_side_scale)


def should_round_size_down(config: SizeConfig) -> bool:
    """Return whether `config` has torchvision's geometry, which rounds a resized image's size down."""
    return isinstance(config, AnchorConfig) and config.geometry == "torchvision"


def get_resized_size(size: Size, scale: float, ops: ScalarOps = PYTHON_OPS, round_down: bool = False) -> Size:
    """Return `size` times `scale`, rounded to the nearest integers unless `round_down`, and at least 1 x 1."""
    width, height = size
    round_side = ops.floor if round_down else ops.round
    return ops.max(1, round_side(width * scale)), ops.max(1, round_side(height * scale))


def resize_image(image: Tensor, size: Size) -> Tensor:
    """Return `image` (height, width, 3) at `size`, in float32: bilinear, without anti-aliasing.

    The result is not rounded to 8 bits, which would change a trained detector's mAP by several points.
    """
    width, height = size
    if image.shape[:2] == (height, width):
        return image.float()
    batch = image.permute(2, 0, 1)[None]
    if image.numel() > MAX_VALUES_PER_RESIZE:
        channels = [F.interpolate(channel.float(), (height, width), mode="bilinear") for channel in batch.split(1, 1)]
        resized = torch.cat(channels, 1)
    else:
        resized = F.interpolate(batch.float(), (height, width), mode="bilinear")
    return resized[0].permute(1, 2, 0)


def resize_boxes(boxes: np.ndarray, source_size: Size, target_size: Size) -> np.ndarray:
    """Return `boxes` (N, 4), from an image of `source_size`, in the pixels of one of `target_size`."""
    return boxes * np.tile(np.divide(target_size, source_size), 2)


def flip_image(image: Tensor) -> Tensor:
    """Mirror `image` (height, width, 3) horizontally. `Tensor.flip` would start an OpenMP pool per loader thread."""
    reversed_columns = np.arange(image.shape[1])[::-1]
    return torch.from_numpy(image.numpy().take(reversed_columns, axis=1))


def flip_boxes(boxes: np.ndarray, width: int) -> np.ndarray:
    """Mirror `boxes` (N, 4) horizontally, in an image of `width` pixels."""
    x1, y1, x2, y2 = boxes.T
    return np.stack([width - x2, y1, width - x1, y2], 1)
