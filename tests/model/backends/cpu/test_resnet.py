"""The folded ResNet body and the pyramid's kernels compute what the modules do, also after an edit."""

import pytest
import torch
from support import make_tiny_fpn_model, make_tiny_sample, randomize_batch_norms
from torch import nn

from frcnn.data.collate import collate_samples
from frcnn.model.backends.base import Backend
from frcnn.model.backends.cpu import conv, resnet
from frcnn.model.backends.cpu.backend import CPUBackend


def double_output(module, inputs, output):
    return 2 * output


# In test_resnet, layer3 is a Bottleneck, and the other stages are a BasicBlock each.
EDITS = {
    "none": lambda backbone: None,
    "hook on a block": lambda backbone: backbone.body.layer3[0].register_forward_hook(double_output),
    "hook on a stage": lambda backbone: backbone.body.layer3.register_forward_hook(double_output),
    "hook on a norm": lambda backbone: backbone.body.layer1[0].bn2.register_forward_hook(double_output),
    "hook on the stem": lambda backbone: backbone.body.act1.register_forward_hook(double_output),
    "hook on a lateral": lambda backbone: backbone.pyramid.lateral_convs[0].register_forward_hook(double_output),
    "activation": lambda backbone: setattr(backbone.body.layer3[0], "act3", nn.Tanh()),
    "attention": lambda backbone: setattr(backbone.body.layer3[0], "se", nn.Softsign()),
    "dilation": lambda backbone: vars(backbone.body.layer1[0].conv1).update(padding=(2, 2), dilation=(2, 2)),
    "statistics": lambda backbone: [buffer.data.mul_(1.2) for buffer in backbone.body.buffers()],
}


@pytest.fixture
def backbone_model(monkeypatch):
    monkeypatch.setattr(conv, "MIN_WINOGRAD_CHANNELS", 4)
    model = make_tiny_fpn_model()
    for stage in (model.backbone.body.layer2, model.backbone.body.layer3):
        del stage[0].downsample[0]  # This shortcut's average pooling becomes the stride of its convolution.
        stage[0].downsample[0].stride = (2, 2)
    return randomize_batch_norms(model)


@pytest.mark.parametrize("edit_name", EDITS)
def test_levels_and_gradients_match_plain_backend(backbone_model, assert_norm_close, edit_name):
    backbone = backbone_model.backbone
    images, _ = collate_samples([make_tiny_sample(), make_tiny_sample(seed=1)])
    parameters = [parameter for parameter in backbone.parameters() if parameter.requires_grad]
    cpu_backend = CPUBackend()
    with torch.no_grad():
        backbone_model.set_backend(cpu_backend).backbone(images)  # This fills the weight cache.
    EDITS[edit_name](backbone)

    results = []
    for backend in (cpu_backend, Backend()):
        backbone_model.set_backend(backend)
        with torch.no_grad():
            inference_levels = [level.tensor for level in backbone(images)]
        loss = sum(level.tensor.square().mean() for level in backbone(images))
        results.append([*inference_levels, *torch.autograd.grad(loss, parameters)])
    assert_norm_close(*results)


def test_every_standard_block_is_folded(backbone_model):
    body = backbone_model.backbone.body
    assert [len(resnet._get_block_units(stage[0])) for stage in (body.layer1, body.layer2, body.layer3)] == [2, 2, 3]
