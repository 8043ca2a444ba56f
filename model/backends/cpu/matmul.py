"""Dense float32 matrix multiplication with oneDNN, on CPUs with AVX-512.

PyTorch dispatches it to MKL, which runs at half of oneDNN's speed on AMD processors. The only setting that selects
oneDNN is the one that allows rounding to bfloat16. oneDNN rounds only on processors with AMX, so elsewhere no precision
is lost.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

_MATMUL_SETTINGS = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]

_lock = threading.Lock()  # Guards the two variables below.
_active_context_count = 0
_saved_precision = "none"


def _get_stored_precision() -> str:
    """Return the stored `mkldnn.matmul.fp32_precision`, which is "none" if it is inherited.

    The public attribute returns the inherited value, and writing that back would disable the inheritance.
    """
    try:
        return torch._C._get_fp32_precision_getter("mkldnn", "matmul", raw=True)
    except TypeError:  # torch 2.11 has no `raw` argument.
        return _MATMUL_SETTINGS.fp32_precision


@contextmanager
def _allow_bf16_matmul() -> Iterator[None]:
    """Set `mkldnn.matmul.fp32_precision` to "bf16" within the context.

    The setting is process-wide, and the contexts of several threads can exit in any order. So the first one to enter
    saves it, and the last one to exit restores it.
    """
    global _active_context_count, _saved_precision
    with _lock:
        if _active_context_count == 0:
            _saved_precision = _get_stored_precision()
            _MATMUL_SETTINGS.fp32_precision = "bf16"
        _active_context_count += 1
    try:
        yield
    finally:
        with _lock:
            _active_context_count -= 1
            if _active_context_count == 0:
                _MATMUL_SETTINGS.fp32_precision = _saved_precision


@cache
def should_use_onednn() -> bool:
    """Return whether the CPU has AVX-512, and oneDNN preserves the least significant bit of a float32 operand."""
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    identity = torch.eye(256, dtype=torch.float32, device="cpu").repeat(2, 1, 1)
    operand = torch.full_like(identity, 1 + 2**-23)
    with _allow_bf16_matmul():
        is_bmm_exact = torch.equal(operand @ identity, operand)
        is_mm_exact = torch.equal(identity[0] @ operand[0], operand[0])
    return is_bmm_exact and is_mm_exact


@contextmanager
def use_onednn_matmul() -> Iterator[None]:
    """Dispatch matrix multiplications to oneDNN if `should_use_onednn()`. This also works as a decorator."""
    if should_use_onednn():
        with _allow_bf16_matmul():
            yield
    else:
        yield
