"""What every backbone must satisfy: shapes, independence of the batch, saving and loading, and ONNX export."""

import numpy as np
import pytest
import torch
from support import (
    CPU,
    make_random_image,
    make_tiny_fpn_model,
    make_tiny_model,
    make_tiny_sample,
    randomize_batch_norms,
)

from frcnn import Detector, ExportConfig, export
from frcnn.config import ModelConfig
from frcnn.data.collate import collate_images, collate_samples

TORCHVISION_V2_OPTIONS = {"geometry": "torchvision", "rpn_conv_count": 2, "head_conv_count": 1, "fc_count": 1}
MODEL_OPTIONS = {
    "vgg16": {},
    "test_resnet_fpn": {},
    "test_convnext_fpn": {},  # LayerNorm, and a stem without padding
    "test_efficientnet_fpn": TORCHVISION_V2_OPTIONS,  # Its squeeze-and-excitation layers average over the whole map.
    "dinov2_small": {},
    "resnet18_fpn": {},
    "resnet50_fpn": TORCHVISION_V2_OPTIONS,
    "convnext_tiny_fpn": {},
    "mobilenetv3_large_100_fpn": {},
}
SMALL_BACKBONE_NAMES = list(MODEL_OPTIONS)[:5]
ALL_BACKBONES_MARKED_SLOW = [pytest.param(name, marks=pytest.mark.slow) for name in MODEL_OPTIONS]
BACKBONES = [*SMALL_BACKBONE_NAMES, *ALL_BACKBONES_MARKED_SLOW[len(SMALL_BACKBONE_NAMES) :]]
# After resizing, the first and the third have the same padded size.
SAMPLES = [make_tiny_sample(96, 64), make_tiny_sample(64, 110, seed=1), make_tiny_sample(75, 64, (), seed=2)]


pytestmark = pytest.mark.usefixtures("shrink_dinov2")


def make_model(backbone):
    if backbone == "dinov2_small":
        return make_tiny_model(backbone=backbone, channels=ModelConfig.channels, roi_align=True)
    if backbone == "vgg16":
        return make_tiny_model()
    return randomize_batch_norms(make_tiny_fpn_model(backbone=backbone, **MODEL_OPTIONS[backbone]))


@pytest.mark.parametrize("backbone", BACKBONES)
@torch.no_grad()
def test_feature_maps_have_declared_shapes_and_zero_padding(backbone):
    backbone = make_model(backbone).backbone
    images = collate_images([sample.image for sample in SAMPLES], CPU, 32)
    levels = backbone(images)
    assert tuple(level.stride for level in levels) == backbone.strides
    for level in levels:
        assert level.tensor.shape == (3, backbone.out_channels, 128 // level.stride, -(-96 // level.stride))
        column_count, row_count = level.valid_sizes[0].int().tolist()
        assert (column_count, row_count) == (level.tensor.shape[3], 64 // level.stride)
        assert level.tensor[0, :, :row_count].any()
        assert not level.tensor[0, :, row_count:].any()


@pytest.mark.parametrize("backbone", BACKBONES)
def test_results_do_not_depend_on_batch(backbone):
    model = make_model(backbone)
    images, gt = collate_samples(SAMPLES, size_divisibility=64)
    losses = model.forward_train(images, gt).losses.per_image_losses
    losses.sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters() if parameter.requires_grad)
    with torch.no_grad():
        for sample, image_losses, detections in zip(SAMPLES, losses, model(images).detections, strict=True):
            single_image, single_gt = collate_samples([sample])
            expected_losses = model.forward_train(single_image, single_gt).losses.per_image_losses[0]
            torch.testing.assert_close(image_losses, expected_losses, atol=1e-4, rtol=1e-4)
            assert len(detections.boxes) > 0
            torch.testing.assert_close(detections, model(single_image).detections[0], atol=1e-3, rtol=0)


@pytest.mark.parametrize("backbone", BACKBONES)
def test_saved_detector_loads_without_network(backbone, monkeypatch):
    detector = Detector.from_model(make_model(backbone), device="cpu")
    detector.save("model.pt")
    monkeypatch.setattr("socket.socket", None)
    actual = Detector.load("model.pt", device="cpu").predict(make_random_image(90, 70))
    expected = detector.predict(make_random_image(90, 70))
    assert len(expected.boxes) > 0
    np.testing.assert_array_equal(actual.boxes, expected.boxes)
    np.testing.assert_array_equal(actual.scores, expected.scores)


@pytest.mark.parametrize("backbone", ALL_BACKBONES_MARKED_SLOW)
def test_exported_model_matches_checkpoint(backbone):
    detector = Detector.from_model(make_model(backbone), device="cpu")
    detector.save("model.pt")
    exported_detector = Detector.load(export(ExportConfig(load_path="model.pt")))
    for width, height in [(90, 70), (50, 131), (300, 40)]:
        actual = exported_detector.predict(make_random_image(width, height))
        expected = detector.predict(make_random_image(width, height))
        assert len(expected.boxes) > 0
        np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-3)
        # Detections whose scores tie may be in either order.
        assert np.abs(actual.boxes[:, None] - expected.boxes).max(2).min(0).max() < 0.05
