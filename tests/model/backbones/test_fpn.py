"""The names, options and pretrained weights of the _fpn backbones, and the commands with one."""

import sys
from dataclasses import replace
from pathlib import Path

import pytest
import safetensors.torch
import timm
import torch
from support import (
    TINY_FPN_MODEL,
    assert_same_weights,
    find_free_port,
    get_cli_error,
    interrupt_training,
    load_checkpoint_dict,
    make_random_image,
    make_tiny_fpn_model,
    randomize_batch_norms,
    run_cli,
    start_cli_process,
    wait_for_process,
)
from writer_support import PANE_TITLES, MockVisdomServer

from frcnn import Detector, InputError, TrainConfig, fit
from frcnn.config import CheckConfig, ModelConfig, resolve_config
from frcnn.model.backbones.base import get_backbone_class
from frcnn.utils.checkpoint.pretrained import load_pretrained_backbone

RUN_OPTIONS = TINY_FPN_MODEL | {"pretrained_path": "random", "device": "cpu"}


def load_backbone(backbone, **options):
    return load_pretrained_backbone(resolve_config(TrainConfig(backbone=backbone, **options)), ("cell",))


def test_option_precedence():
    config = resolve_config(TrainConfig(backbone="resnet50_fpn", fc_size=64))
    assert (config.anchor_scales, config.roi_align_pool, config.fc_size, config.use_adam) == ((8,), "mean", 64, False)
    assert resolve_config(TrainConfig(backbone="convnext_tiny_fpn")).use_adam
    assert resolve_config(TrainConfig(backbone="convnext_tiny_fpn", use_adam=False)).lr == config.lr

    modern = resolve_config(TrainConfig(backbone="resnet50_fpn", recipe="modern"), image_count=100)
    assert (modern.anchor_scales, modern.frozen_stages, modern.roi_samples, modern.use_adam) == ((8,), 2, 64, True)
    assert resolve_config(
        CheckConfig(backbone="resnet50_fpn", voc_data_dir="data", recipe="modern"), image_count=100
    ).anchor_scales == (8,)

    source_config = ModelConfig(**config.to_dict(ModelConfig))
    fine_tuning = resolve_config(TrainConfig(load_path="run", frozen_stages=3), model_config=source_config)
    assert (fine_tuning.backbone, fine_tuning.fc_size, fine_tuning.lr) == ("resnet50_fpn", 64, config.lr)
    with pytest.raises(InputError, match="--backbone=vgg16 conflicts with --load_path=run"):
        resolve_config(TrainConfig(load_path="run", backbone="vgg16"), model_config=source_config)


@pytest.mark.parametrize(
    ("backbone", "name", "value"),
    [
        ("resnet50_fpn", "channels", (4, 4, 8, 8, 8)),
        ("resnet50_fpn", "frozen_convs", 0),
        ("resnet50_fpn", "caffe_pretrain_path", "vgg16.pth"),
        ("vgg16", "frozen_stages", 2),
        ("vgg16", "fpn_channels", 64),
    ],
)
def test_option_of_another_backbone_raises(backbone, name, value):
    with pytest.raises(InputError, match=f"--{name} has no effect with --backbone={backbone}"):
        resolve_config(TrainConfig(backbone=backbone, **{name: value}))


def test_mean_pooling_needs_roi_align():
    with pytest.raises(InputError, match="has no effect without --roi_align"):
        resolve_config(TrainConfig(roi_align_pool="mean"))


@pytest.mark.parametrize(
    ("backbone", "message"),
    [
        ("resnet50", "with _fpn after its name"),
        ("fpn", "with _fpn after its name"),
        ("resnett50_fpn", "has no model resnett50; did you mean resnet50_fpn"),
        ("test_vit_fpn", "expected a convolutional model.*its strides are 16"),
        ("test_resnet.nothing_fpn", "no weights with the tag nothing"),
        ("test_mambaout_fpn", "expected a convolutional model.*has shape"),
    ],
)
def test_unknown_or_unsuitable_model_raises(backbone, message):
    with pytest.raises(InputError, match=f"--backbone={backbone}: .*{message}"):
        load_backbone(backbone, pretrained_path="random")


@pytest.mark.parametrize("source", ["hf-hub:owner/model", "local-dir:.", "owner/model"])
def test_checkpoint_cannot_name_a_repository_or_directory(source, monkeypatch):
    monkeypatch.setattr("socket.socket", None)
    Detector.from_model(make_tiny_fpn_model(), device="cpu").save("model.pt")
    content = load_checkpoint_dict("model.pt")
    content["settings"]["backbone"] = f"{source}_fpn"
    torch.save(content, "model.pt")
    with pytest.raises(InputError, match="expected the plain name of a timm model"):
        Detector.load("model.pt")


@pytest.mark.parametrize("name", ["test_resnet", "test_convnext", "test_efficientnet"])
@torch.no_grad()
def test_pretrained_body_computes_the_classifiers_features(name):
    classifier = randomize_batch_norms(timm.create_model(name)).eval()
    safetensors.torch.save_file(classifier.state_dict(), "weights.safetensors")
    model = load_backbone(f"{name}_fpn", pretrained_path="weights.safetensors", fc_size=8, fpn_channels=8).build_model()
    x = torch.randn(2, 3, 64, 96)
    expected = classifier.forward_intermediates(x, indices=4, intermediates_only=True)
    torch.testing.assert_close(model.train().backbone.body(x), expected)
    new_names = [name for name, _ in model.named_parameters() if model.is_new_parameter(name)]
    assert new_names == [name for name, _ in model.named_parameters() if not name.startswith("backbone.body.")]
    with pytest.raises(InputError, match=r"weights\.safetensors: .*--backbone=resnet18_fpn"):
        load_backbone("resnet18_fpn", pretrained_path="weights.safetensors")


