"""The COCO format: one JSON file per split."""

import json
import math
import re
from collections import Counter, defaultdict
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ...options import InputError
from ..annotation import COCOIds
from .file_index import FileIndex, get_basename, get_image_key, normalize_path_text, read_bytes
from .records import (
    AnnotatedObject,
    DatasetIndex,
    ImageRecord,
    RawAnnotation,
    ReadOptions,
    enclose_rotated_box,
    make_invalid_record,
    parse_bool,
    parse_declared_size,
    parse_number,
    parse_objects,
)
from .split_files import add_listed_splits
from .split_names import find_split_word, parse_split_name, split_words

MAX_JSON_BYTES = 2**30
_OTHER_TASK_PREFIXES = ("captions_", "person_keypoints_", "panoptic_", "stuff_")
_OTHER_TASK_KEYS = ("caption", "segments_info")
_COCO_KEY_PATTERN = re.compile(rb'"(images|annotations|categories)"\s*:\s*\[')

type JSONObject = dict[str, Any]


class _COCOFile(NamedTuple):
    path: Path
    names_by_id: dict[int | str, str]  # by category id, with its JSON type
    names_by_id_text: dict[str, str]  # An annotation may write the id as a number or as a string.
    apply_rotation: bool


def _parse_object(annotation: JSONObject, file: _COCOFile) -> AnnotatedObject:
    category_id = str(annotation.get("category_id"))
    if category_id not in file.names_by_id_text:
        raise ValueError(f"its category_id {category_id} is not in 'categories'")
    bbox = annotation.get("bbox")
    if not isinstance(bbox, list) or len(bbox) != 4:
        raise ValueError("its bbox is not a list of x, y, width and height")
    x, y, width, height = (parse_number(value, "a value of its bbox") for value in bbox)
    box = x, y, x + width, y + height
    attributes = annotation.get("attributes")
    if file.apply_rotation and isinstance(attributes, dict):
        box = enclose_rotated_box(box, attributes.get("rotation"))
    is_crowd = parse_bool(annotation.get("iscrowd"), "iscrowd")
    area = annotation.get("area")
    area = area if isinstance(area, int | float) and area > 0 else math.nan
    return AnnotatedObject(file.names_by_id_text[category_id], box, difficult=is_crowd, is_crowd=is_crowd, area=area)


def _parse_image_annotations(file: _COCOFile, image: JSONObject, annotations: list[JSONObject]) -> RawAnnotation:
    parsers = (
        (f"annotation {annotation.get('id')}", partial(_parse_object, annotation, file)) for annotation in annotations
    )
    objects = parse_objects(f"{file.path}: {image['file_name']}", parsers)
    size = parse_declared_size(image.get("width"), image.get("height"))
    return RawAnnotation(objects, size, coco_ids=COCOIds(image["id"], file.names_by_id))


def _parse_categories(path: Path, categories: list[JSONObject], options: ReadOptions) -> _COCOFile:
    for category_id, count in Counter(str(category["id"]) for category in categories).items():
        if count > 1 and not options.use_format_1_labels:
            raise InputError(f"{path}: {count} categories have the id {category_id}")
    names_by_id = {category["id"]: " ".join(str(category["name"] or "").split()) for category in categories}
    names_by_id_text = {str(category_id): name for category_id, name in names_by_id.items()}
    return _COCOFile(path, names_by_id, names_by_id_text, apply_rotation=not options.use_format_1_labels)


def _get_file_split(file: str, options: ReadOptions) -> str | None:
    """Return the split of the JSON `file`, which restricts the directories in which its images are searched."""
    stem = Path(file).stem
    if directory_split := get_image_key(file).split:
        return directory_split
    if options.split_rule.is_format_1:
        words = re.split(r"[\W_]+", stem)
        return parse_split_name(words[-1]) or parse_split_name(words[0])
    return find_split_word(stem)


