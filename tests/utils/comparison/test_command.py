import csv
import json
import shutil
import statistics
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from box_tables import BoxRow, evaluate_rows
from PIL import Image
from support import ROOT, get_cli_error, make_tiny_config, run_cli, write_files
from writer_support import make_step_record

from frcnn import TrainConfig, fit, load_config
from frcnn.utils.comparison.results import read_results
from frcnn.utils.evaluation import bootstrap
from frcnn.utils.training import provenance
from frcnn.utils.training.run_directory import get_matches_path
from frcnn.utils.writers.base import EvaluationRecord, RunInfo
from frcnn.utils.writers.jsonl import JSONLWriter


@pytest.fixture(autouse=True)
def _use_few_resamples(monkeypatch):
    monkeypatch.setattr(bootstrap, "RESAMPLE_COUNT", 100)


def write_run(path, hit_count, image_count=40, class_name="cell", **options):
    """Write a finished run that detects `hit_count` of `image_count` objects, and return its mAP."""
    config = TrainConfig(**options, env=Path(path).name, plot_every=1)
    directory = write_files(Path(path), {"config.json": json.dumps({"format": 2} | config.to_dict()), "model.pt": ""})
    gt_rows = [BoxRow(index, 0, (0, 0, 9, 9)) for index in range(image_count)]
    annotations = [SimpleNamespace(id=str(index)) for index in range(image_count)]
    evaluation = evaluate_rows(gt_rows[:hit_count], gt_rows, [class_name], annotations)
    evaluation.save_matches(get_matches_path(directory, "test"))
    writer = JSONLWriter()
    writer.open(RunInfo(directory, config, (class_name,), 0, 2))
    writer.write_steps([make_step_record(1), make_step_record(2)])
    writer.write_evaluation(EvaluationRecord(2, 1, "test", "test", evaluation.metrics))
    return evaluation.metrics.map


def read_table(capsys, *arguments, **options):
    """Run `compare`, and return the rows that it prints by label, and its messages."""
    capsys.readouterr()
    run_cli("compare", *arguments, format="csv", **options)
    output = capsys.readouterr()
    return {label: cells for label, *cells in csv.reader(output.out.splitlines())}, output.err


@pytest.mark.figures
def test_seeds_are_grouped_and_the_differing_options_listed(capsys):
    base_maps = [write_run(f"runs/base-{seed}", 30 + 4 * seed, seed=seed, device=f"cuda:{seed}") for seed in range(3)]
    low_maps = [write_run(f"runs/low_lr_{seed}", 10 + 4 * seed, seed=seed, lr=1e-4, device="cuda") for seed in range(3)]
    rows, messages = read_table(capsys, "runs/*", "runs/base-0/config.json")

    assert list(rows)[:4] == ["name", "lr", "seeds", "mAP (11-point)"]
    assert rows["name"] == ["base", "base std", "low_lr", "low_lr std"]
    assert (rows["lr"][::2], rows["seeds"][::2]) == (["0.001", "0.0001"], ["3", "3"])
    expected = [function(maps) for maps in (base_maps, low_maps) for function in (statistics.mean, statistics.stdev)]
    assert list(map(float, rows["mAP (11-point)"])) == list(map(float, rows["AP cell"])) == pytest.approx(expected)
    labels = "95% interval, lower bound", "mAP difference", "95% interval, upper bound"
    lower, difference, upper = (float(rows[label][2]) for label in labels)
    assert lower < difference < upper < 0 and difference == pytest.approx(expected[2] - expected[0])
    assert "low_lr against base: the interval excludes 0: its mAP is lower" in messages and "warning" not in messages

    assert f"| {expected[0]:.3f} ± {expected[1]:.3f} |" in Path("compared/comparison.md").read_text("utf-8")
    assert rf"& {expected[0]:.3f} $\pm$ {expected[1]:.3f} &" in Path("compared/comparison.tex").read_text("utf-8")
    assert Image.open("compared/comparison.png").width > 600 and Path("compared/comparison.pdf").exists()


def test_names_stay_text(capsys):
    write_run("=1+1", 9, class_name="a&b_$")
    write_run("50%", 9, class_name="a&b_$", flip=False)
    rows, messages = read_table(capsys, "=1+1", "50%")
    assert rows["name"][::2] == ["'=1+1", "50%"]
    assert "the interval includes 0" in messages
    latex = Path("compared/comparison.tex").read_text("utf-8")
    assert r" & =1+1 & 50\% \\" in latex and r"AP a\&b\_\$ &" in latex


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda: write_run("b", 9, image_count=30, lr=1), "b was evaluated on other images or labels than a"),
        (lambda: get_matches_path(Path("b"), "test").write_bytes(b"PK"), "b has no stored matches"),
        (lambda: shutil.copy(get_matches_path(Path("a"), "test"), "b"), "b has no stored matches"),
        (lambda: Path("b/metrics.jsonl").unlink(), "b has no test evaluation"),
    ],
)
def test_no_interval_without_matches_on_the_same_images(change, expected, capsys):
    write_run("a", 20)
    write_run("b", 9, lr=1)
    change()
    rows, messages = read_table(capsys, "a", "b")
    assert expected in messages
    assert not [label for label in rows if "interval" in label]
    assert ("mAP difference" in rows) == ("no stored matches" in expected)


