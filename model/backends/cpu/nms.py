"""Greedy non-maximum suppression that stops early, once it has kept enough boxes."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...boxes import pairwise_iou

BOXES_PER_CHUNK = 384


def _compute_keep_mask(boxes: Tensor, iou_threshold: float) -> Tensor:
    """Return the keep mask (N,) of `boxes` (N, 4), which are sorted by descending score.

    This is a fixed-point iteration: all boxes start as kept, and the kept boxes suppress those with lower scores.
    """
    ious = pairwise_iou(boxes, boxes).numpy()
    overlap_mask = np.triu(ious > np.float64(iou_threshold), 1)  # [i, j]: box i, if it is kept, suppresses box j
    keep_mask: Any = np.ones(len(boxes), bool)
    while True:
        next_keep_mask = ~overlap_mask[keep_mask].any(0)
        if np.array_equal(next_keep_mask, keep_mask):
            return torch.from_numpy(keep_mask)
        keep_mask = next_keep_mask


def nms(boxes: Tensor, iou_threshold: float, max_keep: int) -> Tensor:
    """Run greedy non-maximum suppression on one image, and return an (N,) boolean keep mask.

    Args:
        boxes: (N, 4), sorted by descending score.
        iou_threshold: a box is suppressed if its IoU with a kept box exceeds this.
        max_keep: the mask is defined only up to the first `max_keep` kept boxes.
    """
    boxes = boxes.detach()
    keep_indices = torch.zeros(0, dtype=torch.int64)
    for indices in torch.arange(len(boxes), dtype=torch.int64).split(BOXES_PER_CHUNK):
        if len(keep_indices) > 0:
            max_ious = pairwise_iou(boxes[indices], boxes[keep_indices]).amax(1)
            indices = indices[max_ious.double() <= iou_threshold]
        keep_mask = _compute_keep_mask(boxes[indices], iou_threshold)
        keep_indices = torch.cat([keep_indices, indices[keep_mask]])
        if len(keep_indices) >= max_keep:
            break
    return torch.zeros(len(boxes), dtype=torch.bool).index_fill_(0, keep_indices, True)


def batched_nms(boxes: Tensor, scores: Tensor, labels: Tensor, iou_threshold: float) -> Tensor:
    """Return the indices that NMS keeps within each class, by descending score. See `Backend.batched_nms`."""
    order = scores.argsort(descending=True, stable=True)
    sorted_boxes = boxes[order]
    sorted_labels = labels[order]
    keep_mask = torch.zeros_like(order, dtype=torch.bool)
    for label in sorted_labels.unique():
        class_mask = sorted_labels == label
        keep_mask[class_mask] = nms(sorted_boxes[class_mask], iou_threshold, max_keep=len(boxes))
    return order[keep_mask]
