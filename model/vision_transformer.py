"""A vision transformer (Dosovitskiy et al., 2021) in DINOv2's form. Its parameters have the names of timm's."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .backends.base import Backend
from .layers import init_layer

PATCH_SIZE = 14  # pixels
POSITION_GRID_SIZE = 37  # The position embeddings were trained on 37 x 37 patches.
CHANNELS_PER_HEAD = 64
MLP_RATIO = 4
NORM_EPSILON = 1e-6
INIT_STD = 0.02


class Attention(nn.Module):
    """Multi-head self-attention."""

    backend = Backend()

    def __init__(self, channels: int) -> None:
        """Create the projections for tokens of `channels` values."""
        super().__init__()
        self.qkv = nn.Linear(channels, 3 * channels, device="meta")
        self.proj = nn.Linear(channels, channels, device="meta")

    def forward(self, tokens: Tensor) -> Tensor:
        """Return (B, N, channels) for `tokens` (B, N, channels)."""
        qkv = self.qkv(tokens).unflatten(2, (3, -1, CHANNELS_PER_HEAD))  # (B, N, 3, heads, 64)
        queries, keys, values = qkv.permute(2, 0, 3, 1, 4).unbind(0)  # each (B, heads, N, 64)
        attended = self.backend.compute_attention(queries, keys, values)
        return self.proj(attended.transpose(1, 2).flatten(2))


class MLP(nn.Module):
    """Two linear layers, applied to each token."""

    def __init__(self, channels: int) -> None:
        """Create the layers for tokens of `channels` values."""
        super().__init__()
        self.fc1 = nn.Linear(channels, MLP_RATIO * channels, device="meta")
        self.fc2 = nn.Linear(MLP_RATIO * channels, channels, device="meta")

    def forward(self, tokens: Tensor) -> Tensor:
        """Return (B, N, channels) for `tokens` (B, N, channels)."""
        return self.fc2(F.gelu(self.fc1(tokens)))


class LayerScale(nn.Module):
    """A learned factor for each channel of a residual branch."""

    def __init__(self, channels: int) -> None:
        """Create `gamma` (channels,)."""
        super().__init__()
        self.gamma = nn.Parameter(torch.ones(channels))

    def forward(self, tokens: Tensor) -> Tensor:
        """Return `tokens` (B, N, channels) times `gamma`."""
        return tokens * self.gamma


class TransformerBlock(nn.Module):
    """Attention and an MLP, each as a residual branch after a LayerNorm."""

    def __init__(self, channels: int) -> None:
        """Create the layers for tokens of `channels` values."""
        super().__init__()
        self.norm1 = nn.LayerNorm(channels, NORM_EPSILON)
        self.attn = Attention(channels)
        self.ls1 = LayerScale(channels)
        self.norm2 = nn.LayerNorm(channels, NORM_EPSILON)
        self.mlp = MLP(channels)
        self.ls2 = LayerScale(channels)

    def forward(self, tokens: Tensor) -> Tensor:
        """Return (B, N, channels) for `tokens` (B, N, channels)."""
        tokens = tokens + self.ls1(self.attn(self.norm1(tokens)))
        return tokens + self.ls2(self.mlp(self.norm2(tokens)))


class PatchEmbedding(nn.Module):
    """Projects each patch of 14 x 14 pixels to one token."""

    def __init__(self, channels: int) -> None:
        """Create the projection to `channels` values."""
        super().__init__()
        self.proj = nn.Conv2d(3, channels, PATCH_SIZE, stride=PATCH_SIZE, device="meta")

    def forward(self, pixels: Tensor) -> Tensor:
        """Return (B, channels, h, w) for `pixels` (B, 3, 14 * h, 14 * w)."""
        return self.proj(pixels)


class VisionTransformer(nn.Module):
    """Computes the patch tokens of images of any size."""

    def __init__(self, channels: int, block_count: int, output_blocks: tuple[int, ...]) -> None:
        """Create the layers.

        Args:
            channels: values per token, a multiple of 64.
            block_count: the number of transformer blocks.
            output_blocks: the numbers, from 1, of the blocks whose tokens `forward` returns.
        """
        super().__init__()
        self.output_blocks = output_blocks
        self.patch_embed = PatchEmbedding(channels)
        self.cls_token = nn.Parameter(torch.zeros(1, 1, channels))
        self.pos_embed = nn.Parameter(torch.zeros(1, 1 + POSITION_GRID_SIZE**2, channels))
        self.blocks = nn.ModuleList(TransformerBlock(channels) for _ in range(block_count))
        self.norm = nn.LayerNorm(channels, NORM_EPSILON)

    def init_weights(self, generator: torch.Generator) -> None:
        """Initialize the layers that are on the meta device, from `generator`."""
        for module in self.modules():
            if isinstance(module, nn.Linear | nn.Conv2d):
                init_layer(module, generator, INIT_STD)

    def _add_position_embeddings(self, patches: Tensor) -> Tensor:
        """Return (B, 1 + h * w, channels): the class token and `patches` (B, channels, h, w), plus positions."""
        class_position, patch_positions = self.pos_embed[:, :1], self.pos_embed[:, 1:]
        position_grid = patch_positions.mT.unflatten(2, (POSITION_GRID_SIZE, POSITION_GRID_SIZE))
        patches = patches + F.interpolate(position_grid, patches.shape[2:], mode="bicubic")
        class_tokens = (self.cls_token + class_position).expand(patches.shape[0], -1, -1)
        return torch.cat([class_tokens, patches.flatten(2).mT], 1)

    def forward(self, pixels: Tensor) -> list[Tensor]:
        """Return the normalized tokens (B, channels, h, w) of `output_blocks` for `pixels` (B, 3, 14 * h, 14 * w)."""
        patches = self.patch_embed(pixels)
        tokens = self._add_position_embeddings(patches)
        outputs = []
        for block_number, block in enumerate(self.blocks, 1):
            tokens = block(tokens)
            if block_number in self.output_blocks:
                patch_tokens = self.norm(tokens[:, 1:])
                outputs.append(patch_tokens.mT.unflatten(2, patches.shape[2:]))
        return outputs
