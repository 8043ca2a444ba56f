"""The figure files of `eval --out`: precision-recall curves, F1 curves and the confusion matrix."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ..drawing import get_class_color
from ..evaluation.metrics import DetectionMetrics
from ..evaluation.voc import ClassMetrics
from ..figures import add_legend, convert_color, create_figure, get_figure_file_names
from ..output_signatures import EVALUATION_FIGURE_STEMS
from .confusion import ConfusionTable

FIGURE_FILE_NAMES = get_figure_file_names(*EVALUATION_FIGURE_STEMS)
CURVE_FIGURE_SIZE = (4.4, 4.0)  # in inches
CELL_SIZE = 0.36  # in inches
UNIT_LIMITS = (0, 1.01)
LINE_STYLES = ("-", "--", "-.")  # These distinguish classes of similar colors.
CLASSES_PER_LINE_STYLE = 7


def _iterate_classes(
    metrics: DetectionMetrics, class_names: list[str]
) -> Iterator[tuple[str, ClassMetrics, dict[str, Any]]]:
    """Yield the name, the `metrics` and the line's style of each of `class_names` that has ground truth."""
    for label, (class_name, class_metrics) in enumerate(metrics.classes.items()):
        if class_metrics.gt_count and class_name in class_names:
            line_style = LINE_STYLES[label // CLASSES_PER_LINE_STYLE % len(LINE_STYLES)]
            yield class_name, class_metrics, {"color": convert_color(get_class_color(label)), "linestyle": line_style}


def _write_precision_recall_curves(directory: Path, metrics: DetectionMetrics, class_names: list[str]) -> None:
    with create_figure(directory, "pr_curves", CURVE_FIGURE_SIZE) as figure:
        axes = figure.subplots()
        labels = []
        for class_name, class_metrics, style in _iterate_classes(metrics, class_names):
            axes.plot(*class_metrics.get_precision_recall_curve(), linewidth=1.2, **style)
            labels.append(f"{class_name}, AP {class_metrics.ap:.3f}")
        axes.set(xlabel="recall", ylabel="precision", xlim=UNIT_LIMITS, ylim=UNIT_LIMITS)
        add_legend(figure, axes.lines, labels)


def _write_f1_curves(directory: Path, metrics: DetectionMetrics, class_names: list[str]) -> None:
    with create_figure(directory, "f1_curves", CURVE_FIGURE_SIZE) as figure:
        axes = figure.subplots()
        axes.plot(metrics.curve.thresholds, metrics.curve.f1, color="black", linewidth=2.2, zorder=3)
        axes.axvline(metrics.f1_thresh, color="black", linewidth=1, linestyle=":")
        labels = ["all classes", f"threshold {metrics.f1_thresh}"]
        for class_name, class_metrics, style in _iterate_classes(metrics, class_names):
            axes.plot(class_metrics.curve.thresholds, class_metrics.curve.f1, linewidth=1, **style)
            labels.append(class_name)
        axes.set(xlabel="score threshold", ylabel="F1", xlim=UNIT_LIMITS, ylim=UNIT_LIMITS)
        add_legend(figure, axes.lines, labels)


def _write_confusion_matrix(directory: Path, table: ConfusionTable) -> None:
    row_count, column_count = table.counts.shape
    with create_figure(directory, "confusion_matrix", (column_count * CELL_SIZE, row_count * CELL_SIZE)) as figure:
        axes = figure.add_axes((0, 0, 1, 1))  # The labels extend the figure, so their length does not shrink the cells.
        axes.pcolormesh(table.row_fractions, cmap="Blues", vmin=0, vmax=1)
        for row, column in np.argwhere(table.counts).tolist():
            color = "white" if table.row_fractions[row, column] > 0.5 else "black"
            text = str(table.counts[row, column])
            axes.text(column + 0.5, row + 0.5, text, color=color, size=7, ha="center", va="center", in_layout=False)
        axes.set_xticks(np.arange(column_count) + 0.5, table.column_names, rotation=90)
        axes.set_yticks(np.arange(row_count) + 0.5, table.row_names)
        axes.axhline(len(table.class_names), color="black", linewidth=0.6)
        axes.axvline(len(table.class_names), color="black", linewidth=0.6)
        axes.set(xlabel="predicted", ylabel="ground truth", ylim=(row_count, 0))
        axes.tick_params(length=0)
        axes.grid(False)


def write_evaluation_figures(directory: Path, metrics: DetectionMetrics, confusion_table: ConfusionTable) -> None:
    """Write `FIGURE_FILE_NAMES` to `directory`, for the classes of `metrics` that `confusion_table` has."""
    _write_precision_recall_curves(directory, metrics, confusion_table.class_names)
    _write_f1_curves(directory, metrics, confusion_table.class_names)
    _write_confusion_matrix(directory, confusion_table)
