"""The datasets of `input-cases` in the shared directory, each with its expected result."""

import json
from pathlib import Path

import pytest
from support import ROOT, get_cli_error, run_cli

from frcnn import EvalConfig, TrainConfig, evaluate
from frcnn.data.images import read_image
from frcnn.data.split_loading import load_training_splits

pytestmark = pytest.mark.real

DATASET_CASES = [
    "coco-split-word-inside-file-name",
    "coco-test-json-without-boxes",
    "coco2017-with-panoptic-json",
    "cvat-coco-rotated-box",
    "labelme-json",
    "loose-train-beside-validation-folder",
    "tensorflow-csv",
    "visdrone-converted-keeps-annotations",
    "yolo-confidence-and-track-id",
    "yolo-names-in-labels-txt",
    "yolo-no-names-file",
    "yolo-val-same-as-train",
]


@pytest.mark.parametrize("name", DATASET_CASES)
def test_dataset_has_the_expected_classes_splits_and_boxes(name, shared_directory):
    directory = shared_directory / "input-cases" / name
    expected = json.loads((directory / "expected.json").read_bytes())
    options = {"voc_data_dir": directory / "data"}
    if "--classes" in expected.get("command", ""):
        options["classes"] = tuple(expected["classes"])
    run_cli("check", **options)

    data = load_training_splits(TrainConfig(**options))
    splits = [data.train, data.evaluation_splits["test"]]
    stems = {split.name: [annotation.image_path.stem for annotation in split.annotations] for split in splits}
    if data.has_hold_out:
        stems = {"all": sorted(stems["trainval"] + stems["test"])}
    objects = {
        annotation.image_path.stem: [
            {"name": class_name, "box": box}
            for class_name, box in zip(annotation.class_names, annotation.boxes.tolist(), strict=True)
        ]
        for split in splits
        for annotation in split.annotations
    }
    assert list(data.classes) == expected["classes"]
    assert stems == expected["splits"]
    assert objects == expected["boxes"]


def test_coco_results_are_evaluated(shared_directory):
    directory = shared_directory / "input-cases/coco-results-json"
    expected = json.loads((directory / "expected.json").read_bytes())
    metrics = evaluate(EvalConfig(detections=directory / "data/results.json", voc_data_dir=directory / "data/set"))
    assert (metrics.map, metrics.ap) == (pytest.approx(expected["map"]), pytest.approx(expected["ap"]))


def test_float_tiff_keeps_its_values_and_thermal_tiff_gets_contrast(shared_directory):
    pixels = read_image(shared_directory / "input-cases/float-rgb-tiff/data/rgb.tiff")
    assert (pixels.min(), pixels.max()) == pytest.approx((25.5, 229.5))
    pixels = read_image(shared_directory / "input-cases/thermal-14-bit-tiff/data/warm.tiff")
    assert (pixels.min(), pixels.max()) == (0, 255)


@pytest.mark.parametrize(
    ("name", "message"),
    [("multi-page-tiff", "stack.tiff has 5 pages"), ("thermal-14-bit-tiff", "warm.tiff uses only 7000..7400")],
)
def test_predict_warns(name, message, shared_directory, caplog):
    run_cli("predict", shared_directory / "input-cases" / name / "data", load_path=ROOT / "tests/format_1")
    assert message in caplog.text


def test_predict_reads_or_names_every_image(shared_directory):
    directory = shared_directory / "input-cases/predict-folder-with-avif-gif-heic/data"
    assert "p3.heic" in get_cli_error("predict", directory, load_path=ROOT / "tests/format_1")
    records = json.loads(Path("predictions/detections.json").read_bytes())
    assert [Path(record["image"]).name for record in records] == ["p0.jpg", "p1.avif", "p2.gif"]


def test_bare_state_dict_is_reported(shared_directory, caplog):
    directory = shared_directory / "input-cases/bubbliiiing-bare-state-dict/data"
    options = {"classes": "gear,washer", "caffe_pretrain": False}
    run_cli("predict", directory / "p0.jpg", load_path=directory / "best_epoch_weights.pth", **options)
    assert "bubbliiiing" in caplog.text
