from contextlib import nullcontext

import pytest
import torch
from support import CPU, get_cli_error, make_tiny_fpn_model, make_tiny_model, make_tiny_sample, run_cli
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from frcnn import Detector, FasterRCNN, ProfileConfig, profile
from frcnn.config import ModelConfig, resolve_config
from frcnn.data.collate import collate_images
from frcnn.data.samples import prepare_tile
from frcnn.profiler import run_stages
from frcnn.utils.devices import Runtime

STAGE_NAMES = ["preprocessing", "backbone", "rpn", "proposals", "head", "postprocessing"]


def make_tiny_dinov2_model():
    config = resolve_config(ModelConfig(backbone="dinov2_small", min_size=64, fc_size=16, test_post_nms=20))
    return FasterRCNN(config, ["blue", "red"]).init_weights(seed=1)


@pytest.mark.parametrize("make_model", [make_tiny_model, make_tiny_fpn_model, make_tiny_dinov2_model])
def test_gmacs_equal_the_flop_counters_with_every_backend(make_model, shrink_dinov2):
    model = make_model().eval()
    image = prepare_tile(make_tiny_sample(96, 64).image.pixels.numpy())
    with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(collate_images([image], CPU, model.backbone.size_divisibility))
    Detector.from_model(model).save("model.pt")

    for kernels, batch_size in (("plain", 1), ("fast", 2)):
        options = {"input_size": (96, 64), "repeats": 1, "device": "cpu", "kernels": kernels, "batch_size": batch_size}
        profiles = profile(ProfileConfig(load_path="model.pt", **options))
        total = profiles.pop("total")
        assert list(profiles) == STAGE_NAMES
        assert total.gmacs == pytest.approx(counter.get_total_flops() / 2e9, rel=1e-12)
        assert total.parameter_count == sum(stage.parameter_count for stage in profiles.values())
        assert total.parameter_count == sum(parameter.numel() for parameter in model.parameters())
        assert total.images_per_second == pytest.approx(1000 * batch_size / total.latency_ms)


def test_head_gmacs_equal_the_sizes_of_its_layers(run_directory):
    head = profile(ProfileConfig(load_path=run_directory, repeats=1))["head"]
    assert head.gmacs * 1e9 == pytest.approx(20 * (8 * 7 * 7 * 16 + 16 * 16 + 16 * 3 + 16 * 12))


def test_the_stages_compute_the_models_detections():
    model = make_tiny_model(joint_scores=True).eval()
    images = [make_tiny_sample().image]
    with torch.no_grad():
        expected = model(collate_images(images, CPU, 1)).detections
    assert len(expected[0].boxes)
    actual = run_stages(model, Runtime(CPU, "fp32", "plain"), images, lambda stage_name: nullcontext())
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_command_prints_the_size_and_every_stage(run_directory, dataset_directory, capsys):
    run_cli("profile", load_path=run_directory, image=dataset_directory / "JPEGImages/001.png", repeats=1)
    description, _, *rows = capsys.readouterr().out.splitlines()
    assert "vgg16 at 64 x 80 pixels, with 20 proposals" in description
    assert [row.split()[0] for row in rows] == [*STAGE_NAMES, "total"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "--load_path"),
        ({"load_path": "model.onnx"}, "an exported model has no stages"),
        ({"load_path": "voc", "input_size": "800x600"}, "--input_size=800x600: expected 2 values"),
        ({"load_path": "voc", "input_size": (800, 600), "min_size": 300}, "--min_size has no effect"),
    ],
)
def test_invalid_options(options, expected):
    assert expected in get_cli_error("profile", **options)
