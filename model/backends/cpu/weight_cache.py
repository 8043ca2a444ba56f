"""Transformed copies of weights, which are kept between calls until the weight changes."""

import math
from collections.abc import Callable

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

MAX_FULLY_CHECKED_VALUES = 2**22  # All convolutions of VGG16 are smaller.
MAX_SAMPLE_STRIDE = 1021


def _select_sample_stride(row_count: int, column_count: int) -> int:
    """Return a stride whose sample of a flattened `row_count` x `column_count` matrix covers every row and column."""
    stride = min(MAX_SAMPLE_STRIDE, row_count, column_count)
    while math.gcd(stride, column_count) != 1:
        stride -= 1
    return stride


def _compute_fingerprint(weight: Tensor) -> bytes:
    """Return the sum of every filter or row of `weight`, or a strided sample of its values if it is large.

    A sum of the bit patterns is insufficient: it overflows to the same integer when a filter is negated or doubled.
    """
    weight = weight.detach()
    if weight.numel() > MAX_FULLY_CHECKED_VALUES and weight.is_contiguous():
        stride = _select_sample_stride(len(weight), weight[0].numel())
        values = weight.view(-1)[::stride]
    else:
        values = weight.sum(tuple(range(1, weight.ndim)))
    return values.contiguous().numpy().tobytes()


class WeightCache:
    """Stores one transformed copy per weight. It holds weak references, so an entry is freed with its weight."""

    def __init__(self) -> None:
        self._entries = WeakIdKeyDictionary()  # weight -> (cache key, transformed weight)

    def get_transformed(self, weight: Tensor, transform: Callable[[Tensor], Tensor], variant: object = None) -> Tensor:
        """Return `transform(weight)`, from the cache if neither `weight` nor `variant` has changed.

        Writes through `weight.data` and fused optimizers do not increment the version counter, and an inference tensor
        has none. The fingerprint detects those changes.
        """
        version = None if weight.is_inference() else weight._version
        cache_key = weight.data_ptr(), weight.stride(), version, _compute_fingerprint(weight), variant
        entry = self._entries.get(weight)
        if entry is None or entry[0] != cache_key:
            entry = cache_key, transform(weight)
            self._entries[weight] = entry
        return entry[1]

    def clear(self) -> None:
        self._entries.clear()
