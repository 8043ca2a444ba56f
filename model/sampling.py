"""Balanced random samples of fixed size. Nearly all candidates are background, which would dominate the loss."""

import torch
from torch import Tensor

from .structures import IGNORE_INDEX

_UINT32_MASK = 2**32 - 1
_KEY_BITS = 29  # MPS sorts integers as signed 32-bit values.
_TOTAL_WEIGHT = 2**30  # Probabilities are integers out of this, so that rounding is identical on all devices.


def _hash_uint32(x: Tensor) -> Tensor:
    """Return an elementwise bijective hash of `x`, an int64 tensor of any shape that holds 32-bit values."""
    for _ in range(2):
        x = ((x ^ (x >> 16)) * 0x45D9F3B) & _UINT32_MASK
    return x ^ (x >> 16)


def _generate_random_keys(seeds: Tensor, indices: Tensor) -> Tensor:
    """Return a pseudorandom integer below 2^29, (B, N), for each of `seeds` (B,) and `indices` (B, N) or (N,)."""
    offsets = _hash_uint32(seeds & _UINT32_MASK)[:, None]
    return _hash_uint32((offsets + indices) & _UINT32_MASK) >> (32 - _KEY_BITS)


def generate_uniform(seeds: Tensor, count: int) -> Tensor:
    """Return (B, `count`) pseudorandom float32 values from 0 to 1, for `seeds` (B,)."""
    keys = _generate_random_keys(seeds, torch.arange(count, device=seeds.device))
    return keys.float() / 2**_KEY_BITS


def subsample_labels(
    labels: Tensor, num_samples: int, positive_fraction: float, seeds: Tensor
) -> tuple[Tensor, Tensor]:
    """Sample without replacement, by taking the top `num_samples` random keys.

    A key is a hash of `seeds[b]` and the candidate's index among the labels that are not `IGNORE_INDEX`. So the sample
    does not depend on the padding, the rest of the batch, the device or any generator's state.

    Args:
        labels: (B, N), positive for objects, 0 for background, or `IGNORE_INDEX`.
        num_samples: S, unless N is smaller.
        positive_fraction: the maximum fraction of positives. Negatives fill the rest.
        seeds: (B,) int64, one per image.

    Returns:
        The sampled indices and their labels, (B, S) each. With fewer than S candidates, `IGNORE_INDEX` pads them.
    """
    num_samples = min(num_samples, labels.shape[1])
    candidate_indices = (labels != IGNORE_INDEX).cumsum(1)
    keys = 1 + _generate_random_keys(seeds, candidate_indices)  # Every key is positive, so 0 can mark a non-candidate.

    positive_keys = keys * (labels > 0)
    negative_keys = keys * (labels == 0)
    top_positives = positive_keys.topk(round(num_samples * positive_fraction))
    # The offset ranks the selected positives above all negatives, so that one `topk` selects both.
    positive_priority = (top_positives.values + 2**_KEY_BITS) * (top_positives.values > 0)
    priority = negative_keys.scatter_add(1, top_positives.indices, positive_priority)
    sampled = priority.topk(num_samples)
    sampled_labels = labels.gather(1, sampled.indices).masked_fill(sampled.values == 0, IGNORE_INDEX)
    return sampled.indices, sampled_labels


def _compute_stratum_weights(member_mask: Tensor, strata: Tensor, fraction: float) -> Tensor:
    """Return integer weights (B, N) that divide `fraction` equally among `strata` (B, N) in `member_mask` (B, N)."""
    member_strata = strata.masked_fill(~member_mask, -1)
    sorted_strata = member_strata.sort(1).values
    stratum_ends = torch.searchsorted(sorted_strata, member_strata, right=True)
    stratum_starts = torch.searchsorted(sorted_strata, member_strata)
    stratum_sizes = stratum_ends - stratum_starts  # (B, N) the size of each candidate's stratum
    is_stratum_start = sorted_strata.diff(prepend=torch.full_like(sorted_strata[:, :1], -1)) > 0
    stratum_count = is_stratum_start.sum(1, keepdim=True).clamp(min=1)
    weights = round(fraction * _TOTAL_WEIGHT) // (stratum_sizes * stratum_count)
    return member_mask * weights.clamp(min=1)


def subsample_labels_stratified(
    labels: Tensor, strata: Tensor, num_samples: int, positive_fraction: float, seeds: Tensor
) -> tuple[Tensor, Tensor]:
    """Sample with replacement, so that a small stratum is drawn as often as a large one.

    The cumulative weights are divided into `num_samples` equal intervals, and one random point in each selects a
    candidate.

    Args:
        labels: (B, N), positive for objects, 0 for background, or `IGNORE_INDEX`.
        strata: (B, N), integers from 0.
        num_samples: S.
        positive_fraction: divided equally among the positives' strata. The negatives' strata divide the rest.
        seeds: (B,) int64, one per image.

    Returns:
        The sampled indices and their labels, (B, S) each. An image without candidates has only `IGNORE_INDEX`.
    """
    positive_weights = _compute_stratum_weights(labels > 0, strata, positive_fraction)
    negative_weights = _compute_stratum_weights(labels == 0, strata, 1 - positive_fraction)
    cumulative_weights = (positive_weights + negative_weights).cumsum(1)
    total_weights = cumulative_weights[:, -1:]

    # In integer arithmetic, point i is (i + u) / num_samples of the total weight, for a uniform u in [0, 1).
    intervals = torch.arange(num_samples, device=labels.device)
    offsets = (_generate_random_keys(seeds, intervals) * total_weights) >> _KEY_BITS
    points = (intervals * total_weights + offsets) // num_samples
    indices = torch.searchsorted(cumulative_weights, points, right=True).clamp(max=labels.shape[1] - 1)
    return indices, labels.gather(1, indices).masked_fill(total_weights == 0, IGNORE_INDEX)
