"""Anchors, proposals, pooling and losses with a backbone that has two feature levels."""

import pytest
import torch
import torchvision
from support import CPU, MODERN_MODEL, make_tiny_model, make_tiny_sample
from torch import nn

from frcnn.config import SizeConfig
from frcnn.data.collate import collate_images, collate_samples
from frcnn.model import faster_rcnn
from frcnn.model.backbones.base import Backbone
from frcnn.model.backends.base import Backend
from frcnn.model.backends.cpu.backend import CPUBackend
from frcnn.model.boxes import get_box_centers, get_box_sizes
from frcnn.model.poolers import ROI_SIZE, assign_rois_to_levels
from frcnn.model.proposals import generate_proposals
from frcnn.model.structures import FeatureMap, zero_padding

SIZE_CONFIG = SizeConfig(min_size=256, max_size=512)  # A RoI of at least 224 x 224 pixels belongs to the second level.
SAMPLES = [
    make_tiny_sample(320, 256, [(10, 5, 290, 250), (40, 40, 90, 100)], seed=0, config=SIZE_CONFIG),
    make_tiny_sample(256, 299, [(100, 150, 256, 299)], seed=1, config=SIZE_CONFIG),
    make_tiny_sample(275, 256, [], seed=2, config=SIZE_CONFIG),
]
MODEL_OPTIONS = {"anchor_scales": (4, 16), "train_pre_nms": 60, "train_post_nms": 40, "test_pre_nms": 60}


class TwoLevelBackbone(Backbone):
    """Two convolutions with non-overlapping windows. Their biases would make unmasked padding nonzero."""

    out_channels = 8
    strides = (8, 16)

    def __init__(self, config, normalization):
        super().__init__(config, normalization)
        self.convs = nn.ModuleList([nn.Conv2d(3, 8, 8, stride=8), nn.Conv2d(8, 8, 2, stride=2)])

    def forward(self, images):
        x = self.normalize_images(images)
        levels = []
        for conv, stride in zip(self.convs, self.strides, strict=True):
            valid_sizes = images.image_sizes // stride
            x = zero_padding(conv(x).relu(), valid_sizes)
            levels.append(FeatureMap(x, valid_sizes, stride))
        return levels


@pytest.fixture
def make_model(monkeypatch):
    """Return a function that builds a tiny model with a `TwoLevelBackbone`, from `make_tiny_model`'s arguments."""
    monkeypatch.setattr(faster_rcnn, "build_backbone", TwoLevelBackbone)
    return lambda **options: make_tiny_model(**MODEL_OPTIONS | options)


