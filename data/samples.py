"""A decoded image, and a training sample. Resizing is deferred, so that it can run on the model's device."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..config import SizeConfig
from ..options import InputError
from .annotation import Annotation
from .image_files import EncodedImage
from .images import ImageSource, read_image
from .large_images import subsample_large_image
from .transforms import Size, get_resize_scale, get_resized_size, resize_boxes, resize_image, should_round_size_down


class InputImage(NamedTuple):
    pixels: Tensor  # (height, width, 3) RGB in 0..255, at either `size` or `original_size`
    size: Size  # width and height that the model receives
    original_size: Size
    scale: float  # the resize factor, before `size` was rounded


class TrainingSample(NamedTuple):
    """A training image and its objects. An augmentation reads `pixels`, `boxes` and `labels`, and calls `replace`."""

    id: str
    image: InputImage
    boxes: np.ndarray  # (N, 4) x1, y1, x2, y2 in the resized image
    labels: np.ndarray  # (N,) int64 class indices from 0
    seed: int  # determines the augmentations' random numbers, and the sampled anchors and RoIs
    flip: bool = False  # whether the batch sampler selected this sample for `flip_horizontally`

    @property
    def pixels(self) -> Tensor:
        """The resized image: (height, width, 3) float32 RGB in 0..255."""
        return resize_image(self.image.pixels, self.image.size)

    def replace(
        self,
        pixels: Tensor | np.ndarray | None = None,
        boxes: Tensor | np.ndarray | None = None,
        labels: Tensor | np.ndarray | None = None,
    ) -> "TrainingSample":
        """Return a copy with new values for the arguments that are not None.

        Args:
            pixels: (height, width, 3) RGB in 0..255, of any size. The model receives it without further resizing.
            boxes: (N, 4) in the coordinates of `pixels`.
            labels: (N,) class indices.
        """
        image = self.image
        if pixels is not None:
            pixels = torch.from_numpy(np.ascontiguousarray(pixels))
            if pixels.ndim != 3 or pixels.shape[2] != 3 or pixels.numel() == 0:
                raise InputError(f"pixels has shape {tuple(pixels.shape)}, expected (height, width, 3)")
            image = image._replace(pixels=pixels, size=(pixels.shape[1], pixels.shape[0]))
        new_boxes = self.boxes if boxes is None else np.asarray(boxes)
        new_labels = self.labels if labels is None else np.asarray(labels).astype(np.int64)
        if new_boxes.shape != (len(new_labels), 4):
            raise InputError(f"boxes has shape {new_boxes.shape}, expected ({len(new_labels)}, 4) to match labels")
        return self._replace(image=image, boxes=new_boxes, labels=new_labels)


def read_pixels(source: ImageSource | EncodedImage | Annotation, contrast: str) -> np.ndarray:
    """Return all of `source` as (height, width, 3) RGB with the model's `contrast`, oriented as its boxes are."""
    if not isinstance(source, Annotation):
        return read_image(source, contrast=contrast)
    assert source.image_path is not None
    pixels = read_image(source.image_path, source.apply_exif_orientation, contrast)
    size = pixels.shape[1], pixels.shape[0]
    has_expected_size = np.less_equal(source.window[2:], size).all() if source.window else size == source.size
    if not has_expected_size:
        raise InputError(f"{source.image_path}: its size has changed since the dataset was validated")
    return pixels


def prepare_image(pixels: np.ndarray, config: SizeConfig, scale_factor: float = 1) -> InputImage:
    """Compute the input size of `pixels` (height, width, 3) from `config`, times `scale_factor`."""
    original_size = pixels.shape[1], pixels.shape[0]
    scale = get_resize_scale(original_size, config) * scale_factor
    size = get_resized_size(original_size, scale, round_down=should_round_size_down(config))
    if scale < 0.5:  # The resized float32 image then has fewer bytes than the original uint8 one.
        tensor = resize_image(torch.from_numpy(subsample_large_image(pixels)), size)
    else:
        tensor = torch.from_numpy(pixels)
    return InputImage(tensor, size, original_size, scale)


def prepare_tile(pixels: np.ndarray, scale_factor: float = 1) -> InputImage:
    """Return the tile `pixels` (height, width, 3) as an input at full resolution, times `scale_factor`."""
    original_size = pixels.shape[1], pixels.shape[0]
    size = get_resized_size(original_size, scale_factor)
    return InputImage(torch.from_numpy(pixels), size, original_size, scale_factor)


def read_input_image(source: ImageSource | Annotation, config: SizeConfig, scale_factor: float = 1) -> InputImage:
    """Decode `source` with `config.contrast`, and call `prepare_image` with `config` and `scale_factor`."""
    return prepare_image(read_pixels(source, config.contrast), config, scale_factor)


def make_training_sample(
    image_id: str, image: InputImage, boxes: np.ndarray, labels: Sequence[int], seed: int = 0, flip: bool = False
) -> TrainingSample:
    """Return a sample from `boxes` (N, 4) in the original pixels of `image`. The other arguments are its fields."""
    resized_boxes = resize_boxes(boxes, image.original_size, image.size)
    return TrainingSample(image_id, image, resized_boxes, np.array(labels, np.int64), seed, flip)
