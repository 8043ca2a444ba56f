"""The training targets of anchors and RoIs (section 3.1.2 of the paper), and the sample that contributes a loss."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..config import ModelConfig
from .boxes import (
    clip_boxes_to_image,
    decode_boxes,
    encode_boxes,
    gather_rows,
    get_box_sizes,
    is_inside_image,
    pairwise_iou,
)
from .proposals import Proposals
from .rpn import RPNOutput
from .sampling import generate_uniform, subsample_labels, subsample_labels_stratified
from .structures import IGNORE_INDEX, GroundTruth, ImageBatch

GT_BOXES_PER_CHUNK = 128  # Limits the size of the (B, G, N) IoU matrix if G is large.
HARD_NEGATIVE_IOU = 0.1
MAX_JITTER_DELTA = 0.35  # About half of the jittered boxes then keep an IoU of 0.5.
# The anchors are sampled with an image's seed. These offsets give the other random choices their own streams.
ROI_SEED_OFFSET = 1
JITTER_SEED_OFFSET = 2


class SampledTargets(NamedTuple):
    """A sample of S anchors or RoIs from each image."""

    indices: Tensor  # (B, S) among the candidates
    boxes: Tensor  # (B, S, 4)
    labels: Tensor  # (B, S) 0 for background, 1 or more for objects, IGNORE_INDEX for padding
    deltas: Tensor  # (B, S, 4) regression targets, meaningful for objects only


class Matches(NamedTuple):
    """The result of `match_boxes` for N candidates per image."""

    ious: Tensor  # (B, N) each candidate's highest IoU with a ground-truth box
    matched_gt_indices: Tensor  # (B, N) the index of that box
    is_best_match: Tensor  # (B, N) whether the candidate has, or ties, the highest IoU with some ground-truth box


def match_boxes(candidates: Tensor, valid_mask: Tensor, gt_boxes: Tensor) -> Matches:
    """Match each candidate to the ground-truth box that it overlaps most.

    Args:
        candidates: (B, N, 4), or (N, 4) if all images share them.
        valid_mask: (B, N). The other candidates get an IoU of 0.
        gt_boxes: (B, G, 4).
    """
    best_ious = torch.zeros_like(valid_mask, dtype=torch.float32)
    matched_gt_indices = torch.zeros_like(valid_mask, dtype=torch.int64)
    is_best_match = torch.zeros_like(valid_mask)
    for start in range(0, gt_boxes.shape[1], GT_BOXES_PER_CHUNK):
        ious = pairwise_iou(gt_boxes[:, start : start + GT_BOXES_PER_CHUNK], candidates)  # (B, G, N)
        ious *= valid_mask[:, None]
        max_iou_per_gt = ious.amax(2, keepdim=True)
        is_best_for_gt = (ious == max_iou_per_gt) & (ious > 0)
        is_best_match |= is_best_for_gt.any(1)
        chunk_ious, chunk_indices = ious.max(1)
        matched_gt_indices = torch.where(chunk_ious > best_ious, chunk_indices + start, matched_gt_indices)
        best_ious = torch.maximum(best_ious, chunk_ious)
    return Matches(best_ious, matched_gt_indices, is_best_match)


def label_anchors(rpn: RPNOutput, images: ImageBatch, gt: GroundTruth, config: ModelConfig) -> tuple[Tensor, Matches]:
    """Return each anchor's label (B, A), which is 1, 0 or `IGNORE_INDEX`, and its match.

    Args:
        rpn: supplies the anchors.
        images: supplies the image sizes.
        gt: the ground truth of `images`.
        config: supplies the two IoU thresholds and `edge_anchors`.
    """
    valid_mask = rpn.valid_mask
    if not config.edge_anchors:
        valid_mask = valid_mask & is_inside_image(rpn.anchors, images.image_sizes[:, None])
    matches = match_boxes(rpn.anchors, valid_mask, gt.boxes)
    is_positive = matches.is_best_match | (matches.ious >= config.rpn_positive_iou)
    is_negative = valid_mask & (matches.ious < config.rpn_negative_iou)
    is_ignored = ~(is_positive | is_negative)
    labels = is_positive.long().masked_fill(is_ignored, IGNORE_INDEX)
    return labels, matches


def _sample_indices(
    labels: Tensor, matches: Matches, gt: GroundTruth, num_samples: int, positive_fraction: float, balance: bool
) -> tuple[Tensor, Tensor]:
    """Call `subsample_labels`, or with `balance` its stratified form, in which a stratum is a class of `gt`.

    A hard negative belongs to the class of its entry in `matches`, and all other negatives form stratum 0.

    Args:
        labels: (B, N), positive for objects, 0 for background, or `IGNORE_INDEX`.
        matches: of the N candidates.
        gt: supplies the classes and the seeds.
        num_samples: S.
        positive_fraction: the maximum fraction of positives, or with `balance` the exact one.
        balance: use class-balanced sampling.

    Returns:
        The sampled indices and their labels, (B, S) each.
    """
    if not balance:
        return subsample_labels(labels, num_samples, positive_fraction, gt.seeds)
    overlaps_object = (labels > 0) | (matches.ious >= HARD_NEGATIVE_IOU)
    matched_labels = gt.labels.gather(1, matches.matched_gt_indices) + 1
    strata = torch.where(overlaps_object, matched_labels, 0)
    return subsample_labels_stratified(labels, strata, num_samples, positive_fraction, gt.seeds)


def label_and_sample_anchors(
    rpn: RPNOutput, images: ImageBatch, gt: GroundTruth, config: ModelConfig
) -> SampledTargets:
    """Return the RPN's training sample of `config.rpn_samples` anchors. The arguments are those of `label_anchors`."""
    labels, matches = label_anchors(rpn, images, gt, config)
    indices, labels = _sample_indices(
        labels, matches, gt, config.rpn_samples, config.rpn_positive_share, config.balance
    )
    anchors = gather_rows(rpn.anchors.expand(len(indices), -1, -1), indices)
    matched_gt_boxes = gather_rows(gt.boxes, matches.matched_gt_indices.gather(1, indices))
    return SampledTargets(indices, anchors, labels, encode_boxes(anchors, matched_gt_boxes))


