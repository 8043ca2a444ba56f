"""The im2col convolution of the input image."""

import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from frcnn.model.backends.cpu import first_conv


@given(shape=st.tuples(st.integers(0, 3), st.just(3), st.integers(1, 9), st.integers(1, 40), st.integers(1, 40)))
def test_output_matches_conv2d(make_conv_inputs, assert_norm_close, shape):
    inputs = make_conv_inputs(*shape)
    assert_norm_close([first_conv.run_conv_relu(*inputs)], [F.conv2d(*inputs, padding=1).relu()])
