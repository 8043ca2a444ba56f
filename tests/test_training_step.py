"""`TrainingStep` in trainer.py, including the GPU behavior that the `meta` device can verify."""

import sys
from collections import Counter

import pytest
import torch
from support import (
    CPU,
    TINY_MODEL,
    make_tiny_model,
    make_tiny_sample,
)
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from frcnn import TrainConfig
from frcnn.config import ModelConfig, resolve_config
from frcnn.data.collate import collate_images
from frcnn.model.backends.base import Backend
from frcnn.trainer import TrainingStep
from frcnn.utils.devices import Runtime

aten = torch.ops.aten
SAMPLES = [make_tiny_sample(), make_tiny_sample(64, 90, [], 1), make_tiny_sample(seed=2), make_tiny_sample(seed=3)]


def make_training_step(runtime, **options):
    config = resolve_config(TrainConfig(**TINY_MODEL, **options), image_count=10)
    model = make_tiny_model(**config.to_dict(ModelConfig))
    return TrainingStep(runtime.prepare_model(model), runtime, config)


class MetaDeviceDispatchMode(TorchDispatchMode):
    """Count operator calls, and mock NMS and the optimizers. Any other read of a `meta` tensor's values raises."""

    def __init__(self):
        super().__init__()
        self.call_counts = Counter()
        self.mixed_device_operators = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.call_counts[func.overloadpacket.__name__] += 1
        devices = {leaf.device.type for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf) and leaf.ndim}
        if len(devices) > 1:
            self.mixed_device_operators.append(func)
        if func.name() == "torchvision::nms":
            return torch.empty(7, dtype=torch.int64, device="meta")
        if func.overloadpacket in (aten._fused_sgd_, aten._fused_adam_):
            assert kwargs["found_inf"].is_meta
            return None
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("recipe", ["paper", "modern"])
@pytest.mark.parametrize("use_adam", [False, True])
@pytest.mark.parametrize("batch_size", [1, 4])
def test_step_stays_on_the_device_and_synchronizes_only_for_nms(batch_size, use_adam, recipe, monkeypatch):
    autocast = torch.autocast
    monkeypatch.setattr(torch, "autocast", lambda _, *args, **options: autocast("cpu", *args, **options))
    monkeypatch.setattr(sys.modules["torch.optim.optimizer"], "_get_fused_kernels_supported_devices", lambda: ["meta"])
    training_step = make_training_step(
        Runtime(torch.device("meta"), "fp32", "plain", batch_size=batch_size), use_adam=use_adam, recipe=recipe
    )
    with MetaDeviceDispatchMode() as dispatch_mode:
        result = training_step.run(SAMPLES[:batch_size], 1e-3)
    assert result.skipped.is_meta
    assert result.losses.per_image_losses.shape == (batch_size, 4)
    assert not dispatch_mode.mixed_device_operators
    assert dispatch_mode.call_counts["nms"] == 1
    assert not dispatch_mode.call_counts["_local_scalar_dense"]
    assert dispatch_mode.call_counts["_fused_adam_" if use_adam else "_fused_sgd_"]


def test_batched_nms_does_not_suppress_across_images():
    class MockGPUTensor(torch.Tensor):
        is_cpu = False

    boxes = (torch.rand(3, 200, 2, 2) * 64).round().sort(2).values.flatten(2)
    assert torch.equal(Backend().nms(boxes.as_subclass(MockGPUTensor), 0.5, 200), Backend().nms(boxes, 0.5, 200))


def test_bf16_autocast_trains_with_float32_boxes_and_scores():
    training_step = make_training_step(Runtime(CPU, "bf16", "plain"))
    total_losses = [float(training_step.run(SAMPLES[:1], 0.01).losses.per_image_losses.sum()) for _ in range(25)]
    assert total_losses[-1] < 0.7 * total_losses[0]
    with training_step.runtime.autocast():
        output = training_step.model(collate_images([SAMPLES[0].image], CPU), 0.05)
    assert output.features[0].tensor.dtype == torch.bfloat16
    tensors = output.rpn.objectness_logits, output.proposals.boxes, output.head.box_deltas, output.detections[0].scores
    assert {tensor.dtype for tensor in tensors} == {torch.float32}


@pytest.mark.parametrize("options", [{}, {"use_adam": True}])
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("non_finite_value", ["gradient", "loss"])
def test_non_finite_step_changes_neither_weights_nor_optimizer_state(options, precision, non_finite_value):
    training_step, reference_step = (make_training_step(Runtime(CPU, precision, "plain"), **options) for _ in range(2))
    if non_finite_value == "gradient":
        hook = training_step.model.rpn.conv.bias.register_hook(lambda grad: grad + torch.inf)
    else:  # The gradient of this loss is finite.
        hook = training_step.model_with_loss.register_forward_hook(
            lambda _, __, losses: losses._replace(per_image_losses=losses.per_image_losses + torch.inf)
        )
    assert training_step.run(SAMPLES[:1], 0.01).skipped
    hook.remove()
    reference_step.scaler.load_state_dict(training_step.scaler.state_dict())
    assert not training_step.run(SAMPLES[:1], 0.01).skipped
    assert not reference_step.run(SAMPLES[:1], 0.01).skipped
    torch.testing.assert_close(training_step.model.state_dict(), reference_step.model.state_dict(), rtol=0, atol=0)


@pytest.mark.slow
def test_compiled_backbone_gives_the_same_losses():
    losses = [
        make_training_step(Runtime(CPU, "fp32", "plain", compile)).run(SAMPLES[1:2], 1e-3).losses.per_image_losses
        for compile in (True, False)
    ]
    torch.testing.assert_close(*losses, rtol=1e-3, atol=1e-5)
