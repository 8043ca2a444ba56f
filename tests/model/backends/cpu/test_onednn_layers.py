import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from frcnn.model.backends.cpu import backend, onednn_layers
from frcnn.model.backends.cpu.onednn_layers import run_fused_conv
from frcnn.model.backends.cpu.weight_cache import WeightCache
from frcnn.model.layers import TransposedLinear, init_layer

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="PyTorch has no oneDNN")


@given(st.sampled_from([1, 3, 7]), st.integers(1, 2), st.sampled_from([1, 4]), st.booleans(), st.booleans())
@torch.no_grad()
def test_fused_conv_matches_pytorch_at_each_size(kernel_size, stride, groups, has_residual, use_relu):
    conv = nn.Conv2d(8, 12, kernel_size, stride, kernel_size // 2, groups=groups, bias=False)
    scale, bias = torch.randn(2, 12)
    cache = WeightCache()
    for shape in ((1, 8, 9, 11), (1, 8, 12, 9), (2, 8, 1, 1)):
        x = torch.randn(shape)
        expected = conv(x) * scale[:, None, None] + bias[:, None, None]
        residual = torch.randn_like(expected) if has_residual else None
        expected = expected + residual if has_residual else expected
        actual = run_fused_conv(x, conv, bias, cache, residual, use_relu, scale)
        torch.testing.assert_close(actual, expected.relu() if use_relu else expected)


@torch.no_grad()
def test_packed_linear_follows_the_weight_and_the_row_count(monkeypatch):
    monkeypatch.setattr(onednn_layers, "PACKED_LINEAR_WEIGHT_COUNTS", range(10_000))
    monkeypatch.setattr(onednn_layers, "should_use_onednn", lambda: True)
    linear = TransposedLinear(40, 24)
    init_layer(linear, torch.Generator().manual_seed(0))
    cpu_backend = backend.CPUBackend()
    for row_count in (5, 5, 1, 0):
        x = torch.randn(row_count, 40)
        torch.testing.assert_close(cpu_backend.run_linear_block(x, linear, nn.ReLU()), linear(x).relu())
        linear.weight.data.mul_(2)
