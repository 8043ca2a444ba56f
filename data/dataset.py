"""The training images as a torch Dataset."""

from collections.abc import Sequence

import numpy as np
import torch
from torch.utils.data import Dataset

from ..config import TrainConfig
from ..options import InputError
from .annotation import Annotation
from .augmentations import Augmentation, build_augmentations
from .classes import get_class_indices
from .sampler import SampleSpec, draw_sample_specs
from .samples import TrainingSample, make_training_sample, read_input_image
from .tile_reader import TileReader
from .tiles import select_training_views


class DetectionDataset(Dataset[TrainingSample]):
    """Decodes and augments training images. Pass `collate_samples` as a DataLoader's `collate_fn`."""

    def __init__(
        self,
        annotations: Sequence[Annotation],
        class_names: Sequence[str],
        config: TrainConfig,
        augmentations: Sequence[Augmentation] = (),
    ) -> None:
        """Store the arguments. No image is read yet.

        Args:
            annotations: one for each image. `build_dataset` reads them from `config.voc_data_dir`.
            class_names: a sample's labels are indices into these.
            config: supplies the image sizes, `tile_size`, `contrast`, `flip` and `scale_jitter`.
            augmentations: applied in order, after those that `config` enables.
        """
        self.annotations = select_training_views(annotations, config.tile_size)  # one for each sample
        self._tile_reader = TileReader(self.annotations, config) if config.tile_size else None
        self.class_names = tuple(class_names)
        self.config = config
        self.augmentations = [*build_augmentations(config), *augmentations]

    def __len__(self) -> int:
        return len(self.annotations)

    def __getitem__(self, key: int | SampleSpec) -> TrainingSample:
        """Return one sample.

        Args:
            key: a `SampleSpec`, which determines every random choice, or an index, for which they are drawn from
                torch's global generator, as in any PyTorch dataset.
        """
        if isinstance(key, SampleSpec):
            spec = key
        else:
            rng = np.random.default_rng(int(torch.randint(2**31, ())))
            image_indices = np.array([[key]])  # one batch of one image
            spec = draw_sample_specs(image_indices, self.config.scale_jitter, rng)[0][0]

        annotation = self.annotations[spec.image_index]
        if self._tile_reader:
            image = self._tile_reader.read_view(spec.image_index, spec.scale_factor)
        else:
            image = read_input_image(annotation, self.config, spec.scale_factor)
        labels = get_class_indices(annotation.class_names, self.class_names)
        sample = make_training_sample(annotation.id, image, annotation.boxes, labels, spec.seed, spec.flip)

        rng = np.random.default_rng(spec.seed)
        for augmentation in self.augmentations:
            sample = augmentation(sample, rng)
            if not isinstance(sample, TrainingSample):
                raise InputError(f"{augmentation!r} returned {type(sample).__name__}, expected a TrainingSample")
        if ((sample.labels < 0) | (sample.labels >= len(self.class_names))).any():
            raise InputError(
                f"{sample.id}: its labels after augmentation are {sample.labels.tolist()}, "
                f"expected class indices from 0 to {len(self.class_names) - 1}"
            )
        return sample

    def get_aspect_ratios(self) -> np.ndarray:
        """Return width / height of each image."""
        return np.array([annotation.size[0] / annotation.size[1] for annotation in self.annotations if annotation.size])
