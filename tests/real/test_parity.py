"""Comparisons with the reference's outputs for the same trained weights."""

import json

import numpy as np
import pytest
import torch
from support import run_cli

from frcnn import Detector, EvalConfig, TrainConfig, evaluate
from frcnn.data.collate import collate_ground_truth, collate_images
from frcnn.data.images import read_image
from frcnn.data.samples import InputImage, TrainingSample
from frcnn.model import faster_rcnn
from frcnn.model.boxes import pairwise_iou
from frcnn.model.proposals import generate_proposals
from frcnn.model.targets import SampledTargets, label_anchors, label_and_sample_proposals
from frcnn.trainer import TrainingStep
from frcnn.utils import devices
from frcnn.utils.checkpoint.reference import REFERENCE_KEY_MAP
from frcnn.utils.training.optimizer import get_trainable_parameters

pytestmark = pytest.mark.real


def assert_close_to_reference(actual, expected):
    """Assert that the largest error is at most 0.1% of the largest magnitude in `expected`."""
    assert (actual.detach() - expected).abs().max() <= 1e-3 * expected.abs().max()


def compute_match_fraction(actual_boxes, expected_boxes, iou_threshold=0.99):
    """Return the fraction of `expected_boxes` whose IoU with one of `actual_boxes` exceeds `iou_threshold`."""
    best_ious = pairwise_iou(expected_boxes, actual_boxes).amax(1)
    return float((best_ious > iou_threshold).float().mean())


def convert_to_tensors(arrays, device):
    """Return the numeric `arrays` as tensors on `device`, by name."""
    return {key: torch.from_numpy(value).to(device) for key, value in arrays.items() if value.dtype.kind != "U"}


@pytest.fixture(params=["000005", "000021"])
def reference_stages(request, shared_directory):
    """Return a training sample, and the arrays that the reference computes from it, by name."""
    arrays = dict(np.load(shared_directory / f"reference/stages_{request.param}.npz"))
    pixels = torch.from_numpy(read_image(shared_directory / f"reference/stages_{request.param}.png"))
    size = pixels.shape[1], pixels.shape[0]
    original_size = tuple(arrays["original_size"][::-1].tolist())
    image = InputImage(pixels, size, original_size, float(arrays["scale"]))
    return TrainingSample("", image, arrays["boxes"], arrays["labels"], seed=0), arrays


@pytest.fixture(
    params=[
        pytest.param((device, kernels), marks=[pytest.mark.cuda] if device == "cuda" else [])
        for device in ("cpu", "cuda")
        for kernels in ("plain", "fast")
    ],
    ids="-".join,
)
def detector(request, reference_checkpoint):
    device, kernels = request.param
    return Detector.load(reference_checkpoint, device=device, kernels=kernels, precision="fp32")


@torch.no_grad()
def test_forward_pass_matches_reference(detector, reference_stages):
    sample, arrays = reference_stages
    model = detector.model
    device = detector.predictor.runtime.device
    expected = convert_to_tensors(arrays, device)
    actual = detector.predictor.run_model([sample.image], 0.05)
    assert_close_to_reference(actual.features[0].tensor[0, ::16], expected["features_every_16th_channel"])
    torch.testing.assert_close(actual.rpn.anchors, expected["anchors"], atol=1e-3, rtol=0)
    assert_close_to_reference(actual.rpn.objectness_logits[0].softmax(1)[:, 1], expected["rpn_objectness"])
    assert_close_to_reference(actual.rpn.anchor_deltas[0], expected["rpn_deltas"])
    head = model.head(actual.features, expected["proposals_test"][None])
    assert_close_to_reference(head.class_logits[0], expected["head_logits"])
    assert_close_to_reference(head.box_deltas[0], expected["head_deltas"])

    images = collate_images([sample.image], device)
    gt = collate_ground_truth([sample], device)
    train_proposals = generate_proposals(actual.rpn, images, model.config, 12_000, 2000, model.backend)
    assert compute_match_fraction(actual.proposals.boxes[0], expected["proposals_test"]) >= 0.99
    assert compute_match_fraction(train_proposals.boxes[0], expected["proposals_train"]) >= 0.99
    anchor_labels, _ = label_anchors(actual.rpn, images, gt, model.config)
    assert (anchor_labels[0] != expected["anchor_labels"]).sum() <= 5

    detections = actual.detections[0]
    assert len(detections.boxes) == len(expected["detection_boxes"])
    assert compute_match_fraction(detections.boxes, expected["detection_boxes"], 0.95) == 1
    assert_close_to_reference(detections.scores, expected["detection_scores"].sort(descending=True).values)

    reference_rois = train_proposals._replace(
        boxes=expected["sampled_rois"][None], valid_mask=train_proposals.valid_mask[:, :128]
    )
    sample_all_config = TrainConfig(roi_samples=999, roi_positive_share=1)
    targets = label_and_sample_proposals(reference_rois, images, gt, model.head.delta_std, sample_all_config)
    order = targets.indices[0].argsort()[:128]
    assert torch.equal(targets.labels[0, order], expected["sampled_roi_labels"])
    is_positive = expected["sampled_roi_labels"] > 0
    assert_close_to_reference(targets.deltas[0, order][is_positive], expected["sampled_roi_deltas"][is_positive])


