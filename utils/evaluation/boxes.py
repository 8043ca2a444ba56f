"""A columnar table of all boxes in a split, and the overlap search between two such tables."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ...data.annotation import Annotation, get_object_class_names
from ...data.classes import get_class_indices

PAIRS_PER_CHUNK = 2**18  # Bounds the memory of `find_best_overlaps` on images with many boxes.
MIN_AREA = 1e-12  # Prevents division by zero.


class BoxTable(NamedTuple):
    """N detections or ground-truth boxes, one per row."""

    image_indices: np.ndarray  # (N,) index of the box's image in the split
    labels: np.ndarray  # (N,) zero-based class indices
    boxes: np.ndarray  # (N, 4) x1, y1, x2, y2 in zero-based pixels of the original image
    scores: np.ndarray  # (N,) confidence scores; 1 for ground truth
    difficult: np.ndarray  # (N,) VOC's difficult flag; False for detections
    is_crowd: np.ndarray  # (N,) COCO's crowd regions, which are also `difficult`; False for detections
    areas: np.ndarray  # (N,) COCO's `area` field; NaN where there is none, and for detections

    def select(self, index: np.ndarray) -> "BoxTable":
        """Return the rows that `index`, a boolean mask or an array of row indices, selects."""
        return BoxTable(*(column[index] for column in self))


def make_detection_table(
    image_indices: np.ndarray, labels: np.ndarray, boxes: np.ndarray, scores: np.ndarray
) -> BoxTable:
    """Return a table of detections with float64 `boxes` and `scores`. `BoxTable` documents the shapes."""
    return BoxTable(
        image_indices,
        labels,
        boxes.astype(np.float64),
        scores.astype(np.float64),
        difficult=np.zeros(len(scores), bool),
        is_crowd=np.zeros(len(scores), bool),
        areas=np.full(len(scores), np.nan),
    )


def concatenate_tables(tables: Sequence[BoxTable]) -> BoxTable:
    """Return the rows of all `tables` in order. `tables` may be empty."""
    empty_table = make_detection_table(np.zeros(0, int), np.zeros(0, int), np.zeros((0, 4)), np.zeros(0))
    return BoxTable(*(np.concatenate(columns) for columns in zip(empty_table, *tables, strict=True)))


def make_gt_table(annotations: Sequence[Annotation], class_names: Sequence[str]) -> BoxTable:
    """Return the ground-truth boxes of `annotations`, excluding objects whose class is not in `class_names`."""
    labels = np.array(get_class_indices(get_object_class_names(annotations), class_names), int)
    object_counts = [len(annotation.class_names) for annotation in annotations]
    gt_table = BoxTable(
        np.repeat(np.arange(len(annotations)), object_counts),
        labels,
        np.concatenate([annotation.boxes for annotation in annotations]),
        np.ones(len(labels)),
        np.concatenate([annotation.difficult for annotation in annotations]),
        np.concatenate([annotation.is_crowd for annotation in annotations]),
        np.concatenate([annotation.areas for annotation in annotations]),
    )
    return gt_table.select(labels >= 0)


def _compute_inclusive_areas(boxes: np.ndarray) -> np.ndarray:
    """Return the (N,) areas of `boxes` (4, N). VOC counts pixels inclusively, which adds 1 to width and height."""
    x1, y1, x2, y2 = boxes
    return (x2 - x1 + 1) * (y2 - y1 + 1)


def _compute_elementwise_iou(boxes1: np.ndarray, boxes2: np.ndarray) -> np.ndarray:
    """Return the (N,) IoUs of corresponding columns of `boxes1` and `boxes2`, both (4, N), with inclusive pixels."""
    top_left = np.maximum(boxes1[:2], boxes2[:2])
    bottom_right = np.minimum(boxes1[2:], boxes2[2:])
    widths, heights = (bottom_right - top_left + 1).clip(min=0)
    intersections = widths * heights
    unions = _compute_inclusive_areas(boxes1) + _compute_inclusive_areas(boxes2) - intersections
    return intersections / np.maximum(unions, MIN_AREA)


def _compute_elementwise_ioa(boxes1: np.ndarray, boxes2: np.ndarray) -> np.ndarray:
    """Return the (N,) intersections of `boxes1` and `boxes2`, both (4, N), over the areas of `boxes1`, as in COCO."""
    widths, heights = (np.minimum(boxes1[2:], boxes2[2:]) - np.maximum(boxes1[:2], boxes2[:2])).clip(min=0)
    return widths * heights / np.maximum((boxes1[2:] - boxes1[:2]).prod(axis=0), MIN_AREA)


def _split_into_chunks(candidate_counts: np.ndarray) -> list[np.ndarray]:
    """Return the indices of the nonzero `candidate_counts`, in chunks whose counts total about `PAIRS_PER_CHUNK`."""
    indices = np.flatnonzero(candidate_counts)
    if not len(indices):
        return []
    chunk_ids = candidate_counts[indices].cumsum() // PAIRS_PER_CHUNK
    return np.split(indices, np.flatnonzero(np.diff(chunk_ids)) + 1)


def find_best_overlaps(detections: BoxTable, gt_table: BoxTable, same_class: bool) -> tuple[np.ndarray, np.ndarray]:
    """Find the ground-truth box with the highest IoU for every detection.

    Args:
        detections: N detections.
        gt_table: the ground truth. The candidates of a detection are the boxes of the same image, except crowd regions.
        same_class: whether a candidate must also have the detection's label.

    Returns:
        The (N,) highest IoUs and the (N,) row indices in `gt_table`. A tie selects the lowest row index. Both values
        are 0 for a detection without candidates.
    """
    return _maximize_overlaps(detections, gt_table, ~gt_table.is_crowd, same_class, _compute_elementwise_iou)


def compute_crowd_overlaps(detections: BoxTable, gt_table: BoxTable) -> np.ndarray:
    """Return the (N,) largest fraction of each detection's area that one crowd region of its image and class covers."""
    overlaps, _ = _maximize_overlaps(detections, gt_table, gt_table.is_crowd, True, _compute_elementwise_ioa)
    return overlaps


