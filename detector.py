"""`Detector`: load a trained model, detect objects in images and videos, and save it."""

import logging
import os
from collections.abc import Iterable, Sequence, Sized
from contextlib import closing
from dataclasses import replace
from io import IOBase
from itertools import groupby
from pathlib import Path
from typing import Any, overload

import numpy as np
import torch

from .config import VOC_DETECTOR_PATH, DetectorConfig, InferenceConfig, PredictConfig, RuntimeConfig, is_onnx_path
from .data.images import ImageSource
from .data.video_sources import VideoSource
from .model.faster_rcnn import FasterRCNN, check_model_argument
from .options import InputError
from .predictors import ONNXPredictor, PredictionStream, TorchPredictor
from .utils.checkpoint.compact import save_compact_checkpoint
from .utils.checkpoint.format import Checkpoint
from .utils.checkpoint.loading import load_inference_model, resolve_alias
from .utils.console import log_to_console
from .utils.devices import Runtime
from .utils.predictions import Prediction
from .utils.sources import expand_sources, is_search_input

logger = logging.getLogger(__name__)


def _is_image_sequence(images: Any) -> bool:
    """Return whether `images` is a collection of images, and not a single image."""
    if isinstance(images, np.ndarray | torch.Tensor):
        return images.ndim == 4
    return isinstance(images, Iterable) and not isinstance(images, str | bytes | IOBase)


