"""The region proposal network (section 3.1 of the paper): an objectness score and box deltas for every anchor."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..config import ModelConfig
from .anchors import generate_cell_anchors, generate_grid_anchors, generate_torchvision_anchors
from .backends.base import Backend
from .layers import init_layer, make_conv_layers
from .structures import FeatureMap, make_valid_mask, zero_padding

INIT_STD = 0.01


class RPNOutput(NamedTuple):
    """The anchors of all levels, and the RPN's predictions for them."""

    anchors: Tensor  # (A, 4); or (B, A, 4) in torchvision's geometry, where they depend on the image size
    valid_mask: Tensor  # (B, A) false for the anchors of cells in the padding
    objectness_logits: Tensor  # (B, A, 2) background, object
    anchor_deltas: Tensor  # (B, A, 4)
    anchors_per_level: tuple[int, ...]  # Their sum is A.


class RegionProposalNetwork(nn.Module):
    """Predicts objectness logits and box deltas for the anchors of every cell."""

    cell_anchors: Tensor  # (levels, anchors per cell, 4)
    backend = Backend()

    def __init__(self, config: ModelConfig, in_channels: int, strides: Sequence[int]) -> None:
        """Create a 3 x 3 convolution and two 1 x 1 output convolutions, which all levels share.

        Args:
            config: the anchors' scales, ratios and geometry, and `rpn_conv_count`.
            in_channels: the channels of every feature map.
            strides: image pixels per cell of each feature map.
        """
        super().__init__()
        self.geometry = config.geometry
        cell_anchors = torch.stack([generate_cell_anchors(config, stride) for stride in strides])
        self.register_buffer("cell_anchors", cell_anchors, persistent=False)
        anchors_per_cell = cell_anchors.shape[1]
        self.conv = nn.Conv2d(in_channels, in_channels, kernel_size=3, padding=1, device="meta")
        self.extra_convs = make_conv_layers(in_channels, config.rpn_conv_count - 1)
        self.activation = nn.ReLU()
        self.score = nn.Conv2d(in_channels, 2 * anchors_per_cell, kernel_size=1, device="meta")
        self.loc = nn.Conv2d(in_channels, 4 * anchors_per_cell, kernel_size=1, device="meta")

    def init_weights(self, generator: torch.Generator) -> None:
        """Initialize the layers that are on the meta device, from `generator`."""
        for layer in (self.conv, *self.extra_convs, self.score, self.loc):
            init_layer(layer, generator, INIT_STD)

    def forward(self, features: Sequence[FeatureMap]) -> RPNOutput:
        """Return the anchors and predictions of all levels of `features`, concatenated."""
        anchors = [self._generate_anchors(features, index) for index in range(len(features))]
        valid_masks, logits, deltas = zip(*map(self._forward_level, features), strict=True)
        return RPNOutput(
            anchors=torch.cat(anchors, -2),
            valid_mask=torch.cat(valid_masks, 1),
            objectness_logits=torch.cat(logits, 1),
            anchor_deltas=torch.cat(deltas, 1),
            anchors_per_level=tuple(level_anchors.shape[-2] for level_anchors in anchors),
        )

    def _generate_anchors(self, features: Sequence[FeatureMap], level_index: int) -> Tensor:
        """Return the part of `RPNOutput.anchors` for the level `level_index` of `features`."""
        level = features[level_index]
        cell_anchors = self.cell_anchors[level_index]
        if self.geometry == "torchvision":
            return generate_torchvision_anchors(cell_anchors, level, features[0].valid_sizes * features[0].stride)
        row_count, column_count = level.tensor.shape[2:]
        return generate_grid_anchors(cell_anchors, row_count, column_count, level.stride)

    def _forward_level(self, level: FeatureMap) -> tuple[Tensor, Tensor, Tensor]:
        """Return the `valid_mask`, `objectness_logits` and `anchor_deltas` of `RPNOutput` for one `level`."""
        batch_size = level.tensor.shape[0]
        anchors_per_cell = self.cell_anchors.shape[1]
        hidden = self.backend.run_conv_block(level.tensor, self.conv, self.activation, None, None)
        for conv in self.extra_convs:
            hidden = self.backend.run_conv_block(
                zero_padding(hidden, level.valid_sizes), conv, self.activation, None, None
            )
        hidden = hidden.float()
        # The outputs stay in float32: lower precision would cause tied scores and rounding errors in the boxes.
        with torch.autocast(hidden.device.type, enabled=False):
            logits = self.backend.run_pointwise_conv(hidden, self.score)  # (B, h, w, 2 * K)
            deltas = self.backend.run_pointwise_conv(hidden, self.loc)  # (B, h, w, 4 * K)

        valid_cells = make_valid_mask(hidden, level.valid_sizes).view(batch_size, -1, 1)  # (B, h * w, 1)
        valid_mask = valid_cells.expand(-1, -1, anchors_per_cell).flatten(1)  # (B, h * w * K)
        return valid_mask, logits.reshape(batch_size, -1, 2), deltas.reshape(batch_size, -1, 4)
