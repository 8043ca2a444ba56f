"""The options and fingerprints that a run stores, and their validation when it resumes."""

import logging
import os
import shlex
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...config import INITIAL_WEIGHTS_OPTIONS, ModelConfig, TrainConfig
from ...data.augmentations import Augmentation
from ...data.classes import parse_classes_option
from ...data.split_loading import TrainingData
from ...model.faster_rcnn import FasterRCNN
from ...options import InputError
from ..checkpoint.format import Checkpoint
from ..checkpoint.modifications import check_same_modifications, find_modified_modules
from ..cli import get_program_name

logger = logging.getLogger(__name__)

IMMUTABLE_OPTIONS = {
    *ModelConfig().to_dict(),
    *INITIAL_WEIGHTS_OPTIONS,
    "caffe_pretrain",
    "recipe",
    "seed",
    "flip",
    "feature_cache",
    "scale_jitter",
    "use_adam",
    "train_split",
    "val_split",
}
_RESTART_HINT = "To start a new run from these weights, pass --load_path instead of --resume"


def serialize_options(config: TrainConfig) -> dict[str, Any]:
    """Return the options of `config` as a run stores them, independent of the working directory."""
    directories = tuple(str(Path(directory).expanduser().absolute()) for directory in config.voc_data_dir)
    return config.to_dict() | {"voc_data_dir": directories, "classes": parse_classes_option(config.classes)}


def find_changed_options(config: TrainConfig, run_options: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Return the old and new value of each explicit option in `config` that differs from the stored `run_options`."""
    old_options = TrainConfig(**run_options).to_dict()
    new_options = serialize_options(config)
    return {
        name: (old_options[name], new_options[name])
        for name in config.get_explicit_options()
        if old_options[name] != new_options[name] and name not in ("resume", "out")
    }


def check_changed_options(config: TrainConfig, run_options: dict[str, Any]) -> None:
    """Log the options in which `config` differs from `run_options`, or raise `InputError` if one is immutable."""
    changes = find_changed_options(config, run_options)
    errors = [f"--{name} was {old}, not {new}" for name, (old, new) in changes.items() if name in IMMUTABLE_OPTIONS]
    if errors:
        raise InputError(f"a resumed run cannot change these options: {'; '.join(errors)}. {_RESTART_HINT}")
    for name, (old, new) in changes.items():
        logger.info(f"--{name} changes from {old} to {new}")


def compute_fingerprints(data: TrainingData) -> dict[str, str]:
    """Return the fingerprint of each split in `data`, by role."""
    splits = {"train": data.train, **data.evaluation_splits}
    return {role: split.compute_fingerprint() for role, split in splits.items()}


def check_data_unchanged(checkpoint: Checkpoint, data: TrainingData, global_batch_size: int) -> None:
    """Raise `InputError` unless the run in `checkpoint` had this `global_batch_size`, and trained on `data`."""
    assert checkpoint.training_state is not None
    saved_batch_size = checkpoint.training_state["global_batch"]
    if saved_batch_size != global_batch_size:
        raise InputError(
            f"the run had a global batch size of {saved_batch_size}, but --batch_size x --accumulate x processes is "
            f"now {global_batch_size}"
        )
    if checkpoint.class_names != data.classes:
        saved_names, names = ", ".join(checkpoint.class_names), ", ".join(data.classes)
        raise InputError(f"the classes were {saved_names}, not {names}. {_RESTART_HINT}")
    for role, fingerprint in compute_fingerprints(data).items():
        if checkpoint.training_state["data"].get(role, fingerprint) == fingerprint:
            continue
        if role != "test":
            raise InputError(f"the {role} images or their labels have changed since the run was saved. {_RESTART_HINT}")
        logger.warning("the test images or their labels have changed, so earlier evaluations are not comparable")


def describe_customizations(model: FasterRCNN, augmentations: Sequence[Augmentation]) -> dict[str, list[str]]:
    """Return the names of the caller's `augmentations`, and of the modules and losses that it changed in `model`."""
    return {
        "modified_modules": list(find_modified_modules(model, include_losses=True)),
        "augmentations": [getattr(function, "__name__", type(function).__name__) for function in augmentations],
    }


def check_customizations_unchanged(training_state: dict[str, Any], customizations: dict[str, list[str]]) -> None:
    """Raise `InputError` unless `training_state` was saved with these `customizations`."""
    check_same_modifications(training_state.get("modified_modules", []), customizations["modified_modules"])
    saved_names = training_state.get("augmentations", [])
    if saved_names != customizations["augmentations"]:
        raise InputError(
            f"the run had the augmentations {saved_names}, but now has {customizations['augmentations']}. "
            "In Python, pass the same ones to fit as augmentations="
        )


def format_resume_command(run_directory: Path, world_size: int) -> str:
    """Return the shell command that resumes `run_directory` with `world_size` processes."""
    join_arguments = subprocess.list2cmdline if os.name == "nt" else shlex.join
    arguments = join_arguments(["train", "--resume", f"--out={run_directory}"])
    if world_size == 1:
        return f"{get_program_name()} {arguments}"
    return f"torchrun <its options as before> train.py {arguments}"
