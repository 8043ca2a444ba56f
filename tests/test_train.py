"""The commands of train.py: argument parsing, `--help` and `predict`."""

import json
import subprocess
import sys
import time
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
from support import (
    ROOT,
    get_cli_error,
    run_cli,
    start_cli_process,
    write_files,
)

from frcnn import Detector, TrainConfig
from frcnn.utils import cli

REFERENCE_OPTIONS = """voc_data_dir min_size max_size num_workers test_num_workers rpn_sigma roi_sigma weight_decay lr
lr_decay env port plot_every epoch use_adam use_drop test_num load_path caffe_pretrain caffe_pretrain_path"""


def parse_train_arguments(*arguments):
    configs = []

    def train(config: TrainConfig):
        configs.append(config)

    cli.run_command({"train": train}, ["train", *arguments])
    return configs[0]


def test_reference_options_are_accepted():
    assert set(REFERENCE_OPTIONS.split()) <= {option_field.name for option_field in fields(TrainConfig)}
    config = parse_train_arguments(
        "--plot-every=100", "--use-drop", "--lr", "1e-4", "--voc-data-dir=a,b", "--anchor_scales=4, 8"
    )
    assert (config.plot_every, config.use_drop, config.lr) == (100, True, 1e-4)
    assert (config.voc_data_dir, config.anchor_scales) == (("a", "b"), (4, 8))


def test_values_are_parsed_by_the_option_type():
    config = parse_train_arguments("--caffe-pretrain=false", "--use_adam=False", "--env=1e3", "--load_path=2024")
    assert (config.caffe_pretrain, config.use_adam, config.env, config.load_path) == (False, False, "1e3", "2024")


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("train --epochs=3", "did you mean --epoch?"),
        ("eval --recipe=modern", "it belongs to train, check"),
        ("train --rpn_positive_iou=0.25", "=0.25 is below --rpn_negative_iou=0.3"),
        ("eval --load_path=.", "the directory has no best.pt"),
        ("trian", "did you mean train?"),
        ("train --lr=-1", "--lr=-1: expected a number"),
        ("train --lr=nan", "--lr=nan"),
        ("train --epoch=1.5", "expected an integer"),
        ("train --port=70000", "from 1 to 65535"),
        ("train --geometry=cafe", "did you mean caffe?"),
        ("train --use_drop=maybe", "true or false"),
        ("train --env", "--env: expected a value"),
        ("train --env=../x", "plain directory name"),
        ("train --device=gpu", "expected auto, cpu"),
        ("train --device=cuda:99", "CUDA devices"),
        ("train --channels=1,2", "5 values"),
        ("train --caffe_pretrain", "--caffe_pretrain_path"),
        ("train voc", "unexpected argument 'voc'"),
        ("train -- --trace", "cannot read"),
        ("eval", "either --load_path"),
        ("eval --detections=d --min_size=300", "--min_size=300 has no effect"),
        ("eval --detections=d --max_detections=300", "no effect without --metric=coco"),
        ("eval --detections=d --out=report", "--detections=d: no such file"),
        ("eval --load_path=x --lr=1", "unknown option --lr"),
        ("predict --load_path=x", "needs SOURCE"),
        ("predict a.jpg", "a.jpg: no such file"),
        ("explain a.jpg --geometry=caffe --annotation=a.xml", "needs a trained detector"),
    ],
)
def test_invalid_options_fail_before_any_file_is_written(command_line, message, tmp_path):
    assert message in get_cli_error(*command_line.split())
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("flag", ["--help", "--wrong"])
def test_help_and_option_errors_do_not_import_torch(flag):
    command = [sys.executable, "-X", "importtime", str(ROOT / "train.py"), "train", flag]
    imports = subprocess.run(command, capture_output=True, text=True).stderr
    assert "fire" in imports
    assert "torch" not in imports
    assert "numpy" not in imports


