"""The `explain` command: a page that shows every stage of one forward pass, with the model's own tensors."""

import logging
import math
from pathlib import Path

import torch

from ...config import ExplainConfig, InferenceConfig, ModelConfig, TrainConfig
from ...data.annotation import Annotation, ValidationReport
from ...data.classes import get_class_indices
from ...data.collate import CPU, collate_ground_truth, collate_images
from ...data.image_files import EncodedImage
from ...data.readers.records import ImageRecord
from ...data.readers.voc import read_xml
from ...data.samples import InputImage, make_training_sample, prepare_image, prepare_tile, read_pixels
from ...data.tiles import crop_annotation, get_tile_windows
from ...data.urls import HTTP_SCHEMES, download_image, get_url_scheme, redact_url
from ...data.validation import read_annotations
from ...model.backbones.base import get_backbone_class
from ...model.faster_rcnn import FasterRCNN
from ...model.structures import GroundTruth
from ...options import InputError
from ..checkpoint.pretrained import find_cached_weights, load_pretrained_backbone
from ..outputs import open_output
from . import explain_stages
from .explain_drawing import MAX_DRAWN_BOXES, convert_to_pil_image
from .explain_stages import ExplainContext, TemplateVariables
from .rendering import write_html

logger = logging.getLogger(__name__)


def _build_untrained_model(config: ExplainConfig) -> tuple[FasterRCNN, bool]:
    """Return a model with the options of `config`, and whether its backbone is pretrained. Nothing is downloaded."""
    geometry = config.geometry or ModelConfig.geometry
    model_config = ModelConfig(**config.get_explicit_options(InferenceConfig), geometry=geometry)
    model = FasterRCNN(model_config, class_names=("object",))
    pretrained = get_backbone_class(model_config.backbone).pretrained
    weights_path = find_cached_weights(pretrained.hub_id) if pretrained and pretrained.hub_id else None
    if weights_path is not None:
        checkpoint = load_pretrained_backbone(TrainConfig(pretrained_path=str(weights_path)), model.class_names)
        model.load_weights(checkpoint.state_dict)
    return model.init_weights().eval(), weights_path is not None


def _find_image(argument: str) -> Path | EncodedImage:
    """Return the path `argument`, or the downloaded image if it is a URL."""
    if get_url_scheme(argument) not in HTTP_SCHEMES:
        return Path(argument)
    if image := download_image(argument):
        return image
    raise InputError(f"{redact_url(argument)}: it is a video, expected an image")


def _read_annotation(annotation_path: Path, image_path: Path) -> Annotation:
    """Read the VOC XML file `annotation_path`, and validate it against the image at `image_path`."""
    record = ImageRecord(image_path.stem, annotation_path, [image_path], lambda: read_xml(annotation_path))
    report = ValidationReport()
    annotations = read_annotations([record], "headers", report)
    report.log_and_raise()
    return annotations[record]


def _make_ground_truth(annotation: Annotation, image: InputImage, class_names: tuple[str, ...]) -> GroundTruth:
    """Return the objects of `annotation` that training on `class_names` would use, resized like `image`."""
    annotation = annotation.filter_classes(class_names).filter_trainable()
    labels = get_class_indices(annotation.class_names, class_names)
    sample = make_training_sample(annotation.id, image, annotation.boxes, labels)
    return collate_ground_truth([sample], CPU)


def _describe_stages(
    context: ExplainContext, is_trained: bool, score_thresh: float, gt: GroundTruth | None
) -> dict[str, TemplateVariables]:
    """Run the model, and return the template variables of the stages by name.

    Args:
        context: the model and its input.
        is_trained: whether to include stages 4 to 9, which need trained weights.
        score_thresh: the threshold of the final detections.
        gt: the image's objects, or None to omit stage 9.
    """
    model = context.model
    candidate_score_thresh = min(model.config.score_thresh, score_thresh)
    if is_trained:
        output = model(context.images, candidate_score_thresh)
        features, rpn = output.features, output.rpn
    else:
        features = model.backbone(context.images)
        rpn = model.rpn(features)

    stages = {
        "backbone": explain_stages.describe_backbone(context),
        "cell_anchors": explain_stages.describe_cell_anchors(context),
        "anchor_grid": explain_stages.describe_anchor_grid(context, features, rpn),
    }
    if not is_trained:
        return stages
    stages["objectness"] = explain_stages.describe_objectness(context, output)
    stages["regression"] = explain_stages.describe_regression(context, output)
    stages["proposals"] = explain_stages.describe_proposals(context, output)
    stages["pooling"] = explain_stages.describe_pooling(context, output)
    stages["detections"] = explain_stages.describe_detections(context, output, candidate_score_thresh, score_thresh)
    if gt is not None:
        stages["targets"] = explain_stages.describe_targets(context, rpn, gt)
    return stages


@torch.no_grad()
def write_explanation(image_argument: str, config: ExplainConfig, model: FasterRCNN | None) -> None:
    """Write the page to index.html in the output directory.

    Args:
        image_argument: the path or URL of the input image.
        config: the command's options.
        model: a trained model on the CPU, in evaluation mode. With None, the page has only stages 1 to 3.
    """
    if model is not None and config.geometry not in (None, model.config.geometry):
        raise InputError(f"--geometry={config.geometry}: the checkpoint was trained with {model.config.geometry}")
    source = _find_image(image_argument)
    annotation = None
    if config.annotation:
        if not isinstance(source, Path):
            raise InputError(f"--annotation needs an image file; download {source} first")
        annotation = _read_annotation(Path(config.annotation), source)
    is_trained = model is not None
    has_pretrained_backbone = False
    if model is None:
        model, has_pretrained_backbone = _build_untrained_model(config)

    pixels = read_pixels(annotation or source, model.config.contrast)
    image_name = source.name
    if model.config.tile_size:  # The page shows one forward pass, so it shows the tile nearest to the center.
        size = pixels.shape[1], pixels.shape[0]
        windows = get_tile_windows(size, model.config.tile_size)
        window = min(windows, key=lambda window: math.dist((window.x1 + window.x2, window.y1 + window.y2), size))
        image = prepare_tile(window.crop_pixels(pixels))
        annotation = crop_annotation(annotation, window) if annotation else None
        image_name += f", the tile at ({window.x1}, {window.y1})"
    else:
        image = prepare_image(pixels, model.config)
    images = collate_images([image], CPU, model.backbone.size_divisibility)
    gt = _make_ground_truth(annotation, image, model.class_names) if annotation else None
    context = ExplainContext(model, images, convert_to_pil_image(images))
    with open_output("explain", config.out, ["index.html"]) as output:
        write_html(
            output.staging_directory / "index.html",
            "explain.html",
            image_name=image_name,
            config=model.config,
            strides=model.backbone.strides,
            is_trained=is_trained,
            has_pretrained_backbone=has_pretrained_backbone,
            max_drawn_boxes=MAX_DRAWN_BOXES,
            stages=_describe_stages(context, is_trained, config.score_thresh, gt),
        )
        output.commit()
    logger.info(f"Open {output.directory / 'index.html'} in a browser")
