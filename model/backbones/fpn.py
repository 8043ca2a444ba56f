"""A feature pyramid network (Lin et al., 2017) on a convolutional model from timm: five levels of equal width."""

import math
from collections import defaultdict
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...config import ModelConfig, Normalization
from ..backends.base import Backend
from ..layers import ChannelLayerNorm, FrozenBatchNorm2d, init_layer
from ..structures import FeatureMap, ImageBatch
from . import timm_body
from .base import Backbone, PretrainedConfig
from .timm_body import BODY_STRIDES


def _crop_or_pad_tensor(x: Tensor, width: int, height: int) -> Tensor:
    """Return `x` (B, channels, h, w) cropped or zero-padded, on the right and at the bottom, to `width` x `height`."""
    if x.shape[2:] == (height, width):
        return x
    return F.pad(x, (0, width - x.shape[3], 0, height - x.shape[2]))


class FeaturePyramid(nn.Module):
    """Adds each stage's output to the upsampled sum of the coarser ones, so that fine levels have deep features too."""

    backend = Backend()

    def __init__(self, in_channels: Sequence[int], out_channels: int, normalize_inputs: bool) -> None:
        """Create a lateral 1 x 1 convolution and an output 3 x 3 convolution for each stage.

        Args:
            in_channels: of each stage's output, finest first.
            out_channels: of every level.
            normalize_inputs: apply a LayerNorm to each stage's output.
        """
        super().__init__()
        self.input_norms = nn.ModuleList()
        self.lateral_convs = nn.ModuleList()
        self.output_convs = nn.ModuleList()
        for channel_count in in_channels:
            self.input_norms.append(ChannelLayerNorm(channel_count) if normalize_inputs else nn.Identity())
            self.lateral_convs.append(nn.Conv2d(channel_count, out_channels, kernel_size=1, device="meta"))
            self.output_convs.append(nn.Conv2d(out_channels, out_channels, kernel_size=3, padding=1, device="meta"))

    def init_weights(self, generator: torch.Generator) -> None:
        """Initialize the convolutions that are on the meta device, from `generator`. No ReLU follows them."""
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                init_layer(module, generator, std=1 / math.sqrt(module.weight.shape[1:].numel()))

    def forward(self, stage_outputs: Sequence[Tensor]) -> list[Tensor]:
        """Return P2 to P6, each (B, out_channels, h, w), for `stage_outputs`, C2 to C5, each (B, channels, h, w)."""
        levels: list[Tensor] = []
        top_down = None
        for index in reversed(range(len(stage_outputs))):
            x = self.input_norms[index](stage_outputs[index])
            upsampled = None if top_down is None else F.interpolate(top_down, size=x.shape[2:], mode="nearest")
            top_down = self.backend.run_conv(x, self.lateral_convs[index], residual=upsampled)
            levels.insert(0, self.backend.run_conv(top_down, self.output_convs[index]))
        subsampled_level = F.max_pool2d(levels[-1], kernel_size=1, stride=2)  # P6 is used only by the RPN.
        return [*levels, subsampled_level]


