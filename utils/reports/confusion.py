"""The confusion matrix as the report and its figure show it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..evaluation.errors import UNMATCHED_TYPES, DetectionType

MAX_DISPLAYED_CLASSES = 40
FALSE_POSITIVE_NAMES = {
    DetectionType.WRONG_CLASS: "wrong class",
    DetectionType.LOCALIZATION: "localization",
    DetectionType.DUPLICATE: "duplicate",
    DetectionType.BACKGROUND: "background",
}


class ConfusionTable(NamedTuple):
    """The part of `ErrorAnalysis.confusion_matrix` that covers the M most frequent classes."""

    class_names: list[str]  # M names, in label order
    counts: np.ndarray  # (M + 3, M + 1)
    row_fractions: np.ndarray  # (M + 3, M + 1) `counts` divided by the row sums of the full matrix

    @classmethod
    def from_matrix(cls, confusion_matrix: np.ndarray, class_names: Sequence[str]) -> "ConfusionTable":
        """Restrict `confusion_matrix` to the `MAX_DISPLAYED_CLASSES` of `class_names` with the largest row sums."""
        class_count = len(class_names)
        row_sums = confusion_matrix.sum(axis=1)
        labels_by_frequency = (-row_sums[:class_count]).argsort(kind="stable")
        labels = sorted(labels_by_frequency[:MAX_DISPLAYED_CLASSES].tolist())
        row_indices = [*labels, *range(class_count, len(confusion_matrix))]
        counts = confusion_matrix[np.ix_(row_indices, [*labels, class_count])]
        row_fractions = counts / np.maximum(row_sums[row_indices, None], 1)
        return cls([class_names[label] for label in labels], counts, row_fractions)

    @property
    def row_names(self) -> list[str]:
        return [*self.class_names, *(f"({FALSE_POSITIVE_NAMES[error_type]})" for error_type in UNMATCHED_TYPES)]

    @property
    def column_names(self) -> list[str]:
        return [*self.class_names, "(missed)"]
