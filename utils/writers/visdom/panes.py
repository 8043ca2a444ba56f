"""The dashboard's panes, as visdom messages. Plots use Plotly's JSON schema."""

import base64
import html
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from ...drawing import encode_jpeg
from ...evaluation.metrics import format_metric
from ..history import CURVE_NAMES, MAX_POINTS_WITH_MARKERS, Curve, MetricsHistory
from ..jsonl import JSONRecord
from ..snapshot import Snapshot, read_snapshot
from .client import Pane

MAX_CURVE_POINTS = 500
MAX_LOG_LINES = 200
MAX_CLASSES_WITH_CELL_TEXT = 8  # A larger confusion matrix shows its counts only in tooltips.
# The page's first rows, with both images and the losses, fit a screen of 1366 x 768.
SMALL_PANE_SIZE = {"width": 400, "height": 280}
IMAGE_PANE_SIZE = {"width": 400, "height": 265}  # The caption adds 15 pixels.
LARGE_PANE_SIZE = {"width": 400, "height": 400}
Y_AXIS_TITLES = {"lr": "learning rate", "images_per_second": "images per second"}

type JSONObject = dict[str, Any]


def escape_markup(text: str) -> str:
    """Escape `text` for visdom and Plotly, which parse it as HTML, and any part between dollar signs as TeX."""
    return html.escape(text, quote=False).replace("$", "&#36;")


def _make_pane(title: str, data: list[JSONObject], size: dict[str, int], layout: JSONObject | None = None) -> Pane:
    """Return the message for a window of `size` that shows `data`. `title` is also the window's ID."""
    return {"win": title, "data": data, "layout": layout or {}, "opts": {"title": title} | size}


def _make_axis(title: str, **attributes: Any) -> JSONObject:
    """Return a Plotly axis with `title` and further `attributes`."""
    return {"title": {"text": title}, "automargin": True} | attributes


def _make_plot_pane(
    title: str, traces: list[JSONObject], x_axis: JSONObject, y_axis: JSONObject, size: dict[str, int]
) -> Pane:
    """Return a plot of `traces`, whose `y_axis` includes 0. It has a legend if there are several traces."""
    layout = {
        "margin": {"l": 60, "r": 15, "t": 15, "b": 55},
        "legend": {"orientation": "h", "x": 0, "y": 1.02, "yanchor": "bottom"},  # above the axes
        "showlegend": len(traces) > 1,
        "xaxis": x_axis,
        "yaxis": {"rangemode": "tozero"} | y_axis,
    }
    return _make_pane(title, traces, size, layout)


def _make_line_trace(name: str, steps: Sequence[float], values: Sequence[float]) -> JSONObject:
    """Return a curve of `values` over `steps`, downsampled to `MAX_CURVE_POINTS` by averaging adjacent points."""
    if len(steps) > MAX_CURVE_POINTS:
        bin_edges = np.linspace(0, len(steps), MAX_CURVE_POINTS + 1).astype(int)
        steps = np.array(steps)[bin_edges[1:] - 1].tolist()
        bin_sums = np.add.reduceat(values, bin_edges[:-1])
        values = (bin_sums / np.diff(bin_edges)).tolist()
    mode = "lines+markers" if len(steps) < MAX_POINTS_WITH_MARKERS else "lines"
    return {"type": "scatter", "mode": mode, "name": name, "x": steps, "y": values}


def _make_text_pane(title: str, lines: Sequence[str]) -> Pane:
    """Return a pane that shows `lines` as plain text."""
    text = "\n".join(map(escape_markup, lines))
    content = f'<pre style="white-space: pre-wrap">{text}</pre>'  # MathJax does not process <pre> elements.
    return _make_pane(title, [{"type": "text", "content": content}], SMALL_PANE_SIZE)


def _format_log_lines(history: MetricsHistory) -> list[str]:
    """Return the skipped steps, the evaluations and the latest loss of `history`, by descending step."""
    events = [(record["step"], f"skipped: {record['skipped']}") for record in history.skipped_steps[-MAX_LOG_LINES:]]
    for record in history.evaluations:
        message = f"epoch {record['epoch']}, {record['split']} mAP {format_metric(record['map'])}"
        events.append((record["after_step"], message))
    steps, losses = history.get_curve("total_loss")
    _, learning_rates = history.get_curve("lr")
    if steps:
        events.append((steps[-1], f"total_loss {losses[-1]:.3f}, lr {learning_rates[-1]:.2g}"))
    events.sort(reverse=True)
    return [f"step {step}: {message}" for step, message in events[:MAX_LOG_LINES]]


def _make_curve_pane(title: str, curves: Mapping[str, Curve], y_axis: JSONObject) -> Pane:
    """Return a plot of `curves`, by split."""
    traces = [_make_line_trace(split_name, *curve) for split_name, curve in curves.items()]
    return _make_plot_pane(title, traces, _make_axis("step", rangemode="tozero"), y_axis, SMALL_PANE_SIZE)


