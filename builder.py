"""The model and the dataset that `fit` would use, for callers who modify them or write their own training loop."""

import os
from collections.abc import Sequence
from dataclasses import replace

import torch

from .config import RuntimeConfig, TrainConfig
from .data.augmentations import Augmentation
from .data.dataset import DetectionDataset
from .data.split_loading import load_training_splits
from .model.faster_rcnn import FasterRCNN
from .utils.checkpoint.loading import load_checkpoint
from .utils.console import log_to_console
from .utils.devices import Runtime
from .utils.training.setup import (
    get_training_history,
    load_initial_checkpoint,
    load_source_checkpoint,
    resolve_train_config,
)


@log_to_console()
@torch.inference_mode(False)
def build_model(source: TrainConfig | str | os.PathLike[str]) -> FasterRCNN:
    """Return an unmodified model on the CPU, in training mode, to modify like any `nn.Module`.

    Args:
        source: a config gives the model that `fit(config)` starts from: with its dataset's classes, its recipe and its
            initial weights. The path of a checkpoint or run directory gives that detector without any modifications,
            with those of its weights that match; repeat the modifications, then call `Detector.load(path, model)`.
    """
    if isinstance(source, TrainConfig):
        source_checkpoint = load_source_checkpoint(source)
        data = load_training_splits(source, *get_training_history(source, source_checkpoint))
        config, checkpoint = load_initial_checkpoint(source, source_checkpoint, data.classes, data.train.annotations)
        model = replace(checkpoint, trained_images=data.trained_images).build_model(config.seed)
        model.load_path = config.load_path
        return model.set_backend(Runtime.from_config(config).build_backend())

    checkpoint = load_checkpoint(os.fspath(source))
    state_dict = checkpoint.select_matching_tensors(checkpoint.get_expected_shapes())
    model = replace(checkpoint, state_dict=state_dict).build_model()
    model.load_path = os.fspath(source)
    return model.set_backend(Runtime.from_config(RuntimeConfig(device="cpu")).build_backend())


@log_to_console()
def build_dataset(config: TrainConfig, augmentations: Sequence[Augmentation] = ()) -> DetectionDataset:
    """Return the training split that `fit(config)` uses.

    Args:
        config: names the dataset and the split, and supplies the image sizes and the built-in augmentations.
        augmentations: applied to each sample in order, after those that `config` enables.
    """
    source = load_source_checkpoint(config)
    data = load_training_splits(config, *get_training_history(config, source))
    model_config = source.model_config if source else None
    config = resolve_train_config(config, data.train.annotations, model_config)
    return DetectionDataset(data.train.annotations, data.classes, config, augmentations)
