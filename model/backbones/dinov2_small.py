"""DINOv2's ViT-S/14 (Oquab et al., 2023), frozen, and a small trained neck: one feature map at stride 16."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...config import ModelConfig, Normalization
from ..backends.base import Backend
from ..layers import init_layer
from ..structures import FeatureMap, ImageBatch, zero_padding
from ..vision_transformer import PATCH_SIZE, VisionTransformer
from .base import Backbone, PretrainedConfig

STRIDE = 16
TOKEN_CHANNELS = 384
BLOCK_COUNT = 12
OUTPUT_BLOCKS = (6, 12)  # The last block has the most semantic features, and an earlier one more local ones.
NECK_BLOCK_COUNT = 2
RESIDUAL_INIT_STD = 0.01  # A new residual block is then nearly the identity.

KEY_MAP = {name: f"backbone.transformer.{name}" for name in ("patch_embed", "cls_token", "pos_embed", "blocks", "norm")}


class ResidualBlock(nn.Module):
    """A 3 x 3 convolution, a ReLU and a 1 x 1 convolution, added to the input."""

    backend = Backend()

    def __init__(self, channels: int) -> None:
        """Create the convolutions, which have `channels` inputs and outputs."""
        super().__init__()
        self.conv1 = nn.Conv2d(channels, channels, kernel_size=3, padding=1, device="meta")
        self.activation = nn.ReLU()
        self.conv2 = nn.Conv2d(channels, channels, kernel_size=1, device="meta")

    def forward(self, x: Tensor) -> Tensor:
        """Return (B, channels, h, w) for `x` (B, channels, h, w), which is zero in the padding."""
        return x + self.conv2(self.backend.run_conv_block(x, self.conv1, self.activation, None, None))


class DINOv2SmallBackbone(Backbone):
    """Each image is resized by 14/16 for the transformer, so that a patch is a cell of 16 x 16 pixels."""

    strides = (STRIDE,)
    out_channels = 192
    has_static_shapes = False
    pretrained = PretrainedConfig("timm/vit_small_patch14_dinov2.lvd142m", KEY_MAP)
    backend = Backend()

    def __init__(self, config: ModelConfig, normalization: Normalization) -> None:
        """Create the frozen transformer and the neck. `Backbone` documents the arguments."""
        super().__init__(config, normalization)
        self.transformer = VisionTransformer(TOKEN_CHANNELS, BLOCK_COUNT, OUTPUT_BLOCKS).requires_grad_(False)
        self.projection = nn.Conv2d(len(OUTPUT_BLOCKS) * TOKEN_CHANNELS, self.out_channels, 1, device="meta")
        self.blocks = nn.ModuleList(ResidualBlock(self.out_channels) for _ in range(NECK_BLOCK_COUNT))

    def init_weights(self, generator: torch.Generator) -> None:
        """Initialize the layers that are on the meta device, from `generator`."""
        self.transformer.init_weights(generator)
        init_layer(self.projection, generator, (len(OUTPUT_BLOCKS) * TOKEN_CHANNELS) ** -0.5)
        for block in self.blocks:
            init_layer(block.get_submodule("conv1"), generator)
            init_layer(block.get_submodule("conv2"), generator, RESIDUAL_INIT_STD)

    def forward(self, images: ImageBatch) -> list[FeatureMap]:
        """Return the neck's output for `images`, as the only level."""
        return self.run_neck(self.run_body(images))

    def get_body(self) -> nn.Module:
        return self.transformer

    def _compute_tokens(self, pixels: Tensor) -> Tensor:
        """Return the tokens (B, 768, ceil(H / 16), ceil(W / 16)) of the normalized `pixels` (B, 3, H, W)."""
        height, width = pixels.shape[2:]
        row_count, column_count = (height + STRIDE - 1) // STRIDE, (width + STRIDE - 1) // STRIDE
        pixels = F.pad(pixels, (0, column_count * STRIDE - width, 0, row_count * STRIDE - height))
        pixels = F.interpolate(pixels, (row_count * PATCH_SIZE, column_count * PATCH_SIZE), mode="bilinear")
        outputs = self.backend.run_transformer(pixels, self.transformer)
        # Each token is scaled to unit variance, which suits the neck's initialization.
        outputs = [F.layer_norm(output.movedim(1, 3), [TOKEN_CHANNELS]) for output in outputs]
        return torch.cat(outputs, 3).movedim(3, 1)

    def run_body(self, images: ImageBatch) -> list[FeatureMap]:
        pixels = self.normalize_images(images)
        valid_sizes = (images.image_sizes / STRIDE).ceil()
        if not images.has_padding or torch.compiler.is_exporting():  # An exported graph has one image.
            return [FeatureMap(self._compute_tokens(pixels), valid_sizes, STRIDE)]
        # Attention would read the padding, and the position embeddings depend on the size, so each image runs alone.
        row_count, column_count = ((side + STRIDE - 1) // STRIDE for side in pixels.shape[2:])
        padded_tokens = []
        for image_pixels in FeatureMap(pixels, images.image_sizes, stride=1).split_images():
            tokens = self._compute_tokens(image_pixels)
            padded_tokens.append(F.pad(tokens, (0, column_count - tokens.shape[3], 0, row_count - tokens.shape[2])))
        return [FeatureMap(torch.cat(padded_tokens), valid_sizes, STRIDE)]

    def run_neck(self, body_features: list[FeatureMap]) -> list[FeatureMap]:
        ((tokens, valid_sizes, stride),) = body_features
        x = zero_padding(self.projection(tokens), valid_sizes)
        for block in self.blocks:
            x = zero_padding(block(x), valid_sizes)
        return [FeatureMap(x, valid_sizes, stride)]
