"""torchvision's Faster R-CNN, with seeded weights, gives the same detections and losses after its import."""

import hashlib
import threading
from dataclasses import replace
from functools import cache, partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest
import torch
from support import (
    find_free_port,
    make_random_image,
    make_tiny_fpn_model,
    make_tiny_sample,
    randomize_batch_norms,
    run_cli,
)
from torchvision.models import detection
from torchvision.models.detection._utils import overwrite_eps
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.ops import FrozenBatchNorm2d

from frcnn import Detector, InputError, compute_losses
from frcnn.data.collate import collate_samples
from frcnn.model.backends.base import Backend
from frcnn.model.backends.cpu.backend import CPUBackend
from frcnn.utils.checkpoint.coco_weights import download_coco_weights
from frcnn.utils.checkpoint.format import Checkpoint
from frcnn.utils.checkpoint.loading import load_checkpoint
from frcnn.utils.checkpoint.torchvision_format import convert_torchvision_checkpoint

CLASS_NAMES = ("blue", "red", "green")
V1_WEIGHTS = detection.FasterRCNN_ResNet50_FPN_Weights.COCO_V1
TORCHVISION_LOSS_NAMES = ("loss_rpn_box_reg", "loss_objectness", "loss_box_reg", "loss_classifier")
VERSIONS = ["v1", pytest.param("v2", marks=pytest.mark.slow)]


@torch.no_grad()
def make_torchvision_model(version, output_count):
    torch.manual_seed(0)
    if version == "v1":  # as `fasterrcnn_resnet50_fpn` builds it for pretrained weights, with frozen BatchNorm
        model = detection.FasterRCNN(resnet_fpn_backbone(backbone_name="resnet50", weights=None), output_count)
    else:
        model = detection.fasterrcnn_resnet50_fpn_v2(num_classes=output_count)
    randomize_batch_norms(model)
    model.rpn.head.cls_logits.weight *= 10  # This spreads the scores, so that rounding errors do not reorder them.
    model.roi_heads.box_predictor.cls_score.weight *= 10
    return model.eval()


@cache
def get_torchvision_model(version):
    return make_torchvision_model(version, len(CLASS_NAMES) + 1)


@torch.no_grad()
def assert_same_detections(detector, torchvision_model, pixels, category_ids=None):
    config = detector.model.config
    torchvision_model.eval()
    torchvision_model.transform.min_size = (config.min_size,)
    torchvision_model.rpn._pre_nms_top_n["testing"] = config.test_pre_nms
    torchvision_model.rpn._post_nms_top_n["testing"] = config.test_post_nms
    [expected] = torchvision_model([torch.from_numpy(pixels).permute(2, 0, 1) / 255])
    actual = detector.predict(pixels)

    # torchvision removes empty boxes, and keeps 100 detections.
    indices = np.flatnonzero((actual.boxes[:, 2:] - actual.boxes[:, :2]).min(1) > 0.01)[:100]
    assert len(indices) == len(expected["boxes"]) > 10
    np.testing.assert_allclose(actual.scores[indices], expected["scores"], atol=1e-3)
    labels = actual.class_ids + 1 if category_ids is None else category_ids[actual.class_ids]
    errors = np.abs(actual.boxes[:, None] - expected["boxes"].numpy()).max(2)
    errors[labels[:, None] != expected["labels"].numpy()] = np.inf
    assert errors.min(0).max() < 1e-3 * max(pixels.shape)


@pytest.mark.parametrize("version", VERSIONS)
def test_detections_match_torchvision(version):
    torchvision_model = get_torchvision_model(version)
    torch.save({"model": torchvision_model.state_dict(), "epoch": 3}, "model.pth")
    # The resized image is 134.7 x 90 pixels, and its padded size, 160 x 96, is not a multiple of the last stride.
    options = {"min_size": 90, "test_pre_nms": 50, "test_post_nms": 250 if version == "v1" else 100}
    detector = Detector.load("model.pth", classes=CLASS_NAMES, device="cpu", **options)
    assert_same_detections(detector, torchvision_model, make_random_image(226, 151))


