"""Resizing and padding in a traceable form: the exported model's equivalent of `collate_images`."""

from typing import Any

import torch
from torch import Tensor, nn

from ...config import SizeConfig
from ...data.collate import MIN_PADDED_SIZE
from ...data.transforms import ScalarOps, get_resize_scale, get_resized_size, should_round_size_down
from .backend import OPSET_VERSION


def _convert_to_float64(value: Any) -> Tensor:
    """Return `value`, a number, symbolic size or float64 scalar tensor, as a float64 scalar tensor."""
    return value if isinstance(value, Tensor) else torch.scalar_tensor(value, dtype=torch.float64)


# These give the same bits as Python's floats. The exporter would compute with symbolic sizes in float32, and
# `number / tensor` multiplies by the reciprocal; either would round some sizes differently.
FLOAT64_OPS = ScalarOps(
    min=lambda a, b: torch.minimum(_convert_to_float64(a), _convert_to_float64(b)),
    max=lambda a, b: torch.maximum(_convert_to_float64(a), _convert_to_float64(b)),
    divide=lambda a, b: torch.div(_convert_to_float64(a), _convert_to_float64(b)),
    round=torch.round,
    floor=torch.floor,
)


def _get_batch_shape(size: Tensor) -> list[Any]:
    """Return the symbolic shape (1, height, width, 3) for `size`, an int64 width and height."""
    return [1, size[1].item(), size[0].item(), 3]


def _resize_batch(batch: Tensor, size: Tensor) -> Tensor:
    """Return `batch` (1, height, width, 3) at `size`, an int64 width and height, interpolated as in `resize_image`."""
    target_shape = torch.cat([size.new_tensor([1]), size.flip(0), size.new_tensor([3])])
    return torch.onnx.ops.symbolic(
        "Resize",
        (batch, None, None, target_shape),
        {"mode": "linear", "coordinate_transformation_mode": "half_pixel"},
        dtype=batch.dtype,
        shape=_get_batch_shape(size),
        version=OPSET_VERSION,
    )


def _pad_batch(batch: Tensor, size: Tensor, padded_size: Tensor) -> Tensor:
    """Return `batch` (1, height, width, 3) padded with zeros from `size` to `padded_size`, int64 widths and heights."""
    leading_padding = size.new_zeros(2)
    trailing_padding = (padded_size - size).flip(0)
    axes = size.new_tensor([1, 2])
    return torch.onnx.ops.symbolic(
        "Pad",
        (batch, torch.cat([leading_padding, trailing_padding]), None, axes),
        dtype=batch.dtype,
        shape=_get_batch_shape(padded_size),
        version=OPSET_VERSION,
    )


class Preprocessor(nn.Module):
    """Converts one image to the tensors of an `ImageBatch`. It can only be traced, and computes no pixels."""

    def __init__(self, config: SizeConfig, size_divisibility: int) -> None:
        """Store `config`, which supplies `min_size` and `max_size`, and the backbone's `size_divisibility`."""
        super().__init__()
        self.config = config
        self.size_divisibility = size_divisibility
        self.has_padding = size_divisibility > 1

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the first four fields of `ImageBatch` for `image` (height, width, 3)."""
        original_size: Any = _convert_to_float64(image.shape[1]), _convert_to_float64(image.shape[0])
        scale: Any = get_resize_scale(original_size, self.config, FLOAT64_OPS)
        resized_size: Any = get_resized_size(original_size, scale, FLOAT64_OPS, should_round_size_down(self.config))
        size = torch.stack(resized_size)

        padded_size = size.clamp(min=MIN_PADDED_SIZE)
        if self.has_padding:
            padded_size = (padded_size / self.size_divisibility).ceil() * self.size_divisibility
            batch = _resize_batch(image[None], size.long())
            batch = _pad_batch(batch, size.long(), padded_size.long())
        else:  # Stretch a side below MIN_PADDED_SIZE, since padding it would add a mask to every layer.
            size = padded_size
            batch = _resize_batch(image[None], size.long())

        original_sizes = torch.stack(original_size)[None]
        return batch.permute(0, 3, 1, 2), size[None].float(), original_sizes.float(), scale[None].float()
