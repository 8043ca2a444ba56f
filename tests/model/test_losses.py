"""`StageLoss` on closed-form cases. tests/test_regression.py checks the normalization in the whole model."""

import math

import pytest
import torch

from frcnn.model.losses import StageLoss, make_label_pairs
from frcnn.model.structures import IGNORE_INDEX
from frcnn.model.targets import SampledTargets


def make_targets(labels):
    """Return the targets of one image, with `labels` and with deltas of zero."""
    return SampledTargets(None, None, torch.tensor([labels]), torch.zeros(1, len(labels), 4))


@pytest.mark.parametrize(("sigma", "expected_box_loss"), [(1, 0.125 + 1.5), (2, 0.375 + 1.875)])
def test_only_positives_have_box_loss_and_ignored_samples_have_no_loss(sigma, expected_box_loss):
    pred_deltas = torch.tensor([0.5, -2, 0, 0]).expand(1, 3, 4)
    losses = StageLoss(sigma)(torch.zeros(1, 3, 2), pred_deltas, make_targets([1, 0, IGNORE_INDEX]))
    torch.testing.assert_close(losses, torch.tensor([[expected_box_loss / 2, math.log(2)]]))


def test_non_finite_deltas_of_negatives_have_zero_gradient():
    pred_deltas = torch.tensor([[[2.0] * 4, [math.nan] * 4]], requires_grad=True)
    StageLoss(1)(torch.zeros(1, 2, 2), pred_deltas, make_targets([1, 0])).sum().backward()
    assert pred_deltas.grad.tolist() == [[[0.5] * 4, [0] * 4]]


def test_label_pairs_are_ground_truth_then_prediction():
    pred_logits = torch.tensor([[[0.0, 0, 1], [0, 1, 0]]])
    assert make_label_pairs(pred_logits, make_targets([1, IGNORE_INDEX])).tolist() == [[1, 2], [IGNORE_INDEX, 1]]