@pytest.mark.real
@pytest.mark.parametrize("name", ["resnet50", "resnet18", "convnext_tiny", "mobilenetv3_large_100"])
def test_hub_weights_have_every_body_key(name):
    checkpoint = load_backbone(f"{name}_fpn")
    assert checkpoint.state_dict.keys() == {key for key in checkpoint.get_expected_shapes() if ".body." in key}


@pytest.mark.parametrize(
    ("name", "stage_count", "first_trainable_prefix"),
    [
        ("test_resnet", 0, "conv1."),
        ("test_resnet", 1, "layer2."),
        ("test_resnet", 4, ""),
        ("test_convnext", 2, "stages_2."),
        ("test_efficientnet", 1, "blocks.2."),
    ],
)
def test_frozen_stages(name, stage_count, first_trainable_prefix):
    body = make_tiny_fpn_model(backbone=f"{name}_fpn", frozen_stages=stage_count).backbone.body
    names = [name for name, _ in body.named_parameters()]
    frozen_count = next(
        (index for index, name in enumerate(names) if name.startswith(first_trainable_prefix or "-")), None
    )
    assert [name for name, parameter in body.named_parameters() if not parameter.requires_grad] == names[:frozen_count]


def test_building_leaves_the_global_generator_unchanged():
    state = torch.get_rng_state()
    assert get_backbone_class("test_byobnet_fpn").strides == (4, 8, 16, 32, 64)
    first, second = make_tiny_fpn_model(), make_tiny_fpn_model()
    assert torch.equal(torch.get_rng_state(), state)
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


@pytest.mark.usefixtures("disable_curves")
def test_resume_is_bit_exact(dataset_directory):
    options = {"max_steps": 3, "batch_size": 2, "test_num": 0, "port": find_free_port()}
    config = TrainConfig(**RUN_OPTIONS, **options, voc_data_dir=dataset_directory, out="uninterrupted")
    fit(config)
    interrupt_training(replace(config, out="resumed"), step_count=2)
    fit(TrainConfig(resume=True, out="resumed"))
    assert_same_weights("uninterrupted", "resumed")


@pytest.mark.slow
@pytest.mark.parametrize("geometry", ["reference", "torchvision"])
def test_commands_and_dashboard(dataset_directory, geometry, request):
    server = MockVisdomServer()
    request.addfinalizer(server.close)
    options = {"max_steps": 4, "plot_every": 2, "geometry": geometry, "port": server.port}
    fit(TrainConfig(**RUN_OPTIONS, **options, voc_data_dir=dataset_directory, out="run"))
    assert server.panes.keys() == PANE_TITLES

    run_cli("check", backbone="test_resnet_fpn", voc_data_dir=dataset_directory)
    run_cli("eval", load_path="run", voc_data_dir=dataset_directory, out="report", batch_size=2)
    run_cli("eval", load_path="run", voc_data_dir=dataset_directory, precision="bf16")
    annotation_path = dataset_directory / "Annotations/000.xml"
    run_cli("explain", dataset_directory / "JPEGImages/000.png", load_path="run", annotation=annotation_path)
    page = Path("explained/index.html").read_text("utf-8")
    assert all(text in page for text in ("model/backbones/fpn.py", "P6", "mean of four", "9. Training targets"))
    run_cli("train", load_path="run", voc_data_dir=dataset_directory, max_steps=1, test_num=0, port=options["port"])
    assert "no effect" in get_cli_error("train", load_path="run", voc_data_dir=dataset_directory, frozen_convs=0)


@pytest.mark.slow
def test_int8_export_is_close_to_checkpoint(dataset_directory):
    detector = Detector.from_model(randomize_batch_norms(make_tiny_fpn_model()), device="cpu")
    detector.save("model.pt")
    run_cli("export", load_path="model.pt", int8=True, int4_fc6=True, voc_data_dir=dataset_directory)
    pixels = make_random_image(96, 64)
    actual_score = Detector.load("model.onnx").predict(pixels).scores.max()
    assert actual_score == pytest.approx(detector.predict(pixels).scores.max(), abs=0.02)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="torchrun's rendezvous is tested on Linux")
def test_two_processes_match_one(dataset_directory):
    options = RUN_OPTIONS | {
        "voc_data_dir": dataset_directory,
        "max_steps": 3,
        "use_adam": False,
        "port": find_free_port(),
    }
    launcher = [
        "-m",
        "torch.distributed.run",
        "--nproc_per_node=2",
        "--master_addr=127.0.0.1",
        f"--master_port={find_free_port()}",
    ]
    wait_for_process(start_cli_process("train", launcher=launcher, **options, out="two"))
    fit(TrainConfig(**options, batch_size=2, out="one"))
    weights = (load_checkpoint_dict(f"{name}/model.pt")["weights"] for name in ("one", "two"))
    torch.testing.assert_close(*weights, atol=1e-5, rtol=0)
