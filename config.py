"""Every option with its default, range and help text; the recipes; and `resolve_config`, which decides precedence.

Each command has one frozen, validated dataclass.
"""

import logging
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from .options import InputError, Options, define_option, format_option

logger = logging.getLogger(__name__)

PAPER_EPOCHS = 14
PAPER_DROP_EPOCH = 10
VISUALIZATION_SCORE_THRESH = 0.7
TILE_OVERLAP_FRACTION = 0.25  # the least overlap of neighboring tiles
MIN_TILE_SIZE = 64
RECIPES = ("paper", "modern", "fast")
LABEL_FORMATS = ("auto", "voc", "coco", "yolo", "labelme", "csv")
METRICS = ("voc", "coco")
GEOMETRIES = ("reference", "caffe", "torchvision")
FPN_SUFFIX = "_fpn"
LOSS_NAMES = ("rpn_loc_loss", "rpn_cls_loss", "roi_loc_loss", "roi_cls_loss")
# These options determine a model's modules, so they cannot change after its construction.
ARCHITECTURE_OPTIONS = (
    *("backbone", "geometry", "anchor_scales", "anchor_ratios", "channels", "fc_size", "frozen_convs"),
    *("roi_align", "shared_boxes", "use_drop", "rpn_sigma", "roi_sigma", "roi_delta_std"),
    *("fpn_channels", "frozen_stages", "roi_align_pool", "rpn_conv_count", "head_conv_count", "fc_count"),
)
VOC_DETECTOR_PATH = os.path.join(os.path.dirname(os.path.abspath(__file__)), "weights", "voc.pt")  # --load_path=voc
INITIAL_WEIGHTS_OPTIONS = ("load_path", "pretrained_path", "caffe_pretrain_path")


def is_onnx_path(path: str | os.PathLike[str] | None) -> bool:
    return str(path).lower().endswith(".onnx")


@dataclass(frozen=True, kw_only=True)
class SizeConfig(Options):
    """Sizes (a checkpoint's own values replace these defaults)"""

    min_size: int = define_option(600, "Length of an image's short side after resizing, in pixels.", 16, 4096)
    max_size: int = define_option(1000, "Limit on the long side after resizing, before any --scale_jitter.", 16, 4096)
    min_proposal_size: float = define_option(16.0, "Discard proposals with a shorter side, in original pixels.", 0)
    contrast: str = define_option(
        "stretch",
        "How 16-bit and float image files become 0..255: by their own value range, or by their type's full range.",
        choices=["stretch", "full"],
    )
    tile_size: int = define_option(
        0, "For small objects in large images: use overlapping tiles of this size, unresized. 0 is off.", 0, 4096
    )

    def __post_init__(self, _explicit_names: frozenset[str]) -> None:
        super().__post_init__(_explicit_names)
        if 0 < self.tile_size < MIN_TILE_SIZE:
            raise InputError(f"--tile_size={self.tile_size}: expected 0, or at least {MIN_TILE_SIZE} pixels")


@dataclass(frozen=True, kw_only=True)
class InferenceConfig(SizeConfig):
    """Inference (a checkpoint's own values replace these defaults)"""

    rpn_nms_thresh: float = define_option(0.7, "IoU threshold of the proposals' NMS.", 0, 1)
    test_pre_nms: int = define_option(6000, "Proposals kept before NMS in inference.", 1, 30_000)
    test_post_nms: int = define_option(300, "Proposals kept after NMS in inference.", 1, 5000)
    nms_thresh: float = define_option(0.3, "IoU threshold of the detections' per-class NMS.", 0, 1)
    box_voting: bool = define_option(False, "Replace a detection's box by the score-weighted mean of overlapping ones.")
    box_voting_iou: float | None = define_option(None, "A box votes above this IoU. Default: --nms_thresh.", 0.01, 1)
    joint_scores: bool = define_option(False, "Rescore with objectness: multiply the head's score by the RPN's.")
    score_thresh: float = define_option(0.05, "Keep detections whose score exceeds this.", 0, 1)


@dataclass(frozen=True, kw_only=True)
class AnchorConfig(Options):
    """Backbone and anchors (a checkpoint's own values replace these defaults)"""

    backbone: str = define_option(
        "vgg16", "vgg16, dinov2_small, a timm model plus _fpn such as resnet50_fpn, or a file in model/backbones."
    )
    geometry: str = define_option(
        "reference", "Coordinate and rounding convention of anchors, RoIs and image sizes.", choices=GEOMETRIES
    )
    anchor_scales: tuple[float, ...] = define_option(
        (8.0, 16.0, 32.0), "Anchor sizes, in units of the backbone's stride (16 pixels for VGG16).", 0.1, 256
    )
    anchor_ratios: tuple[float, ...] = define_option((0.5, 1.0, 2.0), "Anchor aspect ratios, height/width.", 0.01, 100)


