"""Constructing the optimizer, and saving and restoring its state by parameter name."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ...config import TrainConfig
from ...model.faster_rcnn import FasterRCNN
from ...options import InputError

BIAS_LR_FACTOR = 2
ADAM_BETA2 = 0.999

type OptimizerState = dict[str, dict[str, Tensor]]


def get_trainable_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def build_param_groups(model: FasterRCNN, config: TrainConfig) -> list[dict[str, Any]]:
    """Group the trainable parameters of `model` by `weight_decay`, and by `lr_factor`, which multiplies `lr`."""
    groups = defaultdict(list)
    for name, parameter in get_trainable_parameters(model).items():
        lr_factor = config.new_lr_factor if model.is_new_parameter(name) else 1
        weight_decay = config.weight_decay
        if name.endswith(".bias"):
            lr_factor *= BIAS_LR_FACTOR
            weight_decay = 0
        groups[lr_factor, weight_decay].append(parameter)
    return [
        {"params": parameters, "lr_factor": lr_factor, "weight_decay": weight_decay}
        for (lr_factor, weight_decay), parameters in groups.items()
    ]


def build_optimizer(model: FasterRCNN, config: TrainConfig, device: torch.device) -> Optimizer:
    """Return SGD or Adam for `model`, with the options of `config`. It is fused on every `device` but MPS."""
    param_groups = build_param_groups(model, config)
    if not param_groups:
        raise InputError("the model has no trainable parameters: none has requires_grad=True")
    fused = device.type != "mps"
    if config.use_adam:
        return torch.optim.Adam(param_groups, config.lr, betas=(config.momentum, ADAM_BETA2), fused=fused)
    optimizer = torch.optim.SGD(param_groups, config.lr, momentum=config.momentum, fused=fused)
    # Fused SGD would leave its momentum uninitialized if its first step were skipped.
    for parameter in get_trainable_parameters(model).values():
        optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer


def get_optimizer_state(optimizer: Optimizer, model: nn.Module) -> OptimizerState:
    """Return the state of `optimizer` for each trainable parameter of `model`."""
    return {name: dict(optimizer.state[parameter]) for name, parameter in get_trainable_parameters(model).items()}


def load_optimizer_state(optimizer: Optimizer, model: nn.Module, state: OptimizerState) -> None:
    """Move `state`, from `get_optimizer_state`, into `optimizer`. This empties `state`, to bound memory."""
    parameters = get_trainable_parameters(model)
    if different_names := sorted(parameters.keys() ^ state.keys()):
        raise InputError(f"--resume: {different_names[0]} is trainable in only one of the saved run and this model")
    for name, parameter in parameters.items():
        parameter_state = optimizer.state[parameter]
        for key, tensor in state.pop(name).items():
            if key == "step":
                parameter_state[key] = tensor.to(parameter.device if optimizer.defaults["fused"] else "cpu")
            else:  # A fused kernel needs each moment in the memory format of its parameter.
                parameter_state[key] = torch.empty_like(parameter).copy_(tensor)
