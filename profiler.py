"""`profile`: the parameters, multiply-accumulate operations and latency of each stage of a detector."""

import logging
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

import numpy as np
import skimage.data
import torch
from PIL import Image
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from .config import ProfileConfig
from .data.collate import collate_images
from .data.images import read_image
from .data.samples import InputImage, prepare_image, prepare_tile
from .model.backends.base import Backend
from .model.faster_rcnn import FasterRCNN
from .model.postprocessing import Detections, decode_predictions
from .model.proposals import generate_proposals
from .options import InputError
from .predictors import OUT_OF_MEMORY_ADVICE, TorchPredictor
from .utils.checkpoint.loading import load_inference_model
from .utils.console import format_table, log_to_console
from .utils.devices import Runtime, handle_out_of_memory
from .utils.scoped_state import preserve_config

logger = logging.getLogger(__name__)

STAGED_METHODS = ("forward", "predict_boxes")  # `run_stages` has their steps.
WARMUP_COUNT = 3  # The backends cache weights, and capture CUDA graphs, in the first passes.

type StageContext = Callable[[str], AbstractContextManager[None]]  # returns a context for the stage of this name


class StageProfile(NamedTuple):
    """The cost of one stage, or of the whole detector."""

    parameter_count: int
    gmacs: float  # per image: the billions of multiply-accumulates in convolutions and matrix products
    latency_ms: float  # the median for one batch
    images_per_second: float


def run_stages(
    model: FasterRCNN, runtime: Runtime, images: Sequence[InputImage], enter_stage: StageContext
) -> list[Detections]:
    """Return the detections in `images`, as `FasterRCNN.forward` does, with each stage inside `enter_stage`."""
    config = model.config
    with torch.no_grad(), runtime.autocast():
        with enter_stage("preprocessing"):
            batch = collate_images(images, runtime.device, runtime.get_size_divisibility(model))
        with enter_stage("backbone"):
            features = model.compute_features(batch)
        with enter_stage("rpn"):
            rpn = model.rpn(features)
        with enter_stage("proposals"):
            proposals = generate_proposals(rpn, batch, config, config.test_pre_nms, config.test_post_nms, model.backend)
        with enter_stage("head"):
            head = model.head(features, proposals.boxes)
        with enter_stage("postprocessing"):
            predictions = decode_predictions(head, model.head.delta_std, proposals, batch, config.joint_scores)
            _, detections = model.postprocess_detections(predictions, config.score_thresh)
    return detections


def _count_gmacs(model: FasterRCNN, image: InputImage, device: torch.device) -> dict[str, float]:
    """Return the GMACs of each stage for `image` on `device`, with PyTorch's operations in place of the backend's."""
    gmacs = {}

    @contextmanager
    def count_stage(stage_name: str) -> Iterator[None]:
        with FlopCounterMode(display=False) as counter:
            yield
        gmacs[stage_name] = counter.get_total_flops() / 2e9  # A multiply-accumulate is two operations.

    backend = model.backend
    try:
        with sdpa_kernel(SDPBackend.MATH):  # The counter has no formula for the CPU's fused attention.
            run_stages(model.set_backend(Backend()).to(device), Runtime(device, "fp32", "plain"), [image], count_stage)
    finally:
        model.set_backend(backend)
    return gmacs


def _measure_latencies(predictor: TorchPredictor, images: Sequence[InputImage], repeat_count: int) -> dict[str, float]:
    """Return the median milliseconds of each stage and of "total" for the batch `images`, over `repeat_count` passes.

    A stage's time includes waiting for the device. "total" is a separate pass without those waits.
    """
    device = predictor.device
    durations = defaultdict(list)

    @contextmanager
    def time_stage(stage_name: str) -> Iterator[None]:
        start_time = time.perf_counter()
        yield
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        durations[stage_name].append(1000 * (time.perf_counter() - start_time))

    for _ in range(WARMUP_COUNT + repeat_count):
        run_stages(predictor.model, predictor.runtime, images, time_stage)
        with time_stage("total"):
            predictor.detect_batch(images, predictor.config.score_thresh)
    return {stage_name: statistics.median(values[WARMUP_COUNT:]) for stage_name, values in durations.items()}


def _make_input_image(config: ProfileConfig, model: FasterRCNN) -> InputImage:
    """Return `config.image` or a sample photograph, at `config.input_size` or else at the size that `model` uses."""
    if config.image:
        pixels = read_image(config.image, contrast=model.config.contrast)
    else:  # The sparse kernels and NMS take another time on noise.
        pixels = np.array(Image.fromarray(skimage.data.astronaut()).resize((500, 375)))
    tile_size = model.config.tile_size
    if not (config.input_size or tile_size):
        return prepare_image(pixels, model.config)
    return prepare_tile(np.array(Image.fromarray(pixels).resize(config.input_size or (tile_size, tile_size))))


def _count_parameters(module: nn.Module | None) -> int:
    return sum(parameter.numel() for parameter in module.parameters()) if module else 0


def _format_profiles(profiles: dict[str, StageProfile]) -> str:
    rows = [["stage", "parameters", "GMACs", "latency (ms)", "images/s"]]
    for stage_name, (parameter_count, gmacs, latency_ms, images_per_second) in profiles.items():
        cells = f"{parameter_count:,}", f"{gmacs:.2f}", f"{latency_ms:.1f}", f"{images_per_second:,.2f}"
        rows.append([stage_name, *cells])
    return format_table(rows)


@log_to_console()
def profile(config: ProfileConfig, model: FasterRCNN | None = None) -> dict[str, StageProfile]:
    """Measure a detector's inference, as `python train.py profile` does.

    Args:
        config: the command's options.
        model: for a checkpoint of a modified model, a model with the same modifications. It receives the weights.

    Returns:
        The cost of each stage by name, and then that of the whole detector as "total".
    """
    for name in ("min_size", "max_size", "tile_size"):
        if config.input_size and name in config.get_explicit_options():
            raise InputError(f"--{name} has no effect with --input_size")
    if model is not None and any(
        getattr(type(model), name, None) is not getattr(FasterRCNN, name) for name in STAGED_METHODS
    ):
        raise InputError(f"model= overrides {' or '.join(STAGED_METHODS)}, so its stages are unknown")
    runtime = Runtime.from_config(config)
    with preserve_config(model), handle_out_of_memory(f"Lower --input_size. {OUT_OF_MEMORY_ADVICE}"):
        model = load_inference_model(config, model)
        image = _make_input_image(config, model)
        gmacs = _count_gmacs(model, image, runtime.device)
        predictor = TorchPredictor(runtime.prepare_model(model), runtime)
        latencies = _measure_latencies(predictor, [image] * runtime.batch_size, config.repeats)
        proposal_count = model.config.test_post_nms

    gmacs["total"] = sum(gmacs.values())
    modules = {"backbone": model.backbone, "rpn": model.rpn, "head": model.head, "total": model}
    profiles = {
        name: StageProfile(
            _count_parameters(modules.get(name)), gmacs[name], latency, 1000 * config.batch_size / latency
        )
        for name, latency in latencies.items()
    }
    width, height = image.size
    thread_count = f", {torch.get_num_threads()} thread(s)" if runtime.device.type == "cpu" else ""
    logger.info(
        f"{model.config.backbone} at {width} x {height} pixels, with {proposal_count} proposals. "
        f"Latency: the median of {config.repeats} batches of {config.batch_size} on {runtime}{thread_count}."
    )
    logger.info(_format_profiles(profiles))
    return profiles
