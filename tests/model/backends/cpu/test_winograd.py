"""The Winograd convolution with fused pooling. test_conv.py covers its backward pass."""

import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from frcnn.model.backends.cpu import winograd


@given(
    shape=st.tuples(st.integers(0, 3), st.integers(1, 9), st.integers(1, 9), st.integers(2, 40), st.integers(2, 40)),
    tile_size=st.sampled_from([3, 4, 6]),
)
def test_pooled_output_matches_conv2d_and_max_pool2d(make_conv_inputs, assert_norm_close, shape, tile_size):
    x, weight, bias = make_conv_inputs(*shape)
    filters = winograd.transform_filters(weight, tile_size)
    actual = winograd.run_conv(x, filters, bias, tile_size, use_max_pool=True)
    expected = F.max_pool2d(F.conv2d(x, weight, bias, padding=1).relu(), 2)
    assert_norm_close([actual], [expected])
