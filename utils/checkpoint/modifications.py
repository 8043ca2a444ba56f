"""How a model differs from the one that its config builds.

A checkpoint records these differences. A change such as a dilation leaves the state dict's shapes as they are, so
without that record the checkpoint would load into the unmodified model and give wrong detections.
"""

from collections.abc import Sequence

import torch
from torch import nn

from ...model.faster_rcnn import FasterRCNN
from ...options import InputError
from ..scoped_state import seed_generators

ROOT_MODULE_NAME = "model"
LOSS_MODULE_NAMES = ("rpn_loss", "roi_loss")
# Of an added torch.nn module only these are recorded, so that attributes of later torch versions change no record.
TORCH_HYPERPARAMETERS = {"kernel_size", "stride", "padding", "padding_mode", "dilation", "num_groups", "negative_slope"}


def _get_properties(module: nn.Module) -> dict[str, str]:
    """Return the hyperparameters, replaced methods and tensors of `module` as text, without those of its children."""
    properties = {}
    for name, value in vars(module).items():
        if callable(value) and hasattr(type(module), name) and name != "_compiled_call_impl":
            properties[name] = "replaced"
        elif isinstance(value, int | float | str | tuple) and name != "training" and not name.startswith("_"):
            properties[name] = repr(value)
    for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
        if nn.parameter.is_lazy(tensor):
            raise InputError(f"{type(module).__name__} is not initialized; run the model once before passing it")
        properties[name] = f"tensor{tuple(tensor.shape)}"
        if name in module._non_persistent_buffers_set:  # The state dict lacks its values.
            properties[name] += f" with norm {float(tensor.double().norm()):.4g}"
    return properties


def _describe_difference(module: nn.Module | None, unmodified_module: nn.Module | None) -> str:
    """Return how `module` differs from `unmodified_module`, or "" if it does not. None is a missing module."""
    if module is None:
        return "removed"
    properties = _get_properties(module)
    if unmodified_module is None or type(module) is not type(unmodified_module):
        is_torch_module = type(module).__module__.startswith("torch.")
        names = properties.keys() & TORCH_HYPERPARAMETERS if is_torch_module else set(properties)
        return ", ".join([type(module).__name__, *(f"{name}={properties[name]}" for name in sorted(names))])

    unmodified_properties = _get_properties(unmodified_module)
    # An unmodified module's code does not read a new plain attribute, such as an experiment's name.
    new_names = [name for name, text in properties.items() if text.startswith(("tensor", "replaced"))]
    names = {*unmodified_properties, *new_names}
    changed_names = sorted(name for name in names if properties.get(name) != unmodified_properties.get(name))
    return ", ".join(f"{name}={properties.get(name)}" for name in changed_names)


def find_modified_modules(model: FasterRCNN, include_losses: bool = False) -> tuple[str, ...]:
    """Return "name (difference)" for each module that was added to `model`, removed from it or changed.

    Args:
        model: compared with a new model of the same config.
        include_losses: also count loss modules without tensors, which do not affect inference.
    """
    with seed_generators(0, torch.device("cpu")):
        unmodified_model = FasterRCNN(model.config, model.class_names, model.normalization)
    modules = dict(model.named_modules(remove_duplicate=False))
    unmodified_modules = dict(unmodified_model.named_modules(remove_duplicate=False))
    ignored_names = set() if include_losses else set(LOSS_MODULE_NAMES)
    descriptions = {}
    for name in sorted(modules.keys() | unmodified_modules.keys()):
        if difference := _describe_difference(modules.get(name), unmodified_modules.get(name)):
            descriptions[name] = f"{name or ROOT_MODULE_NAME} ({difference})"
    ignored_names -= {key.partition(".")[0] for key in model.state_dict()}
    return tuple(text for name, text in descriptions.items() if name.partition(".")[0] not in ignored_names)


def check_same_modifications(saved_modifications: Sequence[str], model_modifications: Sequence[str]) -> None:
    """Raise `InputError` unless a checkpoint's `saved_modifications` equal `model_modifications`."""
    if list(saved_modifications) != list(model_modifications):
        raise InputError(
            f"it was saved from a model with {_format_modifications(saved_modifications)}, but this one has "
            f"{_format_modifications(model_modifications)}. "
            "In Python, make the same modifications and pass the result as model="
        )


def _format_modifications(descriptions: Sequence[str]) -> str:
    return f"the modified modules {'; '.join(descriptions)}" if descriptions else "no modified modules"
