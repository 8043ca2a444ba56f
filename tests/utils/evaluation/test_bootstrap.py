from pathlib import Path

import numpy as np
import pytest
from box_tables import BoxRow, evaluate_rows
from hypothesis import given
from hypothesis import strategies as st

from frcnn.utils.evaluation import bootstrap
from frcnn.utils.evaluation.bootstrap import (
    ImageMatches,
    compute_difference_interval,
    compute_weighted_maps,
    resample_maps,
)

CLASS_NAMES = ["a", "b", "c"]


def make_gt_rows(image_count):
    return [
        BoxRow(image_index, (image_index + slot) % 2, (50 * slot, 0, 50 * slot + 20, 20), difficult=slot == 2)
        for image_index in range(image_count)
        for slot in range(image_index % 4)
    ]


def simulate_detector(gt_rows, hit_probability, seed):
    """Return detections of `gt_rows`, each with `hit_probability`, and as many false positives with lower scores."""
    rng = np.random.default_rng(seed)
    hits = [
        row._replace(score=rng.uniform(0.3, 1), difficult=False) for row in gt_rows if rng.random() < hit_probability
    ]
    return hits + [BoxRow(row.image_index, row.label, (0, 90, 9, 99), rng.uniform(0, 0.7)) for row in gt_rows]


def make_matches(detection_rows, gt_rows, image_ids):
    _, _, matches, gt_table = evaluate_rows(detection_rows, gt_rows, CLASS_NAMES)
    return ImageMatches.from_matches(matches, gt_table, image_ids, CLASS_NAMES)


@given(st.lists(st.integers(0, 3), min_size=8, max_size=8), st.integers(0, 99))
def test_weighted_map_equals_the_map_of_repeated_images(weights, seed):
    gt_rows = make_gt_rows(8)
    detection_rows = simulate_detector(gt_rows, 0.7, seed)

    def repeat_rows(rows):
        return [row._replace(image_index=8 * copy + row.image_index) for row in rows for copy in range(weights[row[0]])]

    expected = evaluate_rows(repeat_rows(detection_rows), repeat_rows(gt_rows), CLASS_NAMES).metrics.map
    [actual] = compute_weighted_maps(make_matches(detection_rows, gt_rows, list("01234567")), np.array([weights]))
    assert actual == pytest.approx(np.nan if expected is None else expected, nan_ok=True)


def test_interval_covers_zero_for_equal_detectors_and_excludes_it_for_a_worse_one(monkeypatch):
    monkeypatch.setattr(bootstrap, "RESAMPLE_COUNT", 200)
    gt_rows = make_gt_rows(200)
    image_ids = [f"{index:03}" for index in range(200)]

    def resample_detector(hit_probability, seed):
        return resample_maps([make_matches(simulate_detector(gt_rows, hit_probability, seed), gt_rows, image_ids)])

    baseline_maps = resample_detector(0.85, 0)
    assert compute_difference_interval(baseline_maps, resample_detector(0.85, 0)) == (0, 0)
    assert compute_difference_interval(baseline_maps, resample_detector(0.55, 1))[1] < 0
    intervals = [
        compute_difference_interval(resample_detector(0.85, seed), resample_detector(0.85, seed + 1))
        for seed in range(0, 40, 2)
    ]
    assert sum(lower < 0 < upper for lower, upper in intervals) >= 17  # 19 of 20 are expected.


def test_resamples_are_paired_whatever_the_chunk_size_and_the_image_order(monkeypatch):
    monkeypatch.setattr(bootstrap, "RESAMPLE_COUNT", 20)
    gt_rows = make_gt_rows(8)
    detection_rows = simulate_detector(gt_rows, 0.7, 0)
    matches = make_matches(detection_rows, gt_rows, list("01234567"))
    expected = resample_maps([matches])

    monkeypatch.setattr(bootstrap, "ELEMENTS_PER_CHUNK", 50)
    shifted_rows = [[row._replace(image_index=(row[0] + 1) % 8) for row in rows] for rows in (detection_rows, gt_rows)]
    make_matches(*shifted_rows, list("70123456")).save(Path("matches"))
    shifted_matches = ImageMatches.load(Path("matches"))
    assert shifted_matches.has_same_ground_truth(matches)
    assert not make_matches(detection_rows, gt_rows[1:], list("01234567")).has_same_ground_truth(matches)
    np.testing.assert_allclose(resample_maps([shifted_matches]), expected)
