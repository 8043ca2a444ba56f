"""From the RPN's output for every anchor to the top-scoring regions of interest (RoIs)."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..config import ModelConfig
from .backends.base import Backend
from .boxes import clip_boxes_to_image, decode_boxes, gather_rows, get_box_sizes
from .rpn import RPNOutput
from .structures import ImageBatch


class Proposals(NamedTuple):
    """The RoIs by descending objectness, followed by the intermediate results."""

    boxes: Tensor  # (B, R, 4)
    valid_mask: Tensor  # (B, R) false where fewer than R boxes were kept
    objectness: Tensor  # (B, R) the RPN's probability of an object
    decoded_boxes: Tensor  # (B, A, 4) every anchor after regression
    clipped_boxes: Tensor  # (B, A, 4) and after clipping to the image
    size_mask: Tensor  # (B, A) which of those pass the size filter
    top_indices: Tensor  # (B, N) the anchors that enter NMS: per level by descending score, filtered ones last
    anchor_indices: Tensor  # (B, R) the anchor of each of `boxes`


def _get_top_indices(scores: Tensor, mask: Tensor, count: int) -> Tensor:
    """Return the indices (B, at most `count`) of the highest `scores` (B, N). Those outside `mask` (B, N) come last."""
    return scores.masked_fill(~mask, -torch.inf).argsort(dim=1, descending=True, stable=True)[:, :count]


@torch.no_grad()
def generate_proposals(
    rpn: RPNOutput,
    images: ImageBatch,
    config: ModelConfig,
    pre_nms_top_n: int,
    post_nms_top_n: int,
    backend: Backend,
) -> Proposals:
    """Decode, clip, filter by size, rank and suppress. No gradient flows through the result.

    Args:
        rpn: the RPN's output for `images`.
        images: supplies the image sizes and scales.
        config: supplies `min_proposal_size`, `rpn_nms_thresh` and `geometry`.
        pre_nms_top_n: boxes of each level that enter NMS.
        post_nms_top_n: boxes of all levels that are kept after NMS.
        backend: runs NMS.
    """
    decoded_boxes = decode_boxes(rpn.anchors, rpn.anchor_deltas)
    clipped_boxes = clip_boxes_to_image(decoded_boxes.nan_to_num(0), images.image_sizes[:, None])
    min_sizes = config.min_proposal_size * images.scales[:, None]
    size_mask = rpn.valid_mask & (get_box_sizes(clipped_boxes).amin(-1) >= min_sizes)
    # Sorting by log-odds gives the softmax's order, and avoids its ties where it saturates at 1.0.
    log_odds = rpn.objectness_logits[..., 1] - rpn.objectness_logits[..., 0]

    indices_by_level, keep_masks = [], []
    start = 0
    for anchor_count in rpn.anchors_per_level:
        level = slice(start, start + anchor_count)
        if config.geometry == "torchvision":
            # It filters by size after ranking, so a small box counts toward `pre_nms_top_n`.
            indices = start + _get_top_indices(log_odds[:, level], rpn.valid_mask[:, level], pre_nms_top_n)
            order = _get_top_indices(log_odds.gather(1, indices), size_mask.gather(1, indices), pre_nms_top_n)
            indices = indices.gather(1, order)
        else:
            indices = start + _get_top_indices(log_odds[:, level], size_mask[:, level], pre_nms_top_n)
        indices_by_level.append(indices)
        keep_masks.append(backend.nms(gather_rows(clipped_boxes, indices), config.rpn_nms_thresh, post_nms_top_n))
        start += anchor_count
    top_indices = torch.cat(indices_by_level, 1)
    keep_mask = torch.cat(keep_masks, 1) & size_mask.gather(1, top_indices)

    keep_indices = _get_top_indices(log_odds.gather(1, top_indices), keep_mask, post_nms_top_n)
    anchor_indices = top_indices.gather(1, keep_indices)
    return Proposals(
        boxes=gather_rows(clipped_boxes, anchor_indices),
        valid_mask=keep_mask.gather(1, keep_indices),
        objectness=log_odds.gather(1, anchor_indices).sigmoid(),
        decoded_boxes=decoded_boxes,
        clipped_boxes=clipped_boxes,
        size_mask=size_mask,
        top_indices=top_indices,
        anchor_indices=anchor_indices,
    )
