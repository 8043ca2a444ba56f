"""curves.png, the dashboard's curves without a server; and the figure of the losses, for a publication."""

import logging
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from ...options import InputError
from ..figures import add_legend, create_figure, get_figure_file_names, has_figure_signature
from ..files import open_atomic
from .base import EvaluationRecord, RunInfo, StepRecord, Writer
from .history import CURVE_NAMES, LOSS_CURVE_NAMES, MAX_POINTS_WITH_MARKERS, Curve, MetricsHistory

if TYPE_CHECKING:
    from matplotlib.axes import Axes

logger = logging.getLogger(__name__)

SPLIT_COLORS = {"train": "C0", "val": "C1", "test": "C2"}
REDRAW_INTERVAL_SECONDS = 600  # The curves are also redrawn after every evaluation.


def _plot_curves(axes: "Axes", curves: dict[str, Curve]) -> None:
    for split_name, (steps, values) in curves.items():
        marker = "." if len(steps) < MAX_POINTS_WITH_MARKERS else None
        axes.plot(steps, values, marker=marker, color=SPLIT_COLORS[split_name], label=split_name)


def draw_losses(history: MetricsHistory, run_directory: Path) -> None:
    """Plot the losses of `history`, and write them to `run_directory` unless another program's files have the names."""
    for path in (run_directory / name for name in get_figure_file_names("losses")):
        if os.path.lexists(path) and not has_figure_signature(path):
            logger.warning(f"the figure of the losses is not saved: it would overwrite {path}, which no run wrote")
            return
    with create_figure(run_directory, "losses", (10, 2.2)) as figure:
        all_axes = figure.subplots(1, len(LOSS_CURVE_NAMES), gridspec_kw={"wspace": 0.35})
        for axes, name in zip(all_axes, LOSS_CURVE_NAMES, strict=True):
            _plot_curves(axes, history.get_curves_by_split(name))
            axes.set(title=name, xlabel="step", ylim=(0, None))
            axes.locator_params("x", nbins=3, integer=True)
        add_legend(figure, *all_axes[0].get_legend_handles_labels())


def draw_curves(history: MetricsHistory, path: Path) -> None:
    """Plot `history`, and write it to the PNG file `path`."""
    from matplotlib.figure import Figure  # It is slow to import, and not needed before the first evaluation.

    figure = Figure(figsize=(14, 6), layout="constrained")
    *curve_axes, map_axes = figure.subplots(2, 4, sharex=True).flat
    for axes, name in zip(curve_axes, CURVE_NAMES, strict=True):
        _plot_curves(axes, history.get_curves_by_split(name))
        axes.set_title(name)
    _plot_curves(map_axes, history.get_evaluation_curves("map"))
    for axes in (curve_axes[0], map_axes):
        if axes.lines:
            axes.legend()
    map_axes.set(title="mAP (11-point)", ylim=(0, 1.02))
    for axes in figure.axes:
        axes.set_xlabel("step")
        axes.set_ylim(bottom=0)
        axes.grid(alpha=0.3)
    with open_atomic(path) as file:
        figure.savefig(file, format="png", dpi=90)


class CurvesWriter(Writer):
    """Redraws from metrics.jsonl after each evaluation, at intervals, and at the end. It must follow `JSONLWriter`."""

    def open(self, run: RunInfo) -> None:
        self._run = run
        self._history = MetricsHistory(run.directory, run.config.plot_every)
        self._last_draw_time = time.monotonic()
        self._has_undrawn_last_step = False
        self._is_finished = run.completed_steps == run.total_steps

    def write_steps(self, records: list[StepRecord]) -> None:
        self._is_finished = self._has_undrawn_last_step = records[-1].step == self._run.total_steps
        if time.monotonic() - self._last_draw_time > REDRAW_INTERVAL_SECONDS:
            self._redraw_curves()

    def write_evaluation(self, record: EvaluationRecord) -> None:
        self._redraw_curves()

    def close(self) -> None:
        if self._has_undrawn_last_step:
            self._redraw_curves()
        if self._is_finished:
            with suppress(InputError):
                draw_losses(self._history.update(), self._run.directory)

    def _redraw_curves(self) -> None:
        with suppress(InputError):  # An image viewer may have locked the file, which must not end the run.
            draw_curves(self._history.update(), self._run.directory / "curves.png")
        self._last_draw_time = time.monotonic()
        self._has_undrawn_last_step = False
