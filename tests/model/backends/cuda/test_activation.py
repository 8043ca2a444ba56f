"""The epilogue kernel against PyTorch: on a CUDA device if there is one, and else in Triton's interpreter."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support import make_tiny_model, make_tiny_sample
from torch import nn

from frcnn.data.collate import collate_images
from frcnn.model.backends.base import Backend

pytest.importorskip("triton")
from frcnn.model.backends.cuda.backend import CUDABackend

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@settings(max_examples=12)
@given(
    height=st.integers(2, 9),
    width=st.integers(2, 9),
    out_channels=st.sampled_from([5, 80]),
    has_pool=st.booleans(),
    has_padding=st.booleans(),
    needs_grad=st.booleans(),
)
def test_conv_block_and_its_gradients_match_plain_backend(
    height, width, out_channels, has_pool, has_padding, needs_grad
):
    conv = nn.Conv2d(4, out_channels, 3, padding=1, device=DEVICE)
    pool = nn.MaxPool2d(2) if has_pool else None
    x = torch.randn(2, 4, height, width, device=DEVICE, requires_grad=True)
    valid_sizes = torch.tensor([[width, 1.0], [2, height]], device=DEVICE) if has_padding else None
    with torch.set_grad_enabled(needs_grad):
        actual = CUDABackend().run_conv_block(x, conv, nn.ReLU(), pool, valid_sizes)
        expected = Backend().run_conv_block(x, conv, nn.ReLU(), pool, valid_sizes)
    torch.testing.assert_close(actual, expected)
    if needs_grad:
        grad_output = torch.randn_like(expected)
        actual_gradients = torch.autograd.grad(actual, [x, *conv.parameters()], grad_output)
        expected_gradients = torch.autograd.grad(expected, [x, *conv.parameters()], grad_output)
        torch.testing.assert_close(actual_gradients, expected_gradients, rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_nan_propagates_through_relu_and_pooling():
    conv = nn.Conv2d(1, 1, 3, padding=1, device=DEVICE)
    x = torch.zeros(1, 1, 2, 4, device=DEVICE)
    x[..., 0] = torch.nan
    output = CUDABackend().run_conv_block(x, conv, nn.ReLU(), nn.MaxPool2d(2), None)
    assert output.isnan().flatten().tolist() == [True, False]


@torch.no_grad()
def test_features_do_not_depend_on_padding():
    image = make_tiny_sample(17, 16).image._replace(size=(35, 17))
    cuda_backbone = make_tiny_model(backend=CUDABackend()).to(DEVICE).backbone
    plain_backbone = make_tiny_model(backend=Backend()).to(DEVICE).backbone
    [padded] = cuda_backbone(collate_images([image], DEVICE, size_divisibility=16))
    [unpadded] = plain_backbone(collate_images([image], DEVICE))
    assert unpadded.tensor.any()
    torch.testing.assert_close(padded.tensor, F.pad(unpadded.tensor, (0, 1, 0, 1)), rtol=1e-4, atol=1e-4)
