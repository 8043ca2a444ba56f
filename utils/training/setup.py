"""Everything before the first step: options, data, the model's initial weights and the run directory."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from ...config import INITIAL_WEIGHTS_OPTIONS, ModelConfig, TrainConfig, resolve_config
from ...data.anchor_statistics import check_anchors
from ...data.annotation import Annotation
from ...data.augmentations import Augmentation
from ...data.dataset import DetectionDataset
from ...data.split_loading import TrainingData, load_training_splits
from ...data.tiles import count_training_samples
from ...data.trained_images import TrainedImages
from ...model.backbones.base import get_backbone_class
from ...model.faster_rcnn import FasterRCNN
from ...options import InputError, format_option
from ..checkpoint.format import Checkpoint, get_tensor_shapes
from ..checkpoint.loading import load_checkpoint, prefix_errors
from ..checkpoint.pretrained import load_pretrained_backbone
from ..checkpoint.transfer import adapt_checkpoint
from ..devices import Runtime
from ..distributed import DistributedContext
from ..feature_cache import check_body_is_frozen
from ..writers.tensorboard import check_tensorboard_is_installed
from .resume import (
    IMMUTABLE_OPTIONS,
    check_changed_options,
    check_customizations_unchanged,
    check_data_unchanged,
    compute_fingerprints,
    describe_customizations,
    find_changed_options,
)
from .run_directory import create_run_directory, lock_run_to_resume, read_run_options
from .run_splits import read_run_splits, resolve_trained_images

logger = logging.getLogger(__name__)

PER_MACHINE_OPTIONS = {
    *INITIAL_WEIGHTS_OPTIONS,
    "caffe_pretrain",
    "classes",
    "device",
    "feature_cache_dir",
    "feature_cache_gb",
    "num_workers",
    "out",
    "port",
    "tensorboard",
    "test_num_workers",
}


@dataclass(frozen=True)
class TrainingSetup:
    config: TrainConfig  # resolved
    runtime: Runtime
    data: TrainingData
    dataset: DetectionDataset
    model: FasterRCNN  # on the runtime's device
    customizations: dict[str, list[str]]  # see `describe_customizations`
    training_state: dict[str, Any] | None  # if the run resumes
    run_directory: Path


class _PreviousRun(NamedTuple):
    directory: Path | None = None
    options: dict[str, Any] | None = None
    checkpoint: Checkpoint | None = None


def _open_previous_run(config: TrainConfig, stack: ExitStack) -> _PreviousRun:
    """Lock the directory that `config` resumes until `stack` closes, and load its options and checkpoint."""
    directory = lock_run_to_resume(config, stack)
    path = directory / "last.pt"
    if path.exists():
        checkpoint = load_checkpoint(path)
        if checkpoint.training_state is None:
            raise InputError(f"{path}: it has weights but no training state; start from it with --load_path")
        return _PreviousRun(directory, checkpoint.training_state["options"], checkpoint)
    options = read_run_options(directory)
    if options and IMMUTABLE_OPTIONS.isdisjoint(find_changed_options(config, options)):
        logger.info(f"The run in {directory} ended before its first checkpoint, so it restarts with its options")
        return _PreviousRun(directory, options)
    logger.info(f"There is nothing to resume in {directory}, so a new run starts")
    return _PreviousRun(directory)


def load_source_checkpoint(config: TrainConfig) -> Checkpoint | None:
    """Return the checkpoint of `config.load_path`, or None if the run starts from a pretrained backbone."""
    if not config.load_path:
        get_backbone_class(config.backbone)  # This reports an unknown name before the dataset is read.
        return None
    source = load_checkpoint(config.load_path, config.classes, config.caffe_pretrain)
    if source.trained_images.split_rule.is_format_1:  # Format 1 has no `contrast` option, so use the default.
        return replace(source, model_config=replace(source.model_config, contrast=ModelConfig.contrast))
    return source


def get_training_history(
    config: TrainConfig, source: Checkpoint | FasterRCNN | None
) -> tuple[TrainedImages, tuple[str, ...]]:
    """Return the images and the classes that `source`, the initial weights of a run with `config`, was trained on."""
    if source is None:
        return TrainedImages(), ()
    if isinstance(source, FasterRCNN):
        return TrainedImages.from_json(source.trained_images), source.class_names
    return resolve_trained_images(source.trained_images, str(config.load_path), config), source.class_names


def resolve_train_config(
    config: TrainConfig, annotations: Sequence[Annotation] | None, model_config: ModelConfig | None
) -> TrainConfig:
    """Return `config` with the options of `model_config`, and with those of its recipe for `annotations` if given."""
    sample_count = None if annotations is None else count_training_samples(annotations, config, model_config)
    return resolve_config(config, image_count=sample_count, model_config=model_config)


def load_initial_checkpoint(
    config: TrainConfig,
    source: Checkpoint | None,
    class_names: tuple[str, ...],
    annotations: Sequence[Annotation] | None,
) -> tuple[TrainConfig, Checkpoint]:
    """Return the resolved `config` of a new run, and its initial weights: pretrained, or those of `source`.

    Args:
        config: the caller's options.
        source: the result of `load_source_checkpoint`.
        class_names: the dataset's classes.
        annotations: the training images, or None if `config` already has its recipe's options.
    """
    config = resolve_train_config(config, annotations, source.model_config if source else None)
    if source is None:
        return config, load_pretrained_backbone(config, class_names)
    return config, adapt_checkpoint(source, ModelConfig(**config.to_dict(ModelConfig)), class_names, config.seed)


def _check_custom_model(model: FasterRCNN, config: TrainConfig, class_names: tuple[str, ...]) -> None:
    """Raise `InputError` unless the caller's `model` was built for the resolved `config` and for `class_names`."""
    advice = "pass the same config to build_model and to fit"
    if model.class_names != class_names:
        raise InputError(f"model= has the classes {model.class_names}, but the dataset has {class_names}; {advice}")
    if config.load_path and config.load_path != model.load_path:
        raise InputError(f"--load_path={config.load_path} has no effect on model=, which lacks its weights; {advice}")
    for name, value in model.config.to_dict(ModelConfig).items():
        if getattr(config, name) != value:
            raise InputError(
                f"{format_option(name, getattr(config, name))} has no effect on model=, which was built with "
                f"{format_option(name, value)}; {advice}"
            )


