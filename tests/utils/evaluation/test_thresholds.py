import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from frcnn.utils.evaluation.thresholds import ThresholdCurve

DETECTIONS = st.lists(st.tuples(st.floats(2**-10, 1, width=32), st.booleans()), min_size=1, max_size=12)


def make_curve(detections, missed_count):
    scores, is_true_positive = map(np.array, zip(*detections, strict=True))
    return ThresholdCurve.from_scores(scores, is_true_positive, int(is_true_positive.sum()) + missed_count)


@given(DETECTIONS, st.integers(1, 3), st.floats(0, 1))
def test_operating_point_counts_the_detections_above_the_threshold(detections, missed_count, score_thresh):
    curve = make_curve(detections, missed_count)
    kept = [is_true_positive for score, is_true_positive in detections if score > score_thresh]
    precision = sum(kept) / len(kept) if kept else None
    expected = precision, sum(kept) / curve.gt_count, 2 * sum(kept) / (len(kept) + curve.gt_count)
    assert curve.get_operating_point(score_thresh) == pytest.approx(expected)


@given(DETECTIONS, st.integers(1, 3))
def test_the_model_keeps_the_best_detections_at_the_best_threshold(detections, missed_count):
    curve = make_curve(detections, missed_count)
    score_thresh = curve.find_best_threshold()
    assert curve.get_operating_point(score_thresh).f1 == curve.f1.max()
    is_kept = torch.tensor(curve.thresholds, dtype=torch.float32) > score_thresh
    assert is_kept.sum() == curve.f1.argmax() + 1


@pytest.mark.parametrize(
    ("hit_score", "next_score", "expected"), [(0.42554, 0.1, 0.425), (0.42554, 0.4252, 0.4255), (0.5, 0.1, 0.499)]
)
def test_best_threshold_is_rounded_down(hit_score, next_score, expected):
    assert make_curve([(hit_score, True), (next_score, False)], 0).find_best_threshold() == expected
