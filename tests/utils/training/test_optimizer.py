"""The optimizer's parameter groups."""

import pytest
from support import (
    CPU,
    TINY_MODEL,
    make_tiny_model,
    make_tiny_sample,
)

from frcnn import TrainConfig
from frcnn.trainer import TrainingStep
from frcnn.utils.devices import Runtime
from frcnn.utils.training.optimizer import get_trainable_parameters


def test_new_lr_factor_scales_only_the_updates_of_new_layers():
    initial_state_dict = make_tiny_model().state_dict()
    runtime = Runtime(CPU, "fp32", "plain")
    update_norms = {}
    for factor in (1, 4):
        model = runtime.prepare_model(make_tiny_model())
        TrainingStep(model, runtime, TrainConfig(**TINY_MODEL, new_lr_factor=factor)).run([make_tiny_sample()], 1.0)
        update_norms[factor] = {
            name: float((parameter.detach() - initial_state_dict[name]).norm())
            for name, parameter in get_trainable_parameters(model).items()
        }
    for name, norm in update_norms[1].items():
        is_pretrained = name.startswith(("backbone", "head.fc"))
        assert norm > 0, name
        assert update_norms[4][name] == pytest.approx(norm * (1 if is_pretrained else 4), rel=1e-3)
