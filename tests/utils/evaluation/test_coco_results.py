"""COCO results JSON as the input and output of `eval`, compared with pycocotools."""

import json
from pathlib import Path

import numpy as np
import pytest
from pycocotools.coco import COCO
from support import compute_pycocotools_stats, get_cli_error, make_voc_xml, write_files

from frcnn import EvalConfig, evaluate

BBOX = [10, 20, 40, 20]  # the object of `make_voc_xml`


@pytest.fixture(autouse=True)
def _skip_report(monkeypatch):
    monkeypatch.setattr("frcnn.utils.evaluation.output.write_report", lambda *args: None)


def make_record(image_id, category_id, bbox=BBOX, score=0.9):
    return {"image_id": image_id, "category_id": category_id, "bbox": bbox, "score": score}


def write_coco_dataset(annotations, image_ids=(70, 9), categories=((17, "gear"), (3, "washer")), root="dataset"):
    dataset = {
        "images": [{"id": image_id, "file_name": f"{root}{index}.jpg"} for index, image_id in enumerate(image_ids)],
        "categories": [{"id": category_id, "name": name} for category_id, name in categories],
        "annotations": [{"id": index, "iscrowd": 0} | record for index, record in enumerate(annotations, 1)],
    }
    write_files(root, {"annotations/instances_val.json": json.dumps(dataset)})
    return dataset


def evaluate_records(records, voc_data_dir="dataset", **options):
    Path("results.json").write_text(json.dumps(records))
    return evaluate(EvalConfig(detections="results.json", voc_data_dir=voc_data_dir, **options))


def read_written_records():
    return json.loads(Path("out/coco_results.json").read_bytes())


@pytest.mark.parametrize("seed", range(8))
def test_metrics_match_pycocotools_with_crowds_areas_and_tied_scores(seed):
    rng = np.random.default_rng(seed)
    image_ids = rng.permutation(1000)[:4].tolist()
    annotations = []
    records = []
    for index in range(40):
        image_id, category_id = int(rng.choice(image_ids)), int(rng.choice([17, 3]))
        is_crowd = index % 7 == 0
        bbox = np.array([*rng.uniform(0, 200, 2), *rng.uniform(10, 150, 2) + 100 * is_crowd])
        area = float(bbox[2] * bbox[3] * rng.uniform(0.2, 1))
        annotations.append(make_record(image_id, category_id, bbox.tolist()) | {"iscrowd": int(is_crowd), "area": area})
        for _ in range(rng.integers(4)):
            pred_bbox = (bbox + rng.uniform(-8, 8, 4)) * ([1, 1, 0.3, 0.3] if is_crowd else 1)
            records.append(make_record(image_id, category_id, pred_bbox.round(2).tolist(), round(rng.random(), 1)))
    dataset = write_coco_dataset(annotations, image_ids)

    metrics = evaluate_records(records, metric="coco", out="out")

    expected = compute_pycocotools_stats(dataset, records)
    assert [-1 if ap is None else ap for ap in metrics.coco.values()] == pytest.approx(expected, abs=1e-9)
    assert compute_pycocotools_stats(dataset, "out/coco_results.json") == pytest.approx(expected, abs=1e-9)


def test_detection_inside_a_crowd_gives_the_same_voc_and_coco_ap():
    write_coco_dataset([make_record(9, 3), make_record(9, 3, [100, 0, 200, 200]) | {"iscrowd": 1}])
    metrics = evaluate_records([make_record(9, 3, [120, 20, 20, 20]), make_record(9, 3, score=0.5)], metric="coco")
    assert (metrics.map, metrics.coco["AP50"]) == pytest.approx((1, 1))


def test_max_detections_is_stated_and_can_be_raised(caplog):
    records = [make_record(9, 3, [20 * index, 0, 10, 10]) for index in range(200)]
    write_coco_dataset(records)
    metrics = evaluate_records(records, metric="coco", max_detections=200)
    assert list(metrics.coco.values())[:4] == pytest.approx([1] * 4)
    assert "--max_detections" not in caplog.text

    metrics = evaluate_records(records, metric="coco")
    assert (metrics.map, metrics.coco["AP50:95"]) == pytest.approx((1, 51 / 101))
    assert metrics.to_dict()["max_detections"] == 100
    assert "at most 100 detections per image and class" in caplog.text
    assert "1 image(s) have more objects of one class (up to 200) than --max_detections=100" in caplog.text


