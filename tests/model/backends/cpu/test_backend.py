"""`CPUBackend` in a whole model: its dispatch, its cache and its gradients."""

from unittest.mock import Mock

import pytest
import torch
from torch import nn

from frcnn import compute_losses
from frcnn.model.backends.base import Backend
from frcnn.model.backends.cpu import backend as cpu_backend
from frcnn.model.backends.cpu import first_conv, linear, sparse_conv, tiles, winograd
from frcnn.model.backends.cpu.backend import CPUBackend

with_both_poolers = pytest.mark.parametrize("roi_align", [False, True], ids=["roi_pool", "roi_align"])


def compute_total_loss(model, images, gt):
    return sum(compute_losses(model, images, gt).values())


def compute_parameter_gradients(model, images, gt):
    """Set `model` up for training, and return the gradients of its trainable parameters."""
    model.backend.set_training_memory_format(model)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.autograd.grad(compute_total_loss(model, images, gt), parameters)


@torch.no_grad()
def predict_logits(model, images):
    return model(images).head.class_logits


def spy_on_function(monkeypatch, owner, name):
    """Return a mock that records the calls of the function `name` of `owner`."""
    spy = Mock(wraps=getattr(owner, name))
    monkeypatch.setattr(owner, name, spy)
    return spy


def clear_transform_caches():
    tiles._get_transform_matrices.cache_clear()
    tiles._get_axis_transform.cache_clear()
    tiles._get_filter_adjoint.cache_clear()
    tiles.get_filter_transform.cache_clear()


@with_both_poolers
def test_gradients_and_logits_match_the_plain_backend(make_wide_model, assert_norm_close, roi_align):
    options = {"has_padding": True, "roi_align": roi_align, "fc_size": 1408}  # fc7 has two input blocks.
    plain_model, images, gt = make_wide_model(Backend(), **options)
    model, _, _ = make_wide_model(CPUBackend(), **options)
    expected_gradients = compute_parameter_gradients(plain_model, images, gt)
    assert_norm_close(compute_parameter_gradients(model, images, gt), expected_gradients, tolerance=5e-3)
    assert_norm_close([predict_logits(model, images)], [predict_logits(plain_model, images)], tolerance=1e-3)


WEIGHT_EDITS = {
    "in_place": lambda layer: layer.weight.detach().mul_(2),
    "data": lambda layer: layer.weight.data.mul_(2),
    "replace": lambda layer: setattr(layer, "weight", nn.Parameter(2 * layer.weight.detach())),
}


@pytest.mark.parametrize("edit", WEIGHT_EDITS.values(), ids=WEIGHT_EDITS)
@pytest.mark.parametrize("layer_name", ["backbone.conv2_1", "head.fc6"])
def test_inference_reflects_weight_edits(make_wide_model, assert_norm_close, layer_name, edit):
    model, images, _ = make_wide_model(CPUBackend())
    original_logits = predict_logits(model, images)
    edit(model.get_submodule(layer_name))
    actual = predict_logits(model, images)
    assert not torch.allclose(actual, original_logits, rtol=0.1)
    assert_norm_close([actual], [predict_logits(model.set_backend(Backend()), images)], tolerance=1e-3)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_roi_pool_falls_back_for_negative_features(make_random_rois, monkeypatch, requires_grad):
    kernel = spy_on_function(monkeypatch, cpu_backend, "roi_pool")
    features = torch.randn(2, 3, 9, 11, requires_grad=requires_grad)
    rois = make_random_rois(2, 5, 9, 11)
    assert torch.equal(CPUBackend().roi_pool(features, rois, 16, 7), Backend().roi_pool(features, rois, 16, 7))
    kernel.assert_not_called()
    CPUBackend().roi_pool(features.relu(), rois, 16, 7)
    kernel.assert_called_once()


@with_both_poolers
@pytest.mark.parametrize("has_padding", [False, True])
def test_the_unmodified_model_skips_zero_inputs_in_training(make_wide_model, monkeypatch, roi_align, has_padding):
    kernel = spy_on_function(monkeypatch, linear, "_compute_sparse_input_gradient")
    model, images, gt = make_wide_model(CPUBackend(), has_padding, roi_align=roi_align)
    compute_parameter_gradients(model, images, gt)
    weight_addresses = [call.args[1].data_ptr() for call in kernel.call_args_list]
    assert weight_addresses == [model.head.fc7.weight.data_ptr(), model.head.fc6.weight.data_ptr()]


