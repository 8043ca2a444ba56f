"""The whole detector: backbone, region proposal network, proposals, RoI head, then detections or losses."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from ..config import ARCHITECTURE_OPTIONS, LOSS_NAMES, TORCHVISION_NORMALIZATION, ModelConfig, Normalization
from ..options import InputError
from .backbones.base import build_backbone
from .backends.base import Backend
from .boxes import gather_rows
from .layers import TransposedLinear, init_layer
from .losses import Losses, StageLoss, make_label_pairs
from .poolers import MeanRoIAlign
from .postprocessing import (
    BoxPredictions,
    Detections,
    apply_box_voting,
    apply_class_nms,
    decode_predictions,
    filter_by_score,
)
from .proposals import Proposals, generate_proposals
from .roi_head import RoIHead, RoIHeadOutput
from .rpn import RegionProposalNetwork, RPNOutput
from .structures import FeatureMap, GroundTruth, ImageBatch
from .targets import SampledTargets, label_and_sample_anchors, label_and_sample_proposals


class FasterRCNNOutput(NamedTuple):
    """The output of every stage of inference."""

    features: list[FeatureMap]
    rpn: RPNOutput
    proposals: Proposals
    head: RoIHeadOutput
    candidates: list[Detections]  # of each image, before NMS
    detections: list[Detections]  # of each image


class TrainingOutput(NamedTuple):
    """The losses of a training pass, and the samples that they were computed on."""

    losses: Losses
    proposals: Proposals
    anchor_targets: SampledTargets
    roi_targets: SampledTargets


class FasterRCNN(nn.Module):
    """Faster R-CNN. Its built-in layers are on the meta device until `load_weights` or `init_weights` (layers.py)."""

    backend = Backend()
    load_path: str | None = None  # the checkpoint that `build_model` took the weights from
    trained_images = "{}"  # a JSON record that checkpoints store; see data/trained_images.py

    def __init__(
        self, config: ModelConfig, class_names: Sequence[str], normalization: Normalization = TORCHVISION_NORMALIZATION
    ) -> None:
        """Create the modules.

        Args:
            config: the options of the network, its training targets and its inference.
            class_names: the C classes, without the background.
            normalization: of the input pixels.
        """
        super().__init__()
        self.config = config
        self.class_names = tuple(class_names)
        self.normalization = normalization
        self.backbone = build_backbone(config, normalization)
        self.rpn = RegionProposalNetwork(config, self.backbone.out_channels, self.backbone.strides)
        self.head = RoIHead(config, self.backbone.out_channels, len(class_names), self.backbone.has_nonnegative_output)
        self.rpn_loss = StageLoss(config.rpn_sigma)
        self.roi_loss = StageLoss(config.roi_sigma)
        self.float()  # The model is float32, even if torch's default dtype is not.

    def __setattr__(self, name: str, value: Any) -> None:
        """Set the attribute `name` to `value`, but reject a new `config` that the existing modules do not match."""
        if name == "config" and "config" in vars(self):
            for option in ARCHITECTURE_OPTIONS:
                if getattr(value, option) != getattr(self.config, option):
                    raise InputError(f"{option} has no effect on an existing model; pass it to build_model")
        super().__setattr__(name, value)

    def forward(self, images: ImageBatch, score_thresh: float | None = None) -> FasterRCNNOutput:
        """Run inference. Unlike torchvision's, this does not compute losses in training mode; see `forward_train`.

        Args:
            images: B resized and padded images on the model's device, as `collate_samples` returns them.
            score_thresh: keep detections whose score exceeds this. The default is `config.score_thresh`.
        """
        if score_thresh is None:
            score_thresh = self.config.score_thresh
        if self.has_static_shapes():
            features, rpn, proposals, head, predictions = self.backend.run_graphed(self, self.predict_boxes, images)
        else:
            features, rpn, proposals, head, predictions = self.predict_boxes(images)
        candidates, detections = self.postprocess_detections(predictions, score_thresh)
        return FasterRCNNOutput(features, rpn, proposals, head, candidates, detections)

    def compute_features(self, images: ImageBatch) -> list[FeatureMap]:
        """Return the backbone's output for `images`, starting from their cached features if they have any."""
        if images.body_features:
            return self.backbone.run_neck(list(images.body_features))
        return self.backbone(images)

    def predict_boxes(
        self, images: ImageBatch
    ) -> tuple[list[FeatureMap], RPNOutput, Proposals, RoIHeadOutput, BoxPredictions]:
        """Run the network on `images`, and return the output of each stage."""
        config = self.config
        features = self.compute_features(images)
        rpn = self.rpn(features)
        proposals = generate_proposals(rpn, images, config, config.test_pre_nms, config.test_post_nms, self.backend)
        head = self.head(features, proposals.boxes)
        predictions = decode_predictions(head, self.head.delta_std, proposals, images, config.joint_scores)
        return features, rpn, proposals, head, predictions

    def postprocess_detections(
        self, predictions: BoxPredictions, score_thresh: float
    ) -> tuple[list[Detections], list[Detections]]:
        """Return, for each image, the `predictions` above `score_thresh`, and the detections that remain after NMS."""
        all_candidates, all_detections = [], []
        for image_predictions in predictions.split_images():
            candidates = filter_by_score(image_predictions, score_thresh)
            detections = apply_class_nms(candidates, self.config.nms_thresh, self.backend)
            if self.config.box_voting:
                voting_iou = self.config.box_voting_iou or self.config.nms_thresh
                detections = apply_box_voting(detections, image_predictions, voting_iou)
            all_candidates.append(candidates)
            all_detections.append(detections)
        return all_candidates, all_detections

    def forward_train(self, images: ImageBatch, gt: GroundTruth) -> TrainingOutput:
        """Return the four losses of every image, with the proposals and the sampled targets.

        This is approximate joint training (section 3.2 of the paper): no gradient flows through the proposals' boxes.

        Args:
            images: B resized and padded images on the model's device.
            gt: their ground-truth boxes and labels, and the seeds that determine the sampled anchors and RoIs.
        """
        config = self.config
        features = self.compute_features(images)

        rpn = self.rpn(features)
        anchor_targets = label_and_sample_anchors(rpn, images, gt, config)
        anchor_logits = gather_rows(rpn.objectness_logits, anchor_targets.indices)
        anchor_deltas = gather_rows(rpn.anchor_deltas, anchor_targets.indices)
        rpn_losses = self.rpn_loss(anchor_logits, anchor_deltas, anchor_targets)

        proposals = generate_proposals(rpn, images, config, config.train_pre_nms, config.train_post_nms, self.backend)
        roi_targets = label_and_sample_proposals(proposals, images, gt, self.head.delta_std, config)
        head = self.head(features, roi_targets.boxes)
        # Only the deltas of a RoI's ground-truth class have a loss: select (B, S, 4) from (B, S, C + 1, 4).
        gt_classes = roi_targets.labels.clamp(min=0)[..., None, None]
        gt_class_deltas = head.box_deltas.take_along_dim(gt_classes, dim=2).squeeze(2)
        roi_losses = self.roi_loss(head.class_logits, gt_class_deltas, roi_targets)

        losses = Losses(
            per_image_losses=torch.cat([rpn_losses, roi_losses], 1),
            rpn_label_pairs=make_label_pairs(anchor_logits, anchor_targets),
            roi_label_pairs=make_label_pairs(head.class_logits, roi_targets),
        )
        return TrainingOutput(losses, proposals, anchor_targets, roi_targets)

    def load_weights(self, state_dict: Mapping[str, Tensor]) -> Self:
        """Assign the tensors of `state_dict` without copying them, and return the model. Keys may be missing."""
        self.load_state_dict(state_dict, strict=False, assign=True)
        return self

    def init_weights(self, seed: int = 0) -> Self:
        """Initialize, from `seed`, the parameters that are still on the meta device, and return the model."""
        generator = torch.Generator().manual_seed(seed)
        self.backbone.init_weights(generator)
        self.rpn.init_weights(generator)
        self.head.init_weights(generator)
        for module in self.modules():  # Initialize any layers that the caller has added on the meta device.
            if isinstance(module, nn.Conv2d | nn.Linear | TransposedLinear):
                init_layer(module, generator)
        return self

    def has_static_shapes(self) -> bool:
        """Return whether no shape in `predict_boxes` and `forward_train` depends on a value, as a CUDA graph needs."""
        return self.backbone.has_static_shapes and not isinstance(self.head.pooler, MeanRoIAlign)

    def is_new_parameter(self, name: str) -> bool:
        """Return whether the pretrained weights lack the parameter `name`, by the backbone's key map."""
        pretrained = self.backbone.get_pretrained_config(self.config.backbone)
        return pretrained is None or not pretrained.has_parameter(name)

    def set_backend(self, backend: Backend) -> Self:
        """Set `backend` on every module that uses one, and return the model."""
        for module in self.modules():
            if isinstance(getattr(module, "backend", None), Backend):
                vars(module)["backend"] = backend
        return self

    def train(self, mode: bool = True) -> Self:
        """Set training `mode`. A change of mode frees what the backend has cached for the other one."""
        if mode != self.training:
            self.backend.free_memory()
        return super().train(mode)


def check_model_argument(model: object) -> None:
    """Raise `InputError` unless `model`, the argument of a public function, is a `FasterRCNN`."""
    if not isinstance(model, FasterRCNN):
        raise InputError(f"model= is a {type(model).__name__}, expected a FasterRCNN from build_model")


class FasterRCNNWithLoss(nn.Module):
    """Makes the training pass a `forward`, which is what `DistributedDataParallel` wraps."""

    def __init__(self, model: FasterRCNN) -> None:
        """Wrap `model`."""
        super().__init__()
        self.model = model

    def forward(self, images: ImageBatch, gt: GroundTruth) -> Losses:
        """Return the losses of `images` for the ground truth `gt`."""
        return self.model.forward_train(images, gt).losses


def compute_losses(model: FasterRCNN, images: ImageBatch, gt: GroundTruth) -> dict[str, Tensor]:
    """Return the four losses by name, each a scalar mean over the images. Their sum is the training loss.

    Args:
        model: the detector.
        images: a batch from `collate_samples`, on the model's device.
        gt: its ground truth, on the same device.
    """
    mean_losses = model.forward_train(images, gt).losses.per_image_losses.mean(0)
    return dict(zip(LOSS_NAMES, mean_losses.unbind(), strict=True))
