"""RoIAlign against torchvision's."""

import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn

from frcnn.model.backends.base import Backend
from frcnn.model.backends.cpu.roi_align import roi_align


@given(
    shape=st.tuples(st.integers(1, 3), st.integers(1, 9), st.integers(1, 70), st.integers(1, 70)),
    roi_count=st.integers(0, 40),
)
@example(shape=(2, 3, 5, 5), roi_count=0)
def test_output_and_gradient_match_the_plain_backend(make_random_rois, assert_norm_close, shape, roi_count):
    torch.manual_seed(0)
    batch_size, _, height, width = shape
    features = torch.randn(shape, requires_grad=True)
    rois = make_random_rois(batch_size, roi_count, height, width)

    expected = Backend().roi_align(features, rois, 16, 14, nn.MaxPool2d(2))
    actual = roi_align(features, rois, 16, 14)
    assert_norm_close([actual], [expected])

    grad_output = torch.randn_like(expected)
    actual_gradients = torch.autograd.grad(actual, features, grad_output)
    assert_norm_close(actual_gradients, torch.autograd.grad(expected, features, grad_output))
