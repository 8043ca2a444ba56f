"""The figure of `compare`: each setting's curves as the mean over its seeds, within one standard deviation."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ..figures import add_legend, create_figure
from ..writers.history import MAX_POINTS_WITH_MARKERS, Curve, MetricsHistory
from .settings import Setting

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.lines import Line2D

FIGURE_STEM = "comparison"
AXES_SIZE = (3.6, 2.9)  # in inches


def _get_curves_by_title(history: MetricsHistory, role: str) -> dict[str, Curve]:
    """Return the curves of `history` that have a point, with the metrics of `role`: "val" or "test"."""
    curves = {
        "training loss": history.get_curve("total_loss"),
        "val loss": history.get_evaluation_curves("total_loss").get("val"),
        f"{role} mAP (11-point)": history.get_evaluation_curves("map").get(role),
        f"{role} AP50:95": history.get_evaluation_curves("AP50:95").get(role),
    }
    return {title: curve for title, curve in curves.items() if curve and curve[0]}


def _plot_mean_curve(axes: "Axes", curves: Sequence[Curve], color: str) -> "Line2D":
    """Plot the mean of `curves` in `color`, at the steps of the one that ends first, and return its line."""
    steps = min((steps for steps, _ in curves), key=lambda steps: steps[-1])
    values = np.array([np.interp(steps, *curve) for curve in curves])  # (seeds, steps)
    means = values.mean(0)
    [line] = axes.plot(steps, means, color=color, marker="." if len(steps) < MAX_POINTS_WITH_MARKERS else None)
    if len(curves) > 1:
        stds = values.std(0, ddof=1)
        if len(steps) > 1:
            axes.fill_between(steps, means - stds, means + stds, color=color, alpha=0.2, linewidth=0)
        else:
            axes.errorbar(steps, means, stds, color=color, capsize=3)
    return line


def write_comparison_figure(directory: Path, settings: Sequence[Setting], role: str) -> None:
    """Write the curves of `settings` for `role` to `directory`, unless no result has a run."""
    curves: dict[str, dict[int, list[Curve]]] = {}  # by title and setting index
    for index, setting in enumerate(settings):
        for history in filter(None, (result.history for result in setting.results)):
            for title, curve in _get_curves_by_title(history, role).items():
                curves.setdefault(title, {}).setdefault(index, []).append(curve)
    if not curves:
        return
    column_count = 2 if len(curves) == 4 else len(curves)
    row_count = len(curves) // column_count
    with create_figure(directory, FIGURE_STEM, (AXES_SIZE[0] * column_count, AXES_SIZE[1] * row_count)) as figure:
        all_axes = figure.subplots(row_count, column_count, squeeze=False, gridspec_kw={"wspace": 0.4, "hspace": 0.3})
        lines_by_name = {}
        for axes, (title, curves_by_setting) in zip(all_axes.flat, curves.items(), strict=True):
            for index, seed_curves in curves_by_setting.items():
                lines_by_name[settings[index].name] = _plot_mean_curve(axes, seed_curves, f"C{index}")
            axes.set(xlabel="step", ylabel=title, xlim=(0, None))
        add_legend(figure, list(lines_by_name.values()), list(lines_by_name))