@dataclass(frozen=True, kw_only=True)
class ModelConfig(InferenceConfig, AnchorConfig):
    """Network and training targets (a checkpoint's own values replace these defaults)"""

    channels: tuple[int, int, int, int, int] = define_option(
        (64, 128, 256, 512, 512), "Output channels of VGG16's five blocks.", 1, 2048
    )
    fpn_channels: int = define_option(256, "Channels of every level of an _fpn backbone.", 1, 2048)
    rpn_conv_count: int = define_option(1, "Number of 3 x 3 convolutions in the RPN.", 1, 8)
    head_conv_count: int = define_option(0, "Number of 3 x 3 convolutions before fc6.", 0, 8)
    fc_count: int = define_option(2, "Number of fully connected layers: 1 omits fc7.", 1, 2)
    fc_size: int = define_option(4096, "Output features of fc6 and fc7.", 1, 8192)
    frozen_convs: int = define_option(4, "Number of VGG16's first convolutions that are not trained.", 0, 13)
    frozen_stages: int = define_option(
        1, "Number of an _fpn backbone's first stages that are not trained. The first includes the stem.", 0, 4
    )
    roi_align: bool = define_option(False, "RoIAlign instead of the paper's RoI pooling.")
    roi_align_pool: str = define_option("max", "How RoIAlign reduces a bin's 2 x 2 points.", choices=["max", "mean"])
    shared_boxes: bool = define_option(False, "Class-agnostic box regression: one set of deltas for all classes.")
    use_drop: bool = define_option(False, "Dropout after fc6 and fc7.")
    train_pre_nms: int = define_option(12_000, "Proposals kept before NMS in training.", 1, 30_000)
    train_post_nms: int = define_option(2000, "Proposals kept after NMS in training.", 1, 30_000)
    balance: bool = define_option(False, "Class-balanced sampling of positives and of hard negatives.")
    rpn_samples: int = define_option(256, "Anchors sampled per image.", 1, 65_536)
    rpn_positive_share: float = define_option(
        0.5, "Maximum positive fraction of the sampled anchors; the exact one with --balance.", 0, 1
    )
    rpn_positive_iou: float = define_option(0.7, "An anchor is positive at or above this IoU.", 0.01, 1)
    rpn_negative_iou: float = define_option(0.3, "An anchor is negative below this IoU.", 0.01, 1)
    edge_anchors: bool = define_option(False, "Also train the anchors that cross the image boundary.")
    rpn_sigma: float = define_option(3.0, "The RPN's smooth L1 loss has beta = 1 / sigma^2.", 0.001, 1000)
    jittered_rois: int = define_option(0, "Jittered copies of the ground-truth boxes added to the RoIs.", 0, 30_000)
    roi_samples: int = define_option(128, "RoIs sampled per image.", 1, 5000)
    roi_positive_share: float = define_option(
        0.25, "Maximum positive fraction of the sampled RoIs; the exact one with --balance.", 0, 1
    )
    roi_positive_iou: float = define_option(0.5, "A RoI is positive at or above this IoU, else background.", 0.01, 1)
    roi_sigma: float = define_option(1.0, "The head's smooth L1 loss has beta = 1 / sigma^2.", 0.001, 1000)
    roi_delta_std: tuple[float, float, float, float] = define_option(
        (0.1, 0.1, 0.2, 0.2), "Standard deviations that normalize the head's deltas.", 0.001
    )


@dataclass(frozen=True, kw_only=True)
class RuntimeConfig(Options):
    """Hardware"""

    device: str = define_option("auto", "cpu, mps, cuda or cuda:N. auto selects CUDA, else MPS, else the CPU.")
    precision: str = define_option(
        "auto",
        "auto is bf16 on CUDA (fp16 before Ampere); else fp32, but bf16 for DINOv2 on a CPU that has it.",
        choices=["auto", "fp32", "bf16", "fp16"],
    )
    kernels: str = define_option(
        "auto",
        "The backend: frcnn's optimized kernels or PyTorch's. auto is fast on a CPU with AVX2 or AVX-512.",
        choices=["auto", "fast", "plain"],
    )
    compile: bool = define_option(False, "Run the backbone through torch.compile, instead of the fast kernels.")
    batch_size: int = define_option(1, "Images per forward pass on each device.", 1, 1024)

    def validate_combination(self) -> None:
        super().validate_combination()
        device_type, separator, index = self.device.partition(":")
        is_valid_index = not separator or (device_type == "cuda" and index.isdecimal())
        if device_type not in ("auto", "cpu", "mps", "cuda") or not is_valid_index:
            raise InputError(f"--device={self.device}: expected auto, cpu, mps, cuda or cuda:N")


@dataclass(frozen=True, kw_only=True)
class WeightsConfig(Options):
    """Weights and classes"""

    load_path: str | None = define_option(
        None,
        "A checkpoint (frcnn's, the reference's, torchvision's), a run directory, an ONNX file, voc, coco or coco_v2.",
    )
    caffe_pretrain: bool | None = define_option(
        None, "The weights expect Caffe's BGR input. Most checkpoints record this."
    )
    classes: tuple[str, ...] = define_option((), "Class names, or a file with one per line. Default: inferred.")


