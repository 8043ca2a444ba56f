import io
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from support import make_random_image, write_files

from frcnn import InputError, Prediction

PIXELS = make_random_image(96, 64)
PREDICTION = Prediction(
    boxes=np.array([[10.5, 20, 40, 50.5], [0, 0, 96, 64], [96, 64, 96, 64]], np.float32),
    labels=["cat", "dog", "cat"],
    scores=np.array([0.75, 0.5, 0.25], np.float32),
    class_ids=np.array([3, 7, 3]),
    image_size=(96, 64),
    image=PIXELS,
)


@pytest.mark.parametrize(
    ("index", "expected_rows"),
    [(1, [1]), (-1, [2]), (slice(2), [0, 1]), ([2, 0], [2, 0]), (PREDICTION.class_ids == 3, [0, 2]), ([], [])],
)
def test_an_index_selects_the_same_rows_of_every_attribute(index, expected_rows):
    selected = PREDICTION[index]
    assert (len(selected), bool(selected)) == (len(expected_rows), bool(expected_rows))
    assert selected.to_records() == [PREDICTION.to_records()[row] for row in expected_rows]
    assert selected.boxes.shape == (len(expected_rows), 4)


def test_iteration_yields_each_detection_and_an_invalid_index_raises():
    assert [detection.labels for detection in PREDICTION] == [["cat"], ["dog"], ["cat"]]
    with pytest.raises(IndexError):
        PREDICTION[3]


def test_a_class_is_selected_by_filter_classes_and_not_by_comparing_the_list():
    assert PREDICTION.filter_classes("cat", "bird").scores.tolist() == [0.75, 0.25]
    with pytest.raises(InputError, match="filter_classes"):
        PREDICTION[PREDICTION.labels == "cat"]


def test_records_are_json_and_a_table():
    records = replace(PREDICTION, source="a.mp4", frame=5, time=0.2).to_records()
    assert json.loads(json.dumps(records))[0] == {
        "image": "a.mp4",
        "frame": 5,
        "time": 0.2,
        "label": "cat",
        "class_id": 3,
        "score": 0.75,
        "x1": 10.5,
        "y1": 20,
        "x2": 40,
        "y2": 50.5,
    }
    assert pd.DataFrame(records).groupby("label").score.max().to_dict() == {"cat": 0.75, "dog": 0.5}


def test_crops_enclose_their_boxes():
    crops = PREDICTION.crop()
    np.testing.assert_array_equal(crops[0], PIXELS[20:51, 10:40])
    assert [crop.size for crop in crops[1:]] == [(96, 64), (1, 1)]


def test_plot_draws_on_a_copy_and_save_writes_it():
    plot = PREDICTION.plot()
    assert (np.asarray(plot) != PIXELS).any()
    np.testing.assert_array_equal(PREDICTION[:0].plot(), make_random_image(96, 64))
    np.testing.assert_array_equal(Image.open(PREDICTION.save("new/a.png")), plot)
    assert Image.open(io.BytesIO(PREDICTION._repr_jpeg_())).size == (96, 64)
    assert repr(PREDICTION) == "<Prediction: 2 cat, 1 dog>"


def test_invalid_calls_raise_and_keep_the_input_file():
    write_files(".", {"a.png": PIXELS})
    prediction = replace(PREDICTION, image=Path("a.png").absolute())
    with pytest.raises(InputError, match="it is the input image"):
        prediction.save("a.png")
    np.testing.assert_array_equal(Image.open("a.png"), PIXELS)
    with pytest.raises(InputError, match="expected the suffix of an image format"):
        prediction.save("a.json")
    with pytest.raises(InputError, match=r"its size is \(64, 96\), but the boxes are for \(96, 64\)"):
        prediction.plot(make_random_image(64, 96))
    with pytest.raises(InputError, match="this result has no image"):
        replace(PREDICTION, image=None).crop()
