"""The files in which `eval --out` summarizes an evaluation: metrics, figures and the report."""

from pathlib import Path
from typing import Any, NamedTuple

from ...config import EvalConfig
from ...data.annotation import Split
from ..checkpoint.loading import find_checkpoint_file, resolve_alias
from ..files import write_json
from ..outputs import HIDDEN_NAME_PREFIX, MATCHES_SUFFIX
from ..reports.confusion import ConfusionTable
from ..reports.evaluation_figures import FIGURE_FILE_NAMES, write_evaluation_figures
from ..reports.report import write_report
from ..tables import format_csv, write_table
from ..training.provenance import describe_run
from .bootstrap import ImageMatches
from .boxes import BoxTable
from .errors import analyze_errors
from .metrics import DetectionMetrics
from .voc import MatchResult

METRICS_JSON_NAME = "metrics.json"
METRICS_CSV_NAME = "metrics.csv"
REPORT_FILE_NAME = "index.html"
MATCHES_FILE_NAME = f"{HIDDEN_NAME_PREFIX}eval{MATCHES_SUFFIX}"
SUMMARY_FILE_NAMES = (METRICS_JSON_NAME, METRICS_CSV_NAME, REPORT_FILE_NAME, MATCHES_FILE_NAME, *FIGURE_FILE_NAMES)


class Evaluation(NamedTuple):
    """The metrics of a split, and the matches that they were computed from."""

    metrics: DetectionMetrics
    split: Split
    matches: MatchResult
    gt_table: BoxTable

    def save_matches(self, path: Path) -> None:
        """Write the matches to `path`, for the bootstrap of `compare`."""
        image_ids = [annotation.id for annotation in self.split.annotations]
        ImageMatches.from_matches(self.matches, self.gt_table, image_ids, list(self.metrics.classes)).save(path)


def _make_absolute(path: str | Path) -> str:
    return str(Path(path).expanduser().absolute())


def _serialize_options(config: EvalConfig) -> dict[str, Any]:
    """Return the explicit options of `config` but `out`, with absolute paths. `load_path` is the file that was read."""
    options = {name: value for name, value in config.get_explicit_options().items() if name != "out"}
    if config.load_path:
        options["load_path"] = _make_absolute(find_checkpoint_file(resolve_alias(config.load_path)))
    if config.detections:
        options["detections"] = _make_absolute(config.detections)
    if config.voc_data_dir:
        options["voc_data_dir"] = list(map(_make_absolute, config.voc_data_dir))
    return options


def write_evaluation(directory: Path, evaluation: Evaluation, config: EvalConfig) -> None:
    """Write `SUMMARY_FILE_NAMES` to `directory`, for the `evaluation` that `config` requested."""
    metrics, split, matches, gt_table = evaluation
    options = _serialize_options(config)
    details = {"classes": metrics.get_class_records(), "split": split.name, "images": len(split.annotations)}
    run = describe_run(Path(options["load_path"]).parent) if config.load_path else None
    write_json(directory / METRICS_JSON_NAME, metrics.to_dict() | details | {"options": options, "run": run})
    write_table(directory / METRICS_CSV_NAME, format_csv(metrics.get_class_rows()))
    evaluation.save_matches(directory / MATCHES_FILE_NAME)

    analysis = analyze_errors(matches, gt_table, len(metrics.classes), metrics.f1_thresh)
    confusion_table = ConfusionTable.from_matrix(analysis.confusion_matrix, list(metrics.classes))
    sources = {"Checkpoint": options["load_path"]} if config.load_path else {"Detections": options["detections"]}
    sources["Dataset"] = ", ".join(options.get("voc_data_dir") or ["PASCAL VOC2007"])
    write_report(directory / REPORT_FILE_NAME, metrics, analysis, confusion_table, split, sources)
    write_evaluation_figures(directory, metrics, confusion_table)