def _build_records(file_index: FileIndex, file: str, content: JSONObject, options: ReadOptions) -> list[ImageRecord]:
    """Return one record per image in `content`, the parsed JSON `file`, and an invalid record per inconsistent id."""
    path = file_index.root / file
    split = _get_file_split(file, options)
    coco_file = _parse_categories(path, content["categories"], options)
    annotations_by_image_id = defaultdict(list)
    for annotation in content["annotations"]:
        annotations_by_image_id[str(annotation["image_id"])].append(annotation)
    id_counts = Counter(str(image["id"]) for image in content["images"])

    records = []
    for image in content["images"]:
        file_name = normalize_path_text(image["file_name"])
        image_paths = file_index.find_named_images(file_name, file, split)
        annotations = annotations_by_image_id[str(image["id"])]
        read_annotation = partial(_parse_image_annotations, coco_file, image, annotations)
        records.append(ImageRecord(get_image_key(file_name).id, path, image_paths, read_annotation))
    for image_id, count in id_counts.items():
        if count > 1:
            records.append(make_invalid_record(image_id, path, f"{path}: {count} images have the id {image_id}"))
    for image_id in annotations_by_image_id:
        if image_id not in id_counts:
            records.append(make_invalid_record(image_id, path, f"{path}: image_id {image_id} is not in 'images'"))
    for record in records:
        record.split = split
    return records


def _is_detection_content(content: object) -> bool:
    """Return whether the parsed JSON `content` is a COCO file of boxes, and not one of captions or of segments."""
    if not (isinstance(content, dict) and "images" in content and "annotations" in content):
        return False
    annotations = content["annotations"]
    first_annotation = annotations[0] if isinstance(annotations, list) and annotations else None
    if not isinstance(first_annotation, dict) or "bbox" in first_annotation:
        return True
    return first_annotation.keys().isdisjoint(_OTHER_TASK_KEYS)


def _read_detection_file(path: Path) -> JSONObject | None:
    """Return the content of the JSON file at `path`, or None if it is not a COCO detection file."""
    data = read_bytes(path, MAX_JSON_BYTES)
    try:
        content = json.loads(data)
    except (ValueError, RecursionError) as error:
        if isinstance(error, json.JSONDecodeError) and error.msg == "Extra data":  # JSON Lines, such as a log
            is_related = _is_detection_content(json.loads(error.doc[: error.pos]))
        else:
            has_related_name = find_split_word(path.stem) or "annot" in path.name
            is_related = bool(
                _COCO_KEY_PATTERN.search(data) or (has_related_name and "log" not in split_words(path.stem))
            )
        if is_related:
            raise InputError(f"{path}: the JSON is truncated or malformed: {error}") from None
        return None
    return content if _is_detection_content(content) else None


def _read_records(file_index: FileIndex, files: list[str], options: ReadOptions) -> list[ImageRecord]:
    """Return the records of those JSON `files` that are COCO detection files."""
    records = []
    for file in files:
        path = file_index.root / file
        try:
            if content := _read_detection_file(path):
                records += _build_records(file_index, file, content, options)
        except KeyError as error:
            raise InputError(f"{path}: it is not COCO JSON: the key {error} is missing") from None
        except (TypeError, AttributeError):
            raise InputError(f"{path}: it is not COCO JSON: a value has the wrong type") from None
    return records


def _is_other_task_file(file: str, files: list[str]) -> bool:
    """Return whether `file` has another COCO task's prefix, and `files` has the detection file of its split."""
    name = get_basename(file)
    prefix = next((prefix for prefix in _OTHER_TASK_PREFIXES if name.startswith(prefix)), None)
    return prefix is not None and any(
        other.endswith(name.removeprefix(prefix)) and not get_basename(other).startswith(_OTHER_TASK_PREFIXES)
        for other in files
    )


def index_coco_dataset(file_index: FileIndex, options: ReadOptions) -> DatasetIndex | None:
    """Index the COCO detection files in `file_index`. Return None if there are none.

    A file of another COCO task, such as panoptic_val2017.json beside instances_val2017.json, is not read.
    """
    all_files = file_index.find_by_suffix(".json")
    files = [file for file in all_files if not _is_other_task_file(file, all_files)]
    dataset = DatasetIndex(file_index.root, _read_records(file_index, files, options), has_multi_image_files=True)
    if not dataset.records:
        return None
    add_listed_splits(dataset, file_index, options.split_rule)
    dataset.warn_of_unannotated_images(file_index.images, "in no COCO file")
    return dataset
