"""`--feature_cache`: the output of a frozen backbone's body, computed once for each image."""

import hashlib
import inspect
import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..config import TrainConfig
from ..data.collate import collate_ground_truth, collate_image_sizes, collate_images, copy_to_device
from ..data.samples import InputImage, TrainingSample
from ..data.transforms import flip_boxes
from ..model.backbones.base import Backbone
from ..model.backends.module_checks import has_custom_call
from ..model.structures import FeatureMap, GroundTruth, ImageBatch
from ..options import InputError
from .devices import Runtime
from .feature_store import FeatureStore
from .tensor_hash import hash_tensor

logger = logging.getLogger(__name__)

type Levels = dict[int, Tensor]  # one image's features by stride: (h, w, channels) float16, without padding


def check_body_is_frozen(backbone: Backbone) -> None:
    """Raise `InputError` if a cached output of the body of `backbone` could differ from a new one."""
    body = backbone.get_body()
    advice = "pass --feature_cache=false"
    for name, parameter in body.named_parameters():
        if parameter.requires_grad:
            raise InputError(f"--feature_cache needs a frozen backbone, but {name} is trained; freeze it, or {advice}")
    for name, module in [("the backbone", backbone), *body.named_modules()]:
        if module.training and isinstance(module, nn.Dropout | nn.BatchNorm2d):
            raise InputError(f"--feature_cache needs a constant output, but {name} is in training mode; {advice}")
        if has_custom_call(module):
            raise InputError(f"--feature_cache would skip the hook of {name or 'the backbone'}; {advice}")


def _hash_body(backbone: Backbone, runtime: Runtime) -> "hashlib._Hash":
    """Return a hash of everything but the image that determines the body's output: source, weights and runtime."""
    body = backbone.get_body()
    runtime_settings = (
        runtime.device.type,
        runtime.precision,
        runtime.kernels,
        runtime.use_bf16_transformer,
        torch.__version__,
    )
    digest = hashlib.sha256(repr((body, backbone.normalization, runtime_settings)).encode())
    for module_type in dict.fromkeys(map(type, [backbone, *body.modules()])):
        with suppress(OSError, TypeError):  # A class from an interactive session has no source file.
            digest.update(Path(inspect.getfile(module_type)).read_bytes())
    for tensor in body.state_dict().values():
        hash_tensor(digest, tensor)
    return digest


def _pad_cells(tensor: Tensor, column_count: int, row_count: int) -> Tensor:
    """Return `tensor` (h, w, channels), padded with zeros to (`row_count`, `column_count`, channels)."""
    return F.pad(tensor, (0, 0, 0, column_count - tensor.shape[1], 0, row_count - tensor.shape[0]))


def flip_features(sample: TrainingSample, levels: Levels) -> tuple[TrainingSample, Levels]:
    """Return `sample` with flipped boxes, and its flipped `levels`.

    Only whole cells can be flipped, so the image's width becomes that of the cells.
    """
    width = max(tensor.shape[1] * stride for stride, tensor in levels.items())
    flipped_levels = {
        stride: _pad_cells(tensor, width // stride, tensor.shape[0]).flip(1) for stride, tensor in levels.items()
    }
    image = sample.image._replace(size=(width, sample.image.size[1]))
    return sample._replace(image=image, boxes=flip_boxes(sample.boxes, width).clip(min=0)), flipped_levels


class FeatureCache:
    """Supplies the `body_features` of batches. A result is the same whether it is read or computed."""

    def __init__(self, backbone: Backbone, runtime: Runtime, config: TrainConfig) -> None:
        """Open the cache of `config` for `backbone`, which runs with `runtime`."""
        check_body_is_frozen(backbone)
        self.backbone = backbone
        self.runtime = runtime
        self._body_digest = _hash_body(backbone, runtime)
        self._store = FeatureStore(Path(config.feature_cache_dir).expanduser(), round(config.feature_cache_gb * 1e9))
        logger.info(f"Features are cached in {self._store.directory}, up to {config.feature_cache_gb:g} GB")

    @torch.no_grad()
    def _compute_levels(self, image: InputImage) -> Levels:
        batch = collate_images([image], self.runtime.device, self.backbone.size_divisibility)
        with self.runtime.autocast():
            features = self.backbone.run_body(batch)
        levels = {}
        for level in features:
            column_count, row_count = level.valid_sizes[0].int().tolist()
            levels[level.stride] = level.tensor[0, :, :row_count, :column_count].movedim(0, 2).half().contiguous().cpu()
        return levels

    def _get_levels(self, image: InputImage) -> Levels:
        """Return the body's output for `image`, from the store if it is there."""
        digest = self._body_digest.copy()
        digest.update(repr(image.size).encode())
        hash_tensor(digest, image.pixels)
        key = digest.hexdigest()
        if tensors := self._store.read_tensors(key):
            return {int(stride): tensor for stride, tensor in tensors.items()}
        levels = self._compute_levels(image)
        self._store.write_tensors(key, {str(stride): tensor for stride, tensor in levels.items()})
        return levels

    def _collate_levels(self, images: Sequence[InputImage], levels_by_image: Sequence[Levels]) -> ImageBatch:
        """Return a batch of `images` without pixels, with `levels_by_image` padded to one size as `body_features`."""
        device = self.runtime.device
        batch = collate_image_sizes(images, torch.empty(len(images), 3, 0, 0, device=device), has_padding=True)
        features = []
        for stride in sorted(levels_by_image[0]):
            tensors = [levels[stride] for levels in levels_by_image]
            sizes = [(tensor.shape[1], tensor.shape[0]) for tensor in tensors]
            column_count, row_count = map(max, zip(*sizes, strict=True))
            padded = torch.stack([_pad_cells(tensor, column_count, row_count) for tensor in tensors])
            valid_sizes = copy_to_device(torch.tensor(sizes, dtype=torch.float32), device)
            features.append(FeatureMap(copy_to_device(padded, device).float().movedim(3, 1), valid_sizes, stride))
        return batch._replace(body_features=tuple(features))

    def collate_images(self, images: Sequence[InputImage]) -> ImageBatch:
        """Return `images` as a batch of cached features."""
        return self._collate_levels(images, [self._get_levels(image) for image in images])

    def collate_samples(self, samples: Sequence[TrainingSample], should_flip: bool) -> tuple[ImageBatch, GroundTruth]:
        """Return `samples` as a batch of cached features, and its ground truth.

        If `should_flip`, a sample with the `flip` flag has its features flipped, so it needs no second entry.
        """
        sample_level_pairs = [(sample, self._get_levels(sample.image)) for sample in samples]
        sample_level_pairs = [
            flip_features(sample, levels) if should_flip and sample.flip else (sample, levels)
            for sample, levels in sample_level_pairs
        ]
        samples = [sample for sample, _ in sample_level_pairs]
        images = self._collate_levels(
            [sample.image for sample in samples], [levels for _, levels in sample_level_pairs]
        )
        return images, collate_ground_truth(samples, self.runtime.device)
