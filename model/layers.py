"""Layers that torch.nn lacks, and deferred initialization.

Sampling 137 million random weights takes longer than loading a checkpoint. So the built-in layers are constructed on
the `meta` device, without values, and `init_layer` initializes only the parameters that no checkpoint has supplied.
A layer that is constructed in the ordinary way keeps its own initialization.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class TransposedLinear(nn.Module):
    """`nn.Linear` with the weight stored as (in_features, out_features), so that a kernel can skip zero inputs."""

    def __init__(self, in_features: int, out_features: int) -> None:
        """Create `weight` (in_features, out_features) and `bias` (out_features,) on the meta device."""
        super().__init__()
        self.in_features = in_features
        self.out_features = out_features
        self.weight = nn.Parameter(torch.empty(in_features, out_features, device="meta"))
        self.bias = nn.Parameter(torch.empty(out_features, device="meta"))

    def forward(self, x: Tensor) -> Tensor:
        """Return `x @ weight + bias`, (N, out_features), for `x` (N, in_features)."""
        return torch.addmm(self.bias, x, self.weight)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}"


class FrozenBatchNorm2d(nn.Module):
    """BatchNorm with constant statistics, scale and shift. A detector's batches are too small to estimate them."""

    weight: Tensor  # (channels,), as are the other three
    bias: Tensor
    running_mean: Tensor
    running_var: Tensor

    def __init__(self, batch_norm: nn.BatchNorm2d, activation: nn.Module | None = None) -> None:
        """Take the tensors of `batch_norm` as buffers. `activation`, if any, is applied to the output."""
        super().__init__()
        self.eps = batch_norm.eps
        for name in ("weight", "bias", "running_mean", "running_var"):
            tensor = getattr(batch_norm, name)
            self.register_buffer(name, None if tensor is None else tensor.detach())
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        """Return the normalized `x` (B, channels, h, w)."""
        x = F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, training=False, eps=self.eps)
        return x if self.activation is None else self.activation(x)


class ChannelLayerNorm(nn.LayerNorm):
    """LayerNorm over the channels of each cell of a feature map."""

    def forward(self, input: Tensor) -> Tensor:
        """Return the normalized `input` (B, channels, h, w)."""
        return super().forward(input.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def make_conv_layers(channel_count: int, layer_count: int) -> nn.ModuleList:
    """Return `layer_count` 3 x 3 convolutions on the meta device, with `channel_count` inputs and outputs."""
    return nn.ModuleList(
        nn.Conv2d(channel_count, channel_count, kernel_size=3, padding=1, device="meta") for _ in range(layer_count)
    )


def init_layer(layer: nn.Module, generator: torch.Generator, std: float | None = None) -> None:
    """Initialize the parameters of `layer` that are on the meta device: normally distributed weights, zero biases.

    Args:
        layer: a convolution or a linear layer.
        generator: the source of the random numbers.
        std: the standard deviation of the weights. The default is sqrt(2 / fan_in), as in He et al.
    """
    for name, parameter in list(layer.named_parameters(recurse=False)):
        if not parameter.is_meta:
            continue
        values = torch.zeros(parameter.shape, dtype=torch.float32)
        if name == "weight":
            fan_in = layer.in_features if isinstance(layer, TransposedLinear) else parameter.shape[1:].numel()
            values.normal_(0, std or math.sqrt(2 / fan_in), generator=generator)
        setattr(layer, name, nn.Parameter(values, parameter.requires_grad))
