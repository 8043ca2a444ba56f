"""Post-training quantization of a traced model: 8-bit weights and activations, and optionally 4-bit storage of fc6."""

import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnx
import torch
import torch.nn.functional as F
from onnx import TensorProto, helper, numpy_helper
from onnxruntime import quantization
from torch import Tensor

from ...model.backends.module_checks import is_standard_linear
from ...model.faster_rcnn import FasterRCNN
from ...model.poolers import ROI_SIZE
from ...options import InputError
from .library_warnings import suppress_library_warnings
from .session import INPUT_NAME

MAX_INT8_WEIGHT = 64  # Without VNNI, x86 adds products in 16 bits, which weights of up to 127 could saturate.
MIN_INT4 = -8
MAX_INT4 = 7
INT4_STEP = 6  # In 8-bit units. Clipping the rare largest weights causes less error than a step of 8 would.
INT4_OPSET_VERSION = 21
FC6_WEIGHT_NAME = "model.head.fc6.weight"

NEIGHBOR_CORRELATION = 0.8  # Of adjacent feature map cells. The result changes little between 0.6 and 0.9.
DIFFUSION_KERNEL = (  # row offset, column offset, fraction of the error
    (0, 1, NEIGHBOR_CORRELATION),
    (1, 0, NEIGHBOR_CORRELATION),
    (1, 1, -(NEIGHBOR_CORRELATION**2)),
)


def round_with_error_diffusion(filters: Tensor, minimum: int, maximum: int) -> Tensor:
    """Round `filters` to int8, so that their rounding errors cancel on spatially smooth input.

    As in image dithering, the error of each weight is added to its neighbors below and to the right.

    Args:
        filters: (rows, columns, ...), in units of the quantization step.
        minimum: the lowest integer of the result.
        maximum: the highest integer of the result.
    """
    values = filters.contiguous().clone()
    row_count, column_count = values.shape[:2]
    for row, column in np.ndindex(row_count, column_count):
        rounded = values[row, column].round().clamp(minimum, maximum)
        error = values[row, column] - rounded
        for row_offset, column_offset, fraction in DIFFUSION_KERNEL:
            if row + row_offset < row_count and column + column_offset < column_count:
                values[row + row_offset, column + column_offset] += fraction * error
        values[row, column] = rounded
    return values.to(torch.int8)


def make_int4_tensor(name: str, values: Tensor) -> TensorProto:
    """Return the ONNX INT4 tensor `name` for the int8 `values` in -8..7: two per byte, low nibble first."""
    nibbles = values.flatten() & 0x0F
    nibble_pairs = F.pad(nibbles, (0, len(nibbles) % 2)).view(-1, 2)
    packed = nibble_pairs[:, 0] | (nibble_pairs[:, 1] << 4)
    return TensorProto(name=name, data_type=TensorProto.INT4, dims=values.shape, raw_data=packed.numpy().tobytes())


def check_int4_support(model: FasterRCNN) -> None:
    """Raise `InputError` unless the weight of fc6 in `model` has the layout that 4-bit storage assumes."""
    fc6 = model.head.fc6
    if not is_standard_linear(fc6) or fc6.in_features % ROI_SIZE**2 != 0:
        raise InputError(
            f"--int4_fc6 needs head.fc6 to be a TransposedLinear without hooks, on {ROI_SIZE} x {ROI_SIZE} bins"
        )


class _CalibrationReader(quantization.CalibrationDataReader):  # type: ignore[misc]
    """Supplies images to the quantizer, one at a time."""

    def __init__(self, images: Iterable[np.ndarray]) -> None:
        self.inputs = ({INPUT_NAME: image.astype(np.float32)} for image in images)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self.inputs, None)


