"""Selection of the training, validation and test splits."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, get_args

from ..options import InputError, suggest_closest_match
from .annotation import ValidationReport
from .dataset_splits import UNLISTED_SPLIT_NAME, DatasetSplits
from .hold_out import HoldOut, select_hold_out
from .readers.records import DatasetIndex, ImageRecord, SplitLoader, SplitRule
from .readers.split_names import parse_split_name

SplitRole = Literal["train", "val", "test"]


class SplitSelection(NamedTuple):
    name: str  # The names of several splits are joined by "+".
    records: list[ImageRecord]


class SplitCatalog:
    """The named splits of one or more datasets. A name selects its images from every dataset that has it.

    Args:
        datasets: the indexed datasets. If none has an evaluation split, part of their images is held out.
        rule: how the datasets are divided.
        report: receives the notes and warnings about the splits.
    """

    def __init__(self, datasets: Sequence[DatasetIndex], rule: SplitRule, report: ValidationReport) -> None:
        self.datasets = datasets
        self.hold_out: HoldOut | None = None
        self._rule = rule
        self._report = report
        self._splits_by_dataset = [DatasetSplits(dataset, rule, report) for dataset in datasets]
        is_training_split_defined = any(splits.has_training_split() for splits in self._splits_by_dataset)
        for splits in self._splits_by_dataset:
            splits.add_default_training_split(is_training_split_defined)
        if not any(splits.has_evaluation_split() for splits in self._splits_by_dataset):
            trainable_splits = [splits for splits in self._splits_by_dataset if splits.has_training_split()]
            # Copies of an image may be in different datasets, but format 1 partitioned each dataset separately.
            groups = [[splits] for splits in trainable_splits] if rule.is_format_1 else [trainable_splits]
            for group in groups:
                self._hold_out_evaluation_splits(group)

    def _hold_out_evaluation_splits(self, splits_by_dataset: list[DatasetSplits]) -> None:
        """Partition the training images of `splits_by_dataset` into train, val and test, and keep them as `all`."""
        for splits in splits_by_dataset:
            loaders = splits.loaders
            records = (loaders.get("all") or loaders.get("trainval") or loaders["train"])()
            loaders["all"] = [*records, *splits.get_default_unlisted_records()].copy
            if splits.dataset.trains_on_unlisted:
                splits.unlisted_records = []
        all_records = [record for splits in splits_by_dataset for record in splits.loaders["all"]()]
        if not all_records:
            return
        self.hold_out = select_hold_out(all_records, self._rule)
        test, val = self.hold_out.test, self.hold_out.val
        for splits in splits_by_dataset:
            loaders = splits.loaders
            trainval = [record for record in loaders["all"]() if record not in test]
            loaders["test"] = [record for record in loaders["all"]() if record in test].copy
            loaders["trainval"] = trainval.copy
            loaders["train"] = [record for record in trainval if record not in val].copy
            loaders.setdefault("val", [record for record in trainval if record in val].copy)
        key = "content" if self._rule == SplitRule.CONTENT else "ids, as in checkpoint format 1"
        self._report.notes.append(
            f"No test split: {len(test)} of {len(all_records)} images are held out, by a hash of their {key}"
        )

    def get_split_names(self) -> list[str]:
        """Return the sorted names of the splits of all datasets."""
        return sorted({name for splits in self._splits_by_dataset for name in self._get_loaders(splits)})

    def _get_loaders(self, splits: DatasetSplits, is_explicit: bool = False) -> dict[str, SplitLoader]:
        """Return the loaders of `splits` by name. `is_explicit` adds those that are never a default."""
        loaders = dict(splits.unannotated_loaders) if is_explicit else {}
        loaders |= splits.loaders
        if splits.unlisted_records:
            loaders[UNLISTED_SPLIT_NAME] = splits.unlisted_records.copy
        return loaders

    def _select_first_available_splits(
        self, candidate_names: list[str], is_explicit: bool = False
    ) -> list[SplitSelection]:
        """Return from each dataset the first split in `candidate_names` that it has."""
        selections = []
        for splits in self._splits_by_dataset:
            loaders = self._get_loaders(splits, is_explicit)
            if name := next((candidate for candidate in candidate_names if candidate in loaders), None):
                selections.append(SplitSelection(name, loaders[name]()))
        return selections

    def load_records(self, name: str) -> list[ImageRecord]:
        """Return the records of the split `name` from every dataset that has it."""
        return [record for selection in self._select_first_available_splits([name]) for record in selection.records]

    def _select_splits_by_name(self, role: SplitRole, name: str) -> list[SplitSelection]:
        """Return the splits of `name`, the value of the option for `role`."""
        selections = self._select_first_available_splits(
            [name.lower(), parse_split_name(name) or name], is_explicit=True
        )
        if selections:
            return selections
        if "+" in name:
            return [selection for part in name.split("+") for selection in self._select_splits_by_name(role, part)]
        raise self._make_missing_split_error(role, name)

    def _select_default_training_splits(self, exclude_val: bool) -> list[SplitSelection]:
        selections = self._select_first_available_splits(
            ["train", "trainval"] if exclude_val else ["trainval", "train"]
        )
        if not selections:
            only_name = next(iter(self.get_split_names()), "test")
            raise InputError(
                f"--voc_data_dir: the dataset has no training split; all its images are in '{only_name}'. "
                "Add a training split, remove that word from the name, or train on these with "
                f"--train_split={only_name} --test_num=0"
            )
        for splits in self._splits_by_dataset:
            if records := splits.get_default_unlisted_records():
                selections.append(SplitSelection(UNLISTED_SPLIT_NAME, records))
        return selections

    def select_split(self, role: SplitRole, name: str | None, *, exclude_val: bool = False) -> SplitSelection:
        """Return the name and the records of a split. Raise InputError if it is missing or empty.

        Args:
            role: the purpose of the split, which determines the default and the option that errors name.
            name: the requested split, several joined by "+", or None for the default of `role`.
            exclude_val: prefer `train` to `trainval` as the default training split.
        """
        if name is not None:
            selections = self._select_splits_by_name(role, name)
        elif role == "train":
            selections = self._select_default_training_splits(exclude_val)
        else:
            selections = self._select_splits_by_name(role, "test" if "test" in self.get_split_names() else "val")
        combined_name = "+".join(dict.fromkeys(selection.name for selection in selections))
        records = list(dict.fromkeys(record for selection in selections for record in selection.records))
        if not records and self.hold_out:
            raise InputError(
                f"--{role}_split: the split '{combined_name}' has no images, because the dataset has too few distinct "
                "source images for a hold-out. Add images, or train without evaluation: --test_num=0"
            )
        if not records:
            raise InputError(f"--{role}_split: the split '{combined_name}' has no images")
        return SplitSelection(combined_name, records)

    def _make_missing_split_error(self, role: SplitRole, name: str) -> InputError:
        split_names = self.get_split_names()
        available_names = ", ".join(split_name for split_name in split_names if "_" not in split_name)
        # A standard name is not a typo: do not suggest `trainval` for `val`.
        hint = "" if name in get_args(SplitRole) else suggest_closest_match(name, split_names)
        return InputError(f"--{role}_split: there is no split '{name}' (available: {available_names}){hint}")
