"""The sparse linear layer, forward and backward."""

import torch
from hypothesis import example, given
from hypothesis import strategies as st

from frcnn.model.backends.cpu import linear


@given(
    shape=st.tuples(st.integers(0, 9), st.integers(1, 4000), st.sampled_from([1, 64, 100, 192])),
    relu_threshold=st.sampled_from([-9, 0, 1.3, 9]),
    skip_zero_inputs=st.booleans(),
)
@example(shape=(9, 4000, 192), relu_threshold=1.3, skip_zero_inputs=True)
def test_output_and_gradients_match_the_dense_product(assert_norm_close, shape, relu_threshold, skip_zero_inputs):
    torch.manual_seed(0)
    row_count, in_features, out_features = shape
    pre_activation = torch.randn(row_count, in_features, requires_grad=True)
    weight = torch.randn(in_features, out_features, requires_grad=True)
    bias = torch.randn(out_features, requires_grad=True)
    x = (pre_activation - relu_threshold).relu()

    expected = x @ weight + bias
    actual = linear.LinearFunction.apply(x, weight, bias, skip_zero_inputs)
    assert_norm_close([actual], [expected])
    if row_count > 0 and out_features % linear.OUTPUTS_PER_BLOCK == 0:
        assert_norm_close([linear.run_sparse_linear(x, linear.pack_weight(weight), bias)], [expected])

    inputs = pre_activation if skip_zero_inputs else x, weight, bias
    grad_output = torch.randn_like(expected)
    actual_gradients = torch.autograd.grad(actual, inputs, grad_output, retain_graph=True)
    assert_norm_close(actual_gradients, torch.autograd.grad(expected, inputs, grad_output))
