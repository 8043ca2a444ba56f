"""The data of the evaluation report. `templates/evaluation.html` contains its text and layout."""

import logging
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from ...data.annotation import Split
from ...data.images import read_image
from ...options import InputError
from ..drawing import BoxOverlay, Color, draw_boxes, get_class_color
from ..evaluation.errors import MIN_LOCALIZATION_IOU, DetectionType, ErrorAnalysis
from ..evaluation.metrics import DetectionMetrics, format_metric
from ..evaluation.voc import IOU_THRESH
from .charts import ChartRenderer, Curve
from .confusion import FALSE_POSITIVE_NAMES, ConfusionTable
from .rendering import write_html

logger = logging.getLogger(__name__)

MAX_PRECISION_RECALL_CHARTS = 100
MAX_WEAKEST_CLASSES = 5
MAX_ERROR_IMAGES = 12
MAX_LABELS_PER_IMAGE = 8

# Sizes in CSS pixels.
PRECISION_RECALL_AXES_SIZE = 160
THRESHOLD_AXES_SIZE = 300
ERROR_IMAGE_LONG_SIDE = 570

FALSE_NEGATIVE_COLOR = (255, 255, 255)
THRESHOLD_CURVE_COLORS: dict[str, Color] = {
    "precision": (31, 119, 180),
    "recall": (255, 127, 14),
    "F1": (30, 30, 30),
    "threshold": (44, 160, 44),
}


class Chart(NamedTuple):
    """A rendered chart."""

    image: Image.Image
    width: int  # display width in CSS pixels


class ErrorImage(NamedTuple):
    """An image of the split that has at least one error."""

    image_id: str
    error_count: int
    visualization: Image.Image | None  # None if the dataset has no readable file for this image


def _render_precision_recall_charts(metrics: DetectionMetrics) -> dict[str, Chart]:
    """Return charts for the first `MAX_PRECISION_RECALL_CHARTS` classes with ground truth, keyed by class name."""
    renderer = ChartRenderer("recall", "precision", PRECISION_RECALL_AXES_SIZE)
    charts: dict[str, Chart] = {}
    for label, (class_name, class_metrics) in enumerate(metrics.classes.items()):
        if class_metrics.gt_count and len(charts) < MAX_PRECISION_RECALL_CHARTS:
            curve = Curve(*class_metrics.get_precision_recall_curve(), get_class_color(label))
            charts[class_name] = Chart(renderer.render_curves([curve]), renderer.width)
    return charts


def _render_threshold_chart(metrics: DetectionMetrics) -> Chart | None:
    """Return a chart of precision, recall and F1 that marks `metrics.f1_thresh`, or None without detections."""
    curve = metrics.curve
    if not len(curve.thresholds):
        return None
    renderer = ChartRenderer("score threshold", "value", THRESHOLD_AXES_SIZE)
    points_by_name = {
        "threshold": (np.full(2, metrics.f1_thresh), np.array([0, 1])),
        "precision": (curve.thresholds, curve.precision),
        "recall": (curve.thresholds, curve.recall),
        "F1": (curve.thresholds, curve.f1),
    }
    curves = [Curve(*points, THRESHOLD_CURVE_COLORS[name]) for name, points in points_by_name.items()]
    return Chart(renderer.render_curves(curves), renderer.width)


def _find_weakest_classes(metrics: DetectionMetrics) -> list[str]:
    """Return the quarter of the classes with the lowest AP, ascending, without any that equal the best one."""
    aps = {class_name: ap for class_name, ap in metrics.ap.items() if ap is not None}
    class_count = min(MAX_WEAKEST_CLASSES, math.ceil(len(aps) / 4))
    return [name for name in sorted(aps, key=aps.__getitem__)[:class_count] if aps[name] < max(aps.values())]


