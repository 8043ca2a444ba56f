"""Temporary changes to random generators and to a model, which are reverted on exit."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import nn

from ..model.faster_rcnn import FasterRCNN


@contextmanager
def seed_generators(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch's default generators of the CPU and of `device` with `seed`, for dropout and layer initialization."""
    accelerators = [device] if device.type in ("cuda", "mps") else []
    with torch.random.fork_rng(accelerators, device_type=device.type if accelerators else "cpu"):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
        elif device.type == "mps":
            torch.mps.manual_seed(seed)
        yield


@dataclass
class _EvalModeState:
    training_modules: list[nn.Module]
    context_count: int = 0


_eval_mode_states: dict[FasterRCNN, _EvalModeState] = {}
_eval_mode_lock = threading.Lock()


@contextmanager
def eval_mode(model: FasterRCNN) -> Iterator[None]:
    """Put every module of `model` in evaluation mode. The last thread to exit restores each module's own mode."""
    with _eval_mode_lock:
        if model not in _eval_mode_states:
            _eval_mode_states[model] = _EvalModeState([module for module in model.modules() if module.training])
            if _eval_mode_states[model].training_modules:
                model.eval()
        state = _eval_mode_states[model]
        state.context_count += 1
    try:
        yield
    finally:
        with _eval_mode_lock:
            state.context_count -= 1
            if state.context_count == 0:
                del _eval_mode_states[model]
                if model in state.training_modules:
                    model.backend.free_memory()
                for module in state.training_modules:
                    module.training = True


@contextmanager
def preserve_config(model: FasterRCNN | None) -> Iterator[None]:
    """Restore the `config` of the caller's `model`, in which loading a checkpoint sets the inference options."""
    config = getattr(model, "config", None)
    try:
        yield
    finally:
        if model is not None and config is not None:
            model.config = config