@dataclass(frozen=True, kw_only=True)
class DatasetConfig(Options):
    """Dataset"""

    voc_data_dir: tuple[str, ...] = define_option(
        (), "Dataset directories, or a YOLO data.yaml. Without it, `train` and `eval` download VOC2007."
    )
    label_format: str = define_option(
        "auto", "The annotation format. auto selects the one that annotates the most images.", choices=LABEL_FORMATS
    )


@dataclass(frozen=True, kw_only=True)
class DataConfig(DatasetConfig):
    """Evaluation data"""

    test_split: str | None = define_option(None, "Split to evaluate. Default: test, else val, else a held-out 20%.")
    test_num: int | None = define_option(None, "Evaluate only this many images. 0 trains without evaluation.", 0)
    include_trained: bool = define_option(False, "Also evaluate the images that the detector was trained on.")
    test_num_workers: int | None = define_option(
        None, "Loader threads for evaluation. Default: 0 on a CPU, else up to 8.", 0, 256
    )


@dataclass(frozen=True, kw_only=True)
class TrainConfig(ModelConfig, RuntimeConfig, DataConfig, WeightsConfig):
    """Training

    The options of `fit`, as keyword arguments. docs/options.md describes every field, including inherited ones.
    """

    recipe: str = define_option("paper", "A set of defaults for the other options.", choices=RECIPES)
    env: str = define_option("faster-rcnn", "Name of the run, of its directory and of its visdom environment.")
    out: str | None = define_option(None, "Run directory. Default: runs/<env>. If it has a run, a number is appended.")
    resume: bool = define_option(False, "Continue the run in --out, or the newest of this --env; else start one.")
    train_split: str | None = define_option(None, "Split to train on. Default: trainval, else train.")
    val_split: str | None = define_option(None, "Split whose losses are logged, and whose mAP selects best.pt.")
    pretrained_path: str | None = define_option(None, "Backbone weights, or 'random'. Default: download ImageNet's.")
    caffe_pretrain_path: str | None = define_option(None, "VGG16 weights converted from Caffe.")
    epoch: int | None = define_option(None, f"Epoch count. Default: {PAPER_EPOCHS}, or as --max_steps requires.", 1)
    max_steps: int | None = define_option(None, "Stop after this many steps. The schedule scales to it.", 1)
    lr: float = define_option(0.001, "Learning rate at batch size 1. It scales with the global batch.", 1e-12, 1e12)
    new_lr_factor: float = define_option(1.0, "Learning rate factor of layers without pretrained weights.", 0.001, 1000)
    schedule: str = define_option(
        "drop", "Learning rate schedule: one step decay, or cosine.", choices=["drop", "cosine"]
    )
    lr_decay: float = define_option(0.1, "Factor of the step decay.", 0, 1)
    lr_drop_epoch: float | None = define_option(
        None,
        f"Epochs before the decay. Default: {PAPER_DROP_EPOCH}/{PAPER_EPOCHS} of --epoch, rounded, or of --max_steps.",
        0,
    )
    warmup_steps: int | None = define_option(
        None, "Linear warmup. Default: 10% of the steps, up to 500; 0 at batch size 1 with --schedule=drop.", 0
    )
    momentum: float = define_option(0.9, "SGD's momentum, or Adam's beta1.", 0.001, 0.999)
    weight_decay: float = define_option(0.0005, "Weight decay. Biases have none, and twice the learning rate.", 0, 1)
    use_adam: bool = define_option(False, "Adam instead of SGD.")
    accumulate: int = define_option(1, "Gradient accumulation: batches per optimizer step.", 1, 1024)
    flip: bool = define_option(True, "Flip half of the training images horizontally.")
    scale_jitter: float = define_option(0.0, "Scale training images up or down by at most this fraction.", 0, 0.9)
    feature_cache: bool = define_option(False, "Compute a frozen backbone's features once, and keep them on disk.")
    feature_cache_dir: str = define_option("~/.cache/frcnn/features", "Directory of the feature cache.")
    feature_cache_gb: float = define_option(25.0, "Size limit of the feature cache, in gigabytes.", 0)
    seed: int = define_option(0, "Seed of initialization, data order, augmentation and sampling.", 0, 2**32 - 1)
    num_workers: int | None = define_option(
        None, "Loader threads for training. Default: 0 on a CPU, else up to 8.", 0, 256
    )
    eval_every: int = define_option(1, "Evaluation interval in epochs. The last step is always evaluated.", 1)
    metric: str = define_option("voc", "coco also logs COCO's AP at each evaluation.", choices=METRICS)
    save_epochs: int = define_option(
        1, "Checkpoint interval in epochs. A run also saves before evaluation and every 15 minutes.", 1
    )
    save_every: int | None = define_option(None, "Additional checkpoint interval, in steps.", 1)
    plot_every: int = define_option(40, "Steps averaged into one point of the loss curves.", 1)
    tensorboard: bool = define_option(False, "Also log to the run's tensorboard directory. It needs that package.")
    port: int = define_option(8097, "Port of the visdom server on localhost.", 1, 65_535)

    def validate_combination(self) -> None:
        super().validate_combination()
        has_invalid_character = any(character in '<>:"/\\|?*' for character in self.env) or not self.env.isprintable()
        if has_invalid_character or self.env.strip(". ") != self.env:
            raise InputError(f"--env={self.env}: expected a plain directory name; --out takes a path")
        weight_options = [name for name in INITIAL_WEIGHTS_OPTIONS if getattr(self, name)]
        if len(weight_options) > 1:
            raise InputError(f"--{weight_options[0]} and --{weight_options[1]} both set the initial weights; pass one")
        if self.caffe_pretrain and not weight_options and not self.resume:
            raise InputError("--caffe_pretrain needs the converted weights: pass --caffe_pretrain_path")
        if self.caffe_pretrain is False and self.caffe_pretrain_path:
            raise InputError("--caffe_pretrain_path conflicts with --caffe_pretrain=false")
        for name in ("lr_decay", "lr_drop_epoch"):
            if self.schedule == "cosine" and getattr(self, name) != getattr(TrainConfig, name):
                raise InputError(f"--{name} has no effect with --schedule=cosine; pass --schedule=drop")
        if self.rpn_negative_iou > self.rpn_positive_iou:
            raise InputError(
                f"--rpn_positive_iou={self.rpn_positive_iou:g} is below --rpn_negative_iou={self.rpn_negative_iou:g}"
            )

    def get_global_batch_size(self, world_size: int) -> int:
        """Return the number of images in one optimizer step, over `world_size` processes."""
        return self.batch_size * self.accumulate * world_size


