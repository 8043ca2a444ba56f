import torch
from hypothesis import given
from hypothesis import strategies as st

from frcnn.data.tiles import get_tile_windows
from frcnn.model.postprocessing import Detections
from frcnn.model.tile_merging import merge_tile_detections

IMAGE_SIZE = 400, 300
WINDOWS = torch.tensor(get_tile_windows(IMAGE_SIZE, 100), dtype=torch.float32)


def make_detections(boxes, score=0.9, label=0):
    boxes = torch.as_tensor(boxes, dtype=torch.float32).view(-1, 4)
    return Detections(boxes, torch.full((len(boxes),), label), torch.full((len(boxes),), score))


def detect_in_window(boxes, window):
    """Return the visible parts of `boxes` in `window`, as a perfect detector would."""
    offset = window[:2].tile(2)
    clipped = torch.tensor(boxes, dtype=torch.float32).view(-1, 4).clamp(offset, window[2:].tile(2)) - offset
    return make_detections(clipped[(clipped[:, 2:] > clipped[:, :2]).all(1)])


def merge_boxes(boxes, image_boxes=()):
    tile_detections = [detect_in_window(boxes, window) for window in WINDOWS]
    return (
        merge_tile_detections(tile_detections, WINDOWS, make_detections(image_boxes), 0.3)
        .boxes.round(decimals=2)
        .tolist()
    )


@st.composite
def draw_box(draw, min_x, max_x):
    x1, y1 = draw(st.integers(min_x, max_x - 5)), draw(st.integers(0, IMAGE_SIZE[1] - 5))
    return [x1, y1, draw(st.integers(x1 + 5, max_x)), draw(st.integers(y1 + 5, IMAGE_SIZE[1]))]


@given(st.data(), st.integers(5, 395), st.booleans())
def test_each_object_is_reported_once_with_its_whole_box(data, boundary, is_found_in_whole_image):
    boxes = [data.draw(draw_box(0, boundary)), data.draw(draw_box(boundary, IMAGE_SIZE[0]))]
    assert sorted(merge_boxes(boxes, boxes if is_found_in_whole_image else ())) == boxes


def test_a_complete_box_from_a_tile_is_preferred_and_small_boxes_of_the_whole_image_are_ignored():
    assert merge_boxes([[10, 10, 60, 60]], [[5, 5, 66, 66], [200, 200, 220, 220]]) == [[10, 10, 60, 60]]


def test_an_object_that_only_the_whole_image_shows_is_kept():
    assert merge_boxes([], [[5, 5, 390, 290]]) == [[5, 5, 390, 290]]


def test_other_classes_are_not_merged_and_scores_descend():
    windows = torch.tensor([[0.0, 0, 100, 100], [50, 0, 150, 100]])
    tiles = [make_detections([60, 10, 90, 40], 0.5, label=1), make_detections([10, 10, 40, 40], 0.75)]
    merged = merge_tile_detections(tiles, windows, make_detections([]), 0.3)
    assert (merged.labels.tolist(), merged.scores.tolist()) == ([0, 1], [0.75, 0.5])


def test_no_detections_give_empty_tensors():
    assert merge_boxes([]) == []
