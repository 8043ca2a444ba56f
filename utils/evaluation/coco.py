"""COCO metrics, computed by faster-coco-eval. Difficult objects are treated as crowd annotations."""

import math

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster

from .boxes import BoxTable
from .metrics import MetricValues

METRIC_NAMES = ("AP50:95", "AP50", "AP75", "AP_small", "AP_medium", "AP_large")


def _make_coco_dataset(table: BoxTable, image_count: int, class_count: int) -> COCO:
    """Convert `table` to a COCO dataset, whose IDs are one-based."""
    annotations = []
    columns = table.image_indices, table.labels, table.boxes, table.scores, table.difficult, table.areas
    rows = zip(*(column.tolist() for column in columns), strict=True)
    for annotation_id, (image_index, label, (x1, y1, x2, y2), score, difficult, area) in enumerate(rows, 1):
        width = x2 - x1
        height = y2 - y1
        annotations.append(
            {
                "id": annotation_id,
                "image_id": image_index + 1,
                "category_id": label + 1,
                "score": score,
                "bbox": [x1, y1, width, height],
                "area": width * height if math.isnan(area) else area,
                "iscrowd": int(difficult),
            }
        )
    images = [{"id": image_index + 1} for image_index in range(image_count)]
    categories = [{"id": label + 1, "name": str(label)} for label in range(class_count)]
    return COCO({"images": images, "categories": categories, "annotations": annotations})


def _compute_ap(precision: np.ndarray) -> float | None:
    """Return the mean of the interpolated `precision`, or None if it is -1, which marks a class without objects."""
    return float(precision.mean()) if (precision >= 0).all() else None


def compute_coco_metrics(
    detections: BoxTable, gt_table: BoxTable, image_count: int, class_count: int, max_detections: int
) -> tuple[MetricValues, list[MetricValues]]:
    """Return the APs in `METRIC_NAMES`, and AP50 and AP50:95 for each label. One without ground truth is None.

    Only the `max_detections` highest-scoring detections of each image and class are evaluated.
    """
    gt_dataset = _make_coco_dataset(gt_table, image_count, class_count)
    detection_dataset = _make_coco_dataset(detections, image_count, class_count)
    evaluator = COCOeval_faster(gt_dataset, detection_dataset, "bbox", print_function=lambda *_: None)
    evaluator.params.maxDets = [max_detections]  # The APs use the last limit; any others affect only the recalls.
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()
    aps = evaluator.stats[: len(METRIC_NAMES)]  # The remaining entries include the average recalls.
    summary = {name: float(ap) if ap >= 0 else None for name, ap in zip(METRIC_NAMES, aps, strict=True)}
    precision = evaluator.eval["precision"][..., 0, 0]  # (IoU thresholds, recall points, classes), for all areas
    class_aps = [
        {"AP50": _compute_ap(precision[0, :, label]), "AP50:95": _compute_ap(precision[:, :, label])}
        for label in range(class_count)
    ]
    return summary, class_aps
