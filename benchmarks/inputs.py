"""The benchmarks' images, datasets and weights. Nothing is downloaded."""

import contextlib
import io
import json
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import av
import numpy as np
import skimage.data
import torch
import torch.nn.functional as F
from PIL import Image
from torchvision.ops import FrozenBatchNorm2d
from torchvision_runner import BoxList, build_fpn_model, convert_state_dict

import frcnn
from frcnn import Detector, ExportConfig, TrainConfig
from frcnn.config import TORCHVISION_NORMALIZATION, ModelConfig, resolve_config
from frcnn.data.classes import VOC_CLASSES
from frcnn.data.collate import collate_images
from frcnn.data.samples import prepare_image
from frcnn.data.transforms import Size
from frcnn.model.backbones.vgg16 import CONV_NAMES
from frcnn.utils.checkpoint.format import Checkpoint
from frcnn.utils.checkpoint.torchvision_format import convert_torchvision_checkpoint
from frcnn.utils.checkpoint.transfer import adapt_checkpoint

FRCNN_WEIGHTS_NAME = "frcnn.pt"
ONNX_MODEL_NAME = "frcnn.onnx"
TORCHVISION_WEIGHTS_NAME = "torchvision.pt"
VOC_SUBDIRECTORY = "VOCdevkit/VOC2007"

DEFAULT_IMAGE_SIZE = (500, 375)  # VOC's most frequent size, which is resized to 800 x 600
DATASET_IMAGE_SIZES = (DEFAULT_IMAGE_SIZE, (500, 333), (375, 500))
SKIMAGE_NAMES = ("astronaut", "coffee", "chelsea", "rocket")
NORMALIZED_GT_BOXES = [[0.1, 0.2, 0.5, 0.9], [0.55, 0.1, 0.9, 0.6]]  # in fractions of the width and height
# The approximate fraction of non-zero outputs in ImageNet VGG16's layers on photographs. The fast kernels skip zeros.
ACTIVATION_DENSITIES = (0.61, 0.48, 0.53, 0.31, 0.37, 0.32, 0.15, 0.21, 0.17, 0.09, 0.19, 0.16, 0.06)
CALIBRATION_SIZE = 320


def load_image(index: int, size: Size) -> Image.Image:
    """Return one of scikit-image's photographs, selected by `index` and resized to `size`."""
    load_pixels = getattr(skimage.data, SKIMAGE_NAMES[index % len(SKIMAGE_NAMES)])
    return Image.fromarray(load_pixels()).resize(size)


def get_image_paths(directory: Path, image_count: int) -> list[str]:
    return [str(directory / f"{index}.jpg") for index in range(image_count)]


def write_images(directory: Path, image_count: int, size: Size) -> list[str]:
    """Write `image_count` JPEG files of `size` to `directory`, and return their paths."""
    image_paths = get_image_paths(directory, image_count)
    for index, path in enumerate(image_paths):
        load_image(index, size).save(path)
    return image_paths


def write_video(directory: Path, frame_count: int, size: Size) -> str:
    """Write an H.264 video of `frame_count` photographs of `size` to `directory`, and return its path."""
    path = directory / "video.mp4"
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", 25)
        stream.cctx.width, stream.cctx.height = size
        for index in range(frame_count):
            container.mux(stream.encode(av.VideoFrame.from_image(load_image(index, size))))
        container.mux(stream.encode())
    return str(path)


def make_gt_boxes(size: Size) -> BoxList:
    """Return `NORMALIZED_GT_BOXES` in the pixels of an image of `size`."""
    width, height = size
    return (np.array(NORMALIZED_GT_BOXES) * [width, height, width, height]).round().tolist()


def _calibrate_conv(conv: torch.nn.Conv2d, inputs: tuple[torch.Tensor], density: float) -> None:
    """Set `conv` so that its outputs for `inputs` have unit variance, and a fraction `density` of them is positive."""
    outputs = F.conv2d(inputs[0], conv.weight, padding=1)[0].flatten(1)
    output_std = outputs.std()
    conv.weight /= output_std
    conv.bias.copy_(-(outputs / output_std).quantile(1 - density, dim=1))


@torch.no_grad()
def make_random_checkpoint() -> Checkpoint:
    """Return a VOC detector with random weights, whose activations are as sparse as ImageNet VGG16's."""
    checkpoint = Checkpoint(VOC_CLASSES, TORCHVISION_NORMALIZATION, ModelConfig(), {})
    model = checkpoint.build_model()
    for name, density in zip(CONV_NAMES, ACTIVATION_DENSITIES, strict=True):
        model.backbone.get_submodule(name).register_forward_pre_hook(partial(_calibrate_conv, density=density))
    pixels = np.array(load_image(0, (CALIBRATION_SIZE, CALIBRATION_SIZE)))
    image = prepare_image(pixels, ModelConfig(min_size=CALIBRATION_SIZE))
    model.backbone(collate_images([image], torch.device("cpu")))
    model.head.score.bias[0] = 4  # A trained head also classifies most RoIs as background.
    return replace(checkpoint, state_dict=dict(model.state_dict()))