@dataclass(frozen=True, kw_only=True)
class UncheckedTrainConfig(TrainConfig):
    """A part of a run's options. Each is validated, but not their combination, which depends on the other part."""

    def validate_combination(self) -> None:
        pass


@dataclass(frozen=True, kw_only=True)
class TrainCommandConfig(UncheckedTrainConfig):
    """Config file"""

    config: str | None = define_option(None, "A YAML file of options, or a run's config.json. Flags take precedence.")


@dataclass(frozen=True, kw_only=True)
class DetectorConfig(InferenceConfig, RuntimeConfig, WeightsConfig):
    """The options of `Detector.load`."""


@dataclass(frozen=True, kw_only=True)
class EvalConfig(DetectorConfig, DataConfig):
    """Evaluation

    The options of `evaluate`, as keyword arguments. docs/options.md describes every field, including inherited ones.
    """

    detections: str | None = define_option(
        None, "Instead of a model, evaluate this file or directory: COCO results, detections.json or VOC result files."
    )
    metric: str = define_option(
        "voc", "coco adds AP50 and AP50:95, also by class, and AP by object size.", choices=METRICS
    )
    f1_thresh: float | None = define_option(
        None, "Score threshold of precision, recall, F1 and the errors. Default: the one with the highest F1.", 0
    )
    max_detections: int = define_option(
        100, "Detections per image and class that --metric=coco includes. Raise it for dense images.", 1, 1_000_000
    )
    out: str | None = define_option(None, "Directory for the metrics, figures, result files and report, index.html.")

    def validate_combination(self) -> None:
        super().validate_combination()
        if bool(self.load_path) == bool(self.detections):
            raise InputError("pass either --load_path=CHECKPOINT or --detections=FILE_OR_DIRECTORY")
        if self.test_num == 0:
            raise InputError("--test_num=0: expected at least 1 image to evaluate")
        if self.metric != "coco" and self.max_detections != EvalConfig.max_detections:
            raise InputError("--max_detections has no effect without --metric=coco; the VOC metric has no limit")
        if not self.detections:
            return
        model_options = {*self.to_dict(InferenceConfig), *self.to_dict(RuntimeConfig)}
        model_options |= {"caffe_pretrain", "test_num_workers"}
        for name, value in self.get_explicit_options().items():
            if name in model_options:
                raise InputError(
                    f"{format_option(name, value)} has no effect with --detections={self.detections}, which evaluates "
                    f"existing result files. Remove --{name}, or pass --load_path instead of --detections."
                )


@dataclass(frozen=True, kw_only=True)
class PredictConfig(DetectorConfig):
    """Prediction"""

    out: str | None = define_option(
        None, "Directory for the annotated copies and detections.json. Default: predictions, numbered if in use."
    )
    score_thresh: float = define_option(
        VISUALIZATION_SCORE_THRESH, "Draw and list detections whose score exceeds this.", 0, 1
    )
    pictures: bool = define_option(True, "Save annotated images and videos. false writes only detections.json.")
    frame_stride: int = define_option(1, "Use every n-th frame of a video.", 1)
    keep_classes: tuple[str, ...] = define_option((), "Keep only the detections of these classes. Default: all.")
    save_labels: str | None = define_option(
        None, "Also write the images and their detections as a dataset.", choices=["coco", "yolo", "voc"]
    )


