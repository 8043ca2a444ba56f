"""A run's latest images and sampled labels. They are kept in its directory, so that a finished run still has them."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ImageOps

from ...model.structures import IGNORE_INDEX
from ...options import InputError
from ..array_files import read_arrays, write_arrays
from ..drawing import encode_jpeg
from .base import RunInfo, StepRecord, VisualizationRecord, Writer

SNAPSHOT_FILE_NAME = ".frcnn-train.snapshot"
CONFUSION_STEP_COUNT = 200  # The confusion matrices cover this many of the latest steps.
IMAGE_LONG_SIDE = 500
CAPTION_HEIGHT_FRACTION = 0.08  # visdom draws the caption over the bottom of an image.
THROTTLE_FACTOR = 10  # Snapshots are this many times their duration apart, which limits a small --plot_every's cost.
MIN_LIVE_INTERVAL_SECONDS = 2.0
DISCONNECTED_INTERVAL_SECONDS = 600


class Snapshot(NamedTuple):
    """The arrays of the snapshot file, which is NumPy's .npz."""

    captions: np.ndarray  # (2,) strings, for the two images
    gt_jpeg: np.ndarray  # the bytes of a training image with its ground truth
    pred_jpeg: np.ndarray  # the same with its detections
    rpn_label_pairs: np.ndarray  # (N, 2) the ground-truth and predicted label of the sampled anchors
    roi_label_pairs: np.ndarray  # (M, 2) the same for the sampled RoIs


def read_snapshot(run_directory: Path) -> Snapshot | None:
    """Return the snapshot in `run_directory`, or None if it is missing or corrupt."""
    arrays = read_arrays(run_directory / SNAPSHOT_FILE_NAME, Snapshot._fields)
    return Snapshot(*arrays) if arrays else None


class SnapshotWriter(Writer):
    """Writes a snapshot every `plot_every` steps while a dashboard is connected, else rarely; and at the last step."""

    def __init__(self, is_dashboard_connected: Callable[[], bool]) -> None:
        """Store `is_dashboard_connected`, which selects the interval."""
        self._is_dashboard_connected = is_dashboard_connected

    def open(self, run: RunInfo) -> None:
        self._path = run.directory / SNAPSHOT_FILE_NAME
        if not run.completed_steps:
            self._path.unlink(missing_ok=True)
        self._total_steps = run.total_steps
        # Ring buffers for the RPN and the head. Keeping a small array from every step would fragment the heap.
        images_per_step = run.config.get_global_batch_size(world_size=1)
        self._label_pair_buffers = [
            np.full((CONFUSION_STEP_COUNT, images_per_step * sample_count, 2), IGNORE_INDEX, np.int32)
            for sample_count in (run.config.rpn_samples, run.config.roi_samples)
        ]
        self._request_time = 0.0
        self._last_start_time = -math.inf
        self._last_duration = 0.0

    def write_steps(self, records: list[StepRecord]) -> None:
        for record in records:
            step_label_pairs = record.rpn_label_pairs, record.roi_label_pairs
            for buffer, label_pairs in zip(self._label_pair_buffers, step_label_pairs, strict=True):
                slot = buffer[record.step % CONFUSION_STEP_COUNT]
                slot.fill(IGNORE_INDEX)
                slot[: len(label_pairs)] = label_pairs

    def needs_images(self, step: int) -> bool:
        self._request_time = time.monotonic()
        live_interval = max(MIN_LIVE_INTERVAL_SECONDS, THROTTLE_FACTOR * self._last_duration)
        interval = live_interval if self._is_dashboard_connected() else DISCONNECTED_INTERVAL_SECONDS
        return step == self._total_steps or self._request_time - self._last_start_time >= interval

    def write_images(self, record: VisualizationRecord) -> None:
        prefix = f"{record.sample.id} at step {record.step}"
        images = [draw_image(IMAGE_LONG_SIDE) for draw_image in (record.draw_ground_truth, record.draw_prediction)]
        caption_border = (0, 0, 0, round(CAPTION_HEIGHT_FRACTION * images[0].height))
        images = [ImageOps.expand(image, caption_border, "white") for image in images]
        snapshot = Snapshot(
            np.array([f"{prefix}: ground truth", f"{prefix}: {record.describe_prediction()}"]),
            *(np.frombuffer(encode_jpeg(image), np.uint8) for image in images),
            *(buffer[buffer[..., 0] != IGNORE_INDEX] for buffer in self._label_pair_buffers),
        )
        with suppress(InputError):  # A failure must not end the run.
            write_arrays(self._path, snapshot._asdict())
        self._last_start_time = self._request_time
        self._last_duration = time.monotonic() - self._request_time
