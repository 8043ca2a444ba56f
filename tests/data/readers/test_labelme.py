import json

import pytest
from dataset_support import get_dataset_error, read_dataset


def make_files(*shapes, **fields):
    content = {"shapes": [{"label": "car"} | shape for shape in shapes], "imageWidth": 96, "imageHeight": 64}
    return {"a.json": json.dumps(content | fields), "a.jpg": None}


@pytest.mark.parametrize(
    "shape",
    [
        {"shape_type": "rectangle", "points": [[40, 40], [20, 20]]},
        {"shape_type": "rectangle", "points": [[20, 20], [40, 20], [40, 40], [20, 40]]},
        {"shape_type": "circle", "points": [[30, 30], [36, 38]]},
        {"points": [[20, 30], [30, 20], [40, 40]]},
    ],
)
def test_shape_becomes_its_bounding_box(shape):
    (annotation,) = read_dataset(make_files(shape, imagePath="..\\moved\\other.jpg"))
    assert annotation.boxes.tolist() == [[20, 20, 40, 40]]
    assert annotation.class_names == ("car",)


def test_points_and_lines_are_skipped_with_a_warning(caplog):
    (annotation,) = read_dataset(make_files({"shape_type": "point", "points": [[1, 2]]}))
    assert annotation.class_names == ()
    assert "points and lines have no box" in caplog.text


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (make_files({"points": [[1, 2]]}), "shape 1: its points are not a list of at least 2 pairs"),
        (make_files({"points": [[1, 2], [3, "x"]]}), "shape 1: a y of its points is 'x'"),
        (make_files(shapes=[1]), "it is not LabelMe JSON"),
        (make_files(imageWidth=100), "it declares the size 100 x 64"),
        ({"a.json": '{"shapes": [', "a.jpg": None}, "the JSON is truncated"),
    ],
)
def test_error_names_file_and_cause(files, message):
    assert f"a.json: {message}" in get_dataset_error(files)
