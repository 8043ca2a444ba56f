"""`--tile_size`: from the detections in overlapping views of an image to one detection per object.

A view is a tile or the whole image. An object on a seam is truncated in one tile or in several, so its boxes can have
a low IoU, and NMS would keep them all. Two boxes are therefore compared only within the region that both views show.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from ..config import TILE_OVERLAP_FRACTION
from .backends.base import Backend
from .boxes import get_box_centers, get_box_sizes, pairwise_iou
from .postprocessing import Detections

SEAM_MARGIN_FRACTION = 0.02  # of the tile size. A box that ends this near to a seam counts as truncated.
OUTWARD_SIGNS = (-1, -1, 1, 1)  # the direction in which x1, y1, x2 and y2 move when a box grows


class _Match(NamedTuple):
    """Two detections in different views that show the same object."""

    priority: float
    first_index: int
    second_index: int


def _clip_to_window(boxes: Tensor, window: Tensor) -> Tensor:
    """Return `boxes` (..., 4), clipped to `window` (4,)."""
    return boxes.clamp(window[:2].tile(2), window[2:].tile(2))


def _find_overlapping_windows(windows: Tensor, window: Tensor) -> Tensor:
    """Return the indices of the `windows` (N, 4) that overlap `window` (4,)."""
    return (get_box_sizes(_clip_to_window(windows, window)) > 0).all(1).nonzero()[:, 0]


def _find_truncated_sides(boxes: Tensor, windows: Tensor, image_window: Tensor, margin: float) -> Tensor:
    """Return the mask (..., 4) of the sides of `boxes` that are within `margin` of a seam of `windows`, or beyond it.

    `boxes` and `windows` broadcast. An edge that a window shares with `image_window` is not a seam.
    """
    distances = (windows - boxes) * boxes.new_tensor(OUTWARD_SIGNS)
    return (distances < margin) & (windows != image_window)


def _find_fragments(boxes: Tensor, window: Tensor, windows: Tensor, image_window: Tensor, margin: float) -> Tensor:
    """Return the mask (D,) of the truncated `boxes` of the tile `window` of which another of `windows` shows more.

    The visible part of such an object lies within the overlap, and can be too small to classify.
    """
    neighbors = windows[_find_overlapping_windows(windows, window)]  # (K, 4)
    boxes = boxes[:, None]
    own_sides = _find_truncated_sides(boxes, window, image_window, margin)  # (D, 1, 4)
    neighbor_sides = _find_truncated_sides(boxes, neighbors, image_window, margin)  # (D, K, 4)
    is_contained = ((neighbors - boxes) * boxes.new_tensor(OUTWARD_SIGNS) >= 0).all(2)  # (D, K)
    is_less_truncated = (neighbor_sides <= own_sides).all(2) & (neighbor_sides != own_sides).any(2)
    return (is_contained & is_less_truncated).any(1)


def _iterate_matches(views: Sequence[Detections], windows: Tensor, iou_threshold: float) -> Iterator[_Match]:
    """Yield the pairs of one class whose IoU within both `windows` exceeds `iou_threshold`.

    The indices refer to the concatenation of `views`.
    """
    offsets = [0, *accumulate(len(view.scores) for view in views)]
    for first_view_index, first_view in enumerate(views):
        for second_view_index in _find_overlapping_windows(windows, windows[first_view_index]).tolist():
            second_view = views[second_view_index]
            if second_view_index <= first_view_index or not len(first_view.scores) or not len(second_view.scores):
                continue
            shared_window = _clip_to_window(windows[first_view_index], windows[second_view_index])
            ious = pairwise_iou(
                *(_clip_to_window(view.boxes, shared_window)[None] for view in (first_view, second_view))
            )[0]
            is_match = (ious > iou_threshold) & (first_view.labels[:, None] == second_view.labels)
            priorities = (ious * first_view.scores[:, None] * second_view.scores)[is_match].tolist()
            for priority, (row, column) in zip(priorities, is_match.nonzero().tolist(), strict=True):
                yield _Match(priority, offsets[first_view_index] + row, offsets[second_view_index] + column)


def _assign_groups(matches: Iterator[_Match], view_indices: list[int]) -> Tensor:
    """Join the detections of `matches` by descending priority, and return each one's group index, (D,).

    `view_indices` has the view of every detection. Two detections of one view are two objects, and are never joined.
    """
    groups = [{view_index: index} for index, view_index in enumerate(view_indices)]  # the group of each detection
    for match in sorted(matches, reverse=True):
        first_group, second_group = groups[match.first_index], groups[match.second_index]
        if first_group.keys().isdisjoint(second_group):
            first_group.update(second_group)
            for index in second_group.values():
                groups[index] = first_group
    first_indices = torch.tensor([next(iter(group.values())) for group in groups], dtype=torch.long)
    return first_indices.unique(return_inverse=True)[1]


def _merge_groups(
    detections: Detections, group_indices: Tensor, truncated_sides: Tensor, is_from_tile: Tensor
) -> Detections:
    """Return one detection for each group, with the highest score of its members.

    Args:
        detections: the D detections of all views.
        group_indices: (D,), the group of each.
        truncated_sides: (D, 4), the sides at which each meets a seam.
        is_from_tile: (D,), false for those of the whole image.
    """

    def reduce_groups(values: Tensor, reduction: str) -> Tensor:
        """Return the `reduction` over each group, (G, K), of `values` (D, K)."""
        indices = group_indices[:, None].expand_as(values)
        result = values.new_zeros(len(group_indices.unique()), values.shape[1])
        return result.scatter_reduce(0, indices, values, reduction, include_self=False)

    boxes, scores = detections.boxes, detections.scores[:, None]
    top_scores = reduce_groups(scores, "amax")
    # Tiles have the higher resolution. So the whole image's box counts only if it has the top score, and no tile shows
    # the whole object; then it is the only one that counts.
    is_complete = is_from_tile[:, None] & ~truncated_sides.any(1, keepdim=True)
    has_complete_box = reduce_groups(is_complete.float(), "amax") > 0
    has_tile_with_top_score = reduce_groups(scores * is_from_tile[:, None], "amax") == top_scores
    uses_tiles = (has_complete_box | has_tile_with_top_score)[group_indices]  # (D, 1)
    is_used = uses_tiles == is_from_tile[:, None]

    # A side is the weighted mean over the boxes that are not truncated there, or else the outermost of the group.
    weights = scores * get_box_sizes(boxes).prod(1, keepdim=True) * is_used * ~truncated_sides  # (D, 4)
    weight_sums = reduce_groups(weights, "sum")
    mean_sides = reduce_groups(weights / weight_sums[group_indices] * boxes, "sum")
    signs = boxes.new_tensor(OUTWARD_SIGNS)
    outer_sides = reduce_groups(boxes * signs, "amax") * signs
    labels = reduce_groups(detections.labels[:, None], "amax")
    return Detections(torch.where(weight_sums > 0, mean_sides, outer_sides), labels[:, 0], top_scores[:, 0])


def _remove_duplicates(detections: Detections, windows: Tensor, iou_threshold: float) -> Detections:
    """Return `detections` after NMS at `iou_threshold`, by descending score. Merging can make two boxes overlap.

    NMS takes quadratic time, so it runs on the boxes whose centers are in one of `windows` at a time.
    """
    keep_mask = (get_box_sizes(detections.boxes) > 0).all(1)
    centers = get_box_centers(detections.boxes)
    for window in windows:
        indices = (keep_mask & ((centers >= window[:2]) & (centers <= window[2:])).all(1)).nonzero()[:, 0]
        boxes, labels, scores = detections.select_rows(indices)
        keep_mask[indices] = False
        keep_mask[indices[Backend().batched_nms(boxes, scores, labels, iou_threshold)]] = True
    detections = detections.select_rows(keep_mask)
    return detections.select_rows(detections.scores.argsort(descending=True, stable=True))


def merge_tile_detections(
    tile_detections: Sequence[Detections], windows: Tensor, image_detections: Detections | None, iou_threshold: float
) -> Detections:
    """Return the detections of a tiled image, by descending score. All tensors are on the CPU.

    Args:
        tile_detections: the detections of each of T tiles, in the tile's own pixels.
        windows: (T, 4), the tiles in the image's pixels. They cover the image.
        image_detections: the detections in the whole image, or None if it is the only tile.
        iou_threshold: two detections are of one object if their IoU in the region of both views exceeds this.
    """
    image_window = torch.cat([windows.amin(0)[:2], windows.amax(0)[2:]])
    tile_size = float(get_box_sizes(windows).max())
    margin = SEAM_MARGIN_FRACTION * tile_size

    views, truncated_sides = [], []
    for detections, window in zip(tile_detections, windows, strict=True):
        unclipped_boxes = detections.boxes + window[:2].tile(2)  # They can extend into an exported model's padding.
        boxes = _clip_to_window(unclipped_boxes, window)
        is_inside = get_box_sizes(boxes).prod(1) > get_box_sizes(unclipped_boxes).prod(1) / 2
        is_fragment = _find_fragments(boxes, window, windows, image_window, margin)
        views.append(detections._replace(boxes=boxes).select_rows(is_inside & ~is_fragment))
        truncated_sides.append(_find_truncated_sides(views[-1].boxes, window, image_window, margin))
    if image_detections is None:
        return views[0]
    # An object that is smaller than the overlap is complete in some tile.
    is_large = get_box_sizes(image_detections.boxes).amax(1) > TILE_OVERLAP_FRACTION * tile_size
    views.append(image_detections.select_rows(is_large))
    truncated_sides.append(torch.zeros_like(views[-1].boxes, dtype=torch.bool))

    matches = _iterate_matches(views, torch.cat([windows, image_window[None]]), iou_threshold)
    view_indices = [view_index for view_index, view in enumerate(views) for _ in range(len(view.scores))]
    all_detections = Detections(*map(torch.cat, zip(*views, strict=True)))
    is_from_tile = torch.tensor(view_indices, dtype=torch.long) < len(windows)
    group_indices = _assign_groups(matches, view_indices)
    merged_detections = _merge_groups(all_detections, group_indices, torch.cat(truncated_sides), is_from_tile)
    return _remove_duplicates(merged_detections, windows, iou_threshold)
