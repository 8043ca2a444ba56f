"""PASCAL VOC's detection matching and average precision (AP)."""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from .boxes import BoxTable, compute_crowd_overlaps, find_best_overlaps
from .thresholds import ThresholdCurve

IOU_THRESH = 0.5
# These are not exact tenths. Exact tenths would differ from published APs in the third decimal.
RECALL_POINTS = np.arange(0, 1.1, 0.1)


class MatchResult(NamedTuple):
    """The assignment of N detections to ground-truth boxes."""

    detections: BoxTable  # sorted by label, then by descending score
    ious: np.ndarray  # (N,) highest IoU with a ground-truth box of the same image and class
    gt_indices: np.ndarray  # (N,) row index of that box in the ground-truth table
    is_true_positive: np.ndarray  # (N,) bool
    is_ignored: np.ndarray  # (N,) bool: matches a difficult object or a crowd region; neither true nor false positive


def match_detections(detections: BoxTable, gt_table: BoxTable) -> MatchResult:
    """Match `detections` to `gt_table` greedily, in descending order of score.

    A detection matches the ground-truth box with the highest IoU, if that IoU is at least `IOU_THRESH`. Only the
    highest-scoring match of a ground-truth box is a true positive. As in COCO, any other detection is ignored if a
    crowd region of its class covers at least `IOU_THRESH` of its area.
    """
    detections = detections.select(np.lexsort((-detections.scores, detections.labels)))
    ious, gt_indices = find_best_overlaps(detections, gt_table, same_class=True)
    matched_indices = np.flatnonzero(ious >= IOU_THRESH)
    matched_gt_indices = gt_indices[matched_indices]

    is_ignored = np.zeros(len(ious), bool)
    is_ignored[matched_indices] = gt_table.difficult[matched_gt_indices]

    _, first_occurrences = np.unique(matched_gt_indices, return_index=True)
    is_first_match = np.zeros(len(ious), bool)
    is_first_match[matched_indices[first_occurrences]] = True
    is_true_positive = is_first_match & ~is_ignored
    is_ignored |= ~is_true_positive & (compute_crowd_overlaps(detections, gt_table) >= IOU_THRESH)
    return MatchResult(detections, ious, gt_indices, is_true_positive, is_ignored)


@dataclass(frozen=True)
class ClassMetrics:
    """The precision-recall curve and APs of one class, over its N detections that are not ignored."""

    gt_count: int  # excludes difficult objects
    detection_count: int  # includes ignored detections
    precision: np.ndarray  # (N,) cumulative, in descending order of score
    recall: np.ndarray  # (N,) likewise
    curve: ThresholdCurve
    ap: float | None  # 11-point AP; None if `gt_count` is 0
    ap_area: float | None  # area under the precision envelope; None if `gt_count` is 0

    @classmethod
    def from_scores(
        cls, scores: np.ndarray, is_true_positive: np.ndarray, gt_count: int, detection_count: int
    ) -> "ClassMetrics":
        """Compute the metrics from the (N,) descending `scores` and the (N,) boolean mask `is_true_positive`."""
        curve = ThresholdCurve.from_scores(scores, is_true_positive, gt_count)
        true_positive_counts = is_true_positive.cumsum()
        precision = true_positive_counts / np.arange(1, len(is_true_positive) + 1)
        recall = true_positive_counts / max(gt_count, 1)
        if gt_count == 0:
            return cls(gt_count, detection_count, precision, recall, curve, ap=None, ap_area=None)

        # The envelope is the maximum precision at an equal or higher recall.
        envelope = np.maximum.accumulate(precision[::-1])[::-1]
        padded_envelope = np.append(envelope, 0)  # Precision is 0 above the maximum recall.
        ap = padded_envelope[recall.searchsorted(RECALL_POINTS)].mean()
        ap_area = envelope[is_true_positive].sum() / gt_count  # A true positive adds 1 / gt_count to the recall.
        return cls(gt_count, detection_count, precision, recall, curve, float(ap), float(ap_area))

    @property
    def max_recall(self) -> float | None:
        """The recall over all detections, or None if the class has no ground truth."""
        return float(self.recall.max(initial=0)) if self.gt_count else None

    def get_precision_recall_curve(self) -> tuple[np.ndarray, np.ndarray]:
        """Return `recall` and `precision`, extended to recall 0 at the first detection's precision."""
        first_precision = self.precision[:1]
        return np.append(np.zeros_like(first_precision), self.recall), np.append(first_precision, self.precision)


def compute_class_metrics(matches: MatchResult, gt_table: BoxTable, class_count: int) -> list[ClassMetrics]:
    """Return the metrics of `matches` against `gt_table` for each of `class_count` labels."""
    gt_counts = np.bincount(gt_table.labels[~gt_table.difficult], minlength=class_count).tolist()
    class_starts = matches.detections.labels.searchsorted(np.arange(class_count + 1)).tolist()
    class_metrics = []
    for gt_count, (start, stop) in zip(gt_counts, pairwise(class_starts), strict=True):
        rows = start + np.flatnonzero(~matches.is_ignored[start:stop])
        scores, is_true_positive = matches.detections.scores[rows], matches.is_true_positive[rows]
        class_metrics.append(ClassMetrics.from_scores(scores, is_true_positive, gt_count, stop - start))
    return class_metrics
