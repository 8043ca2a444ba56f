"""Pretrained VGG16 files, with the layer names of timm, torchvision and the conversions from Caffe."""

import numpy as np
import pytest
import safetensors.torch
import torch
from support import CPU, make_tiny_config, make_tiny_model

from frcnn.config import CAFFE_NORMALIZATION, TORCHVISION_NORMALIZATION
from frcnn.data.collate import collate_images
from frcnn.data.samples import prepare_image
from frcnn.model.backbones.vgg16 import CONV_NAMES
from frcnn.utils.checkpoint.pretrained import load_pretrained_backbone

WEIGHTS_PATH = "vgg16.safetensors"
CONV_INDICES = (0, 2, 5, 7, 10, 12, 14, 17, 19, 21, 24, 26, 28)
# The names of fc6, fc7 and the ImageNet classifier.
LINEAR_NAMES = {
    "timm": ("pre_logits.fc1", "pre_logits.fc2", "head.fc"),
    "torchvision": ("classifier.0", "classifier.3", "classifier.6"),
    "caffe": ("classifier.1", "classifier.4", "classifier.6"),
    "without dropout": ("classifier.0", "classifier.2", "classifier.4"),
}


def write_pretrained_file(naming):
    """Write random weights with the layer names of `naming`, and return the state dict that they should load as."""
    fc6_name, fc7_name, classifier_name = LINEAR_NAMES[naming]
    source_names = {f"backbone.{name}": f"features.{i}" for name, i in zip(CONV_NAMES, CONV_INDICES, strict=True)}
    source_names |= {"head.fc6": fc6_name, "head.fc7": fc7_name}
    model_state_dict = make_tiny_model().state_dict()
    expected = {}
    tensors = {f"{classifier_name}.weight": torch.randn(1000, 16), f"{classifier_name}.bias": torch.randn(1000)}
    for layer_name, source_name in source_names.items():
        weight = torch.randn(model_state_dict[f"{layer_name}.weight"].shape)
        bias = torch.randn(model_state_dict[f"{layer_name}.bias"].shape)
        expected |= {f"{layer_name}.weight": weight, f"{layer_name}.bias": bias}
        if layer_name.startswith("head."):
            weight = weight.T.contiguous()
        if source_name.startswith("pre_logits."):  # timm stores fc6 and fc7 as convolutions.
            kernel_size = 7 if layer_name == "head.fc6" else 1
            weight = weight.view(len(weight), -1, kernel_size, kernel_size)
        tensors |= {f"{source_name}.weight": weight, f"{source_name}.bias": bias}
    safetensors.torch.save_file(tensors, WEIGHTS_PATH)
    return expected


@pytest.mark.parametrize("naming", LINEAR_NAMES)
def test_every_pretrained_tensor_maps_to_its_layer(naming):
    expected = write_pretrained_file(naming)
    checkpoint = load_pretrained_backbone(make_tiny_config("data", "run", pretrained_path=WEIGHTS_PATH), ("a",))
    torch.testing.assert_close(checkpoint.state_dict, expected, rtol=0, atol=0)
    assert checkpoint.normalization == TORCHVISION_NORMALIZATION
    model_state_dict = checkpoint.build_model().state_dict()
    torch.testing.assert_close({name: model_state_dict[name] for name in expected}, expected, rtol=0, atol=0)


@pytest.mark.parametrize("naming", ["torchvision", "caffe"])
def test_caffe_weights_receive_mean_subtracted_bgr_input(naming):
    expected = write_pretrained_file(naming)
    config = make_tiny_config("data", "run", pretrained_path=None, caffe_pretrain_path=WEIGHTS_PATH)
    checkpoint = load_pretrained_backbone(config, ("a",))
    assert checkpoint.normalization == CAFFE_NORMALIZATION
    torch.testing.assert_close(checkpoint.state_dict, expected, rtol=0, atol=0)

    conv_inputs = []
    backbone = checkpoint.build_model().backbone
    backbone.conv1_1.register_forward_pre_hook(lambda _, inputs: conv_inputs.append(inputs[0]))
    pixels = np.full((64, 64, 3), (200, 100, 0), np.uint8)
    backbone(collate_images([prepare_image(pixels, checkpoint.model_config)], CPU))
    assert conv_inputs[0][0, :, 0, 0].tolist() == pytest.approx([-102.9801, -15.9465, 77.2283], abs=1e-3)