def load_or_make_checkpoint(load_path: str | None) -> Checkpoint:
    """Return the detector in `load_path`, or a random one if that is None."""
    if load_path:
        return Checkpoint.from_model(Detector.load(load_path, device="cpu").model)
    return make_random_checkpoint()


def make_modern_config(image_count: int) -> TrainConfig:
    """Return the options of `--recipe=modern` for a dataset of `image_count` images."""
    return resolve_config(TrainConfig(recipe="modern"), image_count=image_count)


def write_weights(directory: Path, checkpoint: Checkpoint, config: TrainConfig) -> None:
    """Adapt `checkpoint` to `config`. Write it to `directory` for both libraries, with the options.json they read."""
    config = config.with_defaults(checkpoint.model_config.to_dict())
    model_config = ModelConfig(**config.to_dict(ModelConfig))
    checkpoint = adapt_checkpoint(checkpoint, model_config, checkpoint.class_names, seed=0)
    checkpoint.save(directory / FRCNN_WEIGHTS_NAME)
    torch.save(convert_state_dict(checkpoint.state_dict, config.to_dict()), directory / TORCHVISION_WEIGHTS_NAME)
    (directory / "options.json").write_text(json.dumps(config.to_dict()), "utf-8")


def _calibrate_batch_norm(norm: FrozenBatchNorm2d, inputs: tuple[torch.Tensor]) -> None:
    """Set the statistics of `norm` to those of its `inputs`."""
    norm.running_var, norm.running_mean = torch.var_mean(inputs[0], (0, 2, 3))


@torch.no_grad()
def write_fpn_weights(directory: Path, config: TrainConfig) -> None:
    """Write torchvision's ResNet-50 FPN with random weights, and its conversion, as `write_weights` does."""
    torch.manual_seed(0)
    model = build_fpn_model(config.to_dict())
    for module in model.modules():
        if isinstance(module, FrozenBatchNorm2d):
            module.register_forward_pre_hook(_calibrate_batch_norm)
    pixels = torch.from_numpy(np.array(load_image(0, (CALIBRATION_SIZE, CALIBRATION_SIZE)))).permute(2, 0, 1)
    model.backbone(model.transform.normalize(pixels / 255)[None])
    model.roi_heads.box_predictor.cls_score.bias[0] = 4  # A trained head also classifies most RoIs as background.
    torch.save(model.state_dict(), directory / TORCHVISION_WEIGHTS_NAME)

    checkpoint = convert_torchvision_checkpoint(model.state_dict(), VOC_CLASSES, has_zero_epsilon=False)
    model_config = replace(checkpoint.model_config, min_size=config.min_size, max_size=config.max_size)
    replace(checkpoint, model_config=model_config).save(directory / FRCNN_WEIGHTS_NAME)
    (directory / "options.json").write_text(json.dumps(config.to_dict()), "utf-8")


def export_weights(directory: Path, export_options: dict[str, object]) -> Path:
    """Export frcnn's weights in `directory` with `export_options`, and return the ONNX file's path."""
    config = ExportConfig(load_path=directory / FRCNN_WEIGHTS_NAME, out=directory / ONNX_MODEL_NAME, **export_options)
    with contextlib.redirect_stdout(io.StringIO()):  # The table of results is printed to stdout.
        return frcnn.export(config)


def _format_voc_annotation(gt_boxes: BoxList) -> str:
    objects = ""
    for x1, y1, x2, y2 in gt_boxes:
        corners = f"<xmin>{x1}</xmin><ymin>{y1}</ymin><xmax>{x2}</xmax><ymax>{y2}</ymax>"
        objects += f"<object><name>cat</name><bndbox>{corners}</bndbox></object>"
    return f"<annotation>{objects}</annotation>"


def write_voc_dataset(directory: Path, image_count: int, source_directory: str | None) -> None:
    """Write a VOC2007 dataset whose trainval and test splits have the same `image_count` images.

    Args:
        directory: receives `VOC_SUBDIRECTORY`.
        image_count: the number of images.
        source_directory: a VOC dataset whose first test images are copied; or None for scikit-image's photographs.
    """
    root = directory / VOC_SUBDIRECTORY
    for name in ("Annotations", "JPEGImages", "ImageSets/Main"):
        (root / name).mkdir(parents=True)
    if source_directory:
        image_ids = Path(source_directory, "ImageSets/Main/test.txt").read_text("utf-8").split()[:image_count]
        for image_id in image_ids:
            for relative_path in (f"JPEGImages/{image_id}.jpg", f"Annotations/{image_id}.xml"):
                shutil.copyfile(Path(source_directory, relative_path), root / relative_path)
    else:
        image_ids = [f"{index:06}" for index in range(image_count)]
        for index, image_id in enumerate(image_ids):
            size = DATASET_IMAGE_SIZES[index % len(DATASET_IMAGE_SIZES)]
            load_image(index, size).save(root / f"JPEGImages/{image_id}.jpg")
            (root / f"Annotations/{image_id}.xml").write_text(_format_voc_annotation(make_gt_boxes(size)), "utf-8")
    for split in ("trainval", "test"):
        (root / f"ImageSets/Main/{split}.txt").write_text("\n".join(image_ids) + "\n", "utf-8")
