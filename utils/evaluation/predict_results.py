"""The detections.json of `predict` as input: a list with the `image` path, `boxes`, `labels` and `scores` per image."""

import logging
import os
from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

from ...config import InferenceConfig
from ...data.annotation import Annotation
from ...data.image_files import MAX_IMAGE_BYTES, open_image_file
from ...data.images import compute_digest
from ...data.readers.file_index import get_basename, read_bytes
from ...options import InputError
from .json_records import Detection, get_fields, locate_errors, parse_box, parse_class_name, parse_finite_number
from .result_files import normalize_image_id

logger = logging.getLogger(__name__)

HIGH_SCORE_THRESH = 0.5  # If no score is lower, the detections were probably filtered for display.


def _split_path(path: str) -> list[str]:
    """Return the components of a POSIX or Windows `path`, without the image suffix."""
    return normalize_image_id(path).replace("\\", "/").split("/")


def _count_common_trailing_parts(path1: str, path2: str) -> int:
    part_pairs = zip(reversed(_split_path(path1)), reversed(_split_path(path2)), strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], part_pairs)))


class _ImageMatcher:
    """Finds the image of a split that a path in detections.json refers to."""

    def __init__(self, annotations: Sequence[Annotation]) -> None:
        self._annotations = annotations
        self._index_by_real_path = {}
        self._indices_by_stem = defaultdict(list)
        for index, annotation in enumerate(annotations):
            if annotation.image_path:
                self._index_by_real_path[os.path.realpath(annotation.image_path)] = index
            self._indices_by_stem[_split_path(self._get_path(index))[-1]].append(index)

    def _get_path(self, index: int) -> str:
        annotation = self._annotations[index]
        return str(annotation.image_path or annotation.id)

    def find_image_index(self, path: str) -> int | None:
        """Return the index of the file `path` or of a same-named copy. A missing `path` is matched by name."""
        candidates = self._indices_by_stem.get(_split_path(path)[-1], [])
        if os.path.isfile(path):
            if (index := self._index_by_real_path.get(os.path.realpath(path))) is not None:
                return index
            if candidates:
                digest = compute_digest(read_bytes(Path(path), MAX_IMAGE_BYTES))
                candidates = [
                    index
                    for index in candidates
                    if not self._annotations[index].image_path or self._annotations[index].digest == digest
                ]
        part_counts = {index: _count_common_trailing_parts(path, self._get_path(index)) for index in candidates}
        max_part_count = max(part_counts.values(), default=0)
        matches = [index for index in candidates if part_counts[index] == max_part_count]
        if len(matches) > 1:
            raise ValueError(
                f"image '{path}' matches both {self._get_path(matches[0])} and {self._get_path(matches[1])}"
            )
        return matches[0] if matches else None


def _parse_detections(image_index: int, boxes: object, labels: object, scores: object) -> list[Detection]:
    """Validate the fields of one record, and return its detections."""
    if not (isinstance(boxes, list) and isinstance(labels, list) and isinstance(scores, list)):
        raise ValueError("expected lists as boxes, labels and scores")
    if not len(boxes) == len(labels) == len(scores):
        raise ValueError(f"it has {len(boxes)} boxes, {len(labels)} labels and {len(scores)} scores")
    detections = []
    for box, label, score in zip(boxes, labels, scores, strict=True):
        x1, y1, x2, y2 = box = parse_box(box, "a box")
        if x2 < x1 or y2 < y1:
            raise ValueError(f"expected corners x1, y1, x2, y2 with a non-negative width and height, got {box}")
        detections.append(Detection(image_index, parse_class_name(label), box, parse_finite_number(score, "a score")))
    return detections


def _undo_exif_orientation(detections: Sequence[Detection], annotation: Annotation) -> list[Detection]:
    """Map `detections` from the oriented image to the stored pixels, to which the boxes of `annotation` refer."""
    assert annotation.image_path and annotation.size
    with open_image_file(annotation.image_path) as file:
        orientation = file.read_orientation()
    width, height = annotation.size
    stored_detections = []
    for detection in detections:
        x1, y1, x2, y2 = detection.box
        if orientation in (5, 6, 7, 8):  # transpose
            x1, y1, x2, y2 = y1, x1, y2, x2
        if orientation in (2, 3, 7, 8):  # flip horizontally
            x1, x2 = width - x2, width - x1
        if orientation in (3, 4, 6, 7):  # flip vertically
            y1, y2 = height - y2, height - y1
        stored_detections.append(detection._replace(box=(x1, y1, x2, y2)))
    return stored_detections


def parse_predict_results(
    path: Path,
    records: Sequence[Any],
    annotations: Sequence[Annotation],
    excluded_image_ids: Collection[str],
    dataset_directories: Sequence[str],
) -> list[Detection]:
    """Validate a detections.json, and return its detections.

    Args:
        path: the file, for error messages.
        records: its content.
        annotations: the evaluated images, in split order.
        excluded_image_ids: the images beyond `--test_num`, and the training images. Their records are skipped.
        dataset_directories: the records of other images below these are skipped too, since they are other splits.
    """
    matcher = _ImageMatcher(annotations)
    excluded_stems = set(map(get_basename, excluded_image_ids))
    dataset_roots = [Path(directory).expanduser().resolve() for directory in dataset_directories]
    paths_by_image_index: dict[int, str] = {}
    detections = []
    for record_index, record in enumerate(records):
        with locate_errors(path, record_index):
            image_path, boxes, labels, scores = get_fields(record, "image", "boxes", "labels", "scores")
            if not isinstance(image_path, str):
                raise ValueError(f"expected a path as image, got {image_path!r:.80}")
            image_index = matcher.find_image_index(image_path)
            if image_index is None:
                directory = Path(image_path).parent.resolve()
                is_in_dataset = os.path.isfile(image_path) and any(map(directory.is_relative_to, dataset_roots))
                if is_in_dataset or _split_path(image_path)[-1] in excluded_stems:
                    continue
                raise ValueError(f"image '{image_path}' is not in the split; check --test_split")
            if image_index in paths_by_image_index:
                raise ValueError(
                    f"'{paths_by_image_index[image_index]}' and '{image_path}' both match the image "
                    f"'{annotations[image_index].id}'; run `predict` on the split's images only"
                )
            paths_by_image_index[image_index] = image_path
            image_detections = _parse_detections(image_index, boxes, labels, scores)
        if not annotations[image_index].apply_exif_orientation:
            image_detections = _undo_exif_orientation(image_detections, annotations[image_index])
        detections += image_detections

    if not paths_by_image_index:
        raise InputError(f"{path}: none of its {len(records):,} image(s) is in the split; check --test_split")
    if skipped_count := len(records) - len(paths_by_image_index):
        logger.info(f"{path}: skipped {skipped_count:,} image(s) of the dataset that are not evaluated")
    missing_ids = [annotation.id for index, annotation in enumerate(annotations) if index not in paths_by_image_index]
    if missing_ids:
        logger.warning(
            f"{path} lacks {len(missing_ids):,} image(s) of the split, first '{missing_ids[0]}'; "
            "their objects count as missed"
        )
    min_score = min((detection.score for detection in detections), default=0)
    if min_score >= HIGH_SCORE_THRESH:
        logger.warning(
            f"{path} has no score below {min_score:g}, and AP is lower without the low-scoring detections; "
            f"run `predict` with --score_thresh={InferenceConfig.score_thresh:g}"
        )
    return detections
