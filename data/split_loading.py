"""Loading of the splits for training, evaluation and calibration. Errors are raised before any computation starts."""

import random
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..config import DataConfig, DatasetConfig, TrainConfig
from ..options import InputError
from .annotation import Annotation, Split, ValidationReport, get_object_class_names
from .classes import infer_class_names, parse_classes_option
from .download import download_voc2007
from .readers.discovery import index_datasets
from .readers.records import ImageRecord, ReadOptions, SplitRule
from .split_checks import check_overlap, filter_trainable_annotations, remove_evaluation_copies, report_unknown_classes
from .splits import SplitCatalog, SplitRole, SplitSelection
from .trained_images import TrainedImages, exclude_trained_images
from .validation import ValidationLevel, read_annotations

UNRECORDED_IMAGES_WARNING = (
    "the detector has format 1, which does not record its training images. If it was trained on this dataset, and "
    "files have been added since, the hold-out may include some. Its run directory and the unchanged dataset "
    "identify them"
)


@dataclass(frozen=True)
class TrainingData:
    """The class names and splits of a training run."""

    classes: tuple[str, ...]
    train: Split  # contains only trainable objects
    evaluation_splits: dict[SplitRole, Split]  # by role: "val", "test", both or neither
    trained_images: TrainedImages  # those of `train`, and those of the initial weights
    has_hold_out: bool


class EvaluationData(NamedTuple):
    split: Split
    excluded_ids: set[str]  # the images beyond `--test_num`, and those that the detector was trained on


def _make_ids_unique(annotations: Iterable[Annotation]) -> list[Annotation]:
    """Append "#2", "#3"... to repeated ids. Result files need unique ids, and two datasets may use the same ones."""
    id_counts: Counter[str] = Counter()
    unique_annotations = []
    for annotation in annotations:
        id_counts[annotation.id] += 1
        if id_counts[annotation.id] > 1:
            annotation = replace(annotation, id=f"{annotation.id}#{id_counts[annotation.id]}")
        unique_annotations.append(annotation)
    return unique_annotations


def build_catalog(config: DatasetConfig, options: ReadOptions, report: ValidationReport) -> SplitCatalog:
    """Return the splits of the datasets of `config`, read with `options` in its `label_format`."""
    paths = config.voc_data_dir or [download_voc2007()]
    datasets = index_datasets(paths, report, replace(options, label_format=config.label_format))
    return SplitCatalog(datasets, options.split_rule, report)


def _select_splits(catalog: SplitCatalog, config: TrainConfig) -> dict[SplitRole, SplitSelection]:
    """Return the split name and the records for every role that `config` uses."""
    selections: dict[SplitRole, SplitSelection] = {}
    val_name = None
    if config.val_split:
        selections["val"] = catalog.select_split("val", config.val_split)
        val_name = selections["val"].name
    if config.test_num != 0:
        test_name, records = catalog.select_split("test", config.test_split)
        # The default test split can be `val`, which is not evaluated twice.
        if config.test_split or test_name != val_name:
            selections["test"] = SplitSelection(test_name, records[: config.test_num])
    exclude_val = any(selection.name == "val" for selection in selections.values())
    selections["train"] = catalog.select_split("train", config.train_split, exclude_val=exclude_val)
    return selections


def _get_all_evaluation_records(catalog: SplitCatalog, config: TrainConfig) -> list[ImageRecord]:
    """Return the records of the evaluation splits regardless of `--test_num`, since a later `eval` may use them all."""
    records = catalog.select_split("val", config.val_split).records if config.val_split else []
    with suppress(InputError):  # With --test_num=0 there may be no test split.
        records += catalog.select_split("test", config.test_split).records
    return records


def _get_requested_name(config: TrainConfig, role: SplitRole) -> str | None:
    return config.val_split if role == "val" else config.test_split


def _check_evaluation_splits(
    train_split: Split, evaluation_splits: dict[SplitRole, Split], config: TrainConfig, report: ValidationReport
) -> None:
    for role, split in evaluation_splits.items():
        is_overlap_requested = _get_requested_name(config, role) and split.name == train_split.name
        if not is_overlap_requested:
            check_overlap(train_split, split, report)
    if len(evaluation_splits) == 2 and evaluation_splits["val"].name == evaluation_splits["test"].name:
        report.errors.append(
            "--val_split and --test_split name the same split, but test metrics must not select best.pt"
        )


