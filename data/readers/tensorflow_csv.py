"""The CSV format of TensorFlow's object detection tutorials: one file per split, and one row per object."""

import csv
import io
import re
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ...options import InputError
from .file_index import FileIndex, get_image_key, normalize_path_text, read_text
from .records import (
    AnnotatedObject,
    DatasetIndex,
    ImageRecord,
    RawAnnotation,
    ReadOptions,
    parse_bool,
    parse_declared_size,
    parse_number,
    parse_objects,
)
from .split_files import add_listed_splits
from .split_names import find_split_word

MAX_CSV_BYTES = 2**30
HEADER_BYTES = 2**14  # A title or Excel's `sep=` line may precede the header.
DELIMITERS = ",;\t|"
COORDINATE_COLUMNS = ("xmin", "ymin", "xmax", "ymax")
REQUIRED_COLUMNS = ("filename", "class", *COORDINATE_COLUMNS)
# The keys are lowercase, without separators.
COLUMN_ALIASES = {
    **dict.fromkeys(["file", "filepath", "path", "image", "imagename", "imagepath", "imageid"], "filename"),
    **dict.fromkeys(["label", "classname", "labelname", "category"], "class"),
    **dict.fromkeys(["set", "subset"], "split"),
    **dict(zip(["x1", "y1", "x2", "y2"], COORDINATE_COLUMNS, strict=True)),
}

type Row = dict[str, str]  # by column name


class _Header(NamedTuple):
    line_count: int  # up to and including the header
    delimiter: str
    columns: list[str]


def _parse_column_names(line: str, delimiter: str) -> list[str]:
    """Return the column names in the header `line`. An alias is resolved unless its standard name is present too."""
    names = [re.sub(r"[\W_]", "", cell.lower()) for cell in line.split(delimiter)]
    return [name if COLUMN_ALIASES.get(name) in names else COLUMN_ALIASES.get(name, name) for name in names]


def _find_header(path: Path) -> _Header | None:
    """Return the header of the file at `path`, or None if it has no line with the coordinate columns."""
    try:
        with path.open("rb") as file:
            lines = file.read(HEADER_BYTES).splitlines()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    for line_number, line in enumerate(lines, 1):
        for delimiter in DELIMITERS:
            columns = _parse_column_names(line.decode(errors="ignore"), delimiter)
            if set(COORDINATE_COLUMNS) <= set(columns):
                return _Header(line_number, delimiter, columns)
    return None


def _read_rows(path: Path, header: _Header) -> dict[str, dict[int, Row]]:
    """Return the rows of the CSV file at `path`, by image file name and by line number."""
    text = io.StringIO(read_text(path, MAX_CSV_BYTES), newline="")
    for name in REQUIRED_COLUMNS:
        if (count := header.columns.count(name)) != 1:
            raise InputError(f"{path}: the CSV header has {count} columns for '{name}'; expected 1")
    for _ in range(header.line_count):
        text.readline()
    reader = csv.reader(text, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    rows_by_image: dict[str, dict[int, Row]] = defaultdict(dict)
    try:
        for cells in reader:
            row = dict(zip(header.columns, map(str.strip, cells), strict=False))
            if any(cell.strip() for cell in cells[len(header.columns) :]):
                raise csv.Error(f"it has {len(cells)} values, and the header has {len(header.columns)}")
            if any(row.values()) and not row.get("filename"):
                raise csv.Error("it has no filename")
            if any(row.values()):
                rows_by_image[normalize_path_text(row["filename"])][header.line_count + reader.line_num] = row
    except csv.Error as error:
        raise InputError(f"{path}: line {header.line_count + reader.line_num}: {error}") from None
    return rows_by_image


def _parse_coordinate(row: Row, column: str, delimiter: str) -> float:
    """Return the number in `column` of `row`, which may have a decimal comma.

    Spreadsheets that write the `delimiter` ";" group thousands with a point, and all others with a comma.
    """
    text = row.get(column, "")
    if re.fullmatch(r"[1-9]\d?\.\d{3}" if delimiter == ";" else r"[1-9]\d?,\d{3}", text):
        raise ValueError(f"{column} is {text!r}, which is ambiguous; save it without a thousands separator")
    return parse_number(text.replace(",", "."), column)


def _parse_object(row: Row, delimiter: str) -> AnnotatedObject:
    x1, y1, x2, y2 = (_parse_coordinate(row, column, delimiter) for column in COORDINATE_COLUMNS)
    if max(x1, y1, x2, y2) <= 1 and x1 < x2 and y1 < y2:
        raise ValueError("its coordinates appear to be fractions of the image size; expected pixels")
    box = x1 - 1, y1 - 1, x2 - 1, y2 - 1  # The file is made from VOC XML, so its coordinates are 1-based.
    return AnnotatedObject(row.get("class", ""), box, parse_bool(row.get("difficult"), "difficult"))


def _parse_image_rows(path: Path, rows: dict[int, Row], delimiter: str) -> RawAnnotation:
    """Parse the `rows` of one image. A row without a class and coordinates denotes a background image."""
    parsers = (
        (f"line {line_number}", partial(_parse_object, row, delimiter))
        for line_number, row in rows.items()
        if any(row.get(column) for column in ("class", *COORDINATE_COLUMNS))
    )
    first_row = next(iter(rows.values()))
    size = parse_declared_size(first_row.get("width"), first_row.get("height"))
    return RawAnnotation(parse_objects(path, parsers), size)


def _contains_predictions(path: Path, header: _Header) -> bool:
    """Return whether the file at `path` with `header` has a detector's results, or is a competition's template."""
    return not {"score", "confidence"}.isdisjoint(header.columns) or "submission" in path.stem.lower()


def index_csv_dataset(file_index: FileIndex, options: ReadOptions) -> DatasetIndex | None:
    """Index the CSV files of boxes in `file_index`. Return None if there are none."""
    dataset = DatasetIndex(file_index.root, [], has_multi_image_files=True)
    records_by_split = defaultdict(list)  # by the `split` column
    for file in file_index.find_by_suffix(".csv", ".tsv"):
        path = file_index.root / file
        header = _find_header(path)
        if header is None:
            continue
        if options.label_format == "auto" and _contains_predictions(path, header):
            dataset.warnings.append(f"{path}: it appears to contain predictions, so only --label_format=csv reads it")
            continue
        split = get_image_key(file).split or find_split_word(path.stem)
        for file_name, rows in _read_rows(path, header).items():
            image_paths = file_index.find_named_images(file_name, file, split)
            read_annotation = partial(_parse_image_rows, path, rows, header.delimiter)
            record = ImageRecord(get_image_key(file_name).id, path, image_paths, read_annotation, split)
            dataset.records.append(record)
            if column_split := find_split_word(next(iter(rows.values())).get("split", "")):
                records_by_split[column_split].append(record)
    if not dataset.records and dataset.warnings:
        raise InputError(dataset.warnings[0])
    if not dataset.records:
        return None
    add_listed_splits(dataset, file_index, options.split_rule)
    dataset.explicit_splits |= {split: records.copy for split, records in records_by_split.items()}
    dataset.warn_of_unannotated_images(file_index.images, "with no CSV row")
    return dataset
