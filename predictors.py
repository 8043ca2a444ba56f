"""The two inference implementations of `Detector`: a PyTorch model, and an exported model in onnxruntime."""

import os
from collections import defaultdict
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from .config import DetectorConfig, InferenceConfig
from .data.annotation import Annotation
from .data.collate import CPU, collate_images, get_padded_size
from .data.image_files import EncodedImage
from .data.images import ImageSource
from .data.large_images import subsample_large_image
from .data.samples import InputImage, prepare_image, prepare_tile, read_pixels
from .data.tiles import get_tile_windows
from .data.trained_images import TrainedImages
from .data.transforms import Size, resize_boxes
from .data.video_sources import VideoFrame
from .data.workers import map_in_workers, resolve_worker_count
from .model.faster_rcnn import FasterRCNN, FasterRCNNOutput
from .model.postprocessing import Detections
from .model.tile_merging import merge_tile_detections
from .options import InputError
from .utils.checkpoint.loading import check_classes
from .utils.devices import Runtime, handle_out_of_memory
from .utils.export.session import ONNXSession
from .utils.feature_cache import FeatureCache
from .utils.predictions import Prediction
from .utils.scoped_state import eval_mode

LOOKAHEAD_BATCHES = 16  # Images of equal size are grouped within this many batches.
OUT_OF_MEMORY_ADVICE = "Lower --batch_size, or --min_size and --max_size, or --tile_size."

type PredictionStream = Generator[Prediction | InputError]
type SingleImage = ImageSource | Annotation | EncodedImage | VideoFrame | InputError


class _LoadedImage(NamedTuple):
    image: InputImage  # the whole image
    pixels_to_tile: np.ndarray | None  # at full resolution, if `tile_size` is set
    source_fields: dict[str, Any]  # the fields of `Prediction` that describe the source


def _get_source_fields(source: SingleImage, pixels: np.ndarray) -> dict[str, Any]:
    """Return the fields of `Prediction` that describe `source`. They hold its `pixels` only if no file has them."""
    match source:
        case VideoFrame():
            return {"source": source.source_name, "frame": source.index, "time": source.time, "image": pixels}
        case EncodedImage():
            return {"source": source.name, "image": pixels}
        case Annotation():
            return {"source": str(source.image_path)}
        case str() | os.PathLike():
            return {"source": os.fspath(source), "image": Path(source).expanduser().absolute()}
    return {"image": pixels}