def _load_modified_weights(model: FasterRCNN, config: TrainConfig) -> None:
    """Load the tensors of `config.load_path` that only a modified model has. `build_model` has loaded the others."""
    source = load_checkpoint(str(config.load_path), config.classes, config.caffe_pretrain)
    unmodified_shapes = Checkpoint.from_model(model).get_expected_shapes()
    shapes = {
        name: shape
        for name, shape in get_tensor_shapes(model.state_dict()).items()
        if shape != unmodified_shapes.get(name)
    }
    model.load_state_dict(source.select_matching_tensors(shapes), strict=False)


def _check_ranks_agree(config: TrainConfig, runtime: Runtime, data: TrainingData, context: DistributedContext) -> None:
    if context.world_size == 1:
        return
    options = config.to_dict() | {"precision": runtime.precision, "voc_data_dir": compute_fingerprints(data)}
    for rank_options in context.all_gather(options):
        for name in sorted(options.keys() - PER_MACHINE_OPTIONS):
            if rank_options[name] != options[name]:
                raise InputError(f"--{name} must be equal on all ranks: got {options[name]} and {rank_options[name]}")


def set_up_training(
    config: TrainConfig,
    model: FasterRCNN | None,
    augmentations: Sequence[Augmentation],
    context: DistributedContext,
    stack: ExitStack,
) -> TrainingSetup:
    """Prepare a run from the arguments of `fit`.

    Only the main process of `context` reads weights and uses the run directory, which is locked until `stack` closes.
    """
    previous = _PreviousRun()
    if config.resume:
        previous = context.run_on_main_process(lambda: _open_previous_run(config, stack))
    if previous.options:
        check_changed_options(config, previous.options)
        config = resolve_config(config, run_options=previous.options)
    training_state = previous.checkpoint.training_state if previous.checkpoint else None
    if config.tensorboard:
        check_tensorboard_is_installed()

    runtime = Runtime.from_config(config, training_state["kernels"] if training_state else None)
    get_source = cache(partial(load_source_checkpoint, config))
    if previous.checkpoint:
        data, report = read_run_splits(config, previous.checkpoint)
        report.log_and_raise()
    else:
        history = context.run_on_main_process(
            lambda: get_training_history(config, get_source() if model is None else model)
        )
        data = load_training_splits(config, *history)
    _check_ranks_agree(config, runtime, data, context)
    recipe_annotations = None if previous.options else data.train.annotations

    if previous.checkpoint:
        check_data_unchanged(previous.checkpoint, data, config.get_global_batch_size(context.world_size))
        with prefix_errors(f"{previous.directory}/last.pt"):
            model = previous.checkpoint.restore_model(model)
    elif model is not None:
        config = resolve_train_config(config, recipe_annotations, model.config)
        _check_custom_model(model, config, data.classes)
        model.init_weights(config.seed)
        if config.load_path:
            _load_modified_weights(model, config)
    else:
        main_config, checkpoint = context.run_on_main_process(
            lambda: load_initial_checkpoint(config, get_source(), data.classes, recipe_annotations)
        )
        shared_options = {
            name: value for name, value in main_config.to_dict().items() if name not in PER_MACHINE_OPTIONS
        }
        config = config.with_defaults(shared_options)
        model = checkpoint.build_model(config.seed)

    if not previous.checkpoint:
        check_anchors(data.train.annotations, config)
    model.trained_images = data.trained_images.to_json()
    customizations = describe_customizations(model, augmentations)
    if training_state:
        with prefix_errors(f"{previous.directory}/last.pt"):
            check_customizations_unchanged(training_state, customizations)
    dataset_config = config
    if config.feature_cache:
        check_body_is_frozen(model.backbone)
        dataset_config = replace(config, flip=False)  # The training step flips the features instead.
    return TrainingSetup(
        config=config,
        runtime=runtime,
        data=data,
        dataset=DetectionDataset(data.train.annotations, data.classes, dataset_config, augmentations),
        model=runtime.prepare_model(model),
        customizations=customizations,
        training_state=training_state,
        run_directory=previous.directory or context.run_on_main_process(lambda: create_run_directory(config, stack)),
    )
