import pytest
import torch
from support import CPU, MODERN_MODEL, make_tiny_model, make_tiny_sample

from frcnn.data.collate import collate_images, collate_samples
from frcnn.model.backends.base import Backend
from frcnn.model.backends.cpu.backend import CPUBackend
from frcnn.model.faster_rcnn import FasterRCNNWithLoss

SAMPLES = [
    make_tiny_sample(96, 64),
    make_tiny_sample(64, 91, [(5, 5, 40, 60), (20, 30, 60, 80)], seed=1),
    make_tiny_sample(75, 64, [], seed=2),
]
NO_PROPOSALS = {"min_proposal_size": 5000}
PAPER_SIZES = {"anchor_scales": (8, 16, 32), "min_size": 600, "max_size": 1000}
EDGE_CASES = {  # image size, ground-truth boxes, model options
    "no objects": ((96, 64), [], {}),
    "modern, no objects": ((96, 64), [], MODERN_MODEL),
    "modern, no objects or proposals": ((96, 64), [], MODERN_MODEL | NO_PROPOSALS),
    "no inside anchors": ((1000, 100), [(10, 10, 90, 90)], PAPER_SIZES),
    "no proposals": ((96, 64), [(10, 10, 50, 40)], NO_PROPOSALS),
    "no objects or proposals": ((96, 64), [], NO_PROPOSALS),
    "zero-width box": ((96, 64), [(10, 10, 10, 40)], {}),
    "extreme aspect ratio": ((2000, 20), [(100, 2, 300, 18)], {}),
    "one pixel": ((1, 1), [(0, 0, 1, 1)], {}),
}


def compute_per_image_losses(model, samples):
    return FasterRCNNWithLoss(model)(*collate_samples(samples)).per_image_losses


def make_model_with_nonzero_biases(**options):
    """Return a tiny model whose activations in the padding would be nonzero if they were not masked."""
    model = make_tiny_model(**options)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.uniform_(0, 0.2)
    return model


@pytest.mark.parametrize("options", [{}, {"geometry": "caffe"}, MODERN_MODEL], ids=["paper", "caffe", "modern"])
def test_losses_and_detections_do_not_depend_on_batch(options):
    model = make_model_with_nonzero_biases(**options)
    expected_losses = torch.cat([compute_per_image_losses(model, [sample]) for sample in SAMPLES])
    torch.testing.assert_close(compute_per_image_losses(model, SAMPLES), expected_losses)

    images = collate_images([sample.image for sample in SAMPLES], CPU, size_divisibility=32)
    for sample, actual in zip(SAMPLES, model(images, 0.05).detections, strict=True):
        [expected] = model(collate_images([sample.image], CPU), 0.05).detections
        assert len(actual.boxes) > 0
        torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("backend_type", [Backend, CPUBackend])
@pytest.mark.parametrize(("image_size", "boxes", "options"), EDGE_CASES.values(), ids=EDGE_CASES)
def test_edge_cases_give_finite_losses_gradients_and_detections(backend_type, image_size, boxes, options):
    model = make_tiny_model(backend=backend_type(), **options)
    sample = make_tiny_sample(*image_size, boxes, config=model.config)
    losses = compute_per_image_losses(model, [sample])
    losses.sum().backward()
    assert losses.isfinite().all()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters() if parameter.requires_grad)

    [detections] = model(collate_images([sample.image], CPU), 0.05).detections
    assert detections.boxes.isfinite().all()
    if "min_proposal_size" in options:
        assert len(detections.boxes) == 0


def test_first_four_convolutions_are_frozen():
    parameters = make_tiny_model().named_parameters()
    frozen_layers = {name.split(".")[1] for name, parameter in parameters if not parameter.requires_grad}
    assert frozen_layers == {"conv1_1", "conv1_2", "conv2_1", "conv2_2"}


def test_new_layers_are_initialized_as_in_paper():
    model = make_tiny_model(class_count=20, channels=(4, 4, 8, 8, 64), fc_size=256)
    weight_stds = [float(layer.weight.detach().std()) for layer in (model.rpn.conv, model.head.score, model.head.loc)]
    assert weight_stds == pytest.approx([0.01, 0.01, 0.001], rel=0.05)
    assert not model.rpn.score.bias.any()
