"""RoI pooling against torchvision's."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from frcnn.model.backends.base import Backend
from frcnn.model.backends.cpu.roi_pool import roi_pool


@given(
    shape=st.tuples(st.integers(1, 3), st.integers(1, 9), st.integers(1, 70), st.integers(1, 70)),
    roi_count=st.integers(0, 40),
    snap_to_half_cells=st.booleans(),
)
def test_output_and_gradient_match_the_plain_backend(
    make_random_rois, assert_norm_close, shape, roi_count, snap_to_half_cells
):
    torch.manual_seed(0)
    batch_size, _, height, width = shape
    features = torch.randn(shape).round(decimals=1).relu().requires_grad_()  # Rounding produces ties.
    rois = make_random_rois(batch_size, roi_count, height, width)
    if snap_to_half_cells:
        rois = (rois / 8).round() * 8

    expected = Backend().roi_pool(features, rois, 16, 7)
    actual = roi_pool(features, rois, 16, 7)
    assert torch.equal(actual, expected)
    assert torch.equal(roi_pool(features.detach(), rois, 16, 7), expected)

    grad_output = torch.randn_like(expected)
    actual_gradients = torch.autograd.grad(actual, features, grad_output)
    assert_norm_close(actual_gradients, torch.autograd.grad(expected, features, grad_output))
