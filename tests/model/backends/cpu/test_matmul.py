"""Selecting oneDNN preserves float32 precision and restores torch's process-wide settings."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import torch

from frcnn.model.backends.cpu import matmul
from frcnn.model.backends.cpu.backend import CPUBackend

MATMUL_SETTINGS = torch.backends.mkldnn.matmul


def get_precision_state():
    """Return all `fp32_precision` settings as they are stored, before inheritance, and the legacy settings."""
    return torch.backends._get_fp32_precision_state()


@pytest.fixture(autouse=True)
def _restore_precision_state():
    state = get_precision_state()
    yield
    torch.backends._set_fp32_precision_state(state)


@pytest.fixture
def force_onednn(monkeypatch):
    monkeypatch.setattr(matmul, "should_use_onednn", lambda: True)


def test_products_keep_float32_precision(assert_norm_close):
    left, right = torch.randn(2, 3, 200, 200)
    with matmul.use_onednn_matmul():
        product = torch.full_like(left, torch.nan).baddbmm_(left, right, beta=0)  # Arena memory can contain NaNs.
    assert_norm_close([product], [left.double() @ right.double()], tolerance=1e-6)


def test_onednn_is_not_used_if_it_rounds_to_bfloat16(monkeypatch):
    def multiply_in_bfloat16(left, right):
        return torch.matmul(left.bfloat16(), right.bfloat16()).float()

    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    monkeypatch.setattr(torch.Tensor, "__matmul__", multiply_in_bfloat16)
    assert not matmul.should_use_onednn.__wrapped__()


@pytest.mark.usefixtures("force_onednn")
def test_an_exception_restores_the_setting():
    expected_state = get_precision_state()
    with pytest.raises(KeyboardInterrupt), matmul.use_onednn_matmul():
        assert MATMUL_SETTINGS.fp32_precision == "bf16"
        raise KeyboardInterrupt
    assert get_precision_state() == expected_state


@pytest.mark.usefixtures("force_onednn")
@pytest.mark.parametrize("exit_order", [(0, 1, 2), (2, 1, 0), (1, 0, 2)])
@pytest.mark.parametrize("generic_precision", ["none", "ieee"])
@pytest.mark.parametrize("matmul_precision", ["none", "ieee"])
def test_the_last_of_interleaved_contexts_restores_the_setting(exit_order, generic_precision, matmul_precision):
    torch.backends.fp32_precision = generic_precision
    MATMUL_SETTINGS.fp32_precision = matmul_precision
    expected_state = get_precision_state()

    with ExitStack() as first, ExitStack() as second, ExitStack() as third:
        stacks = first, second, third
        for stack in stacks:
            stack.enter_context(matmul.use_onednn_matmul())
        for index in exit_order:
            assert MATMUL_SETTINGS.fp32_precision == "bf16"
            stacks[index].close()

    assert get_precision_state() == expected_state
    assert torch.get_float32_matmul_precision() == "highest"
    torch.backends.fp32_precision = "tf32"
    assert MATMUL_SETTINGS.fp32_precision == ("tf32" if matmul_precision == "none" else "ieee")


@pytest.mark.usefixtures("force_onednn")
def test_inference_in_four_threads_restores_the_setting(make_wide_model):
    model, images, _ = make_wide_model(CPUBackend())
    model.eval()
    expected_state = get_precision_state()

    @torch.no_grad()
    def predict_logits(batch):
        return model(batch).head.class_logits

    with ThreadPoolExecutor(4) as executor:
        all_logits = list(executor.map(predict_logits, [images] * 12))
    assert get_precision_state() == expected_state
    assert torch.get_float32_matmul_precision() == "highest"
    torch.testing.assert_close(all_logits, [predict_logits(images)] * 12)
