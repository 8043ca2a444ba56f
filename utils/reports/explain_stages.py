"""The figures and numbers of the nine stages of the `explain` page. The text is in `templates/explain.html`."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from PIL import Image, ImageEnhance
from torch import Tensor

from ...model.boxes import get_box_centers, get_box_sizes
from ...model.faster_rcnn import FasterRCNN, FasterRCNNOutput
from ...model.poolers import (
    ROI_SIZE,
    MeanRoIAlign,
    RoIPool,
    assign_rois_to_levels,
    round_to_cells,
    select_pooled_levels,
)
from ...model.postprocessing import Detections
from ...model.rpn import RPNOutput
from ...model.structures import IGNORE_INDEX, FeatureMap, GroundTruth, ImageBatch
from ...model.targets import SampledTargets, label_anchors
from ..drawing import BoxOverlay, get_class_color, make_class_overlays
from .explain_drawing import (
    GRAY,
    GREEN,
    MAX_DRAWN_BOXES,
    MEDIUM_FIGURE_SIZE,
    RED,
    SMALL_FIGURE_SIZE,
    THICK_LINE_FACTOR,
    THIN_LINE_FACTOR,
    WHITE,
    YELLOW,
    compute_margin,
    draw_figure,
    draw_heatmap,
    make_box_overlays,
    make_grid_overlays,
    make_numbered_overlays,
    make_point_overlays,
    select_evenly,
)

ADJACENT_CELL_COUNT = 5
TOP_ANCHOR_COUNT = 5
TOP_PROPOSAL_COUNT = 10
TOP_CLASS_COUNT = 5
LABELED_DETECTION_COUNT = 6
TRACKED_BOXES_PER_STEP = 6
DIMMED_BRIGHTNESS = 0.55
HEATMAP_OPACITY = 0.65
# In pixels:
BOX_SET_MARGIN = 60
CLIPPED_BOX_MARGIN = 16
POOLED_HEATMAP_SIZE = 280

type TemplateVariables = dict[str, Any]


class ExplainContext(NamedTuple):
    """The model and its input."""

    model: FasterRCNN
    images: ImageBatch  # a batch of one image
    image: Image.Image  # that resized image, without the padding


class BoxFigure(NamedTuple):
    """A figure of a set of boxes."""

    image: Image.Image
    box_count: int  # includes the boxes that are not drawn


def _draw_box_set(context: ExplainContext, overlays: Sequence[BoxOverlay]) -> Image.Image:
    """Return a medium figure of `overlays`, with a margin for boxes that cross the image boundary."""
    return draw_figure(context.image, overlays, MEDIUM_FIGURE_SIZE, BOX_SET_MARGIN)


def _get_anchors(rpn: RPNOutput) -> Tensor:
    """Return the anchors (A, 4) of the only image of `rpn`."""
    return rpn.anchors.view(-1, 4)


def _get_objectness(rpn: RPNOutput) -> Tensor:
    """Return the probability (A,) that an anchor of `rpn` is an object."""
    return rpn.objectness_logits[0].softmax(1)[:, 1]


def _reshape_first_level(values: Tensor, features: Sequence[FeatureMap], rpn: RPNOutput) -> Tensor:
    """Return the per-anchor `values` (A, ...) of the first level as (rows, columns, anchors per cell, ...)."""
    row_count, column_count = features[0].tensor.shape[2:]
    return values[: rpn.anchors_per_level[0]].unflatten(0, (row_count, column_count, -1))


def _find_top_roi_index(output: FasterRCNNOutput) -> int:
    """Return the index of the valid RoI of `output` with the highest probability of any object class."""
    top_class_scores = output.head.class_logits[0].softmax(1)[:, 1:].amax(1)
    return int((top_class_scores * output.proposals.valid_mask[0]).argmax())


def describe_backbone(context: ExplainContext) -> TemplateVariables:
    """Return stage 1: the sizes, every layer's shape, and heatmaps of the first layer of a stride and of the last."""
    images = context.images
    feature_maps = context.model.backbone.forward_intermediates(images)
    last_name = list(feature_maps)[-1]
    heatmap_size = draw_figure(context.image, long_side=SMALL_FIGURE_SIZE).size
    heatmaps = {}
    previous_stride = None
    for name, feature_map in feature_maps.items():
        if feature_map.stride != previous_stride or name == last_name:
            column_count, row_count = feature_map.valid_sizes[0].int().tolist()
            channel_means = feature_map.tensor[0, :, :row_count, :column_count].mean(0)
            heatmaps[name] = draw_heatmap(channel_means, heatmap_size)
        previous_stride = feature_map.stride
    return {
        "original_size": images.original_sizes[0].int().tolist(),
        "resized_size": context.image.size,
        "scale": float(images.scales[0]),
        "size_divisibility": context.model.backbone.size_divisibility,
        "source_name": type(context.model.backbone).__module__.rpartition(".")[2],
        "input_shape": images.tensor.shape[1:],
        "layers": [(name, layer.stride, layer.tensor.shape[1:]) for name, layer in feature_maps.items()],
        "image": draw_figure(context.image),
        "heatmaps": heatmaps,
    }


