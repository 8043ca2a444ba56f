"""The types that readers return, and their common parsing functions. Annotations are parsed lazily, on first use."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from ...options import InputError
from ..annotation import COCOIds
from ..classes import normalize_class_name

MAX_BOXES_PER_IMAGE = 10_000
MAX_COORDINATE = 1e9
MAX_LISTED_NAMES = 10

_TRUE_STRINGS = ("1", "1.0", "true", "yes")
_FALSE_STRINGS = ("", "0", "0.0", "false", "no", "unspecified", "none")


type Box = tuple[float, float, float, float]  # x1, y1, x2, y2, 0-based


class SplitRule(StrEnum):
    """How a dataset is divided into splits. A checkpoint stores the value, so that its splits never change."""

    CONTENT = "content"  # The hold-out depends on the images' content.
    ID = "id"  # The hold-out depends on the images' ids, to fine-tune a format 1 run on the same dataset.
    FORMAT_1 = "format_1"  # as ID, and only standard names and split files assign an image to a split
    FORMAT_1_NESTED = "format_1_nested"  # as FORMAT_1, for a run that began when its dataset had no sibling directory

    @property
    def is_format_1(self) -> bool:
        return self in (SplitRule.FORMAT_1, SplitRule.FORMAT_1_NESTED)


@dataclass(frozen=True)
class ReadOptions:
    """The options of the readers."""

    label_format: str = "auto"
    classes: tuple[str, ...] = ()  # names for YOLO's class indices, if the dataset has none
    split_rule: SplitRule = SplitRule.CONTENT
    use_format_1_labels: bool = False  # Keep duplicate YOLO rows and ignore `rotation`, to resume a format 1 run.
    yaml_path: Path | None = None  # the data.yaml that was given as --voc_data_dir


class AnnotatedObject(NamedTuple):
    """One ground-truth object."""

    class_name: str
    box: Box
    difficult: bool = False  # Training and evaluation ignore it.
    is_crowd: bool = False  # a region of many objects, which is also `difficult`
    area: float = math.nan  # COCO's segmentation area in pixels, or NaN if the file has none


class RawAnnotation(NamedTuple):
    """The annotation of one image, before it is validated against the image file."""

    objects: list[AnnotatedObject]
    size: tuple[int, int] | None = None  # (width, height), if the annotation file declares it
    is_normalized: bool = False  # whether the coordinates are fractions of the image size
    coco_ids: COCOIds | None = None
    warning: str | None = None  # It does not name the file, so that the same warning for many files is logged once.


@dataclass(eq=False, slots=True)
class ImageRecord:
    """One image of a dataset, with a function that parses its annotation."""

    id: str
    source: Path  # the annotation file
    image_paths: list[Path]  # exactly one in a valid dataset
    read_annotation: Callable[[], RawAnnotation]  # raises InputError, with one line per error
    split: str | None = None  # inferred from the directory or file name

    @property
    def has_annotation_file(self) -> bool:
        """False for a YOLO image without a text file, which is its own `source`."""
        return self.source not in self.image_paths

    def try_read_class_names(self) -> list[str] | None:
        """Return the class names of the objects, or None if the annotation is invalid. Validation reports that."""
        try:
            return [instance.class_name for instance in self.read_annotation().objects]
        except InputError:
            return None


type SplitLoader = Callable[[], list[ImageRecord]]  # The loader of an existing list is its bound method `records.copy`.


@dataclass
class DatasetIndex:
    """The image records and the splits of one dataset."""

    root: Path
    records: list[ImageRecord]
    explicit_splits: dict[str, SplitLoader] = field(default_factory=dict)  # defined by a split file or data.yaml
    warnings: list[str] = field(default_factory=list)
    metadata_paths: list[Path] = field(default_factory=list)  # such as data.yaml or classes.txt
    has_multi_image_files: bool = False  # whether an annotation file describes many images, so its name may be a split
    trains_on_unlisted: bool = True  # whether annotated images in no split belong to the default training split

    @property
    def has_splits(self) -> bool:
        """Whether a split file, data.yaml or the path of a record defines a split."""
        return bool(self.explicit_splits) or any(record.split for record in self.records)

    def warn_of_unannotated_images(self, images: Iterable[str], cause: str) -> None:
        """Add a warning about those `images`, paths relative to `root`, that have no record because of `cause`."""
        annotated_paths = {path for record in self.records for path in record.image_paths}
        paths = [path for image in images if (path := self.root / image) not in annotated_paths]
        if paths:
            self.warnings.append(f"{len(paths)} image(s) {cause} are skipped, such as {paths[0]}")


def format_names(names: Sequence[object]) -> str:
    """Return the first `MAX_LISTED_NAMES` of `names`, for a message."""
    text = ", ".join(map(str, names[:MAX_LISTED_NAMES]))
    return f"{text}, ..." if len(names) > MAX_LISTED_NAMES else text


def make_invalid_record(image_id: str, source: Path, message: str) -> ImageRecord:
    """Return a record that raises InputError with `message` when its annotation is read."""

    def raise_error() -> RawAnnotation:
        raise InputError(message)

    return ImageRecord(image_id, source, [], raise_error)


def parse_number(value: object, field_name: str) -> float:
    """Return `value` as a float. Raise a ValueError that names `field_name` if it is not a number or out of range."""
    try:
        number = float(str(value))
    except ValueError:
        number = math.nan
    if math.isnan(number) or abs(number) >= MAX_COORDINATE:
        text = str(value or "").strip()
        raise ValueError(f"{field_name} is {text[:40]!r}, which is not a valid coordinate")
    return number


def parse_bool(value: object, field_name: str) -> bool:
    """Return `value` as a bool; a missing value is false. Raise a ValueError that names `field_name` if invalid."""
    text = str(value or "").strip().lower()
    if text not in _TRUE_STRINGS and text not in _FALSE_STRINGS:
        raise ValueError(f"{field_name} is {text[:40]!r}; expected 0 or 1")
    return text in _TRUE_STRINGS


def parse_declared_size(width: object, height: object) -> tuple[int, int] | None:
    """Return (width, height), or None for the zero, empty or non-numeric values that tools write if it is unknown."""
    try:
        size = round(parse_number(width, "width")), round(parse_number(height, "height"))
    except ValueError:
        return None
    return size if min(size) > 0 else None


def get_bounding_box(x_values: Sequence[float], y_values: Sequence[float]) -> Box:
    """Return the smallest box that contains the points with `x_values` and `y_values`."""
    return min(x_values), min(y_values), max(x_values), max(y_values)


def enclose_rotated_box(box: Box, rotation: object) -> Box:
    """Return the box that encloses `box` after a rotation about its center by `rotation` degrees, as CVAT stores it."""
    radians = math.radians(parse_number(rotation or 0, "rotation"))
    x1, y1, x2, y2 = box
    if radians == 0 or x1 > x2 or y1 > y2:  # `parse_objects` reports an inverted box.
        return box
    cosine, sine = abs(math.cos(radians)), abs(math.sin(radians))
    half_width = round(((x2 - x1) * cosine + (y2 - y1) * sine) / 2, 6)
    half_height = round(((x2 - x1) * sine + (y2 - y1) * cosine) / 2, 6)
    center_x, center_y = (x1 + x2) / 2, (y1 + y2) / 2
    return center_x - half_width, center_y - half_height, center_x + half_width, center_y + half_height


def parse_objects(
    source: Path | str, parsers: Iterable[tuple[str, Callable[[], AnnotatedObject]]]
) -> list[AnnotatedObject]:
    """Parse and validate the objects of one image. Raise one InputError with a line per invalid object.

    Args:
        source: the prefix of error messages, which names the annotation file.
        parsers: per object, its location in the file, such as "line 3", and a function that returns the object or
            raises ValueError.
    """
    objects = []
    errors = []
    for index, (location, parse_object) in enumerate(parsers):
        if index == MAX_BOXES_PER_IMAGE:
            raise InputError(f"{source}: it exceeds the limit of {MAX_BOXES_PER_IMAGE:,} boxes per image")
        try:
            instance = parse_object()
            x1, y1, x2, y2 = instance.box
            if x1 > x2:
                raise ValueError("xmin is greater than xmax")
            if y1 > y2:
                raise ValueError("ymin is greater than ymax")
            objects.append(instance._replace(class_name=normalize_class_name(instance.class_name)))
        except ValueError as error:
            errors.append(f"{source}: {location}: {error}")
    if errors:
        raise InputError("\n".join(errors))
    return objects