def read_training_splits(config: TrainConfig, previous_images: TrainedImages, report: ValidationReport) -> TrainingData:
    """Read and validate the splits that `config` selects.

    Args:
        config: the options of the run.
        previous_images: the images that its weights have been trained on so far, and the rule that divides the dataset.
        report: receives the messages. The result is valid only if it has no errors.
    """
    classes = parse_classes_option(config.classes)
    is_format_1_run = previous_images.split_rule.is_format_1
    options = ReadOptions(classes=classes, split_rule=previous_images.split_rule, use_format_1_labels=is_format_1_run)
    catalog = build_catalog(config, options, report)
    selections = _select_splits(catalog, config)
    all_records = [record for selection in selections.values() for record in selection.records]
    annotations = read_annotations(all_records, "headers", report)
    splits = {
        role: Split(name, [annotations[record] for record in records if record in annotations])
        for role, (name, records) in selections.items()
    }
    train_split = splits.pop("train")
    _check_evaluation_splits(train_split, splits, config, report)
    if not report.errors and not is_format_1_run:
        evaluation_records = _get_all_evaluation_records(catalog, config)
        train_split = remove_evaluation_copies(train_split, evaluation_records, previous_images.get_digests(), report)
        for role, split in splits.items():
            trained_annotations = previous_images.find_trained_annotations(split.annotations, catalog.hold_out)
            is_explicit = _get_requested_name(config, role) is not None
            splits[role] = exclude_trained_images(
                split, trained_annotations, is_explicit, config.include_trained, report
            )
    trained_images = previous_images.add_annotations(train_split.annotations)
    if not report.errors:
        classes = classes or infer_class_names(get_object_class_names(annotations.values()))
        report_unknown_classes(annotations.values(), classes, report)
        train_split = Split(train_split.name, filter_trainable_annotations(train_split.annotations, classes, report))
    return TrainingData(classes, train_split, splits, trained_images, catalog.hold_out is not None)


def load_training_splits(
    config: TrainConfig, previous_images: TrainedImages | None = None, previous_classes: Sequence[str] = ()
) -> TrainingData:
    """Return the splits of a new run with `config`. Raise one InputError that lists all errors.

    Args:
        config: the options of the run.
        previous_images: the images that the initial weights were trained on.
        previous_classes: the classes of the initial weights. If they are the dataset's, it may be the same dataset, so
            a hold-out by id is kept: a format 1 checkpoint does not record its images.
    """
    previous_images = previous_images or TrainedImages()
    report = ValidationReport()
    rule = SplitRule.CONTENT if previous_images.split_rule == SplitRule.CONTENT else SplitRule.ID
    data = read_training_splits(config, replace(previous_images, split_rule=rule), report)
    if rule == SplitRule.ID and not (data.has_hold_out and data.classes == tuple(previous_classes)):
        report = ValidationReport()
        data = read_training_splits(config, replace(previous_images, split_rule=SplitRule.CONTENT), report)
    report.log_and_raise()
    return data


def load_evaluation_split(
    config: DataConfig, classes: Sequence[str], level: ValidationLevel, trained_images: TrainedImages
) -> EvaluationData:
    """Read and validate the test split of `config`.

    Args:
        config: selects the dataset, the split and the number of images.
        classes: objects of other classes are reported. An empty sequence accepts all classes.
        level: how thoroughly the image files are validated.
        trained_images: the images that the detector was trained on, and the rule that divided its dataset.
    """
    report = ValidationReport()
    catalog = build_catalog(config, ReadOptions(classes=tuple(classes), split_rule=trained_images.split_rule), report)
    name, records = catalog.select_split("test", config.test_split)
    split = Split(name, _make_ids_unique(read_annotations(records[: config.test_num], level, report).values()))
    all_ids = {record.id for record in records} | {annotation.id for annotation in split.annotations}
    if not report.errors:
        trained_annotations = trained_images.find_trained_annotations(split.annotations, catalog.hold_out)
        split = exclude_trained_images(
            split, trained_annotations, config.test_split is not None, config.include_trained, report
        )
    if catalog.hold_out and trained_images.split_rule != SplitRule.CONTENT and not trained_images.entries:
        report.warnings.append(UNRECORDED_IMAGES_WARNING)
    if classes:
        report_unknown_classes(split.annotations, classes, report)
    report.log_and_raise()
    return EvaluationData(split, all_ids - {annotation.id for annotation in split.annotations})


def load_calibration_annotations(
    config: DatasetConfig, split_name: str | None, image_count: int, options: ReadOptions
) -> list[Annotation]:
    """Return a deterministic sample of at most `image_count` annotations from the datasets of `config`.

    `split_name` defaults to the training split, so that the evaluation split stays independent of the calibration.
    `options` has the detector's classes and split rule.
    """
    report = ValidationReport()
    catalog = build_catalog(config, options, report)
    _, records = catalog.select_split("train", split_name, exclude_val="test" not in catalog.get_split_names())
    sampled_records = random.Random(0).sample(records, min(image_count, len(records)))
    annotations = read_annotations(sampled_records, "headers", report)
    report.log_and_raise()
    return list(annotations.values())
