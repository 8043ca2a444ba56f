import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from onnx import numpy_helper
from support import make_tiny_model
from torch import nn

from frcnn import InputError
from frcnn.utils.export.quantization import check_int4_support, make_int4_tensor, round_with_error_diffusion

MAX_DIFFUSION_ERROR = 1.63  # 0.5 * (1 + 0.8 + 0.8 + 0.64): a weight's own error, and those of three neighbors.


@given(st.integers(1, 7), st.integers(1, 7), st.integers(1, 64))
def test_error_diffusion_stays_in_range_and_preserves_integers(row_count, column_count, limit):
    filters = torch.randn(row_count, column_count, 5) * limit
    rounded = round_with_error_diffusion(filters, -limit, limit - 1)
    assert -limit <= rounded.min() <= rounded.max() < limit
    assert torch.equal(round_with_error_diffusion(rounded.float(), -limit, limit - 1), rounded)

    in_range_filters = filters.clamp(-100, 100)
    errors = round_with_error_diffusion(in_range_filters, -127, 127) - in_range_filters
    assert errors.abs().max() < MAX_DIFFUSION_ERROR


@pytest.mark.parametrize("kernel_size", [3, 7])
def test_error_diffusion_halves_the_squared_error_of_nearest_rounding_on_smooth_input(kernel_size):
    filters = torch.randn(kernel_size, kernel_size, 2000) * 10
    smooth_inputs = F.avg_pool2d(torch.randn(200, kernel_size + 4, kernel_size + 4), 5, 1).flatten(1)

    def compute_mean_squared_error(rounded):
        return (smooth_inputs @ (rounded - filters).flatten(0, 1)).square().mean()

    diffusion_error = compute_mean_squared_error(round_with_error_diffusion(filters, -64, 64))
    assert diffusion_error < compute_mean_squared_error(filters.round()) / 2


@pytest.mark.parametrize("shape", [(8, 6), (7, 9)], ids=["even count", "odd count"])
def test_int4_tensor_round_trips_through_onnx(shape):
    values = torch.randint(-8, 8, shape, dtype=torch.int8)
    np.testing.assert_array_equal(numpy_helper.to_array(make_int4_tensor("weight", values)).astype(np.int8), values)


def test_int4_storage_rejects_an_fc6_of_another_type():
    model = make_tiny_model()
    check_int4_support(model)
    model.head.fc6 = nn.Linear(model.head.fc6.in_features, model.head.fc6.out_features)
    with pytest.raises(InputError, match="TransposedLinear"):
        check_int4_support(model)
