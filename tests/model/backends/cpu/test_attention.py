import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from frcnn.config import RuntimeConfig
from frcnn.model.backends.cpu import attention
from frcnn.model.backends.cpu.backend import CPUBackend
from frcnn.model.vision_transformer import VisionTransformer
from frcnn.utils import devices


@given(st.integers(1, 2), st.integers(1, 3), st.integers(1, 20), st.integers(1, 500))
def test_attention_matches_pytorch_for_any_chunk_size(batch_size, head_count, token_count, max_score_count):
    inputs = torch.randn(batch_size, token_count, 3, head_count, 8).permute(2, 0, 3, 1, 4).unbind(0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention, "MAX_SCORES_PER_CHUNK", max_score_count)
        torch.testing.assert_close(attention.compute_attention(*inputs), F.scaled_dot_product_attention(*inputs))


def test_only_a_frozen_transformer_without_hooks_runs_in_bf16():
    transformer = VisionTransformer(64, 2, (2,))
    transformer.init_weights(torch.Generator().manual_seed(0))
    pixels = torch.randn(1, 3, 28, 42)
    backend = copy.deepcopy(CPUBackend(use_bf16_transformer=True))
    expected = transformer(pixels)
    torch.testing.assert_close(backend.run_transformer(pixels, transformer), expected)

    transformer.requires_grad_(False)
    torch.testing.assert_close(CPUBackend().run_transformer(pixels, transformer), expected)
    [rounded] = backend.run_transformer(pixels, transformer)
    assert rounded.dtype == torch.float32 and 1e-4 < (rounded - expected[0]).abs().max() < 0.1

    transformer.blocks[0].mlp.register_forward_hook(lambda *arguments: None)
    torch.testing.assert_close(backend.run_transformer(pixels, transformer), expected)


@pytest.mark.parametrize(
    ("has_instructions", "options", "expected"),
    [(True, {}, True), (False, {}, False), (True, {"precision": "fp32"}, False), (True, {"kernels": "plain"}, False)],
)
def test_bf16_is_only_the_default_of_the_fast_kernels(has_instructions, options, expected, monkeypatch):
    monkeypatch.setattr(devices, "has_bf16_instructions", lambda: has_instructions)
    config = RuntimeConfig(**{"device": "cpu", "kernels": "fast"} | options)
    assert devices.Runtime.from_config(config).use_bf16_transformer == expected
