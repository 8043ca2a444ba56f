"""timm's ResNets with each frozen BatchNorm folded into its convolution, and the additions and ReLUs fused."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...layers import FrozenBatchNorm2d
from ..module_checks import is_exact_module_type, is_standard_relu
from .conv import needs_grad, run_winograd_conv, scale_filters, should_use_winograd
from .onednn_layers import run_fused_conv, should_use_onednn_layer
from .pointwise_conv import PointwiseConvFunction
from .weight_cache import WeightCache

STEM_NAMES = ("conv1", "bn1", "act1")
OPTIONAL_LAYER_NAMES = ("drop_block", "aa", "se", "drop_path")  # timm's variants of a block have these.

type ConvUnit = tuple[Any, Any, Any]  # a convolution, its BatchNorm, and the ReLU after them


def _is_foldable(conv: nn.Module, norm: nn.Module) -> bool:
    """Return whether `conv` is a float32 convolution without a bias, and `norm` a plain frozen BatchNorm."""
    return (
        is_exact_module_type(conv, nn.Conv2d)
        and conv.weight.dtype == torch.float32
        and conv.bias is None
        and conv.padding_mode == "zeros"
        and not isinstance(conv.padding, str)
        and is_exact_module_type(norm, FrozenBatchNorm2d)
        and norm.activation is None
        and not any(True for _ in norm.parameters())
    )


def _is_standard_unit(unit: ConvUnit) -> bool:
    """Return whether `unit` is a foldable convolution and BatchNorm, followed by a ReLU."""
    conv, norm, activation = unit
    return _is_foldable(conv, norm) and is_standard_relu(activation)


def _get_block_units(block: Any) -> list[ConvUnit]:
    """Return the units of the residual `block` in order, or none unless it is exactly what `_run_block` computes."""
    from timm.models.resnet import BasicBlock, Bottleneck

    if not (is_exact_module_type(block, Bottleneck) or is_exact_module_type(block, BasicBlock)):
        return []
    optional_layers = [getattr(block, name) for name in OPTIONAL_LAYER_NAMES]
    if not all(layer is None or is_exact_module_type(layer, nn.Identity) for layer in optional_layers):
        return []
    shortcut = block.downsample
    if shortcut is not None and not (
        is_exact_module_type(shortcut, nn.Sequential) and len(shortcut) == 2 and _is_foldable(*shortcut)
    ):
        return []
    units = [(block.conv1, block.bn1, block.act1), (block.conv2, block.bn2, block.act2)]
    if isinstance(block, Bottleneck):
        units.append((block.conv3, block.bn3, block.act3))
    return units if all(map(_is_standard_unit, units)) else []


def _run_folded_conv(
    x: Tensor, conv: Any, norm: Any, cache: WeightCache, residual: Tensor | None = None, use_relu: bool = True
) -> Tensor:
    """Return `relu(norm(conv(x)) + residual)`, (B, K, h', w'), as one convolution.

    Args:
        x: (B, C, h, w).
        conv: a convolution for which `_is_foldable(conv, norm)` holds.
        norm: its BatchNorm.
        cache: keeps the folded weights that need no gradient.
        residual: (B, K, h', w'), or None to add nothing.
        use_relu: whether to apply the ReLU.
    """
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    bias = norm.bias - norm.running_mean * scale
    conv_settings = conv.weight.shape[2:], conv.padding, conv.dilation, conv.groups
    if conv_settings == ((3, 3), (1, 1), (1, 1), 1) and conv.stride == (1, 1) and should_use_winograd(x):
        if residual is None:
            return run_winograd_conv(x, conv.weight, bias, cache, use_relu, scale=scale)
        x = run_winograd_conv(x, conv.weight, bias, cache, use_relu=False, scale=scale) + residual
        return x.relu_() if use_relu else x

    if should_use_onednn_layer(x, conv.weight, residual):
        return run_fused_conv(x, conv, bias, cache, residual, use_relu, scale)
    weight = scale_filters(conv.weight, scale)
    if conv_settings == ((1, 1), (0, 0), (1, 1), 1):
        if conv.stride != (1, 1):
            x = x[:, :, :: conv.stride[0], :: conv.stride[1]]
        return PointwiseConvFunction.apply(x, weight.flatten(1), bias, residual, use_relu)
    if needs_grad(x, weight):  # oneDNN's channels-last backward pass is slow.
        x, weight = x.contiguous(), weight.contiguous()
    x = F.conv2d(x, weight, bias, conv.stride, conv.padding, conv.dilation, conv.groups)
    if residual is not None:
        x += residual
    return x.relu_() if use_relu else x


def _run_block(x: Tensor, block: Any, cache: WeightCache) -> Tensor:
    """Return `block(x)` for `x` (B, C, h, w). `cache` keeps the folded weights."""
    units = _get_block_units(block)
    if not units:
        return block(x)
    shortcut = x
    if block.downsample is not None:
        shortcut_conv, shortcut_norm = block.downsample
        shortcut = _run_folded_conv(x, shortcut_conv, shortcut_norm, cache, use_relu=False)
    for conv, norm, _ in units[:-1]:
        x = _run_folded_conv(x, conv, norm, cache)
    last_conv, last_norm, _ = units[-1]
    return _run_folded_conv(x, last_conv, last_norm, cache, residual=shortcut)


def run_body(x: Tensor, body: Any, cache: WeightCache) -> list[Tensor]:
    """Return `Backend.run_body(x, body)`. `cache` keeps the folded weights. Any other layer is called as it is."""
    from timm.models import FeatureListNet

    is_sequential = is_exact_module_type(body, FeatureListNet) and not body.grad_checkpointing
    if not is_sequential or tuple(body)[: len(STEM_NAMES)] != STEM_NAMES:
        return body(x)
    layers = list(body.items())
    if _is_standard_unit((body.conv1, body.bn1, body.act1)) and body.return_layers.keys().isdisjoint(STEM_NAMES):
        x = _run_folded_conv(x, body.conv1, body.bn1, cache)
        layers = layers[len(STEM_NAMES) :]

    outputs = []
    for name, layer in layers:
        for block in layer if is_exact_module_type(layer, nn.Sequential) else [layer]:
            x = _run_block(x, block, cache)
        if name in body.return_layers:
            outputs.append(x)
    return outputs
