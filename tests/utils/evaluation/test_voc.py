import numpy as np
import pytest
from box_tables import BoxRow, evaluate_rows, make_box_table
from hypothesis import given
from hypothesis import strategies as st

from frcnn.utils.evaluation import boxes
from frcnn.utils.evaluation.voc import match_detections


def compute_reference_iou(box1, box2):
    width = max(0, min(box1[2], box2[2]) - max(box1[0], box2[0]) + 1)
    height = max(0, min(box1[3], box2[3]) - max(box1[1], box2[1]) + 1)
    area_sum = sum((x2 - x1 + 1) * (y2 - y1 + 1) for x1, y1, x2, y2 in (box1, box2))
    return width * height / (area_sum - width * height)


def compute_reference_ap(detection_rows, gt_rows, label):
    """Return the 11-point and area APs of `label` by the VOC devkit's procedure, one detection at a time."""
    gt_rows = [row for row in gt_rows if row.label == label]
    detection_rows = [row for row in detection_rows if row.label == label]
    gt_count = sum(not row.difficult for row in gt_rows)
    if gt_count == 0:
        return None, None

    matched_indices = set()
    is_true_positive = []
    for detection in sorted(detection_rows, key=lambda row: -row.score):
        ious = {
            index: compute_reference_iou(detection.box, row.box)
            for index, row in enumerate(gt_rows)
            if row.image_index == detection.image_index
        }
        best_index = max(ious, key=ious.get, default=None)
        if best_index is None or ious[best_index] < 0.5:
            is_true_positive.append(False)
        elif not gt_rows[best_index].difficult:
            is_true_positive.append(best_index not in matched_indices)
            matched_indices.add(best_index)
    points = [(count / gt_count, count / rank) for rank, count in enumerate(np.cumsum(is_true_positive), 1)]

    def interpolate_precision(min_recall):
        return max((precision for recall, precision in points if recall >= min_recall), default=0)

    ap = np.mean([interpolate_precision(recall) for recall in np.arange(0, 1.1, 0.1)])
    ap_area = np.mean([interpolate_precision(count / gt_count) for count in range(1, gt_count + 1)])
    return ap, ap_area


def compute_metrics(detection_rows, gt_rows):
    return evaluate_rows(detection_rows, gt_rows, ["a", "b"]).metrics


COORDINATES = st.integers(0, 4)
INDICES = st.integers(0, 1)
BOXES = st.builds(lambda x, y, size: (x, y, x + size, y + size), COORDINATES, COORDINATES, st.integers(6, 12))
NO_COCO_FIELDS = st.just(False), st.just(np.nan)
DETECTION_ROWS = st.builds(
    BoxRow, INDICES, INDICES, BOXES, st.sampled_from([0.1, 0.3, 0.5, 0.9]), st.just(False), *NO_COCO_FIELDS
)
GT_ROWS = st.builds(BoxRow, INDICES, INDICES, BOXES, st.just(1), st.sampled_from([False, False, True]), *NO_COCO_FIELDS)


@given(st.lists(DETECTION_ROWS, max_size=25), st.lists(GT_ROWS, max_size=12))
def test_ap_matches_voc_devkit(detection_rows, gt_rows):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(boxes, "PAIRS_PER_CHUNK", 7)
        metrics = compute_metrics(detection_rows, gt_rows)
    for label, class_metrics in enumerate(metrics.classes.values()):
        expected = compute_reference_ap(detection_rows, gt_rows, label)
        assert (class_metrics.ap, class_metrics.ap_area) == pytest.approx(expected)


def test_class_without_ground_truth_is_excluded_from_map():
    box = (0, 0, 9, 9)
    metrics = compute_metrics([BoxRow(0, 0, box), BoxRow(0, 1, box)], [BoxRow(0, 0, box)])
    assert metrics.to_dict() == {
        "map": 1,
        "map_area": 1,
        "ap": {"a": 1, "b": None},
        "f1_thresh": 0.999,
        "precision": 0.5,
        "recall": 1,
        "f1": 2 / 3,
        "proposal_recall": None,
    }
    assert metrics.format_table().splitlines()[2].split() == ["b", "n/a", "n/a", "0.0000", *["n/a"] * 3, "0", "1"]


OBJECT_BOX = (200, 0, 220, 20)
REGION_BOX = (0, 0, 100, 100)


@pytest.mark.parametrize(
    ("box", "region", "expected_ap"),
    [
        ((10, 10, 20, 20), BoxRow(0, 0, REGION_BOX, is_crowd=True), 1),
        ((95, 10, 105, 20), BoxRow(0, 0, REGION_BOX, is_crowd=True), 1),  # Exactly half is inside.
        ((95.1, 10, 105.1, 20), BoxRow(0, 0, REGION_BOX, is_crowd=True), 0.5),
        ((10, 10, 20, 20), BoxRow(0, 1, REGION_BOX, is_crowd=True), 0.5),
        ((10, 10, 20, 20), BoxRow(1, 0, REGION_BOX, is_crowd=True), 0.5),
        ((10, 10, 20, 20), BoxRow(0, 0, REGION_BOX, difficult=True), 0.5),  # The devkit requires an IoU of 0.5.
    ],
)
def test_detection_inside_a_crowd_region_of_its_class_is_ignored(box, region, expected_ap):
    gt_rows = [region, BoxRow(0, 0, OBJECT_BOX)]
    metrics = compute_metrics([BoxRow(0, 0, box, 0.9), BoxRow(0, 0, OBJECT_BOX, 0.5)], gt_rows)
    assert metrics.ap["a"] == pytest.approx(expected_ap)


def test_object_takes_precedence_over_a_crowd_region_and_its_duplicate_is_ignored():
    gt_table = make_box_table([BoxRow(0, 0, REGION_BOX, is_crowd=True), BoxRow(0, 0, (0, 0, 80, 80))])
    matches = match_detections(make_box_table([BoxRow(0, 0, REGION_BOX, score) for score in (0.9, 0.8)]), gt_table)
    assert matches.is_true_positive.tolist() == [True, False]
    assert matches.is_ignored.tolist() == [False, True]
