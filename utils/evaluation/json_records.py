"""Parsing that the JSON formats of detections share. The field parsers raise `ValueError`, without a location."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from ...data.classes import normalize_class_name
from ...data.readers.file_index import read_bytes
from ...options import InputError
from .result_files import MAX_RESULT_FILE_BYTES


class Detection(NamedTuple):
    """One detection of a JSON file."""

    image_index: int  # in the split
    class_name: str
    box: Sequence[float]  # x1, y1, x2, y2 in zero-based pixels
    score: float


def read_records(path: Path) -> list[Any]:
    """Return the JSON list in the file at `path`."""
    try:
        records = json.loads(read_bytes(path, MAX_RESULT_FILE_BYTES))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: the JSON is truncated or malformed: {error}") from None
    if not isinstance(records, list):
        raise InputError(f"{path}: expected a JSON list, as in COCO results and in the detections.json of `predict`")
    return records


@contextmanager
def locate_errors(path: Path, record_index: int) -> Iterator[None]:
    """Convert a `ValueError` to an `InputError` that names the record at `record_index` of the file `path`."""
    try:
        yield
    except ValueError as error:
        raise InputError(f"{path}: record {record_index + 1}: {error}") from None


def get_fields(record: object, *keys: str) -> list[Any]:
    """Return the values of `keys` in the JSON object `record`."""
    if not isinstance(record, dict):
        raise ValueError(f"expected an object with the keys {', '.join(keys)}, got {record!r:.80}")
    for key in keys:
        if key not in record:
            raise ValueError(f"the key '{key}' is missing")
    return [record[key] for key in keys]


def parse_finite_number(value: Any, description: str) -> float:
    """Return the JSON number `value`. The error message names it as `description`."""
    with suppress(OverflowError):
        if type(value) in (int, float) and math.isfinite(value):
            return float(value)
    raise ValueError(f"expected a finite number as {description}, got {value!r:.80}")


def parse_box(value: object, description: str) -> list[float]:
    """Return the JSON list `value` of four numbers. The error message names it as `description`."""
    if not isinstance(value, list) or len(value) != 4:
        raise ValueError(f"expected a list of 4 numbers as {description}, got {value!r:.80}")
    return [parse_finite_number(number, f"a value of {description}") for number in value]


def parse_class_name(value: object) -> str:
    """Return the JSON string `value` as a normalized class name."""
    if not isinstance(value, str):
        raise ValueError(f"expected a class name, got {value!r:.80}")
    return normalize_class_name(value)
