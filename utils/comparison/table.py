"""The table of `compare`: one column per setting, and one row per differing option, metric and class."""

import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..evaluation.bootstrap import CONFIDENCE_LEVEL
from ..tables import format_csv, format_latex, format_markdown
from ..writers.history import get_evaluation_value
from ..writers.jsonl import JSONRecord
from .results import EVAL_PREFIX, METRIC_LABELS
from .settings import MAPDifference, Setting


class Statistic(NamedTuple):
    """A metric over the seeds of a setting."""

    mean: float
    std: float | None  # the sample standard deviation; None for one seed


class Difference(float):
    """A difference of two metrics, which is displayed with its sign."""


type Cell = str | int | Statistic | Difference | None  # None is undefined
type Row = tuple[str, Sequence[Cell]]  # a label, and a cell for each setting


def _format_option_value(value: Any) -> str:
    if isinstance(value, list):  # of `Provenance`
        return "; ".join(value) or "none"
    if isinstance(value, tuple):
        return ", ".join(map(_format_option_value, value)) or "default"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return str(value).removesuffix(".0")
    return "default" if value is None else str(value)


def _make_option_rows(settings: Sequence[Setting]) -> list[Row]:
    """Return a row for each option in which `settings` differ."""
    options_by_setting = [setting.results[0].options for setting in settings]
    rows: list[Row] = []
    for name in dict.fromkeys(name for options in options_by_setting for name in options):
        is_eval_option = name.startswith(EVAL_PREFIX)  # Only those that were passed are stored.
        cells = [
            _format_option_value(options.get(name)) if name in options or is_eval_option else None
            for options in options_by_setting
        ]
        if len(set(cells) - {None}) > 1:
            rows.append((name, cells))
    return rows


def _compute_statistics(
    settings: Sequence[Setting], get_value: Callable[[JSONRecord, str], float | None], name: str
) -> list[Statistic | None]:
    """Return the statistic of `get_value(metrics, name)` for each of `settings`, or None if a seed lacks the value."""
    cells: list[Statistic | None] = []
    for setting in settings:
        values = [get_value(result.metrics, name) for result in setting.get_evaluated_results()]
        defined_values = [value for value in values if value is not None]
        if not values or None in values:
            cells.append(None)
        else:
            std = statistics.stdev(defined_values) if len(values) > 1 else None
            cells.append(Statistic(statistics.fmean(defined_values), std))
    return cells


def _get_class_ap(metrics: JSONRecord, class_name: str) -> float | None:
    return metrics["ap"].get(class_name)


def _make_difference_rows(differences: Sequence[MAPDifference]) -> list[Row]:
    """Return the values and the intervals' bounds of `differences`, which the first setting does not have."""
    values_by_label = {"mAP difference": [difference.value for difference in differences]}
    for index, bound_name in enumerate(("lower", "upper")):
        bounds = [interval[index] if interval else None for _, interval in differences]
        values_by_label[f"{CONFIDENCE_LEVEL:.0%} interval, {bound_name} bound"] = bounds
    return [
        (label, ["", *(None if value is None else Difference(value) for value in values)])
        for label, values in values_by_label.items()
        if any(value is not None for value in values)
    ]


def _format_cell(cell: Cell) -> str:
    match cell:
        case None:
            return "n/a"
        case Statistic(mean, std):
            return f"{mean:.3f}" if std is None else f"{mean:.3f} ± {std:.3f}"
        case Difference():
            return f"{cell:+.4f}"
    return str(cell)


def _split_cell(cell: Cell) -> tuple[object, object]:
    """Return the value of `cell` and its standard deviation, which CSV has in separate columns, unrounded."""
    return cell if isinstance(cell, Statistic) else (cell, None)


class ComparisonTable(NamedTuple):
    setting_names: list[str]
    sections: list[list[Row]]

    @classmethod
    def from_settings(cls, settings: Sequence[Setting], differences: Sequence[MAPDifference]) -> "ComparisonTable":
        """Return the table of `settings`. `differences` has those of the settings after the first."""
        evaluated_results = [setting.get_evaluated_results() for setting in settings]
        count_row: Row = ("seeds", list(map(len, evaluated_results)))
        metric_rows = [
            (label, _compute_statistics(settings, get_evaluation_value, name)) for name, label in METRIC_LABELS.items()
        ]
        class_names = [name for results in evaluated_results for result in results for name in result.metrics["ap"]]
        class_rows = [
            (f"AP {name}", _compute_statistics(settings, _get_class_ap, name)) for name in dict.fromkeys(class_names)
        ]
        sections: list[list[Row]] = [
            [*_make_option_rows(settings), count_row],
            [(label, cells) for label, cells in metric_rows if any(cells)],
            _make_difference_rows(differences),
            [(label, cells) for label, cells in class_rows if any(cells)],
        ]
        return cls([setting.name for setting in settings], [rows for rows in sections if rows])

    def _format_sections(self) -> list[list[list[str]]]:
        """Return the header and then `sections`, as text."""
        sections = [[[label, *map(_format_cell, cells)] for label, cells in rows] for rows in self.sections]
        return [[["", *self.setting_names]], *sections]

    def to_markdown(self) -> str:
        return format_markdown([row for rows in self._format_sections() for row in rows])

    def to_latex(self) -> str:
        return format_latex(self._format_sections())

    def to_csv(self) -> str:
        header = ["name", *(column for name in self.setting_names for column in (name, f"{name} std"))]
        rows = [
            [label, *(value for cell in cells for value in _split_cell(cell))]
            for section in self.sections
            for label, cells in section
        ]
        return format_csv([header, *rows])
