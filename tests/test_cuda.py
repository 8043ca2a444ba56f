"""Training and inference on a CUDA device, compared with the CPU and with eager execution."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.distributed as dist
from support import (
    CPU,
    MODERN_MODEL,
    TINY_MODEL,
    make_random_image,
    make_tiny_config,
    make_tiny_model,
    make_tiny_sample,
    read_metrics,
)

from frcnn import Detector, TrainConfig, fit
from frcnn.trainer import TrainingStep
from frcnn.utils.devices import Runtime
from frcnn.utils.training.optimizer import get_trainable_parameters

pytestmark = pytest.mark.cuda

CUDA = torch.device("cuda", 0)
SAMPLES = [make_tiny_sample(), make_tiny_sample(64, 90, [], seed=1)]
IMAGE_SIZES = [(96, 64), (64, 90), (93, 64), (128, 40)] * 3  # Every size is warmed up, captured and replayed.
TRAINING_ONLY_OPTIONS = ("use_adam", "accumulate")


def make_training_step(
    device, precision="fp32", kernels="plain", compile=False, process_group=None, batch_size=2, **options
):
    """Return a `TrainingStep` for a tiny model. `options` are those of `TrainConfig`."""
    runtime = Runtime(device, precision, kernels, compile, batch_size)
    model_options = {name: value for name, value in options.items() if name not in TRAINING_ONLY_OPTIONS}
    model = runtime.prepare_model(make_tiny_model(**model_options))
    return TrainingStep(model, runtime, TrainConfig(**TINY_MODEL, **options), process_group)


def assert_same_losses(cuda_step, cpu_step, tolerance=1e-3):
    """Assert that the total losses of three consecutive steps agree within the relative `tolerance`."""
    for _ in range(3):
        actual = float(cuda_step.run(SAMPLES, 1e-3).losses.per_image_losses.sum())
        expected = float(cpu_step.run(SAMPLES, 1e-3).losses.per_image_losses.sum())
        assert actual == pytest.approx(expected, rel=tolerance)


def assert_same_top_boxes(actual_predictions, expected_predictions):
    """Assert that the three highest-scoring boxes of every image agree."""
    for actual, expected in zip(actual_predictions, expected_predictions, strict=True):
        assert len(expected.boxes) > 0
        np.testing.assert_allclose(actual.boxes[:3], expected.boxes[:3], atol=0.05)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("bf16", 0.1), ("fp16", 0.1)])
@pytest.mark.parametrize("kernels", ["plain", "fast"])
@pytest.mark.parametrize("options", [{}, MODERN_MODEL], ids=["paper", "modern"])
def test_losses_match_cpu(precision, tolerance, kernels, options):
    cuda_step = make_training_step(CUDA, precision, kernels, **options)
    assert_same_losses(cuda_step, make_training_step(CPU, **options), tolerance)


@pytest.mark.parametrize("options", [{}, MODERN_MODEL], ids=["paper", "modern"])
def test_compiled_losses_match_cpu(options):
    cuda_step = make_training_step(CUDA, compile=True, **options)
    assert_same_losses(cuda_step, make_training_step(CPU, **options))


def test_losses_with_gradient_accumulation_match_cpu():
    cuda_step = make_training_step(CUDA, kernels="fast", batch_size=1, accumulate=2)
    assert_same_losses(cuda_step, make_training_step(CPU))


def test_losses_with_nccl_match_cpu():
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        cuda_step = make_training_step(CUDA, kernels="fast", process_group=dist.group.WORLD)
        assert_same_losses(cuda_step, make_training_step(CPU))
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize(
    ("precision", "options"),
    [("fp32", {}), ("bf16", {"use_drop": True}), ("fp16", {}), ("fp32", MODERN_MODEL | {"use_adam": True})],
)
def test_graph_replay_matches_eager_training(precision, options):
    """The replays have other images, seeds and learning rates than the capture, and one must skip its update."""
    nan_step = 9
    graphed_step = make_training_step(CUDA, precision, "fast", **options)
    eager_step = make_training_step(CUDA, precision, "fast", **options)
    eager_step.graph_cache = None
    eager_parameters = get_trainable_parameters(eager_step.model)
    initial_weights = {name: parameter.detach().clone() for name, parameter in eager_parameters.items()}

    graphed_results, eager_results = [], []
    for step, size in enumerate(IMAGE_SIZES):
        boxes = [(5, 5, 30 + step, 30)] * (step % 3)
        sample = make_tiny_sample(*size, boxes, seed=step)
        if step == nan_step:
            sample = sample._replace(image=sample.image._replace(pixels=sample.image.pixels * torch.nan))
        lr = 1e-4 * (1 + step)
        graphed_results.append(graphed_step.run([sample], lr))
        eager_results.append(eager_step.run([sample], lr))

    assert graphed_step.graph_cache._graphs
    assert [step for step, result in enumerate(graphed_results) if result.skipped] == [nan_step]
    actual_losses = torch.cat([result.losses.per_image_losses for result in graphed_results])
    expected_losses = torch.cat([result.losses.per_image_losses for result in eager_results])
    torch.testing.assert_close(actual_losses, expected_losses, rtol=1e-2, atol=1e-3, equal_nan=True)
    for name, parameter in get_trainable_parameters(graphed_step.model).items():
        actual_update = parameter.detach() - initial_weights[name]
        expected_update = eager_parameters[name].detach() - initial_weights[name]
        assert (actual_update - expected_update).norm() <= 0.05 * expected_update.norm(), name


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_linear_and_its_gradients_match_plain_backend(precision):
    head = make_training_step(CUDA, precision, "fast").model.head
    x = torch.rand(9, head.fc6.in_features, device=CUDA, requires_grad=True)
    results = {}
    for kernels in ("fast", "plain"):
        runtime = Runtime(CUDA, precision, kernels)
        with runtime.autocast():
            output = runtime.build_backend().run_linear_block(x, head.fc6, head.activation)
        gradients = torch.autograd.grad(output.float().square().sum(), [x, *head.fc6.parameters()])
        results[kernels] = [output, *gradients]
    torch.testing.assert_close(results["fast"], results["plain"], rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize(("kernels", "batch_size"), [("plain", 1), ("fast", 1), ("fast", 2)])
def test_detections_match_cpu(run_directory, kernels, batch_size):
    images = [make_random_image(*size, seed) for seed, size in enumerate(IMAGE_SIZES)]
    detector = Detector.load(run_directory, device="cuda", precision="fp32", kernels=kernels, batch_size=batch_size)
    cpu_detector = Detector.load(run_directory, device="cpu")
    assert_same_top_boxes(detector.predict(images), cpu_detector.predict(images))


def test_predict_is_thread_safe(run_directory):
    images = [make_random_image(96, 64, seed) for seed in range(40)]
    detector = Detector.load(run_directory, device="cuda", kernels="fast")
    with ThreadPoolExecutor(4) as executor:
        threaded_predictions = list(executor.map(detector.predict, images))
    assert_same_top_boxes(threaded_predictions, detector.predict(images))


def update_weights(model):
    model.load_state_dict(make_tiny_model().state_dict() | {"head.fc7.weight": torch.eye(16) * 99})


def dilate_conv(model):
    model.backbone.conv5_3.padding = (2, 2)
    model.backbone.conv5_3.dilation = (2, 2)


def register_hook(model):
    model.head.fc7.register_forward_hook(lambda module, inputs, output: output + 1)


@pytest.mark.parametrize("edit_model", [update_weights, dilate_conv, register_hook])
def test_edit_after_graph_capture_changes_detections(run_directory, edit_model):
    image = make_random_image(96, 64)
    graphed_detector = Detector.load(run_directory, device="cuda", kernels="fast")
    new_detector = Detector.load(run_directory, device="cuda", kernels="fast")
    original_scores = graphed_detector.predict([image] * 3)[-1].scores
    assert graphed_detector.model.backend._graph_cache._graphs

    edit_model(graphed_detector.model)
    edit_model(new_detector.model)
    edited_scores = graphed_detector.predict(image).scores
    assert not np.array_equal(edited_scores, original_scores)
    np.testing.assert_array_equal(edited_scores, new_detector.predict(image).scores)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize(("kernels", "max_sync_count"), [("plain", 1), ("fast", 0)])
def test_step_synchronizes_only_in_torchvision_nms(precision, kernels, max_sync_count):
    training_step = make_training_step(CUDA, precision, kernels)
    for _ in range(2):  # The warmup and the capture may synchronize.
        training_step.run(SAMPLES, 1e-3)
    with warnings.catch_warnings(record=True, action="always") as caught_warnings:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            training_step.run(SAMPLES, 1e-3)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    sync_count = sum("called a synchronizing" in str(warning.message) for warning in caught_warnings)
    assert sync_count <= max_sync_count


@pytest.mark.parametrize("kernels", ["auto", "fast"])
def test_fit_trains_and_resumes(dataset_directory, kernels):
    options = {"device": "cuda", "kernels": kernels, "resume": True, "batch_size": 2}
    for epoch_count in (1, 2):
        fit(make_tiny_config(dataset_directory, "run", epoch=epoch_count, **options))
    assert [record["step"] for record in read_metrics("run") if "total_loss" in record] == [1, 2, 3, 4, 5, 6]
