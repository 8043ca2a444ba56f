"""The detector as one ONNX graph: a trace of the preprocessing, followed by a trace of `FasterRCNN.forward`."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import onnx
import torch
from onnx import compose
from torch import Tensor, nn

from ...model.backends.base import Backend
from ...model.faster_rcnn import FasterRCNN
from ...model.structures import ImageBatch
from .backend import OPSET_VERSION, ONNXBackend, translate_stable_sort
from .library_warnings import suppress_library_warnings
from .preprocessing import Preprocessor
from .session import INPUT_NAME, OUTPUT_NAMES

BATCH_NAMES = ("pixels", "image_sizes", "original_sizes", "scales")  # The tensors that connect the two traces.
PREPROCESSING_PREFIX = "preprocessing/"
EXAMPLE_HEIGHT = 608
EXAMPLE_WIDTH = 800


class _SingleImageModel(nn.Module):
    """Gives `FasterRCNN` the plain tensor inputs and outputs that ONNX requires."""

    def __init__(self, model: FasterRCNN, has_padding: bool) -> None:
        super().__init__()
        self.model = model
        self.has_padding = has_padding

    def forward(
        self, pixels: Tensor, image_sizes: Tensor, original_sizes: Tensor, scales: Tensor
    ) -> tuple[Tensor, ...]:
        """Return the boxes, labels and scores of one image. The arguments are the tensors of its `ImageBatch`."""
        images = ImageBatch(pixels, image_sizes, original_sizes, scales, self.has_padding)
        return tuple(self.model(images).detections[0])


@contextmanager
def _use_onnx_backend(model: FasterRCNN) -> Iterator[None]:
    """Move `model` to the CPU and give it an `ONNXBackend`, then restore its device and each module's backend."""
    device = next(model.parameters()).device
    backends = {
        module: backend
        for module in model.modules()
        if isinstance(backend := getattr(module, "backend", None), Backend)
    }
    model.backend.free_memory()  # A CUDA graph refers to the addresses of the weights, which the move changes.
    try:
        model.cpu().set_backend(ONNXBackend(len(model.class_names)))
        yield
    finally:
        for module, backend in backends.items():
            vars(module)["backend"] = backend
        model.to(device)


def _trace_module(
    module: nn.Module,
    example_inputs: dict[str, Tensor],
    dynamic_axes: Sequence[int],
    output_names: Sequence[str],
) -> onnx.ModelProto:
    """Return the ONNX graph of `module`.

    Args:
        module: a module on the CPU, whose inputs and outputs are tensors.
        example_inputs: its arguments by name, in order.
        dynamic_axes: the axes of the first argument whose length may vary.
        output_names: a name for each output.
    """
    first_input_shape = dict.fromkeys(dynamic_axes, torch.export.Dim.DYNAMIC)
    static_shapes = [None] * (len(example_inputs) - 1)
    with suppress_library_warnings(), torch.no_grad():
        program = torch.onnx.export(
            module.eval(),
            tuple(example_inputs.values()),
            input_names=list(example_inputs),
            output_names=output_names,
            dynamic_shapes=(first_input_shape, *static_shapes),
            opset_version=OPSET_VERSION,
            custom_translation_table={torch.ops.aten.sort.stable: translate_stable_sort},
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    onnx_model = program.model_proto
    graph = onnx_model.graph
    for proto in (graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        proto.ClearField("metadata_props")  # These are stack traces, which contain local paths.
    graph.ClearField("value_info")  # The inferred shapes may be valid only near the example's size.
    return onnx_model


def _trace_preprocessor(preprocessor: Preprocessor) -> onnx.ModelProto:
    """Return the graph of `preprocessor`, from `INPUT_NAME` to `BATCH_NAMES` with `PREPROCESSING_PREFIX`."""
    image = torch.zeros(EXAMPLE_HEIGHT, EXAMPLE_WIDTH, 3, dtype=torch.float32)
    onnx_model = _trace_module(preprocessor, {INPUT_NAME: image}, (0, 1), BATCH_NAMES)
    height_dim, width_dim, _ = onnx_model.graph.input[0].type.tensor_type.shape.dim
    height_dim.dim_param = "height"
    width_dim.dim_param = "width"
    return compose.add_prefix(onnx_model, PREPROCESSING_PREFIX, rename_inputs=False)


def _trace_network(model: FasterRCNN, has_padding: bool) -> onnx.ModelProto:
    """Return the graph of `model`, from `BATCH_NAMES` to `OUTPUT_NAMES`. `has_padding` is as in `ImageBatch`."""
    divisibility = model.backbone.size_divisibility
    height = math.ceil(EXAMPLE_HEIGHT / divisibility) * divisibility
    width = math.ceil(EXAMPLE_WIDTH / divisibility) * divisibility
    shapes = (1, 3, height, width), (1, 2), (1, 2), (1,)
    inputs = {name: torch.ones(shape, dtype=torch.float32) for name, shape in zip(BATCH_NAMES, shapes, strict=True)}
    with _use_onnx_backend(model):
        onnx_model = _trace_module(_SingleImageModel(model, has_padding), inputs, (2, 3), OUTPUT_NAMES)
    for output in onnx_model.graph.output:
        output.type.tensor_type.shape.dim[0].dim_param = "detections"
    return onnx_model


def trace_model(model: FasterRCNN) -> onnx.ModelProto:
    """Return `model` as a graph from an image, (height, width, 3) float32 RGB in 0..255, to its detections.

    The two stages are traced separately, because the resized size is a computed value, and the tracer can follow the
    convolutions only for a size that is the shape of an input.
    """
    preprocessor = Preprocessor(model.config, model.backbone.size_divisibility)
    preprocessing = _trace_preprocessor(preprocessor)
    network = _trace_network(model, preprocessor.has_padding)
    connections = [(PREPROCESSING_PREFIX + name, name) for name in BATCH_NAMES]
    return compose.merge_models(preprocessing, network, connections, producer_name="frcnn")