class FPNBackbone(Backbone):
    """`--backbone=NAME_fpn`: timm's model NAME with frozen BatchNorm, and a `FeaturePyramid`.

    timm's layers cannot mask a batch's padding, and some average over the whole map. So every image runs at its own
    size, rounded up to `size_divisibility`, and the cells of that size are its `valid_sizes`.
    """

    strides = (*BODY_STRIDES, 2 * BODY_STRIDES[-1])
    size_divisibility = BODY_STRIDES[-1]
    has_static_shapes = False
    backend = Backend()

    def __init__(self, config: ModelConfig, normalization: Normalization) -> None:
        """Create `body` and `pyramid`.

        Args:
            config: supplies `backbone`, `fpn_channels` and `frozen_stages`.
            normalization: of the input pixels.
        """
        super().__init__(config, normalization)
        self.name = config.backbone
        self.out_channels = config.fpn_channels
        self.body = timm_body.build_meta_body(config.backbone)
        timm_body.freeze_stages(self.body, config.frozen_stages)
        # Without BatchNorm, as in ConvNeXt, the stages' outputs differ in scale by orders of magnitude.
        has_batch_norm = any(isinstance(module, FrozenBatchNorm2d) for module in self.body.modules())
        self.pyramid = FeaturePyramid(self.body.feature_info.channels(), self.out_channels, not has_batch_norm)

    @classmethod
    def get_pretrained_config(cls, name: str) -> PretrainedConfig:
        return timm_body.make_pretrained_config(name, "backbone.body")

    def init_weights(self, generator: torch.Generator) -> None:
        """Initialize the tensors that are on the meta device, from `generator`. timm initializes the body's."""
        self.pyramid.init_weights(generator)
        meta_names = {name for name, tensor in self.body.state_dict().items() if tensor.is_meta}
        if not meta_names:
            return
        with torch.random.fork_rng([]):
            torch.default_generator.set_state(generator.get_state())
            state_dict = timm_body.build_body(self.name).float().state_dict()
            generator.set_state(torch.default_generator.get_state())
        initial_tensors = {name: tensor for name, tensor in state_dict.items() if name in meta_names}
        self.body.load_state_dict(initial_tensors, strict=False, assign=True)

    def forward(self, images: ImageBatch) -> list[FeatureMap]:
        """Return the levels P2 to P6 of `images`."""
        x = self.normalize_images(images)
        padded_sizes = (images.image_sizes / self.size_divisibility).ceil() * self.size_divisibility  # (B, 2)
        # An exported graph has one image, which its preprocessing has padded.
        levels = (
            self._compute_levels(x) if torch.compiler.is_exporting() else self._compute_levels_by_size(x, padded_sizes)
        )
        return [
            FeatureMap(level, (padded_sizes / stride).ceil(), stride)
            for level, stride in zip(levels, self.strides, strict=True)
        ]

    def forward_intermediates(self, images: ImageBatch) -> dict[str, FeatureMap]:
        """Return the body's outputs, C2 to C5, and the levels, P2 to P6, for `images`, a padded batch of one."""
        levels = self(images)
        stage_outputs = self.backend.run_body(self.normalize_images(images), self.body)
        feature_maps = {f"C{index + 2}": levels[index]._replace(tensor=x) for index, x in enumerate(stage_outputs)}
        return feature_maps | {f"P{index + 2}": level for index, level in enumerate(levels)}

    def _compute_levels(self, x: Tensor) -> list[Tensor]:
        """Return the levels, each (B, out_channels, h, w), of the normalized images `x` (B, 3, H, W)."""
        return self.pyramid(self.backend.run_body(x, self.body))

    def _compute_levels_by_size(self, x: Tensor, padded_sizes: Tensor) -> list[Tensor]:
        """Return `_compute_levels(x)`, with one pass for each distinct width and height in `padded_sizes` (B, 2)."""
        indices_by_size = defaultdict(list)
        for index, (width, height) in enumerate(padded_sizes.int().tolist()):
            indices_by_size[width, height].append(index)
        if len(indices_by_size) == 1:
            [(width, height)] = indices_by_size
            return self._compute_levels(_crop_or_pad_tensor(x, width, height))

        levels_by_image = {}
        for (width, height), indices in indices_by_size.items():
            group_levels = self._compute_levels(_crop_or_pad_tensor(x[indices], width, height))
            for group_index, image_index in enumerate(indices):
                levels_by_image[image_index] = [level[group_index, None] for level in group_levels]

        levels = []
        for image_maps in zip(*(levels_by_image[index] for index in range(len(x))), strict=True):
            row_count = max(image_map.shape[2] for image_map in image_maps)
            column_count = max(image_map.shape[3] for image_map in image_maps)
            levels.append(
                torch.cat([_crop_or_pad_tensor(image_map, column_count, row_count) for image_map in image_maps])
            )
        return levels