@torch.no_grad()
def test_anchor_size_is_scale_times_stride(make_model):
    model = make_model(anchor_ratios=(1,))
    rpn = model(collate_images([SAMPLES[0].image], CPU)).rpn
    assert rpn.anchors_per_level == (32 * 40 * 2, 16 * 20 * 2)
    for anchors, stride in zip(rpn.anchors.split(rpn.anchors_per_level), (8, 16), strict=True):
        expected_sizes = stride * torch.tensor([[4.0, 4], [16, 16]]).repeat(len(anchors) // 2, 1)
        torch.testing.assert_close(get_box_sizes(anchors), expected_sizes)
        first_center, last_center = get_box_centers(anchors[[0, -1]]).tolist()
        assert first_center == [stride / 2, stride / 2]
        assert last_center == [320 - stride / 2, 256 - stride / 2]


@pytest.mark.parametrize("backend_type", [Backend, CPUBackend])
@pytest.mark.parametrize("post_nms_top_n", [3, 20, 200])
@torch.no_grad()
def test_top_k_and_nms_run_per_level_before_global_top_k(make_model, backend_type, post_nms_top_n):
    pre_nms_top_n = 50
    model = make_model(rpn_nms_thresh=0.3)
    images = collate_images([SAMPLES[0].image], CPU)
    rpn = model.rpn(model.backbone(images))
    rpn = rpn._replace(objectness_logits=torch.randn_like(rpn.objectness_logits))
    proposals = generate_proposals(rpn, images, model.config, pre_nms_top_n, post_nms_top_n, backend_type())
    assert proposals.size_mask.all()

    boxes = proposals.clipped_boxes[0]
    scores = rpn.objectness_logits[0].softmax(1)[:, 1]
    top_indices, kept_indices = [], []
    for level_indices in torch.arange(len(boxes)).split(rpn.anchors_per_level):
        indices = level_indices[scores[level_indices].topk(pre_nms_top_n).indices]
        top_indices.append(indices)
        kept_indices.append(indices[torchvision.ops.nms(boxes[indices], scores[indices], 0.3)])
    top_indices = torch.cat(top_indices)
    kept_indices = torch.cat(kept_indices)
    # The per-level NMS suppresses some boxes, and fewer than one NMS over both levels would.
    assert len(torchvision.ops.nms(boxes[top_indices], scores[top_indices], 0.3)) < len(kept_indices) < len(top_indices)

    expected_indices = kept_indices[scores[kept_indices].argsort(descending=True)][:post_nms_top_n]
    assert torch.equal(proposals.top_indices[0], top_indices)
    assert torch.equal(proposals.boxes[proposals.valid_mask], boxes[expected_indices])
    torch.testing.assert_close(proposals.objectness[proposals.valid_mask], scores[expected_indices])


@pytest.mark.parametrize("backend_type", [Backend, CPUBackend])
@pytest.mark.parametrize("roi_align", [False, True])
@torch.no_grad()
def test_roi_is_pooled_from_its_level(make_model, backend_type, roi_align):
    model = make_model(backend=backend_type(), roi_align=roi_align)
    features = model.backbone(collate_images([sample.image for sample in SAMPLES[:2]], CPU))
    small_roi = [20.0, 30, 120, 90]
    large_roi = [10.0, 10, 245, 245]
    rois = torch.tensor([[small_roi, large_roi], [large_roi, small_roi]])
    pooled = model.head.pooler(features, rois).unflatten(0, (2, 2))

    for image_index, roi_index, level_index in [(0, 0, 0), (0, 1, 1), (1, 0, 1), (1, 1, 0)]:
        level = features[level_index]
        image_features = level.tensor[image_index, None]
        boxes = [rois[image_index, roi_index, None]]
        if roi_align:
            points = torchvision.ops.roi_align(image_features, boxes, 2 * ROI_SIZE, 1 / level.stride, 1, aligned=True)
            expected = nn.functional.max_pool2d(points, 2)
        else:
            expected = torchvision.ops.roi_pool(image_features, boxes, ROI_SIZE, 1 / level.stride)
        torch.testing.assert_close(pooled[image_index, roi_index], expected[0])


@pytest.mark.parametrize("options", [{}, MODERN_MODEL], ids=["paper", "modern"])
def test_losses_do_not_depend_on_batch(make_model, options):
    model = make_model(**options)
    output = model.forward_train(*collate_samples(SAMPLES, size_divisibility=32))
    assert assign_rois_to_levels(output.roi_targets.boxes, model.backbone.strides).unique().tolist() == [0, 1]
    expected = [model.forward_train(*collate_samples([sample])).losses.per_image_losses for sample in SAMPLES]
    torch.testing.assert_close(output.losses.per_image_losses, torch.cat(expected))

    output.losses.per_image_losses.sum().backward()
    assert all(parameter.grad.any() for parameter in model.backbone.parameters())


@pytest.mark.parametrize("options", [{}, MODERN_MODEL], ids=["paper", "modern"])
@torch.no_grad()
def test_detections_do_not_depend_on_batch(make_model, options):
    model = make_model(**options)
    images = collate_images([sample.image for sample in SAMPLES], CPU, size_divisibility=32)
    for sample, actual in zip(SAMPLES, model(images).detections, strict=True):
        [expected] = model(collate_images([sample.image], CPU)).detections
        assert len(actual.boxes) > 0
        torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)
