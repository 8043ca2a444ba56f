"""The training losses on the images of `--val_split`."""

import math
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np

from ...config import LOSS_NAMES
from ...data.annotation import Split, ValidationReport
from ...data.dataset import DetectionDataset
from ...data.progress import make_progress_bar
from ...data.sampler import SampleSpec
from ...data.samples import TrainingSample
from ...data.split_checks import filter_trainable_annotations
from ...data.workers import map_in_workers, resolve_worker_count
from ...options import InputError
from ..distributed import DistributedContext
from .setup import TrainingSetup


def compute_validation_losses(
    compute_sample_losses: Callable[[TrainingSample], list[float]],
    split: Split,
    setup: TrainingSetup,
    context: DistributedContext,
    stop_signals: Sequence[int],
) -> dict[str, float] | None:
    """Return the finite means of the four losses and of `total_loss`, or None if a signal interrupted them.

    There is no augmentation, and an image's index is the seed of its sampled anchors and RoIs, so that the losses of
    two evaluations differ only by the weights.

    Args:
        compute_sample_losses: returns the losses of one sample, in the order of `LOSS_NAMES`.
        split: supplies the images.
        setup: supplies the classes and the options.
        context: its processes divide the images, and each receives the result.
        stop_signals: the computation stops when this list becomes non-empty.
    """
    class_names = setup.data.classes
    annotations = filter_trainable_annotations(split.annotations, class_names, ValidationReport())
    dataset = DetectionDataset(annotations, class_names, replace(setup.config, flip=False))
    local_indices = range(context.rank, len(dataset), context.world_size)
    specs = [SampleSpec(index, flip=False, seed=index, scale_factor=1) for index in local_indices]
    worker_count = resolve_worker_count(setup.config.test_num_workers, setup.runtime.device)
    local_losses = []
    error = None
    with closing(map_in_workers(dataset.__getitem__, specs, worker_count)) as samples:
        for sample in make_progress_bar(samples, f"Computing the losses of {split.name}", len(specs)):
            if isinstance(sample, InputError):
                error = sample  # It is raised after the all-gather, so that no other rank waits forever.
                break
            if stop_signals:
                break
            local_losses.append(compute_sample_losses(sample))

    rank_losses, errors = zip(*context.all_gather((local_losses, error)), strict=True)
    if first_error := next(filter(None, errors), None):
        raise first_error
    per_image_losses = [image_losses for losses in rank_losses for image_losses in losses]
    if len(per_image_losses) < len(dataset):
        return None
    if not per_image_losses:
        return {}
    means = dict(zip(LOSS_NAMES, np.mean(per_image_losses, axis=0).tolist(), strict=True))
    means["total_loss"] = sum(means.values())
    return {name: mean for name, mean in means.items() if math.isfinite(mean)}