def _make_error_overlays(analysis: ErrorAnalysis, image_index: int, class_names: Sequence[str]) -> list[BoxOverlay]:
    """Return overlays for the detections and false negatives of the image at `image_index`."""
    detections = analysis.detections
    true_positives = []
    false_positives = []
    for row_index in np.flatnonzero(detections.image_indices == image_index):
        box = detections.boxes[row_index].tolist()
        label = detections.labels[row_index]
        detection_type = DetectionType(analysis.detection_types[row_index])
        if detection_type == DetectionType.TRUE_POSITIVE:
            true_positives.append(BoxOverlay(box, get_class_color(label), line_width_factor=0.5))
        else:
            text = f"{class_names[label]} {detections.scores[row_index]:.2f}: {FALSE_POSITIVE_NAMES[detection_type]}"
            false_positives.append(BoxOverlay(box, get_class_color(label), text, line_width_factor=1.5))

    gt_table = analysis.false_negatives.select(analysis.false_negatives.image_indices == image_index)
    false_negatives = [
        BoxOverlay(box, FALSE_NEGATIVE_COLOR, f"missed {class_names[label]}")
        for box, label in zip(gt_table.boxes.tolist(), gt_table.labels, strict=True)
    ]

    # Only the first overlays keep their text labels. This order reserves half of them for false negatives.
    split_index = MAX_LABELS_PER_IMAGE // 2
    overlays = [*false_positives[:split_index], *false_negatives, *false_positives[split_index:], *true_positives]
    unlabeled_overlays = [overlay._replace(label="") for overlay in overlays[MAX_LABELS_PER_IMAGE:]]
    return overlays[:MAX_LABELS_PER_IMAGE] + unlabeled_overlays


def _draw_error_images(analysis: ErrorAnalysis, split: Split, class_names: Sequence[str]) -> list[ErrorImage]:
    """Return up to `MAX_ERROR_IMAGES` images of `split`, in descending order of error count."""
    error_counts = analysis.count_errors_per_image()
    error_images = []
    for image_index in (-error_counts).argsort(kind="stable")[:MAX_ERROR_IMAGES].tolist():
        if error_counts[image_index] == 0:
            break
        annotation = split.annotations[image_index]
        visualization = None
        if annotation.image_path:
            try:
                pixels = read_image(annotation.image_path, annotation.apply_exif_orientation)
            except InputError as error:  # The file changed after the inference, whose results are still valid.
                logger.warning(f"the report omits an image: {error}")
            else:
                overlays = _make_error_overlays(analysis, image_index, class_names)
                visualization = draw_boxes(pixels, overlays, ERROR_IMAGE_LONG_SIDE)
        error_images.append(ErrorImage(annotation.id, int(error_counts[image_index]), visualization))
    return error_images


def write_report(
    path: Path,
    metrics: DetectionMetrics,
    analysis: ErrorAnalysis,
    confusion_table: ConfusionTable,
    split: Split,
    sources: Mapping[str, str],
) -> None:
    """Write the evaluation report as one self-contained HTML file.

    Args:
        path: the output file.
        metrics: those of the detections on `split`.
        analysis: their errors at `metrics.f1_thresh`.
        confusion_table: the displayed part of its confusion matrix.
        split: the evaluated images.
        sources: the paths of the detector and of the dataset, by caption.
    """
    class_names = list(metrics.classes)
    write_html(
        path,
        "evaluation.html",
        split_name=split.name,
        image_count=len(split.annotations),
        sources=sources,
        metrics=metrics,
        format_metric=format_metric,
        class_colors={class_name: get_class_color(label) for label, class_name in enumerate(class_names)},
        weakest_classes=_find_weakest_classes(metrics),
        precision_recall_charts=_render_precision_recall_charts(metrics),
        analysis=analysis,
        threshold_chart=_render_threshold_chart(metrics),
        threshold_curve_colors=THRESHOLD_CURVE_COLORS,
        DetectionType=DetectionType,
        false_positive_names=FALSE_POSITIVE_NAMES,
        iou_thresh=IOU_THRESH,
        min_localization_iou=MIN_LOCALIZATION_IOU,
        confusion_table=confusion_table,
        error_images=_draw_error_images(analysis, split, class_names),
        max_labels_per_image=MAX_LABELS_PER_IMAGE,
    )
