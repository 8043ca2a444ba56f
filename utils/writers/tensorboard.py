"""`--tensorboard`: the dashboard's curves and images as TensorBoard's event files."""

from collections.abc import Mapping
from importlib.util import find_spec

import numpy as np

from ...options import InputError
from .base import EvaluationRecord, RunInfo, StepRecord, VisualizationRecord, Writer
from .snapshot import IMAGE_LONG_SIDE

DIRECTORY_NAME = "tensorboard"
MAX_IMAGE_COUNT = 100  # per run. An event file keeps all of them.


def check_tensorboard_is_installed() -> None:
    """Raise `InputError` unless the optional package `tensorboard` can be imported."""
    if find_spec("tensorboard") is None:
        raise InputError("--tensorboard needs the package of that name: pip install tensorboard")


class TensorBoardWriter(Writer):
    def open(self, run: RunInfo) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # TensorBoard hides the earlier events of the steps that a resumed run repeats.
        self._summary_writer = SummaryWriter(run.directory / DIRECTORY_NAME, purge_step=run.completed_steps + 1)
        self._total_steps = run.total_steps
        self._next_image_step = 0

    def write_steps(self, records: list[StepRecord]) -> None:
        for record in records:
            if not record.skip_reason:
                speed_and_lr = {"lr": record.lr, "images_per_second": record.images_per_second}
                self._write_scalars("train", record.losses | speed_and_lr, record.step)

    def write_evaluation(self, record: EvaluationRecord) -> None:
        metrics = record.metrics
        values = {"map": metrics.map, "map_area": metrics.map_area, "proposal_recall": metrics.proposal_recall}
        values |= metrics.operating_point._asdict() | metrics.coco | record.losses
        self._write_scalars(record.role, values, record.step)
        self._write_scalars(f"{record.role}_ap", metrics.ap, record.step)
        self._summary_writer.flush()

    def needs_images(self, step: int) -> bool:
        return step >= min(self._next_image_step, self._total_steps)

    def write_images(self, record: VisualizationRecord) -> None:
        for tag, draw_image in (("gt_img", record.draw_ground_truth), ("pred_img", record.draw_prediction)):
            self._summary_writer.add_image(tag, np.array(draw_image(IMAGE_LONG_SIDE)), record.step, dataformats="HWC")
        self._next_image_step = record.step + self._total_steps // MAX_IMAGE_COUNT

    def close(self) -> None:
        self._summary_writer.close()

    def _write_scalars(self, group: str, values: Mapping[str, float | None], step: int) -> None:
        for name, value in values.items():
            if value is not None:
                self._summary_writer.add_scalar(f"{group}/{name}", value, step)
