import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import write_files

from frcnn.config import DashboardConfig
from frcnn.utils.writers.visdom.past_runs import find_past_runs
from frcnn.utils.writers.visdom.run_registry import list_registered_runs, register_run

CONFIG_TEXT = '{"format": 2, "env": "voc", "voc_data_dir": [], "rpn_sigma": 3}'


def create_run(path):
    return write_files(Path(path), {"config.json": CONFIG_TEXT})


@pytest.mark.parametrize(
    ("path", "env", "expected"),
    [
        ("runs/voc-2", None, "voc-2"),
        ("runs/aug+flip_1", None, "aug-flip-1"),
        ("runs/base/seed0", "faster-rcnn", "base-seed0"),
        ("output/a", "voc", "voc"),
        ("runs/実験 1", None, "実験-1"),
    ],
)
def test_environment_names(path, env, expected):
    assert register_run(create_run(path), env) == expected


@given(env=st.text(max_size=300))
def test_every_name_is_safe_in_urls_and_html(env):
    shutil.rmtree(os.environ["XDG_STATE_HOME"], ignore_errors=True)
    name = register_run(create_run("run"), env)
    assert re.fullmatch(r"[\w.-]+", name) and "_" not in name and name.strip(".")
    assert list_registered_runs() == {name: Path("run").resolve()}


def test_a_run_keeps_its_name_and_only_a_deleted_runs_name_is_reused():
    names = [register_run(create_run(path), "voc") for path in ("a", "b", "a", "b")]
    assert names == ["voc", "voc-2", "voc", "voc-2"]
    shutil.rmtree("a")
    assert [register_run(create_run(path), "voc") for path in ("b", "c")] == ["voc-2", "voc"]


def test_concurrent_runs_get_distinct_names():
    directories = [create_run(f"run{index}") for index in range(8)]
    with ThreadPoolExecutor(8) as executor:
        assert len(set(executor.map(register_run, directories, ["voc"] * 8))) == 8


def test_unwritable_registry_is_not_an_error(monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(write_files(Path(), {"file": ""}) / "file"))
    assert register_run(create_run("runs/voc"), None) == "voc"


def test_past_runs_are_listed_once_and_newest_first():
    for start_time, path in enumerate(["runs/copied/seed0", "elsewhere", "runs/voc"]):
        os.utime(create_run(path) / "config.json", (start_time, start_time))
    register_run(Path("elsewhere"), "voc")
    register_run(Path("runs/voc"), None)
    assert list(find_past_runs(DashboardConfig())) == ["voc-2", "voc", "copied-seed0"]
    assert list(find_past_runs(DashboardConfig(runs="runs"))) == ["voc-2", "copied-seed0"]
