"""Construction of `BoxTable` inputs for the evaluation and report tests."""

from typing import NamedTuple

import numpy as np

from frcnn.data.annotation import Split
from frcnn.utils.evaluation.boxes import BoxTable
from frcnn.utils.evaluation.metrics import DetectionMetrics
from frcnn.utils.evaluation.output import Evaluation
from frcnn.utils.evaluation.voc import match_detections


class BoxRow(NamedTuple):
    image_index: int
    label: int
    box: tuple[float, float, float, float]
    score: float = 1.0
    difficult: bool = False
    is_crowd: bool = False
    area: float = np.nan


def make_box_table(rows):
    """Return a `BoxTable` with one row per `BoxRow` in `rows`."""
    return BoxTable(
        np.array([row.image_index for row in rows], int),
        np.array([row.label for row in rows], int),
        np.array([row.box for row in rows], float).reshape(-1, 4),
        np.array([row.score for row in rows], float),
        np.array([row.difficult or row.is_crowd for row in rows], bool),
        np.array([row.is_crowd for row in rows], bool),
        np.array([row.area for row in rows], float),
    )


def evaluate_rows(detection_rows, gt_rows, class_names, annotations=(), **options):
    """Return the `Evaluation` of two lists of `BoxRow`. `options` are those of `DetectionMetrics.from_matches`."""
    gt_table = make_box_table(gt_rows)
    matches = match_detections(make_box_table(detection_rows), gt_table)
    metrics = DetectionMetrics.from_matches(matches, gt_table, class_names, **options)
    return Evaluation(metrics, Split("test", list(annotations)), matches, gt_table)
