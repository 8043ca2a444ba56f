"""Tests on unmodified public datasets."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import compute_pycocotools_stats, make_tiny_config, run_cli, write_files

from frcnn import EvalConfig, evaluate, fit
from frcnn.data.classes import VOC_CLASSES
from frcnn.data.split_loading import load_evaluation_split
from frcnn.data.trained_images import TrainedImages

pytestmark = pytest.mark.real

CATEGORY_IDS = {name: 2 * index + 1 for index, name in enumerate(VOC_CLASSES)}  # not contiguous, as in COCO


def load_annotations_by_id(directory, split_name):
    config = EvalConfig(voc_data_dir=directory, test_split=split_name, load_path="unused")
    split, _ = load_evaluation_split(config, (), "headers", TrainedImages())
    return {annotation.id: annotation for annotation in split.annotations}


def convert_to_coco(annotations):
    images = []
    objects = []
    for image_id, annotation in enumerate(annotations):
        width, height = annotation.size
        images.append({"id": image_id, "file_name": annotation.image_path.name, "width": width, "height": height})
        rows = zip(annotation.class_names, annotation.boxes.tolist(), annotation.difficult, strict=True)
        for class_name, (x1, y1, x2, y2), difficult in rows:
            objects.append(
                {
                    "id": len(objects) + 1,
                    "image_id": image_id,
                    "category_id": CATEGORY_IDS[class_name],
                    "iscrowd": int(difficult),
                    "bbox": [x1, y1, x2 - x1, y2 - y1],
                    "area": (x2 - x1) * (y2 - y1),
                }
            )
    categories = [{"id": category_id, "name": name} for name, category_id in CATEGORY_IDS.items()]
    return {"images": images, "categories": categories, "annotations": objects}


def convert_to_yolo(annotation):
    top_left = annotation.boxes[:, :2] / annotation.size
    bottom_right = annotation.boxes[:, 2:] / annotation.size
    boxes = np.hstack([(top_left + bottom_right) / 2, bottom_right - top_left])
    lines = []
    for class_name, box in zip(annotation.class_names, boxes, strict=True):
        coordinates = " ".join(f"{value:.6f}" for value in box)
        lines.append(f"{VOC_CLASSES.index(class_name)} {coordinates}\n")
    return "".join(lines)


@pytest.mark.parametrize(("name", "classes"), [("bccd", ["Platelets", "RBC", "WBC"]), ("raccoon", ["raccoon"])])
def test_fit_infers_classes_and_evaluates_test_split(shared_directory, name, classes):
    assert "test" in fit(make_tiny_config(shared_directory / "datasets" / name, "run", epoch=1)).map
    assert json.loads(Path("run/config.json").read_text())["classes"] == classes


def test_check_reports_two_empty_boxes_in_bccd(shared_directory, capsys):
    run_cli("check", voc_data_dir=shared_directory / "datasets/bccd")
    output = capsys.readouterr().out
    assert output.count("warning:") == output.count("has zero area") == 2
    assert "BloodImage_00338" in output
    assert "of the class 'Platelets'" in output
    assert "--anchor_scales=" in output


def test_check_reports_no_warning_or_suggestion_for_voc(shared_directory, capsys):
    run_cli("check", voc_data_dir=shared_directory / "datasets/voc2007-slice")
    output = capsys.readouterr().out
    assert "No errors in 500 images, and no warning" in output
    assert "  --" not in output


@pytest.mark.parametrize("split", ["trainval", "test"])
def test_voc_boxes_round_trip_through_coco_and_yolo(shared_directory, split):
    expected_by_id = load_annotations_by_id(shared_directory / "datasets/voc2007-slice", split)
    write_files("coco", {f"{split}.json": json.dumps(convert_to_coco(expected_by_id.values()))})
    write_files("yolo", {"data.yaml": f"names: {list(VOC_CLASSES)}"})
    for image_id, annotation in expected_by_id.items():
        write_files("yolo", {f"labels/{split}/{image_id}.txt": convert_to_yolo(annotation)})
    for format_name in ("coco", "yolo"):
        image_directory = Path(format_name, "images", split)
        image_directory.mkdir(parents=True)
        for annotation in expected_by_id.values():
            shutil.copyfile(annotation.image_path, image_directory / annotation.image_path.name)
        actual_by_id = load_annotations_by_id(format_name, "all" if split == "trainval" else split)
        assert actual_by_id.keys() == expected_by_id.keys()
        for image_id, expected in expected_by_id.items():
            actual = actual_by_id[image_id]
            assert actual.class_names == expected.class_names
            assert actual.boxes.tolist() == expected.boxes.tolist()
            if format_name == "coco":  # YOLO has no difficult flag.
                assert actual.difficult.tolist() == expected.difficult.tolist()


def test_coco_metrics_match_pycocotools(shared_directory, result_files_directory):
    dataset_directory = shared_directory / "datasets/voc2007-slice"
    annotations_by_id = load_annotations_by_id(dataset_directory, "test")
    index_by_id = {image_id: index for index, image_id in enumerate(annotations_by_id)}
    coco_detections = []
    for class_name, category_id in CATEGORY_IDS.items():
        file_name = f"comp4_det_test_{class_name}.txt"
        all_lines = (result_files_directory / file_name).read_text().splitlines()
        lines = [line for line in all_lines if line.partition(" ")[0] in index_by_id]
        write_files("detections", {file_name: "\n".join(lines)})
        for line in lines:
            image_id, *values = line.split()
            score, x1, y1, x2, y2 = map(float, values)
            coco_detections.append([index_by_id[image_id], x1 - 1, y1 - 1, x2 - x1, y2 - y1, score, category_id])
    actual = evaluate(EvalConfig(detections="detections", voc_data_dir=dataset_directory, metric="coco")).coco
    expected = compute_pycocotools_stats(convert_to_coco(annotations_by_id.values()), np.array(coco_detections))
    assert list(actual.values()) == pytest.approx(expected, abs=1e-6)