@dataclass(frozen=True, kw_only=True)
class ProfileConfig(DetectorConfig):
    """Profiling

    The options of `profile`, as keyword arguments. docs/options.md describes every field, including inherited ones.
    """

    input_size: tuple[int, int] | None = define_option(
        None, "Width and height of the network's input. Default: those of the image after resizing.", 16, 4096
    )
    image: str | None = define_option(None, "The image to time. Default: a 4:3 photograph.")
    repeats: int = define_option(10, "Number of timed batches.", 1, 10_000)

    def validate_combination(self) -> None:
        super().validate_combination()
        if not self.load_path or is_onnx_path(self.load_path):
            raise InputError("pass the detector's checkpoint with --load_path; an exported model has no stages")


@dataclass(frozen=True, kw_only=True)
class CompareConfig(Options):
    """Comparison"""

    format: str = define_option("markdown", "Format of the printed table.", choices=["markdown", "csv", "latex"])
    split: str = define_option("test", "Which of a run's evaluations to compare.", choices=["test", "val"])
    out: str | None = define_option(None, "Directory for the tables and curves. Default: compared, numbered if in use.")


@dataclass(frozen=True, kw_only=True)
class ExportConfig(InferenceConfig, WeightsConfig, DatasetConfig):
    """Export

    The options of `export`, as keyword arguments. docs/options.md describes every field, including inherited ones.
    """

    out: str = define_option("model.onnx", "Path of the ONNX file.")
    int8: bool = define_option(False, "Quantize weights and activations to 8 bits. It needs --voc_data_dir.")
    int4_fc6: bool = define_option(False, "With --int8, store fc6, 75% of all weights, in 4 bits.")
    train_split: str | None = define_option(None, "Split to calibrate on. Default: the one that `train` uses.")
    calibration_images: int = define_option(32, "Number of calibration images.", 1, 10_000)

    def validate_combination(self) -> None:
        if not self.load_path:
            raise InputError("pass the detector's checkpoint with --load_path")
        if not is_onnx_path(self.out):
            raise InputError(f"--out={self.out}: expected a file name that ends in .onnx")
        if self.int8 and not self.voc_data_dir:
            raise InputError("--int8 needs representative images for calibration: pass --voc_data_dir")
        if self.int4_fc6 and not self.int8:
            raise InputError("--int4_fc6 has no effect without --int8")
        for name in ("voc_data_dir", "label_format", "train_split", "calibration_images"):
            if name in self.get_explicit_options() and not self.int8:
                raise InputError(f"--{name} has no effect without --int8")


@dataclass(frozen=True, kw_only=True)
class CheckConfig(SizeConfig, AnchorConfig, DatasetConfig):
    """Dataset check"""

    classes: tuple[str, ...] = define_option((), "Class names, or a file with one per line. Default: inferred.")
    edge_anchors: bool = define_option(False, "Also count the anchors that cross the image boundary.")
    recipe: str = define_option("paper", "Check against the sizes and anchors of this recipe.", choices=RECIPES)
    out: str | None = define_option(None, "Directory for the contact sheet. Default: checked, numbered if in use.")

    def validate_combination(self) -> None:
        if not self.voc_data_dir:
            raise InputError("pass the dataset directory with --voc_data_dir")


@dataclass(frozen=True, kw_only=True)
class ExplainConfig(InferenceConfig, WeightsConfig):
    """Explanation"""

    out: str | None = define_option(None, "Directory for index.html. Default: explained, numbered if in use.")
    annotation: str | None = define_option(None, "The image's VOC XML file, to draw the training targets.")
    geometry: str | None = define_option(
        None, "Without --load_path, draw only these anchors, with no detector.", choices=GEOMETRIES
    )
    score_thresh: float = define_option(VISUALIZATION_SCORE_THRESH, "Draw detections whose score exceeds this.", 0, 1)

    def validate_combination(self) -> None:
        if is_onnx_path(self.load_path):
            raise InputError(
                f"--load_path={self.load_path}: an exported model has no intermediate outputs; pass the checkpoint"
            )
        if self.has_detector():
            return
        for name in self.get_explicit_options():
            if name not in ("out", "geometry", "min_size", "max_size", "load_path"):
                raise InputError(f"--{name} needs a trained detector: pass --load_path, or remove --geometry")

    def has_detector(self) -> bool:
        """Return whether the page is of a trained detector: that of `load_path`, or the shipped one."""
        return bool(self.load_path) or self.geometry is None

    def make_detector_config(self) -> DetectorConfig:
        """Return the detector's options, without `score_thresh`: the page also shows lower-scoring detections."""
        options = self.get_explicit_options(InferenceConfig) | self.get_explicit_options(WeightsConfig)
        options.pop("score_thresh", None)
        return DetectorConfig(**options, device="cpu")


