"""Whether a module is exactly what a kernel implements. If it is not, a backend calls the module instead."""

from typing import TypeGuard

import torch
from torch import nn
from torch.nn.modules import module as torch_module

from ..layers import TransposedLinear

_HOOK_ATTRIBUTES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def has_custom_call(module: nn.Module) -> bool:
    """Return whether calling `module` runs a hook, its own or a global one, or a `forward` set on the instance."""
    if "forward" in vars(module):
        return True
    return any(getattr(module, name) or getattr(torch_module, f"_global{name}") for name in _HOOK_ATTRIBUTES)


def is_exact_module_type[Module: nn.Module](module: nn.Module, module_type: type[Module]) -> TypeGuard[Module]:
    """Return whether `module` is a `module_type`, not a subclass, and calling it runs only that type's `forward`."""
    return type(module) is module_type and not has_custom_call(module)


def is_standard_conv(module: nn.Module, kernel_size: int) -> TypeGuard[nn.Conv2d]:
    """Return whether `module` is a float32 convolution of `kernel_size` with a bias, whose zero padding keeps h, w."""
    return (
        is_exact_module_type(module, nn.Conv2d)
        and module.weight.shape[2:] == (kernel_size, kernel_size)
        and module.weight.dtype == torch.float32
        and module.bias is not None
        and module.padding == (kernel_size // 2, kernel_size // 2)
        and module.padding_mode == "zeros"
        and module.stride == (1, 1)
        and module.dilation == (1, 1)
        and module.groups == 1
    )


def is_standard_linear(module: nn.Module) -> TypeGuard[TransposedLinear]:
    """Return whether `module` is a float32 `TransposedLinear`."""
    return is_exact_module_type(module, TransposedLinear) and module.weight.dtype == torch.float32


def is_standard_relu(module: nn.Module) -> bool:
    """Return whether `module` is a ReLU."""
    return is_exact_module_type(module, nn.ReLU)


def is_standard_max_pool(module: nn.Module) -> bool:
    """Return whether `module` is a 2 x 2 max pooling with stride 2 that rounds the size down."""
    return (
        is_exact_module_type(module, nn.MaxPool2d)
        and (module.kernel_size, module.stride, module.padding, module.dilation) == (2, 2, 0, 1)
        and not module.ceil_mode
        and not module.return_indices
    )


def is_standard_conv_block(conv: nn.Module, activation: nn.Module, pool: nn.Module | None) -> TypeGuard[nn.Conv2d]:
    """Return whether `conv`, `activation` and `pool` are VGG16's: a 3 x 3 convolution, ReLU, and any max pooling."""
    return is_standard_conv(conv, 3) and is_standard_relu(activation) and (pool is None or is_standard_max_pool(pool))
