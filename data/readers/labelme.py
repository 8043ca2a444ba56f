"""The LabelMe format: one JSON file per image, as LabelMe and X-AnyLabeling write it."""

import json
import math
from functools import partial
from pathlib import Path
from typing import Any

from ...options import InputError
from .coco import MAX_JSON_BYTES
from .file_index import FileIndex, get_image_key, read_bytes
from .records import (
    AnnotatedObject,
    DatasetIndex,
    ImageRecord,
    RawAnnotation,
    ReadOptions,
    get_bounding_box,
    parse_bool,
    parse_declared_size,
    parse_number,
    parse_objects,
)
from .split_files import add_listed_splits

SHAPE_TYPES_WITHOUT_AREA = ("point", "points", "line", "linestrip")
HEADER_BYTES = 2**16  # "shapes" precedes the embedded image, unless the keys are sorted.


def _parse_shape(shape: dict[str, Any]) -> AnnotatedObject:
    """Return the box that encloses `shape`. A circle has two points: its center, and one on its circumference."""
    points = shape.get("points")
    is_valid = isinstance(points, list) and all(isinstance(point, list) and len(point) == 2 for point in points)
    if not is_valid or not points or len(points) < 2:
        raise ValueError("its points are not a list of at least 2 pairs of x and y")
    x_values = [parse_number(x, "an x of its points") for x, _ in points]
    y_values = [parse_number(y, "a y of its points") for _, y in points]
    if shape.get("shape_type") == "circle":
        radius = math.hypot(x_values[1] - x_values[0], y_values[1] - y_values[0])
        x_values = [x_values[0] - radius, x_values[0] + radius]
        y_values = [y_values[0] - radius, y_values[0] + radius]
    label = shape.get("label")
    difficult = parse_bool(shape.get("difficult"), "difficult")
    return AnnotatedObject("" if label is None else str(label), get_bounding_box(x_values, y_values), difficult)


def _read_annotation(path: Path) -> RawAnnotation:
    try:
        content = json.loads(read_bytes(path, MAX_JSON_BYTES))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: the JSON is truncated or malformed: {error}") from None
    shapes = content.get("shapes") if isinstance(content, dict) else None
    if not isinstance(shapes, list) or not all(isinstance(shape, dict) for shape in shapes):
        raise InputError(f"{path}: it is not LabelMe JSON: 'shapes' is not a list of objects")
    parsers = [
        (f"shape {number}", partial(_parse_shape, shape))
        for number, shape in enumerate(shapes, 1)
        if shape.get("shape_type") not in SHAPE_TYPES_WITHOUT_AREA
    ]
    warning = "LabelMe's points and lines have no box, and are skipped" if len(parsers) < len(shapes) else None
    size = parse_declared_size(content.get("imageWidth"), content.get("imageHeight"))
    return RawAnnotation(parse_objects(path, parsers), size, warning=warning)


def _has_labelme_keys(path: Path) -> bool:
    """Return whether the start of the file at `path` has one of LabelMe's keys. An unreadable file has none."""
    try:
        with path.open("rb") as file:
            header = file.read(HEADER_BYTES).replace(b"\0", b"")  # UTF-16 has a zero byte in each ASCII character.
    except OSError:
        return False
    return b'"shapes"' in header or b'"imageData"' in header


def index_labelme_dataset(file_index: FileIndex, options: ReadOptions) -> DatasetIndex | None:
    """Index the LabelMe files in `file_index`. Return None if there are none.

    Annotations are matched to images by path, because `imagePath` becomes wrong when files are moved.
    """
    root = file_index.root
    files = file_index.find_by_suffix(".json")
    labelme_files = {file for file in files if _has_labelme_keys(root / file)}
    if not labelme_files:
        return None
    dataset = DatasetIndex(root, [])
    for file in files:
        key = get_image_key(file)
        image_paths = [root / image for image in file_index.find_matching_images(key)]
        if image_paths or file in labelme_files:  # An image's JSON file without the keys is reported when it is read.
            path = root / file
            dataset.records.append(ImageRecord(key.id, path, image_paths, partial(_read_annotation, path), key.split))
    add_listed_splits(dataset, file_index, options.split_rule)
    dataset.warn_of_unannotated_images(file_index.images, "with no LabelMe file")
    return dataset
