"""Statistical tests of the anchor and RoI samplers. Every statistic is a z-score: standard normal without bias."""

from unittest.mock import patch

import numpy as np
import torch

from frcnn.data.collate import collate_samples
from frcnn.data.sampler import TrainingBatchSampler
from frcnn.model import sampling, targets
from frcnn.model.proposals import generate_proposals
from frcnn.model.structures import IGNORE_INDEX

# P(|z| > 4.5) is 7e-6, so an unbiased sampler passes the about 100 statistics of one test with probability 0.999.
MAX_Z_SCORE = 4.5
# The hash has a weak correlation at offset 64 (see docs/recipes.md), which only far more than 10,000 seeds detect.
NEIGHBOR_OFFSETS = (*range(1, 17), 32, 64)
STEP_OFFSETS = (1, 2)
SEEDS_PER_BATCH = 250


def get_training_seeds(seed_count, run_seed=0):
    """Return the seeds of the first `seed_count` steps of a run on 292 images, BCCD's training set, at batch size 1."""
    sampler = TrainingBatchSampler(np.ones(292), global_batch_size=1, seed=run_seed)
    return torch.tensor([batch[0].seed for batch in sampler.iterate_batches(0, seed_count)])


def expand_batch(structure, batch_size, shared_fields=()):
    """Expand the tensors of a named tuple from batch size 1 to `batch_size`, except for `shared_fields`."""
    tensors = {name: value for name, value in structure._asdict().items() if torch.is_tensor(value)}
    return structure._replace(
        **{
            name: value.expand(batch_size, *value.shape[1:])
            for name, value in tensors.items()
            if name not in shared_fields
        }
    )


@torch.no_grad()
def collect_samples(model, training_sample, seeds):
    """Sample the anchors and the RoIs of `training_sample` once for every seed in `seeds`.

    Returns:
        For "anchor" and "roi": the labels (N,) of the candidates that are not ignored, and a (len(seeds), N) mask of
        the sampled ones. A column's index is the index that the sampler hashes.
    """
    config = model.config
    images, gt = collate_samples([training_sample])
    rpn = model.rpn(model.backbone(images))
    proposals = generate_proposals(rpn, images, config, config.train_pre_nms, config.train_post_nms, model.backend)
    match_boxes = targets.match_boxes
    labels_by_sample_count = {}

    def match_first_image(candidates, valid_mask, gt_boxes):  # All images of a batch are equal.
        matches = match_boxes(candidates if candidates.ndim == 2 else candidates[:1], valid_mask[:1], gt_boxes[:1])
        return expand_batch(matches, len(valid_mask))

    def record_labels(labels, sample_count, *arguments):
        labels_by_sample_count[sample_count] = labels[0]
        return sampling.subsample_labels(labels, sample_count, *arguments)

    masks = {"anchor": [], "roi": []}
    labels = {}
    with (
        patch.object(targets, "match_boxes", match_first_image),
        patch.object(targets, "subsample_labels", record_labels),
    ):
        for batch_seeds in seeds.split(SEEDS_PER_BATCH):
            batch_size = len(batch_seeds)
            batch_images = expand_batch(images, batch_size)
            batch_gt = expand_batch(gt, batch_size)._replace(seeds=batch_seeds)
            batch_rpn = expand_batch(rpn, batch_size, shared_fields=["anchors"])
            batch_proposals = expand_batch(proposals, batch_size)
            anchor_targets = targets.label_and_sample_anchors(batch_rpn, batch_images, batch_gt, config)
            roi_targets = targets.label_and_sample_proposals(
                batch_proposals, batch_images, batch_gt, model.head.delta_std, config
            )
            for stage, sampled in (("anchor", anchor_targets), ("roi", roi_targets)):
                all_labels = labels_by_sample_count[sampled.indices.shape[1]]
                assert torch.equal(sampled.labels, all_labels[sampled.indices])
                assert (sampled.labels != IGNORE_INDEX).all()
                mask = torch.zeros(batch_size, len(all_labels), dtype=torch.bool).scatter_(1, sampled.indices, True)
                is_candidate = all_labels != IGNORE_INDEX
                masks[stage].append(mask[:, is_candidate].numpy())
                labels[stage] = all_labels[is_candidate].numpy()
    return {stage: (labels[stage], np.concatenate(masks[stage])) for stage in masks}


def compute_mean_z_score(values, expected_mean):
    return (values.mean() - expected_mean) / max(values.std(ddof=1) / len(values) ** 0.5, 1e-12)


def compute_uniformity_z_score(mask):
    """Return the z-score of Pearson's chi-square of `mask`'s column sums, for sampling without replacement."""
    seed_count, candidate_count = mask.shape
    probability = mask.mean()
    degrees_of_freedom = candidate_count - 1
    squared_error = ((mask.sum(0) - seed_count * probability) ** 2).sum()
    chi_square = squared_error / (seed_count * probability * (1 - probability)) * degrees_of_freedom / candidate_count
    variance = 2 / (9 * degrees_of_freedom)  # of the Wilson-Hilferty transformation to a normal variable
    return ((chi_square / degrees_of_freedom) ** (1 / 3) - 1 + variance) / variance**0.5


def count_overlaps(first_mask, second_mask):
    return np.count_nonzero(first_mask & second_mask, axis=1)


