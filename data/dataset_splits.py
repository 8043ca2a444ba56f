"""The named splits of one dataset: those that it defines, and the annotated images that are in none of them."""

import filecmp
from collections import defaultdict
from contextlib import suppress
from functools import cache
from pathlib import Path

from ..options import InputError
from .annotation import ValidationReport
from .readers.file_index import get_basename
from .readers.records import DatasetIndex, ImageRecord, SplitLoader, SplitRule, format_names
from .readers.split_names import find_split_word, is_per_class_split
from .variant_names import get_source_names

STANDARD_SPLIT_NAMES = ("train", "trainval", "val", "test")
UNLISTED_SPLIT_NAME = "unlisted"


def _group_by_split(records: list[ImageRecord]) -> dict[str | None, list[ImageRecord]]:
    records_by_split = defaultdict(list)
    for record in records:
        records_by_split[record.split].append(record)
    return records_by_split


def _have_equal_content(first_path: Path, second_path: Path) -> bool:
    """Return whether the files `first_path` and `second_path` are readable and have equal content."""
    with suppress(OSError):
        return filecmp.cmp(first_path, second_path, shallow=False)
    return False


class DatasetSplits:
    """The splits of `dataset` under `rule`. Notes and warnings are added to `report`.

    Attributes:
        loaders: the splits by name.
        unannotated_loaders: the evaluation splits that have no objects. Only an explicit option selects one.
        unlisted_records: the annotated images in no split.
    """

    def __init__(self, dataset: DatasetIndex, rule: SplitRule, report: ValidationReport) -> None:
        self.dataset = dataset
        self._rule = rule
        self._report = report
        self.loaders: dict[str, SplitLoader] = {name: cache(load) for name, load in dataset.explicit_splits.items()}
        if not self.loaders:
            self.loaders = {name: records.copy for name, records in _group_by_split(dataset.records).items() if name}
        self.unannotated_loaders: dict[str, SplitLoader] = {}
        self.unlisted_records: list[ImageRecord] = []
        if self.loaders and not rule.is_format_1:
            with suppress(InputError):  # The error of an unreadable split is raised when that split is selected.
                self._assign_unlisted_records()
            self._remove_aliases_of_training_split()
        self._remove_unannotated_splits(require_objects=not rule.is_format_1)

    def get_main_names(self) -> list[str]:
        """Return the names of the splits, without VOC's per-class lists."""
        return [name for name in self.loaders if not is_per_class_split(name, self.loaders)]

    def has_training_split(self) -> bool:
        return "trainval" in self.loaders or "train" in self.loaders

    def has_evaluation_split(self) -> bool:
        # `val` is a subset of `trainval`, so it is not held out if `trainval` is the only other split.
        return "test" in self.loaders or ("val" in self.loaders and self.loaders.keys() != {"val", "trainval"})

    def _find_unlisted_records(self) -> list[ImageRecord]:
        """Return the annotated records in no split. A second annotation of an image in a split is not among them."""
        names = self.get_main_names()
        # A further list, such as CVAT's `default`, does not exclude its images from training.
        if self.has_training_split():
            names = [name for name in names if find_split_word(name)]
        listed_records = {record for name in names for record in self.loaders[name]()}
        listed_paths = {path for record in listed_records for path in record.image_paths}
        return [
            record
            for record in self.dataset.records
            if record not in listed_records
            and record.has_annotation_file
            and listed_paths.isdisjoint(record.image_paths)
        ]

    def _warn_of_skipped_records(self, records: list[ImageRecord], cause: str) -> None:
        if records:
            paths = list(dict.fromkeys(record.source for record in records))
            self._report.warnings.append(f"{len(records)} annotation(s) are skipped, {cause}: {format_names(paths)}")

    def _assign_unlisted_records(self) -> None:
        """Set `unlisted_records`. Images whose path denotes an undefined evaluation split form that split."""
        records = self._find_unlisted_records()
        missing_records = [record for record in records if not record.image_paths]
        self._warn_of_skipped_records(missing_records, "because they are in no split and have no image")
        for name, split_records in _group_by_split([record for record in records if record.image_paths]).items():
            if name not in ("val", "test"):
                self.unlisted_records += split_records
            elif name in self.loaders:
                self._warn_of_skipped_records(split_records, f"because the definition of '{name}' omits them")
            else:
                self.loaders[name] = split_records.copy
        if self.unlisted_records:
            self._remove_related_unlisted_records()

    def _load_records(self, *names: str) -> list[ImageRecord]:
        """Return the records of those splits in `names` that exist."""
        return [record for name in names if name in self.loaders for record in self.loaders[name]()]

    def _remove_related_unlisted_records(self) -> None:
        """Remove the unlisted originals and variants of evaluation images, and the copies of training images.

        A script that divides a dataset often leaves those beside the splits. An equal name identifies an image only
        if the training and evaluation images have distinct names, since each directory may be numbered from 1.
        """
        evaluation_records = self._load_records("val", "test")
        training_records = self._load_records("train") or self._load_records("trainval")
        training_paths: dict[str, list[Path]] = defaultdict(list)  # by name
        for record in training_records:
            training_paths[get_basename(record.id)] += record.image_paths
        source_names = get_source_names(record.id for record in (*evaluation_records, *self.unlisted_records))
        evaluation_names = defaultdict(set)  # by source name
        for record in evaluation_records:
            evaluation_names[source_names[record.id]].add(get_basename(record.id))
        has_distinct_names = bool(training_paths) and all(
            training_paths.keys().isdisjoint(names) for names in evaluation_names.values()
        )

        related_records, kept_records = [], []
        for record in self.unlisted_records:
            name = get_basename(record.id)
            related_names = evaluation_names.get(source_names[record.id], set())
            if related_names - {name} or (related_names and has_distinct_names):
                related_records.append(record)
            elif not any(_have_equal_content(record.image_paths[0], path) for path in training_paths.get(name, [])):
                kept_records.append(record)
        self.unlisted_records = kept_records
        self._warn_of_skipped_records(
            related_records, "because they are in no split and are named as evaluation images"
        )

    def _get_image_paths(self, name: str) -> set[Path]:
        """Return the images of the split `name`, which are none if it is missing or unreadable."""
        with suppress(InputError):
            if name in self.loaders:
                return {path for record in self.loaders[name]() for path in record.image_paths}
        return set()

    def _remove_aliases_of_training_split(self) -> None:
        """Remove `val` if it has exactly the images of `train`, as in a sample data.yaml, and then `test` likewise."""
        if "val" not in self.loaders:
            return
        training_paths = self._get_image_paths("train")
        for name in ("val", "test"):
            if not training_paths or self._get_image_paths(name) != training_paths:
                break
            del self.loaders[name]
            self._report.notes.append(f"The split '{name}' has the training images, so it is not used")

    def _remove_unannotated_splits(self, require_objects: bool) -> None:
        """Remove the evaluation splits that have no images, or if `require_objects`, no objects."""
        for name in ("val", "test"):
            if name not in self.loaders:
                continue
            records = self.loaders[name]()
            if not records:
                del self.loaders[name]
                self._report.warnings.append(f"the split '{name}' has no annotated images")
            elif require_objects and all(record.try_read_class_names() == [] for record in records):
                self.unannotated_loaders[name] = self.loaders.pop(name)
                self._report.warnings.append(
                    f"the split '{name}' has no objects in {records[0].source}, so it is not evaluated by default"
                )

    def add_default_training_split(self, is_training_split_defined: bool) -> None:
        """Define a training split from the custom splits, such as CVAT's `default`, or from the images in no split.

        Args:
            is_training_split_defined: whether this dataset or another one has a standard training split.
        """
        names = self.get_main_names()
        custom_names = [name for name in names if name not in STANDARD_SPLIT_NAMES]
        is_only_custom = custom_names == names
        if not self._rule.is_format_1:  # Lists such as test_easy and test_hard are not training data.
            custom_names = [name for name in custom_names if find_split_word(name) not in ("val", "test")]
        if custom_names and (is_only_custom or not is_training_split_defined):
            records = [record for name in custom_names for record in self.loaders[name]()]
            self.loaders["trainval"] = list(dict.fromkeys(records)).copy
        elif self.unlisted_records and not self.has_training_split() and self.dataset.trains_on_unlisted:
            self.loaders["train"] = self.unlisted_records.copy
            self.unlisted_records = []
        elif not names and not self.unannotated_loaders:
            self.loaders["trainval"] = self.dataset.records.copy

    def get_default_unlisted_records(self) -> list[ImageRecord]:
        """Return the records of `unlisted_records` that join the default training split, and report the decision."""
        if not self.unlisted_records:
            return []
        example_path = self.unlisted_records[0].image_paths[0]
        summary = f"{len(self.unlisted_records):,} annotated image(s) are in no split, such as {example_path}"
        if self.dataset.trains_on_unlisted:
            self._report.notes.append(f"{summary}. They join the default training split")
            return self.unlisted_records
        self._report.warnings.append(
            f"{summary}. They are skipped, unless --train_split ends in +{UNLISTED_SPLIT_NAME}"
        )
        return []
