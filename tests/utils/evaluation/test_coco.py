import numpy as np
import pytest
from box_tables import BoxRow, make_box_table
from support import compute_pycocotools_stats

from frcnn.utils.evaluation.coco import compute_coco_metrics

IMAGE_COUNT = 5
CLASS_COUNT = 3


def convert_to_xywh(box):
    x1, y1, x2, y2 = box
    return [x1, y1, x2 - x1, y2 - y1]


def test_coco_metrics_match_pycocotools():
    rng = np.random.default_rng(0)
    corners = rng.uniform(0, 300, (60, 2))
    gt_boxes = np.hstack([corners, corners + rng.uniform(10, 160, (60, 1))])
    gt_rows = [
        BoxRow(index % IMAGE_COUNT, index % CLASS_COUNT, box, difficult=index % 11 == 0)
        for index, box in enumerate(gt_boxes)
    ]
    detection_rows = [
        BoxRow(row.image_index, row.label, row.box + rng.uniform(-4, 4, 4), rng.random())
        for row in gt_rows + gt_rows[:40]
    ]
    coco_dataset = {
        "images": [{"id": index} for index in range(IMAGE_COUNT)],
        "categories": [{"id": label} for label in range(CLASS_COUNT)],
        "annotations": [
            {
                "id": annotation_id,
                "image_id": row.image_index,
                "category_id": row.label,
                "iscrowd": int(row.difficult),
                "bbox": convert_to_xywh(row.box),
                "area": np.prod(row.box[2:] - row.box[:2]),
            }
            for annotation_id, row in enumerate(gt_rows, 1)
        ],
    }
    coco_results = [[row.image_index, *convert_to_xywh(row.box), row.score, row.label] for row in detection_rows]
    expected = compute_pycocotools_stats(coco_dataset, np.array(coco_results))

    actual, class_aps = compute_coco_metrics(
        make_box_table(detection_rows), make_box_table(gt_rows), IMAGE_COUNT, CLASS_COUNT, 100
    )

    assert list(actual.values()) == pytest.approx(expected, abs=1e-9)
    for label, aps in enumerate(class_aps):
        expected = compute_pycocotools_stats(coco_dataset, np.array(coco_results), category_id=label)
        assert [aps["AP50:95"], aps["AP50"]] == pytest.approx(expected[:2], abs=1e-9)
    assert len({aps["AP50:95"] for aps in class_aps}) == CLASS_COUNT


def test_ap_is_zero_without_detections_and_none_without_ground_truth():
    gt_table = make_box_table([BoxRow(0, 0, (0, 0, 9, 9))])
    metrics, class_aps = compute_coco_metrics(make_box_table([]), gt_table, IMAGE_COUNT, CLASS_COUNT, 100)
    assert [aps["AP50"] for aps in class_aps] == [0, None, None]
    assert metrics["AP50"] == 0
    assert metrics["AP_large"] is None


def test_area_field_selects_the_size_range():
    box = (0, 0, 100, 100)
    gt_table = make_box_table([BoxRow(0, 0, box, area=500)])
    metrics, _ = compute_coco_metrics(make_box_table([BoxRow(0, 0, box)]), gt_table, 1, 1, 100)
    assert (metrics["AP_small"], metrics["AP_large"]) == (pytest.approx(1), None)
