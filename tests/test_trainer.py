"""`fit` and `Trainer`: the training loop, its checkpoints and its errors."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import (
    TINY_OPTIONS,
    assert_same_weights,
    find_free_port,
    get_cli_error,
    load_checkpoint_dict,
    make_tiny_config,
    make_voc_dataset,
    make_voc_xml,
    read_metrics,
    read_step_numbers,
    write_files,
)

from frcnn import InputError, TrainConfig, fit, trainer
from frcnn.config import LOSS_NAMES
from frcnn.trainer import Trainer, TrainingStep

pytestmark = pytest.mark.usefixtures("disable_curves")


def test_fit_reaches_map_threshold(trained_run_directory):
    assert read_metrics(trained_run_directory)[-1]["map"] > 0.7


def test_run_directory_has_the_expected_files_and_records(run_directory):
    names = {path.name for path in run_directory.iterdir()} - {".lock"}
    figure_names = {"curves.png", "losses.png", "losses.pdf"}
    hidden_names = {".frcnn-train.provenance", ".frcnn-train.snapshot", ".frcnn-train.test-matches"}
    assert names == {"config.json", "metrics.jsonl", "last.pt", "model.pt", *figure_names, *hidden_names}
    assert read_step_numbers(run_directory) == list(range(1, 13))
    assert Image.open(run_directory / "curves.png").width > 1000
    first_record = read_metrics(run_directory)[0]
    assert first_record["total_loss"] == pytest.approx(sum(first_record[name] for name in LOSS_NAMES))
    evaluation_records = [record for record in read_metrics(run_directory) if "map" in record]
    assert [(record["after_step"], record["epoch"]) for record in evaluation_records] == [(6, 1), (12, 2)]
    assert "training" in load_checkpoint_dict(run_directory / "last.pt")
    assert "training" not in load_checkpoint_dict(run_directory / "model.pt")
    options = json.loads((run_directory / "config.json").read_text())
    assert options.pop("format") == 2
    assert TrainConfig(**options).epoch == 2


def test_test_split_does_not_affect_training(dataset_directory):
    shutil.copytree(dataset_directory, "other")
    write_files("other", {"Annotations/006.xml": make_voc_xml([("red", (1, 1, 20, 20))])})
    for data_directory, output_directory in ((dataset_directory, "a"), ("other", "b")):
        fit(make_tiny_config(data_directory, output_directory, epoch=3))
    assert_same_weights("a", "b")
    assert not Path("a/best.pt").exists()


def test_best_checkpoint_has_the_highest_val_map():
    dataset_directory = write_files(
        make_voc_dataset("dataset", train_count=9),
        {"ImageSets/Main/train.txt": "000\n001\n002\n003", "ImageSets/Main/val.txt": "004\n005"},
    )
    fit(make_tiny_config(dataset_directory, "run", epoch=4, val_split="val", lr=0.02, lr_drop_epoch=9))
    best_record = max(
        (record for record in read_metrics("run") if record.get("split") == "val"), key=lambda record: record["map"]
    )
    fit(
        make_tiny_config(
            dataset_directory,
            "truncated",
            max_steps=best_record["after_step"],
            train_split="train",
            lr=0.02,
            lr_drop_epoch=9,
        )
    )
    torch.testing.assert_close(
        load_checkpoint_dict("run/best.pt")["weights"],
        load_checkpoint_dict("truncated/model.pt")["weights"],
        rtol=0,
        atol=0,
    )


def test_gradient_accumulation_equals_a_larger_batch(dataset_directory):
    fit(make_tiny_config(dataset_directory, "batch", batch_size=4, max_steps=2, test_num=0))
    fit(make_tiny_config(dataset_directory, "accumulated", batch_size=2, accumulate=2, max_steps=2, test_num=0))
    torch.testing.assert_close(
        *(load_checkpoint_dict(f"{run}/last.pt")["training"]["optimiser"] for run in ("batch", "accumulated"))
    )


def test_image_with_2000_boxes_trains_and_evaluates(dataset_directory):
    corners = np.random.default_rng(0).integers(1, 50, (2000, 2)).tolist()
    shutil.copytree(dataset_directory, "dataset")
    crowded_xml = make_voc_xml([("red", (x, y, x + 12, y + 12)) for x, y in corners])
    write_files("dataset", {"Annotations/000.xml": crowded_xml, "Annotations/006.xml": crowded_xml})
    result = fit(make_tiny_config("dataset", "run", epoch=1))
    *step_records, evaluation_record = read_metrics("run")
    assert [record["step"] for record in step_records] == list(range(1, 7))
    assert all(0 < record["total_loss"] < 20 for record in step_records)
    assert result.map == {"test": evaluation_record["map"]}
    assert math.isfinite(result.map["test"])
    assert all("skipped" not in record for record in read_metrics("run"))


def test_non_finite_steps_stop_the_run_and_keep_the_last_finite_weights(dataset_directory, monkeypatch, caplog):
    fit(make_tiny_config(dataset_directory, "four_steps", max_steps=4, lr_drop_epoch=9))
    original_run = TrainingStep.run
    step_count = 0

    def run_with_nan_pixels_after_step_4(self, samples, lr):
        nonlocal step_count
        step_count += 1
        if step_count > 4:
            samples = [sample.replace(pixels=sample.pixels * torch.nan) for sample in samples]
        return original_run(self, samples, lr)

    monkeypatch.setattr(TrainingStep, "run", run_with_nan_pixels_after_step_4)
    with pytest.raises(InputError, match=r"diverged: 8 consecutive steps.*intact, from step 10.*--lr"):
        fit(make_tiny_config(dataset_directory, "run", save_every=2))
    assert "rpn_cls_loss is nan on 00" in caplog.text
    actual, expected = (load_checkpoint_dict(f"{run}/last.pt")["weights"] for run in ("run", "four_steps"))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_weights_that_diverge_in_a_finite_step_are_not_saved(dataset_directory):
    fit(make_tiny_config(dataset_directory, "run", max_steps=6))
    with pytest.raises(InputError, match=r"diverged: the loss is not below 10000 after step 7.*intact, from step 6"):
        fit(TrainConfig(out="run", resume=True, lr=1e9, max_steps=12, save_every=1))
    fit(TrainConfig(out="run", resume=True, epoch=2))
    assert read_step_numbers("run") == list(range(1, 13))
    assert read_metrics("run")[-2]["total_loss"] < 10
    with pytest.raises(InputError, match="at step 4, but it is at 12"):
        fit(TrainConfig(out="run", resume=True, max_steps=4))


def test_out_of_memory_error_names_the_relevant_options(dataset_directory, monkeypatch):
    monkeypatch.setattr(TrainingStep, "run", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    message = get_cli_error("train", **TINY_OPTIONS, voc_data_dir=dataset_directory, port=find_free_port())
    assert all(fragment in message for fragment in ("out of memory", "--batch_size", "--accumulate", "--min_size"))


def test_missing_image_saves_a_checkpoint_before_raising(dataset_directory, monkeypatch):
    shutil.copytree(dataset_directory, "dataset")
    original_run = TrainingStep.run

    def delete_images_and_run(*args):
        shutil.rmtree("dataset/JPEGImages")
        return original_run(*args)

    monkeypatch.setattr(TrainingStep, "run", delete_images_and_run)
    with pytest.raises(InputError, match=r"\.png: No such file"):
        fit(make_tiny_config("dataset", "run"))
    assert load_checkpoint_dict("run/last.pt")["training"]["step"] == 1


def test_checkpoint_is_saved_after_the_time_limit(dataset_directory, monkeypatch):
    saved_steps = []
    monkeypatch.setattr(trainer, "MAX_SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(trainer.Trainer, "_save_checkpoint", lambda self: saved_steps.append(self.step))
    fit(make_tiny_config(dataset_directory, "run", max_steps=3, test_num=0))
    assert saved_steps == [1, 2, 3]


def test_save_epochs_and_eval_every_set_the_checkpoint_steps(dataset_directory, monkeypatch):
    saved_steps = []
    monkeypatch.setattr(Trainer, "_save_checkpoint", lambda self: saved_steps.append(self.step))
    fit(make_tiny_config(dataset_directory, "run", save_epochs=3, eval_every=4, max_steps=38))
    assert saved_steps == [18, 24, 36, 38]
    assert [record["after_step"] for record in read_metrics("run") if "map" in record] == [24, 38]