def _maximize_overlaps(
    detections: BoxTable,
    gt_table: BoxTable,
    candidate_mask: np.ndarray,
    same_class: bool,
    compute_overlaps: Callable[[np.ndarray, np.ndarray], np.ndarray],
) -> tuple[np.ndarray, np.ndarray]:
    """Implement `find_best_overlaps` for the measure `compute_overlaps` and the `gt_table` rows in `candidate_mask`."""
    detection_keys = detections.image_indices
    gt_keys = gt_table.image_indices
    if same_class:
        class_count = 1 + max(detections.labels.max(initial=0), gt_table.labels.max(initial=0))
        detection_keys = detection_keys * class_count + detections.labels
        gt_keys = gt_keys * class_count + gt_table.labels

    # After sorting by key, the candidates of a detection are a contiguous range.
    gt_order = gt_keys.argsort(kind="stable")
    gt_order = gt_order[candidate_mask[gt_order]]
    sorted_gt_keys = gt_keys[gt_order]
    candidate_starts = sorted_gt_keys.searchsorted(detection_keys, "left")
    candidate_counts = sorted_gt_keys.searchsorted(detection_keys, "right") - candidate_starts

    best_overlaps = np.zeros(len(detection_keys))
    best_gt_indices = np.zeros(len(detection_keys), int)
    for chunk in _split_into_chunks(candidate_counts):
        # Enumerate the (detection, candidate) pairs in flat arrays, with one segment per detection.
        segment_lengths = candidate_counts[chunk]
        segment_starts = segment_lengths.cumsum() - segment_lengths
        detection_indices = np.repeat(chunk, segment_lengths)
        offsets = np.arange(len(detection_indices)) - np.repeat(segment_starts, segment_lengths)
        gt_indices = gt_order[candidate_starts[detection_indices] + offsets]

        overlaps = compute_overlaps(detections.boxes[detection_indices].T, gt_table.boxes[gt_indices].T)
        best_overlaps[chunk] = np.maximum.reduceat(overlaps, segment_starts)
        # NumPy has no segmented argmax, so take the lowest index among the pairs that attain the maximum.
        is_best = overlaps == best_overlaps[detection_indices]
        best_gt_indices[chunk] = np.minimum.reduceat(np.where(is_best, gt_indices, len(gt_keys)), segment_starts)
    return best_overlaps, best_gt_indices
