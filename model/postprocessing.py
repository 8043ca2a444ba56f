"""From the head's output to each image's final detections."""

from typing import NamedTuple

import torch
from torch import Tensor

from .backends.base import Backend
from .boxes import EPSILON, clip_boxes_to_image, decode_boxes, pairwise_iou
from .proposals import Proposals
from .roi_head import RoIHeadOutput
from .structures import ImageBatch


class Detections(NamedTuple):
    """Boxes in one image's original pixels."""

    boxes: Tensor  # (D, 4)
    labels: Tensor  # (D,) class indices from 0
    scores: Tensor  # (D,)

    def select_rows(self, index: Tensor) -> "Detections":
        """Return the detections at `index`: (N,) integer indices, or a (D,) mask."""
        return Detections(self.boxes[index], self.labels[index], self.scores[index])

    def to(self, device: torch.device | str) -> "Detections":
        """Return these detections with their tensors on `device`."""
        return Detections(*(tensor.to(device) for tensor in self))


class BoxPredictions(NamedTuple):
    """A box in the original pixels, and a score, for every RoI and class."""

    boxes: Tensor  # (B, R, C, 4), or (R, C, 4) for one image
    scores: Tensor  # (B, R, C), or (R, C); zero for RoIs that are not valid

    def split_images(self) -> "list[BoxPredictions]":
        """Return the predictions of each image of a batch."""
        return [BoxPredictions(boxes, scores) for boxes, scores in zip(self.boxes, self.scores, strict=True)]


def decode_predictions(
    head: RoIHeadOutput, delta_std: Tensor, proposals: Proposals, images: ImageBatch, use_objectness: bool
) -> BoxPredictions:
    """Apply the softmax and the box deltas, and map the boxes to the original images.

    Args:
        head: the head's output for `proposals`.
        delta_std: (4,), the unit of the head's deltas.
        proposals: the RoIs.
        images: supplies the resized and the original sizes.
        use_objectness: multiply each class probability by the RPN's probability of an object.
    """
    class_probabilities = head.class_logits.softmax(-1)[..., 1:]  # (B, R, C), without the background
    scores = class_probabilities * proposals.valid_mask[..., None]
    if use_objectness:
        scores = scores * proposals.objectness[..., None]
    deltas = head.box_deltas[:, :, 1:] * delta_std  # (B, R, C, 4), without the background
    boxes = decode_boxes(proposals.boxes[:, :, None], deltas)
    scale_factors = (images.original_sizes / images.image_sizes).tile(2)  # (B, 4) for x1, y1, x2, y2
    boxes = boxes * scale_factors[:, None, None]
    return BoxPredictions(clip_boxes_to_image(boxes, images.original_sizes[:, None, None]), scores)


def filter_by_score(predictions: BoxPredictions, score_thresh: float) -> Detections:
    """Return the (RoI, class) pairs of one image's `predictions` whose score exceeds `score_thresh`, before NMS."""
    roi_indices, labels = (predictions.scores > score_thresh).nonzero(as_tuple=True)
    return Detections(predictions.boxes[roi_indices, labels], labels, predictions.scores[roi_indices, labels])


def apply_class_nms(candidates: Detections, iou_threshold: float, backend: Backend) -> Detections:
    """Return the `candidates` that `backend`'s per-class NMS keeps at `iou_threshold`, by descending score."""
    keep_indices = backend.batched_nms(candidates.boxes, candidates.scores, candidates.labels, iou_threshold)
    return candidates.select_rows(keep_indices)


def apply_box_voting(detections: Detections, predictions: BoxPredictions, iou_threshold: float) -> Detections:
    """Replace each box by the score-weighted mean of the boxes of its class that overlap it.

    Args:
        detections: one image's detections after NMS.
        predictions: that image's boxes and scores for all RoIs.
        iou_threshold: a box votes if its IoU with the detection exceeds this.
    """
    boxes = detections.boxes[:, None]  # (D, 1, 4)
    voter_boxes = predictions.boxes.transpose(0, 1)[detections.labels]  # (D, R, 4)
    voter_scores = predictions.scores.T[detections.labels]  # (D, R)
    overlap_mask = pairwise_iou(boxes, voter_boxes)[:, 0] > iou_threshold
    weights = (voter_scores * overlap_mask)[..., None]  # (D, R, 1)
    offsets = (weights * (voter_boxes - boxes)).sum(1) / weights.sum(1).clamp(min=EPSILON)
    return detections._replace(boxes=detections.boxes + offsets)
