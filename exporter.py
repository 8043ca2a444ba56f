"""`export`: write a trained detector as one ONNX file."""

import logging
from dataclasses import replace
from pathlib import Path

import onnx
import torch

from .config import ExportConfig
from .data.progress import make_progress_bar
from .data.readers.records import ReadOptions
from .data.samples import read_pixels
from .data.split_loading import load_calibration_annotations
from .data.trained_images import TrainedImages
from .model.faster_rcnn import FasterRCNN
from .options import InputError
from .utils.checkpoint.loading import load_inference_model
from .utils.console import log_to_console
from .utils.devices import handle_out_of_memory
from .utils.export.graph import trace_model
from .utils.export.quantization import check_int4_support, quantize_model
from .utils.export.session import make_metadata
from .utils.files import create_output_directory, open_atomic
from .utils.scoped_state import preserve_config
from .utils.training.run_splits import resolve_trained_images

logger = logging.getLogger(__name__)

MAX_PARAMETER_COUNT = 500_000_000  # An ONNX file is limited to 2 GiB, and a parameter takes 4 bytes.


def _check_parameter_count(model: FasterRCNN, config: ExportConfig) -> None:
    """Raise `InputError` if `model`, from `config.load_path`, is too large for an ONNX file."""
    parameter_count = sum(parameter.numel() for parameter in model.parameters())
    if parameter_count > MAX_PARAMETER_COUNT:
        raise InputError(
            f"{config.load_path}: it has {parameter_count:,} parameters, "
            f"and the limit of an ONNX file is {MAX_PARAMETER_COUNT:,}"
        )


@log_to_console()
@torch.inference_mode(False)
def export(config: ExportConfig, model: FasterRCNN | None = None) -> Path:
    """Write a detector as one ONNX file, as `python train.py export` does.

    Args:
        config: the command's options.
        model: for a checkpoint of a modified model, a model with the same modifications. It receives the weights and
            is set to evaluation mode. It keeps its backend and its device.

    Returns:
        The path of the file, `config.out`.
    """
    output_path = Path(config.out).expanduser()
    if output_path.is_dir():
        raise InputError(f"--out={config.out}: it is a directory, expected a file name")

    with handle_out_of_memory("Exporting VGG16 takes up to 7 GB."), preserve_config(model):
        model = load_inference_model(config, model)
        _check_parameter_count(model, config)
        if tile_size := model.config.tile_size:  # The graph resizes its input, so a tile must be of the input size.
            if config.get_explicit_options().get("min_size", tile_size) != tile_size:
                raise InputError(f"--min_size={config.min_size} has no effect with --tile_size={tile_size}")
            model.config = replace(model.config, min_size=tile_size, max_size=max(tile_size, model.config.max_size))
        if config.int4_fc6:
            check_int4_support(model)
        stored_images = TrainedImages.from_json(model.trained_images)
        trained_images = resolve_trained_images(stored_images, str(config.load_path), config)
        annotations = []
        if config.int8:
            options = ReadOptions(classes=model.class_names, split_rule=trained_images.split_rule)
            annotations = load_calibration_annotations(config, config.train_split, config.calibration_images, options)
        create_output_directory(output_path.parent)

        metadata = make_metadata(model.class_names, model.config, trained_images)
        contrast = model.config.contrast
        onnx_model = trace_model(model)
        del model  # Quantization has the peak memory use, and needs only `onnx_model`.
        if config.int8:
            progress_bar = make_progress_bar(annotations, "Calibrating", len(annotations))
            images = (read_pixels(annotation, contrast) for annotation in progress_bar)
            onnx_model = quantize_model(onnx_model, images, config.int4_fc6)
        onnx.helper.set_model_props(onnx_model, metadata)
        with open_atomic(output_path) as file:
            file.write(onnx_model.SerializeToString())

    logger.info(f"Wrote {output_path} ({output_path.stat().st_size / 1e6:.3g} MB)")
    return output_path
