import math

import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st

from frcnn.model.boxes import clip_boxes_to_image, decode_boxes, encode_boxes, pairwise_iou

COORDINATES = st.floats(-500, 1500)
LENGTHS = st.floats(16, 900)
BOXES = st.builds(
    lambda x, y, width, height: torch.tensor([x, y, x + width, y + height]), COORDINATES, COORDINATES, LENGTHS, LENGTHS
)
BOX_STACKS = st.lists(BOXES, min_size=1, max_size=6).map(torch.stack)


@given(BOXES, BOXES)
def test_decode_inverts_encode(source_box, target_box):
    deltas = encode_boxes(source_box, target_box)
    torch.testing.assert_close(decode_boxes(source_box, deltas), target_box, atol=1e-2, rtol=1e-4)


@given(BOX_STACKS, BOX_STACKS)
def test_iou_matches_torchvision(boxes1, boxes2):
    torch.testing.assert_close(pairwise_iou(boxes1, boxes2), torchvision.ops.box_iou(boxes1, boxes2))


@given(BOX_STACKS, LENGTHS, LENGTHS)
def test_clipped_boxes_are_inside_image(boxes, width, height):
    image_size = torch.tensor([width, height])
    clipped_boxes = clip_boxes_to_image(boxes, image_size)
    assert (clipped_boxes >= 0).all()
    assert (clipped_boxes <= image_size.tile(2)).all()


def test_deltas_are_ordered_dx_dy_dw_dh():
    deltas = encode_boxes(torch.tensor([0.0, 0, 10, 20]), torch.tensor([0.0, 10, 20, 30]))
    torch.testing.assert_close(deltas, torch.tensor([0.5, 0.5, math.log(2), 0]))


def test_empty_boxes_and_large_deltas_give_finite_results():
    empty_box = torch.tensor([[5.0, 5, 5, 9]])
    box = torch.tensor([[0.0, 0, 10, 10]])
    assert encode_boxes(empty_box, box).isfinite().all()
    assert encode_boxes(box, empty_box).isfinite().all()
    assert decode_boxes(box, torch.full((1, 4), 1e4)).isfinite().all()
    assert pairwise_iou(empty_box, empty_box) == 0
