"""The images of each training step, as a function of the seed and the step, so that a run can resume at any step."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

BATCHES_PER_GROUP = 50  # Images are sorted by aspect ratio within groups of this many batches.
SCALE_OFFSETS = np.linspace(-1, 1, 5)  # In units of `scale_jitter`. Each distinct shape costs a GPU some setup time.


class SampleSpec(NamedTuple):
    """An image, and the random choices that make a training sample of it."""

    image_index: int
    flip: bool
    seed: int  # of the augmentations, and of the sampling of anchors and RoIs
    scale_factor: float  # multiplies the input size; it is constant within a batch, so that it adds no padding


def draw_sample_specs(
    image_indices: np.ndarray, scale_jitter: float, rng: np.random.Generator
) -> list[list[SampleSpec]]:
    """Draw from `rng` the specs of `image_indices` (batches, batch size), with scale factors in 1 ± `scale_jitter`."""
    flips = rng.random(image_indices.shape) < 0.5
    seeds: np.ndarray = rng.integers(2**31, size=image_indices.shape)
    scale_factors = 1 + scale_jitter * rng.choice(SCALE_OFFSETS, len(image_indices))
    batches = zip(image_indices.tolist(), flips.tolist(), seeds.tolist(), scale_factors.tolist(), strict=True)
    return [
        [
            SampleSpec(image_index, flip, seed, scale_factor)
            for image_index, flip, seed in zip(batch_indices, batch_flips, batch_seeds, strict=True)
        ]
        for batch_indices, batch_flips, batch_seeds, scale_factor in batches
    ]


@dataclass(frozen=True)
class TrainingBatchSampler:
    aspect_ratios: np.ndarray  # width / height of each image
    global_batch_size: int
    seed: int
    scale_jitter: float = 0

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(len(self.aspect_ratios) / self.global_batch_size)

    def get_epoch_batches(self, epoch: int) -> list[list[SampleSpec]]:
        """Return every image once, in batches of similar aspect ratio. Repeated images fill the last batch."""
        rng = np.random.default_rng([self.seed, epoch])
        indices = rng.permutation(len(self.aspect_ratios))
        indices = np.resize(indices, self.steps_per_epoch * self.global_batch_size)
        groups = np.arange(len(indices)) // (BATCHES_PER_GROUP * self.global_batch_size)
        indices = indices[np.lexsort((self.aspect_ratios[indices], groups))]
        batches = rng.permutation(indices.reshape(-1, self.global_batch_size))
        return draw_sample_specs(batches, self.scale_jitter, rng)

    def iterate_batches(self, start: int, stop: int, rank: int = 0, world_size: int = 1) -> Iterator[list[SampleSpec]]:
        """Yield the part of each global batch for `rank` of `world_size`, from step `start` to `stop` - 1."""
        local_batch_size = self.global_batch_size // world_size
        for epoch in range(start // self.steps_per_epoch, math.ceil(stop / self.steps_per_epoch)):
            first_step = epoch * self.steps_per_epoch
            for batch in self.get_epoch_batches(epoch)[max(start - first_step, 0) : stop - first_step]:
                yield batch[rank * local_batch_size : (rank + 1) * local_batch_size]
