"""The NMS kernels against torchvision's NMS: on a CUDA device if there is one, and else in Triton's interpreter."""

import pytest
import torch

from frcnn.model.backends.base import Backend

pytest.importorskip("triton")
from frcnn.model.backends.cuda import nms

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def make_overlapping_boxes(batch_size, box_count, max_offset):
    """Return boxes with integer coordinates, which include duplicates, empty boxes and IoUs of exactly 0.5."""
    corners = torch.randint(max_offset, (batch_size, box_count, 2))
    sizes = torch.randint(12, (batch_size, box_count, 2))
    return torch.cat([corners, corners + sizes], 2).float()


def assert_same_keep_mask(boxes, iou_threshold, max_keep):
    """Assert that the kernels keep the same `boxes` as the plain backend, up to the first `max_keep`."""
    expected = Backend().nms(boxes, iou_threshold, max_keep)
    actual = nms.nms(boxes.to(DEVICE), iou_threshold, max_keep).cpu()
    is_defined = expected.cumsum(1) <= max_keep
    assert torch.equal(actual & is_defined, expected & is_defined)


@pytest.mark.parametrize(
    ("batch_size", "box_count", "max_keep"), [(1, 1, 1), (2, 64, 99), (1, 65, 99), (1, 200, 200), (1, 150, 9)]
)
def test_keep_mask_matches_plain_backend(batch_size, box_count, max_keep, monkeypatch):
    monkeypatch.setattr(nms, "WORDS_PER_CHUNK", 2)  # 200 boxes then span several chunks.
    assert_same_keep_mask(make_overlapping_boxes(batch_size, box_count, 12), 0.5, max_keep)


def test_suppressed_box_does_not_suppress_its_successor():
    """Only consecutive boxes have an IoU above 0.5, so every decision depends on the previous one."""
    shifts = torch.arange(130.0)[:, None] * torch.tensor([1, 0, 1, 0])
    boxes = torch.tensor([0, 0, 4, 1]) + shifts
    assert_same_keep_mask(boxes[None], 0.5, 130)


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("batch_size", "box_count", "max_keep"), [(3, 6000, 300), (2, 12_000, 2000), (1, 20_001, 20_001)]
)
def test_keep_mask_matches_plain_backend_on_large_inputs(batch_size, box_count, max_keep):
    assert_same_keep_mask(make_overlapping_boxes(batch_size, box_count, 30), 0.5, max_keep)
