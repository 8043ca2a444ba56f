import pytest
import torch
from support import CPU, make_tiny_model, make_tiny_sample

from frcnn.config import ModelConfig
from frcnn.data.collate import collate_ground_truth, collate_images, collate_samples
from frcnn.model.boxes import decode_boxes, pairwise_iou
from frcnn.model.structures import IGNORE_INDEX
from frcnn.model.targets import jitter_gt_boxes, label_anchors, label_and_sample_anchors, match_boxes


def test_balanced_sampling_gives_small_object_of_rare_class_half_of_positives():
    boxes = [(0, 0, 45, 60), (48, 4, 96, 60), (104, 20, 120, 36)]
    images, gt = collate_samples([make_tiny_sample(128, 64, boxes).replace(labels=[0, 0, 1])])
    model = make_tiny_model(balance=True, rpn_positive_iou=0.3)
    targets = label_and_sample_anchors(model.rpn(model.backbone(images)), images, gt, model.config)
    matched_gt_boxes = decode_boxes(targets.boxes, targets.deltas)[targets.labels == 1]
    assert len(matched_gt_boxes) == pytest.approx(128, abs=8)
    is_rare_class = pairwise_iou(matched_gt_boxes, gt.boxes[0, 2:]) > 0.99
    assert is_rare_class.float().mean() == pytest.approx(0.5, abs=0.1)


def test_jittered_boxes_are_positives_and_hard_negatives_inside_image():
    samples = [
        make_tiny_sample(boxes=[(12, 12, 30, 30), (55, 20, 80, 44)]),
        make_tiny_sample(boxes=[]),
        make_tiny_sample(boxes=[(0, 0, 96, 64)]),
    ]
    images, gt = collate_samples(samples)
    boxes, valid_mask = jitter_gt_boxes(images, gt, 400)
    assert valid_mask.tolist() == [[True] * 400, [False] * 400, [True] * 400]
    assert (boxes >= 0).all()
    assert (boxes <= images.image_sizes.tile(2)[:, None]).all()
    ious, matched_gt_indices = pairwise_iou(boxes[0], gt.boxes[0]).max(1)
    assert ious.min() > 0.1
    assert 0.3 < (ious >= 0.5).float().mean() < 0.7
    assert matched_gt_indices.bincount().tolist() == [200, 200]


def test_chunked_matching_equals_matching_with_full_iou_matrix():
    corners = torch.rand(1, 800, 2) * 300
    boxes = torch.cat([corners, corners + 5 + torch.rand(1, 800, 2) * 60], 2)
    candidates, gt_boxes = boxes.split([500, 300], 1)
    matches = match_boxes(candidates, torch.ones(1, 500, dtype=torch.bool), gt_boxes)
    ious = pairwise_iou(gt_boxes, candidates)
    assert torch.equal(matches.ious, ious.amax(1))
    assert torch.equal(matches.matched_gt_indices, ious.argmax(1))
    assert torch.equal(matches.is_best_match[0].nonzero().flatten(), ious[0].argmax(1).unique())


@pytest.mark.parametrize(("box", "has_positives"), [((0, 0, 4, 4), False), ((200, 200, 230, 230), True)])
def test_box_has_positive_anchors_only_if_it_overlaps_an_inside_anchor(box, has_positives):
    config = ModelConfig()
    model = make_tiny_model(anchor_scales=(8, 16, 32))
    images, gt = collate_samples([make_tiny_sample(800, 600, [box], config=config)])
    labels = label_and_sample_anchors(model.rpn(model.backbone(images)), images, gt, config).labels
    assert bool((labels == 1).any()) == has_positives
    assert (labels >= 0).sum() == 256
    assert (labels == 0).sum() >= 128


@pytest.mark.parametrize("edge_anchors", [False, True])
def test_edge_anchors_match_an_object_in_a_corner_and_exclude_the_padding(edge_anchors):
    samples = [make_tiny_sample(boxes=[(0, 0, 24, 24)]), make_tiny_sample(64, 128)]
    images = collate_images([sample.image for sample in samples], CPU)
    model = make_tiny_model(edge_anchors=edge_anchors, anchor_scales=(2,))
    rpn = model.rpn(model.backbone(images))
    labels, _ = label_anchors(rpn, images, collate_ground_truth(samples, CPU), model.config)
    assert (labels[0, (rpn.anchors < 0).any(1)] == 1).any() == edge_anchors
    assert (labels[~rpn.valid_mask] == IGNORE_INDEX).all()
    assert not rpn.valid_mask.all()
