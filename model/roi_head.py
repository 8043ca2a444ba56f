"""The Fast R-CNN head: class scores and box deltas for each RoI."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..config import ModelConfig
from .backends.base import Backend
from .layers import TransposedLinear, init_layer, make_conv_layers
from .poolers import ROI_SIZE, MeanRoIAlign, RoIAlign, RoIPool
from .structures import FeatureMap

SCORE_INIT_STD = 0.01
LOC_INIT_STD = 0.001


class RoIHeadOutput(NamedTuple):
    """The head's predictions for every RoI."""

    class_logits: Tensor  # (B, R, C + 1); class 0 is the background
    box_deltas: Tensor  # (B, R, C + 1, 4), in units of `delta_std`


def _build_pooler(config: ModelConfig, has_nonnegative_input: bool) -> nn.Module:
    """Return the pooler that `config` selects. `has_nonnegative_input` is whether no feature is below 0."""
    if not config.roi_align:
        return RoIPool(has_nonnegative_input)
    if config.roi_align_pool == "mean":
        return MeanRoIAlign(aligned=config.geometry != "torchvision")
    return RoIAlign()


class RoIHead(nn.Module):
    """Pools the features of every RoI, and predicts its class logits and box deltas."""

    delta_std: Tensor  # (4,)
    backend = Backend()

    def __init__(
        self, config: ModelConfig, in_channels: int, num_classes: int, has_nonnegative_input: bool = False
    ) -> None:
        """Create the pooler, any convolutions, fc6, fc7 and the two output layers.

        Args:
            config: supplies the pooler, the layers' counts and size, `use_drop`, `shared_boxes` and `roi_delta_std`.
            in_channels: the channels of every feature map.
            num_classes: C, without the background.
            has_nonnegative_input: whether no feature is below 0.
        """
        super().__init__()
        self.register_buffer("delta_std", torch.tensor(config.roi_delta_std, dtype=torch.float32), persistent=False)
        self.pooler = _build_pooler(config, has_nonnegative_input)
        self.convs = make_conv_layers(in_channels, config.head_conv_count)
        self.fc6 = TransposedLinear(in_channels * ROI_SIZE**2, config.fc_size)
        self.fc7 = TransposedLinear(config.fc_size, config.fc_size) if config.fc_count == 2 else None
        self.activation = nn.ReLU()
        self.dropout = nn.Dropout() if config.use_drop else nn.Identity()
        boxes_per_roi = 1 if config.shared_boxes else num_classes + 1
        self.score = nn.Linear(config.fc_size, num_classes + 1, device="meta")
        self.loc = nn.Linear(config.fc_size, 4 * boxes_per_roi, device="meta")

    def init_weights(self, generator: torch.Generator) -> None:
        """Initialize the layers that are on the meta device, from `generator`."""
        for layer in (*self.convs, self.fc6, self.fc7):
            if layer is not None:
                init_layer(layer, generator)
        init_layer(self.score, generator, SCORE_INIT_STD)
        init_layer(self.loc, generator, LOC_INIT_STD)

    def forward(self, features: Sequence[FeatureMap], rois: Tensor) -> RoIHeadOutput:
        """Return the predictions for `rois` (B, R, 4), in image pixels, on the backbone's `features`."""
        x = self.pooler(features, rois)  # (B * R, channels, 7, 7)
        for conv in self.convs:
            x = self.backend.run_conv_block(x, conv, self.activation, None, None)
        x = x.flatten(1)  # (B * R, 25088) for VGG16
        x = self.dropout(self.backend.run_linear_block(x, self.fc6, self.activation))
        if self.fc7 is not None:
            x = self.dropout(self.backend.run_linear_block(x, self.fc7, self.activation))
        x = x.float().unflatten(0, rois.shape[:2])  # (B, R, fc_size)
        # The outputs stay in float32, as the RPN's do.
        with torch.autocast(x.device.type, enabled=False):
            class_logits = self.score(x)
            box_deltas = self.loc(x).unflatten(2, (-1, 4))
        # With `shared_boxes`, this broadcasts the single set of deltas to all classes.
        return RoIHeadOutput(class_logits, box_deltas.expand(*class_logits.shape, 4))
