import pytest
from dataset_support import YOLO_LINE, get_dataset_error, get_split_stems, read_dataset

from frcnn import InputError

UNNAMED_FILES = {"images/a.jpg": None, "labels/a.txt": "1 .5 .5 .2 .2"}
SPLIT_FILES = {
    "parts/images/train/a.jpg": None,
    "parts/labels/train/a.txt": YOLO_LINE,
    "parts/images/other/b.jpg": None,
    "parts/labels/other/b.txt": YOLO_LINE,
}
ALIAS_LEVELS = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(10))


@pytest.mark.parametrize(
    "name", ["labels.txt", "names.txt", "parts.names", "class_names.txt", "label_list.txt", "predefined_classes.txt"]
)
def test_class_names_are_read_from_any_usual_file(name):
    (annotation,) = read_dataset(UNNAMED_FILES | {name: "washer\ngear\n"})
    assert annotation.class_names == ("gear",)


def test_classes_option_names_the_indices_if_no_file_does():
    assert "the class-name file is missing" in get_dataset_error(UNNAMED_FILES)
    (annotation,) = read_dataset({}, classes=("washer", "gear"))
    assert annotation.class_names == ("gear",)


def test_class_file_takes_precedence_over_the_classes_option():
    (annotation,) = read_dataset(UNNAMED_FILES | {"classes.txt": "washer\ngear"}, classes=("gear", "washer"))
    assert annotation.class_names == ("gear",)


@pytest.mark.parametrize(("classes", "expected"), [((), "class_1"), (("washer", "gear"), "gear")])
def test_class_count_without_names(classes, expected):
    (annotation,) = read_dataset(UNNAMED_FILES | {"data.yaml": "train: images\nnc: 2"}, classes=classes)
    assert annotation.class_names == (expected,)


@pytest.mark.parametrize(
    "content",
    ["a: 1\n---\nb: 2", "spec:\n  names: {kind: x}\n---\nb: 2", "{{ template }}: [", "nc: 80\nbackbone: []", b"\xff"],
)
def test_unrelated_yaml_is_ignored(content):
    (annotation,) = read_dataset(UNNAMED_FILES | {"data.yaml": "names: [washer, gear]", "other.yml": content})
    assert annotation.class_names == ("gear",)


@pytest.mark.parametrize("key", ["train", "val", "path", "names"])
def test_nested_aliases_are_rejected_without_expansion(key):
    config = {"names": "[washer, gear]"} | {key: "*a10"}
    content = ALIAS_LEVELS + "".join(f"{name}: {value}\n" for name, value in config.items())
    assert f"data.yaml: '{key}' must be a " in get_dataset_error(UNNAMED_FILES | {"data.yaml": content})


@pytest.mark.parametrize(
    ("file", "paths"),
    [
        ("parts/data.yaml", "train: images/train\nvalidation: images/other"),
        ("parts/data.yaml", "path: /other/machine/parts\ntrain: images/train\nval: images/other"),
        ("configs/parts.yml", "path: ../parts\ntrain: images/train\nval: images/other"),
        ("configs/parts.yml", "train: ../parts/images/train\nval: ../parts/images/other"),
        ("configs/parts.yml", "train: {root}/parts/images/train\nval: [{root}/parts/images/other]"),
    ],
)
def test_yaml_file_can_be_the_data_option(file, paths, tmp_path):
    files = {file: paths.format(root=tmp_path / "dataset") + "\nnames: [car]", "parts/other.yaml": "names: [dog]"}
    assert get_split_stems(SPLIT_FILES | files, voc_data_dir=f"dataset/{file}") == (["a"], ["b"])


def test_yaml_file_without_classes_is_not_a_dataset():
    with pytest.raises(InputError, match=r"x\.yaml: it is not a YOLO data\.yaml"):
        get_split_stems({"x.yaml": "a: 1"}, voc_data_dir="dataset/x.yaml")


def test_ultralytics_clone_and_predictions_in_the_dataset_are_ignored():
    files = {"data.yaml": "names: [washer, gear]", "yolov5/data/coco.yaml": "train: train2017.txt\nnames: [person]"}
    files |= {"runs/detect/predict/a.jpg": None, "runs/detect/predict/labels/a.txt": YOLO_LINE}
    (annotation,) = read_dataset(UNNAMED_FILES | files)
    assert annotation.class_names == ("gear",)
