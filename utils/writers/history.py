"""The curves in a metrics.jsonl file."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from ...config import LOSS_NAMES
from .jsonl import METRICS_FILE_NAME, JSONRecord, read_records

LOSS_CURVE_NAMES = ("total_loss", *LOSS_NAMES)
CURVE_NAMES = (*LOSS_CURVE_NAMES, "lr", "images_per_second")
MAX_POINTS_WITH_MARKERS = 50  # A plot of fewer points marks each.

type Curve = tuple[list[float], list[float]]  # steps and values


def get_evaluation_value(record: JSONRecord, name: str) -> float | None:
    """Return the metric, COCO metric or loss `name` of the evaluation `record`, or None if it has none."""
    return (record | record.get("coco", {}) | record.get("losses", {})).get(name)


@dataclass
class _Window:
    """The steps that make one point of each curve."""

    last_step: int = 0
    step_count: int = 0
    sums: Counter[str] = field(default_factory=Counter)


class MetricsHistory:
    """Reads a run's metrics.jsonl incrementally, and averages every `plot_every` steps into one point."""

    def __init__(self, run_directory: Path, plot_every: int) -> None:
        self._path = run_directory / METRICS_FILE_NAME
        self._plot_every = plot_every
        self._offset = 0
        self._windows: dict[int, _Window] = {}
        self.evaluations: list[JSONRecord] = []
        self.skipped_steps: list[JSONRecord] = []

    def update(self) -> "MetricsHistory":
        """Read the lines that have been appended since the last call, and return this history."""
        for record, end_offset in read_records(self._path, self._offset):
            self._offset = end_offset
            if "after_step" in record:
                self.evaluations.append(record)
            elif "skipped" in record:
                self.skipped_steps.append(record)
            else:
                window = self._windows.setdefault((record["step"] - 1) // self._plot_every, _Window())
                window.last_step = record["step"]
                window.step_count += 1
                for name in CURVE_NAMES:
                    window.sums[name] += record[name]
        return self

    def get_curve(self, name: str) -> Curve:
        """Return the last step of each window, and the mean of the value `name` over it."""
        windows = self._windows.values()
        return [window.last_step for window in windows], [window.sums[name] / window.step_count for window in windows]

    def get_evaluation_curves(self, name: str) -> dict[str, Curve]:
        """Return the steps and values of `name`, a metric or a loss, for each of "val" and "test" that has it."""
        curves: dict[str, Curve] = {}
        for record in self.evaluations:
            value = get_evaluation_value(record, name)
            if value is not None:
                steps, values = curves.setdefault(record["split"], ([], []))
                steps.append(record["after_step"])
                values.append(value)
        return curves

    def get_curves_by_split(self, name: str) -> dict[str, Curve]:
        """Return the curve of `name`, one of `CURVE_NAMES`, as "train"; and for a loss, any of "val"."""
        return {"train": self.get_curve(name)} | self.get_evaluation_curves(name)
