"""`--save_labels`: a dataset directory with a copy of each image, and its detections as annotations."""

import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from ...data.image_files import open_image_file
from ...data.large_images import MAX_PILLOW_PIXELS
from ..drawing import MAX_JPEG_SIDE
from ..files import iterate_numbered_paths
from ..outputs import DATASET_DIRECTORY_NAME
from ..predictions import Prediction
from .file_names import UniqueStems
from .label_formats import LABEL_FORMAT_CLASSES

COPIED_SUFFIXES = (".jpg", ".jpeg", ".png")  # All labeling tools show these.
MIN_BOX_SIDE = 0.1  # pixels. The label files would round a smaller box to an empty one.
JPEG_QUALITY = 95
_IGNORED_STEM_PATTERN = re.compile(r"^\.+|(\.boxes)+$")  # `train` skips hidden files and annotated images.


def _can_copy_file(path: Path) -> bool:
    """Return whether every tool shows the image file `path` as the detector read it. Some ignore its orientation."""
    with open_image_file(path) as file:
        return path.suffix.lower() in COPIED_SUFFIXES and not file.is_high_depth() and file.read_orientation() == 1


def _write_image(prediction: Prediction, stem_path: Path) -> str:
    """Write the image of `prediction` to `stem_path` plus a suffix, and return the file's name."""
    source_path = prediction.image if isinstance(prediction.image, Path) else None
    if source_path and _can_copy_file(source_path):
        name = stem_path.name + source_path.suffix.lower()
        shutil.copyfile(source_path, stem_path.with_name(name))
        return name
    image = Image.fromarray(prediction.read_pixels().astype(np.uint8, copy=False))
    is_lossy_source = source_path is None or source_path.suffix.lower() in (".jpg", ".jpeg")
    is_large = image.width * image.height > MAX_PILLOW_PIXELS  # Its PNG could exceed the file size limit.
    if (is_lossy_source or is_large) and max(image.size) <= MAX_JPEG_SIDE:
        name = f"{stem_path.name}.jpg"
        image.save(stem_path.with_name(name), quality=JPEG_QUALITY, subsampling=0)
    else:
        name = f"{stem_path.name}.png"
        image.save(stem_path.with_name(name), compress_level=1)
    return name


class LabeledDatasetWriter:
    """Builds the dataset in a staging directory, until `move_to_output_directory`."""

    def __init__(self, staging_directory: Path, format_name: str, class_names: Sequence[str]) -> None:
        """Prepare a dataset of `class_names` below `staging_directory`, in the format `format_name`."""
        self._root = staging_directory / DATASET_DIRECTORY_NAME
        self._format = LABEL_FORMAT_CLASSES[format_name](self._root, class_names)
        self._image_directory = self._root / self._format.image_directory_name
        self._image_directory.mkdir(parents=True)
        self._stems = UniqueStems(reserved_stems=["classes"])  # YOLO's labels/classes.txt is not an annotation.

    def write_sample(self, stem: str, prediction: Prediction) -> None:
        """Add the image of `prediction` and its boxes, with a file name that starts with `stem`."""
        if prediction.frame is not None:
            stem = f"{stem}_{prediction.frame:06}"
        stem = self._stems.allocate_stem(_IGNORED_STEM_PATTERN.sub("", stem))
        image_name = _write_image(prediction, self._image_directory / stem)
        box_sides = prediction.boxes[:, 2:] - prediction.boxes[:, :2]
        self._format.write_annotation(image_name, prediction[(box_sides >= MIN_BOX_SIDE).all(1)])

    def move_to_output_directory(self, output_directory: Path) -> Path:
        """Move the dataset into `output_directory`, and return its path.

        An earlier dataset may have been corrected since, so it is never replaced: the name gets a number.
        """
        self._format.write_metadata()
        paths = iterate_numbered_paths(output_directory / DATASET_DIRECTORY_NAME)
        return self._root.rename(next(path for path in paths if not os.path.lexists(path)))
