"""The learning rate schedules."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from frcnn import TrainConfig
from frcnn.utils.training.schedule import LRSchedule


@pytest.mark.parametrize(
    ("options", "total_steps", "decay_step"),
    [
        ({}, 1400, 1000),
        ({"epoch": 7}, 700, 500),
        ({"epoch": 3}, 300, 200),
        ({"max_steps": 2800}, 2800, 2000),
        ({"lr_drop_epoch": 3}, 1400, 300),
    ],
)
def test_step_decay_defaults_to_ten_fourteenths_of_the_run(options, total_steps, decay_step):
    schedule = LRSchedule.from_config(TrainConfig(**options), 100, 1)
    assert schedule.total_steps == total_steps
    assert [schedule.get_lr(step) for step in (0, decay_step - 1, decay_step)] == pytest.approx([1e-3, 1e-3, 1e-4])


def test_lr_scales_with_the_global_batch_size_after_warmup():
    schedule = LRSchedule.from_config(TrainConfig(), 1000, 8)
    assert schedule.get_lr(0) < 1e-4
    assert schedule.get_lr(250) == pytest.approx(4e-3, rel=0.01)
    assert schedule.get_lr(500) == 8e-3


@given(st.integers(20, 9000))
def test_cosine_schedule_warms_up_then_decays_to_zero(total_steps):
    schedule = LRSchedule.from_config(TrainConfig(schedule="cosine", max_steps=total_steps, lr=1), 100, 1)
    lrs = np.array([schedule.get_lr(step) for step in range(total_steps)])
    warmup_steps = min(500, total_steps // 10)
    assert (np.diff(lrs[: warmup_steps + 1]) > 0).all()
    assert (np.diff(lrs[warmup_steps:]) < 0).all()
    assert 0.97 < lrs[warmup_steps] <= 1
    assert 0 < lrs[-1] < 0.01
    assert schedule.get_lr(total_steps / 2) == pytest.approx(0.5)
