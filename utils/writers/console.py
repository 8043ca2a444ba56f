"""The progress bar, and a log message for each evaluation and skipped step."""

import logging
import statistics
from contextlib import suppress

from ...config import LOSS_NAMES
from ...data.progress import make_progress_bar
from ..evaluation.metrics import format_metric
from .base import EvaluationRecord, RunInfo, StepRecord, Writer

logger = logging.getLogger(__name__)


def _format_means(records: list[StepRecord]) -> str:
    """Return the speed and the mean losses of `records`."""
    means = {name: statistics.fmean(record.losses[name] for record in records) for name in ("total_loss", *LOSS_NAMES)}
    losses = " ".join(f"{name.removesuffix('_loss')} {value:.3f}" for name, value in means.items())
    return f"{records[-1].images_per_second:.2f} img/s, {losses}"


class ConsoleWriter(Writer):
    def open(self, run: RunInfo) -> None:
        self._progress_bar = make_progress_bar((), "", run.total_steps, unit="step", initial=run.completed_steps)

    def write_steps(self, records: list[StepRecord]) -> None:
        for record in records:
            if record.skip_reason:
                logger.warning(f"step {record.step} is skipped: {record.skip_reason}")
        if applied_records := [record for record in records if not record.skip_reason]:
            self._progress_bar.set_postfix_str(_format_means(applied_records), refresh=False)
        self._progress_bar.set_description(f"Epoch {records[-1].epoch}", refresh=False)
        with suppress(BrokenPipeError):  # Ctrl-C has terminated the reader of stderr, and the run must still save.
            self._progress_bar.update(len(records))

    def write_evaluation(self, record: EvaluationRecord) -> None:
        summaries = [record.metrics.format_summary()]
        if record.metrics.coco:
            summaries.append(f"AP50:95 {format_metric(record.metrics.coco['AP50:95'])}")
        if "total_loss" in record.losses:
            summaries.append(f"total_loss {record.losses['total_loss']:.3f}")
        logger.info(f"Epoch {record.epoch}, step {record.step}: '{record.split_name}' {', '.join(summaries)}")

    def close(self) -> None:
        with suppress(BrokenPipeError):
            self._progress_bar.close()
