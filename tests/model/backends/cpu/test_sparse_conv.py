"""The backward pass of a convolution with a sparse output gradient."""

import pytest
import torch
import torch.nn.functional as F

from frcnn.model.backends.cpu import sparse_conv
from frcnn.model.backends.cpu.winograd import permute_to_nhwc


@pytest.mark.parametrize("needs_grad_x", [False, True])
@pytest.mark.parametrize(("height", "width"), [(1, 1), (11, 23), (3, 100)])
def test_gradients_match_conv2d(make_conv_inputs, assert_norm_close, height, width, needs_grad_x):
    x, weight, bias = make_conv_inputs(2, 3, 5, height, width)
    output = F.conv2d(x, weight, bias, padding=1)
    grad_output = torch.randn_like(output) * (torch.rand_like(output) < 0.3)
    expected_grad_x, expected_grad_weight = torch.autograd.grad(output, (x, weight), grad_output)

    grad_x, grad_taps = sparse_conv.compute_gradients(
        permute_to_nhwc(x.detach()), weight.detach(), permute_to_nhwc(grad_output), needs_grad_x
    )
    assert_norm_close([grad_taps], [expected_grad_weight.flatten(2).permute(2, 0, 1)])
    if needs_grad_x:
        assert_norm_close([grad_x], [permute_to_nhwc(expected_grad_x)])
    else:
        assert grad_x is None
