"""Training images stay out of `eval`, for a checkpoint and for the result files that it wrote."""

import json
import shutil
from pathlib import Path

import pytest
from dataset_support import make_xml_files
from support import get_cli_error, make_tiny_config, run_cli, write_files

from frcnn import EvalConfig, evaluate, fit
from frcnn.data.readers.records import SplitRule
from frcnn.utils.evaluation.trained_images_file import read_trained_images

pytestmark = pytest.mark.usefixtures("disable_curves")


def count_objects(**options):
    return evaluate(EvalConfig(**options)).classes["car"].gt_count


def test_run_inside_the_dataset_directory_resumes_and_evaluates_the_same_split():
    write_files(".", make_xml_files(*(f"parts/{index}" for index in range(12))))
    result = fit(make_tiny_config(".", "runs/a", max_steps=1))
    run_cli("check", voc_data_dir=".", out=".")
    metrics = evaluate(EvalConfig(load_path="runs/a", voc_data_dir="."))
    assert metrics.map == result.map["test"]
    assert count_objects(load_path="runs/a", voc_data_dir=".", test_split="all") == metrics.classes["car"].gt_count
    assert fit(make_tiny_config(".", "runs/a", max_steps=2, resume=True)).folder == Path("runs/a")


def test_training_on_all_images_leaves_none_to_evaluate_until_some_are_added():
    write_files("dataset", make_xml_files(*"abcdef"))
    fit(make_tiny_config("dataset", "run", max_steps=1, train_split="all", test_num=0))
    assert "--include_trained" in get_cli_error("eval", load_path="run", voc_data_dir="dataset")

    write_files("dataset", make_xml_files("new/g", "new/h"))
    options = {"voc_data_dir": "dataset", "test_split": "all"}
    assert count_objects(load_path="run", out="report", **options) == 2
    run_cli("predict", "dataset", load_path="run", pictures=False)
    for path in ("report", "report/coco_results.json", "predictions"):
        assert count_objects(detections=path, **options) == 2
    assert count_objects(load_path="run", include_trained=True, **options) == 8


def test_result_files_of_a_format_1_release_select_its_hold_out():
    metrics = json.dumps({"map": 1, "map_area": 1, "ap": {}})
    write_files("report", {"comp4_det_test_car.txt": "a 0.500000000 1.0000 1.0000 9.0000 9.0000\n"})
    shutil.copytree("report", "foreign")
    write_files("report", {"metrics.json": metrics})
    assert read_trained_images(Path("report/comp4_det_test_car.txt")).split_rule == SplitRule.FORMAT_1
    assert read_trained_images(Path("foreign/comp4_det_test_car.txt")).split_rule == SplitRule.CONTENT
