"""Naming, finding and locking run directories."""

import json
import shutil
from contextlib import ExitStack
from pathlib import Path

import pytest
from support import (
    ROOT,
    TINY_OPTIONS,
    find_free_port,
    interrupt_training,
    make_tiny_config,
    read_step_numbers,
    run_cli,
    write_files,
)

from frcnn import InputError, TrainConfig, fit
from frcnn.utils.training.run_directory import create_demo_directory, create_run_directory, lock_run_to_resume

pytestmark = pytest.mark.usefixtures("disable_curves")


def test_repeated_env_gets_a_numbered_directory(dataset_directory):
    for seed in range(3):
        run_cli(
            "train",
            **TINY_OPTIONS,
            voc_data_dir=dataset_directory,
            env="voc",
            max_steps=1,
            test_num=0,
            seed=seed,
            port=find_free_port(),
        )
    seeds = {path.parent.name: json.loads(path.read_text())["seed"] for path in Path("runs").glob("*/config.json")}
    assert seeds == {"voc": 0, "voc-2": 1, "voc-3": 2}


def test_resume_selects_the_newest_run_of_the_env(dataset_directory):
    for env in ("voc", "voc", "voc-3"):
        interrupt_training(make_tiny_config(dataset_directory, None, env=env, epoch=1), 1)
    assert fit(TrainConfig(env="voc", resume=True)).folder == Path("runs/voc-2")
    assert read_step_numbers("runs/voc") == read_step_numbers("runs/voc-3") == [1]


def test_locked_directory_rejects_a_second_run(dataset_directory, monkeypatch, caplog):
    monkeypatch.setattr("frcnn.utils.files.LOCK_TIMEOUT_SECONDS", 0.1)
    with ExitStack() as stack:
        create_run_directory(TrainConfig(out="run"), stack)
        with pytest.raises(InputError, match="another run is writing"):
            fit(make_tiny_config(dataset_directory, "run", resume=True))
        assert fit(make_tiny_config(dataset_directory, "run", max_steps=1, test_num=0)).folder == Path("run-2")
    assert "run already contains a run, so this run uses run-2" in caplog.text


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("config.json", '{"format": 1, "env": "production"}'),
        ("config.json", "// comment"),
        ("metrics.jsonl", '{"step": 1, "epoch": 1, "lr": 0.1, "loss": 2.5}\n'),
        ("metrics.jsonl", "step,loss\n"),
        ("curves.png", "plot"),
    ],
)
def test_foreign_file_is_not_overwritten(name, content, dataset_directory, caplog):
    write_files("project", {name: content})
    with pytest.raises(InputError, match=f"--out=project: training would overwrite {name}"):
        fit(make_tiny_config(dataset_directory, "project", resume=True))
    with ExitStack() as stack:
        assert create_run_directory(TrainConfig(out="project"), stack) == Path("project-2")
    assert f"project already contains {name}" in caplog.text
    assert {path.name: path.read_text() for path in Path("project").iterdir()} == {name: content}


@pytest.mark.parametrize("log_content", [None, "", '{"step": 1, "ep'])
def test_own_files_are_accepted_for_resuming(log_content):
    shutil.copytree(ROOT / "tests/format_1", "run")
    write_files("run", {"curves.png": "plot"} | ({} if log_content is None else {"metrics.jsonl": log_content}))
    with ExitStack() as stack:
        assert lock_run_to_resume(TrainConfig(out="run", resume=True), stack) == Path("run")


def test_demo_does_not_share_or_overwrite_a_data_directory():
    write_files("demo", {"data/notes.txt": "text"})
    assert [create_demo_directory("demo") for _ in range(2)] == [Path("demo-2"), Path("demo-3")]
