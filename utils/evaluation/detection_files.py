"""`--detections`: finding the files, and reading each of the three formats into one table."""

import logging
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from ...data.annotation import Split, get_object_class_names
from ...data.classes import get_class_indices, infer_class_names
from ...options import InputError
from ..files import require_file
from .boxes import BoxTable, make_detection_table
from .coco_results import COCO_RESULTS_FILE_NAME, parse_coco_results
from .json_records import Detection, read_records
from .predict_results import parse_predict_results
from .result_files import find_result_files, get_result_file_name, read_results

logger = logging.getLogger(__name__)

JSON_HEADER_BYTES = 4096


def _is_json_list(path: Path) -> bool:
    """Return whether `path` is a visible JSON file that starts as a list, unlike metrics and COCO annotations."""
    if path.suffix.lower() != ".json" or path.name.startswith(".") or not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(JSON_HEADER_BYTES).decode("utf-8-sig", errors="replace").lstrip().startswith("[")


def find_detection_files(path: Path) -> list[Path]:
    """Return the files that `--detections=path` selects: VOC result files, or one JSON file."""
    if not path.exists():
        raise InputError(f"--detections={path}: no such file or directory")
    if not path.is_dir():
        require_file(path)
        return [path]
    paths = sorted(path.iterdir())
    json_paths = list(filter(_is_json_list, paths))
    if voc_paths := list(find_result_files(paths).values()):
        for json_path in json_paths:
            if json_path.name != COCO_RESULTS_FILE_NAME:  # `eval` writes the same detections in both formats.
                logger.warning(f"the VOC result files in {path} are evaluated; for {json_path.name}, pass that file")
        return voc_paths
    if not json_paths:
        raise InputError(
            f"--detections={path}: the directory contains no {get_result_file_name('CLASS')} files, "
            "COCO results or detections.json"
        )
    if len(json_paths) > 1:
        names = ", ".join(json_path.name for json_path in json_paths)
        raise InputError(f"--detections={path}: the directory contains several JSON lists ({names}); pass one file")
    return json_paths


def _make_table(detections: Sequence[Detection], class_names: Sequence[str]) -> BoxTable:
    """Return those `detections` whose class is in `class_names`."""
    table = make_detection_table(
        np.array([detection.image_index for detection in detections], int),
        np.array(get_class_indices((detection.class_name for detection in detections), class_names), int),
        np.array([detection.box for detection in detections]).reshape(-1, 4),
        np.array([detection.score for detection in detections]),
    )
    return table.select(table.labels >= 0)


def read_detections(
    paths: Sequence[Path],
    split: Split,
    excluded_image_ids: Collection[str],
    class_names: Sequence[str],
    dataset_directories: Sequence[str],
) -> tuple[BoxTable, Sequence[str]]:
    """Read and validate detections.

    Args:
        paths: the return value of `find_detection_files`.
        split: the evaluated images.
        excluded_image_ids: the images that are excluded from `split`: those beyond `--test_num`, and training images.
        class_names: the evaluated classes. If it is empty, they are those of the ground truth and of the detections.
        dataset_directories: the directories that `split` was read from.

    Returns:
        The detections, and the class names that their labels index.
    """
    gt_names = get_object_class_names(split.annotations)
    if paths_by_class := find_result_files(paths):
        class_names = class_names or infer_class_names([*gt_names, *paths_by_class])
        for name, index in zip(class_names, get_class_indices(class_names, list(paths_by_class)), strict=True):
            if index < 0:
                logger.warning(f"--detections includes no {get_result_file_name(name)}, so '{name}' has no detections")
        image_ids = [annotation.id for annotation in split.annotations]
        return read_results(paths_by_class, image_ids, class_names, excluded_image_ids), class_names

    (path,) = paths
    records = read_records(path)
    if records and isinstance(records[0], dict) and "image" in records[0] and "image_id" not in records[0]:
        detections = parse_predict_results(path, records, split.annotations, excluded_image_ids, dataset_directories)
    else:
        detections = parse_coco_results(path, records, split.annotations, excluded_image_ids, class_names)
    detected_names = dict.fromkeys(detection.class_name for detection in detections)
    class_names = class_names or infer_class_names([*gt_names, *detected_names])
    return _make_table(detections, class_names), class_names
