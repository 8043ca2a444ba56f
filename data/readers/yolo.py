"""The YOLO format: one text file per image, with one row per object."""

import re
from collections import defaultdict
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path

from ...options import InputError
from .file_index import FileIndex, get_dirname, get_image_key, is_supported_image, read_lines
from .records import (
    AnnotatedObject,
    DatasetIndex,
    ImageRecord,
    RawAnnotation,
    ReadOptions,
    format_names,
    get_bounding_box,
    parse_number,
    parse_objects,
)
from .yolo_metadata import YOLOMetadata, find_class_files, read_yolo_metadata
from .yolo_splits import RecordsByImage, add_yolo_splits

MAX_NORMALIZED_COORDINATE = 1.5  # above 1, because a box may extend beyond the image
EXTRA_COLUMN_WARNING = "YOLO rows have values after the height, which are ignored as a confidence and a track id"
_ROW_PATTERN = re.compile(r"\d+(\.0*)?(\s+[-+.\deE]+){4,}")


def _read_rows(path: Path) -> list[str]:
    """Return the non-empty lines of `path`, or none if it is unreadable. Reading the annotation reports that."""
    with suppress(InputError):
        return list(filter(None, read_lines(path)))
    return []


def _is_yolo_file(path: Path) -> bool:
    rows = _read_rows(path)
    return bool(rows and _ROW_PATTERN.fullmatch(rows[0]))


class _RowParser:
    """Parses the rows of the annotation files `paths`: a class index, and a box or a polygon."""

    def __init__(self, paths: list[Path], metadata: YOLOMetadata, keep_duplicates: bool) -> None:
        self.paths = paths
        self.metadata = metadata
        self.keep_duplicates = keep_duplicates

    @cached_property
    def has_polygons(self) -> bool:
        """Whether some row can only be a polygon. A row of 7 values that ends in an integer can also be a track."""
        rows = (row.split() for path in self.paths for row in _read_rows(path))
        return any(len(fields) > 7 or (len(fields) == 7 and not fields[-1].isdecimal()) for fields in rows)

    def _has_extra_columns(self, fields: list[str]) -> bool:
        """Return whether the row `fields` is a box followed by a confidence, a track id, or both."""
        if self.metadata.has_keypoints:
            return False
        if len(fields) == 6:
            return fields[-1].isdecimal() or 0 <= parse_number(fields[-1], "the confidence") <= 1
        return len(fields) == 7 and fields[-1].isdecimal() and not self.has_polygons

    def _parse_object(self, fields: list[str]) -> AnnotatedObject:
        if self.metadata.has_keypoints or self._has_extra_columns(fields):
            fields = fields[:5]
        is_polygon = len(fields) >= 7 and len(fields) % 2 == 1
        if len(fields) != 5 and not is_polygon:
            raise ValueError(
                f"it has {len(fields)} values; expected class, x, y, width and height, separated by spaces"
            )
        class_index = parse_number(fields[0], "the class")
        coordinates = [parse_number(field, "a value") for field in fields[1:]]
        class_names = self.metadata.class_names
        if class_index not in class_names:
            source = self.metadata.describe_source()
            raise ValueError(f"class {fields[0]} is not among the {len(class_names)} classes in {source}")
        if max(coordinates) > MAX_NORMALIZED_COORDINATE:
            raise ValueError("its coordinates appear to be in pixels; expected fractions of the image size")
        class_name = class_names[int(class_index)]
        if is_polygon:
            return AnnotatedObject(class_name, get_bounding_box(coordinates[::2], coordinates[1::2]))
        x, y, width, height = coordinates
        return AnnotatedObject(class_name, (x - width / 2, y - height / 2, x + width / 2, y + height / 2))

    def read_annotation(self, paths: list[Path]) -> RawAnnotation:
        """Parse the annotation of one image. `paths` are its text files: none for a background image, or one."""
        if not paths:
            return RawAnnotation([], is_normalized=True)
        if len(paths) > 1:
            raise InputError(f"{paths[0]} and {paths[1]} annotate the same image")
        rows = {number: line.split() for number, line in enumerate(read_lines(paths[0]), 1) if line}
        parsers = ((f"line {number}", partial(self._parse_object, fields)) for number, fields in rows.items())
        objects = parse_objects(paths[0], parsers)
        if not self.keep_duplicates:  # As in Ultralytics, a repeated row is one object.
            objects = list({(instance.class_name, instance.box): instance for instance in objects}.values())
        warning = EXTRA_COLUMN_WARNING if any(map(self._has_extra_columns, rows.values())) else None
        return RawAnnotation(objects, is_normalized=True, warning=warning)


