"""The fraction of a dataset's boxes that the anchors match, and that pass the proposals' size filter."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..config import AnchorConfig, CheckConfig, SizeConfig, TrainConfig
from ..model.anchors import generate_cell_anchors
from ..model.backbones.base import get_backbone_class
from ..model.boxes import get_box_centers, get_box_sizes, is_inside_image, pairwise_iou
from ..options import InputError, format_option
from .annotation import Annotation, get_object_class_names
from .classes import get_class_indices, infer_class_names
from .tiles import select_training_views
from .transforms import get_resize_scale

logger = logging.getLogger(__name__)

MATCH_IOU = 0.5
MAX_UNREACHABLE_FRACTION = 0.5  # of the boxes that overlap no trainable anchor
MIN_MATCH_FRACTION = 0.75
MIN_CLASS_MATCH_FRACTION = 0.25  # The overall fraction does not reveal a rare class of small objects.
MIN_CLASS_BOX_COUNT = 20
MAX_DROPPED_FRACTION = 0.05
MIN_MEDIAN_CELLS = 2  # Smaller boxes fall between the anchor centers, whatever the anchor sizes.
MAX_SUGGESTED_SIDE = 2000
MAX_SUGGESTED_VALUES = 5
SMALL_BOX_SIZE = 32  # pixels; COCO's limit of a small object
MIN_TILE_GAIN = 2  # Tiles cost many passes, so they are suggested only if they enlarge the boxes by this factor.
SUGGESTED_TILE_SIZE = 640


class _ResizedBoxes(NamedTuple):
    boxes: Tensor  # (N, 4)
    image_sizes: Tensor  # (N, 2)
    original_boxes: np.ndarray  # (N, 4), before resizing
    class_names: list[str]  # (N,)

    def compute_match_mask(self, config: AnchorConfig, edge_anchors: bool, scale_factor: float = 1) -> np.ndarray:
        """Return which boxes an anchor of `config` matches, in images that are enlarged by `scale_factor`."""
        ious = compute_best_anchor_ious(
            self.boxes * scale_factor, self.image_sizes * scale_factor, config, edge_anchors
        )
        return (ious >= MATCH_IOU).numpy()


def compute_best_anchor_ious(
    boxes: Tensor, image_sizes: Tensor, config: AnchorConfig, edge_anchors: bool = False
) -> Tensor:
    """Return each box's highest IoU with an anchor that training would use, (N,).

    For each cell anchor, only the nearest allowed cell can be the best, so the grid is not searched.

    Args:
        boxes: (N, 4).
        image_sizes: (N, 2), of each box's image.
        config: the backbone and the anchors.
        edge_anchors: also use the anchors that cross the image boundary.
    """
    best_ious = boxes.new_zeros(len(boxes))
    for stride in get_backbone_class(config.backbone).strides:
        last_cells = (image_sizes // stride - 1).clamp(min=0)
        for cell_anchor in generate_cell_anchors(config, stride):
            cells = ((get_box_centers(boxes) - get_box_centers(cell_anchor)) / stride).round()
            if not edge_anchors:  # Move by whole cells until the anchor's sides are within the image's.
                cells = cells.clamp(
                    (-cell_anchor[:2] / stride).ceil(), ((image_sizes - cell_anchor[2:]) / stride).floor()
                )
            anchors = cell_anchor + stride * torch.minimum(cells.clamp(min=0), last_cells).tile(2)
            ious = pairwise_iou(boxes[:, None], anchors[:, None]).flatten()
            best_ious = torch.maximum(best_ious, ious if edge_anchors else ious * is_inside_image(anchors, image_sizes))
    return best_ious


def _suggest_values(values: np.ndarray, minimum: float, maximum: float) -> tuple[float, ...]:
    """Return a few round numbers in [`minimum`, `maximum`] that span the middle 90% of `values`, about 2x apart."""
    low, high = np.quantile(values, [0.05, 0.95]).clip(minimum, maximum)
    count = int(np.clip(np.ceil(np.log2(high / low)) + 1, 1, MAX_SUGGESTED_VALUES))
    return tuple(sorted({float(f"{value:.2g}") for value in np.geomspace(low, high, count)}))


def _suggest_anchors(resized: _ResizedBoxes, config: CheckConfig | TrainConfig, match_fraction: float) -> Iterator[str]:
    """Yield a line with anchor and size options for `resized`, if they would exceed `match_fraction`."""
    widths, heights = get_box_sizes(resized.boxes).numpy().T
    strides = get_backbone_class(config.backbone).strides
    sizes_in_cells = np.sqrt(widths * heights) / strides[0]
    required_factor = MIN_MEDIAN_CELLS / float(np.median(sizes_in_cells))
    scale_factor = max(1, min(required_factor, MAX_SUGGESTED_SIDE / config.max_size))
    if len(strides) > 1:  # Each further level doubles the anchors, so the scales need to span less than an octave.
        sizes_in_cells = sizes_in_cells.clip(max=np.quantile(sizes_in_cells, 0.05) * np.sqrt(2))
    options: dict[str, Any] = {
        "anchor_scales": _suggest_values(sizes_in_cells * scale_factor, 0.5, 256),
        "anchor_ratios": _suggest_values(heights / widths, 0.05, 20),
    }
    suggested_config = AnchorConfig(**config.to_dict(AnchorConfig) | options)
    suggested_fraction = resized.compute_match_mask(suggested_config, config.edge_anchors, scale_factor).mean()
    if suggested_fraction > match_fraction:
        if scale_factor > 1:
            options["min_size"] = round(config.min_size * scale_factor)
            options["max_size"] = round(config.max_size * scale_factor)
        flags = " ".join(format_option(name, value) for name, value in options.items())
        yield f"  {flags} would match {suggested_fraction:.1%}."


def _describe_box_sizes(boxes: Tensor) -> Iterator[str]:
    widths, heights = get_box_sizes(boxes).numpy().T
    yield f"{'Boxes after resizing':<24}{'5%':>8}{'median':>8}{'95%':>8}"
    for name, values in (("width", widths), ("height", heights), ("height / width", heights / widths)):
        yield f"  {name:<22}" + "".join(f"{value:>8.3g}" for value in np.quantile(values, [0.05, 0.5, 0.95]))


def _describe_matches(resized: _ResizedBoxes, config: CheckConfig | TrainConfig) -> Iterator[str]:
    """Yield the fraction of `resized` that the anchors match, overall and for poorly matched classes."""
    match_mask = resized.compute_match_mask(config, config.edge_anchors)
    match_fraction = float(match_mask.mean())
    yield f"The anchors match {match_fraction:.1%} of the boxes at IoU {MATCH_IOU} or more."
    class_names = infer_class_names(resized.class_names)
    labels = np.array(get_class_indices(resized.class_names, class_names))
    box_counts = np.bincount(labels)
    class_fractions = np.bincount(labels, match_mask) / box_counts
    has_low_recall = (box_counts >= MIN_CLASS_BOX_COUNT) & (class_fractions < MIN_CLASS_MATCH_FRACTION)
    low_recall_labels = np.flatnonzero(has_low_recall)
    for label in low_recall_labels:
        yield f"  They match only {class_fractions[label]:.1%} of the class '{class_names[label]}'."
    if match_fraction < MIN_MATCH_FRACTION or len(low_recall_labels):
        yield from _suggest_anchors(resized, config, match_fraction)


def _describe_size_filter(original_boxes: np.ndarray, min_proposal_size: float) -> Iterator[str]:
    short_sides = (original_boxes[:, 2:] - original_boxes[:, :2]).min(1)
    dropped_fraction = (short_sides < min_proposal_size).mean()
    yield f"The proposal size limit of {min_proposal_size:g} pixels would drop {dropped_fraction:.1%} of the boxes."
    if dropped_fraction > MAX_DROPPED_FRACTION:
        yield f"  --min_proposal_size={int(np.quantile(short_sides, 0.01))} would keep at least 99%."


def _suggest_tiles(resized: _ResizedBoxes) -> Iterator[str]:
    """Yield lines that suggest `--tile_size`, if resizing makes a quarter of the boxes of `resized` small."""
    resized_size, original_size = (
        np.quantile(np.sqrt((boxes[:, 2:] - boxes[:, :2]).prod(1)), 0.25)
        for boxes in (resized.boxes.numpy(), resized.original_boxes)
    )
    if resized_size < SMALL_BOX_SIZE and original_size >= MIN_TILE_GAIN * resized_size:
        yield f"Resizing reduces a quarter of the boxes to {resized_size:.0f} pixels or less, from {original_size:.0f}."
        yield f"  --tile_size={SUGGESTED_TILE_SIZE} would keep their full resolution."


def _resize_boxes(annotations: Sequence[Annotation], config: SizeConfig) -> _ResizedBoxes | None:
    """Return the trainable boxes of `annotations` at the input size of `config`, or None if there are none."""
    annotations = [annotation.filter_trainable() for annotation in annotations if annotation.size]
    if config.tile_size:
        annotations = [view for view in select_training_views(annotations, config.tile_size) if view.window]
    box_counts = [len(annotation.boxes) for annotation in annotations]
    if not sum(box_counts):
        return None
    original_sizes = [annotation.size for annotation in annotations if annotation.size]
    original_boxes = np.concatenate([annotation.boxes for annotation in annotations])
    image_scales = [1 if config.tile_size else get_resize_scale(size, config) for size in original_sizes]
    scales = np.repeat(image_scales, box_counts)[:, None]
    return _ResizedBoxes(
        boxes=torch.from_numpy(original_boxes * scales).float(),
        image_sizes=torch.from_numpy(np.repeat(original_sizes, box_counts, 0) * scales).round().float(),
        original_boxes=original_boxes,
        class_names=get_object_class_names(annotations),
    )


def describe_anchor_statistics(annotations: Sequence[Annotation], config: CheckConfig) -> Iterator[str]:
    """Yield lines about the box sizes in `annotations`, with better options where those of `config` match poorly."""
    if resized := _resize_boxes(annotations, config):
        yield from _describe_box_sizes(resized.boxes)
        yield from _suggest_tiles(resized)
        yield from _describe_matches(resized, config)
        yield from _describe_size_filter(resized.original_boxes, config.min_proposal_size)


def check_anchors(annotations: Sequence[Annotation], config: TrainConfig) -> None:
    """Raise InputError if the RPN of `config` cannot learn most boxes of `annotations`, and warn of a poor match."""
    resized = _resize_boxes(annotations, config)
    if resized is None:
        return
    ious = compute_best_anchor_ious(resized.boxes, resized.image_sizes, config, config.edge_anchors)
    unreachable_fraction = float((ious == 0).float().mean())
    if unreachable_fraction > MAX_UNREACHABLE_FRACTION:
        sizes = f"--min_size={config.min_size} --max_size={config.max_size}"
        message = (
            f"with {sizes}, {unreachable_fraction:.0%} of the boxes overlap no anchor that lies inside the image, so "
            "the RPN cannot learn them. Pass smaller --anchor_scales, larger sizes or --edge_anchors."
        )
        raise InputError("\n".join([message, *_suggest_anchors(resized, config, 0)]))
    match_lines = list(_describe_matches(resized, config))
    size_filter_lines = list(_describe_size_filter(resized.original_boxes, config.min_proposal_size))
    for lines in (list(_suggest_tiles(resized)), match_lines, size_filter_lines):
        if len(lines) > 1:  # A second line is a suggestion.
            logger.warning("\n".join(lines))