def test_repeated_seeds_and_unfinished_runs_are_reported(capsys):
    write_run("a", 20)
    write_run("a-2", 20)
    Path("a-2/model.pt").unlink()
    _, messages = read_table(capsys, "a", "a-2")
    assert "results of a have the same seed" in messages and "a-2 may be unfinished" in messages


def test_eval_outputs_take_the_options_of_their_run(run_directory, dataset_directory, capsys):
    for name, options in {"default": {}, "few": {"test_post_nms": 2}}.items():
        run_cli("eval", load_path=run_directory, voc_data_dir=dataset_directory, out=name, **options)
    rows, messages = read_table(capsys, "default", "few/metrics.json")
    assert list(rows)[:3] == ["name", "eval test_post_nms", "seeds"]
    assert rows["eval test_post_nms"][::2] == ["default", "2"]
    assert "95% interval, lower bound" in rows and "warning" not in messages
    rows, messages = read_table(capsys, run_directory, "default")
    assert [float(rows[f"95% interval, {bound} bound"][2]) for bound in ("lower", "upper")] == [0, 0]


def test_outputs_of_format_1_are_compared_without_an_interval(capsys):
    write_files("report", {"metrics.json": '{"map": 0.5, "map_area": 0.4, "ap": {"a": 0.5}}'})
    [config_path, *_] = sorted(ROOT.glob("tests/format_1/**/config.json"))
    rows, _ = read_table(capsys, "report", config_path.parent)
    assert rows["mAP (area)"][:2] == ["0.4", ""]
    assert list(rows)[:2] == ["name", "seeds"]
    assert read_results([str(config_path)], "test")[0].options["contrast"] == "full"


def test_changes_outside_the_options_separate_settings(dataset_directory, disable_curves, monkeypatch, capsys, caplog):
    def train_run(name, seed, data_directory=dataset_directory, **arguments):
        config = make_tiny_config(data_directory, name, seed=seed, max_steps=1, test_num=1)
        fit(config, **arguments)
        return config

    def keep_sample(sample, rng):
        return sample

    train_run("base-0", 0)
    train_run("base-1", 1, shutil.copytree(dataset_directory, "copy"))
    train_run("augmented", 2, augmentations=[keep_sample])
    fit(replace(train_run("resumed", 3), resume=True, max_steps=2))
    fit(replace(train_run("base-4", 4), resume=True, lr=0.1))  # It is finished, so nothing changes.
    monkeypatch.setattr(provenance, "compute_source_hash", lambda: "edited")
    train_run("edited", 5)

    rows, _ = read_table(capsys, "base-*", "augmented", "resumed", "edited")
    assert rows["seeds"][::2] == ["3", "1", "1", "1"]
    assert rows["modifications"][::2] == ["none", "keep_sample", "none", "none"]
    assert rows["resume_changes"][::2] == ["none", "none", "max_steps was 1 until step 1", "none"]
    assert rows["source_code"][-2] == "edited" and "lr" not in rows
    for name, flags, expected in [
        ("augmented", {}, "changes in Python: keep_sample"),
        ("resumed", {}, "max_steps was 1"),
        ("base-0", {"accumulate": 2}, "global batch size of 1"),
    ]:
        caplog.clear()
        load_config(name, **flags)
        assert expected in caplog.text


def test_eval_output_keeps_its_options_after_the_run_is_replaced(run_directory, dataset_directory):
    shutil.copytree(run_directory, "run")
    run_cli("eval", load_path="run", voc_data_dir=dataset_directory, out="output")
    [original] = read_results(["output"], "test")
    shutil.rmtree("run")
    write_run("run", 1, lr=0.5)
    [result] = read_results(["output"], "test")
    assert original.history is not None and result.history is None
    assert result.options == original.options and result.options["lr"] == 0.001


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, "a: no such directory"),
        ({"notes.txt": ""}, "a: expected a run directory"),
        ({"metrics.json": "{"}, "a: expected a run directory"),
        ({"metrics.json": '{"map": "high", "map_area": 1, "ap": {}}'}, "a: its metrics are invalid"),
        ({"metrics.json": '{"map": 1, "map_area": 1, "ap": [1]}'}, "a: its metrics are invalid"),
    ],
)
def test_invalid_argument(files, expected):
    write_files("a", files)
    assert expected in get_cli_error("compare", "a")
    assert not Path("compared").exists()
