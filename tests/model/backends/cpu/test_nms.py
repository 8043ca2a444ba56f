"""Non-maximum suppression against torchvision's."""

import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st

from frcnn.model.backends.base import Backend
from frcnn.model.backends.cpu.nms import batched_nms, nms


def make_integer_boxes(box_count):
    """Return random boxes that include duplicates and empty boxes."""
    torch.manual_seed(0)
    return torch.randint(0, 30, (box_count, 2, 2)).sort(1).values.flatten(1).float()


@given(st.integers(0, 1500), st.sampled_from([0, 0.3, 0.5, 0.7, 1]), st.integers(1, 600))
def test_nms_matches_torchvision_up_to_max_keep(box_count, iou_threshold, max_keep):
    boxes = make_integer_boxes(box_count)
    expected = torchvision.ops.nms(boxes, -torch.arange(box_count).float(), iou_threshold)
    actual = nms(boxes, iou_threshold, max_keep).nonzero().flatten()
    assert torch.equal(actual[:max_keep], expected[:max_keep])


@given(st.integers(0, 900), st.integers(1, 5), st.sampled_from([0, 0.3, 0.5, 1]))
def test_batched_nms_matches_the_plain_backend(box_count, class_count, iou_threshold):
    boxes = make_integer_boxes(box_count)
    scores = torch.randperm(box_count).float()
    labels = torch.randint(class_count, (box_count,))
    expected = Backend().batched_nms(boxes, scores, labels, iou_threshold)
    assert torch.equal(batched_nms(boxes, scores, labels, iou_threshold), expected)
