"""Finding and opening a detector's checkpoint: frcnn's, the reference's or torchvision's."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from ...config import (
    VOC_DETECTOR_PATH,
    DetectorConfig,
    ExportConfig,
    InferenceConfig,
    ModelConfig,
    WeightsConfig,
    is_onnx_path,
    resolve_config,
)
from ...data.classes import get_class_indices, parse_classes_option
from ...model.faster_rcnn import FasterRCNN
from ...options import InputError
from .coco_weights import WEIGHTS_ENUM_NAMES, download_coco_weights, is_published_v1_file
from .compact import OMITTED_WEIGHTS_KEY, expand_compact_checkpoint
from .format import Checkpoint, get_tensor_shapes
from .reference import convert_reference_checkpoint, is_reference_checkpoint
from .tensor_files import read_tensor_file
from .torchvision_format import convert_torchvision_checkpoint, is_torchvision_checkpoint

RUN_CHECKPOINT_NAMES = ("best.pt", "model.pt", "last.pt")


@contextmanager
def prefix_errors(path: str | Path) -> Iterator[None]:
    """Prefix the message of an `InputError` with the checkpoint's `path`."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def resolve_alias(load_path: str) -> Path:
    """Return the file for "voc", "coco" or "coco_v2", unless a checkpoint or run has that name; else `load_path`."""
    path = Path(load_path).expanduser()
    if path.is_file() or any((path / name).is_file() for name in RUN_CHECKPOINT_NAMES):
        return path
    if load_path == "voc":
        return Path(VOC_DETECTOR_PATH)
    return download_coco_weights(load_path) if load_path in WEIGHTS_ENUM_NAMES else path


def find_checkpoint_file(path: Path) -> Path:
    """Return `path`, or for a run directory its best.pt, or else the newer of model.pt and last.pt."""
    if not path.is_dir():
        return path
    if (path / "best.pt").is_file():
        return path / "best.pt"
    files = [path / name for name in ("model.pt", "last.pt") if (path / name).is_file()]
    if not files:
        raise InputError(f"{path}: the directory has no best.pt, model.pt or last.pt")
    return max(files, key=lambda file: file.stat().st_mtime)


def load_checkpoint(path: str | Path, classes: Sequence[str] = (), caffe_pretrain: bool | None = None) -> Checkpoint:
    """Open `path`: a file, a run directory or an alias such as "voc". The other arguments are options so named."""
    path = resolve_alias(str(path))
    if is_onnx_path(path):
        raise InputError(f"{path}: an exported model supports only `predict` and `eval`; pass the checkpoint")
    path = find_checkpoint_file(path)
    content = read_tensor_file(path)
    class_names = parse_classes_option(classes)
    with prefix_errors(path):
        try:
            if "format" in content:
                checkpoint = Checkpoint.from_content(content)
                if OMITTED_WEIGHTS_KEY in content:
                    checkpoint = expand_compact_checkpoint(checkpoint, content[OMITTED_WEIGHTS_KEY])
            elif is_reference_checkpoint(content):
                checkpoint = convert_reference_checkpoint(content, class_names, caffe_pretrain)
            elif is_torchvision_checkpoint(content):
                checkpoint = convert_torchvision_checkpoint(content, class_names, is_published_v1_file(path))
            else:
                raise InputError(
                    "it is not a checkpoint of frcnn, the reference or torchvision "
                    "(pass backbone weights as --pretrained_path)"
                )
            # Other shapes may differ from the model's, so that a checkpoint can be fine-tuned after a source edit.
            shapes = get_tensor_shapes(checkpoint.state_dict)
            expected_shape = (len(checkpoint.class_names) + 1,)
            if not checkpoint.modified_modules and shapes["head.score.bias"] != expected_shape:
                checkpoint.check_shapes(checkpoint.get_expected_shapes())
        except (KeyError, TypeError, AttributeError, RuntimeError) as error:
            raise InputError(f"the checkpoint is incomplete ({type(error).__name__}: {error})") from None
        if caffe_pretrain is not None and caffe_pretrain != checkpoint.normalization.bgr:
            origin = "was not trained" if caffe_pretrain else "was trained"
            raise InputError(f"it {origin} from Caffe's VGG16, which conflicts with --caffe_pretrain={caffe_pretrain}")
    return checkpoint


def check_classes(config: WeightsConfig, stored_names: Sequence[str]) -> None:
    """Raise `InputError` if `config.classes` is set and differs from the detector's `stored_names`."""
    class_names = parse_classes_option(config.classes)
    if class_names and get_class_indices(class_names, stored_names) != list(range(len(stored_names))):
        raise InputError(f"--classes has no effect: {config.load_path} has the classes {', '.join(stored_names)}")


@torch.inference_mode(False)  # Inference tensors could not be trained or updated in place afterwards.
def load_inference_model(config: DetectorConfig | ExportConfig, model: FasterRCNN | None = None) -> FasterRCNN:
    """Return the model in `config.load_path`, in evaluation mode, with the inference options of `config` applied.

    Args:
        config: the options.
        model: the caller's modified model, which receives the weights; or None to build the unmodified model.
    """
    assert config.load_path is not None
    checkpoint = load_checkpoint(config.load_path, config.classes, config.caffe_pretrain)
    check_classes(config, checkpoint.class_names)
    inference_options = resolve_config(config, model_config=checkpoint.model_config).to_dict(InferenceConfig)
    model_config = ModelConfig(**checkpoint.model_config.to_dict() | inference_options)
    with prefix_errors(config.load_path):
        return replace(checkpoint, model_config=model_config).restore_model(model).eval()
