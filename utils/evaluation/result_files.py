"""VOC result files: one per class, with lines of `id score x1 y1 x2 y2` in one-based pixel coordinates."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from urllib.parse import quote, unquote

import numpy as np

from ...data.classes import get_class_indices, normalize_class_name
from ...data.readers.file_index import IMAGE_SUFFIXES, normalize_unicode, read_lines
from ...options import InputError
from ..files import open_atomic
from .boxes import BoxTable, concatenate_tables, make_detection_table

MAX_RESULT_FILE_BYTES = 2**30
_FILE_NAME_PATTERN = re.compile(r"comp\d+_(?:[^_]+_)??det_[^_]+_(?P<class_name>.*\S.*)\.txt", re.IGNORECASE)
_RESERVED_CHARACTER_PATTERN = re.compile(r'[%<>:"/\\|?*\x00-\x1f]')


def get_result_file_name(class_name: str) -> str:
    """Return the file name for `class_name`, percent-encoding the characters that file systems reserve."""
    encoded_name = _RESERVED_CHARACTER_PATTERN.sub(lambda match: quote(match[0], safe=""), class_name)
    return f"comp4_det_test_{encoded_name}.txt"


def write_results(
    output_directory: Path, detections: BoxTable, image_ids: Sequence[str], class_names: Sequence[str]
) -> None:
    """Write one result file per class. The image indices of `detections` index `image_ids`."""
    for label, class_name in enumerate(class_names):
        table = detections.select(detections.labels == label)
        one_based_boxes = table.boxes + 1
        rows = zip(table.image_indices.tolist(), table.scores.tolist(), one_based_boxes.tolist(), strict=True)
        text = "".join(
            f"{image_ids[image_index]} {score:.9f} {x1:.4f} {y1:.4f} {x2:.4f} {y2:.4f}\n"
            for image_index, score, (x1, y1, x2, y2) in rows
        )
        with open_atomic(output_directory / get_result_file_name(class_name)) as file:
            file.write(text.encode(errors="replace"))


def find_result_files(paths: Iterable[Path]) -> dict[str, Path]:
    """Return those of `paths` that are named as result files, keyed by class name."""
    paths_by_class: dict[str, Path] = {}
    for path in sorted(paths):
        match = _FILE_NAME_PATTERN.fullmatch(path.name)
        if not match:
            continue
        class_name = normalize_class_name(unquote(match["class_name"]))
        (duplicate_index,) = get_class_indices([class_name], list(paths_by_class))
        if duplicate_index >= 0:
            duplicate_path = list(paths_by_class.values())[duplicate_index]
            raise InputError(f"{duplicate_path} and {path} both contain results for class '{class_name}'")
        paths_by_class[class_name] = path
    return paths_by_class


def normalize_image_id(image_id: str) -> str:
    """Return `image_id` in normalized Unicode and without an image file suffix, which some detectors write."""
    if image_id.lower().endswith(IMAGE_SUFFIXES):
        image_id = image_id.rpartition(".")[0]
    return normalize_unicode(image_id)


def _read_result_file(
    path: Path, label: int, image_index_by_id: Mapping[str, int], excluded_image_ids: Collection[str]
) -> BoxTable:
    """Parse and validate the file at `path`, and return its detections with the class index `label`."""
    image_indices = []
    rows = []
    line_numbers = []
    for line_number, line in enumerate(read_lines(path, MAX_RESULT_FILE_BYTES), 1):
        if not line:
            continue
        image_id, *fields = line.rsplit(maxsplit=5)  # An image ID may contain spaces.
        try:
            score, x1, y1, x2, y2 = map(float, fields)
        except ValueError:
            message = f"{path}: line {line_number}: expected `id score x1 y1 x2 y2`, got {line[:80]!r}"
            raise InputError(message) from None
        if image_id not in image_index_by_id:
            image_id = normalize_image_id(image_id)
        if image_id in image_index_by_id:
            image_indices.append(image_index_by_id[image_id])
            rows.append((score, x1, y1, x2, y2))
            line_numbers.append(line_number)
        elif image_id not in excluded_image_ids:
            raise InputError(f"{path}: line {line_number}: image '{image_id}' is not in the split; check --test_split")

    values = np.array(rows).reshape(-1, 5)
    scores = values[:, 0]
    boxes = values[:, 1:]
    is_finite = np.isfinite(values).all(axis=1)
    has_negative_size = (boxes[:, :2] > boxes[:, 2:] + 1).any(axis=1)  # The inclusive width is x2 - x1 + 1.
    invalid_indices = np.flatnonzero(~is_finite | has_negative_size)
    if len(invalid_indices):
        row_index = invalid_indices[0]
        raise InputError(
            f"{path}: line {line_numbers[row_index]}: expected a finite score and corners x1 y1 x2 y2 with a "
            f"non-negative width and height, got {rows[row_index]}"
        )
    return make_detection_table(np.array(image_indices, int), np.full(len(scores), label), boxes - 1, scores)


def read_results(
    paths_by_class: Mapping[str, Path],
    image_ids: Sequence[str],
    class_names: Sequence[str],
    excluded_image_ids: Collection[str],
) -> BoxTable:
    """Read result files into one table with zero-based coordinates.

    Args:
        paths_by_class: the return value of `find_result_files`.
        image_ids: the IDs of the evaluated images, in split order.
        class_names: the evaluated classes. Files of other classes are skipped.
        excluded_image_ids: images whose lines are skipped. Any other ID that is not in `image_ids` raises `InputError`.
    """
    image_index_by_id = {image_id: index for index, image_id in enumerate(image_ids)}
    labels = get_class_indices(paths_by_class, class_names)
    tables = [
        _read_result_file(path, label, image_index_by_id, excluded_image_ids)
        for path, label in zip(paths_by_class.values(), labels, strict=True)
        if label >= 0
    ]
    return concatenate_tables(tables)
