from dataclasses import replace
from pathlib import Path

import pytest
from support import interrupt_training, make_tiny_config, read_metrics

from frcnn import InputError, fit


def test_events_equal_the_log_after_resuming_from_an_earlier_step(dataset_directory, disable_curves):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    config = make_tiny_config(dataset_directory, "run", max_steps=5, plot_every=2, tensorboard=True)
    interrupt_training(config, 2)
    earlier_checkpoint = Path("run/last.pt").read_bytes()
    interrupt_training(replace(config, resume=True), 2)
    Path("run/last.pt").write_bytes(earlier_checkpoint)  # as after a kill between two saves
    fit(replace(config, resume=True))

    events = EventAccumulator("run/tensorboard").Reload()
    *steps, evaluation = read_metrics("run")
    scalars = events.Scalars("train/total_loss")
    assert [event.step for event in scalars] == [1, 2, 3, 4, 5]
    assert [event.value for event in scalars] == pytest.approx([record["total_loss"] for record in steps])
    assert [(event.step, event.value) for event in events.Scalars("test/map")] == [
        (5, pytest.approx(evaluation["map"]))
    ]
    assert events.Images("pred_img")[-1].step == 5


def test_missing_package_is_an_error_before_the_run_starts(dataset_directory, monkeypatch):
    monkeypatch.setattr("frcnn.utils.writers.tensorboard.find_spec", lambda name: None)
    with pytest.raises(InputError, match="pip install tensorboard"):
        fit(make_tiny_config(dataset_directory, "run", tensorboard=True))
    assert not Path("run").exists()
