import pytest
from dataset_support import YOLO_LINE, get_dataset_error, read_dataset

BASE_FILES = {"classes.txt": "car\n", "a.jpg": None}
INVALID_FILES_BY_MESSAGE = {
    "a.txt: line 1: class 1 is not among": BASE_FILES | {"a.txt": "1 .5 .5 .1 .1"},
    "a.txt: line 2: it has 6 values": BASE_FILES | {"a.txt": "\n0 .5 .5 .1 .1 37.5"},
    "a.txt: line 1: its coordinates appear to be in pixels": BASE_FILES | {"a.txt": "0 10 20 50 40"},
    "a.txt: byte 0 is not UTF-8": BASE_FILES | {"a.txt": "0 .5 .5 .1 .1".encode("utf-16")},
    "a.txt annotate the same image": BASE_FILES | {"a.txt": "", "labels/a.txt": ""},
    "data.yaml: the YAML is malformed": {"data.yaml": "names: [car", "a.jpg": None, "a.txt": ""},
    "data.yaml define different classes": BASE_FILES
    | {"a.txt": "", "A/data.yaml": "names: [cat]", "B/data.yaml": "names: [dog]"},
    "classes.txt: line 2 is blank": BASE_FILES | {"a.txt": "", "classes.txt": "cat\n\ndog"},
}


def test_polygon_becomes_its_bounding_box():
    (annotation,) = read_dataset(BASE_FILES | {"a.txt": "0 0 0 .5 .25 .25 .5"})
    assert annotation.boxes.tolist() == [[0, 0, 48, 32]]


def test_image_without_text_file_is_background():
    annotations = read_dataset(BASE_FILES | {"a.txt": "0 .5 .5 .2 .2", "b.jpg": None})
    assert [annotation.class_names for annotation in annotations] == [("car",), ()]


def test_yaml_class_names_stay_strings():
    (annotation,) = read_dataset({"data.yaml": "names: {0: no}", "a.txt": "0 .5 .5 .2 .2", "a.jpg": None})
    assert annotation.class_names == ("no",)


def test_keypoints_are_not_parsed_as_polygon():
    line = "0 .5 .5 .5 .5 .45 .45 2 .55 .55 2"
    (annotation,) = read_dataset({"data.yaml": "kpt_shape: [2, 3]\nnames: [car]", "a.txt": line, "a.jpg": None})
    assert annotation.boxes.tolist() == [[24, 16, 72, 48]]


@pytest.mark.parametrize("message", INVALID_FILES_BY_MESSAGE)
def test_error_names_file_and_cause(message):
    assert message in get_dataset_error(INVALID_FILES_BY_MESSAGE[message])


@pytest.mark.parametrize("extra_columns", ["0.87", "12", "0.87 1", "0.87 12"])
def test_confidence_and_track_id_are_ignored_with_a_warning(extra_columns, caplog):
    (annotation,) = read_dataset(BASE_FILES | {"a.txt": f"{YOLO_LINE} {extra_columns}"})
    assert annotation.boxes.tolist() == [[36, 24, 60, 40]]
    assert "ignored as a confidence and a track id" in caplog.text


def test_triangle_that_ends_at_the_bottom_edge_is_a_polygon_among_other_polygons():
    files = BASE_FILES | {"a.txt": "0 0 .5 .5 .5 .25 1", "b.jpg": None, "b.txt": "0 0 0 .5 0 .5 .5 0 .5"}
    assert read_dataset(files)[0].boxes.tolist() == [[0, 32, 48, 64]]


def test_repeated_row_is_one_object():
    (annotation,) = read_dataset(BASE_FILES | {"a.txt": f"{YOLO_LINE}\n0 0.50 0.50 0.25 0.25\n0 .5 .5 .5 .5"})
    assert annotation.boxes.tolist() == [[36, 24, 60, 40], [24, 16, 72, 48]]


def test_labels_directory_takes_precedence_over_the_converted_originals():
    files = {"classes.txt": "car", "images/a.jpg": None, "labels/a.txt": YOLO_LINE, "annotations/a.txt": "1,2,3,4,1,0"}
    (annotation,) = read_dataset(files)
    assert annotation.boxes.tolist() == [[36, 24, 60, 40]]


@pytest.mark.parametrize("label_directory", ["images", "labels"])
def test_file_without_a_supported_image_is_named(label_directory, caplog):
    files = {"data.yaml": "train: images\nnames: [car]", "images/a.jpg": None, "images/c.xyz": "", "README.txt": "text"}
    files |= {f"{label_directory}/{stem}.txt": YOLO_LINE for stem in "abc"}
    assert len(read_dataset(files)) == 1
    assert f"supported type: dataset/{label_directory}/b.txt, dataset/{label_directory}/c.txt\n" in caplog.text
