"""Checkpoint formats 1 and 2, as docs/runs.md documents them."""

import shutil
from dataclasses import asdict

import numpy as np
import pytest
import torch
from support import (
    ROOT,
    TINY_MODEL,
    find_free_port,
    load_checkpoint_dict,
    make_random_image,
    make_tiny_config,
    read_step_numbers,
    run_cli,
)

from frcnn import Detector, TrainConfig, fit
from frcnn.config import ModelConfig
from frcnn.trainer import Trainer

FORMAT_1_RUN = ROOT / "tests/format_1"  # A released version wrote this run directory. Never regenerate it.
FORMAT_2_RUN = ROOT / "tests/format_2"  # Version 0.6.0 wrote this one, on the dataset of `FORMAT_1_RUN`.
MODEL_KEYS = {"format", "classes", "normalisation", "settings", "weights", "trained_images"}
TRAINING_KEYS = {"step", "options", "global_batch", "kernels", "data", "optimiser", "scaler"}
CUSTOMIZATION_KEYS = {"modified_modules", "augmentations"}


def test_checkpoint_alone_rebuilds_the_detector(dataset_directory):
    options = {"max_steps": 1, "geometry": "caffe", "nms_thresh": 0.5, "test_num": 0}
    fit(make_tiny_config(dataset_directory, "run", **options))
    detector = Detector.load("run/last.pt", device="cpu")
    config = detector.model.config
    assert (config.geometry, config.nms_thresh, config.min_size) == ("caffe", 0.5, TINY_MODEL["min_size"])

    detector.save("copy.pt")
    reloaded_detector = Detector.load("copy.pt", device="cpu")
    image = make_random_image(90, 64)
    expected_boxes = detector.predict(image).boxes
    assert len(expected_boxes) > 0
    np.testing.assert_array_equal(reloaded_detector.predict(image).boxes, expected_boxes)
    assert reloaded_detector.classes == ("blue", "red")


def test_new_checkpoint_has_exactly_the_documented_keys(run_directory):
    assert load_checkpoint_dict(run_directory / "model.pt").keys() == MODEL_KEYS
    content = load_checkpoint_dict(run_directory / "last.pt")
    assert content.keys() == MODEL_KEYS | {"training"}
    assert content["format"] == 2
    assert content["classes"] == ["blue", "red"]
    assert content["normalisation"].keys() == {"mean", "std", "bgr"}
    assert content["settings"].keys() == ModelConfig().to_dict().keys()
    assert content["training"].keys() == TRAINING_KEYS | CUSTOMIZATION_KEYS

    released_content = load_checkpoint_dict(FORMAT_1_RUN / "last.pt")
    assert content["weights"].keys() == released_content["weights"].keys()
    assert content["training"]["optimiser"].keys() == released_content["training"]["optimiser"].keys()
    assert all(state.keys() == {"momentum_buffer"} for state in content["training"]["optimiser"].values())


def test_format_1_loads_every_weight_and_model_option():
    content = load_checkpoint_dict(FORMAT_1_RUN / "last.pt")
    model = Detector.load(FORMAT_1_RUN / "last.pt", device="cpu").model
    torch.testing.assert_close(dict(model.state_dict()), dict(content["weights"]), rtol=0, atol=0)
    assert model.config.to_dict() == ModelConfig().to_dict() | content["settings"] | {"contrast": "full"}
    assert list(model.class_names) == content["classes"]
    assert asdict(model.normalization) == content["normalisation"]


def test_format_1_resumes_with_every_weight_option_and_optimizer_moment(monkeypatch):
    shutil.copytree(FORMAT_1_RUN, "run")
    content = load_checkpoint_dict("run/last.pt")
    training_state = content["training"]
    monkeypatch.setattr(Trainer, "run", lambda trainer, _writers: trainer)  # `fit` returns it before the first step.
    explicit_options = {"resume": True, "out": "run", "voc_data_dir": ("run/data",), "max_steps": 6}
    trainer = fit(TrainConfig(**explicit_options))

    assert trainer.step == training_state["step"] == 4
    expected_options = TrainConfig(contrast="full").to_dict() | training_state["options"] | explicit_options
    assert trainer.config.to_dict() == expected_options
    assert trainer.sampler.global_batch_size == training_state["global_batch"]
    assert trainer.fingerprints == training_state["data"]
    torch.testing.assert_close(dict(trainer.model.state_dict()), dict(content["weights"]), rtol=0, atol=0)
    optimizer_state = {
        name: trainer.training_step.optimizer.state[parameter]
        for name, parameter in trainer.model.named_parameters()
        if parameter.requires_grad
    }
    assert any(state["momentum_buffer"].any() for state in optimizer_state.values())
    torch.testing.assert_close(optimizer_state, training_state["optimiser"], rtol=0, atol=0)


def test_format_1_predicts_the_recorded_detection():
    detector = Detector.load(FORMAT_1_RUN / "last.pt", device="cpu")
    prediction = detector.predict(FORMAT_1_RUN / "data/JPEGImages/000.png")
    assert prediction.labels == ["blue"] * 5
    assert prediction.boxes[0].tolist() == pytest.approx([39.029, 6.066, 72.973, 63.996], abs=0.01)
    assert prediction.scores[0] == pytest.approx(0.497, abs=0.01)


def test_format_1_resumes_from_the_command_line():
    shutil.copytree(FORMAT_1_RUN, "run")
    run_cli("train", "--resume", out="run", voc_data_dir="run/data", max_steps=6, port=find_free_port())
    assert read_step_numbers("run") == [1, 2, 3, 4, 5, 6]


def test_format_2_loads_every_field_and_resumes():
    content = load_checkpoint_dict(FORMAT_2_RUN / "last.pt")
    model = Detector.load(FORMAT_2_RUN, device="cpu").model
    torch.testing.assert_close(dict(model.state_dict()), dict(content["weights"]), rtol=0, atol=0)
    assert model.config.to_dict() == ModelConfig().to_dict() | content["settings"]
    assert model.trained_images == content["trained_images"]

    shutil.copytree(FORMAT_2_RUN, "run")
    run_cli("train", "--resume", out="run", voc_data_dir=FORMAT_1_RUN / "data", max_steps=6, port=find_free_port())
    assert read_step_numbers("run") == [1, 2, 3, 4, 5, 6]