@pytest.mark.slow
@pytest.mark.parametrize("kernels", ["plain", "fast"])
@pytest.mark.parametrize("version", ["v1", "v2"])
def test_detections_match_torchvision_at_default_size(version, kernels):
    torch.save(get_torchvision_model(version).state_dict(), "model.pth")
    detector = Detector.load("model.pth", classes=CLASS_NAMES, device="cpu", kernels=kernels)
    assert (detector.model.config.min_size, detector.model.config.test_post_nms) == (800, 1000)
    assert_same_detections(detector, get_torchvision_model(version), make_random_image(500, 375))


@pytest.mark.parametrize("backend_type", [pytest.param(Backend, marks=pytest.mark.slow), CPUBackend])
@pytest.mark.parametrize("version", VERSIONS)
def test_losses_and_gradients_match_torchvision(version, backend_type):
    torchvision_model = get_torchvision_model(version).train()
    for module in torchvision_model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.eval()
    # The two libraries draw different random samples, so these sample sizes include every anchor and RoI.
    torchvision_model.rpn.fg_bg_sampler.batch_size_per_image = 65_536
    torchvision_model.rpn._post_nms_top_n["training"] = 30
    torchvision_model.transform.min_size = (90,)
    checkpoint = convert_torchvision_checkpoint(torchvision_model.state_dict(), CLASS_NAMES, has_zero_epsilon=False)
    config = replace(checkpoint.model_config, min_size=90, rpn_samples=65_536, train_post_nms=30, roi_positive_share=1)
    model = replace(checkpoint, model_config=config).build_model().set_backend(backend_type())

    boxes = [(10.3, 20.1, 101.7, 85.2), (70.6, 5.4, 99.1, 41.9)]
    losses = compute_losses(model, *collate_samples([make_tiny_sample(135, 90, boxes, config=config)]))
    image = torch.from_numpy(make_random_image(135, 90)).permute(2, 0, 1) / 255
    expected = torchvision_model([image], [{"boxes": torch.tensor(boxes), "labels": torch.tensor([1, 1])}])
    for actual_loss, name in zip(losses.values(), TORCHVISION_LOSS_NAMES, strict=True):
        torch.testing.assert_close(actual_loss, expected[name], atol=0, rtol=1e-3)

    [gradient] = torch.autograd.grad(sum(losses.values()), model.backbone.body.layer2[0].conv1.weight)
    expected_weight = torchvision_model.backbone.body.layer2[0].conv1.weight
    [expected_gradient] = torch.autograd.grad(sum(expected.values()), expected_weight)
    assert (gradient - expected_gradient).norm() < 1e-2 * expected_gradient.norm()


@pytest.mark.slow
def test_keys_of_old_versions_and_of_ddp_are_accepted():
    state_dict = get_torchvision_model("v1").state_dict()
    old_state_dict = {}
    for name, tensor in state_dict.items():
        if name.startswith("backbone.fpn"):
            name = name.replace(".0.weight", ".weight").replace(".0.bias", ".bias")
        old_state_dict["module." + name.replace("rpn.head.conv.0.0", "rpn.head.conv")] = tensor
    actual, expected = (
        convert_torchvision_checkpoint(item, CLASS_NAMES, False) for item in (old_state_dict, state_dict)
    )
    assert all(torch.equal(actual.state_dict[name], tensor) for name, tensor in expected.state_dict.items())


@pytest.mark.parametrize(
    ("class_names", "changes", "message"),
    [
        ((), {}, "3 classes without names.*--classes"),
        (CLASS_NAMES, {"backbone.fpn.extra_blocks.p6.weight": torch.zeros(1)}, "it has other layers"),
        (CLASS_NAMES, {"rpn.head.bbox_pred.bias": torch.zeros(60)}, r"default anchors.*rpn\.loc\.bias has shape"),
    ],
)
def test_unsupported_state_dict_raises(class_names, changes, message):
    with pytest.raises(InputError, match=message):
        convert_torchvision_checkpoint(get_torchvision_model("v1").state_dict() | changes, class_names, False)


