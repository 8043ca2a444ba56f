"""The format-independent representation of annotations, splits and validation results."""

import hashlib
import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..options import InputError
from .classes import get_class_indices

logger = logging.getLogger(__name__)


class COCOIds(NamedTuple):
    """The ids of a COCO file, with the JSON types that they have there."""

    image_id: int | str
    category_names: dict[int | str, str]  # by category id; all images of a file share this dict


class Window(NamedTuple):
    """A rectangle of whole pixels in an image."""

    x1: int
    y1: int
    x2: int
    y2: int

    @property
    def size(self) -> tuple[int, int]:
        return self.x2 - self.x1, self.y2 - self.y1

    def crop_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """Return a view of this rectangle of `pixels` (height, width, 3)."""
        return pixels[self.y1 : self.y2, self.x1 : self.x2]


@dataclass(frozen=True, slots=True, eq=False)
class Annotation:
    """One image and its N ground-truth objects."""

    id: str
    source: Path  # the annotation file
    image_path: Path | None  # None only when result files are evaluated without the images
    size: tuple[int, int] | None  # (width, height), in the orientation of `boxes`
    apply_exif_orientation: bool  # whether `boxes` refer to the image after its EXIF orientation is applied
    digest: int  # checksum of the image file's content
    boxes: np.ndarray  # (N, 4) float64 x1, y1, x2, y2 in continuous, 0-based pixel coordinates
    class_names: tuple[str, ...]  # (N,)
    difficult: np.ndarray  # (N,) bool
    is_crowd: np.ndarray  # (N,) bool: COCO's crowd regions, which are also `difficult`
    areas: np.ndarray  # (N,) float64 COCO's `area` field, or NaN where there is none
    coco_ids: COCOIds | None = None  # None for other formats
    window: Window | None = None  # For a tile, its position in the image file. `size` and `boxes` are then the tile's.

    def select(self, keep_mask: np.ndarray) -> "Annotation":
        """Return an annotation with only the objects for which the (N,) boolean `keep_mask` is true."""
        if keep_mask.all():
            return self
        class_names = tuple(name for name, keep in zip(self.class_names, keep_mask, strict=True) if keep)
        return replace(
            self,
            boxes=self.boxes[keep_mask],
            class_names=class_names,
            difficult=self.difficult[keep_mask],
            is_crowd=self.is_crowd[keep_mask],
            areas=self.areas[keep_mask],
        )

    def filter_classes(self, classes: Sequence[str]) -> "Annotation":
        """Return an annotation with only the objects whose class is in `classes`."""
        class_indices = np.array(get_class_indices(self.class_names, classes), int)
        return self.select(class_indices >= 0)

    def filter_trainable(self) -> "Annotation":
        """Return an annotation without difficult objects and empty boxes."""
        return self.select(self.nonempty_mask & ~self.difficult)

    @property
    def nonempty_mask(self) -> np.ndarray:
        """The (N,) boolean mask of the boxes that have a positive area inside the image."""
        boxes = self.boxes
        if self.size is not None:
            width, height = self.size
            boxes = boxes.clip(0, (width, height, width, height))
        return (boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1])


def get_object_class_names(annotations: Iterable[Annotation]) -> list[str]:
    """Return the class name of every object in `annotations`, in order and with repetitions."""
    return [name for annotation in annotations for name in annotation.class_names]


@dataclass(frozen=True)
class Split:
    """A named subset of a dataset, such as `trainval` or `test`."""

    name: str
    annotations: list[Annotation]

    def compute_fingerprint(self) -> str:
        """Return a hash of the images, the annotations and their order. It does not depend on the dataset's path."""
        sha256 = hashlib.sha256()
        for annotation in self.annotations:
            # Checkpoints store the hash: changing the order or types of these values stops old runs from resuming.
            values = (
                annotation.id,
                annotation.digest,
                annotation.class_names,
                annotation.boxes.tolist(),
                annotation.difficult.tolist(),
            )
            sha256.update(repr(values).encode())
        return sha256.hexdigest()


@dataclass
class ValidationReport:
    """The messages about a dataset. They are accumulated, so that one run reports all errors."""

    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # automatic decisions, such as the detected format

    def log_and_raise(self) -> None:
        """Log the distinct notes and warnings, then raise one InputError with all errors, if there are any."""
        for note in dict.fromkeys(self.notes):
            logger.info(note)
        for warning in dict.fromkeys(self.warnings):
            logger.warning(warning)
        errors = list(dict.fromkeys(self.errors))
        if len(errors) == 1:
            raise InputError(errors[0])
        if errors:
            raise InputError("\n  ".join([f"{len(errors)} errors in the dataset:", *errors]))
