import json
import shutil

import numpy as np
import pytest
from dataset_support import (
    VALID_XML,
    get_dataset_error,
    get_image_stems,
    get_split_stems,
    load_splits,
    make_coco_json,
    make_voc_files,
    make_xml_files,
    read_dataset,
)
from hypothesis import given
from hypothesis import strategies as st
from support import make_voc_xml

YOLO_LINE = "0 .5 .5 .2 .2"
COCO_JSON_A = make_coco_json([("car", [1, 1, 9, 9])], file_name="a.jpg", width=None, height=None)
COCO_JSON_B = make_coco_json([("car", [1, 1, 9, 9])], file_name="b.jpg", width=None, height=None)

# In every layout, image a is the training split and image b is the evaluation split.
LAYOUTS = {
    "VOC": make_voc_files() | {"SegmentationClass/a.png": None, "ImageSets/Main/car_test.txt": "b  1"},
    "VOCdevkit": make_voc_files("VOC2007/"),
    "parent of VOCdevkit": make_voc_files("VOCdevkit/VOC2007/") | {"notes.txt": ""},
    "extracted archive": make_voc_files("export/"),
    "extracted archive with README": make_voc_files("export/") | {"README.md": ""},
    "top-level split files": make_voc_files(trainval="", test="") | {"train.txt": "a", "test.txt": "b"},
    "empty test split file": make_voc_files(trainval="", test=" ")
    | {"ImageSets/Main/train.txt": "a", "ImageSets/Main/val.txt": "b"},
    "split files with BOM and CRLF": make_voc_files(trainval="\ufeffa.jpg\r\n\r\n".encode(), test="b -1\r\n \r\nb  1"),
    "XML next to images": {
        "train/a.jpg": None,
        "train/a.xml": VALID_XML,
        "valid/b.jpg": None,
        "valid/b.xml": VALID_XML,
    },
    "split directory, then file type": {
        "train/images/a.jpg": None,
        "test/images/b.jpg": None,
        "train/annotations/a.xml": VALID_XML,
        "test/annotations/b.xml": VALID_XML,
    },
    "train_images": {
        "train_images/a.jpg": None,
        "train_labels/a.jpg.xml": VALID_XML,
        "test_images/b.jpg": None,
        "test_labels/b.xml": VALID_XML,
    },
    "Roboflow COCO": {
        "train/a.jpg": None,
        "test/b.jpg": None,
        "train/_annotations.coco.json": COCO_JSON_A,
        "test/_annotations.coco.json": COCO_JSON_B,
    },
    "COCO": {
        "train2017/a.jpg": None,
        "val2017/b.jpg": None,
        "annotations/captions_val2017.json": "{",
        "annotations/instances_train2017.json": COCO_JSON_A,
        "annotations/instances_val2017.json": COCO_JSON_B,
    },
    "Roboflow YOLO": {
        "train/images/a.jpg": None,
        "valid/images/b.jpg": None,
        "README.txt": "hello",
        "train/labels/a.txt": YOLO_LINE,
        "valid/labels/b.txt": YOLO_LINE,
        "data.yaml": "train: ../train/images\nval: ../valid/images\ntest: ../test/images\nnames: ['car']",
    },
    "YOLO with split files": {
        "images/a.jpg": None,
        "images/b.jpg": None,
        "labels/a.txt": YOLO_LINE,
        "labels/b.txt": YOLO_LINE,
        "data.yaml": "train: t.txt\nval: v.txt\ntest:\nnames:\n  0: car",
        "t.txt": "./images/a.jpg",
        "v.txt": "/home/user/dataset/images/b.jpg",
    },
    "Darknet": {
        "obj/a.jpg": None,
        "obj/b.jpg": None,
        "obj/a.txt": YOLO_LINE,
        "obj/b.txt": YOLO_LINE,
        "obj.names": "car\n\n",
        "train.txt": "data/obj/a.jpg",
        "test.txt": "data/obj/b.jpg",
        "unrelated.xml": "<x/>",
        "unrelated.json": "",
    },
    "Ultralytics with run outputs": {
        "ds/images/train/a.jpg": None,
        "ds/images/val/b.jpg": None,
        "ds/images/test/c.jpg": None,
        "ds/labels/train/a.txt": YOLO_LINE,
        "ds/labels/val/b.txt": YOLO_LINE,
        "ds/images/train/a.boxes.jpg": None,
        "runs/train/plot.png": None,
        "runs/predict/labels/a.txt": "1 .5 .5 .1 .1",
        "data.yaml": "path: ds\ntrain: images/train\nval: images/val\ntest: images/test\nnames: [car, dog]",
    },
}

