"""VGG16's thirteen convolutions: one feature map at stride 16."""

from collections.abc import Iterator

import torch
from torch import nn

from ...config import ModelConfig, Normalization
from ..backends.base import Backend
from ..layers import init_layer
from ..structures import FeatureMap, ImageBatch, zero_padding
from .base import Backbone, PretrainedConfig

CONVS_PER_BLOCK = (2, 2, 3, 3, 3)
CONV_NAMES = [
    f"conv{block}_{number}" for block, count in enumerate(CONVS_PER_BLOCK, 1) for number in range(1, count + 1)
]
POOLED_CONV_NAMES = ("conv1_2", "conv2_2", "conv3_3", "conv4_3")  # 2 x 2 max pooling follows these.
TORCHVISION_CONV_INDICES = (0, 2, 5, 7, 10, 12, 14, 17, 19, 21, 24, 26, 28)

KEY_MAP = {
    **{f"features.{i}": f"backbone.{name}" for i, name in zip(TORCHVISION_CONV_INDICES, CONV_NAMES, strict=True)},
    # timm, torchvision and the conversions from Caffe name the linear layers differently. The first match is used.
    **dict.fromkeys(["pre_logits.fc1", "classifier.0", "classifier.1"], "head.fc6"),
    **dict.fromkeys(["pre_logits.fc2", "classifier.2", "classifier.3", "classifier.4"], "head.fc7"),
}


class VGG16Backbone(Backbone):
    """VGG16 up to conv5_3, without the last pooling layer."""

    strides = (16,)
    has_nonnegative_output = True
    pretrained = PretrainedConfig("timm/vgg16.tv_in1k", KEY_MAP)  # torchvision's ImageNet weights
    backend = Backend()

    def __init__(self, config: ModelConfig, normalization: Normalization) -> None:
        """Create the layers `conv1_1` to `conv5_3`.

        Args:
            config: supplies `channels`, `frozen_convs` and `geometry`.
            normalization: of the input pixels.
        """
        super().__init__(config, normalization)
        self.out_channels = config.channels[-1]
        channels = [3]
        for block_channels, conv_count in zip(config.channels, CONVS_PER_BLOCK, strict=True):
            channels += [block_channels] * conv_count
        for index, name in enumerate(CONV_NAMES):
            conv = nn.Conv2d(channels[index], channels[index + 1], kernel_size=3, padding=1, device="meta")
            conv.requires_grad_(index >= config.frozen_convs)
            self.add_module(name, conv)
        self.activation = nn.ReLU()
        self.ceil_mode = config.geometry == "caffe"
        self.pool = nn.MaxPool2d(2, ceil_mode=self.ceil_mode)

    def init_weights(self, generator: torch.Generator) -> None:
        """Initialize the convolutions that are on the meta device, from `generator`."""
        for name in CONV_NAMES:
            init_layer(self.get_submodule(name), generator)

    def forward(self, images: ImageBatch) -> list[FeatureMap]:
        """Return the output of conv5_3 for `images`, as the only level."""
        for _, feature_map in self._iterate_layers(images):
            last_feature_map = feature_map
        return [last_feature_map]

    def forward_intermediates(self, images: ImageBatch) -> dict[str, FeatureMap]:
        """Return the output of every convolution for `images`, after its activation and any pooling, by name."""
        return dict(self._iterate_layers(images))

    def _iterate_layers(self, images: ImageBatch) -> Iterator[tuple[str, FeatureMap]]:
        """Yield the name and output of each convolution for `images`.

        The padding is zeroed after every layer, so each image has the same border as it would have alone.
        """
        x = self.normalize_images(images)
        if next(self.get_submodule("conv1_1").parameters()).is_contiguous():
            x = x.contiguous()  # Otherwise the weights and the batch are both channels-last.
        valid_sizes = images.image_sizes
        stride = 1
        for name in CONV_NAMES:
            conv = getattr(self, name)
            pool = self.pool if name in POOLED_CONV_NAMES else None
            input_sizes = valid_sizes if images.has_padding else None
            if pool is not None:
                pooled_sizes = (valid_sizes + 1) // 2 if self.ceil_mode else valid_sizes // 2
                valid_sizes = pooled_sizes.clamp(min=1)
                stride *= 2
            output_sizes = valid_sizes if images.has_padding else None

            if pool is not None and self.ceil_mode:  # The last window may include padding, so zero that first.
                x = self.backend.run_conv_block(x, conv, self.activation, None, input_sizes)
                x = zero_padding(pool(x), output_sizes)
            else:
                x = self.backend.run_conv_block(x, conv, self.activation, pool, output_sizes)
            yield name, FeatureMap(x, valid_sizes, stride)
