"""Precision, recall and F1 as functions of the score threshold, and the threshold that maximizes F1."""

import math
from typing import NamedTuple

import numpy as np

MIN_THRESHOLD_DIGITS = 3
MAX_THRESHOLD_DIGITS = 12


class OperatingPoint(NamedTuple):
    """The metrics of the detections above one score threshold."""

    precision: float | None  # None without detections
    recall: float | None  # None without ground truth
    f1: float | None  # None without ground truth


class ThresholdCurve(NamedTuple):
    """The metrics of the detections whose score is at least each of T values."""

    thresholds: np.ndarray  # (T,) the distinct scores, descending
    precision: np.ndarray  # (T,)
    recall: np.ndarray  # (T,)
    f1: np.ndarray  # (T,)
    gt_count: int

    @classmethod
    def from_scores(cls, scores: np.ndarray, is_true_positive: np.ndarray, gt_count: int) -> "ThresholdCurve":
        """Return the curve of the detections with `scores` (N,) and `is_true_positive` (N,), which may be unsorted."""
        order = (-scores).argsort(kind="stable")
        sorted_scores = scores[order]
        # A threshold cannot separate equal scores, so only the last of them defines a point.
        point_indices = np.flatnonzero(np.diff(sorted_scores, append=-np.inf) < 0)
        true_positive_counts = is_true_positive[order].cumsum()[point_indices]
        detection_counts = point_indices + 1
        return cls(
            thresholds=sorted_scores[point_indices],
            precision=true_positive_counts / detection_counts,
            recall=true_positive_counts / max(gt_count, 1),
            f1=2 * true_positive_counts / (detection_counts + gt_count),
            gt_count=gt_count,
        )

    def get_operating_point(self, score_thresh: float) -> OperatingPoint:
        """Return the metrics of the detections whose score exceeds `score_thresh`."""
        index = int((self.thresholds > score_thresh).sum()) - 1
        precision = float(self.precision[index]) if index >= 0 else None
        if not self.gt_count:
            return OperatingPoint(precision, None, None)
        if index < 0:
            return OperatingPoint(None, 0.0, 0.0)
        return OperatingPoint(precision, float(self.recall[index]), float(self.f1[index]))

    def find_best_threshold(self) -> float:
        """Return a short decimal that exactly the detections with the highest F1 exceed, or 0 without detections.

        It is rounded down, since `--score_thresh` would otherwise discard the last of them.
        """
        if not len(self.thresholds):
            return 0.0
        best_index = self.f1.argmax()
        lowest_kept_score, highest_dropped_score = np.append(self.thresholds, -np.inf)[best_index : best_index + 2]
        score_limit = float(np.nextafter(np.float32(lowest_kept_score), np.float32(-np.inf)))  # The model uses float32.
        for digit_count in range(MIN_THRESHOLD_DIGITS, MAX_THRESHOLD_DIGITS + 1):
            score_thresh = math.floor(score_limit * 10**digit_count) / 10**digit_count
            if score_thresh >= highest_dropped_score:
                return score_thresh
        return float(highest_dropped_score)
