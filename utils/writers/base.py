"""The writer interface, and the records that a writer receives."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image

from ...config import VISUALIZATION_SCORE_THRESH, TrainConfig
from ...data.samples import TrainingSample
from ...data.transforms import resize_boxes
from ..drawing import draw_boxes, make_class_overlays
from ..evaluation.metrics import DetectionMetrics
from ..predictions import Prediction


@dataclass(frozen=True)
class RunInfo:
    """The argument of `Writer.open`: the run directory, the options and the length of a run."""

    directory: Path
    config: TrainConfig  # resolved
    class_names: tuple[str, ...]
    completed_steps: int  # 0, unless the run resumes
    total_steps: int


@dataclass(frozen=True)
class StepRecord:
    """The metrics of one optimizer step. `Writer.write_steps` receives a list of these."""

    step: int  # from 1
    epoch: int  # from 1
    lr: float
    losses: dict[str, float]  # the four of `LOSS_NAMES`, and `total_loss`
    images_per_second: float
    skip_reason: str | None  # why the update was skipped; the losses may then be non-finite
    rpn_label_pairs: np.ndarray  # (N, 2) ground-truth and predicted label of rank 0's sampled anchors; -1 is padding
    roi_label_pairs: np.ndarray  # (N, 2) the same for its sampled RoIs


@dataclass(frozen=True)
class EvaluationRecord:
    """The argument of `Writer.write_evaluation`: the metrics of one split."""

    step: int  # the number of steps before the evaluation
    epoch: int
    role: str  # "val" or "test"
    split_name: str
    metrics: DetectionMetrics
    losses: dict[str, float] = field(default_factory=dict)  # for "val": the means of those in `StepRecord`


def select_visible_detections(prediction: Prediction, object_count: int) -> Prediction:
    """Return the detections of `prediction` above `VISUALIZATION_SCORE_THRESH`, and at least its `object_count` best.

    Early in training no score is that high, and the image would have no box.
    """
    return prediction[: max(object_count, int((prediction.scores > VISUALIZATION_SCORE_THRESH).sum()))]


@dataclass(frozen=True)
class VisualizationRecord:
    """A training image, and the model's detections on it. `select_visible_detections` says which."""

    step: int
    sample: TrainingSample
    prediction: Prediction  # Its boxes are in pixels of the original image, before resizing.
    class_names: tuple[str, ...]

    def describe_prediction(self) -> str:
        """Return a caption that says which detections `prediction` has."""
        if not self.prediction:
            return "no detections"
        if self.prediction.scores[-1] > VISUALIZATION_SCORE_THRESH:
            return f"scores above {VISUALIZATION_SCORE_THRESH}"
        return f"the {len(self.prediction)} highest score(s)"

    def draw_ground_truth(self, long_side: int | None = None) -> Image.Image:
        """Return the image with its ground-truth boxes, resized to `long_side` pixels if that is set."""
        pixels = self.sample.image.pixels.numpy()
        boxes = resize_boxes(self.sample.boxes, self.sample.image.size, (pixels.shape[1], pixels.shape[0]))
        overlays = make_class_overlays(boxes, self.sample.labels.tolist(), self.class_names)
        return draw_boxes(pixels, overlays, long_side)

    def draw_prediction(self, long_side: int | None = None) -> Image.Image:
        """Return the image with the detections, resized to `long_side` pixels if that is set."""
        pixels = self.sample.image.pixels.numpy()
        prediction = self.prediction
        boxes = resize_boxes(prediction.boxes, self.sample.image.original_size, (pixels.shape[1], pixels.shape[0]))
        overlays = make_class_overlays(boxes, prediction.class_ids.tolist(), self.class_names, prediction.scores)
        return draw_boxes(pixels, overlays, long_side)


class Writer:
    """Receives a run's results, in the training thread of rank 0. A subclass overrides the methods that it needs."""

    def open(self, run: RunInfo) -> None:
        """Prepare for `run`. This is called once, before any other method."""

    def write_steps(self, records: list[StepRecord]) -> None:
        """Write the `records` of the steps since the last call: one step on a CPU, up to 50 on a GPU."""

    def write_evaluation(self, record: EvaluationRecord) -> None:
        """Write the `record` of one split's evaluation."""

    def needs_images(self, step: int) -> bool:
        """Return whether to call `write_images` after `step`, which costs a forward pass.

        `step` is a multiple of `plot_every`, or the last one.
        """
        return type(self).write_images is not Writer.write_images

    def write_images(self, record: VisualizationRecord) -> None:
        """Write the `record` of one training image."""

    def close(self) -> None:
        """Release resources. This is called once, however the run ends."""
