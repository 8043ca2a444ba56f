"""The fused convolution and ReLU, forward and backward."""

import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st

from frcnn.model.backends.cpu.conv import ConvFunction


@given(
    shape=st.tuples(st.integers(0, 3), st.integers(1, 9), st.integers(1, 9), st.integers(1, 40), st.integers(1, 40)),
    tile_size=st.sampled_from([3, 4, 6]),
    grad_density=st.sampled_from([0, 0.05, 1]),
    use_relu=st.booleans(),
)
@example(shape=(0, 2, 3, 5, 5), tile_size=4, grad_density=1, use_relu=True)
@example(shape=(2, 3, 2, 1, 1), tile_size=6, grad_density=1, use_relu=True)
@example(shape=(2, 64, 96, 30, 40), tile_size=4, grad_density=1, use_relu=True)  # large enough for oneDNN
def test_output_and_gradients_match_conv2d(
    make_conv_inputs, assert_norm_close, shape, tile_size, grad_density, use_relu
):
    inputs = make_conv_inputs(*shape)
    expected = F.conv2d(*inputs, padding=1)
    expected = expected.relu() if use_relu else expected
    actual = ConvFunction.apply(*inputs, tile_size, use_relu)
    assert_norm_close([actual], [expected])

    grad_output = torch.randn_like(expected) * (torch.rand_like(expected) < grad_density)
    grad_output *= (expected > 0) == (actual > 0)  # A rounding error can change the sign of a value near zero.
    actual_gradients = torch.autograd.grad(actual, inputs, grad_output)
    assert_norm_close(actual_gradients, torch.autograd.grad(expected, inputs, grad_output))
