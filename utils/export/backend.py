"""Maps the operations that the tracer cannot convert to standard ONNX operators."""

from typing import Any

import onnx
import torch
import torch.nn.functional as F
from onnxscript import opset18
from torch import Tensor, nn

from ...model.backends.base import POINTS_PER_BIN_SIDE, Backend
from ...model.backends.module_checks import is_standard_relu

OPSET_VERSION = 18
MAX_INT32 = 2**31 - 1


def _run_nms(boxes: Tensor, class_scores: Tensor, iou_threshold: float, max_keep: int) -> Tensor:
    """Return the indices of the boxes that ONNX's NonMaxSuppression keeps.

    Args:
        boxes: (N, 4).
        class_scores: (C, N). Each row is suppressed independently, and a score of 0 excludes a box from it.
        iou_threshold: a box is suppressed if its IoU with a kept box exceeds this.
        max_keep: the maximum number of kept boxes per row.
    """
    inputs = (
        boxes[None],
        class_scores[None],
        torch.tensor([max_keep], dtype=torch.int64),
        torch.tensor([iou_threshold], dtype=torch.float32),
        torch.tensor([0.0], dtype=torch.float32),  # the score threshold
    )
    # The tracer treats the result of `item` as an unknown integer, which the output's length is. Its value is unused.
    keep_count: Any = torch.ones_like(class_scores).sum().long().item()
    selected = torch.onnx.ops.symbolic(
        "NonMaxSuppression", inputs, dtype=torch.int64, shape=[keep_count, 3], version=OPSET_VERSION
    )
    return selected[:, 2]  # The columns are the image, class and box indices.


class ONNXBackend(Backend):
    """A backend for tracing a batch of one image; it computes no values. `Backend` documents the arguments."""

    def __init__(self, class_count: int) -> None:
        """Store `class_count`, the number of classes without the background."""
        self.class_count = class_count

    def run_linear_block(self, x: Tensor, linear: nn.Module, activation: nn.Module) -> Tensor:
        if not is_standard_relu(activation):
            return super().run_linear_block(x, linear, activation)
        # onnxruntime would fuse a Relu with the preceding Gemm, which could then not run in 8 bits.
        return torch.maximum(linear(x), torch.zeros((), dtype=x.dtype))

    def roi_pool(self, features: Tensor, rois: Tensor, stride: int, output_size: int) -> Tensor:
        indexed_rois = F.pad(rois[0], (1, 0))  # The first column is the image index, 0.
        return torch.onnx.ops.symbolic(
            "MaxRoiPool",
            (features, indexed_rois),
            {"pooled_shape": [output_size, output_size], "spatial_scale": 1 / stride},
            dtype=features.dtype,
            shape=[rois.shape[1], features.shape[1], output_size, output_size],
            version=OPSET_VERSION,
        )

    def sample_roi_grid(self, features: Tensor, rois: Tensor, stride: int, grid_size: int) -> Tensor:
        image_indices = torch.zeros_like(rois[0, :, 0], dtype=torch.int64)
        return torch.onnx.ops.symbolic(
            "RoiAlign",
            (features, rois[0], image_indices),
            {"output_height": grid_size, "output_width": grid_size, "sampling_ratio": 1, "spatial_scale": 1 / stride},
            dtype=features.dtype,
            shape=[rois.shape[1], features.shape[1], grid_size, grid_size],
            version=OPSET_VERSION,
        )

    def align_rois(self, features: Tensor, rois: Tensor, stride: int, output_size: int, aligned: bool) -> Tensor:
        image_indices = torch.zeros_like(rois[:, 0], dtype=torch.int64)
        attributes: dict[str, Any] = {
            "output_height": output_size,
            "output_width": output_size,
            "sampling_ratio": POINTS_PER_BIN_SIDE,
            "spatial_scale": 1 / stride,
            "coordinate_transformation_mode": "half_pixel" if aligned else "output_half_pixel",
        }
        return torch.onnx.ops.symbolic(
            "RoiAlign",
            (features, rois, image_indices),
            attributes,
            dtype=features.dtype,
            shape=[rois.shape[0], features.shape[1], output_size, output_size],
            version=OPSET_VERSION,
        )

    def nms(self, boxes: Tensor, iou_threshold: float, max_keep: int) -> Tensor:
        box_count = boxes.shape[1]
        scores = box_count - torch.arange(box_count, dtype=torch.float32)  # positive, and descending as `boxes` are
        keep_indices = _run_nms(boxes[0], scores[None], iou_threshold, max_keep)
        keep_mask = torch.zeros_like(scores).scatter(0, keep_indices, 1) > 0
        return keep_mask[None]

    def batched_nms(self, boxes: Tensor, scores: Tensor, labels: Tensor, iou_threshold: float) -> Tensor:
        class_masks = labels == torch.arange(self.class_count)[:, None]  # (C, N)
        keep_indices = _run_nms(boxes, scores * class_masks, iou_threshold, MAX_INT32)
        return keep_indices[scores[keep_indices].argsort(descending=True)]


def translate_stable_sort(x: Any, *, stable: bool = True, dim: int = -1, descending: bool = False) -> tuple[Any, Any]:
    """Return the values and indices of `torch.sort(x, stable=True)`, for which the exporter has no translation.

    ONNX's TopK is stable: it orders equal values by index. The arguments are those of `torch.sort`.
    """
    axis = dim % len(x.shape)
    length = opset18.Shape(x, start=axis, end=axis + 1)
    float_x: Any = opset18.Cast(x, to=onnx.TensorProto.FLOAT)
    values, indices = opset18.TopK(float_x, length, axis=axis, largest=descending)
    return opset18.CastLike(values, x), indices