@pytest.fixture
def serve_weights(tmp_path, monkeypatch):
    """Return a function that serves a file on the loopback interface, as torchvision's v1 COCO weights."""
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    base_url = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch_home"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(V1_WEIGHTS.value, "url", f"{base_url}/missing-00000000.pth")

    def serve_file(path, hash_prefix=None):
        hash_prefix = hash_prefix or hashlib.sha256(path.read_bytes()).hexdigest()[:8]
        served_path = path.rename(f"weights-{hash_prefix}.pth")
        V1_WEIGHTS.value.url = f"{base_url}/{served_path.name}"
        return served_path

    yield serve_file
    server.shutdown()
    server.server_close()


@pytest.mark.slow
def test_coco_alias_has_80_classes_and_zero_epsilon(serve_weights):
    model = make_torchvision_model("v1", 91)
    categories = np.array(V1_WEIGHTS.meta["categories"])
    with torch.no_grad():
        model.roi_heads.box_predictor.cls_score.bias[categories == "N/A"] = -100  # Training suppresses these outputs.
        for module in model.modules():  # With these variances, the epsilon is significant.
            if isinstance(module, FrozenBatchNorm2d):
                module.running_var *= 1e-4
                module.weight *= 1e-2
    overwrite_eps(model, 0.0)
    torch.save(model.state_dict(), "model.pth", _use_new_zipfile_serialization=False)
    serve_weights(Path("model.pth"))

    detector = Detector.load("coco", device="cpu", min_size=160)
    assert (len(detector.classes), detector.classes[0], detector.classes[-1]) == (80, "person", "toothbrush")
    assert_same_detections(detector, model, make_random_image(200, 160), np.flatnonzero(categories != "N/A")[1:])


def test_download_is_cached_where_torchvision_reads_it(serve_weights):
    torch.save({"weight": torch.ones(2)}, "model.pth")
    served_path = serve_weights(Path("model.pth"))
    path = download_coco_weights("coco")
    served_path.unlink()
    assert download_coco_weights("coco") == path
    assert list(V1_WEIGHTS.get_state_dict(weights_only=True)) == ["weight"]


def test_failed_download_raises(serve_weights):
    with pytest.raises(InputError, match=r"(?s)--load_path=coco: .*404.*Download http://127\.0\.0\.1"):
        load_checkpoint("coco")
    Path("model.pth").write_bytes(b"truncated")
    serve_weights(Path("model.pth"), hash_prefix="12345678")
    with pytest.raises(InputError, match="hash"):
        load_checkpoint("coco")
    assert not list(Path("torch_home").rglob("*.pth*"))


@pytest.mark.usefixtures("serve_weights")
def test_existing_directory_named_coco_is_preferred():
    Path("coco").mkdir()
    Checkpoint.from_model(make_tiny_fpn_model()).save(Path("coco/model.pt"))
    assert load_checkpoint("coco").class_names == ("blue", "red")


@pytest.mark.slow
@pytest.mark.usefixtures("disable_curves")
def test_fine_tuning_keeps_the_architecture(dataset_directory):
    torch.save(make_torchvision_model("v2", 91).state_dict(), "model.pth")
    options = {"voc_data_dir": dataset_directory, "min_size": 64, "test_post_nms": 10, "port": find_free_port()}
    run_cli("train", load_path="model.pth", recipe="modern", max_steps=2, roi_samples=8, out="run", **options)
    model = Detector.load("run", device="cpu").model
    assert model.class_names == ("blue", "red")
    assert (model.config.geometry, model.config.head_conv_count, model.config.frozen_stages) == ("torchvision", 4, 2)