INVALID_FILES_BY_MESSAGE = {
    "a.jpg: it is annotated twice": {"a.jpg": None, "a.xml": VALID_XML, "backup/a.xml": VALID_XML},
    "annotated twice, in dataset": {"a.jpg": None, "x.json": make_coco_json([]), "x_old.json": make_coco_json([])},
    "dataset: it contains 1 images and no annotations": {"a.jpg": None},
}

CLASS_NAME_STRATEGY = st.sampled_from(["car", "traffic light", "猫", "<b>", "a/b", "=1+1"])
XYWH_BOX_STRATEGY = st.tuples(st.integers(0, 50), st.integers(0, 30), st.integers(1, 46), st.integers(1, 34))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_gives_expected_splits_and_classes(layout):
    data = load_splits(LAYOUTS[layout])
    assert get_image_stems(data.train) == ["a"]
    assert get_image_stems(data.evaluation_splits["test"]) == ["b"]
    assert data.classes == ("car",)


@pytest.mark.parametrize("message", INVALID_FILES_BY_MESSAGE)
def test_error_names_file_and_cause(message):
    assert message in get_dataset_error(INVALID_FILES_BY_MESSAGE[message])


@given(st.lists(st.tuples(CLASS_NAME_STRATEGY, XYWH_BOX_STRATEGY), min_size=1, max_size=5, unique=True))
def test_all_formats_give_the_same_boxes(objects):
    classes = sorted({name for name, _ in objects}, reverse=True)
    expected_boxes = []
    voc_objects = []
    yolo_lines = []
    for name, (x, y, width, height) in objects:
        box = [x, y, x + width, y + height]
        expected_boxes.append(box)
        voc_objects.append((name, [coordinate + 1 for coordinate in box]))
        normalized_box = [(x + width / 2) / 96, (y + height / 2) / 64, width / 96, height / 64]
        yolo_lines.append(f"{classes.index(name)} " + " ".join(f"{value:.6f}" for value in normalized_box))
    datasets = [
        {"annotations/a.xml": make_voc_xml(voc_objects)},
        {"annotations/instances_default.json": make_coco_json(objects)},
        {"labels/a.txt": "\r\n".join(yolo_lines), "data.yaml": f"names: {json.dumps(classes, ensure_ascii=False)}"},
        {"labels/a.txt": "\n".join(yolo_lines), "labels/classes.txt": "\n".join(classes).encode("utf-8-sig")},
    ]
    for files in datasets:
        shutil.rmtree("dataset", ignore_errors=True)
        (annotation,) = read_dataset(files | {"images/a.jpg": None})
        assert annotation.class_names == tuple(name for name, _ in objects)
        np.testing.assert_array_equal(annotation.boxes, expected_boxes)


@pytest.mark.parametrize("layout", ["VOC", "top-level split files", "COCO", "Roboflow YOLO", "Darknet"])
def test_layout_in_a_subdirectory_is_not_affected_by_other_files(layout):
    files = {f"parts/{name}": content for name, content in LAYOUTS[layout].items()}
    files |= {"runs/a/config.json": "{}", "runs/a/metrics.jsonl": "", "runs/a/curves.png": None, "script.py": ""}
    files |= make_voc_files("runs/a/data/") | {"photos/c.jpg": None, "predictions/detections.json": "[]"}
    data = load_splits(files)
    assert get_image_stems(data.train) == ["a"]
    assert get_image_stems(data.evaluation_splits["test"]) == ["b"]
    assert "parts" not in data.train.annotations[0].id


def test_sibling_datasets_keep_their_own_split_files():
    files = make_voc_files("first/") | make_voc_files("second/", "c", "d", "cd") | make_xml_files("third/e")
    assert get_split_stems(files) == (["a", "c", "e"], ["b", "d"])
