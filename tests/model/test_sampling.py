import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from sampling_statistics import STATISTIC_PREFIX_BY_BIAS, check_sampler, find_outliers, get_training_seeds, inject_bias
from support import make_tiny_model, make_tiny_sample

from frcnn.model.sampling import subsample_labels, subsample_labels_stratified
from frcnn.model.structures import IGNORE_INDEX

SEEDS = st.integers(0, 2**31)


def prepend_padding(labels, padding_count):
    return F.pad(labels, (padding_count, 0), value=IGNORE_INDEX)


@given(
    label_list=st.lists(st.integers(-1, 3), min_size=1, max_size=80),
    num_samples=st.integers(1, 40),
    seed=SEEDS,
    padding_count=st.integers(0, 9),
)
def test_sample_is_balanced_unique_and_independent_of_padding(label_list, num_samples, seed, padding_count):
    labels = torch.tensor([label_list + [IGNORE_INDEX] * num_samples])
    seeds = torch.tensor([seed])
    indices, sampled_labels = subsample_labels(labels, num_samples, 0.25, seeds)
    positive_count = min(int((labels > 0).sum()), round(num_samples * 0.25))
    assert (sampled_labels > 0).sum() == positive_count
    assert (sampled_labels == 0).sum() == min(int((labels == 0).sum()), num_samples - positive_count)
    assert len(indices.unique()) == num_samples
    assert (labels.gather(1, indices) == sampled_labels)[sampled_labels >= 0].all()

    padded_indices, padded_labels = subsample_labels(prepend_padding(labels, padding_count), num_samples, 0.25, seeds)
    assert torch.equal(padded_indices[padded_labels >= 0] - padding_count, indices[sampled_labels >= 0])


def test_sampling_is_uniform():
    indices, _ = subsample_labels(torch.zeros(4000, 50, dtype=torch.int64), 10, 0.5, torch.arange(4000))
    assert (indices.flatten().bincount() - 800).abs().max() < 100  # four standard deviations


@pytest.fixture
def sampling_inputs():
    """Return a model, and a training sample with more positives and negatives than either stage samples."""
    model = make_tiny_model(rpn_samples=24, rpn_positive_iou=0.4, edge_anchors=True)
    return model, make_tiny_sample(128, 64, [(4, 8, 40, 44), (50, 20, 82, 52), (90, 6, 124, 50)])


@pytest.mark.parametrize("consecutive_seeds", [False, True])
def test_samples_are_uniform_and_independent(sampling_inputs, consecutive_seeds):
    check_sampler(*sampling_inputs, 4000, consecutive_seeds)


@pytest.mark.parametrize(("bias", "statistic_prefix"), STATISTIC_PREFIX_BY_BIAS.items())
def test_statistics_detect_biased_sampler(sampling_inputs, monkeypatch, bias, statistic_prefix):
    inject_bias(monkeypatch, bias)
    outliers = find_outliers(*sampling_inputs, get_training_seeds(2000))
    assert any(name.startswith(statistic_prefix) for name in outliers)


@given(candidates=st.lists(st.tuples(st.integers(-1, 1), st.integers(0, 3)), min_size=1, max_size=80), seed=SEEDS)
def test_strata_are_sampled_equally_regardless_of_size_and_padding(candidates, seed):
    """`candidates` are pairs of a label and a stratum."""
    labels, strata = torch.tensor(sorted(candidates)).T[:, None]
    seeds = torch.tensor([seed])
    indices, sampled_labels = subsample_labels_stratified(labels, strata, 96, 0.25, seeds)
    assert torch.equal(sampled_labels, labels.gather(1, indices))
    positive_strata = {stratum for label, stratum in candidates if label == 1}
    negative_strata = {stratum for label, stratum in candidates if label == 0}
    assert (sampled_labels >= 0).all() == bool(positive_strata or negative_strata)

    sampled_strata = strata.gather(1, indices)
    positive_count = 24 if negative_strata else 96
    negative_count = 72 if positive_strata else 96
    for label, label_strata, label_count in (1, positive_strata, positive_count), (0, negative_strata, negative_count):
        for stratum in label_strata:
            actual_count = ((sampled_labels == label) & (sampled_strata == stratum)).sum()
            assert abs(actual_count - label_count / len(label_strata)) <= 1

    padded_indices, padded_labels = subsample_labels_stratified(
        prepend_padding(labels, 5), prepend_padding(strata, 5), 96, 0.25, seeds
    )
    assert torch.equal(padded_labels, sampled_labels)
    assert torch.equal(padded_indices[padded_labels >= 0] - 5, indices[sampled_labels >= 0])