def jitter_gt_boxes(images: ImageBatch, gt: GroundTruth, count: int) -> tuple[Tensor, Tensor]:
    """Return randomly shifted and scaled copies (B, count, 4) of the ground-truth boxes, and a (B, count) valid mask.

    Args:
        images: supplies the image sizes, for clipping.
        gt: its boxes are copied round-robin.
        count: copies per image.
    """
    object_counts = (gt.labels != IGNORE_INDEX).sum(1, keepdim=True)
    gt_indices = torch.arange(count, device=object_counts.device) % object_counts.clamp(min=1)
    source_boxes = gather_rows(gt.boxes, gt_indices)
    uniform = generate_uniform(gt.seeds + JITTER_SEED_OFFSET, 4 * count).view_as(source_boxes)
    deltas = (2 * uniform - 1) * MAX_JITTER_DELTA
    boxes = clip_boxes_to_image(decode_boxes(source_boxes, deltas), images.image_sizes[:, None])
    valid_mask = (object_counts > 0) & (get_box_sizes(boxes).amin(-1) > 0)
    return boxes, valid_mask


def label_and_sample_proposals(
    proposals: Proposals, images: ImageBatch, gt: GroundTruth, delta_std: Tensor, config: ModelConfig
) -> SampledTargets:
    """Return the head's training sample of `config.roi_samples` RoIs.

    The ground-truth boxes are added to the proposals, so that there are positives from the first step.

    Args:
        proposals: the RPN's proposals for `images`.
        images: supplies the image sizes.
        gt: the ground truth of `images`.
        delta_std: (4,), which divides the regression targets.
        config: supplies the IoU threshold and the sampling options.
    """
    rois = torch.cat([proposals.boxes, gt.boxes], 1)
    valid_mask = torch.cat([proposals.valid_mask, gt.labels != IGNORE_INDEX], 1)
    if config.jittered_rois:
        jittered_boxes, jittered_valid_mask = jitter_gt_boxes(images, gt, config.jittered_rois)
        rois = torch.cat([rois, jittered_boxes], 1)
        valid_mask = torch.cat([valid_mask, jittered_valid_mask], 1)

    matches = match_boxes(rois, valid_mask, gt.boxes)
    matched_labels = gt.labels.gather(1, matches.matched_gt_indices) + 1  # The head's class 0 is the background.
    labels = torch.where(matches.ious >= config.roi_positive_iou, matched_labels, 0)
    labels = labels.masked_fill(~valid_mask, IGNORE_INDEX)

    gt = gt._replace(seeds=gt.seeds + ROI_SEED_OFFSET)
    indices, labels = _sample_indices(
        labels, matches, gt, config.roi_samples, config.roi_positive_share, config.balance
    )
    rois = gather_rows(rois, indices)
    matched_gt_boxes = gather_rows(gt.boxes, matches.matched_gt_indices.gather(1, indices))
    return SampledTargets(indices, rois, labels, encode_boxes(rois, matched_gt_boxes) / delta_std)
