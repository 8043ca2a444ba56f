"""Reading the arguments of `compare`: run directories, and output directories of `eval`."""

import glob
import json
import logging
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ...config import EvalConfig, TrainConfig
from ...options import InputError
from ..checkpoint.loading import prefix_errors
from ..evaluation.bootstrap import ImageMatches, compute_weighted_maps
from ..evaluation.output import MATCHES_FILE_NAME, METRICS_JSON_NAME
from ..output_signatures import has_output_signature
from ..training.provenance import RESULT_INDEPENDENT_OPTIONS, describe_run
from ..training.run_directory import get_matches_path, read_run_options
from ..writers.history import MetricsHistory, get_evaluation_value
from ..writers.jsonl import JSONRecord

logger = logging.getLogger(__name__)

METRIC_LABELS = {
    "map": "mAP (11-point)",
    "map_area": "mAP (area)",
    **{name: name for name in ("AP50:95", "AP50", "AP75")},
    **{f"AP_{size}": f"AP50:95, {size}" for size in ("small", "medium", "large")},
    "precision": "precision",
    "recall": "recall",
    "f1": "F1",
    "proposal_recall": "proposal recall",
    "total_loss": "total loss",
}
EVAL_PREFIX = "eval "
PROVENANCE_NAMES = ("global_batch_size", "training_data", "source_code", "modifications", "resume_changes")


@dataclass(frozen=True)
class Result:
    """One run or evaluation."""

    directory: Path
    options: dict[str, Any]  # those that are known and affect the metrics, but the seed; and `PROVENANCE_NAMES`
    seed: int | None  # None if the run is unknown
    metrics: JSONRecord  # empty if the run has no evaluation yet
    history: MetricsHistory | None
    matches: ImageMatches | None  # those of `metrics`

    def get_setting_key(self) -> str:
        """Return a value that is equal for the seeds of one setting, wherever their copies of the dataset are."""
        ignored_name = "voc_data_dir" if "training_data" in self.options else None
        return repr(sorted((name, value) for name, value in self.options.items() if name != ignored_name))


def _load_matches(path: Path, metrics: JSONRecord) -> ImageMatches | None:
    """Return the matches in `path`, unless they are missing or are of another evaluation than `metrics`."""
    matches = ImageMatches.load(path)
    if matches is None or metrics.get("map") is None:
        return None
    [actual_map] = compute_weighted_maps(matches, np.ones((1, len(matches.image_ids)), int))
    return matches if abs(actual_map - metrics["map"]) < 1e-9 else None


def _select_options(options: dict[str, Any]) -> dict[str, Any]:
    """Return the `options` that affect the metrics. The index of a GPU does not."""
    if "device" in options:
        options = options | {"device": options["device"].partition(":")[0]}
    return {name: value for name, value in options.items() if name not in RESULT_INDEPENDENT_OPTIONS}


def _get_run_options(run: dict[str, Any]) -> dict[str, Any]:
    """Return the options and the provenance in `run`, from `describe_run`. An option that it lacks has its default."""
    provenance = {name: run["provenance"][name] for name in PROVENANCE_NAMES} if run["provenance"] else {}
    return _select_options(TrainConfig(**run["options"]).to_dict()) | provenance


def _read_history(directory: Path, run: dict[str, Any]) -> MetricsHistory:
    return MetricsHistory(directory, TrainConfig(**run["options"]).plot_every).update()


def _make_result(
    directory: Path, options: dict[str, Any], metrics: JSONRecord, history: MetricsHistory | None, matches_path: Path
) -> Result:
    values = [get_evaluation_value(metrics, name) for name in METRIC_LABELS] + list(metrics.get("ap", {}).values())
    if not all(value is None or math.isfinite(value) for value in values):
        raise TypeError("a value is not finite")
    seed = options.pop("seed", None)
    return Result(directory, options, seed, metrics, history, _load_matches(matches_path, metrics))


def _read_run_result(directory: Path, run: dict[str, Any], role: str) -> Result:
    """Return `run`, which is in `directory`, with its last evaluation of `role`: "val" or "test"."""
    history = _read_history(directory, run)
    evaluations = [record for record in history.evaluations if record["split"] == role]
    last_step = max(history.get_curve("total_loss")[0], default=0)
    if not evaluations:
        logger.warning(f"{directory} has no {role} evaluation, so only its options and curves are compared")
    elif evaluations[-1]["after_step"] < last_step or not (directory / "model.pt").exists():
        logger.warning(f"{directory} may be unfinished: its metrics are of step {evaluations[-1]['after_step']}")
    metrics = evaluations[-1] if evaluations else {}
    return _make_result(directory, _get_run_options(run), metrics, history, get_matches_path(directory, role))


def _read_evaluation_result(directory: Path) -> Result:
    """Return the output of `eval` in `directory`. If its checkpoint was in a run, it has that run's options too."""
    metrics = json.loads((directory / METRICS_JSON_NAME).read_bytes())
    matches_path = directory / MATCHES_FILE_NAME
    if "options" not in metrics:  # Nothing then shows that two outputs differ only by their seeds.
        return _make_result(directory, {"output": str(directory)}, metrics, None, matches_path)
    eval_options = _select_options(EvalConfig(**metrics["options"]).get_explicit_options())
    eval_options.pop("batch_size", None)  # A result does not depend on its batch.
    run_options = {}
    history = None
    if run := metrics["run"]:
        checkpoint_path = Path(eval_options["load_path"])
        eval_options["load_path"] = checkpoint_path.name
        run_options = _get_run_options(run)
        if describe_run(checkpoint_path.parent) == run:  # Otherwise the run has been moved, replaced or changed.
            history = _read_history(checkpoint_path.parent, run)
    # An option such as `voc_data_dir` has one value in the run, and another in the evaluation.
    options = run_options | {EVAL_PREFIX + name: value for name, value in eval_options.items()}
    return _make_result(directory, options, metrics, history, matches_path)


def _resolve_argument(path: Path) -> Path:
    """Return the config.json or the metrics.json that `path` is or contains."""
    if not path.exists():
        raise InputError(f"{path}: no such directory")
    for candidate in (path / "config.json", path / METRICS_JSON_NAME) if path.is_dir() else (path,):
        if candidate.name == "config.json" and read_run_options(candidate.parent):
            return candidate
        if candidate.name == METRICS_JSON_NAME and has_output_signature("eval", candidate):
            return candidate
    raise InputError(f"{path}: expected a run directory, or the --out of eval; it has no valid file of either")


def _read_result(path: Path, role: str) -> Result:
    """Return the result whose config.json or metrics.json is `path`. `role` is "val" or "test"."""
    try:
        if path.name != METRICS_JSON_NAME and (run := describe_run(path.parent)):
            return _read_run_result(path.parent, run, role)
        return _read_evaluation_result(path.parent)
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"its metrics are invalid ({error!r})") from None


def read_results(arguments: Sequence[str], role: str) -> list[Result]:
    """Return one result for each distinct run or output that `arguments` name. `role` selects a run's evaluation."""
    paths: dict[Path, Path] = {}
    for argument in map(os.path.expanduser, arguments):
        # Windows' shells do not expand patterns.
        for name in [argument] if os.path.exists(argument) else sorted(glob.glob(argument)) or [argument]:
            path = _resolve_argument(Path(name))
            paths.setdefault(path.resolve(), path)
    results = []
    for path in paths.values():
        with prefix_errors(path.parent):
            results.append(_read_result(path, role))
    if any(path.name == "config.json" and path.with_name("best.pt").exists() for path in paths.values()):
        logger.info("A run's metrics are those of its last step. For best.pt, compare the outputs of eval.")
    return results