def test_model_results_have_the_dataset_ids(run_directory, caplog):
    write_coco_dataset([make_record(9, 17) | {"area": 800}], categories=[(0, "red"), (17, "RED")])
    write_files("dataset", {"val/dataset0.jpg": None, "val/dataset1.jpg": None})
    evaluate(EvalConfig(load_path=run_directory, voc_data_dir="dataset", out="out"))
    assert {(record["image_id"], record["category_id"]) for record in read_written_records()} == {(70, 17), (9, 17)}
    assert "omits the classes without a category id: blue" in caplog.text
    coco_gt = COCO("dataset/annotations/instances_val.json")
    coco_gt.dataset["info"] = {}
    detection_count = len(Path("out/comp4_det_test_red.txt").read_text().splitlines())
    assert len(coco_gt.loadRes("out/coco_results.json").anns) == detection_count


@pytest.mark.parametrize(("names", "expected_ids"), [(["007", "12"], [7, 12]), (["007", "a b"], ["007", "a b"])])
def test_other_formats_have_derived_ids(names, expected_ids):
    write_files("dataset", {f"test/{name}.xml": make_voc_xml() for name in names})
    records = [make_record(7, 2), make_record(f"{names[1]}.jpg", 2.0)]
    assert evaluate_records(records, classes="bus,car", out="out").ap == {"bus": None, "car": 1}
    assert read_written_records() == [make_record(image_id, 2) | {"category_name": "car"} for image_id in expected_ids]
    assert evaluate_records(read_written_records()).ap == {"car": 1}
    assert evaluate_records(read_written_records(), test_num=1).ap == {"car": 1}
    options = {"detections": "results.json", "voc_data_dir": "dataset"}
    write_files(".", {"results.json": json.dumps(records)})
    assert "category_id 2 is ambiguous" in get_cli_error("eval", **options)
    assert "category_id 2 is not in 1..1" in get_cli_error("eval", classes="car", **options)


def test_datasets_with_conflicting_ids_are_identified_by_name(caplog):
    for root in ("a", "b"):
        write_coco_dataset([make_record(1, 3)], image_ids=[1], root=root)
    records = [make_record(name, 1) | {"category_name": "washer"} for name in ("a0", "b0")]
    assert evaluate_records(records, "a,b", out="out").map == 1
    assert read_written_records() == records
    write_files(".", {"results.json": json.dumps([make_record(1, 3)])})
    assert "COCO ids conflict" in get_cli_error("eval", detections="results.json", voc_data_dir="a,b")


def test_images_that_test_num_excludes_are_skipped():
    records = [make_record(70, 3), make_record(9, 17)]
    write_coco_dataset(records)
    assert evaluate_records(records, test_num=1).map == 1


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ([make_record(9, 3), make_record(1, 3)], "record 2: image_id 1 is not in the split; check --test_split"),
        ([make_record(9, 1)], "record 1: category_id 1 is not in the dataset's 'categories'"),
        ([make_record([9], 3)], "expected an integer or a string as image_id, got [9]"),
        ([make_record(9, 3, [1, 2, 3])], "expected a list of 4 numbers as bbox"),
        ([make_record(9, 3, [1, 2, 3, 10**400])], "expected a finite number as a value of bbox"),
        ([make_record(9, 3, [1, 2, -3, 4])], "non-negative width and height"),
        ([make_record(9, 3, score=float("nan"))], "expected a finite number as score"),
        ([{"image_id": 9, "category_id": 3, "score": 1}], "the key 'bbox' is missing"),
        ([None], "expected an object"),
        ({"annotations": []}, "expected a JSON list"),
        ('[{"image_id"', "truncated or malformed"),
    ],
)
def test_invalid_results_are_an_error(content, message):
    write_coco_dataset([make_record(9, 3)])
    write_files(".", {"results.json": content if isinstance(content, str) else json.dumps(content)})
    error = get_cli_error("eval", detections="results.json", voc_data_dir="dataset")
    assert error.startswith("error: results.json: ")
    assert message in error