def test_three_training_steps_match_reference(detector, reference_stages, monkeypatch):
    sample, arrays = reference_stages
    runtime = detector.predictor.runtime
    reference = {key: value[None] for key, value in convert_to_tensors(arrays, runtime.device).items()}
    anchor_targets = SampledTargets(
        indices=reference["sampled_anchors"],
        boxes=None,
        labels=reference["sampled_anchor_labels"].long(),
        deltas=reference["sampled_anchor_deltas"],
    )
    roi_targets = SampledTargets(
        indices=None,
        boxes=reference["sampled_rois"],
        labels=reference["sampled_roi_labels"],
        deltas=reference["sampled_roi_deltas"],
    )
    monkeypatch.setattr(faster_rcnn, "label_and_sample_anchors", lambda *_: anchor_targets)
    monkeypatch.setattr(faster_rcnn, "label_and_sample_proposals", lambda *_: roi_targets)

    training_step = TrainingStep(detector.model, runtime, TrainConfig())
    parameters = get_trainable_parameters(detector.model)
    reference_names = (name.rsplit(".", 1) for name in arrays["parameter_names"])
    names = [f"{REFERENCE_KEY_MAP[layer]}.{kind}" for layer, kind in reference_names]
    assert set(names) == set(parameters)
    initial_weights = {name: parameter.detach().clone() for name, parameter in parameters.items()}
    gradient_norms = {}

    def record_first_gradient_norms(*_):
        if not gradient_norms:
            for name, parameter in parameters.items():
                gradient_norms[name] = float(parameter.grad.double().norm())

    training_step.optimizer.register_step_pre_hook(record_first_gradient_norms)
    if training_step.graph_cache:  # The reference's anchor indices are those of an unpadded image.
        monkeypatch.setattr(devices, "STATIC_SHAPE_DIVISIBILITY", 1)
    losses = [training_step.run([sample], 1e-3).losses.per_image_losses[0].tolist() for _ in range(3)]
    update_norms = [float((parameters[name].detach() - initial_weights[name]).double().norm()) for name in names]
    np.testing.assert_allclose(losses, arrays["losses"], rtol=1e-3)
    np.testing.assert_allclose([gradient_norms[name] for name in names], arrays["gradient_norms"], rtol=1e-3)
    np.testing.assert_allclose(update_norms, arrays["update_norms"], rtol=1e-3)


def test_aps_of_result_files_match_published_values(shared_directory, result_files_directory):
    published_metrics = json.loads((shared_directory / "detections/yolov2-published-ap.json").read_text())
    metrics = evaluate(EvalConfig(detections=result_files_directory, voc_data_dir=result_files_directory / "VOC2007"))
    assert metrics.ap == pytest.approx(published_metrics["ap"], abs=1e-5)
    assert metrics.map == pytest.approx(published_metrics["mAP"], abs=1e-5)


def has_matching_detection(reference_detections, class_name, box, score):
    """Return whether `reference_detections` has a `class_name` with IoU >= 0.9 to `box`, within 0.05 of `score`."""
    ious = pairwise_iou(torch.tensor([box]), torch.tensor(reference_detections["boxes"]).view(-1, 4))
    candidates = zip(ious[0].tolist(), reference_detections["labels"], reference_detections["scores"], strict=True)
    return any(
        iou >= 0.9 and reference_class_name == class_name and abs(reference_score - score) <= 0.05
        for iou, reference_class_name, reference_score in candidates
    )


def test_map_and_detections_match_reference_on_voc_subset(shared_directory, reference_checkpoint, tmp_path):
    dataset_directory = shared_directory / "datasets/voc2007-slice"
    run_cli("eval", load_path=reference_checkpoint, voc_data_dir=dataset_directory, out="out", precision="fp32")
    assert json.loads((tmp_path / "out/metrics.json").read_text())["map"] == pytest.approx(0.318, abs=0.01)
    reference = json.loads((shared_directory / "reference/detections.json").read_text())
    is_matched = []
    for class_name in reference["ap"]:
        for line in (tmp_path / f"out/comp4_det_test_{class_name}.txt").read_text().splitlines():
            image_id, score, *coordinates = line.split()
            if float(score) > 0.5:
                box = [float(coordinate) - 1 for coordinate in coordinates]  # VOC's pixel indices start at 1.
                reference_detections = reference["detections"][image_id]
                is_matched.append(has_matching_detection(reference_detections, class_name, box, float(score)))
    assert len(is_matched) > 100
    assert np.mean(is_matched) >= 0.9
