import json

import pytest
from dataset_support import get_dataset_error, make_coco_json, read_dataset

INVALID_JSON_BY_MESSAGE = {
    "the JSON is truncated": make_coco_json([])[:30],
    "a.jpg: annotation 0: xmin is greater": make_coco_json([("car", [9, 9, -5, 5])]),
    "image_id 7 is not in 'images'": make_coco_json([("car", [9, 9, 5, 5])], id=8),
    "it is not COCO JSON: the key 'categories' is missing": '{"images": [], "annotations": []}',
}


def test_crowd_object_is_difficult_and_windows_path_is_matched():
    content = make_coco_json([("car", [10, 20, 40, 20], 1)], file_name="C:\\photos\\a.jpg")
    (annotation,) = read_dataset({"x.json": content, "a.jpg": None})
    assert annotation.boxes.tolist() == [[10, 20, 50, 40]]
    assert annotation.difficult.tolist() == [True]


def test_annotation_file_matches_images_in_its_own_directory():
    files = {}
    for name in ("first", "second"):
        files[f"{name}/annotations/x.json"] = make_coco_json([(name, [1, 1, 5, 5])])
        files[f"{name}/images/a.jpg"] = None
    actual = [(annotation.class_names[0], annotation.image_path.parts[1]) for annotation in read_dataset(files)]
    assert actual == [("first", "first"), ("second", "second")]


@pytest.mark.parametrize("message", INVALID_JSON_BY_MESSAGE)
def test_error_names_file_and_cause(message):
    assert f"x.json: {message}" in get_dataset_error({"x.json": INVALID_JSON_BY_MESSAGE[message], "a.jpg": None})


def test_duplicate_category_id_is_an_error():
    content = json.loads(make_coco_json([("car", [1, 1, 5, 5])]))
    content["categories"].append({"id": "3", "name": "bus"})
    assert "x.json: 2 categories have the id 3" in get_dataset_error({"x.json": json.dumps(content), "a.jpg": None})


@pytest.mark.parametrize(("rotation", "expected"), [(0, [10, 20, 50, 40]), (90.0, [20, 10, 40, 50]), ("180", None)])
def test_rotated_box_becomes_its_enclosing_box(rotation, expected):
    content = json.loads(make_coco_json([("car", [10, 20, 40, 20])]))
    content["annotations"][0]["attributes"] = {"occluded": False, "rotation": rotation}
    (annotation,) = read_dataset({"x.json": json.dumps(content), "a.jpg": None})
    assert annotation.boxes.tolist() == [expected or [10, 20, 50, 40]]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("train_log.json", '{"loss": 1}\n{"loss": 2, "images": []}\n'),
        ("settings.json", "// comment\n{}"),
        ("panoptic_x.json", make_coco_json([("sky", [0, 0, 9, 9])])),
        ("segments.json", '{"images": [], "annotations": [{"image_id": 7, "segments_info": []}]}'),
        ("texts.json", '{"images": [], "annotations": [{"image_id": 7, "caption": "a car"}]}'),
    ],
)
def test_other_json_files_are_ignored(name, content):
    (annotation,) = read_dataset({"x.json": make_coco_json([("car", [1, 1, 5, 5])]), "a.jpg": None, name: content})
    assert annotation.class_names == ("car",)


def test_empty_file_of_a_split_is_an_error():
    files = {"train.json": make_coco_json([("car", [1, 1, 5, 5])]), "a.jpg": None, "val.json": ""}
    assert "val.json: the JSON is truncated" in get_dataset_error(files)
