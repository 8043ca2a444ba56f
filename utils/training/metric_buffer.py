"""Buffers the results of training steps on the device, so that the host synchronizes once for many steps."""

import math
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...config import LOSS_NAMES
from ...model.losses import Losses
from ..distributed import DistributedContext
from ..writers.base import StepRecord


class StepResult(NamedTuple):
    """The tensors of one step. Reading them synchronizes with the device."""

    losses: Losses
    skipped: Tensor  # whether the update was skipped; equal in every process


class PendingStep(NamedTuple):
    step: int
    epoch: int
    lr: float
    image_ids: list[str]
    result: StepResult


def _describe_skip_reason(image_ids: Sequence[str], per_image_losses: Sequence[Sequence[float]]) -> str:
    descriptions = [
        f"{name} is {value} on {image_id}"
        for image_id, losses in zip(image_ids, per_image_losses, strict=True)
        for name, value in zip(LOSS_NAMES, losses, strict=True)
        if not math.isfinite(value)
    ]
    return ", ".join(descriptions) or f"the gradient is not finite on {', '.join(image_ids)}"


def _copy_to_host(tensors: Sequence[Tensor]) -> list[np.ndarray]:
    """Return `tensors`, which may differ in length, as arrays, with one copy from the device."""
    lengths = [len(tensor) for tensor in tensors]
    host_tensor = torch.cat(list(tensors)).cpu()
    return [part.numpy() for part in host_tensor.split(lengths)]


class MetricBuffer:
    def __init__(self, context: DistributedContext) -> None:
        self.context = context
        self.pending_steps: list[PendingStep] = []
        self.consecutive_skip_count = 0
        self.reset_timer()

    def reset_timer(self) -> None:
        """Exclude the time so far from `images_per_second`."""
        self.start_time = time.perf_counter()

    def flush(self) -> list[StepRecord]:
        """Empty `pending_steps`, and return a record for each, averaged over the images of all processes."""
        steps = self.pending_steps
        self.pending_steps = []
        losses = [step.result.losses for step in steps]
        local_losses = torch.stack([step_losses.per_image_losses for step_losses in losses]).tolist()
        skipped = torch.stack([step.result.skipped for step in steps]).tolist()
        rpn_label_pairs = _copy_to_host([step_losses.rpn_label_pairs for step_losses in losses])
        roi_label_pairs = _copy_to_host([step_losses.roi_label_pairs for step_losses in losses])
        rank_results = self.context.all_gather(([step.image_ids for step in steps], local_losses))
        seconds_per_step = (time.perf_counter() - self.start_time) / len(steps)
        self.reset_timer()

        records = []
        for index, step in enumerate(steps):
            image_ids = [image_id for rank_ids, _ in rank_results for image_id in rank_ids[index]]
            per_image_losses = [row for _, rank_losses in rank_results for row in rank_losses[index]]
            means = [sum(column) / len(image_ids) for column in zip(*per_image_losses, strict=True)]
            self.consecutive_skip_count = self.consecutive_skip_count + 1 if skipped[index] else 0
            record = StepRecord(
                step=step.step,
                epoch=step.epoch,
                lr=step.lr,
                losses=dict(zip(LOSS_NAMES, means, strict=True)) | {"total_loss": sum(means)},
                images_per_second=round(len(image_ids) / seconds_per_step, 3),
                skip_reason=_describe_skip_reason(image_ids, per_image_losses) if skipped[index] else None,
                rpn_label_pairs=rpn_label_pairs[index],
                roi_label_pairs=roi_label_pairs[index],
            )
            records.append(record)
        return records
