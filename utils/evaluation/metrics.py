"""`DetectionMetrics`: the result of an evaluation, and its forms as JSON, CSV and text."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..console import format_table
from .boxes import BoxTable
from .thresholds import OperatingPoint, ThresholdCurve
from .voc import IOU_THRESH, ClassMetrics, MatchResult, compute_class_metrics

type MetricValues = dict[str, float | None]  # by metric name; None is undefined

# The headers of the per-class metrics in the console and in the report, by their names in metrics.json and metrics.csv.
COLUMN_HEADERS = {
    "ap": "AP",
    "ap_area": "area AP",
    "AP50": "AP50",
    "AP50:95": "AP50:95",
    "precision": "precision",
    "recall": "recall",
    "f1": "F1",
    "max_recall": "max recall",
    "proposal_recall": "proposal recall",
    "objects": "objects",
    "detections": "detections",
}


def _compute_mean(values: Iterable[float | None]) -> float | None:
    """Return the mean of the `values` that are not None, or None if there are no such values."""
    defined_values = [value for value in values if value is not None]
    return sum(defined_values) / len(defined_values) if defined_values else None


def format_metric(value: float | None) -> str:
    """Return `value` with four decimals, a count unchanged, or "n/a" for None."""
    if value is None:
        return "n/a"
    return str(value) if isinstance(value, int) else f"{value:.4f}"


@dataclass(frozen=True)
class DetectionMetrics:
    """The result of an evaluation. A class without ground truth has an AP of None and is excluded from the means.

    Attributes:
        classes: the per-class VOC metrics, keyed by class name, in label order.
        curve: precision, recall and F1 of all classes together, by score threshold.
        f1_thresh: the score threshold of the reported precision, recall and F1.
        proposal_match_counts: by class name, the objects that a proposal matches. Empty if the proposals are unknown.
        coco: the COCO metrics, keyed by metric name. Empty unless they were requested.
        coco_by_class: likewise, AP50 and AP50:95 by class name.
        max_detections: the number of detections per image and class that `coco` includes, or None if it is empty.
    """

    classes: dict[str, ClassMetrics]
    curve: ThresholdCurve
    f1_thresh: float
    proposal_match_counts: dict[str, int] = field(default_factory=dict)
    coco: MetricValues = field(default_factory=dict)
    coco_by_class: dict[str, MetricValues] = field(default_factory=dict)
    max_detections: int | None = None

    @classmethod
    def from_matches(
        cls,
        matches: MatchResult,
        gt_table: BoxTable,
        class_names: Sequence[str],
        f1_thresh: float | None = None,
        proposal_ious: np.ndarray | None = None,
    ) -> "DetectionMetrics":
        """Compute all metrics but COCO's.

        Args:
            matches: the detections, matched to `gt_table`.
            gt_table: G ground-truth boxes.
            class_names: the labels of both index these.
            f1_thresh: the score threshold of precision, recall and F1, or None for the one with the highest F1.
            proposal_ious: (G,) the highest IoU of each ground-truth box with a proposal, or None if unknown.
        """
        class_metrics = compute_class_metrics(matches, gt_table, len(class_names))
        is_evaluated = ~matches.is_ignored
        curve = ThresholdCurve.from_scores(
            matches.detections.scores[is_evaluated],
            matches.is_true_positive[is_evaluated],
            gt_count=int((~gt_table.difficult).sum()),
        )
        proposal_match_counts = {}
        if proposal_ious is not None:
            matched_labels = gt_table.labels[(proposal_ious >= IOU_THRESH) & ~gt_table.difficult]
            match_counts = np.bincount(matched_labels, minlength=len(class_names)).tolist()
            proposal_match_counts = dict(zip(class_names, match_counts, strict=True))
        if f1_thresh is None:
            f1_thresh = curve.find_best_threshold()
        return cls(dict(zip(class_names, class_metrics, strict=True)), curve, f1_thresh, proposal_match_counts)

    @property
    def ap(self) -> dict[str, float | None]:
        """The 11-point AP, keyed by class name."""
        return {class_name: metrics.ap for class_name, metrics in self.classes.items()}

    @property
    def map(self) -> float | None:
        """The mean 11-point AP, which is the VOC2007 metric."""
        return _compute_mean(metrics.ap for metrics in self.classes.values())

    @property
    def map_area(self) -> float | None:
        """The mean area under the precision envelope, which is the metric of VOC2010 and later."""
        return _compute_mean(metrics.ap_area for metrics in self.classes.values())

    @property
    def operating_point(self) -> OperatingPoint:
        """The precision, recall and F1 of all classes together, at `f1_thresh`."""
        return self.curve.get_operating_point(self.f1_thresh)

    @property
    def proposal_recall(self) -> float | None:
        """The fraction of all objects that a proposal matches, or None if the proposals are unknown."""
        if not self.proposal_match_counts or not self.curve.gt_count:
            return None
        return sum(self.proposal_match_counts.values()) / self.curve.gt_count

    def get_class_records(self) -> dict[str, MetricValues]:
        """Return the values of each class by name. Their keys are those of `COLUMN_HEADERS` that were computed."""
        records = {}
        for class_name, metrics in self.classes.items():
            record = {"ap": metrics.ap, "ap_area": metrics.ap_area} | self.coco_by_class.get(class_name, {})
            record |= metrics.curve.get_operating_point(self.f1_thresh)._asdict()
            record["max_recall"] = metrics.max_recall
            if self.proposal_match_counts:
                match_count = self.proposal_match_counts[class_name]
                record["proposal_recall"] = match_count / metrics.gt_count if metrics.gt_count else None
            records[class_name] = record | {"objects": metrics.gt_count, "detections": metrics.detection_count}
        return records

    def get_class_rows(self) -> list[list[Any]]:
        """Return `get_class_records` as a table: a header, then each class's name and values."""
        records = self.get_class_records()
        column_names = next(iter(records.values()), {})
        return [["class", *column_names], *([class_name, *record.values()] for class_name, record in records.items())]

    def format_class_rows(self) -> list[list[str]]:
        """Return `get_class_rows` as text, with the headers of `COLUMN_HEADERS`."""
        header, *rows = self.get_class_rows()
        formatted_rows = [[class_name, *map(format_metric, values)] for class_name, *values in rows]
        return [[COLUMN_HEADERS.get(name, name) for name in header], *formatted_rows]

    def to_dict(self) -> dict[str, Any]:
        """Return the values that metrics.json and an evaluation's line of metrics.jsonl have in common."""
        record: dict[str, Any] = {"map": self.map, "map_area": self.map_area, "ap": self.ap}
        record |= {"f1_thresh": self.f1_thresh, **self.operating_point._asdict()}
        record["proposal_recall"] = self.proposal_recall
        if self.coco:
            record |= {"coco": self.coco, "max_detections": self.max_detections}
        return record

    def format_summary(self) -> str:
        """Return one line with both mAPs."""
        return f"mAP {format_metric(self.map)} (VOC2007 11-point), {format_metric(self.map_area)} (area)"

    def format_operating_point(self) -> str:
        """Return one sentence with `f1_thresh`, and the metrics of all classes together at it."""
        precision, recall, f1 = map(format_metric, self.operating_point)
        return f"Above a score of {self.f1_thresh}: precision {precision}, recall {recall}, F1 {f1}."

    def format_proposal_recall(self) -> str:
        """Return one sentence with `proposal_recall`."""
        return f"Proposal recall at an IoU of {IOU_THRESH}: {format_metric(self.proposal_recall)}."

    def format_detection_limit(self) -> str:
        """Return one sentence that states the limit of the COCO metrics."""
        return f"The COCO metrics include at most {self.max_detections} detections per image and class."

    def format_table(self) -> str:
        """Return a text table with one row per class, followed by the metrics of all classes."""
        lines = [format_table(self.format_class_rows()), self.format_operating_point()]
        if self.proposal_match_counts:
            lines.append(self.format_proposal_recall())
        lines.append(self.format_summary())
        if self.coco:
            lines.append("COCO: " + ", ".join(f"{name} {format_metric(value)}" for name, value in self.coco.items()))
            lines.append(self.format_detection_limit())
        return "\n".join(lines)