def _make_class_ap_pane(evaluation: JSONRecord) -> Pane:
    """Return a bar chart of the per-class AP in `evaluation`, a record of metrics.jsonl."""
    ap_by_class = evaluation["ap"]
    trace = {
        "type": "bar",
        "name": "AP",
        "x": [escape_markup(class_name) for class_name in ap_by_class],
        "y": list(ap_by_class.values()),
    }
    x_axis = _make_axis("class", type="category", dtick=1)
    y_axis = _make_axis(f"{evaluation['split']} AP after step {evaluation['after_step']}", range=[0, 1])
    return _make_plot_pane("class_ap", [trace], x_axis, y_axis, LARGE_PANE_SIZE)


def _compute_confusion_matrix(label_pairs: np.ndarray, class_count: int) -> np.ndarray:
    """Count `label_pairs` (N, 2). Rows are ground-truth classes, and columns are predicted ones."""
    from torchnet.meter import ConfusionMeter

    meter = ConfusionMeter(class_count)
    if len(label_pairs):
        gt_labels, pred_labels = torch.from_numpy(label_pairs).T
        meter.add(pred_labels, gt_labels)
    counts: np.ndarray = meter.value()
    return counts


def make_confusion_pane(title: str, counts: np.ndarray, class_names: Sequence[str]) -> Pane:
    """Return a heatmap of a confusion matrix. Colors are row-normalized, because the background dominates the counts.

    Args:
        title: the pane's title and ID.
        counts: (C + 1, C + 1). Rows are ground-truth classes, columns are predicted ones, and 0 is the background.
        class_names: the C classes.
    """
    row_fractions = counts / counts.sum(1, keepdims=True).clip(min=1)
    trace = {
        "type": "heatmap",
        "z": row_fractions.round(3).tolist(),
        "text": counts.tolist(),
        "zmin": 0,
        "zmax": 1,
        "colorscale": [[0, "#f7fbff"], [1, "#2b83c6"]],
        "colorbar": {"title": {"text": "fraction<br>of row"}},
    }
    if len(counts) <= MAX_CLASSES_WITH_CELL_TEXT:
        trace["texttemplate"] = "%{text}"
    tick_attributes = {
        "tickvals": list(range(len(counts))),
        "ticktext": [escape_markup(name) for name in ["background", *class_names]],
        "tickfont": {"size": 11},
        "zeroline": False,
    }
    x_axis = _make_axis("predicted", **tick_attributes)
    y_axis = _make_axis("ground truth", **tick_attributes, autorange="reversed")
    return _make_plot_pane(title, [trace], x_axis, y_axis, LARGE_PANE_SIZE)


def _make_image_panes(snapshot: Snapshot | None) -> Iterator[Pane]:
    """Yield the panes of the images in `snapshot`. visdom renders a caption as plain text, so it needs no escaping."""
    if snapshot:
        jpeg_files = [snapshot.gt_jpeg.tobytes(), snapshot.pred_jpeg.tobytes()]
        captions = snapshot.captions.tolist()
    else:  # A pane keeps the position at which it is created.
        jpeg_files = [encode_jpeg(Image.new("RGB", (400, 300), "whitesmoke"))] * 2
        captions = ["no image yet"] * 2
    for title, jpeg_file, caption in zip(("gt_img", "pred_img"), jpeg_files, captions, strict=True):
        content = {"src": f"data:image/jpeg;base64,{base64.b64encode(jpeg_file).decode()}", "caption": caption}
        yield _make_pane(title, [{"type": "image", "content": content}], IMAGE_PANE_SIZE)


def make_run_panes(run_directory: Path, history: MetricsHistory, class_names: Sequence[str]) -> Iterator[Pane]:
    """Yield the panes of the run in `run_directory`, which has `history` and `class_names`, in the page's order."""
    snapshot = read_snapshot(run_directory)
    yield from _make_image_panes(snapshot)
    map_curves = history.get_evaluation_curves("map") or {"test": ([], [])}
    yield _make_curve_pane("test_map", map_curves, _make_axis("mAP (11-point)", range=[0, 1.02]))
    for name in CURVE_NAMES:
        yield _make_curve_pane(name, history.get_curves_by_split(name), _make_axis(Y_AXIS_TITLES.get(name, "loss")))
    yield _make_text_pane("log", [str(run_directory), *_format_log_lines(history)])
    yield _make_text_pane("labels", [f"{label} {name}" for label, name in enumerate(["background", *class_names])])
    if coco_curves := history.get_evaluation_curves("AP50:95"):
        yield _make_curve_pane("coco_ap", coco_curves, _make_axis("AP50:95", range=[0, 1.02]))
    if snapshot:
        yield make_confusion_pane("rpn_cm", _compute_confusion_matrix(snapshot.rpn_label_pairs, 2), ["object"])
        roi_matrix = _compute_confusion_matrix(snapshot.roi_label_pairs, len(class_names) + 1)
        yield make_confusion_pane("roi_cm", roi_matrix, class_names)
    if history.evaluations:
        yield _make_class_ap_pane(history.evaluations[-1])