def describe_cell_anchors(context: ExplainContext) -> TemplateVariables:
    """Return stage 2: the anchors of one cell of the first level."""
    config = context.model.config
    anchors = context.model.rpn.cell_anchors[0]
    scale_count = len(config.anchor_scales)
    offsets = context.images.image_sizes / 2 - get_box_centers(anchors)
    centered_anchors = anchors + offsets.tile(2)
    overlays = make_numbered_overlays(centered_anchors, boxes_per_color=scale_count)
    margin = compute_margin(context.image, overlays)

    table_boxes = anchors.clone()
    if config.geometry == "caffe":
        table_boxes[:, 2:] -= 1  # Caffe's published table counts pixels inclusively.
    sizes = get_box_sizes(anchors).tolist()
    rows = [
        (overlay, config.anchor_ratios[index // scale_count], sizes[index], table_boxes[index].tolist())
        for index, overlay in enumerate(overlays)
    ]
    return {"image": draw_figure(context.image, overlays, margin=margin), "rows": rows}


def describe_anchor_grid(context: ExplainContext, features: Sequence[FeatureMap], rpn: RPNOutput) -> TemplateVariables:
    """Return stage 3: the anchors of `rpn` on the first level of `features`."""
    grid = _reshape_first_level(_get_anchors(rpn), features, rpn)
    row_count, column_count, anchors_per_cell, _ = grid.shape
    cell_centers = get_box_centers(grid[:, :, 0]).flatten(0, 1)
    adjacent_anchors = grid[row_count // 2, column_count // 2 :, anchors_per_cell // 2][:ADJACENT_CELL_COUNT]
    adjacent_overlays = [BoxOverlay(box, get_class_color(index)) for index, box in enumerate(adjacent_anchors.tolist())]
    return {
        "row_count": row_count,
        "column_count": column_count,
        "anchors_per_cell": anchors_per_cell,
        "anchors_per_level": rpn.anchors_per_level,
        "anchors_shape": _get_anchors(rpn).shape,
        "centers_image": draw_figure(context.image, make_point_overlays(cell_centers, YELLOW)),
        "adjacent_anchors_image": draw_figure(context.image, adjacent_overlays),
    }


def describe_objectness(context: ExplainContext, output: FasterRCNNOutput) -> TemplateVariables:
    """Return stage 4: the highest objectness in every cell of the first level of `output`."""
    rpn = output.rpn
    objectness = _get_objectness(rpn)
    cell_scores = _reshape_first_level(objectness, output.features, rpn).amax(2)
    row_count, column_count = cell_scores.shape
    stride = output.features[0].stride
    heatmap = draw_heatmap(cell_scores, (column_count * stride, row_count * stride), max_value=1)
    heatmap = heatmap.crop((0, 0, *context.image.size))
    return {
        "logits_shape": rpn.objectness_logits.shape[1:],
        "deltas_shape": rpn.anchor_deltas.shape[1:],
        "object_count": int((objectness[rpn.valid_mask[0]] > 0.5).sum()),
        "heatmap": draw_figure(heatmap),
        "blended_image": draw_figure(Image.blend(context.image, heatmap, HEATMAP_OPACITY)),
    }


def describe_regression(context: ExplainContext, output: FasterRCNNOutput) -> TemplateVariables:
    """Return stage 5: the highest-scoring anchors of `output`, before and after their deltas are applied."""
    rpn, proposals = output.rpn, output.proposals
    objectness = _get_objectness(rpn)
    indices = proposals.top_indices[0]  # These are sorted only within a level.
    ranking = (objectness * proposals.size_mask[0])[indices].argsort(descending=True, stable=True)
    indices = indices[ranking[:TOP_ANCHOR_COUNT]]
    anchor_overlays = make_numbered_overlays(_get_anchors(rpn)[indices])
    decoded_overlays = make_numbered_overlays(proposals.decoded_boxes[0, indices])
    rows = zip(anchor_overlays, objectness[indices].tolist(), rpn.anchor_deltas[0, indices].tolist(), strict=True)
    margin = compute_margin(context.image, [*anchor_overlays, *decoded_overlays])
    return {
        "anchors_image": draw_figure(context.image, anchor_overlays, margin=margin),
        "decoded_image": draw_figure(context.image, decoded_overlays, margin=margin),
        "rows": list(rows),
    }


def describe_proposals(context: ExplainContext, output: FasterRCNNOutput) -> TemplateVariables:
    """Return stage 6: one sample of the boxes of `output`, followed through the steps of `generate_proposals`."""
    proposals = output.proposals
    decoded_boxes = proposals.decoded_boxes[0]
    clipped_boxes = proposals.clipped_boxes[0]
    size_mask = proposals.size_mask[0]
    top_indices = proposals.top_indices[0][size_mask[proposals.top_indices[0]]]
    rois = proposals.boxes[0, proposals.valid_mask[0]]
    roi_indices = proposals.anchor_indices[0, proposals.valid_mask[0]]
    indices_by_step = {  # the anchors that remain after each step
        "clipped": torch.arange(len(clipped_boxes)),
        "size_filtered": size_mask.nonzero()[:, 0],
        "pre_nms": top_indices,
        "post_nms": roi_indices,
    }

    # A uniform sample would have no box that survives, so it has some that each step discards, and some RoIs.
    discarded_indices = {
        step: select_evenly(previous[~torch.isin(previous, remaining)], TRACKED_BOXES_PER_STEP)
        for (_, previous), (step, remaining) in pairwise(indices_by_step.items())
    }
    sample = torch.cat([*discarded_indices.values(), select_evenly(roi_indices, TRACKED_BOXES_PER_STEP)])
    decoded_overlays = make_box_overlays(decoded_boxes[sample], YELLOW)
    decoded_margin = min(compute_margin(context.image, decoded_overlays), max(context.image.size) // 2)
    dimmed_image = ImageEnhance.Brightness(context.image).enhance(DIMMED_BRIGHTNESS)

    def draw_step(overlays: Sequence[BoxOverlay], box_count: int, margin: int = CLIPPED_BOX_MARGIN) -> BoxFigure:
        return BoxFigure(draw_figure(dimmed_image, overlays, MEDIUM_FIGURE_SIZE, margin), box_count)

    figures = {"decoded": draw_step(decoded_overlays, len(decoded_boxes), decoded_margin)}
    for step, remaining in indices_by_step.items():
        overlays = make_box_overlays(clipped_boxes[sample[torch.isin(sample, remaining)]], YELLOW)
        if step in discarded_indices:
            overlays += make_box_overlays(clipped_boxes[discarded_indices[step]], RED, line_width_factor=1)
        figures[step] = draw_step(overlays, len(remaining))
    top_rois = rois[:TOP_PROPOSAL_COUNT]
    figures["top"] = draw_step(make_box_overlays(top_rois, GREEN), len(top_rois))
    return {
        "clipped_count": int((clipped_boxes != decoded_boxes).any(1).sum()),
        "min_side": context.model.config.min_proposal_size * float(context.images.scales[0]),
        "sample_size": len(sample),
        "figures": figures,
    }


def describe_pooling(context: ExplainContext, output: FasterRCNNOutput) -> TemplateVariables:
    """Return stage 7: the bins and the pooled features of the highest-scoring RoI of `output`, on its level."""
    pooler = context.model.head.pooler
    roi = output.proposals.boxes[0, _find_top_roi_index(output)]
    roi_batch = roi[None, None]
    pooled_features = pooler(output.features, roi_batch)[0]
    strides = [level.stride for level in select_pooled_levels(output.features)]
    stride = strides[int(assign_rois_to_levels(roi_batch, strides))]

    is_rounded = isinstance(pooler, RoIPool)
    if is_rounded:
        cell_box = round_to_cells(roi, stride)
        cell_box[2:] += 1  # The last row and column are inclusive.
    else:
        cell_box = roi / stride
    roi_overlay = BoxOverlay(roi.tolist(), YELLOW, "RoI", THICK_LINE_FACTOR)
    bin_overlays = make_grid_overlays((cell_box * stride).tolist(), ROI_SIZE, WHITE)
    return {
        "is_rounded": is_rounded,
        "reduction": "mean" if isinstance(pooler, MeanRoIAlign) else "maximum",
        "stride": stride,
        "size_in_cells": get_box_sizes(cell_box).tolist(),
        "bins_per_side": ROI_SIZE,
        "pooled_shape": pooled_features.shape,
        "image": draw_figure(context.image, [roi_overlay, *bin_overlays]),
        "heatmap": draw_heatmap(pooled_features.mean(0), (POOLED_HEATMAP_SIZE, POOLED_HEATMAP_SIZE)),
    }


def _draw_detections(context: ExplainContext, detections: Detections, labeled_count: int) -> BoxFigure:
    """Draw all `detections`, with a text label on the `labeled_count` highest-scoring ones."""
    detections = detections.select_rows(detections.scores.argsort(descending=True))
    boxes = detections.boxes * (context.images.image_sizes / context.images.original_sizes).tile(2)
    class_names = context.model.class_names
    overlays = make_class_overlays(boxes.numpy(), detections.labels.tolist(), class_names, detections.scores.tolist())
    for index in range(labeled_count, len(overlays)):
        overlays[index] = overlays[index]._replace(label="", line_width_factor=THIN_LINE_FACTOR)
    return BoxFigure(draw_figure(context.image, overlays), len(overlays))


def describe_detections(
    context: ExplainContext, output: FasterRCNNOutput, candidate_score_thresh: float, score_thresh: float
) -> TemplateVariables:
    """Return stage 8: the detections before and after NMS, and the class probabilities of the RoI of stage 7.

    Args:
        context: the model and its input.
        output: the result of inference.
        candidate_score_thresh: the threshold that `output` was computed with.
        score_thresh: the threshold of the last figure.
    """
    model = context.model
    class_logits = output.head.class_logits[0]
    box_deltas = output.head.box_deltas[0]
    if model.config.shared_boxes:
        box_deltas = box_deltas[:, 0]
    detections = output.detections[0]
    final_detections = detections.select_rows(detections.scores > score_thresh)

    class_names = ["background", *model.class_names]
    colors = [GRAY, *map(get_class_color, range(len(model.class_names)))]
    scores = class_logits[_find_top_roi_index(output)].softmax(0)
    top_labels = scores.argsort(descending=True)[:TOP_CLASS_COUNT].tolist()
    return {
        "logits_shape": class_logits.shape,
        "deltas_shape": box_deltas.shape,
        "candidate_score_thresh": candidate_score_thresh,
        "score_thresh": score_thresh,
        "pre_nms": _draw_detections(context, output.candidates[0], labeled_count=0),
        "post_nms": _draw_detections(context, detections, LABELED_DETECTION_COUNT),
        "final": _draw_detections(context, final_detections, MAX_DRAWN_BOXES),
        "top_classes": [(class_names[label], colors[label], float(scores[label])) for label in top_labels],
    }


def _describe_sample(context: ExplainContext, targets: SampledTargets) -> TemplateVariables:
    """Return a figure of the positive and negative boxes of `targets`, and their counts."""
    positive_boxes = targets.boxes[targets.labels > 0]
    negative_boxes = targets.boxes[targets.labels == 0]
    overlays = make_box_overlays(positive_boxes, GREEN, line_width_factor=1) + make_box_overlays(negative_boxes, RED)
    return {
        "image": _draw_box_set(context, overlays),
        "positive_count": len(positive_boxes),
        "negative_count": len(negative_boxes),
    }


def describe_targets(context: ExplainContext, rpn: RPNOutput, gt: GroundTruth) -> TemplateVariables:
    """Return stage 9: the labels of the anchors of `rpn`, and the samples of a training pass with the objects `gt`."""
    model = context.model
    training_output = model.forward_train(context.images, gt)
    gt_mask = gt.labels != IGNORE_INDEX
    gt_overlays = make_class_overlays(gt.boxes[gt_mask].numpy(), gt.labels[gt_mask].tolist(), model.class_names)

    anchor_labels, _ = label_anchors(rpn, context.images, gt, model.config)
    anchor_figures = {}
    for name, label, color in (("positive", 1, GREEN), ("negative", 0, RED), ("ignored", IGNORE_INDEX, GRAY)):
        anchors = _get_anchors(rpn)[anchor_labels[0] == label]
        anchor_figures[name] = BoxFigure(_draw_box_set(context, make_box_overlays(anchors, color)), len(anchors))
    return {
        "proposal_count": int(training_output.proposals.valid_mask.sum()),
        "gt_figure": BoxFigure(_draw_box_set(context, gt_overlays), len(gt_overlays)),
        "anchor_figures": anchor_figures,
        "samples": {
            "anchors": _describe_sample(context, training_output.anchor_targets),
            "RoIs": _describe_sample(context, training_output.roi_targets),
        },
    }
