"""`CUDAGraphCache` with a mock capture. The real capture needs a GPU: see tests/test_cuda.py."""

from dataclasses import replace

import pytest
import torch
from support import CPU, MODERN_MODEL, TINY_MODEL, make_tiny_model, make_tiny_sample
from torch import nn
from torch.utils._pytree import tree_unflatten

from frcnn import TrainConfig
from frcnn.model.backends.cuda.graphs import CUDAGraphCache, get_capture_signature
from frcnn.trainer import TrainingStep
from frcnn.utils.devices import Runtime


class MockGraph:
    """Replaces `_CapturedGraph`. Like a CUDA graph, it reads only the tensors that it was captured with."""

    def __init__(self, function, static_inputs, structure):
        self.graph = self
        self.function = function
        self.static_inputs = static_inputs
        self.structure = structure
        self.replay_count = 0

    def replay(self):
        self.static_output = self.function(*tree_unflatten(self.static_inputs, self.structure))
        self.replay_count += 1


class GraphedRuntime(Runtime):
    use_cuda_graphs = True


class CustomReLU(nn.ReLU):
    """A module class from outside torch and frcnn."""


@pytest.fixture
def captured_graphs(monkeypatch):
    """Mock the capture, and return the list that receives every `MockGraph`."""
    graphs = []

    def capture_mock_graph(cache, function, static_inputs, structure):
        graphs.append(MockGraph(function, static_inputs, structure))
        return graphs[-1]

    monkeypatch.setattr(CUDAGraphCache, "_capture_graph", capture_mock_graph)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    return graphs


def run_cache_three_times(cache, model):
    """Call `cache.run` for `model` with one shape. On a cache miss, the calls are a warmup, a capture and a hit."""
    for _ in range(3):
        x = torch.rand(2)
        assert torch.equal(cache.run(model, torch.neg, x), -x)


def run_cache_before_and_after_edit(edit_model):
    """Call `run_cache_three_times` for a new cache and model, before and after `edit_model`. Return the model."""
    cache = CUDAGraphCache()
    model = make_tiny_model()
    run_cache_three_times(cache, model)
    edit_model(model)
    run_cache_three_times(cache, model)
    return model


def get_replay_counts(graphs):
    return [graph.replay_count for graph in graphs]


def test_second_call_with_a_shape_is_captured_and_outputs_are_not_overwritten(captured_graphs):
    cache = CUDAGraphCache()
    model = nn.Identity()
    inputs = [torch.rand(size, 3).T for size in (4, 4, 2, 2, 4, 99, 99, 4)]
    outputs = [cache.run(model, model, x) for x in inputs]
    torch.testing.assert_close(outputs, inputs, check_stride=True)
    first_address, smaller_address, larger_address = (graph.static_inputs[0].data_ptr() for graph in captured_graphs)
    assert smaller_address == first_address
    assert larger_address != first_address


@pytest.mark.parametrize(("options", "use_adam"), [({}, False), (MODERN_MODEL, True)], ids=["sgd", "adam"])
def test_padded_graph_replay_matches_eager_training(options, use_adam, captured_graphs):
    config = TrainConfig(**TINY_MODEL, use_adam=use_adam)
    graphed_step = TrainingStep(make_tiny_model(**options), GraphedRuntime(CPU, "fp32", "plain"), config)
    eager_step = TrainingStep(make_tiny_model(**options), Runtime(CPU, "fp32", "plain"), config)
    for step, width in enumerate([96, 90, 70, 100, 96]):
        boxes = [(5, 5, 30 + step, 30)] * (step % 3)
        samples = [make_tiny_sample(width, 64, boxes, seed=step)]
        lr = 1e-3 * (1 + step)
        actual = graphed_step.run(samples, lr).losses.per_image_losses
        expected = eager_step.run(samples, lr).losses.per_image_losses
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-5)
    assert len(captured_graphs) == 1


def ignore_arguments(*arguments):
    """Do nothing, as a hook of any kind."""


CAPTURE_PREVENTING_EDITS = {
    "forward hook": lambda model: model.backbone.conv5_3.register_forward_hook(ignore_arguments),
    "forward pre-hook": lambda model: model.register_forward_pre_hook(ignore_arguments),
    "backward hook": lambda model: model.head.fc6.register_full_backward_hook(ignore_arguments),
    "parameter hook": lambda model: model.rpn.conv.weight.register_hook(ignore_arguments),
    "accumulation hook": lambda model: model.rpn.conv.bias.register_post_accumulate_grad_hook(ignore_arguments),
    "instance forward": lambda model: setattr(model.head.activation, "forward", torch.tanh),
    "custom module class": lambda model: setattr(model.head, "activation", CustomReLU()),
}


@pytest.mark.parametrize("edit_model", CAPTURE_PREVENTING_EDITS.values(), ids=CAPTURE_PREVENTING_EDITS)
def test_custom_python_code_prevents_capture_and_replay(edit_model, captured_graphs):
    model = run_cache_before_and_after_edit(edit_model)
    assert get_capture_signature(model) is None
    assert get_replay_counts(captured_graphs) == [2]


def test_global_hook_prevents_capture_until_it_is_removed(captured_graphs):
    cache = CUDAGraphCache()
    model = make_tiny_model()
    with nn.modules.module.register_module_forward_hook(ignore_arguments):
        run_cache_three_times(cache, model)
    assert not captured_graphs
    run_cache_three_times(cache, model)
    assert get_replay_counts(captured_graphs) == [2]


def replace_parameter(model):
    model.head.fc7.weight = nn.Parameter(model.head.fc7.weight.detach().clone())


def slice_parameters(model):
    """Remove the last class. A slice from row 0 keeps the address and the strides of its source."""
    for layer, row_count in ((model.head.score, 2), (model.head.loc, 8)):
        layer.weight = nn.Parameter(layer.weight.detach()[:row_count])
        layer.bias = nn.Parameter(layer.bias.detach()[:row_count])


GRAPH_INVALIDATING_EDITS = {
    "dilation": lambda model: setattr(model.backbone.conv5_3, "dilation", (2, 2)),
    "replaced module": lambda model: setattr(model.head, "activation", nn.Tanh()),
    "replaced parameter": replace_parameter,
    "sliced parameters": slice_parameters,
    "replaced buffer": lambda model: setattr(model.head, "delta_std", torch.ones(4)),
    "frozen parameter": lambda model: model.rpn.conv.requires_grad_(False),
    "config": lambda model: setattr(model, "config", replace(model.config, test_post_nms=5)),
    "submodule mode": lambda model: model.head.eval(),
}


@pytest.mark.parametrize("edit_model", GRAPH_INVALIDATING_EDITS.values(), ids=GRAPH_INVALIDATING_EDITS)
def test_structural_edit_discards_graphs(edit_model, captured_graphs):
    run_cache_before_and_after_edit(edit_model)
    assert get_replay_counts(captured_graphs) == [2, 2]


GRAPH_PRESERVING_EDITS = {
    "in-place update": lambda model: model.head.fc7.weight.detach().mul_(2),
    "load_state_dict": lambda model: model.load_state_dict(make_tiny_model().state_dict()),
}


@pytest.mark.parametrize("edit_model", GRAPH_PRESERVING_EDITS.values(), ids=GRAPH_PRESERVING_EDITS)
def test_in_place_weight_update_keeps_graphs(edit_model, captured_graphs):
    run_cache_before_and_after_edit(edit_model)
    assert get_replay_counts(captured_graphs) == [5]
