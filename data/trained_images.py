"""The record of the images that a detector was trained on, which keeps them out of its evaluations."""

import base64
import json
import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..options import InputError
from .annotation import Annotation, Split, ValidationReport
from .hold_out import HoldOut
from .readers.records import SplitRule, format_names
from .variant_names import get_source_name

ENTRY_DTYPE = np.dtype([("digest", "<u8"), ("name_hash", "<u4"), ("mean_box", "<u4")])  # 16 bytes per image
MEAN_BOX_TOLERANCE = 2  # in 255ths of the image's side, for the rounding of resized boxes
TRAINING_SPLIT_NAMES = {"train", "trainval", "unlisted"}


def _compute_name_hash(annotation: Annotation) -> int:
    """Return a hash of the image's name and its objects' classes, which resizing or recompressing does not change."""
    fields = [get_source_name(annotation.id), *sorted(annotation.class_names)]
    return zlib.crc32("\n".join(fields).encode(errors="replace"))


def _encode_mean_box(annotation: Annotation) -> int:
    """Return the mean of the image's boxes as four bytes, in 255ths of its size, or 0 if it has none."""
    if annotation.size is None or len(annotation.boxes) == 0:
        return 0
    mean_box = annotation.boxes.mean(0) / (*annotation.size, *annotation.size)
    return int.from_bytes((255 * mean_box.clip(0, 1)).round().astype(np.uint8).tobytes())


def _are_boxes_close(first: int, second: int) -> bool:
    """Return whether `first` and `second`, results of `_encode_mean_box`, are within `MEAN_BOX_TOLERANCE`."""
    return all(abs(a - b) <= MEAN_BOX_TOLERANCE for a, b in zip(first.to_bytes(4), second.to_bytes(4), strict=True))


@dataclass(frozen=True)
class TrainedImages:
    """The images of all runs that produced a detector's weights, and the rule that divided the last run's dataset."""

    split_rule: SplitRule = SplitRule.CONTENT
    entries: frozenset[tuple[int, int, int]] = frozenset()  # the fields of `ENTRY_DTYPE` for each image

    @classmethod
    def from_json(cls, text: str) -> "TrainedImages":
        """Parse `text`, a result of `to_json`. "{}" is the record of weights whose images are unknown."""
        try:
            content = json.loads(text)
            entries: Any = np.frombuffer(base64.b64decode(content.get("images", "")), ENTRY_DTYPE).tolist()
            return cls(SplitRule(content.get("split_rule", SplitRule.CONTENT)), frozenset(entries))
        except (ValueError, TypeError, AttributeError, RecursionError) as error:
            raise InputError(f"the detector's record of its training images is corrupt: {error}") from None

    def to_json(self) -> str:
        """Return the record as checkpoints and exported models store it."""
        entries = np.array(sorted(self.entries), ENTRY_DTYPE)
        return json.dumps({"split_rule": self.split_rule, "images": base64.b64encode(entries.tobytes()).decode()})

    def get_digests(self) -> set[int]:
        return {digest for digest, _, _ in self.entries}

    def add_annotations(self, annotations: Iterable[Annotation]) -> "TrainedImages":
        """Return a record that also has the images of `annotations`."""
        entries = {
            (annotation.digest, _compute_name_hash(annotation), _encode_mean_box(annotation))
            for annotation in annotations
        }
        return replace(self, entries=self.entries | entries)

    def find_trained_annotations(self, annotations: Sequence[Annotation], hold_out: HoldOut | None) -> set[Annotation]:
        """Return those `annotations` whose image is in this record.

        Resizing or editing a file can move it across `hold_out`. So if there is one, a recorded image whose content is
        no longer in the dataset is recognized by its name hash and its mean box.
        """
        digests = self.get_digests()
        mean_boxes_by_name = defaultdict(list)
        if hold_out and self.split_rule == SplitRule.CONTENT:
            for digest, name_hash, mean_box in self.entries:
                if digest not in hold_out.digests:
                    mean_boxes_by_name[name_hash].append(mean_box)

        def is_edited_copy(annotation: Annotation) -> bool:
            mean_boxes = mean_boxes_by_name.get(_compute_name_hash(annotation), [])
            return any(_are_boxes_close(mean_box, _encode_mean_box(annotation)) for mean_box in mean_boxes)

        return {annotation for annotation in annotations if annotation.digest in digests or is_edited_copy(annotation)}


def exclude_trained_images(
    split: Split,
    trained_annotations: set[Annotation],
    is_explicit: bool,
    include_trained: bool,
    report: ValidationReport,
) -> Split:
    """Return `split` without `trained_annotations`, or if they are requested, with their count in its name.

    Args:
        split: an evaluation split.
        trained_annotations: its images that the detector was trained on.
        is_explicit: whether an option names `split`. Naming a training split requests its images.
        include_trained: the option `--include_trained`.
        report: receives a warning, or an error if no image remains.
    """
    if not trained_annotations:
        return split
    unseen_annotations = [annotation for annotation in split.annotations if annotation not in trained_annotations]
    trained_ids = [annotation.id for annotation in split.annotations if annotation in trained_annotations]
    trained_count, image_count = len(trained_annotations), len(split.annotations)
    summary = f"the detector was trained on {trained_count:,} of the {image_count:,} images in '{split.name}'"
    is_training_split = not unseen_annotations or TRAINING_SPLIT_NAMES.issuperset(split.name.split("+"))
    if include_trained or (is_explicit and is_training_split):
        report.warnings.append(f"{summary}, so the mAP does not measure generalization")
        return Split(f"{split.name} (with {trained_count:,} training images)", split.annotations)
    if not unseen_annotations:
        report.errors.append(
            f"{summary}. Evaluate other images with --test_split or --voc_data_dir, or these with --include_trained"
        )
        return split
    report.warnings.append(f"{summary}. They are not evaluated without --include_trained: {format_names(trained_ids)}")
    return Split(split.name, unseen_annotations)
