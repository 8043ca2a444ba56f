"""The output directory of the `predict` command: detections.json, annotated images and videos, and labels."""

import logging
import os
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...config import PredictConfig
from ...data.readers.file_index import VISUALIZATION_SUFFIX
from ...data.trained_images import TrainedImages
from ...data.urls import get_url_scheme, redact_url
from ...data.video_sources import ANNOTATED_VIDEO_SUFFIX, VideoSource
from ...options import InputError
from ..drawing import encode_jpeg
from ..evaluation.trained_images_file import write_trained_images
from ..files import encode_json
from ..outputs import StagedOutput, open_output
from ..predictions import Prediction
from ..training.signals import capture_stop_signals
from .file_names import UniqueStems, get_source_stem
from .labeled_dataset import LabeledDatasetWriter

if TYPE_CHECKING:
    from .video_writer import VideoWriter

logger = logging.getLogger(__name__)

DETECTIONS_FILE_NAME = "detections.json"


def _make_unique_stems(sources: Sequence[str | VideoSource]) -> UniqueStems:
    """Return an allocator that avoids the names of `sources` that are themselves annotated files."""
    names = (Path(str(source)).name for source in sources)
    suffixes = VISUALIZATION_SUFFIX, ANNOTATED_VIDEO_SUFFIX
    return UniqueStems(name.removesuffix(suffix) for name in names for suffix in suffixes if name.endswith(suffix))


def _list_annotated_file_names(sources: Sequence[str | VideoSource]) -> list[str]:
    """Return the names that the annotated copies of `sources` can have. A URL may be an image or a video."""
    stems = _make_unique_stems(sources)
    names = []
    for source in sources:
        is_url = isinstance(source, str) and get_url_scheme(source)
        stem = stems.allocate_stem(get_source_stem(redact_url(str(source)) if is_url else str(source)))
        if isinstance(source, str):
            names.append(stem + VISUALIZATION_SUFFIX)
        if isinstance(source, VideoSource) or is_url:
            names.append(stem + ANNOTATED_VIDEO_SUFFIX)
    return names


def _make_record(prediction: Prediction) -> dict[str, Any]:
    """Return the entry of `prediction` in detections.json."""
    assert prediction.image_size is not None
    record = {
        "image": prediction.source,
        "boxes": prediction.boxes.astype(float).round(2).tolist(),
        "labels": prediction.labels,
        "scores": prediction.scores.astype(float).round(6).tolist(),
        "width": prediction.image_size[0],
        "height": prediction.image_size[1],
    }
    if prediction.time is not None:
        record |= {"frame": prediction.frame, "time": round(prediction.time, 6)}
    return record