class Predictor:
    """Reads, batches and tiles images. A subclass runs the network."""

    class_names: tuple[str, ...]
    device = CPU
    min_score_thresh = 0.0

    @property
    def batch_size(self) -> int:
        """The number of images or tiles in one forward pass."""
        return 1

    @property
    def config(self) -> InferenceConfig:
        """The options of inference."""
        raise NotImplementedError

    @property
    def trained_images(self) -> TrainedImages:
        """The images that the model was trained on."""
        raise NotImplementedError

    def prepare_image(self, pixels: np.ndarray) -> InputImage:
        """Return the input for a whole image, from its `pixels` (height, width, 3)."""
        raise NotImplementedError

    def prepare_tile(self, pixels: np.ndarray) -> InputImage:
        """Return the input for a tile, which is not resized, from its `pixels` (height, width, 3)."""
        raise NotImplementedError

    def detect_batch(self, images: Sequence[InputImage], score_thresh: float) -> list[Detections]:
        """Return the detections above `score_thresh` in each of `images`, on the CPU."""
        raise NotImplementedError

    def get_padded_size(self, image: InputImage) -> Size:
        """Return the size of a batch that has only `image`."""
        return image.size

    def predict_batch(self, images: Sequence[InputImage], score_thresh: float) -> list[Prediction]:
        """Return the result of `detect_batch` for `images` and `score_thresh` as predictions."""
        batch_detections = self.detect_batch(images, score_thresh)
        return [self._make_prediction(*pair) for pair in zip(batch_detections, images, strict=True)]

    def stream_predictions(
        self, sources: Iterable[SingleImage], score_thresh: float, worker_count: int | None, lookahead_count: int = 0
    ) -> PredictionStream:
        """Yield the result for each of `sources`, in order.

        Args:
            sources: the images. An `InputError` among them is yielded at its position.
            score_thresh: keep detections whose score exceeds this.
            worker_count: threads that prefetch images, or None for the device's default.
            lookahead_count: the number of images that are read before any is predicted, or 0 for the default.
        """
        worker_count = resolve_worker_count(worker_count, self.device)
        lookahead_count = lookahead_count or (1 if self.batch_size == 1 else self.batch_size * LOOKAHEAD_BATCHES)
        if self.config.tile_size:  # An image can take gigabytes, and its own tiles fill the batches.
            worker_count, lookahead_count = min(worker_count, 1), 1
        with closing(map_in_workers(self._load_image, sources, worker_count)) as images:
            for loaded_images in batched(images, lookahead_count):
                results = self._predict_loaded_images(loaded_images, score_thresh)
                del loaded_images  # Free the pixels before the caller or the next iteration decodes an image.
                yield from results

    def _load_image(self, source: SingleImage) -> _LoadedImage:
        if isinstance(source, InputError):
            raise source
        pixels = source.pixels if isinstance(source, VideoFrame) else read_pixels(source, self.config.contrast)
        pixels_to_tile = pixels if self.config.tile_size else None
        return _LoadedImage(self.prepare_image(pixels), pixels_to_tile, _get_source_fields(source, pixels))

    def _make_prediction(self, detections: Detections, image: InputImage) -> Prediction:
        boxes, class_ids, scores = (tensor.numpy() for tensor in detections)
        labels = [self.class_names[class_id] for class_id in class_ids]
        return Prediction(boxes, labels, scores, class_ids, image.original_size)

    def _predict_loaded_images(
        self, loaded_images: Sequence[_LoadedImage | InputError], score_thresh: float
    ) -> list[Prediction | InputError]:
        """Predict `loaded_images`, in batches of one padded size, so that batching adds no padding."""
        results: dict[int, Prediction | InputError] = {}
        images_by_size = defaultdict(list)
        for index, loaded_image in enumerate(loaded_images):
            if isinstance(loaded_image, InputError):
                results[index] = loaded_image
            elif loaded_image.pixels_to_tile is not None:
                detections = self._detect_in_tiles(loaded_image.pixels_to_tile, loaded_image.image, score_thresh)
                results[index] = replace(
                    self._make_prediction(detections, loaded_image.image), **loaded_image.source_fields
                )
            else:
                images_by_size[self.get_padded_size(loaded_image.image)].append((index, loaded_image))
        for indexed_images in images_by_size.values():
            for batch in batched(indexed_images, self.batch_size):
                predictions = self.predict_batch([loaded_image.image for _, loaded_image in batch], score_thresh)
                for (index, loaded_image), prediction in zip(batch, predictions, strict=True):
                    results[index] = replace(prediction, **loaded_image.source_fields)
        return [results[index] for index in range(len(loaded_images))]

    def _detect_in_tiles(self, pixels: np.ndarray, whole_image: InputImage, score_thresh: float) -> Detections:
        """Return the merged detections above `score_thresh` in the tiles of `pixels` and in `whole_image`."""
        windows = get_tile_windows(whole_image.original_size, self.config.tile_size)
        # A part of an object can score below the threshold, and still complete the object's box.
        part_score_thresh = max(self.min_score_thresh, min(score_thresh, InferenceConfig.score_thresh))
        tile_detections = []
        for batch in batched(windows, self.batch_size):
            tiles = [self.prepare_tile(window.crop_pixels(pixels)) for window in batch]
            tile_detections += self.detect_batch(tiles, part_score_thresh)
        image_detections = self.detect_batch([whole_image], part_score_thresh)[0] if len(windows) > 1 else None
        window_boxes = torch.tensor(windows, dtype=torch.float32)
        detections = merge_tile_detections(tile_detections, window_boxes, image_detections, self.config.nms_thresh)
        return detections.select_rows(detections.scores > score_thresh)


