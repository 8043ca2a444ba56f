"""The length of a run, and its learning rate at each step."""

import math
from dataclasses import dataclass

from ...config import PAPER_DROP_EPOCH, PAPER_EPOCHS, TrainConfig

MAX_DEFAULT_WARMUP_STEPS = 500


@dataclass(frozen=True)
class LRSchedule:
    total_steps: int
    base_lr: float
    warmup_steps: int
    decay_step: int
    decay_factor: float
    is_cosine: bool

    @classmethod
    def from_config(cls, config: TrainConfig, steps_per_epoch: int, global_batch_size: int) -> "LRSchedule":
        """Resolve the defaults in `config` for `steps_per_epoch` steps of `global_batch_size` images."""
        step_limits = []
        if config.max_steps:
            step_limits.append(config.max_steps)
        if config.epoch:
            step_limits.append(config.epoch * steps_per_epoch)
        total_steps = min(step_limits, default=PAPER_EPOCHS * steps_per_epoch)

        is_cosine = config.schedule == "cosine"
        warmup_steps = config.warmup_steps
        if warmup_steps is None:
            needs_warmup = is_cosine or global_batch_size > 1
            warmup_steps = min(MAX_DEFAULT_WARMUP_STEPS, total_steps // 10) if needs_warmup else 0

        decay_epoch = config.lr_drop_epoch
        if decay_epoch is None:
            decay_epoch = total_steps / steps_per_epoch * PAPER_DROP_EPOCH / PAPER_EPOCHS
            if total_steps != config.max_steps:  # A run that is counted in epochs decays at an epoch boundary.
                decay_epoch = round(decay_epoch)

        # The linear scaling rule for SGD, and the square-root rule for Adam.
        lr_scale = global_batch_size**0.5 if config.use_adam else global_batch_size
        decay_step = round(decay_epoch * steps_per_epoch)
        return cls(total_steps, config.lr * lr_scale, warmup_steps, decay_step, config.lr_decay, is_cosine)

    def get_lr(self, completed_steps: int) -> float:
        """Return the learning rate of the step that follows `completed_steps` steps."""
        lr = self.base_lr * min(1, (completed_steps + 1) / (self.warmup_steps + 1))
        if self.is_cosine:
            return lr * (1 + math.cos(math.pi * completed_steps / self.total_steps)) / 2
        return lr * self.decay_factor if completed_steps >= self.decay_step else lr
