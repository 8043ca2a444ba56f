"""Dispatches each operation to a CPU kernel, or to the plain backend if a module is not what the kernel implements."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ...structures import FeatureMap, zero_padding
from ..base import Backend
from ..module_checks import (
    has_custom_call,
    is_standard_conv,
    is_standard_conv_block,
    is_standard_linear,
    is_standard_max_pool,
    is_standard_relu,
)
from . import first_conv, matmul, memory, resnet
from .attention import compute_attention
from .conv import MIN_WINOGRAD_CHANNELS, needs_grad, run_winograd_conv, should_use_winograd
from .linear import LinearFunction, pack_weight, run_sparse_linear, should_use_sparse_matmul
from .mean_roi_align import mean_roi_align
from .nms import batched_nms, nms
from .onednn_layers import run_fused_conv, run_packed_linear, should_use_onednn_layer, should_use_packed_linear
from .pointwise_conv import PointwiseConvFunction
from .roi_align import roi_align
from .roi_pool import roi_pool
from .weight_cache import WeightCache


def _is_supported(x: Tensor) -> bool:
    """Return whether the kernels can take `x`: float32 on the CPU, outside autocast and torch.compile."""
    if torch.compiler.is_compiling():
        return False
    return x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")


def _get_base(tensor: Tensor) -> Tensor:
    """Return the tensor that `tensor` is a view of, or `tensor` itself."""
    return tensor if tensor._base is None else tensor._base


class CPUBackend(Backend):
    """Runs the optimized float32 CPU kernels. `Backend` documents the arguments."""

    def __init__(self, use_bf16_transformer: bool = False) -> None:
        """Create the caches. If `use_bf16_transformer`, a frozen transformer's matrix products are in bfloat16."""
        self.use_bf16_transformer = use_bf16_transformer
        weakref.finalize(self, memory.release_arenas)
        self._weight_cache = WeightCache()
        # Where a ReLU's output is zero, it discards the gradient, so a linear layer after it need not compute one.
        # This holds the version of each tensor that is known to be such an output, or a pooling of one. Any other
        # operation in between produces an unknown tensor, which gets its full gradient.
        self._relu_output_versions = WeakIdKeyDictionary()
        self._is_set_up_for_training = False  # Otherwise the caller may read intermediate gradients, as Grad-CAM does.

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (True,) if self.use_bf16_transformer else ()

    def _mark_relu_output(self, tensor: Tensor) -> Tensor:
        """Record that `tensor` is a ReLU's output, or a pooling of one, and return it."""
        if self._is_set_up_for_training and tensor.requires_grad:
            self._relu_output_versions[_get_base(tensor)] = tensor._version
        return tensor

    def _is_relu_output(self, tensor: Tensor) -> bool:
        """Return whether `_mark_relu_output` recorded `tensor`, and no in-place operation has modified it since."""
        return tensor.requires_grad and self._relu_output_versions.get(_get_base(tensor)) == tensor._version

    def run_conv_block(
        self, x: Tensor, conv: nn.Module, activation: nn.Module, pool: nn.Module | None, valid_sizes: Tensor | None
    ) -> Tensor:
        if not (_is_supported(x) and is_standard_conv_block(conv, activation, pool)):
            return super().run_conv_block(x, conv, activation, pool, valid_sizes)
        assert conv.bias is not None
        if x.shape[1] == 3 and not needs_grad(x, conv.weight, conv.bias) and pool is None:
            return zero_padding(first_conv.run_conv_relu(x, conv.weight, conv.bias), valid_sizes)
        if not should_use_winograd(x):
            return self._mark_relu_output(super().run_conv_block(x, conv, activation, pool, valid_sizes))
        x = run_winograd_conv(x, conv.weight, conv.bias, self._weight_cache, use_max_pool=pool is not None)
        return self._mark_relu_output(zero_padding(x, valid_sizes))

    def run_conv(self, x: Tensor, conv: nn.Module, residual: Tensor | None = None) -> Tensor:
        if _is_supported(x) and is_standard_conv(conv, 1):
            assert conv.bias is not None
            if should_use_onednn_layer(x, conv.weight, conv.bias, residual):
                return run_fused_conv(x, conv, conv.bias, self._weight_cache, residual, use_relu=False)
            return PointwiseConvFunction.apply(x, conv.weight.flatten(1), conv.bias, residual, False)
        if _is_supported(x) and is_standard_conv(conv, 3) and should_use_winograd(x) and residual is None:
            assert conv.bias is not None
            return run_winograd_conv(x, conv.weight, conv.bias, self._weight_cache, use_relu=False)
        return super().run_conv(x, conv, residual)

    def run_body(self, x: Tensor, body: nn.Module) -> list[Tensor]:
        return resnet.run_body(x, body, self._weight_cache) if _is_supported(x) else super().run_body(x, body)

    def run_transformer(self, x: Tensor, transformer: nn.Module) -> list[Tensor]:
        if not _is_supported(x):
            return super().run_transformer(x, transformer)
        is_frozen = not needs_grad(x, *transformer.parameters())
        use_bf16 = self.use_bf16_transformer and is_frozen and not any(map(has_custom_call, transformer.modules()))
        with matmul.use_onednn_matmul(), torch.autocast("cpu", torch.bfloat16, enabled=use_bf16, cache_enabled=False):
            return [output.float() for output in transformer(x)]

    def compute_attention(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        if not (queries.is_cpu and matmul.should_use_onednn()) or needs_grad(queries, keys, values):
            return super().compute_attention(queries, keys, values)
        return compute_attention(queries, keys, values)

    def run_linear_block(self, x: Tensor, linear: nn.Module, activation: nn.Module) -> Tensor:
        if not (_is_supported(x) and is_standard_linear(linear)):
            return super().run_linear_block(x, linear, activation)
        weight, bias = linear.weight, linear.bias
        if not needs_grad(x, weight, bias) and should_use_sparse_matmul(x, weight):
            x = run_sparse_linear(x, self._weight_cache.get_transformed(weight, pack_weight), bias)
        elif should_use_packed_linear(x, weight, bias):
            x = run_packed_linear(x, weight, bias, self._weight_cache)
        else:
            skip_zero_inputs = self._is_relu_output(x)
            x = LinearFunction.apply(x, weight, bias, skip_zero_inputs)
        if is_standard_relu(activation):
            return self._mark_relu_output(x.relu_())
        return activation(x)

    def roi_pool(self, features: Tensor, rois: Tensor, stride: int, output_size: int) -> Tensor:
        if not (_is_supported(features) and rois.numel() > 0 and features.min() >= 0 and rois.min() >= 0):
            return super().roi_pool(features, rois, stride, output_size)
        pooled = roi_pool(features, rois, stride, output_size)
        return self._mark_relu_output(pooled) if self._is_relu_output(features) else pooled

    def roi_align(self, features: Tensor, rois: Tensor, stride: int, grid_size: int, pool: nn.Module) -> Tensor:
        if not (_is_supported(features) and is_standard_max_pool(pool)):
            return super().roi_align(features, rois, stride, grid_size, pool)
        pooled = roi_align(features, rois, stride, grid_size)
        return self._mark_relu_output(pooled) if self._is_relu_output(features) else pooled

    def mean_roi_align(
        self, features: Sequence[FeatureMap], rois: Tensor, level_indices: Tensor, output_size: int, aligned: bool
    ) -> Tensor:
        if not all(_is_supported(level.tensor) for level in features):
            return super().mean_roi_align(features, rois, level_indices, output_size, aligned)
        return mean_roi_align(features, rois, level_indices, output_size, aligned)

    def nms(self, boxes: Tensor, iou_threshold: float, max_keep: int) -> Tensor:
        if not boxes.is_cpu:
            return super().nms(boxes, iou_threshold, max_keep)
        return torch.stack([nms(image_boxes, iou_threshold, max_keep) for image_boxes in boxes])

    def batched_nms(self, boxes: Tensor, scores: Tensor, labels: Tensor, iou_threshold: float) -> Tensor:
        if not boxes.is_cpu:
            return super().batched_nms(boxes, scores, labels, iou_threshold)
        return batched_nms(boxes, scores, labels, iou_threshold)

    def set_training_memory_format(self, model: nn.Module) -> None:
        """Store each 3 x 3 weight with the kernel position outermost, as the kernels read it and write its gradient."""
        self._is_set_up_for_training = True
        for weight in model.parameters():
            if weight.requires_grad and weight.shape[2:] == (3, 3) and weight.shape[1] >= MIN_WINOGRAD_CHANNELS:
                weight.data = weight.detach().permute(2, 3, 0, 1).contiguous().permute(2, 3, 0, 1)

    def finish_training(self) -> None:
        self._is_set_up_for_training = False

    def clear_weight_cache(self) -> None:
        self._weight_cache.clear()

    def free_memory(self) -> None:
        self._weight_cache.clear()
        memory.release_arenas()