class TorchPredictor(Predictor):
    """Runs a `FasterRCNN` with the device, precision and batch size of a `Runtime`."""

    def __init__(self, model: FasterRCNN, runtime: Runtime, feature_cache: FeatureCache | None = None) -> None:
        """Store `model`, which `runtime.prepare_model` has prepared, and the `feature_cache` of a training run."""
        self.model = model
        self.runtime = runtime
        self.feature_cache = feature_cache
        self.class_names = model.class_names
        self.device = runtime.device

    @property
    def batch_size(self) -> int:
        return self.runtime.batch_size

    @property
    def config(self) -> InferenceConfig:
        return self.model.config

    @property
    def trained_images(self) -> TrainedImages:
        return TrainedImages.from_json(self.model.trained_images)

    def prepare_image(self, pixels: np.ndarray) -> InputImage:
        return prepare_image(pixels, self.config)

    def prepare_tile(self, pixels: np.ndarray) -> InputImage:
        return prepare_tile(pixels)

    def get_padded_size(self, image: InputImage) -> Size:
        return get_padded_size([image], self.runtime.get_size_divisibility(self.model))

    def detect_batch(self, images: Sequence[InputImage], score_thresh: float) -> list[Detections]:
        return [detections.to(CPU) for detections in self.run_model(images, score_thresh).detections]

    def predict_batch(self, images: Sequence[InputImage], score_thresh: float) -> list[Prediction]:
        """Return the detections above `score_thresh` in each of `images`, with its proposals."""
        output = self.run_model(images, score_thresh)
        proposal_boxes = output.proposals.boxes.cpu().numpy()
        valid_mask = output.proposals.valid_mask.cpu().numpy()
        predictions = []
        for index, image in enumerate(images):
            prediction = self._make_prediction(output.detections[index].to(CPU), image)
            proposals = resize_boxes(proposal_boxes[index, valid_mask[index]], image.size, image.original_size)
            predictions.append(replace(prediction, proposals=proposals.astype(np.float32)))
        return predictions

    def run_model(self, images: Sequence[InputImage], score_thresh: float | None) -> FasterRCNNOutput:
        """Return the output of every stage for the batch `images`, with detections above `score_thresh`."""
        with (
            handle_out_of_memory(OUT_OF_MEMORY_ADVICE),
            torch.inference_mode(False),  # The backend keeps tensors between calls, and later updates them in place.
            torch.no_grad(),
            eval_mode(self.model),
            self.runtime.autocast(),
        ):
            if self.feature_cache:
                return self.model(self.feature_cache.collate_images(images), score_thresh)
            batch = collate_images(images, self.runtime.device, self.runtime.get_size_divisibility(self.model))
            return self.model(batch, score_thresh)


class ONNXPredictor(Predictor):
    """Runs a file that `export` wrote: on the CPU, with the options that it was exported with."""

    def __init__(self, config: DetectorConfig) -> None:
        """Open `config.load_path`, and raise `InputError` if another option of `config` would have no effect."""
        self.session = ONNXSession(Path(str(config.load_path)).expanduser())
        self.class_names = self.session.class_names
        self.min_score_thresh = self.session.inference_config.score_thresh
        check_classes(config, self.class_names)
        self._config = self.session.resolve_options(config)

    @property
    def config(self) -> InferenceConfig:
        return self._config

    @property
    def trained_images(self) -> TrainedImages:
        return self.session.trained_images

    def prepare_image(self, pixels: np.ndarray) -> InputImage:
        """Return `pixels` at their own size, since the graph resizes them, unless they are too large for float32."""
        original_size = pixels.shape[1], pixels.shape[0]
        return prepare_tile(subsample_large_image(pixels))._replace(original_size=original_size)

    def prepare_tile(self, pixels: np.ndarray) -> InputImage:
        """Return `pixels`, padded to the square that the graph does not resize."""
        side = min(self.config.min_size, self.config.max_size)
        height, width, _ = pixels.shape
        return prepare_tile(np.pad(pixels, ((0, side - height), (0, side - width), (0, 0))))

    def detect_batch(self, images: Sequence[InputImage], score_thresh: float) -> list[Detections]:
        self.session.validate_score_thresh(score_thresh)
        results = []
        for image in images:
            boxes, labels, scores = self.session.detect_objects(image.pixels.numpy())
            boxes = resize_boxes(boxes, image.size, image.original_size).astype(np.float32)
            detections = Detections(*map(torch.from_numpy, (boxes, labels, scores)))
            # NMS is greedy, so filtering after it gives the same result.
            results.append(detections.select_rows(detections.scores > score_thresh))
        return results
