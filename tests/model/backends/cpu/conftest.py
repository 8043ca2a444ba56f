"""Fixtures for comparing the CPU kernels with the operations of torch and torchvision."""

import pytest
import torch
from support import make_tiny_model, make_tiny_sample

from frcnn import collate_samples
from frcnn.model.backends.cpu import first_conv, linear, memory, sparse_conv, winograd

WIDE_MODEL = {"channels": (64,) * 5, "fc_size": 64, "min_size": 80, "max_size": 160}


@pytest.fixture(autouse=True)
def _reduce_size_limits(monkeypatch):
    """Make small inputs use several strips, the arena and the sparse linear kernel."""
    monkeypatch.setattr(winograd, "MAX_TILES_PER_STRIP", 7)
    monkeypatch.setattr(sparse_conv, "PIXELS_PER_STRIP", 90)
    monkeypatch.setattr(first_conv, "PIXELS_PER_STRIP", 90)
    monkeypatch.setattr(memory, "MIN_ALLOCATION_BYTES", 4096)
    monkeypatch.setattr(linear, "MIN_SPARSE_WEIGHTS", 0)


@pytest.fixture
def assert_norm_close():
    def assert_tensors_close(actual_tensors, expected_tensors, tolerance=5e-5):
        """Assert that the relative L2 error of every tensor is at most `tolerance`."""
        for actual, expected in zip(actual_tensors, expected_tensors, strict=True):
            assert actual.shape == expected.shape
            assert (actual - expected).norm() <= tolerance * expected.norm() + 1e-4

    return assert_tensors_close


@pytest.fixture
def make_conv_inputs():
    def make_inputs(batch_size, in_channels, out_channels, height, width):
        """Return a random input, weight and bias that require gradients."""
        torch.manual_seed(0)
        shapes = (batch_size, in_channels, height, width), (out_channels, in_channels, 3, 3), (out_channels,)
        return [torch.randn(shape, requires_grad=True) for shape in shapes]

    return make_inputs


@pytest.fixture
def make_random_rois():
    def make_rois(batch_size, roi_count, height, width):
        """Return RoIs on a `height` x `width` feature map of stride 16. Some extend beyond its border."""
        corners = torch.rand(batch_size, roi_count, 2, 2) * (torch.tensor([width, height]) * 16 + 30)
        return corners.sort(2).values.flatten(2)

    return make_rois


@pytest.fixture
def make_wide_model(monkeypatch):
    for name in ("MAX_DENSITY", "MAX_DENSITY_WITH_ONEDNN", "MAX_DENSITY_BACKWARD"):
        monkeypatch.setattr(linear, name, 1.1)  # Random weights produce denser activations than trained ones.

    def make_model(backend, has_padding=False, **options):
        """Return a model that is wide enough for every CPU kernel, an image batch and its ground truth."""
        model = make_tiny_model(backend=backend, **WIDE_MODEL | options)
        samples = [make_tiny_sample(112, 80, config=model.config)]
        if has_padding:
            samples.append(make_tiny_sample(80, 99, seed=1, config=model.config))
        images, gt = collate_samples(samples)
        assert images.has_padding == has_padding
        return model, images, gt

    return make_model