@dataclass(frozen=True, kw_only=True)
class DashboardConfig(Options):
    """Dashboard"""

    port: int = define_option(TrainConfig.port, "Port to listen on, on localhost only.", 1, 65_535)
    runs: str = define_option("runs", "Load only the runs in this directory. Default: all of your runs, anywhere.")


@dataclass(frozen=True, kw_only=True)
class DemoConfig(RuntimeConfig):
    """Demo"""

    out: str = define_option("runs/demo", "Run directory. If it has a run, a number is appended.")
    max_steps: int = define_option(200, "Training steps.", 1)
    seed: int = define_option(0, "Seed of the generated images and of the training.", 0, 2**32 - 1)

    def make_train_config(self, run_directory: str) -> TrainConfig:
        """Return the fast recipe, scaled down to the small images in `run_directory`/data."""
        return TrainConfig(
            **self.to_dict(RuntimeConfig),
            out=run_directory,
            max_steps=self.max_steps,
            seed=self.seed,
            env="demo",
            voc_data_dir=(os.path.join(run_directory, "data"),),
            recipe="fast",
            feature_cache=False,  # Each image is used once.
            min_size=160,
            anchor_scales=(3, 4.5, 6),
            roi_samples=32,
            test_post_nms=50,
            plot_every=10,
        )


@dataclass(frozen=True)
class Normalization:
    """The network's input is (pixels - mean) / std, for pixels in 0..255. `bgr` reverses the channels first."""

    mean: tuple[float, float, float]
    std: tuple[float, float, float] = (1.0, 1.0, 1.0)
    bgr: bool = False


TORCHVISION_NORMALIZATION = Normalization((123.675, 116.28, 103.53), (58.395, 57.12, 57.375))
CAFFE_NORMALIZATION = Normalization((102.9801, 115.9465, 122.7717), bgr=True)
# The reference subtracts Caffe's mean in the wrong channel order, and its checkpoints were trained that way.
REFERENCE_CAFFE_NORMALIZATION = Normalization((122.7717, 115.9465, 102.9801), bgr=True)

# A recipe is a set of ordinary options. `paper` is their defaults; docs/recipes.md gives the reasons for `modern`.
MODERN_RECIPE = {
    "epoch": 20,
    "schedule": "cosine",
    "scale_jitter": 0.25,
    "anchor_scales": (2, 4, 8, 16, 32),
    "edge_anchors": True,
    "min_proposal_size": 4,
    "roi_align": True,
    "shared_boxes": True,
    "nms_thresh": 0.4,
    "box_voting": True,
}
# Below this number of training images, the recipe uses fewer and cheaper steps, which suit a CPU.
SMALL_DATASET_SIZE = 1000
MODERN_SMALL_DATASET_OPTIONS = {
    "max_steps": 600,
    "min_size": 480,
    "frozen_convs": 7,
    "roi_samples": 64,
    "test_post_nms": 200,
    "use_adam": True,
    "balance": True,
    "jittered_rois": 256,
    "roi_positive_share": 0.5,
    "rpn_positive_iou": 0.5,
    "rpn_negative_iou": 0.4,
    "train_post_nms": 300,
    "joint_scores": True,
}
MIN_SMALL_DATASET_EPOCHS = 2  # This increases max_steps for more than 300 images.
MODERN_ADAM_OPTIONS = {"lr": 1.2e-4, "new_lr_factor": 8, "weight_decay": 0}
MIN_IMAGES_BETWEEN_SAVES = 200  # A small dataset's epochs are too short to save and evaluate after each.

FAST_BACKBONE = "dinov2_small"
FAST_RECIPE = {"backbone": FAST_BACKBONE, "min_size": 480, "max_size": 800, "schedule": "cosine"}
FAST_SMALL_DATASET_OPTIONS = {"min_size": 384}
FAST_LARGE_DATASET_OPTIONS = {"box_voting_iou": 0.6}
FAST_EPOCHS = 5
FAST_MIN_STEPS = 1200

# The defaults of `FAST_BACKBONE`. Its cached features make the heads most of a step's cost, so they are small.
DINOV2_OPTIONS: dict[str, Any] = {
    "feature_cache": True,
    "anchor_scales": (2, 4, 8, 16, 24),
    "edge_anchors": True,
    "min_proposal_size": 4,
    "rpn_positive_iou": 0.5,
    "rpn_negative_iou": 0.4,
    "train_pre_nms": 2000,
    "train_post_nms": 300,
    "test_post_nms": 200,
    "fc_size": 448,
    "roi_align": True,
    "shared_boxes": True,
    "roi_samples": 64,
    "jittered_rois": 32,
    "nms_thresh": 0.4,
    "box_voting": True,
    "use_adam": True,
    "lr": 3e-4,
    "weight_decay": 0,
}