class Detector:
    """A trained Faster R-CNN with its class names. No method changes its state."""

    def __init__(self, predictor: TorchPredictor | ONNXPredictor) -> None:
        """Wrap `predictor`. Use `load` to create a detector."""
        self.predictor = predictor

    def __repr__(self) -> str:
        return f"<Detector of {len(self.classes)} classes: {', '.join(self.classes)}>"

    @classmethod
    def load(cls, path: str | os.PathLike[str], model: FasterRCNN | None = None, **options: Any) -> "Detector":
        """Open a trained detector.

        Args:
            path: a checkpoint (frcnn's or the reference's), a run directory, an exported model, or "voc" for
                the shipped detector.
            model: for a checkpoint of a modified model, a model with the same modifications. It receives the weights.
            options: those of `DetectorConfig`, such as `device`, `batch_size` and `score_thresh`.
        """
        return cls.from_config(DetectorConfig(load_path=os.fspath(path), **options), model)

    @classmethod
    @log_to_console()
    def from_config(cls, config: DetectorConfig, model: FasterRCNN | None = None) -> "Detector":
        """Open `config.load_path`, or else the shipped detector, with the options of `config`. See `load`."""
        if config.load_path is None:
            config = replace(config, load_path=VOC_DETECTOR_PATH)
        if is_onnx_path(config.load_path):
            if model is not None:
                raise InputError(f"model= has no effect on the exported model {config.load_path}")
            return cls(ONNXPredictor(config))
        runtime = Runtime.from_config(config)
        model = runtime.prepare_model(load_inference_model(config, model))
        if resolve_alias(str(config.load_path)) == Path(VOC_DETECTOR_PATH):
            logger.info(
                f"The shipped VOC detector has {len(model.class_names)} classes: {', '.join(model.class_names)}"
            )
        return cls(TorchPredictor(model, runtime))

    @classmethod
    def from_model(cls, model: FasterRCNN, **options: Any) -> "Detector":
        """Wrap `model`, with the weights and mode that it has.

        Args:
            model: a model from `build_model`. It is moved to the device, and not copied.
            options: those of `RuntimeConfig`. The default `device` is the model's.
        """
        check_model_argument(model)
        device = next(model.parameters()).device
        default_device = str(device) if device.type == "cuda" else device.type
        runtime = Runtime.from_config(RuntimeConfig(**options).with_defaults({"device": default_device}))
        return cls(TorchPredictor(runtime.prepare_model(model), runtime))

    @property
    def classes(self) -> tuple[str, ...]:
        """The class names, without the background."""
        return self.predictor.class_names

    @property
    def model(self) -> FasterRCNN:
        """The `torch.nn.Module`. Changes to it take effect in the next prediction."""
        if isinstance(self.predictor, ONNXPredictor):
            raise AttributeError("an exported model has no PyTorch module; load its checkpoint")
        return self.predictor.model

    def save(self, path: str | os.PathLike[str], compact: bool = False) -> None:
        """Write the weights and options to the checkpoint file `path`.

        If `compact`, the weights are rounded to float16, and frozen pretrained ones are replaced by their hash. Loading
        the file then takes those from the hub.
        """
        path = Path(path).expanduser()
        if isinstance(self.predictor, ONNXPredictor):
            raise InputError(f"{self.predictor.session.path}: an exported model cannot be converted to a checkpoint")
        if is_onnx_path(path):
            raise InputError(f"{path}: `save` writes a checkpoint; `export` writes ONNX")
        path.parent.mkdir(parents=True, exist_ok=True)
        checkpoint = Checkpoint.from_model(self.model)
        if compact:
            save_compact_checkpoint(checkpoint, path)
        else:
            checkpoint.save(path)

    @overload
    def predict(self, images: ImageSource, score_thresh: float | None = None) -> Prediction: ...  # type: ignore[overload-overlap]
    @overload
    def predict(self, images: Sequence[ImageSource], score_thresh: float | None = None) -> list[Prediction]: ...
    def predict(self, images: Any, score_thresh: float | None = None) -> Prediction | list[Prediction]:
        """Detect the objects in one image, or in each of several.

        Args:
            images: a path, a URL, a PIL image, or an RGB array or tensor (height, width, 3) or (3, height, width) with
                values in 0..255 or floats in 0..1. A list or a 4-D stack of them gives a list, as does a directory, a
                glob pattern or a video file. The results of a video do not keep its frames; `stream` yields those.
            score_thresh: keep detections whose score exceeds this. The default is the detector's, usually 0.05.

        Raises:
            InputError: an input cannot be read, or is a camera or a live stream.
        """
        predictions = []
        with closing(self._stream_results(images, score_thresh, None, 1, allow_live=False)) as results:
            for result in results:
                if isinstance(result, InputError):
                    raise result
                predictions.append(result if result.frame is None else replace(result, image=None))
        is_search = isinstance(images, str | os.PathLike) and is_search_input(os.fsdecode(images))
        is_single_image = not (_is_image_sequence(images) or is_search) and predictions[0].frame is None
        return predictions[0] if is_single_image else predictions

    __call__ = predict

    def stream(
        self, images: Any, score_thresh: float | None = None, workers: int | None = None, frame_stride: int = 1
    ) -> PredictionStream:
        """Yield the `Prediction` of each image or frame, in constant memory. Unreadable input yields an `InputError`.

        Args:
            images: as in `predict`, or a generator of images, a camera's index or a stream's URL. A live source drops
                the frames that arrive while the detector or the caller is busy.
            score_thresh: as in `predict`.
            workers: threads that prefetch images. The default is 0 on a CPU or for a generator, else up to 8.
            frame_stride: use every n-th frame of a video.
        """
        frame_stride = PredictConfig(frame_stride=frame_stride).frame_stride  # This validates its range.
        return self._stream_results(images, score_thresh, workers, frame_stride, allow_live=True)

    def _stream_results(
        self, images: Any, score_thresh: float | None, worker_count: int | None, frame_stride: int, allow_live: bool
    ) -> PredictionStream:
        """Validate the arguments of `stream`, and return its result. Unless `allow_live`, a live source is an error."""
        if score_thresh is None:
            score_thresh = self.predictor.config.score_thresh
        score_thresh = InferenceConfig(score_thresh=score_thresh).score_thresh  # This validates its range.
        is_search = isinstance(images, str | os.PathLike) and is_search_input(os.fsdecode(images))
        if not _is_image_sequence(images):
            images = [images]
        if worker_count is None and not (is_search or (isinstance(images, Sized) and len(images) > 1)):
            worker_count = 0  # A generator may block, or reuse one buffer, so it is not prefetched.

        def generate_results() -> PredictionStream:
            for is_video, sources in groupby(expand_sources(images), lambda source: isinstance(source, VideoSource)):
                if is_video:
                    for source in sources:
                        yield from self._stream_video(source, score_thresh, frame_stride, allow_live)
                else:
                    yield from self.predictor.stream_predictions(sources, score_thresh, worker_count)

        return generate_results()

    def _stream_video(
        self, source: VideoSource, score_thresh: float, frame_stride: int, allow_live: bool
    ) -> PredictionStream:
        """Yield the results for the frames of `source`. The other arguments are those of `_stream_results`."""
        from .data.video import Video  # Images do not need PyAV.

        try:
            video = Video(source)
        except InputError as error:
            yield error
            return
        with closing(video), closing(video.read_frames(frame_stride)) as frames:
            if video.is_live and not allow_live:
                raise InputError(f"{source}: it is live, so `predict` would never return; iterate over `stream`")
            lookahead_count = 1 if video.is_live else self.predictor.batch_size
            yield from self.predictor.stream_predictions(frames, score_thresh, 0, lookahead_count)