def compute_z_scores(samples):
    """Return the statistics of `collect_samples`' result by name. A name starts with the kind of statistic."""
    z_scores, probabilities = {}, {}
    for stage, (labels, stage_mask) in samples.items():
        probabilities[stage] = np.zeros(len(labels))
        for group, member_mask in ((f"positive {stage}s", labels > 0), (f"negative {stage}s", labels == 0)):
            mask = stage_mask.compress(member_mask, axis=1)
            candidate_count = mask.shape[1]
            sample_count = int(mask[0].sum())
            assert (mask.sum(1) == sample_count).all()
            assert 1 < sample_count < candidate_count, f"the {group} are not subsampled, so nothing is tested"
            probability = sample_count / candidate_count
            probabilities[stage][member_mask] = probability
            pair_probability = probability * (sample_count - 1) / (candidate_count - 1)

            z_scores[f"uniformity of {group}"] = compute_uniformity_z_score(mask)
            for offset in (offset for offset in NEIGHBOR_OFFSETS if offset < candidate_count / 2):
                pair_counts = count_overlaps(mask[:, offset:], mask[:, :-offset])
                expected = (candidate_count - offset) * pair_probability
                z_scores[f"neighbors at offset {offset} of {group}"] = compute_mean_z_score(pair_counts, expected)

            # The overlap of two independent samples is hypergeometric.
            mean = sample_count * probability
            variance = mean * (1 - probability) * (candidate_count - sample_count) / (candidate_count - 1)
            for offset in STEP_OFFSETS:
                overlaps = count_overlaps(mask[offset:], mask[:-offset])
                name = f"steps at offset {offset} of {group}"
                z_scores[f"{name}, mean"] = compute_mean_z_score(overlaps, mean)
                z_scores[f"{name}, variance"] = compute_mean_z_score((overlaps - mean) ** 2, variance)

    # A random stream shared by both stages would select equal columns, although they are different boxes.
    column_count = min(map(len, probabilities.values()))
    expected = probabilities["anchor"][:column_count] @ probabilities["roi"][:column_count]
    anchor_mask, roi_mask = (samples[stage][1][:, :column_count] for stage in ("anchor", "roi"))
    z_scores["stages of one step"] = compute_mean_z_score(count_overlaps(anchor_mask, roi_mask), expected)
    z_scores["stages: RoIs, next anchors"] = compute_mean_z_score(
        count_overlaps(anchor_mask[1:], roi_mask[:-1]), expected
    )
    z_scores["stages: anchors, next RoIs"] = compute_mean_z_score(
        count_overlaps(anchor_mask[:-1], roi_mask[1:]), expected
    )
    return z_scores


def find_outliers(model, training_sample, seeds):
    """Return the z-scores that exceed MAX_Z_SCORE in magnitude, or are NaN."""
    z_scores = compute_z_scores(collect_samples(model, training_sample, seeds))
    return {name: float(z_score) for name, z_score in z_scores.items() if not abs(z_score) <= MAX_Z_SCORE}


def check_sampler(model, training_sample, seed_count, consecutive_seeds):
    """Assert that no z-score is an outlier for `seed_count` seeds: 0, 1, 2... if `consecutive_seeds`, else a run's."""
    seeds = torch.arange(seed_count) if consecutive_seeds else get_training_seeds(seed_count)
    outliers = find_outliers(model, training_sample, seeds)
    if consecutive_seeds:
        # ROI_SEED_OFFSET is 1, so the RoIs of seed s have the same keys as the anchors of seed s + 1.
        # `TrainingBatchSampler` gives two steps such seeds with probability 2^-31, and its seeds pass this statistic.
        assert outliers.pop("stages: RoIs, next anchors") > 0
    assert not outliers


def inject_bias(monkeypatch, bias):
    """Replace the sampler's random keys or seeds with biased ones. `bias` is a key of STATISTIC_PREFIX_BY_BIAS."""
    generate_keys = sampling._generate_random_keys
    sample_rois = targets.label_and_sample_proposals

    def sample_rois_with_anchor_seeds(proposals, images, gt, *arguments):
        return sample_rois(proposals, images, gt._replace(seeds=gt.seeds - targets.ROI_SEED_OFFSET), *arguments)

    def repeat_every_tenth_seed(seeds, indices):
        rows = torch.arange(len(seeds))
        return generate_keys(seeds[rows - (rows % 10 == 9).long()], indices)

    biased_key_functions = {
        "odd keys 2% lower": lambda seeds, indices: generate_keys(seeds, indices) * (100 - 2 * (indices % 2)) // 100,
        "neighbors share keys": lambda seeds, indices: generate_keys(seeds, indices // 2),
        "every tenth step repeats": repeat_every_tenth_seed,
    }
    if bias == "stages share seeds":
        monkeypatch.setattr(targets, "label_and_sample_proposals", sample_rois_with_anchor_seeds)
    else:
        monkeypatch.setattr(sampling, "_generate_random_keys", biased_key_functions[bias])


STATISTIC_PREFIX_BY_BIAS = {
    "odd keys 2% lower": "uniformity",
    "neighbors share keys": "neighbors at offset 1 ",
    "every tenth step repeats": "steps at offset 1 ",
    "stages share seeds": "stages of one step",
}
