"""The splits that an existing run had. Those of a format 1 run are reconstructed, and verified by its fingerprint."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ...config import DatasetConfig, TrainConfig
from ...data.annotation import ValidationReport
from ...data.readers.records import SplitRule
from ...data.split_loading import TrainingData, read_training_splits
from ...data.trained_images import TrainedImages
from ...options import InputError
from ..checkpoint.format import Checkpoint
from ..checkpoint.loading import load_checkpoint


def _is_run_data(data: TrainingData, checkpoint: Checkpoint) -> bool:
    """Return whether `data` has the training split of the run that saved `checkpoint`."""
    assert checkpoint.training_state is not None
    return bool(data.train.compute_fingerprint() == checkpoint.training_state["data"]["train"])


def read_run_splits(config: TrainConfig, checkpoint: Checkpoint) -> tuple[TrainingData, ValidationReport]:
    """Return the splits of the run with `config` that saved the last.pt `checkpoint`, and the unlogged messages.

    In format 1 the ids depended on whether the dataset's directory had siblings, such as `runs`, so both are tried.
    """
    trained_images = checkpoint.trained_images
    report = ValidationReport()
    data = read_training_splits(config, trained_images, report)
    if trained_images.split_rule == SplitRule.FORMAT_1 and not _is_run_data(data, checkpoint):
        nested_report = ValidationReport()
        nested_images = replace(trained_images, split_rule=SplitRule.FORMAT_1_NESTED)
        with suppress(InputError):
            nested_data = read_training_splits(config, nested_images, nested_report)
            if _is_run_data(nested_data, checkpoint):
                return nested_data, nested_report
    return data, report


def _resolve_dataset_paths(config: DatasetConfig) -> set[Path]:
    return {Path(path).expanduser().resolve() for path in config.voc_data_dir}


def _recover_trained_images(load_path: str, config: DatasetConfig) -> TrainedImages:
    """Return the images that the format 1 detector at `load_path` was trained on, as far as they can be determined.

    They are known if its run's last.pt exists, and matches the dataset of `config` or the one that the run stored. On
    another dataset, only the hold-out by id is kept of its split rule.
    """
    path = Path(load_path).expanduser()
    last_path = (path if path.is_dir() else path.parent) / "last.pt"
    unknown_images = TrainedImages(SplitRule.FORMAT_1)
    try:
        checkpoint = load_checkpoint(last_path)
    except InputError:
        return unknown_images
    if checkpoint.training_state is None or not checkpoint.trained_images.split_rule.is_format_1:
        return unknown_images
    run_config = TrainConfig(**checkpoint.training_state["options"])
    is_same_dataset = not config.voc_data_dir or _resolve_dataset_paths(run_config) == _resolve_dataset_paths(config)
    fallback_images = unknown_images if is_same_dataset else TrainedImages(SplitRule.ID)
    for paths in dict.fromkeys(filter(None, [config.voc_data_dir, run_config.voc_data_dir])):
        with suppress(InputError):
            data, _ = read_run_splits(replace(run_config, voc_data_dir=paths), checkpoint)
            if not _is_run_data(data, checkpoint):
                continue
            if is_same_dataset or paths == config.voc_data_dir:
                return data.trained_images
            return replace(data.trained_images, split_rule=SplitRule.ID)
    return fallback_images


def resolve_trained_images(stored_images: TrainedImages, load_path: str, config: DatasetConfig) -> TrainedImages:
    """Return `stored_images`, the record in `load_path`, or for format 1 its reconstruction from `config`."""
    is_recorded = bool(stored_images.entries) or not stored_images.split_rule.is_format_1
    return stored_images if is_recorded else _recover_trained_images(load_path, config)
