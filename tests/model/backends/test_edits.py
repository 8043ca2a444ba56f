"""An edit to the model has the same effect with every backend. Without a GPU, Triton's kernels are interpreted."""

import copy
import pickle

import pytest
import torch
from support import make_tiny_model, make_tiny_sample
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.flop_counter import FlopCounterMode

from frcnn import collate_samples, compute_losses
from frcnn.model.backbones.vgg16 import CONV_NAMES
from frcnn.model.backends.base import Backend
from frcnn.model.backends.cpu import backend as cpu_backend
from frcnn.model.backends.cpu import conv as cpu_conv
from frcnn.model.backends.cpu import linear

MODEL_OPTIONS = {"min_size": 32, "channels": (4, 4, 4, 4, 8), "edge_anchors": True, "test_post_nms": 8}
CONV5_NAMES = ("conv5_1", "conv5_2", "conv5_3")


@pytest.fixture(params=["cpu", "cuda"])
def make_model(request, monkeypatch):
    """Return a function that builds a model with the backend under test, and its batch."""
    device = "cpu"
    if request.param == "cuda":
        backend_type = pytest.importorskip("frcnn.model.backends.cuda.backend").CUDABackend
        monkeypatch.setattr("frcnn.model.backends.cuda.activation.PIXELS_PER_PROGRAM", 256)  # fewer to interpret
        device = "cuda" if torch.cuda.is_available() else "cpu"
    else:  # Lower the size limits, so that every layer of the tiny model uses a kernel.
        backend_type = cpu_backend.CPUBackend
        monkeypatch.setattr(cpu_conv, "MIN_WINOGRAD_CHANNELS", 4)
        monkeypatch.setattr(cpu_conv, "MIN_WINOGRAD_PIXELS", 1)
        monkeypatch.setattr(linear, "MIN_SPARSE_WEIGHTS", 0)

    def build_model(is_plain=False):
        model = make_tiny_model(backend=Backend() if is_plain else backend_type(), **MODEL_OPTIONS).to(device)
        images, gt = collate_samples([make_tiny_sample(48, 32, [(4, 4, 30, 28)], config=model.config)])
        return model, images.to(device), gt.to(device)

    return build_model


def compute_outputs(model, images, gt):
    """Return the losses, a gradient and the detections' scores."""
    losses = torch.stack(list(compute_losses(model, images, gt).values()))
    (gradient,) = torch.autograd.grad(losses.sum(), model.backbone.conv3_1.weight)
    with torch.no_grad():
        scores = model(images).detections[0].scores
    return losses.detach(), gradient, scores


def dilate_conv5(model):
    for name in CONV5_NAMES:
        conv = model.backbone.get_submodule(name)
        conv.padding, conv.dilation = (2, 2), (2, 2)


def set_conv5_reflection_padding(model):
    for name in CONV5_NAMES:
        model.backbone.get_submodule(name).padding_mode = "reflect"


def subclass_conv(model):
    class DoubledConv(nn.Conv2d):
        def forward(self, x):
            return 2 * super().forward(x)

    model.backbone.conv5_3.__class__ = DoubledConv


def normalize_conv_weight(model):
    parametrizations.weight_norm(model.backbone.conv5_1).parametrizations.weight.original0.data.mul_(3)


MODEL_EDITS = {
    "dilation": dilate_conv5,
    "reflection": set_conv5_reflection_padding,
    "subclass": subclass_conv,
    "weight norm": normalize_conv_weight,
    "pruning": lambda model: prune.l1_unstructured(model.backbone.conv5_1, "weight", 0.7),
    "instance forward": lambda model: setattr(model.backbone.conv5_2, "forward", lambda x: x),
    "conv hook": lambda model: model.backbone.conv4_1.register_forward_hook(lambda _, __, output: output + 1),
    "linear hook": lambda model: model.head.fc6.register_forward_pre_hook(lambda _, inputs: inputs[0] + 1),
    "activation": lambda model: setattr(model.backbone, "activation", nn.LeakyReLU(0.5)),
    "head activation": lambda model: setattr(model.head, "activation", nn.Tanh()),
    "pooling": lambda model: setattr(model.backbone, "pool", nn.AvgPool2d(2)),
    "write through data": lambda model: model.backbone.conv5_3.weight.data[:4].neg_(),
}


@pytest.mark.parametrize("edit", MODEL_EDITS.values(), ids=MODEL_EDITS)
def test_an_edit_changes_losses_and_detections_as_with_the_plain_backend(edit, make_model):
    model, images, gt = make_model()
    plain_model, _, _ = make_model(is_plain=True)
    with torch.no_grad():
        model(images)  # This fills the backend's caches.
    unedited_outputs = compute_outputs(plain_model, images, gt)
    edit(model)
    edit(plain_model)
    actual_outputs = compute_outputs(model, images, gt)
    for actual, expected, unedited in zip(
        actual_outputs, compute_outputs(plain_model, images, gt), unedited_outputs, strict=True
    ):
        assert expected.shape != unedited.shape or not torch.allclose(expected, unedited, rtol=1e-5, atol=1e-7)
        if expected.shape == unedited.shape:
            assert (actual - expected).norm() <= 0.05 * (unedited - expected).norm()
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("is_training", [False, True])
def test_every_forward_hook_runs(is_training, make_model):
    model, images, gt = make_model()
    names = [*(f"backbone.{name}" for name in CONV_NAMES), "rpn.conv", "rpn.score", "rpn.loc"]
    names += ["head.fc6", "head.fc7", "head.score", "head.loc"]
    called_names = []
    for name in names:
        model.get_submodule(name).register_forward_hook(lambda *_, name=name: called_names.append(name))
    with torch.set_grad_enabled(is_training):
        compute_losses(model, images, gt) if is_training else model(images)
    assert called_names == names


def test_a_flop_counter_counts_the_plain_model(make_model):
    flop_counts = []
    for is_plain in (False, True):
        model, images, _ = make_model(is_plain)
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            model(images)
        flop_counts.append(counter.get_total_flops())
    assert flop_counts[0] == flop_counts[1] > 0


def test_grad_cam_gets_the_plain_gradient(make_model):
    gradients = []
    for is_plain in (False, True):
        model, images, _ = make_model(is_plain)
        activations = []
        model.backbone.conv5_3.register_forward_hook(lambda _, __, output, saved=activations: saved.append(output))
        gradients += torch.autograd.grad(model(images).head.class_logits[0, 0, 1], activations)
    assert gradients[1].any()
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-7)


def test_a_model_can_be_copied_and_pickled(make_model):
    model, images, _ = make_model()
    with torch.no_grad():
        expected = model(images).detections
        for model_copy in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            assert model_copy.backend is model_copy.head.backend and model_copy.backend is not model.backend
            torch.testing.assert_close(model_copy(images).detections, expected)