@with_both_poolers
@pytest.mark.parametrize("position", ["before_pooler", "after_pooler", "after_pooler_in_place"])
def test_a_zero_initialized_scale_before_fc6_gets_its_gradient(make_wide_model, roi_align, position):
    def compute_scale_gradient(backend):
        model, images, gt = make_wide_model(backend, roi_align=roi_align)
        scale = nn.Parameter(torch.zeros(64, 1, 1))

        def scale_features(_module, inputs):
            (level,), rois = inputs
            return [level._replace(tensor=level.tensor * scale)], rois

        if position == "before_pooler":
            model.head.pooler.register_forward_pre_hook(scale_features)
        elif position == "after_pooler":
            model.head.pooler.register_forward_hook(lambda _module, _inputs, pooled: pooled * scale)
        else:
            model.head.pooler.register_forward_hook(lambda _module, _inputs, pooled: pooled.mul_(scale))
        nn.init.constant_(model.head.fc6.bias, 0.1)  # Otherwise fc6's ReLU blocks the gradient of a zero input.
        backend.set_training_memory_format(model)
        return torch.autograd.grad(compute_total_loss(model, images, gt), scale)[0]

    expected = compute_scale_gradient(Backend())
    assert expected.norm() > 0
    assert (compute_scale_gradient(CPUBackend()) - expected).norm() < 1e-3 * expected.norm()


@with_both_poolers
def test_feature_gradients_are_complete_unless_the_model_is_set_up_for_training(make_wide_model, roi_align):
    def compute_feature_gradient(backend):
        """Return the features and the gradient of a class score with respect to them, as Grad-CAM does."""
        model, images, _ = make_wide_model(backend, roi_align=roi_align)
        output = model.eval()(images)
        features = output.features[0].tensor
        return features, torch.autograd.grad(output.head.class_logits[..., 1].sum(), features)[0]

    features, expected = compute_feature_gradient(Backend())
    _, actual = compute_feature_gradient(CPUBackend())
    assert expected[features == 0].norm() > 0.1 * expected.norm()
    assert (actual - expected).norm() < 1e-2 * expected.norm()


@with_both_poolers
@pytest.mark.parametrize("mode", ["default_float64", "inference_mode"])
def test_results_do_not_depend_on_the_mode_that_filled_the_caches(
    make_wide_model, monkeypatch, request, roi_align, mode
):
    # At this size the RPN's convolution uses the kernels too, and its gradient is sparse.
    options = {"roi_align": roi_align, "min_size": 160, "max_size": 320, "rpn_samples": 16}
    model, images, gt = make_wide_model(CPUBackend(), **options)
    expected = predict_logits(model, images), compute_parameter_gradients(model, images, gt)

    kernels = [
        spy_on_function(monkeypatch, first_conv, "run_conv_relu"),
        spy_on_function(monkeypatch, winograd, "run_conv"),
        spy_on_function(monkeypatch, winograd, "compute_gradients"),
        spy_on_function(monkeypatch, sparse_conv, "compute_gradients"),
        spy_on_function(monkeypatch, linear, "_compute_sparse_input_gradient"),
        spy_on_function(monkeypatch, cpu_backend, "run_sparse_linear"),
        spy_on_function(monkeypatch, cpu_backend, "roi_align" if roi_align else "roi_pool"),
        spy_on_function(monkeypatch, cpu_backend, "nms"),
        spy_on_function(monkeypatch, cpu_backend, "batched_nms"),
    ]
    clear_transform_caches()
    if mode == "default_float64":
        request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
        torch.set_default_dtype(torch.float64)
    model, images, gt = make_wide_model(CPUBackend(), **options)
    with torch.inference_mode(mode == "inference_mode"):
        logits = predict_logits(model, images)
    actual = logits, compute_parameter_gradients(model, images, gt)

    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert [kernel.called for kernel in kernels] == [True] * len(kernels)
