"""The multi-task loss (equation 1 of the paper), which the RPN and the head each use once."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .structures import IGNORE_INDEX
from .targets import SampledTargets


class Losses(NamedTuple):
    """The losses of a training pass, and the labels for the dashboard's confusion matrices."""

    per_image_losses: Tensor  # (B, 4) in the order of `LOSS_NAMES`: rpn_loc, rpn_cls, roi_loc, roi_cls
    rpn_label_pairs: Tensor  # (B * S, 2) the ground-truth and the predicted label of each sampled anchor
    roi_label_pairs: Tensor  # (B * S, 2) the same for each sampled RoI


class StageLoss(nn.Module):
    """The box loss and the class loss of one stage. To change either, override its method in a subclass."""

    def __init__(self, sigma: float) -> None:
        """Store `sigma`, which sets the smooth L1 loss's beta to 1 / sigma^2."""
        super().__init__()
        self.sigma = sigma

    def forward(self, pred_logits: Tensor, pred_deltas: Tensor, targets: SampledTargets) -> Tensor:
        """Return the box loss and the class loss of each image, (B, 2).

        Only positives have a box loss, but both losses are divided by the number of all samples.

        Args:
            pred_logits: (B, S, classes), with the background first.
            pred_deltas: (B, S, 4).
            targets: the S samples of each image.
        """
        is_positive = targets.labels > 0
        is_sampled = targets.labels != IGNORE_INDEX
        # Replacing the other samples' predictions keeps a non-finite value there out of the gradient.
        pred_deltas = torch.where(is_positive[..., None], pred_deltas, targets.deltas)
        box_losses = torch.where(is_positive, self.compute_box_loss(pred_deltas, targets), 0)
        class_losses = torch.where(is_sampled, self.compute_class_loss(pred_logits, targets.labels.clamp(min=0)), 0)
        sample_counts = is_sampled.sum(1, keepdim=True).clamp(min=1)
        return torch.stack([box_losses.sum(1), class_losses.sum(1)], 1) / sample_counts

    def compute_box_loss(self, pred_deltas: Tensor, targets: SampledTargets) -> Tensor:
        """Return the smooth L1 loss (B, S) between `pred_deltas` (B, S, 4) and `targets.deltas`."""
        return F.smooth_l1_loss(pred_deltas, targets.deltas, beta=1 / self.sigma**2, reduction="none").sum(2)

    def compute_class_loss(self, pred_logits: Tensor, gt_labels: Tensor) -> Tensor:
        """Return the cross-entropy (B, S) of `pred_logits` (B, S, classes) for `gt_labels` (B, S)."""
        return F.cross_entropy(pred_logits.transpose(1, 2), gt_labels, reduction="none")


def make_label_pairs(pred_logits: Tensor, targets: SampledTargets) -> Tensor:
    """Return (B * S, 2): the label in `targets`, and the argmax of `pred_logits` (B, S, classes), for each sample."""
    return torch.stack([targets.labels, pred_logits.argmax(2)], 2).flatten(0, 1)
