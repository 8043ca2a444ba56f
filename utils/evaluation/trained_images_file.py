"""A hidden file with the `TrainedImages` of a detector, beside its results, so that `--detections` excludes them."""

from pathlib import Path

from ...data.readers.file_index import read_text
from ...data.readers.records import SplitRule
from ...data.trained_images import TrainedImages
from ...options import InputError
from ..output_signatures import has_output_signature
from ..outputs import HIDDEN_NAME_PREFIX, TRAINED_IMAGES_SUFFIX, CommandName
from .coco_results import COCO_RESULTS_FILE_NAME

MAX_FILE_BYTES = 2**28


def _get_path(directory: Path, command_name: CommandName) -> Path:
    return directory / f"{HIDDEN_NAME_PREFIX}{command_name}{TRAINED_IMAGES_SUFFIX}"


def write_trained_images(output_directory: Path, command_name: CommandName, trained_images: TrainedImages) -> None:
    """Write `trained_images`, the record of the detector that `command_name` ran, to `output_directory`."""
    _get_path(output_directory, command_name).write_text(trained_images.to_json(), "utf-8")


def read_trained_images(detections_path: Path) -> TrainedImages:
    """Return the record of the detector that wrote the file `detections_path`. It is empty for another program's."""
    is_eval_output = detections_path.name == COCO_RESULTS_FILE_NAME or detections_path.suffix == ".txt"
    path = _get_path(detections_path.parent, "eval" if is_eval_output else "predict")
    if path.is_file() and (is_eval_output or detections_path.name == "detections.json"):
        try:
            return TrainedImages.from_json(read_text(path, MAX_FILE_BYTES))
        except InputError as error:
            raise InputError(f"{path}: {error}; delete the file to evaluate without it") from None
    # The releases of checkpoint format 1 wrote neither this file nor COCO results.
    has_coco_results = detections_path.with_name(COCO_RESULTS_FILE_NAME).exists()
    is_format_1 = not has_coco_results and has_output_signature("eval", detections_path)
    return TrainedImages(SplitRule.FORMAT_1 if is_format_1 else SplitRule.CONTENT)
