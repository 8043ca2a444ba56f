import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from frcnn.data.sampler import TrainingBatchSampler


@given(st.integers(1, 60), st.integers(1, 4), st.integers(0, 40))
def test_an_epoch_covers_every_image_and_ranks_can_start_at_any_step(image_count, local_batch_size, start):
    sampler = TrainingBatchSampler(np.random.default_rng(0).random(image_count), 2 * local_batch_size, seed=5)
    assert {spec.image_index for batch in sampler.get_epoch_batches(3) for spec in batch} == set(range(image_count))
    global_batches = list(sampler.iterate_batches(0, 41))
    rank_batches = [sampler.iterate_batches(start, 41, rank, world_size=2) for rank in (0, 1)]
    assert len(global_batches) == 41
    assert [first + second for first, second in zip(*rank_batches, strict=True)] == global_batches[start:]


def test_a_batch_has_one_aspect_ratio_and_one_scale_factor():
    aspect_ratios = np.array([0.75, 1.33] * 40)
    for batch in TrainingBatchSampler(aspect_ratios, 4, seed=0, scale_jitter=0.25).get_epoch_batches(0):
        assert len({(aspect_ratios[spec.image_index], spec.scale_factor) for spec in batch}) == 1


@given(st.floats(0.01, 0.9), st.integers(0, 99))
def test_scale_jitter_changes_only_the_scale_factor_of_whole_batches(scale_jitter, seed):
    plain_batches = TrainingBatchSampler(np.arange(200.0), 2, seed, 0).get_epoch_batches(1)
    jittered_batches = TrainingBatchSampler(np.arange(200.0), 2, seed, scale_jitter).get_epoch_batches(1)
    assert [[spec._replace(scale_factor=1) for spec in batch] for batch in jittered_batches] == plain_batches
    assert all(first.scale_factor == second.scale_factor for first, second in jittered_batches)
    scale_factors = sorted({batch[0].scale_factor for batch in jittered_batches})
    assert scale_factors == pytest.approx(np.linspace(1 - scale_jitter, 1 + scale_jitter, 5))
