"""Checkpoints of chenyuntc/simple-faster-rcnn-pytorch."""

import logging
from typing import Any

import torch
from torch import Tensor

from ...config import REFERENCE_CAFFE_NORMALIZATION, TORCHVISION_NORMALIZATION, ModelConfig
from ...data.classes import VOC_CLASSES
from ...model.backbones.vgg16 import CONV_NAMES, POOLED_CONV_NAMES, TORCHVISION_CONV_INDICES
from ...options import InputError
from .conversion import convert_state_dict
from .format import Checkpoint

logger = logging.getLogger(__name__)

REFERENCE_KEY_MAP = {
    **{f"extractor.{i}": f"backbone.{name}" for i, name in zip(TORCHVISION_CONV_INDICES, CONV_NAMES, strict=True)},
    "rpn.conv1": "rpn.conv",
    "rpn.score": "rpn.score",
    "rpn.loc": "rpn.loc",
    "head.classifier.0": "head.fc6",
    "head.classifier.2": "head.fc7",
    "head.classifier.3": "head.fc7",  # with a dropout layer before it
    "head.score": "head.score",
    "head.cls_loc": "head.loc",
}
DELTA_PARAMETERS = ("rpn.loc.weight", "rpn.loc.bias", "head.loc.weight", "head.loc.bias")
STORED_OPTIONS = ("min_size", "max_size", "rpn_sigma", "roi_sigma")
TORCHVISION_FIRST_BIASES = (0.4034, 0.3778, 0.4644, -0.3228)  # conv1_1 is frozen, so these identify the VGG16.


def is_reference_checkpoint(content: dict[str, Any]) -> bool:
    state_dict = content.get("model", content)
    return isinstance(state_dict, dict) and "extractor.0.weight" in state_dict and "head.cls_loc.weight" in state_dict


def has_torchvision_weights(state_dict: dict[str, Tensor]) -> bool:
    """Return whether the first convolution in `state_dict` is that of torchvision's VGG16."""
    biases = state_dict.get("backbone.conv1_1.bias", torch.empty(0))[:4].float()
    return len(biases) == 4 and torch.allclose(biases, biases.new_tensor(TORCHVISION_FIRST_BIASES), atol=2e-3)


def convert_reference_checkpoint(
    content: dict[str, Any], class_names: tuple[str, ...], caffe_pretrain: bool | None
) -> Checkpoint:
    """Convert `content`. `class_names` and `caffe_pretrain` supply what the file does not store."""
    source = content.get("model", content)
    stored_options = content.get("config", {})
    state_dict = convert_state_dict(source, REFERENCE_KEY_MAP)
    for name in DELTA_PARAMETERS:  # from dy, dx, dh, dw to dx, dy, dw, dh
        state_dict[name] = state_dict[name].unflatten(0, (-1, 4))[:, [1, 0, 3, 2]].flatten(0, 1)

    if has_torchvision_weights(state_dict):
        caffe_pretrain = False
    elif "caffe_pretrain" in stored_options:
        caffe_pretrain = bool(stored_options["caffe_pretrain"])  # as the reference interprets it
    elif caffe_pretrain is None:
        raise InputError(
            "it is a bare state dict, which does not store its input normalization. "
            "Pass --caffe_pretrain=true if it was trained from Caffe's VGG16, or else --caffe_pretrain=false"
        )

    class_count = len(state_dict["head.score.bias"]) - 1
    if len(class_names) != class_count:
        if class_count != len(VOC_CLASSES):
            raise InputError(f"it has {class_count} classes without names; pass their names in order with --classes")
        class_names = VOC_CLASSES

    channels: Any = [len(state_dict[f"backbone.{name}.bias"]) for name in (*POOLED_CONV_NAMES, CONV_NAMES[-1])]
    model_config = ModelConfig(
        **{name: stored_options[name] for name in STORED_OPTIONS if name in stored_options},
        use_drop="head.classifier.3.weight" in source,
        channels=channels,
        fc_size=len(state_dict["head.fc6.bias"]),
    )
    normalization = REFERENCE_CAFFE_NORMALIZATION if caffe_pretrain else TORCHVISION_NORMALIZATION
    if "config" not in content:
        logger.warning(
            "a bare state dict is assumed to be the reference's (chenyuntc/simple-faster-rcnn-pytorch). "
            "bubbliiiing/faster-rcnn-pytorch writes the same keys with other conventions for the input normalization, "
            "the anchors and the box deltas, so its weights give wrong detections"
        )
    return Checkpoint(class_names, normalization, model_config, state_dict)
