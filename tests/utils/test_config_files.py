import json
import shutil
from pathlib import Path

import pytest
from support import ROOT, assert_same_weights, get_cli_error, make_tiny_config, run_cli, write_files

from frcnn import TrainConfig, fit, load_config

EXPECTED_OPTIONS = {"env": "007", "lr": 0.001, "flip": False, "classes": ("no", "on"), "anchor_scales": (2, 4)}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.yaml", "env: 007\nlr: 1e-3\nflip: false\nclasses: [no, on]\nanchor_scales: [2, 4]\n"),
        (
            "a.yml",
            "\ufeff---\r\n# comment\r\nenv: '007'\r\nlr: .001 # rate\r\n"
            "flip: No\r\nclasses:\r\n- no\r\n- on\r\n--anchor-scales: 2,4",
        ),
        (
            "a.JSON",
            '{\n\t"env": "007", "lr": 1e-3, "flip": false,\n\t"classes": ["no", "on"], "anchor_scales": [2, 4]}',
        ),
    ],
)
def test_every_spelling_gives_the_same_options(name, text):
    write_files(".", {name: text})
    assert load_config(name).get_explicit_options() == EXPECTED_OPTIONS


def test_null_is_the_default_of_an_optional_value_or_a_list():
    write_files(".", {"a.yaml": "val_split:\nepoch: null\nclasses: ~\nenv: 'null'\n"})
    assert load_config("a.yaml").to_dict() == TrainConfig(env="null").to_dict()


@pytest.mark.parametrize(
    ("text", "flags", "expected"),
    [
        ("lr: 0.1\nseed: 3", {"lr": 0.2}, {"lr": 0.2, "seed": 3}),
        ("max_steps: 50", {"epoch": 9}, {"epoch": 9}),
        ("lr_decay: 0.5", {"schedule": "cosine"}, {"schedule": "cosine"}),
        ("lr_decay: 0.5", {"schedule": "drop"}, {"schedule": "drop", "lr_decay": 0.5}),
        ("pretrained_path: random", {"load_path": "voc"}, {"load_path": "voc"}),
        ("rpn_negative_iou: 0.1", {"rpn_positive_iou": 0.2}, {"rpn_negative_iou": 0.1, "rpn_positive_iou": 0.2}),
    ],
)
def test_flags_take_precedence(text, flags, expected, monkeypatch):
    write_files(".", {"a.yaml": text})
    configs = []
    monkeypatch.setattr("frcnn.trainer.fit", configs.append)
    run_cli("train", config="a.yaml", **flags)
    assert [config.get_explicit_options() for config in configs] == [expected]


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.yaml", "lrr: 1", "unknown option --lrr; did you mean --lr?"),
        ("a.yaml", "lr: 0,1", "--lr=0,1: expected a number"),
        ("a.yaml", "lr: 1\nlr: 2", "lr is set twice"),
        ("a.yaml", "env: a\ntrain:\n  lr: 1", "line 3: train is nested"),
        ("a.yaml", "env: [a, b]", "expected a value"),
        ("a.yaml", "classes: &a [*a]", "classes is nested"),
        ("a.yaml", "lr: [1", "the YAML is malformed"),
        ("a.yaml", "lr=1", "expected a mapping"),
        ("a.yaml", "", "expected a mapping"),
        ("a.yaml", "config: b.yaml", "unknown option --config"),
        ("a.yaml", "-explicit-names: [lr]", "unknown option"),
        ("a.yaml", "names: [a]\ntrain: images", "pass it as --voc_data_dir"),
        ("a.yaml", "names:\n  0: a\ntrain: images", "pass it as --voc_data_dir"),
        ("a.yaml", "lr: 1".encode("utf-16"), "UTF-8"),
        ("a.json", '{"lr": 1,}', "the JSON is malformed"),
        ("a.json", '{"lr": 1, "lr": 2}', "lr is set twice"),
        ("a.json", '{"format": 99}', "its format is 99"),
        ("a.json", "[1]", "expected a mapping"),
    ],
)
def test_invalid_file_is_named_with_the_cause(name, text, expected):
    write_files(".", {name: text})
    message = get_cli_error("train", config=name)
    assert message.startswith(f"error: {name}: ") and expected in message


@pytest.mark.parametrize("recipe", ["paper", "modern"])
def test_a_runs_own_file_reproduces_it_in_a_new_directory(dataset_directory, disable_curves, recipe):
    fit(make_tiny_config(dataset_directory, "first", recipe=recipe, max_steps=3, seed=5, resume=True, test_num=0))
    run_cli("train", config="first/config.json", env="second")
    assert_same_weights("first", "runs/second")
    first, second = (json.loads(Path(run, "config.json").read_bytes()) for run in ("first", "runs/second"))
    assert {name for name in first if first[name] != second[name]} == {"env", "out", "resume"}
    assert "--recipe=fast has no effect" in get_cli_error("train", config="first", recipe="fast")


def test_format_1_file_keeps_its_contrast():
    [path, *_] = sorted(ROOT.glob("tests/format_1/**/config.json"))
    assert load_config(path).contrast == "full"


def test_a_runs_file_resumes_that_run_and_finds_its_initial_weights(
    run_directory, dataset_directory, disable_curves, monkeypatch
):
    shutil.copy(run_directory / "model.pt", "initial.pt")
    config = make_tiny_config(
        dataset_directory, "run", load_path="initial.pt", pretrained_path=None, max_steps=1, test_num=0
    )
    run_path = fit(config).folder.absolute()
    assert load_config("run", resume=True).out == "run"
    monkeypatch.chdir(write_files("other", {"initial.pt": ""}))
    assert load_config(run_path).load_path == str(run_path.with_name("initial.pt"))
    assert load_config(run_path, resume=True).load_path == "initial.pt"  # A resumed run cannot change it.
