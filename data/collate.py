"""From decoded images to the model's batch. Images are copied to the device as decoded, and resized there."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..model.structures import IGNORE_INDEX, GroundTruth, ImageBatch
from .samples import InputImage, TrainingSample
from .transforms import Size, resize_image

CPU = torch.device("cpu")
MIN_PADDED_SIZE = 16  # One cell at VGG16's stride.


def _round_up(value: int, multiple: int) -> int:
    return math.ceil(value / multiple) * multiple


def copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Return `tensor` on `device`. A copy from pinned memory does not block the host."""
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def get_padded_size(images: Sequence[InputImage], size_divisibility: int = 1) -> Size:
    """Return the smallest size that contains each of `images` and whose sides are multiples of `size_divisibility`."""
    width = max(MIN_PADDED_SIZE, *(image.size[0] for image in images))
    height = max(MIN_PADDED_SIZE, *(image.size[1] for image in images))
    return _round_up(width, size_divisibility), _round_up(height, size_divisibility)


def collate_images(images: Sequence[InputImage], device: torch.device, size_divisibility: int = 1) -> ImageBatch:
    """Resize `images` on `device`, and pad them to one size whose sides are multiples of `size_divisibility`."""
    padded_width, padded_height = get_padded_size(images, size_divisibility)
    batch = torch.zeros(len(images), padded_height, padded_width, 3, dtype=torch.float32, device=device)
    for index, image in enumerate(images):
        width, height = image.size
        batch[index, :height, :width] = resize_image(copy_to_device(image.pixels, device), image.size)

    # With a size divisibility the flag is constant, so that each padded size needs only one CUDA graph.
    has_padding = size_divisibility > 1 or any(tuple(image.size) != (padded_width, padded_height) for image in images)
    return collate_image_sizes(images, batch.permute(0, 3, 1, 2), has_padding)


def collate_image_sizes(images: Sequence[InputImage], tensor: Tensor, has_padding: bool) -> ImageBatch:
    """Return an `ImageBatch` with the fields `tensor` and `has_padding`, and the sizes of `images` on its device."""
    metadata_rows = [[*image.size, *image.original_size, image.scale] for image in images]
    metadata = copy_to_device(torch.tensor(metadata_rows, dtype=torch.float32), tensor.device)
    return ImageBatch(
        tensor=tensor,
        image_sizes=metadata[:, 0:2],
        original_sizes=metadata[:, 2:4],
        scales=metadata[:, 4],
        has_padding=has_padding,
    )


def collate_ground_truth(
    samples: Sequence[TrainingSample], device: torch.device, box_count_multiple: int = 1
) -> GroundTruth:
    """Return the objects of `samples` on `device`, padded to a multiple of `box_count_multiple` rows."""
    row_count = _round_up(max(1, *(len(sample.labels) for sample in samples)), box_count_multiple)
    boxes = np.zeros((len(samples), row_count, 4), np.float32)
    labels = np.full((len(samples), row_count), IGNORE_INDEX, np.int64)
    for index, sample in enumerate(samples):
        boxes[index, : len(sample.labels)] = sample.boxes
        labels[index, : len(sample.labels)] = sample.labels
    seeds = np.array([sample.seed for sample in samples], np.int64)
    return GroundTruth(*(copy_to_device(torch.from_numpy(array), device) for array in (boxes, labels, seeds)))


def collate_samples(samples: Sequence[TrainingSample], size_divisibility: int = 1) -> tuple[ImageBatch, GroundTruth]:
    """Return the model's two training inputs, on the CPU. This is the `collate_fn` for a `DetectionDataset`.

    Args:
        samples: the B samples of a batch.
        size_divisibility: the backbone's attribute of that name, which is 1 for VGG16.
    """
    images = collate_images([sample.image for sample in samples], CPU, size_divisibility)
    return images, collate_ground_truth(samples, CPU)
