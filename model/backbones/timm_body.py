"""A classification network from timm as the body of a feature pyramid. timm is imported on first use."""

import re
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from ...config import FPN_SUFFIX, Normalization
from ...options import InputError, suggest_closest_match
from ..layers import FrozenBatchNorm2d
from .base import PretrainedConfig

BODY_STRIDES = (4, 8, 16, 32)
# timm's default ResNet-50 has another training recipe. Published detectors start from torchvision's weights.
DEFAULT_TAGS = {"resnet50": "tv_in1k"}
# timm reads other names, such as "hf-hub:..." and "local-dir:...", from a repository or a directory.
MODEL_NAME_PATTERN = re.compile(r"(?P<architecture>\w+)(\.(?P<tag>[\w-]+))?", re.ASCII)
PROBE_HEIGHT = 96
PROBE_WIDTH = 160


def _parse_backbone_name(backbone: str) -> tuple[str, str | None]:
    """Return the architecture and the pretrained tag in `backbone`, which is ARCHITECTURE[.TAG]_fpn.

    The name may come from an untrusted checkpoint, so only an architecture in timm's own registry is accepted.
    """
    import timm

    match = MODEL_NAME_PATTERN.fullmatch(backbone.removesuffix(FPN_SUFFIX))
    if match is None:
        raise InputError(f"--backbone={backbone}: expected the plain name of a timm model before {FPN_SUFFIX}")
    architecture = match["architecture"]
    if not timm.is_model(architecture):
        suggestion = suggest_closest_match(backbone, (name + FPN_SUFFIX for name in timm.list_models()))
        raise InputError(f"--backbone={backbone}: timm {timm.__version__} has no model {architecture}{suggestion}")
    return architecture, match["tag"] or DEFAULT_TAGS.get(architecture)


def _make_unsupported_model_error(backbone: str, cause: str) -> InputError:
    """Return the error for a timm model, named by `backbone`, that cannot be a body because of `cause`."""
    return InputError(
        f"--backbone={backbone}: expected a convolutional model with feature maps at the strides "
        f"{', '.join(map(str, BODY_STRIDES))} for any image size, but {cause}"
    )


def _create_feature_extractor(backbone: str, **options: Any) -> Any:
    """Return the `features_only` form of the model that `backbone` names, with `options` and without weights."""
    import timm

    architecture, _ = _parse_backbone_name(backbone)
    try:
        return timm.models.model_entrypoint(architecture)(pretrained=False, features_only=True, **options)
    except (RuntimeError, AssertionError, AttributeError, TypeError, IndexError) as error:
        raise _make_unsupported_model_error(backbone, f"timm cannot extract its features ({error})") from None


@cache
def find_output_indices(backbone: str) -> tuple[int, ...]:
    """Return timm's `out_indices` for `BODY_STRIDES`. Raise `InputError` if the model of `backbone` is unsuitable."""
    with torch.device("meta"), torch.random.fork_rng([]):
        body = _create_feature_extractor(backbone)
    index_by_stride = {feature["reduction"]: index for index, feature in enumerate(body.feature_info.info)}
    if not index_by_stride.keys() >= set(BODY_STRIDES):
        raise _make_unsupported_model_error(backbone, f"its strides are {', '.join(map(str, index_by_stride))}")
    if body.pretrained_cfg.get("fixed_input_size"):
        raise _make_unsupported_model_error(backbone, "its input size is fixed")
    return tuple(index_by_stride[stride] for stride in BODY_STRIDES)


def _replace_batch_dependent_layers(module: nn.Module) -> None:
    """Freeze every BatchNorm below `module`, and disable dropout, so that an image's features depend only on it."""
    from timm.layers.drop import DropPath

    for name, child in module.named_children():
        if isinstance(child, nn.BatchNorm2d):
            # timm's BatchNormAct2d includes the activation, as `act`.
            setattr(module, name, FrozenBatchNorm2d(child, getattr(child, "act", None)))
        elif isinstance(child, nn.Dropout):
            child.p = 0
        elif isinstance(child, DropPath):
            child.drop_prob = 0
        else:
            _replace_batch_dependent_layers(child)


