"""`Prediction`: the detections in one image, as the Python API returns them."""

import math
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ..data.images import ImageSource, read_image
from ..options import InputError
from .drawing import JPEG_OPTIONS, draw_boxes, encode_jpeg, make_class_overlays
from .files import open_atomic

NOTEBOOK_LONG_SIDE = 900  # pixels


@dataclass(frozen=True, eq=False, repr=False)
class Prediction:
    """The N detections in one image, in descending order of score.

    It is a sequence of its detections: `len` and the truth value count them, and an index, a slice or a mask selects a
    `Prediction` with some of them.

    Attributes:
        boxes: (N, 4) float array of x1, y1, x2, y2, in pixels of the original image after its EXIF orientation
            is applied.
        labels: list of N class names. In torchvision, `labels` are class indices; here those are `class_ids`.
        scores: (N,) float array of confidence scores in [0, 1].
        class_ids: (N,) integer array of zero-based indices into `Detector.classes`, which has no background class.
        image_size: the width and height of the image.
        source: the path, URL or camera, or None for an image in memory.
        frame: the index of a video's frame, from 0.
        time: the seconds from a video's first frame to this one.
        image: what `plot` and `crop` read: the path of an image file, or else the pixels (height, width, 3).
        proposals: (R, 4) the RPN's boxes, in the same pixels as `boxes`. None with tiles, and for an exported model.
    """

    boxes: np.ndarray
    labels: list[str]
    scores: np.ndarray
    class_ids: np.ndarray
    image_size: tuple[int, int] | None = None
    source: str | None = None
    frame: int | None = None
    time: float | None = None
    image: Path | np.ndarray | None = None
    proposals: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, index: Any) -> "Prediction":
        """Return the detections at `index`: an integer, a slice, N booleans, or a sequence of integers."""
        if isinstance(index, bool):  # `labels` is a list, so `labels == "cat"` is not a mask.
            raise InputError(f"the index is {index}, expected one boolean per box; for a class, call filter_classes")
        row_indices = np.atleast_1d(np.arange(len(self))[index])
        return replace(
            self,
            boxes=self.boxes[row_indices],
            labels=[self.labels[row_index] for row_index in row_indices],
            scores=self.scores[row_indices],
            class_ids=self.class_ids[row_indices],
        )

    def filter_classes(self, *class_names: str) -> "Prediction":
        """Return the detections whose label is one of `class_names`."""
        return self[[index for index, label in enumerate(self.labels) if label in class_names]]

    def __iter__(self) -> Iterator["Prediction"]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        counts = ", ".join(f"{count} {label}" for label, count in Counter(self.labels).most_common())
        source = f" in {self.source}" if self.source else ""
        frame = "" if self.frame is None else f", frame {self.frame}"
        return f"<Prediction: {counts or 'no detections'}{source}{frame}>"

    def _repr_jpeg_(self) -> bytes | None:
        """Return the image that a notebook shows."""
        if self.image is None:
            return None
        return encode_jpeg(self.plot(long_side=min(NOTEBOOK_LONG_SIDE, max(self.image_size or (NOTEBOOK_LONG_SIDE,)))))

    def read_pixels(self, image: ImageSource | None = None) -> np.ndarray:
        """Return `image`, by default the one that the detector received, as (height, width, 3) RGB in 0..255."""
        if image is None and isinstance(self.image, np.ndarray):
            return self.image
        image = self.image if image is None else image
        if image is None:
            raise InputError("this result has no image: pass one as image=, or take the result from Detector.stream")
        pixels = read_image(image)
        size = pixels.shape[1], pixels.shape[0]
        if size != (self.image_size or size):
            raise InputError(f"{self.source or 'image='}: its size is {size}, but the boxes are for {self.image_size}")
        return pixels

    def plot(self, image: ImageSource | None = None, long_side: int | None = None) -> Image.Image:
        """Return a copy of the image, or of `image`, with the boxes. `long_side` resizes it, in pixels."""
        class_ids = self.class_ids.tolist()
        class_names = dict(zip(class_ids, self.labels, strict=True))
        overlays = make_class_overlays(self.boxes, class_ids, class_names, self.scores.tolist())
        return draw_boxes(self.read_pixels(image), overlays, long_side, scale_to_boxes=self.frame is None)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the result of `plot` to `path`, in the format of its suffix, and return the path."""
        path = Path(path).expanduser()
        image_format = Image.registered_extensions().get(path.suffix.lower())
        if image_format not in Image.SAVE:
            raise InputError(f"{path}: expected the suffix of an image format, such as .jpg or .png")
        if isinstance(self.image, Path) and path.exists() and path.samefile(self.image):
            raise InputError(f"{path}: it is the input image, which would be overwritten; choose another path")
        annotated_image = self.plot()
        path.parent.mkdir(parents=True, exist_ok=True)
        with open_atomic(path) as file:
            annotated_image.save(file, image_format, **JPEG_OPTIONS if image_format == "JPEG" else {})
        return path

    def crop(self, image: ImageSource | None = None) -> list[Image.Image]:
        """Return the pixels of each box, from the image or from `image`. A crop has at least one pixel."""
        pixels = self.read_pixels(image)
        height, width, _ = pixels.shape
        crops = []
        for x1, y1, x2, y2 in self.boxes.clip(min=0).tolist():
            left, top = min(math.floor(x1), width - 1), min(math.floor(y1), height - 1)
            right, bottom = max(math.ceil(x2), left + 1), max(math.ceil(y2), top + 1)
            crops.append(Image.fromarray(pixels[top:bottom, left:right].astype(np.uint8)))
        return crops

    def to_records(self) -> list[dict[str, Any]]:
        """Return one dict of Python values for each detection, as `pandas.DataFrame` and `json.dumps` accept them."""
        origin: dict[str, Any] = {"image": self.source}
        if self.frame is not None:
            origin |= {"frame": self.frame, "time": self.time}
        rows = zip(self.labels, self.class_ids.tolist(), self.scores.tolist(), self.boxes.tolist(), strict=True)
        return [
            origin | {"label": label, "class_id": class_id, "score": score, "x1": x1, "y1": y1, "x2": x2, "y2": y2}
            for label, class_id, score, (x1, y1, x2, y2) in rows
        ]
