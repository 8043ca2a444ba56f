"""Conversion of image records to annotations, validated against the image files."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Literal

import numpy as np

from ..options import InputError
from .annotation import Annotation, ValidationReport
from .images import ImageMetadata, inspect_image
from .progress import make_progress_bar
from .readers.records import ImageRecord
from .workers import get_default_worker_count

# "annotations": like "headers", but image files may be missing.
# "headers": decode an image only if its format's integrity check is absent or inconclusive.
# "decode": decode every image.
ValidationLevel = Literal["annotations", "headers", "decode"]


def _inspect_record_image(record: ImageRecord, level: ValidationLevel) -> ImageMetadata | InputError:
    """Return the metadata of the image of `record`. An error is returned, not raised, so that all can be reported."""
    paths = record.image_paths
    if len(paths) > 1:
        return InputError(f"{record.source}: it matches two images with the same stem: {paths[0]}, {paths[1]}")
    try:
        return inspect_image(paths[0], decode=level == "decode")
    except InputError as error:
        return error


def _inspect_images(
    records: list[ImageRecord], level: ValidationLevel
) -> dict[ImageRecord, ImageMetadata | InputError]:
    """Inspect in parallel the images of those `records` that have one."""
    records = [record for record in records if record.image_paths]
    executor = ThreadPoolExecutor(get_default_worker_count())
    try:
        results = executor.map(partial(_inspect_record_image, level=level), records)
        return dict(zip(records, make_progress_bar(results, "Reading images", len(records)), strict=True))
    finally:
        executor.shutdown(cancel_futures=True)


def _build_annotation(
    record: ImageRecord, metadata: ImageMetadata | None, level: ValidationLevel, report: ValidationReport
) -> Annotation:
    """Read the annotation of `record`, and check its size against `metadata`, which is None if there is no image."""
    raw_annotation = record.read_annotation()
    if raw_annotation.warning:
        report.warnings.append(raw_annotation.warning)
    size = raw_annotation.size
    apply_exif_orientation = True
    if metadata is None:
        if level != "annotations" or raw_annotation.is_normalized:
            raise InputError(f"{record.source}: there is no image file for '{record.id}'")
    elif size is None or size == metadata.oriented_size:
        size = metadata.oriented_size
    elif size == metadata.stored_size:
        apply_exif_orientation = False  # The annotation tool ignored the EXIF orientation.
    else:
        width, height = metadata.oriented_size
        raise InputError(
            f"{record.source}: it declares the size {size[0]} x {size[1]}, but {record.image_paths[0].name} is "
            f"{width} x {height}; the image was resized or rotated after annotation"
        )

    objects = raw_annotation.objects
    boxes = np.array([instance.box for instance in objects], np.float64).reshape(-1, 4)
    if raw_annotation.is_normalized and size:
        width, height = size
        boxes = (boxes * (width, height, width, height)).round(2)
    return Annotation(
        id=record.id,
        source=record.source,
        image_path=record.image_paths[0] if metadata else None,
        size=size,
        apply_exif_orientation=apply_exif_orientation,
        digest=metadata.digest if metadata else 0,
        boxes=boxes,
        class_names=tuple(instance.class_name for instance in objects),
        difficult=np.array([instance.difficult for instance in objects], bool),
        is_crowd=np.array([instance.is_crowd for instance in objects], bool),
        areas=np.array([instance.area for instance in objects], np.float64),
        coco_ids=raw_annotation.coco_ids,
    )


def _clip_boxes(annotation: Annotation, report: ValidationReport) -> int:
    """Clip `annotation.boxes` to the image in place, and return the number of modified boxes.

    A box with no area inside the image stays unchanged, and adds a warning to `report`.
    """
    clipped_count = 0
    width, height = annotation.size or (np.inf, np.inf)
    for index, box in enumerate(annotation.boxes.tolist()):
        x1, y1, x2, y2 = box
        clipped_box = [max(x1, 0), max(y1, 0), min(x2, width), min(y2, height)]
        if clipped_box[0] >= clipped_box[2] or clipped_box[1] >= clipped_box[3]:
            cause = "has zero area" if x1 == x2 or y1 == y2 else "is entirely outside the image"
            location = f"{annotation.source}:"
            if annotation.source.suffix.lower() in (".json", ".csv", ".tsv"):  # Such a file may describe many images.
                location += f" {annotation.id}:"
            report.warnings.append(
                f"{location} object {index + 1} ({annotation.class_names[index]}) {cause}; "
                "training skips it, and evaluation counts it"
            )
        elif clipped_box != box:
            annotation.boxes[index] = clipped_box
            clipped_count += 1
    return clipped_count


def read_annotations(
    records: Iterable[ImageRecord], level: ValidationLevel, report: ValidationReport
) -> dict[ImageRecord, Annotation]:
    """Return the annotations of the valid `records`, and add the errors of the others to `report`.

    Args:
        records: the images to read. Repeated records are read once.
        level: how thoroughly the image files are validated; see `ValidationLevel`.
        report: receives the errors and warnings.
    """
    records = list(dict.fromkeys(records))
    metadata_by_record = _inspect_images(records, level)
    annotations = {}
    clipped_box_sources = []  # one annotation path per clipped box
    for record in records:
        metadata = metadata_by_record.get(record)
        try:
            if isinstance(metadata, InputError):
                report.errors.append(str(metadata))
                record.read_annotation()  # Report the errors of the annotation file too.
            else:
                annotations[record] = _build_annotation(record, metadata, level, report)
                clipped_count = _clip_boxes(annotations[record], report)
                clipped_box_sources += [record.source] * clipped_count
        except InputError as error:
            report.errors += str(error).splitlines()
    if clipped_box_sources:
        report.warnings.append(
            f"{len(clipped_box_sources)} box(es) extend beyond the image and are clipped to it, "
            f"first in {clipped_box_sources[0]}"
        )
    return annotations
