"""Checkpoints of torchvision's `fasterrcnn_resnet50_fpn` and `fasterrcnn_resnet50_fpn_v2`."""

import re
from typing import Any

import torch
from torch import Tensor

from ...config import FPN_OPTIONS, TORCHVISION_NORMALIZATION, ModelConfig
from ...options import InputError
from .coco_weights import get_coco_categories
from .conversion import convert_state_dict
from .format import Checkpoint

# The constructor's defaults, which a state dict does not store.
TORCHVISION_OPTIONS: dict[str, Any] = FPN_OPTIONS | {
    "backbone": "resnet50_fpn",
    "geometry": "torchvision",
    "min_size": 800,
    "max_size": 1333,
    "min_proposal_size": 0.001,
}
V2_OPTIONS: dict[str, Any] = {"rpn_conv_count": 2, "head_conv_count": 4, "fc_count": 1}
BATCH_NORM_EPSILON = 1e-5
COCO_OUTPUT_COUNT = 91  # the background, and COCO's category ids from 1 to 90, of which 10 are unused
UNUSED_CATEGORY_NAME = "N/A"

# Before torchvision 0.13, the pyramid's and the RPN's convolutions were not inside a Sequential.
KEY_MAP = {
    "backbone.body": "backbone.body",
    **{
        f"backbone.fpn.{source}.{index}{suffix}": f"backbone.pyramid.{target}.{index}"
        for source, target in (("inner_blocks", "lateral_convs"), ("layer_blocks", "output_convs"))
        for index in range(4)
        for suffix in (".0", "")
    },
    "rpn.head.conv.0.0": "rpn.conv",
    "rpn.head.conv": "rpn.conv",
    "rpn.head.conv.1.0": "rpn.extra_convs.0",
    "rpn.head.cls_logits": "rpn.score",
    "rpn.head.bbox_pred": "rpn.loc",
    **{f"roi_heads.box_head.{index}.0": f"head.convs.{index}" for index in range(4)},
    "roi_heads.box_head.5": "head.fc6",
    "roi_heads.box_head.fc6": "head.fc6",
    "roi_heads.box_head.fc7": "head.fc7",
    "roi_heads.box_predictor.cls_score": "head.score",
    "roi_heads.box_predictor.bbox_pred": "head.loc",
}
# In v2, a BatchNorm follows each convolution of the pyramid and of the head.
FOLDED_NORM_PATTERN = re.compile(r"((?:backbone\.fpn\.\w+|roi_heads\.box_head)\.\d)\.1\.running_var")
OTHER_HEAD_PREFIXES = ("roi_heads.mask_", "roi_heads.keypoint_")


def _get_state_dict(content: dict[str, Any]) -> dict[str, Tensor]:
    """Return the state dict in `content`, without the prefix that DistributedDataParallel adds."""
    state_dict = content.get("model", content)
    if not isinstance(state_dict, dict):
        return {}
    return {str(name).removeprefix("module."): tensor for name, tensor in state_dict.items()}


def is_torchvision_checkpoint(content: dict[str, Any]) -> bool:
    """Return whether `content` is a state dict of torchvision's `FasterRCNN`, or has one as "model"."""
    return "roi_heads.box_predictor.cls_score.weight" in _get_state_dict(content)


def _fold_batch_norms(source: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return `source` with each BatchNorm outside the body merged into the convolution before it."""
    folded = dict(source)
    for match in filter(None, map(FOLDED_NORM_PATTERN.fullmatch, source)):
        conv, norm = f"{match[1]}.0", f"{match[1]}.1"
        weight, bias, mean, variance = (
            folded.pop(f"{norm}.{name}").float() for name in ("weight", "bias", "running_mean", "running_var")
        )
        scale = weight * (variance + BATCH_NORM_EPSILON).rsqrt()
        folded[f"{conv}.weight"] = source[f"{conv}.weight"] * scale[:, None, None, None]
        folded[f"{conv}.bias"] = bias + (source.get(f"{conv}.bias", 0) - mean) * scale
    return folded


def _cancel_batch_norm_epsilon(state_dict: dict[str, Tensor]) -> None:
    """Scale the BatchNorm weights of `state_dict`, so that our layers compute what they would with an epsilon of 0."""
    for name, variance in state_dict.items():
        if name.endswith(".running_var"):
            state_dict[name.replace("running_var", "weight")].mul_(
                (variance + BATCH_NORM_EPSILON).sqrt() / variance.sqrt()
            )


def _select_classes(state_dict: dict[str, Tensor], class_names: tuple[str, ...]) -> tuple[str, ...]:
    """Return the classes of `state_dict`: `class_names` if it names all, else COCO's, whose unused rows are removed."""
    output_count = len(state_dict["head.score.bias"])
    if len(class_names) == output_count - 1:
        return class_names
    if output_count != COCO_OUTPUT_COUNT:
        raise InputError(
            f"it has {output_count - 1} classes without names; pass their names in order with --classes, "
            "without the background"
        )
    categories = get_coco_categories()
    rows = [index for index, name in enumerate(categories) if name != UNUSED_CATEGORY_NAME]
    for name in ("head.score.weight", "head.score.bias", "head.loc.weight", "head.loc.bias"):
        state_dict[name] = state_dict[name].unflatten(0, (output_count, -1))[rows].flatten(0, 1)
    return tuple(categories[row] for row in rows[1:])


def convert_torchvision_checkpoint(
    content: dict[str, Any], class_names: tuple[str, ...], has_zero_epsilon: bool
) -> Checkpoint:
    """Convert `content`.

    Args:
        content: a state dict, or the dict that torchvision's reference script saves.
        class_names: the value of `--classes`.
        has_zero_epsilon: the body's BatchNorm was trained with an epsilon of 0, as in the published v1 weights.
    """
    source = {
        name: tensor
        for name, tensor in _fold_batch_norms(_get_state_dict(content)).items()
        if not name.endswith(".num_batches_tracked") and not name.startswith(OTHER_HEAD_PREFIXES)
    }
    # An entry of `KEY_MAP` names a module, whose submodules must not match.
    key_map = {name: target for name, target in KEY_MAP.items() if f"{name}.weight" in source or name == target}
    state_dict = convert_state_dict(source, key_map)
    expected_models = "expected torchvision's fasterrcnn_resnet50_fpn or fasterrcnn_resnet50_fpn_v2"
    if len(state_dict) != len(source):
        raise InputError(f"{expected_models}, but it has other layers")

    for name in ("rpn.score.weight", "rpn.score.bias"):  # A sigmoid of x is a softmax of (0, x).
        object_rows = state_dict[name]
        state_dict[name] = torch.stack([torch.zeros_like(object_rows), object_rows], 1).flatten(0, 1)
    if has_zero_epsilon:
        _cancel_batch_norm_epsilon(state_dict)
    class_names = _select_classes(state_dict, class_names)

    options = TORCHVISION_OPTIONS | (V2_OPTIONS if "head.convs.0.weight" in state_dict else {})
    checkpoint = Checkpoint(class_names, TORCHVISION_NORMALIZATION, ModelConfig(**options), state_dict)
    try:
        checkpoint.check_shapes(checkpoint.get_expected_shapes())
    except InputError as error:
        raise InputError(f"{expected_models} with the default anchors, but its {error}") from None
    return checkpoint
