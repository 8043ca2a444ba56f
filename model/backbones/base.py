"""The backbone interface. `--backbone=NAME` selects this directory's NAME.py, or fpn.py if NAME ends in _fpn."""

import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import import_module

import torch
from torch import Tensor, nn

from ...config import FPN_SUFFIX, TORCHVISION_NORMALIZATION, ModelConfig, Normalization
from ...options import InputError, suggest_closest_match
from .. import backbones
from ..structures import FeatureMap, ImageBatch, zero_padding

SUPPORT_MODULE_NAMES = ("base", "fpn", "timm_body")  # These are not values of --backbone.


@dataclass(frozen=True)
class PretrainedConfig:
    """Describes a backbone's pretrained weights."""

    hub_id: str | None  # a repository on huggingface.co that has model.safetensors, if there is one
    key_map: Mapping[str, str]  # a module's name in that file -> its name in FasterRCNN
    normalization: Normalization = TORCHVISION_NORMALIZATION

    def has_parameter(self, name: str) -> bool:
        """Return whether `key_map` covers `name`, a key of FasterRCNN's state dict."""
        return any(f"{name}.".startswith(f"{module_name}.") for module_name in self.key_map.values())


class Backbone(nn.Module):
    """Computes the feature maps that the RPN and the RoI head share.

    A subclass sets the attributes below and implements `forward`. An image's features must not depend on the rest of
    its batch, so it applies `zero_padding` before every layer that reads neighboring cells, and to its output.
    """

    out_channels: int  # of every level
    strides: tuple[int, ...]  # a class attribute: image pixels per cell of each level, finest first
    size_divisibility: int = 1  # A batch is padded to a multiple of this.
    has_nonnegative_output: bool = False  # True after a ReLU, which lets RoI pooling skip masking the padding.
    has_static_shapes: bool = True  # False if `forward` reads tensor values on the host, which rules out CUDA graphs.
    pretrained: PretrainedConfig | None = None  # a class attribute

    mean: Tensor
    std: Tensor

    def __init__(self, config: ModelConfig, normalization: Normalization) -> None:
        """Store the input normalization.

        Args:
            config: the model's options, for subclasses.
            normalization: the mean, standard deviation and channel order that `normalize_images` applies.
        """
        super().__init__()
        self.normalization = normalization
        self.register_buffer("mean", torch.tensor(normalization.mean).float().view(3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(normalization.std).float().view(3, 1, 1), persistent=False)

    @classmethod
    def get_pretrained_config(cls, name: str) -> PretrainedConfig | None:
        """Return the pretrained weights of `--backbone=name`. A class that serves several names overrides this."""
        return cls.pretrained

    def normalize_images(self, images: ImageBatch) -> Tensor:
        """Return the first layer's input for `images`: (B, 3, H, W), zero in the padding."""
        pixels = images.tensor.flip(1) if self.normalization.bgr else images.tensor
        normalized = (pixels - self.mean) / self.std
        return zero_padding(normalized, images.image_sizes if images.has_padding else None)

    def forward(self, images: ImageBatch) -> list[FeatureMap]:
        """Return one feature map of `images` for each of `strides`."""
        raise NotImplementedError

    def get_body(self) -> nn.Module:
        """Return the first layers, whose output `--feature_cache` can store if they are frozen. The default is all."""
        return self

    def run_body(self, images: ImageBatch) -> list[FeatureMap]:
        """Return the output of the layers of `get_body` for `images`, as feature maps of distinct strides."""
        return self(images)

    def run_neck(self, body_features: list[FeatureMap]) -> list[FeatureMap]:
        """Return the backbone's output, from `body_features`, the result of `run_body`."""
        return body_features

    def forward_intermediates(self, images: ImageBatch) -> dict[str, FeatureMap]:
        """Return the feature maps of `images` that `explain` shows, by name. The default is the output levels."""
        return {f"stride {level.stride}": level for level in self(images)}

    def init_weights(self, generator: torch.Generator) -> None:
        """Initialize, from `generator`, any layers that the subclass constructs on the meta device."""


def get_backbone_class(name: str) -> type[Backbone]:
    """Return the `Backbone` subclass for `--backbone=name`."""
    modules = pkgutil.iter_modules(backbones.__path__)
    available_names = [module.name for module in modules if module.name not in SUPPORT_MODULE_NAMES]
    if name not in available_names and name.endswith(FPN_SUFFIX):
        from .fpn import FPNBackbone  # These modules import this one.
        from .timm_body import find_output_indices

        find_output_indices(name)  # This raises InputError for an unknown or unsuitable model.
        return FPNBackbone
    if name not in available_names:
        suggestion = suggest_closest_match(name, available_names)
        raise InputError(
            f"--backbone={name}: expected one of {', '.join(available_names)}, "
            f"or a timm model with {FPN_SUFFIX} after its name, such as resnet50_fpn{suggestion}"
        )
    module = import_module(f"{backbones.__name__}.{name}")
    classes = [
        value
        for value in vars(module).values()
        if isinstance(value, type) and issubclass(value, Backbone) and value.__module__ == module.__name__
    ]
    if len(classes) != 1:
        raise InputError(f"--backbone={name}: {module.__file__} defines {len(classes)} Backbone subclasses, expected 1")
    return classes[0]


def build_backbone(config: ModelConfig, normalization: Normalization) -> Backbone:
    """Return the backbone that `config.backbone` names, for inputs with `normalization`."""
    return get_backbone_class(config.backbone)(config, normalization)
