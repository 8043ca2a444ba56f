"""The `check` command: decode every image, report all errors, and summarize the dataset."""

import logging
import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from .config import CheckConfig, resolve_config
from .data.anchor_statistics import describe_anchor_statistics
from .data.annotation import Annotation, Split, ValidationReport, get_object_class_names
from .data.classes import get_class_indices, infer_class_names, parse_classes_option
from .data.images import read_image
from .data.readers.file_index import CONTACT_SHEET_NAME
from .data.readers.records import ImageRecord, ReadOptions
from .data.readers.split_names import is_per_class_split
from .data.split_checks import (
    check_overlap,
    filter_trainable_annotations,
    remove_evaluation_copies,
    report_unknown_classes,
)
from .data.split_loading import build_catalog
from .data.splits import SplitCatalog
from .data.tiles import count_training_samples
from .data.validation import read_annotations
from .options import InputError
from .utils.console import format_table
from .utils.drawing import draw_boxes, encode_jpeg, make_class_overlays
from .utils.outputs import StagedOutput, open_output

logger = logging.getLogger(__name__)

SHEET_COLUMN_COUNT = 4
SHEET_IMAGE_COUNT = 16
CELL_SIZE = 420  # pixels
CELL_MARGIN = 4  # pixels


def _load_split_records(catalog: SplitCatalog, report: ValidationReport) -> dict[str, list[ImageRecord]]:
    """Return the records by split name, without `all` and the per-class lists, which repeat other splits."""
    split_names = catalog.get_split_names()
    records_by_split = {}
    for name in split_names:
        if name == "all" or is_per_class_split(name, split_names):
            continue
        try:
            records_by_split[name] = catalog.load_records(name)
        except InputError as error:
            report.errors.append(str(error))
    return records_by_split


def _check_splits(splits: dict[str, list[Annotation]], report: ValidationReport) -> None:
    """Check that the training split of `splits` does not overlap an evaluation split."""
    train_name = "trainval" if "trainval" in splits else "train"
    for first, second in ((train_name, "test"), ("train", "val")):
        if first in splits and second in splits:
            check_overlap(Split(first, splits[first]), Split(second, splits[second]), report)


def _select_training_annotations(
    catalog: SplitCatalog, annotations: dict[ImageRecord, Annotation], report: ValidationReport
) -> list[Annotation]:
    """Return the `annotations` that `train` would use by default, or all of them if there is no training split."""
    try:
        name, records = catalog.select_split("train", None, exclude_val="test" not in catalog.get_split_names())
    except InputError:
        report.warnings.append("there is no training split, so this dataset supports only evaluation")
        return list(annotations.values())
    split = Split(name, [annotations[record] for record in records if record in annotations])
    evaluation_records = catalog.load_records("test") or catalog.load_records("val")
    return remove_evaluation_copies(split, evaluation_records, set(), report).annotations


def _format_object_counts(splits: dict[str, list[Annotation]], classes: Sequence[str]) -> str:
    """Return a table with one row per class and one column per split."""
    class_counts = []
    difficult_counts = []
    background_counts = []
    for annotations in splits.values():
        class_counts.append(Counter(get_class_indices(get_object_class_names(annotations), classes)))
        difficult_counts.append(sum(int(annotation.difficult.sum()) for annotation in annotations))
        background_counts.append(sum(not annotation.class_names for annotation in annotations))
    rows: list[Sequence[object]] = [["Objects by split", *splits]]
    for class_index, class_name in enumerate(classes):
        rows.append([class_name, *(counts[class_index] for counts in class_counts)])
    rows.append(["(difficult objects)", *difficult_counts])
    rows.append(["(images)", *map(len, splits.values())])
    rows.append(["(images with no object)", *background_counts])
    return format_table(rows)


def _write_contact_sheet(annotations: Sequence[Annotation], classes: Sequence[str], contrast: str, path: Path) -> None:
    """Write to `path` a grid of evenly spaced images from `annotations`, read with `contrast`, and their boxes."""
    stride = max(1, len(annotations) // SHEET_IMAGE_COUNT)
    samples = annotations[::stride][:SHEET_IMAGE_COUNT]
    row_count = math.ceil(len(samples) / SHEET_COLUMN_COUNT)
    sheet = Image.new("RGB", (SHEET_COLUMN_COUNT * CELL_SIZE, row_count * CELL_SIZE), "white")
    for index, sample in enumerate(samples):
        annotation = sample.filter_classes(classes)
        assert annotation.image_path is not None
        pixels = read_image(annotation.image_path, annotation.apply_exif_orientation, contrast)
        overlays = make_class_overlays(annotation.boxes, get_class_indices(annotation.class_names, classes), classes)
        thumbnail = draw_boxes(pixels, overlays, CELL_SIZE - 2 * CELL_MARGIN)
        row, column = divmod(index, SHEET_COLUMN_COUNT)
        x = column * CELL_SIZE + (CELL_SIZE - thumbnail.width) // 2
        y = row * CELL_SIZE + CELL_MARGIN
        sheet.paste(thumbnail, (x, y))
    path.write_bytes(encode_jpeg(sheet))


def check_dataset(config: CheckConfig) -> None:
    """Validate and summarize the datasets in `config.voc_data_dir`. Raise one InputError that lists all errors."""
    with open_output("check", config.out, [CONTACT_SHEET_NAME]) as output:
        _check_and_summarize_dataset(config, output)


def _check_and_summarize_dataset(config: CheckConfig, output: StagedOutput) -> None:
    """Implement `check_dataset`, and commit the contact sheet to `output`."""
    report = ValidationReport()
    classes = parse_classes_option(config.classes)
    catalog = build_catalog(config, ReadOptions(classes=classes), report)
    records_by_split = _load_split_records(catalog, report)
    all_records = [record for records in records_by_split.values() for record in records]
    annotations_by_record = read_annotations(all_records, "decode", report)
    annotations = list(annotations_by_record.values())
    classes = classes or infer_class_names(get_object_class_names(annotations))
    splits = {
        name: [annotations_by_record[record] for record in records if record in annotations_by_record]
        for name, records in records_by_split.items()
    }
    _check_splits(splits, report)

    if annotations:
        report_unknown_classes(annotations, classes, report)
        train_annotations = _select_training_annotations(catalog, annotations_by_record, report)
        train_annotations = filter_trainable_annotations(train_annotations, classes, report)
        config = resolve_config(config, image_count=count_training_samples(train_annotations, config, None))
        _write_contact_sheet(annotations, classes, config.contrast, output.staging_directory / CONTACT_SHEET_NAME)
        output.commit()
        sheet_path = output.directory / CONTACT_SHEET_NAME
        anchor_lines = describe_anchor_statistics(annotations, config)
        sections = [_format_object_counts(splits, classes), "\n".join(anchor_lines), f"Samples: {sheet_path}\n"]
        logger.info("\n\n".join(sections))
    report.log_and_raise()
    warning_count = len(set(report.warnings))
    logger.info(f"No errors in {len(annotations):,} images, and {warning_count or 'no'} warning(s).")
