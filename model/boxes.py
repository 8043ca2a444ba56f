"""Box arithmetic. Boxes are (..., 4), and every function broadcasts over the leading dimensions."""

import math

import torch
from torch import Tensor

SCALE_CLAMP = math.log(1000 / 16)  # The upper limit of dw and dh, which keeps exp() finite.
EPSILON = 1e-6


def get_box_sizes(boxes: Tensor) -> Tensor:
    """Return the widths and heights (..., 2) of `boxes` (..., 4)."""
    return boxes[..., 2:] - boxes[..., :2]


def get_box_centers(boxes: Tensor) -> Tensor:
    """Return the centers' x and y (..., 2) of `boxes` (..., 4)."""
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def pairwise_iou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """Return the intersection over union (..., N, M) of `boxes1` (..., N, 4) with `boxes2` (..., M, 4).

    Boxes without area give 0. The (N, M) intermediates are large, so they are updated in place.
    """
    left1, top1, right1, bottom1 = boxes1.movedim(-1, 0).contiguous()[..., :, None]  # each (..., N, 1)
    left2, top2, right2, bottom2 = boxes2.movedim(-1, 0).contiguous()[..., None, :]  # each (..., 1, M)
    width = torch.minimum(right1, right2).sub_(torch.maximum(left1, left2)).clamp_(min=0)
    height = torch.minimum(bottom1, bottom2).sub_(torch.maximum(top1, top2)).clamp_(min=0)
    intersection = width.mul_(height)
    area1 = (right1 - left1) * (bottom1 - top1)
    area2 = (right2 - left2) * (bottom2 - top2)
    union = (area1 + area2).sub_(intersection)
    return intersection.div_(union.clamp_(min=EPSILON**2))


def encode_boxes(source_boxes: Tensor, target_boxes: Tensor) -> Tensor:
    """Return the deltas (..., 4) that transform `source_boxes` (..., 4) into `target_boxes` (..., 4).

    This is equation 2 of the paper. The result is finite even for boxes without area.
    """
    source_sizes = get_box_sizes(source_boxes).clamp(min=EPSILON)
    target_sizes = get_box_sizes(target_boxes).clamp(min=EPSILON)
    dx_dy = (get_box_centers(target_boxes) - get_box_centers(source_boxes)) / source_sizes
    dw_dh = (target_sizes / source_sizes).log()
    return torch.cat([dx_dy, dw_dh], -1)


def decode_boxes(source_boxes: Tensor, deltas: Tensor) -> Tensor:
    """Return `source_boxes` (..., 4) transformed by `deltas` (..., 4). This is the inverse of `encode_boxes`."""
    source_sizes = get_box_sizes(source_boxes)
    centers = get_box_centers(source_boxes) + deltas[..., :2] * source_sizes
    half_sizes = source_sizes * deltas[..., 2:].clamp(max=SCALE_CLAMP).exp() / 2
    return torch.cat([centers - half_sizes, centers + half_sizes], -1)


def clip_boxes_to_image(boxes: Tensor, image_sizes: Tensor) -> Tensor:
    """Return `boxes` (..., 4) clipped to images with the widths and heights `image_sizes` (..., 2)."""
    return torch.minimum(boxes.clamp(min=0), image_sizes.tile(2))


def is_inside_image(boxes: Tensor, image_sizes: Tensor) -> Tensor:
    """Return whether each of `boxes` (..., 4) lies within the widths and heights `image_sizes` (..., 2)."""
    return ((boxes[..., :2] >= 0) & (boxes[..., 2:] <= image_sizes)).all(-1)


def gather_rows(rows: Tensor, indices: Tensor) -> Tensor:
    """Return (B, M, columns): for each image, the `rows` (B, N, columns) at its `indices` (B, M)."""
    return rows.gather(1, indices[..., None].expand(-1, -1, rows.shape[-1]))
