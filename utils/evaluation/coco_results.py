"""COCO results: a JSON list with the `image_id`, `category_id`, `bbox` and `score` of each detection."""

import logging
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from ...data.annotation import Annotation
from ..files import encode_json, open_atomic
from .boxes import BoxTable
from .coco_ids import COCOId, COCOIdMapping
from .json_records import Detection, get_fields, locate_errors, parse_box, parse_class_name, parse_finite_number
from .result_files import normalize_image_id

logger = logging.getLogger(__name__)

COCO_RESULTS_FILE_NAME = "coco_results.json"
CONFLICT_DESCRIPTION = "the split combines annotation files whose COCO ids conflict, so images are identified by name"


def write_coco_results(
    output_directory: Path, detections: BoxTable, annotations: Sequence[Annotation], class_names: Sequence[str]
) -> None:
    """Write `detections`, whose image indices and labels index `annotations` and `class_names`."""
    mapping = COCOIdMapping(annotations)
    if mapping.has_conflicting_ids:
        logger.warning(f"{COCO_RESULTS_FILE_NAME}: {CONFLICT_DESCRIPTION}, and classes are numbered from 1")
    category_ids = mapping.get_category_ids(class_names)
    if omitted_names := [
        name for name, category_id in zip(class_names, category_ids, strict=True) if category_id is None
    ]:
        logger.warning(f"{COCO_RESULTS_FILE_NAME} omits the classes without a category id: {', '.join(omitted_names)}")

    columns = detections.image_indices, detections.labels, detections.boxes, detections.scores
    with open_atomic(output_directory / COCO_RESULTS_FILE_NAME) as file:
        file.write(b"[")
        separator = b"\n"
        for image_index, label, (x1, y1, x2, y2), score in zip(*(column.tolist() for column in columns), strict=True):
            if category_ids[label] is None:
                continue
            record = {
                "image_id": mapping.image_ids[image_index],
                "category_id": category_ids[label],
                # VOC's inclusive corners allow a size of -1, which COCO does not.
                "bbox": [round(value, 4) for value in (x1, y1, max(x2 - x1, 0), max(y2 - y1, 0))],
                "score": round(score, 9),
                "category_name": class_names[label],
            }
            file.write(separator + encode_json(record))
            separator = b",\n"
        file.write(b"\n]\n")


def _parse_id(value: Any, key: str) -> COCOId:
    """Return the JSON `value` of `key`. Detectors that convert from arrays write integers as floats."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if type(value) not in (int, str):
        raise ValueError(f"expected an integer or a string as {key}, got {value!r:.80}")
    return value


class _CategoryResolver:
    """Finds the class of a record: by its `category_name` if that is usable, and otherwise by its `category_id`."""

    def __init__(self, dataset_categories: Mapping[COCOId, str] | None, class_names: Sequence[str]) -> None:
        """Use `dataset_categories`, the names by id of a COCO dataset, or else number `class_names` from 1."""
        self._has_dataset_ids = dataset_categories is not None
        entries = enumerate(class_names, 1) if dataset_categories is None else dataset_categories.items()
        self._name_by_id = {str(category_id): name for category_id, name in entries}
        self._known_names = {name.casefold() for name in self._name_by_id.values()}

    def get_class_name(self, category_id: COCOId, category_name: object) -> str:
        """Return the normalized class name, or raise `ValueError`. `category_name` is None if the record has none."""
        if isinstance(category_name, str) and (
            not self._has_dataset_ids or category_name.casefold() in self._known_names
        ):
            return parse_class_name(category_name)
        if str(category_id) in self._name_by_id:
            return parse_class_name(self._name_by_id[str(category_id)])
        if self._has_dataset_ids:
            raise ValueError(f"category_id {category_id!r} is not in the dataset's 'categories'")
        if self._name_by_id:
            raise ValueError(
                f"category_id {category_id!r} is not in 1..{len(self._name_by_id)}, the positions in --classes"
            )
        raise ValueError(
            f"category_id {category_id!r} is ambiguous, because the dataset has no COCO categories; "
            "pass --classes with the names of the ids 1, 2, 3 and so on"
        )


def parse_coco_results(
    path: Path,
    records: Sequence[Any],
    annotations: Sequence[Annotation],
    excluded_image_ids: Collection[str],
    class_names: Sequence[str],
) -> list[Detection]:
    """Validate COCO results, and return their detections.

    Args:
        path: the file, for error messages.
        records: its content.
        annotations: the evaluated images, in split order.
        excluded_image_ids: the images beyond `--test_num`, and the training images. Their records are skipped.
        class_names: the value of `--classes`. For a dataset without categories, it defines the category ids.
    """
    mapping = COCOIdMapping(annotations)
    resolver = _CategoryResolver(mapping.category_names, class_names)
    excluded_numbers = {name.lstrip("0") or "0" for name in excluded_image_ids}
    skipped_ids = set()

    def check_image_is_excluded(image_id: COCOId) -> None:
        if mapping.category_names is not None:
            # The annotations of excluded images are not read, so only the number of their ids is known.
            skipped_ids.add(image_id)
            is_excluded = len(skipped_ids) <= len(excluded_image_ids)
        elif isinstance(image_id, int):
            is_excluded = str(image_id) in excluded_numbers
        else:
            is_excluded = normalize_image_id(image_id) in excluded_image_ids
        if not is_excluded:
            advice = CONFLICT_DESCRIPTION if mapping.has_conflicting_ids else "check --test_split"
            raise ValueError(f"image_id {image_id!r} is not in the split; {advice}")

    detections = []
    for record_index, record in enumerate(records):
        with locate_errors(path, record_index):
            image_id, category_id, bbox, score = get_fields(record, "image_id", "category_id", "bbox", "score")
            image_id = _parse_id(image_id, "image_id")
            x, y, width, height = parse_box(bbox, "bbox")
            if width < 0 or height < 0:
                raise ValueError(f"expected a bbox of x, y and a non-negative width and height, got {bbox}")
            score = parse_finite_number(score, "score")
            image_index = mapping.find_image_index(image_id)
            if image_index is None:
                check_image_is_excluded(image_id)
                continue
            class_name = resolver.get_class_name(_parse_id(category_id, "category_id"), record.get("category_name"))
            detections.append(Detection(image_index, class_name, (x, y, x + width, y + height), score))
    return detections
