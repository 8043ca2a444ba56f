"""The paired bootstrap of mAP over images, and the file in which an evaluation keeps the matches that it needs."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..array_files import read_arrays, write_arrays
from .boxes import BoxTable
from .voc import RECALL_POINTS, MatchResult

RESAMPLE_COUNT = 1000
CONFIDENCE_LEVEL = 0.95
ELEMENTS_PER_CHUNK = 2**20  # Bounds the (resamples, detections) arrays.


class ImageMatches(NamedTuple):
    """The G objects and N detections that count in an evaluation, by image."""

    image_ids: np.ndarray  # (I,) sorted strings
    class_names: np.ndarray  # (C,) strings
    gt_image_indices: np.ndarray  # (G,)
    gt_labels: np.ndarray  # (G,)
    image_indices: np.ndarray  # (N,)
    labels: np.ndarray  # (N,) ascending; within a class, the detections are in descending order of score
    is_true_positive: np.ndarray  # (N,) bool

    @classmethod
    def from_matches(
        cls, matches: MatchResult, gt_table: BoxTable, image_ids: Sequence[str], class_names: Sequence[str]
    ) -> "ImageMatches":
        """Reduce `matches` and `gt_table`, whose indices refer to `image_ids` and `class_names`."""
        image_order = np.argsort(image_ids, kind="stable")
        image_ranks = image_order.argsort()
        objects = gt_table.select(~gt_table.difficult)
        is_evaluated = ~matches.is_ignored
        return cls(
            image_ids=np.array(image_ids)[image_order],
            class_names=np.array(class_names),
            gt_image_indices=image_ranks[objects.image_indices],
            gt_labels=objects.labels,
            image_indices=image_ranks[matches.detections.image_indices[is_evaluated]],
            labels=matches.detections.labels[is_evaluated],
            is_true_positive=matches.is_true_positive[is_evaluated],
        )

    def save(self, path: Path) -> None:
        """Write the arrays to `path` as NumPy's .npz."""
        write_arrays(path, self._asdict())

    @classmethod
    def load(cls, path: Path) -> "ImageMatches | None":
        """Return the arrays that `save` wrote to `path`, or None if the file is missing or corrupt."""
        arrays = read_arrays(path, cls._fields)
        return cls(*arrays) if arrays else None

    def _list_objects(self) -> list[tuple[int, str]]:
        """Return the sorted image indices and class names of the objects."""
        return sorted(zip(self.gt_image_indices.tolist(), self.class_names[self.gt_labels].tolist(), strict=True))

    def has_same_ground_truth(self, other: "ImageMatches") -> bool:
        """Return whether `other` has the same images, each with the same number of objects of every class."""
        return np.array_equal(self.image_ids, other.image_ids) and self._list_objects() == other._list_objects()


def _compute_weighted_aps(matches: ImageMatches, label: int, image_weights: np.ndarray) -> np.ndarray:
    """Return the (R,) 11-point APs of class `label` if each image occurs `image_weights` (R, I) times.

    Matching is independent between images, so repeating an image only repeats its detections and objects. The AP is NaN
    if no object of the class occurs.
    """
    rows = slice(*matches.labels.searchsorted([label, label + 1]))
    is_true_positive = matches.is_true_positive[rows]
    detection_weights = image_weights[:, matches.image_indices[rows]]
    gt_counts = image_weights[:, matches.gt_image_indices[matches.gt_labels == label]].sum(1)

    # The precision has its local maxima at the true positives, so the other points are not needed.
    true_positive_counts = detection_weights[:, is_true_positive].cumsum(1)
    precision = true_positive_counts / detection_weights.cumsum(1)[:, is_true_positive].clip(min=1)
    recall = true_positive_counts / gt_counts[:, None].clip(min=1)
    interpolated_precision = [precision.max(1, initial=0, where=recall >= point) for point in RECALL_POINTS]
    return np.where(gt_counts > 0, np.mean(interpolated_precision, axis=0), np.nan)


def compute_weighted_maps(matches: ImageMatches, image_weights: np.ndarray) -> np.ndarray:
    """Return the (R,) mAPs of `matches` if each image occurs `image_weights` (R, I) times; NaN without objects."""
    aps = np.full((len(matches.class_names), len(image_weights)), np.nan)
    for label in np.unique(matches.gt_labels).tolist():
        aps[label] = _compute_weighted_aps(matches, label, image_weights)
    class_counts = np.isfinite(aps).sum(0)
    return np.nansum(aps, axis=0) / np.where(class_counts > 0, class_counts, np.nan)


def resample_maps(evaluations: Sequence[ImageMatches]) -> np.ndarray:
    """Return the (`RESAMPLE_COUNT`,) means of the mAP over `evaluations`, on images drawn with replacement.

    The images depend only on their number, so the results of two calls are paired.
    """
    rng = np.random.default_rng(0)
    image_count = len(evaluations[0].image_ids)
    max_class_size = max(np.bincount(matches.labels).max(initial=image_count) for matches in evaluations)
    chunk_size = max(1, ELEMENTS_PER_CHUNK // int(max_class_size))
    mean_maps = []
    for start in range(0, RESAMPLE_COUNT, chunk_size):
        resamples = [rng.integers(image_count, size=image_count) for _ in range(RESAMPLE_COUNT)[start:][:chunk_size]]
        image_weights = np.stack([np.bincount(indices, minlength=image_count) for indices in resamples])
        mean_maps.append(np.mean([compute_weighted_maps(matches, image_weights) for matches in evaluations], axis=0))
    return np.concatenate(mean_maps)


def compute_difference_interval(baseline_maps: np.ndarray, maps: np.ndarray) -> tuple[float, float]:
    """Return the percentile interval of `maps` - `baseline_maps`, two results of `resample_maps`."""
    tail = (1 - CONFIDENCE_LEVEL) / 2
    lower, upper = np.nanquantile(maps - baseline_maps, [tail, 1 - tail]).tolist()
    return lower, upper
