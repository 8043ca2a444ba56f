"""The `predict` command: find the inputs, run a detector on them, and write the output directory."""

import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from .config import PredictConfig
from .data.classes import get_class_indices
from .data.progress import make_progress_bar
from .data.urls import get_url_scheme
from .data.video_sources import VideoSource
from .detector import Detector
from .options import InputError, suggest_closest_match
from .predictors import PredictionStream
from .utils.predict.output import write_predictions
from .utils.sources import find_sources


def _find_kept_classes(keep_classes: Sequence[str], class_names: Sequence[str]) -> list[str]:
    """Return the `class_names` that the option `keep_classes` names, or all if it is empty."""
    class_ids = get_class_indices(keep_classes, class_names)
    for name, class_id in zip(keep_classes, class_ids, strict=True):
        if class_id < 0:
            raise InputError(
                f"--keep_classes: the detector has no class '{name}'. "
                f"It has {', '.join(class_names)}{suggest_closest_match(name, class_names)}"
            )
    return [name for class_id, name in enumerate(class_names) if class_id in class_ids or not keep_classes]


def _filter_classes(results: PredictionStream, class_names: Sequence[str]) -> PredictionStream:
    for result in results:
        yield result if isinstance(result, InputError) else result.filter_classes(*class_names)


def _count_results(sources: Sequence[str | VideoSource], frame_stride: int) -> int | None:
    """Return the number of images and frames in `sources` for the progress bar, or None if it is unknown."""
    result_count = 0
    for source in sources:
        if isinstance(source, str):
            result_count += 1
            continue
        if not isinstance(source.location, Path):
            return None
        from .data.video import Video  # Images do not need PyAV.

        try:
            with closing(Video(source)) as video:
                frame_count = video.declared_frame_count
        except InputError:  # It is reported when the detector reaches it.
            continue
        if frame_count is None:
            return None
        result_count += math.ceil(frame_count / frame_stride)
    return result_count


def predict_sources(config: PredictConfig, arguments: Sequence[str]) -> None:
    """Run `python train.py predict` with the options of `config` on `arguments`, its positional ones."""
    sources = list(dict.fromkeys(source for argument in arguments for source in find_sources(argument)))
    can_have_video = any(isinstance(source, VideoSource) or get_url_scheme(source) for source in sources)
    if config.frame_stride != 1 and not can_have_video:
        raise InputError(f"--frame_stride={config.frame_stride} has no effect, because no input is a video")
    detector = Detector.from_config(config)
    class_names = _find_kept_classes(config.keep_classes, detector.classes)
    config = replace(config, score_thresh=max(config.score_thresh, detector.predictor.min_score_thresh))
    with closing(detector.stream(sources, config.score_thresh, frame_stride=config.frame_stride)) as results:
        total = _count_results(sources, config.frame_stride)
        with make_progress_bar(_filter_classes(results, class_names), "Predicting", total) as progress_bar:
            write_predictions(sources, progress_bar, class_names, detector.predictor.trained_images, config)