def build_body(backbone: str) -> Any:
    """Return the body of `backbone`, a module from (B, 3, H, W) to a list with a tensor for each of `BODY_STRIDES`."""
    body = _create_feature_extractor(backbone, out_indices=find_output_indices(backbone))
    _replace_batch_dependent_layers(body)
    return body


def build_meta_body(backbone: str) -> Any:
    """Return `build_body(backbone)` on the meta device, unless it has constants that no checkpoint would supply."""
    with torch.device("meta"):
        body = build_body(backbone)
    for module in body.modules():
        if module._non_persistent_buffers_set or any(isinstance(value, Tensor) for value in vars(module).values()):
            return build_body(backbone)
    return body


def freeze_stages(body: Any, stage_count: int) -> None:
    """Freeze the layers of `body` up to its output number `stage_count`, from 1. With 0, nothing is frozen."""
    if stage_count == 0:
        return
    # `features_only` renames the module "stages.0" to "stages_0", or wraps the network as "model".
    prefix = body.feature_info.module_name()[stage_count - 1].replace(".", "_") + "_"
    has_reached_stage = False
    for name, module in body.named_modules():
        is_in_stage = f"{name.removeprefix('model.').replace('.', '_')}_".startswith(prefix)
        if has_reached_stage and not is_in_stage:
            return
        has_reached_stage = is_in_stage
        for parameter in module.parameters(recurse=False):
            parameter.requires_grad_(False)


def _check_output_shapes(backbone: str, body: Any) -> None:
    """Raise `InputError` unless `body`, the meta-device body of `backbone`, returns (B, channels, h, w) maps."""
    try:
        outputs = body(torch.empty(1, 3, PROBE_HEIGHT, PROBE_WIDTH, device="meta"))
    except (RuntimeError, AssertionError, ValueError) as error:
        raise _make_unsupported_model_error(
            backbone, f"it fails on {PROBE_WIDTH} x {PROBE_HEIGHT} pixels ({error})"
        ) from None
    for output, channel_count, stride in zip(outputs, body.feature_info.channels(), BODY_STRIDES, strict=True):
        expected_shape = (1, channel_count, PROBE_HEIGHT // stride, PROBE_WIDTH // stride)
        if output.shape != expected_shape:
            cause = f"its output at stride {stride} has shape {tuple(output.shape)}, not {expected_shape}"
            raise _make_unsupported_model_error(backbone, cause)


def _make_key_map(body: nn.Module, body_name: str) -> dict[str, str]:
    """Return the key map from the classifier's weights file to `body`, whose name in the detector is `body_name`."""
    if hasattr(body, "model"):  # `features_only` has wrapped the whole network.
        return _make_key_map(body.get_submodule("model"), f"{body_name}.model")
    key_map: dict[str, str] = {}
    for name, child in body.named_children():
        if not child.state_dict():  # It may be an Identity that replaced the classifier.
            continue
        # `features_only` may have replaced one dot of the original name by an underscore.
        dotted_names = [
            f"{name[:index]}.{name[index + 1 :]}" for index, character in enumerate(name) if character == "_"
        ]
        key_map |= dict.fromkeys([name, *dotted_names], f"{body_name}.{name}")
    return key_map


@cache
def make_pretrained_config(backbone: str, body_name: str) -> PretrainedConfig:
    """Describe timm's weights for `backbone`, whose body has the name `body_name` in the detector."""
    import timm

    architecture, tag = _parse_backbone_name(backbone)
    with torch.device("meta"), torch.random.fork_rng([]):
        body = build_body(backbone)
    _check_output_shapes(backbone, body)
    try:
        timm_config: Any = timm.models.get_pretrained_cfg(f"{architecture}.{tag}" if tag else architecture)
    except RuntimeError:
        names = ", ".join(name + FPN_SUFFIX for name in timm.list_pretrained(f"{architecture}.*"))
        raise InputError(f"--backbone={backbone}: timm has no weights with the tag {tag}; it has {names}") from None
    timm_config = timm_config or timm.models.PretrainedCfg()
    mean: Any = tuple(round(255 * value, 6) for value in timm_config.mean)
    std: Any = tuple(round(255 * value, 6) for value in timm_config.std)
    hub_id = None if timm_config.hf_hub_filename else timm_config.hf_hub_id  # Another file name means other keys.
    return PretrainedConfig(hub_id, _make_key_map(body, body_name), Normalization(mean, std))