class _JSONListWriter:
    """Writes a JSON list incrementally, one record per line."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("wb")
        self._valid_size = self._file.write(b"[")  # in bytes, up to the end of the last complete record

    def write_record(self, record: dict[str, Any]) -> None:
        separator = b",\n" if self._valid_size > 1 else b"\n"
        self._valid_size += self._file.write(separator + encode_json(record))

    def close(self) -> None:
        """Terminate the list after the last complete record, and sync it to disk."""
        with self._file as file:
            file.seek(self._valid_size)
            file.write(b"\n]\n")
            file.truncate()
            os.fsync(file.fileno())


class _PredictionWriter:
    """Writes each result to the files that `config` enables, in the staging directory of `output`."""

    def __init__(
        self, output: StagedOutput, stems: UniqueStems, class_names: Sequence[str], config: PredictConfig
    ) -> None:
        self.image_count = 0
        self.frame_count = 0
        self.detection_count = 0
        self.error_messages: list[str] = []
        self._output = output
        self._config = config
        self._stems = stems
        self._stem = ""  # of the current image or video
        self._previous_frame: tuple[str | None, int] | None = None  # its source and index
        self._video_writer: VideoWriter | None = None
        self._dataset_writer = None
        if config.save_labels:
            self._dataset_writer = LabeledDatasetWriter(output.staging_directory, config.save_labels, class_names)
        self._records = _JSONListWriter(output.staging_directory / DETECTIONS_FILE_NAME)

    def _close_video(self) -> None:
        """Complete the current video. If that fails, delete it, which frees the space that detections.json needs."""
        video_writer, self._video_writer = self._video_writer, None
        try:
            if video_writer:
                video_writer.close()
        except OSError as error:
            name = self._stem + ANNOTATED_VIDEO_SUFFIX
            (self._output.staging_directory / name).unlink(missing_ok=True)
            self.error_messages.append(f"{self._output.directory / name}: it could not be written: {error.strerror}")

    def _continues_video(self, prediction: Prediction) -> bool:
        """Return whether `prediction` is a later frame of the previous result's video."""
        if prediction.frame is None or self._previous_frame is None:
            return False
        previous_source, previous_index = self._previous_frame
        return prediction.source == previous_source and prediction.frame > previous_index

    def _write_annotated_copy(self, prediction: Prediction, is_first_frame: bool) -> str | None:
        """Draw `prediction` to its image file or its video. Return the file's name, or None if the video failed."""
        if prediction.frame is None:
            path = self._output.staging_directory / (self._stem + VISUALIZATION_SUFFIX)
            path.write_bytes(encode_jpeg(prediction.plot()))
            return path.name
        from .video_writer import VideoWriter  # Images do not need PyAV.

        path = self._output.staging_directory / (self._stem + ANNOTATED_VIDEO_SUFFIX)
        if is_first_frame:
            self._video_writer = VideoWriter(path)
        if self._video_writer and self._video_writer.has_failed():
            self._close_video()
        if not self._video_writer:
            return None
        self._video_writer.write_frame(prediction)
        return path.name

    def write_result(self, result: Prediction | InputError) -> None:
        """Write the prediction `result`, or record its error."""
        if isinstance(result, InputError):
            self.error_messages.append(str(result))
            return
        is_new_source = not self._continues_video(result)
        if is_new_source:
            self._close_video()
            self._stem = self._stems.allocate_stem(get_source_stem(str(result.source)))
        self._previous_frame = None if result.frame is None else (result.source, result.frame)

        record = _make_record(result)
        try:
            if self._config.pictures and (name := self._write_annotated_copy(result, is_new_source)):
                record["picture"] = name
            if self._dataset_writer:
                self._dataset_writer.write_sample(self._stem, result)
        except InputError as error:  # The file changed after the inference, whose result is still valid.
            self.error_messages.append(str(error))
        self._records.write_record(record)
        self.image_count += result.frame is None
        self.frame_count += result.frame is not None
        self.detection_count += len(result)

    def close(self) -> None:
        with closing(self._records):
            self._close_video()

    def commit(self, trained_images: TrainedImages) -> None:
        """Move the closed files to the output directory, and log a summary. `trained_images` is the detector's."""
        output = self._output
        dataset_directory = self._dataset_writer and self._dataset_writer.move_to_output_directory(output.directory)
        write_trained_images(output.staging_directory, "predict", trained_images)
        output.commit()
        if dataset_directory:
            logger.info(f"Wrote the images and their {self._config.save_labels} labels to {dataset_directory}")
        counts = {"image(s)": self.image_count, "frame(s)": self.frame_count}
        inputs = " and ".join(f"{count:,} {noun}" for noun, count in counts.items() if count)
        logger.info(
            f"Wrote {self.detection_count:,} detection(s) above --score_thresh={self._config.score_thresh:g} "
            f"for {inputs} to {output.directory}"
        )


def write_predictions(
    sources: Sequence[str | VideoSource],
    results: Iterable[Prediction | InputError],
    class_names: Sequence[str],
    trained_images: TrainedImages,
    config: PredictConfig,
) -> None:
    """Write the output of `predict`. With no result, earlier output is kept.

    Args:
        sources: the inputs.
        results: a prediction for every image and frame, and the errors of reading them. It is not consumed until the
            output directory is validated.
        class_names: the classes that `results` can have.
        trained_images: the detector's record, for `eval --detections`.
        config: the options, with the `score_thresh` that `results` already meet.

    Raises:
        InputError: if any input is unreadable. All other results are written first.
        SystemExit: after SIGINT, SIGTERM or SIGHUP. The results so far are written first.
    """
    file_names = [DETECTIONS_FILE_NAME, *(_list_annotated_file_names(sources) if config.pictures else [])]
    with ExitStack() as stack:
        output = stack.enter_context(open_output("predict", config.out, file_names, map(str, sources)))
        stop_signals = stack.enter_context(capture_stop_signals())
        writer = _PredictionWriter(output, _make_unique_stems(sources), class_names, config)
        should_commit = True
        try:
            for result in results:
                writer.write_result(result)
                if stop_signals:
                    break
        except Exception:  # After a failure, such as insufficient memory, partial results must not replace output.
            should_commit = not output.find_earlier_files()
            raise
        finally:
            writer.close()
            if should_commit and writer.image_count + writer.frame_count:
                writer.commit(trained_images)
    error_message = "\n  ".join(
        [f"{len(writer.error_messages)} file(s) could not be read or written:", *writer.error_messages]
    )
    if stop_signals:
        if writer.error_messages:
            logger.warning(error_message)
        raise SystemExit(128 + stop_signals[0])
    if writer.error_messages:
        raise InputError(error_message)