def _run_quantizer(model: onnx.ModelProto, images: Iterable[np.ndarray]) -> onnx.ModelProto:
    """Return `model` after onnxruntime's static quantization, calibrated on `images`.

    The first convolution stays in float32, since rounding its inputs and weights would cause a third of the error.
    So do the output layers, which are MatMul nodes, and all box arithmetic.
    """
    first_conv_name = next(node.name for node in model.graph.node if node.op_type == "Conv")
    with tempfile.TemporaryDirectory() as directory, suppress_library_warnings():
        output_path = Path(directory, "int8.onnx")
        quantization.quantize_static(
            model,
            output_path,
            _CalibrationReader(images),
            op_types_to_quantize=["Conv", "Gemm", "Relu", "MaxPool"],
            nodes_to_exclude=[first_conv_name],
            activation_type=quantization.QuantType.QUInt8,
            per_channel=True,
            reduce_range=True,  # to MAX_INT8_WEIGHT
            extra_options={"OpTypesToExcludeOutputQuantization": ["Gemm"]},
        )
        return onnx.load(output_path)


def _read_initializer(initializer: TensorProto) -> Tensor:
    return torch.tensor(numpy_helper.to_array(initializer))


def _store_conv_weight(initializer: TensorProto, weight: Tensor, scales: Tensor) -> None:
    """Overwrite the int8 `initializer` with `weight` (out, in, rows, columns), in units of `scales` (out,)."""
    filters = weight.permute(2, 3, 1, 0) / scales
    rounded = round_with_error_diffusion(filters, -MAX_INT8_WEIGHT, MAX_INT8_WEIGHT)
    initializer.raw_data = rounded.permute(3, 2, 0, 1).numpy().tobytes()


def _store_int4_weight(model: onnx.ModelProto, initializer: TensorProto, weight: Tensor, scales: Tensor) -> None:
    """Replace the int8 `initializer` of fc6 in `model` by the product of a 4-bit tensor and `INT4_STEP`.

    The runtime evaluates that product when it opens the file, so inference is in 8 bits, at the same speed.

    Args:
        model: the quantized model.
        initializer: the int8 weight of fc6.
        weight: its float32 values, (channels * 7 * 7, out_features).
        scales: (out_features,), the 8-bit quantization steps.
    """
    filters = (weight / scales / INT4_STEP).unflatten(0, (-1, ROI_SIZE, ROI_SIZE)).movedim(0, 2)
    rounded = round_with_error_diffusion(filters, MIN_INT4, MAX_INT4).movedim(2, 0).flatten(0, 2)

    name = initializer.name
    initializer.CopyFrom(make_int4_tensor(f"{name}_int4", rounded))
    model.graph.initializer.append(numpy_helper.from_array(np.array(INT4_STEP, np.int8), f"{name}_step"))
    model.graph.node.insert(0, helper.make_node("Cast", [f"{name}_int4"], [f"{name}_int8"], to=TensorProto.INT8))
    model.graph.node.insert(1, helper.make_node("Mul", [f"{name}_int8", f"{name}_step"], [name]))
    default_opset = next(opset for opset in model.opset_import if not opset.domain)
    default_opset.version = INT4_OPSET_VERSION  # The other operators have the same semantics in this version.


def quantize_model(model: onnx.ModelProto, images: Iterable[np.ndarray], int4_fc6: bool) -> onnx.ModelProto:
    """Return `model` in 8 bits, with its filters rounded by error diffusion and not to the nearest integer.

    Args:
        model: the float32 graph from `trace_model`. The quantizer modifies it.
        images: (height, width, 3) RGB in 0..255. They determine the range of each activation.
        int4_fc6: store the weight of fc6 in 4 bits.
    """
    # The graph's weights can differ from the state dict's: the exporter folds batch normalization into convolutions.
    conv_weight_names = {node.input[1] for node in model.graph.node if node.op_type == "Conv"}
    weight_names = (conv_weight_names | {FC6_WEIGHT_NAME}) if int4_fc6 else conv_weight_names
    float_weights = {
        initializer.name: _read_initializer(initializer)
        for initializer in model.graph.initializer
        if initializer.name in weight_names
    }

    quantized_model = _run_quantizer(model, images)
    initializers = {initializer.name: initializer for initializer in quantized_model.graph.initializer}
    for name, weight in float_weights.items():
        initializer = initializers.get(f"{name}_quantized")
        if initializer is None:  # This layer stays in float32.
            continue
        scales = _read_initializer(initializers[f"{name}_scale"])
        if name == FC6_WEIGHT_NAME:
            _store_int4_weight(quantized_model, initializer, weight, scales)
        elif weight.ndim == 4:
            _store_conv_weight(initializer, weight, scales)
    return quantized_model