# The defaults of the _fpn backbones follow the FPN paper and torchvision. docs/backbones.md lists them.
FPN_OPTIONS: dict[str, Any] = {
    "anchor_scales": (8,),  # 32 to 512 pixels over the five levels
    "edge_anchors": True,
    "min_proposal_size": 1,
    "train_pre_nms": 2000,  # per level
    "test_pre_nms": 1000,
    "test_post_nms": 1000,
    "roi_align": True,
    "roi_align_pool": "mean",
    "fc_size": 1024,
    "roi_samples": 512,
    "roi_sigma": 3,
    "nms_thresh": 0.5,
}
FPN_SGD_OPTIONS = {"lr": 0.02 / 16, "weight_decay": 1e-4}  # torchvision's rate is 0.02 for 16 images.
FPN_ADAM_OPTIONS = {"lr": 5e-5, "new_lr_factor": 2, "weight_decay": 0}
FPN_SGD_BACKBONES = ("resnet50_fpn", "resnet50.tv_in1k_fpn")  # The others' weights differ too much in scale for SGD.
MOBILE_FPN_OPTIONS = {"fpn_channels": 128}  # At 256, the pyramid would cost many times as much as a MobileNet.
MODERN_FPN_ADAM_OPTIONS = {"lr": 1e-4, "new_lr_factor": 3}
MODERN_FPN_SMALL_DATASET_OPTIONS = {"frozen_stages": 2}
VGG16_ONLY_OPTIONS = ("channels", "frozen_convs", "caffe_pretrain_path")
FPN_ONLY_OPTIONS = ("fpn_channels", "frozen_stages")

# A recipe does not change these for a trained checkpoint, whose weights depend on them.
CHECKPOINT_BOUND_OPTIONS = ("min_size", "anchor_scales", "roi_align", "shared_boxes")
# Passing either option of a pair discards the recipe's value of both.
COUPLED_OPTIONS = (("epoch", "max_steps"), ("rpn_positive_iou", "rpn_negative_iou"))


def _get_backbone_options(backbone: str, use_adam: bool | None) -> dict[str, Any]:
    """Return the defaults of `backbone`. `use_adam` is that option's value, or None if the backbone decides it."""
    if backbone == FAST_BACKBONE:
        return DINOV2_OPTIONS
    if not backbone.endswith(FPN_SUFFIX):
        return {}
    if use_adam is None:
        use_adam = backbone not in FPN_SGD_BACKBONES
    options = FPN_OPTIONS | {"use_adam": use_adam} | (FPN_ADAM_OPTIONS if use_adam else FPN_SGD_OPTIONS)
    return options | MOBILE_FPN_OPTIONS if "mobilenet" in backbone else options


def _check_backbone_options(backbone: str, options: Mapping[str, Any]) -> None:
    """Raise `InputError` if one of the resolved `options` has no effect with `backbone`."""
    unused_names = [
        *(() if backbone == "vgg16" else VGG16_ONLY_OPTIONS),
        *(() if backbone.endswith(FPN_SUFFIX) else FPN_ONLY_OPTIONS),
    ]
    for name in unused_names:
        if name in options and options[name] != getattr(TrainConfig, name):
            supported_backbones = "vgg16" if name in VGG16_ONLY_OPTIONS else f"the {FPN_SUFFIX} backbones"
            raise InputError(
                f"--{name} has no effect with --backbone={backbone}; it is an option of {supported_backbones}"
            )
    if options.get("roi_align_pool") == "mean" and not (options["roi_align"] or backbone.endswith(FPN_SUFFIX)):
        raise InputError("--roi_align_pool=mean has no effect without --roi_align")
    if backbone != "vgg16" and options.get("caffe_pretrain"):
        raise InputError(f"--caffe_pretrain has no effect with --backbone={backbone}; it is an option of vgg16")


def _get_interval_options(step_count: int, image_count: int, explicit: Mapping[str, Any]) -> dict[str, Any]:
    """Return intervals for `image_count` images: evaluation is after `step_count` of them, or with each save."""
    save_epochs = math.ceil(MIN_IMAGES_BETWEEN_SAVES / max(1, image_count))
    epoch_count = math.ceil(step_count / max(1, image_count))
    return {"save_epochs": save_epochs, "eval_every": save_epochs if explicit.get("val_split") else epoch_count}