def test_predict_gives_inputs_with_the_same_name_distinct_outputs(run_directory):
    write_files("in", {"x/a.jpg": None, "y/a.jpg": None, "y/A.png": None, "y/.hidden.jpg": "", "notes.txt": ""})
    originals = {path: path.read_bytes() for path in Path("in").rglob("*.*")}
    for _ in range(2):  # The second call finds the first call's outputs in the input directory.
        run_cli("predict", "in", "in/x/a.jpg", load_path=run_directory, out="in/x", score_thresh=0.05, device="cpu")
    results = json.loads(Path("in/x/detections.json").read_text())
    assert [Path(result["image"]).as_posix() for result in results] == ["in/x/a.jpg", "in/y/A.png", "in/y/a.jpg"]
    assert len({result["picture"].lower() for result in results}) == len(list(Path("in/x").glob("*.boxes.jpg"))) == 3
    assert all(path.read_bytes() == content for path, content in originals.items())
    expected = Detector.load(run_directory, device="cpu").predict("in/x/a.jpg")
    assert results[0]["labels"] == expected.labels
    np.testing.assert_allclose(results[0]["boxes"], expected.boxes, atol=0.006)


def test_predict_continues_after_an_unreadable_image(run_directory):
    write_files("in", {"a.jpg": None, "b.jpg": "text", "c.jpg": None})
    assert "b.jpg: it is not a JPEG" in get_cli_error("predict", "in", load_path=run_directory)
    assert len(json.loads(Path("predictions/detections.json").read_text())) == 2
    assert "nowhere: no such file" in get_cli_error("predict", "nowhere", load_path=run_directory)
    assert "it is a file" in get_cli_error("predict", "in", load_path=run_directory, out="in/a.jpg")


def test_predict_numbers_the_default_directory_but_not_an_explicit_one(run_directory):
    write_files(".", {"monday/a.jpg": None, "monday/b.jpg": None, "tuesday/a.jpg": None})

    def read_image_directories(output_directory):
        records = json.loads(Path(output_directory, "detections.json").read_text())
        assert len(list(Path(output_directory).glob("*.boxes.jpg"))) == len(records)
        return [Path(record["image"]).parent.name for record in records]

    for directory in ("monday", "tuesday"):
        run_cli("predict", directory, load_path=run_directory)
    assert read_image_directories("predictions") == ["monday", "monday"]
    assert read_image_directories("predictions-2") == ["tuesday"]
    run_cli("predict", "tuesday", load_path=run_directory, out="predictions")
    assert read_image_directories("predictions") == ["tuesday"]


def test_explain_replaces_only_its_own_page(run_directory):
    write_files(".", {"a.jpg": None, "b.jpg": None, "site/index.html": "home page"})
    message = get_cli_error("explain", "a.jpg", load_path=run_directory, out="site")
    assert "--out=site" in message and "index.html" in message
    assert Path("site/index.html").read_text() == "home page"
    for _ in range(2):
        run_cli("explain", "a.jpg", load_path=run_directory)
    Path("explained-2/.frcnn-explain.manifest").unlink()  # The page is then recognized by its content.
    run_cli("explain", "b.jpg", load_path=run_directory, out="explained-2")
    assert "on b.jpg" in Path("explained-2/index.html").read_text("utf-8")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGTERM")
def test_concurrent_predict_processes_keep_separate_results_after_sigterm(run_directory):
    write_files("in", {f"{index}.jpg": None for index in range(2000)})
    processes = [start_cli_process("predict", "in", load_path=run_directory, device="cpu") for _ in range(2)]
    try:
        deadline = time.monotonic() + 120
        while len(list(Path().glob("predictions*/.*/0.boxes.jpg"))) < 2:
            assert time.monotonic() < deadline
            time.sleep(0.05)
    finally:
        for process in processes:
            process.terminate()
            process.communicate(timeout=60)
    assert [process.returncode for process in processes] == [143, 143]
    for directory in (Path("predictions"), Path("predictions-2")):
        records = json.loads((directory / "detections.json").read_text())
        assert {record["picture"] for record in records} == {path.name for path in directory.glob("*.jpg")}
        assert 0 < len(records) < 2000
