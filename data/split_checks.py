"""Checks on whole splits: overlap, unknown classes and the presence of trainable objects."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from ..options import suggest_closest_match
from .annotation import Annotation, Split, ValidationReport, get_object_class_names
from .classes import get_class_indices, infer_class_names
from .hold_out import read_digests
from .readers.file_index import get_basename
from .readers.records import ImageRecord, format_names
from .variant_names import get_source_names


def check_overlap(first: Split, second: Split, report: ValidationReport) -> None:
    """Add an error to `report` if an image is in both `first` and `second`.

    Variants of one source image are only a warning, because different source images can have the same name.
    """
    first_keys = {(annotation.digest, annotation.id) for annotation in first.annotations}
    first_paths = {annotation.image_path for annotation in first.annotations}
    common_ids = [
        annotation.id
        for annotation in second.annotations
        if (annotation.digest, annotation.id) in first_keys or annotation.image_path in first_paths
    ]
    if common_ids:
        report.errors.append(
            f"{len(common_ids)} image(s) are in both '{first.name}' and '{second.name}', which would inflate the mAP: "
            f"{format_names(common_ids)}. To evaluate on the training images, pass the same name to --train_split and "
            "--test_split"
        )
        return
    source_names = get_source_names(annotation.id for annotation in (*first.annotations, *second.annotations))
    first_names = defaultdict(set)  # by source name
    for annotation in first.annotations:
        first_names[source_names[annotation.id]].add(get_basename(annotation.id))
    variant_ids = [
        annotation.id
        for annotation in second.annotations
        if first_names[source_names[annotation.id]] - {get_basename(annotation.id)}
    ]
    if variant_ids:
        report.warnings.append(
            f"by their names, {len(variant_ids)} image(s) of '{second.name}' have augmented variants in "
            f"'{first.name}', which would inflate the mAP: {format_names(variant_ids)}"
        )


def remove_evaluation_copies(
    train_split: Split, evaluation_records: Iterable[ImageRecord], kept_digests: set[int], report: ValidationReport
) -> Split:
    """Return `train_split` without the images that are exact copies of an image of `evaluation_records`.

    Removing the training image leaves the evaluation split unchanged, and so comparable with published results. An
    image with one of `kept_digests` stays, because the detector has already been trained on it.
    """
    train_paths = {annotation.image_path for annotation in train_split.annotations}
    file_sizes = {os.path.getsize(path) for path in train_paths if path}
    candidates = [
        record
        for record in evaluation_records
        if any(
            path not in train_paths and os.path.isfile(path) and os.path.getsize(path) in file_sizes
            for path in record.image_paths
        )
    ]
    digests = set(read_digests(candidates).values()) - kept_digests
    copy_paths = [annotation.image_path for annotation in train_split.annotations if annotation.digest in digests]
    if copy_paths:
        report.warnings.append(
            f"{len(copy_paths)} training image(s) are skipped, because they are exact copies of evaluation images: "
            f"{format_names(copy_paths)}"
        )
    return Split(
        train_split.name, [annotation for annotation in train_split.annotations if annotation.digest not in digests]
    )


def report_unknown_classes(annotations: Iterable[Annotation], classes: Sequence[str], report: ValidationReport) -> None:
    """Add a warning to `report` if some objects have a class outside `classes`, or an error if all do."""
    names = get_object_class_names(annotations)
    class_indices = get_class_indices(names, classes)
    unknown_counts = Counter(name for name, index in zip(names, class_indices, strict=True) if index < 0)
    if not unknown_counts:
        return
    summary = ", ".join(f"{name} ({count})" for name, count in unknown_counts.most_common())
    if unknown_counts.total() == len(names):
        report.errors.append(f"the dataset's classes, {summary}, match none of {', '.join(classes)}")
    else:
        report.warnings.append(f"objects of other classes count as background: {summary}")


def filter_trainable_annotations(
    annotations: Sequence[Annotation], classes: Sequence[str], report: ValidationReport
) -> list[Annotation]:
    """Return `annotations` without difficult objects, empty boxes and objects outside `classes`.

    An image whose objects of `classes` are all difficult or empty is skipped, because it is not pure background.
    """
    trainable_annotations = []
    for annotation in annotations:
        in_classes = annotation.filter_classes(classes)
        trainable = in_classes.filter_trainable()
        if trainable.class_names or not in_classes.class_names:
            trainable_annotations.append(trainable)
    skipped_count = len(annotations) - len(trainable_annotations)
    if skipped_count:
        report.notes.append(f"{skipped_count} training image(s) with only difficult or empty boxes are skipped")

    present_classes = infer_class_names(get_object_class_names(trainable_annotations))
    if not present_classes:
        report.errors.append("the training images contain no trainable objects")
        return trainable_annotations
    for name, index in zip(classes, get_class_indices(classes, present_classes), strict=True):
        if index < 0:
            hint = suggest_closest_match(name, set(get_object_class_names(annotations)) - set(classes))
            report.warnings.append(f"class '{name}' has no training boxes, so it cannot be learned{hint}")
    return trainable_annotations
