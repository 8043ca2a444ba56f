"""Resuming a run: exactness, and the options and data that may change."""

import json
import multiprocessing
import os
import random
import shutil
import signal
from pathlib import Path

import pytest
from sigkill_worker import train_until_killed
from support import (
    TINY_OPTIONS,
    assert_same_weights,
    get_cli_error,
    interrupt_training,
    load_checkpoint_dict,
    make_tiny_config,
    make_voc_xml,
    read_metrics,
    read_step_numbers,
    run_cli,
    write_files,
)

from frcnn import InputError, TrainConfig, fit
from frcnn.utils import files

pytestmark = pytest.mark.usefixtures("disable_curves")

requires_unix = pytest.mark.skipif(os.name == "nt", reason="needs Unix signals")


def read_metrics_without_timing(run_directory):
    return [
        {key: value for key, value in record.items() if key != "images_per_second"}
        for record in read_metrics(run_directory)
    ]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_drop": True, "use_adam": True, "batch_size": 2, "accumulate": 2},
        {"precision": "fp16"},
        {"recipe": "modern"},
        {"kernels": "fast", "channels": (64,) * 5, "min_size": 112, "max_size": 200},
    ],
    ids=["default", "adam", "loss scaler", "modern", "fast kernels"],
)
def test_resumed_run_is_bit_exact(dataset_directory, options):
    options = options | {"max_steps": 9}
    fit(make_tiny_config(dataset_directory, "uninterrupted", **options))
    interrupt_training(make_tiny_config(dataset_directory, "resumed", resume=True, **options), 2)
    # At batch size 1, this stops at the end of an epoch.
    interrupt_training(make_tiny_config(dataset_directory, "resumed", resume=True, num_workers=2, **options), 4)
    run_cli("train", "--resume", out="resumed", num_workers=1)
    assert_same_weights("uninterrupted", "resumed")
    assert read_metrics_without_timing("uninterrupted") == read_metrics_without_timing("resumed")
    assert (
        load_checkpoint_dict("uninterrupted/last.pt")["training"]["scaler"]
        == load_checkpoint_dict("resumed/last.pt")["training"]["scaler"]
    )


@requires_unix
@pytest.mark.slow
def test_resume_after_sigkill_is_bit_exact(dataset_directory, tmp_path):
    options = {"max_steps": 420, "save_every": 2, "eval_every": 10}
    fit(make_tiny_config(dataset_directory, "uninterrupted", **options))
    config = make_tiny_config(dataset_directory, "killed", resume=True, **options)

    rng = random.Random(5)
    saved_step = 0
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["frcnn.trainer", "torch._dynamo", "matplotlib.figure"])
    for kill_index in range(50):
        kill_step = rng.randint(3, 4)  # Every process saves at least once.
        delay = rng.uniform(0, 0.03)
        kill_during_save = kill_index % 3 == 0
        kill_arguments = kill_step, delay, kill_during_save
        child = context.Process(
            target=train_until_killed, args=(config.get_explicit_options(), tmp_path, *kill_arguments)
        )
        child.start()
        child.join(120)
        assert child.exitcode == -signal.SIGKILL
        previous_step = saved_step
        saved_step = load_checkpoint_dict("killed/last.pt")["training"]["step"]
        assert previous_step + 2 <= saved_step
        assert max(read_step_numbers("killed")) - saved_step <= 2
    fit(config)
    assert_same_weights("uninterrupted", "killed")
    assert read_metrics_without_timing("uninterrupted") == read_metrics_without_timing("killed")
    assert not list(Path("killed").glob("*.partial"))


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_full_disk_keeps_the_previous_checkpoint(dataset_directory):
    config = make_tiny_config(dataset_directory, "run", resume=True, epoch=2)
    interrupt_training(config, 3)
    previous_bytes = Path("run/last.pt").read_bytes()
    create_temporary_file = files._create_temporary_file

    def create_on_full_device(path):
        if path.name == "last.pt":
            return Path("run/unused"), Path("/dev/full").open("wb")
        return create_temporary_file(path)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "_create_temporary_file", create_on_full_device)
        with pytest.raises(InputError, match=r"last\.pt: it could not be written: No space left.*intact"):
            fit(config)
    assert Path("run/last.pt").read_bytes() == previous_bytes
    with Path("run/metrics.jsonl").open("a") as metrics_file:
        metrics_file.write('{"step": 7, "ep')
    fit(config)
    fit(make_tiny_config(dataset_directory, "uninterrupted", epoch=2))
    assert_same_weights("uninterrupted", "run")
    assert read_step_numbers("run") == list(range(1, 13))