def _has_component(file: str, directory_name: str) -> bool:
    return f"/{directory_name}/" in f"/{file.lower()}"


def _match_annotation_files(file_index: FileIndex) -> dict[str, list[str]]:
    """Return the images that each text file matches, which are none for an unrelated file.

    If any file matches an image by its exact key, only exact matches count, so copies in other directories are ignored.
    A converter writes `labels/` and leaves the original format in `annotations/`, so the former takes precedence.
    """
    class_files = set(find_class_files(file_index))
    keys = {file: get_image_key(file) for file in file_index.find_by_suffix(".txt") if file not in class_files}
    converted_keys = {key for file, key in keys.items() if _has_component(file, "labels")}
    keys = {
        file: key
        for file, key in keys.items()
        if _has_component(file, "labels") or not (_has_component(file, "annotations") and key in converted_keys)
    }
    has_exact_match = any(map(file_index.find_images_by_key, keys.values()))
    find_images = file_index.find_images_by_key if has_exact_match else file_index.find_matching_images
    return {file: find_images(key) for file, key in keys.items()}


def index_yolo_dataset(file_index: FileIndex, options: ReadOptions) -> DatasetIndex | None:
    """Index the YOLO annotations in `file_index`. Return None if there are none.

    As in YOLO's own tools, an image without a text file is background, provided its directory has annotated images.
    """
    root = file_index.root
    images_by_file = _match_annotation_files(file_index)
    annotation_paths = [root / file for file, images in images_by_file.items() if images]
    if not annotation_paths:
        return None
    metadata = read_yolo_metadata(file_index, options)
    if metadata is None or metadata.path is None:  # Text files beside images may also be captions.
        if not any(map(_is_yolo_file, annotation_paths)):
            return None
        if metadata is None:
            raise InputError(
                f"{root}: it has YOLO text files, but the class-name file is missing. Add a data.yaml or classes.txt, "
                "or pass the names in the order of their indices: --classes=FIRST,SECOND"
            )

    paths_by_image = defaultdict(list)
    for file, images in images_by_file.items():
        for image in images:
            paths_by_image[image].append(root / file)
    parser = _RowParser(annotation_paths, metadata, keep_duplicates=options.use_format_1_labels)
    dataset = DatasetIndex(root, [], metadata_paths=[metadata.path] if metadata.path else [])
    annotated_directories = {get_dirname(image) for image in paths_by_image}
    records_by_image: RecordsByImage = dict.fromkeys(file_index.images)
    for image in file_index.images:
        is_background = get_dirname(image) in annotated_directories and is_supported_image(image)
        if image in paths_by_image or is_background:
            key = get_image_key(image)
            image_paths = [root / match for match in file_index.find_images_by_key(key)]
            paths = paths_by_image.get(image, [])
            source = paths[0] if paths else image_paths[0]
            record = ImageRecord(key.id, source, image_paths, partial(parser.read_annotation, paths), key.split)
            records_by_image[image] = record
            dataset.records.append(record)
    add_yolo_splits(dataset, file_index, metadata, records_by_image, options.split_rule)

    dataset.warn_of_unannotated_images(
        file_index.images, "in directories without annotations, or of an unsupported type,"
    )
    if background_paths := [record.source for record in dataset.records if not record.has_annotation_file]:
        dataset.warnings.append(
            f"{len(background_paths)} image(s) have no text file and are background, such as {background_paths[0]}"
        )
    unmatched_paths = [root / file for file, images in images_by_file.items() if not images]
    if orphan_paths := list(filter(_is_yolo_file, unmatched_paths)):
        dataset.warnings.append(
            f"{len(orphan_paths)} YOLO file(s) are skipped, because their image is missing or is not of a supported "
            f"type: {format_names(orphan_paths)}"
        )
    if metadata.path is None:
        dataset.warnings.append(
            f"{root}: it has no class-name file, so class 0, 1... are {format_names(options.classes)}"
        )
    return dataset
