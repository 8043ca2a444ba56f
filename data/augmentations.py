"""Augmentations: functions from a training sample to a training sample, applied in the order of a list.

An augmentation takes all its random numbers from the generator that it receives, which is seeded from the sample. That
keeps a resumed run exact. It runs in loader threads, so it must be thread-safe.
"""

from collections.abc import Callable

import numpy as np

from ..config import TrainConfig
from .samples import TrainingSample
from .transforms import flip_boxes, flip_image

type Augmentation = Callable[[TrainingSample, np.random.Generator], TrainingSample]


def flip_horizontally(sample: TrainingSample, rng: np.random.Generator) -> TrainingSample:
    """Mirror `sample` if `sample.flip` is set. The batch sampler has drawn that flag, so `rng` is not used."""
    if not sample.flip:
        return sample
    image = sample.image._replace(pixels=flip_image(sample.image.pixels))
    return sample._replace(image=image, boxes=flip_boxes(sample.boxes, width=image.size[0]))


def build_augmentations(config: TrainConfig) -> list[Augmentation]:
    """Return the augmentations that `config` enables. Scale jitter is part of the resize; see `sampler.py`."""
    augmentations: list[Augmentation] = []
    if config.flip:
        augmentations.append(flip_horizontally)
    return augmentations