def test_changed_options_are_applied_or_rejected(dataset_directory, caplog):
    interrupt_training(make_tiny_config(dataset_directory, "run", epoch=1), 2)
    for option, message in (
        ({"seed": 1}, "--seed was 0, not 1"),
        ({"min_size": 80}, "--min_size"),
        ({"batch_size": 2}, "global batch size of 1"),
        ({"classes": "red"}, "classes were"),
    ):
        with pytest.raises(InputError, match=message):
            fit(TrainConfig(out="run", resume=True, **option))
    fit(TrainConfig(out="run", resume=True, lr=0.005, epoch=2))
    assert "--lr changes from 0.001 to 0.005" in caplog.text
    assert [record["lr"] for record in read_metrics("run")[:3]] == [0.001, 0.001, 0.005]
    assert len(read_step_numbers("run")) == 12
    fit(TrainConfig(out="run", resume=True))
    assert "Resuming after step 12 of 12" in caplog.text
    assert len(read_metrics("run")) == 14


@pytest.mark.parametrize(
    "changed_files", [{"Annotations/000.xml": make_voc_xml([("red", (1, 1, 9, 9))])}, {"JPEGImages/000.png": None}]
)
def test_modified_data_is_rejected_and_moved_data_is_accepted(dataset_directory, changed_files):
    interrupt_training(make_tiny_config(dataset_directory, "run"), 1)
    shutil.copytree(dataset_directory, "moved")
    interrupt_training(TrainConfig(out="run", resume=True, voc_data_dir="moved"), 1)
    write_files("moved", changed_files)
    with pytest.raises(InputError, match="train images or their labels have changed"):
        fit(TrainConfig(out="run", resume=True))


def test_run_without_a_checkpoint_restarts_with_its_options(dataset_directory, caplog):
    fit(make_tiny_config(dataset_directory, "uninterrupted", recipe="modern", max_steps=3, resume=True))
    assert "nothing to resume in uninterrupted" in caplog.text
    for name in ("same", "other"):
        write_files(name, {"config.json": Path("uninterrupted/config.json").read_text()})
    fit(TrainConfig(out="same", resume=True))
    assert_same_weights("uninterrupted", "same")
    fit(make_tiny_config(dataset_directory, "other", recipe="paper", max_steps=1, resume=True))
    assert not load_checkpoint_dict("other/last.pt")["training"]["options"]["use_adam"]


def test_resume_can_switch_from_step_decay_to_cosine(dataset_directory):
    interrupt_training(make_tiny_config(dataset_directory, "run", max_steps=4, lr_drop_epoch=1, lr_decay=0.5), 2)
    fit(TrainConfig(out="run", resume=True, schedule="cosine"))
    assert read_metrics("run")[2]["lr"] == pytest.approx(0.0005)


def test_resume_keeps_the_stored_recipe(dataset_directory):
    fit(make_tiny_config(dataset_directory, "run", recipe="modern", max_steps=2))
    options = json.loads(Path("run/config.json").read_text())
    assert options["use_adam"]
    assert options["schedule"] == "cosine"
    assert options["min_size"] == TINY_OPTIONS["min_size"]
    assert "--recipe was modern, not paper" in get_cli_error("train", "--resume", out="run", recipe="paper")
    run_cli("train", "--resume", out="run", recipe="modern", epoch=1)
    assert load_checkpoint_dict("run/last.pt")["training"]["step"] == 6
