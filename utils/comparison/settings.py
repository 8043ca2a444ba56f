"""Settings: groups of results whose options differ only by the seed."""

import logging
import os
import re
import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache, partial
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..evaluation.bootstrap import compute_difference_interval, resample_maps
from .results import Result

logger = logging.getLogger(__name__)


class Setting(NamedTuple):
    name: str
    results: list[Result]

    def get_evaluated_results(self) -> list[Result]:
        return [result for result in self.results if result.metrics]


class MAPDifference(NamedTuple):
    """A setting's mean mAP minus that of the baseline, which is the first setting."""

    value: float | None  # None if either has no mAP, or if their ground truth differs
    interval: tuple[float, float] | None  # None also if a result has no matches


def _get_common_prefix(sequences: Iterable[Sequence[str]]) -> list[str]:
    """Return the leading elements that are equal in all `sequences`."""
    return [
        elements[0] for elements in takewhile(lambda elements: len(set(elements)) == 1, zip(*sequences, strict=False))
    ]


def _get_result_names(results: Sequence[Result]) -> list[str]:
    """Return the paths of `results`, relative to the deepest directory that contains all of them."""
    directories = [Path(os.path.abspath(result.directory)) for result in results]
    common_parts = _get_common_prefix(directory.parent.parts for directory in directories)
    return [Path(*directory.parts[len(common_parts) :]).as_posix() for directory in directories]


def _get_common_name(names: Sequence[str]) -> str:
    """Return the leading words that `names` have in common, such as "base" for "base-0" and "base-1"; or the first."""
    common_words = _get_common_prefix(re.split(r"(?=[-_/ ])", name) for name in names)
    return "".join(common_words) or names[0]


def group_results(results: Sequence[Result]) -> list[Setting]:
    """Return the settings of `results`, in the order of their first results, with distinct names."""
    groups: dict[str, list[tuple[str, Result]]] = {}
    for name, result in zip(_get_result_names(results), results, strict=True):
        groups.setdefault(result.get_setting_key(), []).append((name, result))
    common_names = [_get_common_name([name for name, _ in group]) for group in groups.values()]
    name_counts = Counter(common_names)
    settings = []
    for common_name, group in zip(common_names, groups.values(), strict=True):
        setting = Setting(
            common_name if name_counts[common_name] == 1 else group[0][0], [result for _, result in group]
        )
        if len({result.seed for result in setting.results}) < len(setting.results):
            logger.warning(f"results of {setting.name} have the same seed, so its standard deviation may be too low")
        settings.append(setting)
    return settings


def _check_ground_truth(settings: Sequence[Setting]) -> list[bool]:
    """Return, for each of `settings`, whether no result is known to have other ground truth than the first result."""
    reference: Result | None = None
    is_comparable = [True] * len(settings)
    for index, setting in enumerate(settings):
        for result in setting.get_evaluated_results():
            if result.matches is None:
                logger.warning(f"{result.directory} has no stored matches, so there is no interval; run eval --out")
            elif reference is None or reference.matches is None:
                reference = result
            elif not result.matches.has_same_ground_truth(reference.matches):
                is_comparable[index] = False
                logger.warning(
                    f"{result.directory} was evaluated on other images or labels than {reference.directory}, "
                    "so their metrics are not comparable"
                )
    return is_comparable


def _compute_mean_map(setting: Setting) -> float | None:
    maps = [result.metrics["map"] for result in setting.get_evaluated_results()]
    return statistics.fmean(maps) if maps and None not in maps else None


def _resample_setting(setting: Setting) -> np.ndarray | None:
    """Return `resample_maps` for the evaluated results of `setting`, or None if one has no matches."""
    results = setting.get_evaluated_results()
    evaluations = [result.matches for result in results if result.matches]
    return resample_maps(evaluations) if len(evaluations) == len(results) else None


def compute_differences(settings: Sequence[Setting]) -> list[MAPDifference]:
    """Return the difference of each of `settings` after the first, and log why any interval is missing."""
    is_comparable = _check_ground_truth(settings)
    baseline_map = _compute_mean_map(settings[0])
    resample_baseline = cache(partial(_resample_setting, settings[0]))
    differences = []
    for index, setting in enumerate(settings[1:], 1):
        mean_map = _compute_mean_map(setting)
        if baseline_map is None or mean_map is None or not (is_comparable[0] and is_comparable[index]):
            differences.append(MAPDifference(None, None))
            continue
        baseline_maps, maps = resample_baseline(), _resample_setting(setting)
        interval = None if baseline_maps is None or maps is None else compute_difference_interval(baseline_maps, maps)
        differences.append(MAPDifference(mean_map - baseline_map, interval))
    return differences