def _get_fast_options(backbone: str, image_count: int, explicit: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options of `--recipe=fast`. The arguments are those of `_get_recipe_options`."""
    if backbone != FAST_BACKBONE:
        raise InputError(f"--recipe=fast needs the backbone {FAST_BACKBONE}, not {backbone}; pass --recipe=modern")
    options = FAST_RECIPE | (
        FAST_SMALL_DATASET_OPTIONS if image_count < SMALL_DATASET_SIZE else FAST_LARGE_DATASET_OPTIONS
    )
    step_count = max(FAST_MIN_STEPS, FAST_EPOCHS * image_count)
    return options | {"max_steps": step_count} | _get_interval_options(step_count, image_count, explicit)


def _get_modern_options(backbone: str, image_count: int, explicit: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options of `--recipe=modern`. The arguments are those of `_get_recipe_options`."""
    if all(name in explicit and explicit[name] == getattr(TrainConfig, name) for name in MODERN_RECIPE):
        raise InputError(
            "--recipe=modern has no effect, because each of its options is explicitly set to the paper's value. "
            "To copy a config, use dataclasses.replace, not asdict"
        )
    options: dict[str, Any] = dict(MODERN_RECIPE)
    if image_count < SMALL_DATASET_SIZE:
        options |= MODERN_SMALL_DATASET_OPTIONS
        del options["epoch"]
        options["max_steps"] = max(options["max_steps"], MIN_SMALL_DATASET_EPOCHS * image_count)
        options |= _get_interval_options(options["max_steps"], image_count, explicit)
    is_fpn = backbone.endswith(FPN_SUFFIX)
    if backbone != "vgg16":
        options.pop("frozen_convs", None)
    if is_fpn:
        del options["anchor_scales"]  # The pyramid's levels cover the same sizes.
        options |= MODERN_FPN_SMALL_DATASET_OPTIONS if image_count < SMALL_DATASET_SIZE else {}
    if explicit.get("use_adam", options.get("use_adam")):
        options |= MODERN_ADAM_OPTIONS | (MODERN_FPN_ADAM_OPTIONS if is_fpn else {})
        if "lr" in explicit and "use_adam" not in explicit:
            logger.warning(f"--lr={explicit['lr']:g} applies to Adam, for which the recipe has {options['lr']:g}")
    return options


def _get_recipe_options(recipe: str, backbone: str, image_count: int, explicit: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options of `recipe` for `backbone` and `image_count` training images, given the `explicit` ones."""
    if recipe == "paper":
        return {}
    get_options = _get_fast_options if recipe == "fast" else _get_modern_options
    options = get_options(backbone, image_count, explicit)
    for pair in COUPLED_OPTIONS:
        if any(explicit.get(name) for name in pair):
            options = {name: value for name, value in options.items() if name not in pair}
    return options


def remove_superseded_options(inherited: Mapping[str, Any], explicit: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options `inherited` from a run or a file, without those that a changed `explicit` one supersedes."""
    changed_names = {name for name, value in explicit.items() if value != inherited.get(name)}
    superseded_names = set()
    if changed_names & {"epoch", "max_steps"}:  # A new length replaces the old one, in either unit.
        superseded_names |= {"epoch", "max_steps"}
    if "schedule" in changed_names and explicit["schedule"] == "cosine":  # It has no step decay.
        superseded_names |= {"lr_decay", "lr_drop_epoch"}
    return {name: value for name, value in inherited.items() if name not in superseded_names}


def resolve_config[Config: Options](
    config: Config,
    *,
    run_options: Mapping[str, Any] | None = None,
    image_count: int | None = None,
    model_config: ModelConfig | None = None,
) -> Config:
    """Return `config` with each option from the first source that has it, in the order of the arguments.

    Args:
        config: its explicit options come first. The defaults of its backbone, and then its own, come last.
        run_options: the stored options of the run to resume. They include its recipe's.
        image_count: the number of training images, or of tiles. It selects the options of `config.recipe`.
        model_config: the options of an existing model: the checkpoint's of `--load_path`, or the caller's own.
    """
    explicit = config.get_explicit_options()
    if run_options:
        return config.with_defaults(remove_superseded_options(TrainConfig(**run_options).to_dict(), explicit))

    known_names = config.to_dict().keys()
    default_backbone = FAST_BACKBONE if explicit.get("recipe") == "fast" else ModelConfig.backbone
    backbone = explicit.get("backbone", model_config.backbone if model_config else default_backbone)
    if model_config and explicit.get("load_path") and backbone != model_config.backbone:
        raise InputError(
            f"--backbone={backbone} conflicts with --load_path={explicit['load_path']}, "
            f"whose backbone is {model_config.backbone}"
        )
    recipe_options = {}
    if image_count is not None:
        recipe = config.to_dict()["recipe"]
        overridden_names = {*explicit, *(CHECKPOINT_BOUND_OPTIONS if explicit.get("load_path") else ())}
        for name, value in _get_recipe_options(recipe, backbone, image_count, explicit).items():
            if name in known_names and name not in overridden_names:
                recipe_options[name] = value
        if recipe_options:
            flags = " ".join(format_option(name, value) for name, value in recipe_options.items())
            noun = "samples" if explicit.get("tile_size", model_config and model_config.tile_size) else "images"
            logger.info(f"For {image_count:,} {noun}, --recipe={recipe} sets {flags}")

    model_options = model_config.to_dict(ModelConfig) if model_config else {}
    backbone_options = _get_backbone_options(backbone, (recipe_options | explicit).get("use_adam"))
    defaults = backbone_options | model_options | recipe_options
    config = config.with_defaults({name: value for name, value in defaults.items() if name in known_names})
    _check_backbone_options(backbone, config.to_dict())
    return config
