"""File access for the readers: size-limited reading, directory traversal, and matching of annotations to images."""

import logging
import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from ...options import InputError
from ..image_formats import SUPPORTED_SUFFIXES, UNSUPPORTED_SUFFIXES
from .split_names import find_path_split_word, parse_split_name

logger = logging.getLogger(__name__)

IMAGE_SUFFIXES = (*SUPPORTED_SUFFIXES, *UNSUPPORTED_SUFFIXES)  # An unsupported image is reported, and not skipped.
COMMON_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff")  # those of format 1
VISUALIZATION_SUFFIX = ".boxes.jpg"  # `predict` writes these files, which must not be read as input.
CONTACT_SHEET_NAME = "contact_sheet.jpg"  # `check` writes this file.
MAX_TEXT_BYTES = 32 * 2**20
# These directory names indicate a file's type, so they are not part of an image id.
FILE_TYPE_DIRECTORIES = {"images", "jpegimages", "annotations", "labels"}

# System metadata, VOC's masks, and the output of `check`.
_IGNORED_NAMES = ("__MACOSX", "@eaDir", "SegmentationClass", "SegmentationObject", CONTACT_SHEET_NAME)


def read_bytes(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> bytes:
    """Return the content of `path`. Raise InputError if it is unreadable or larger than `max_bytes`."""
    try:
        if path.stat().st_size > max_bytes:
            raise InputError(f"{path}: it is larger than the limit of {max_bytes // 2**20} MiB")
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def read_text(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> str:
    """Return the content of `path`, decoded as UTF-8 with an optional byte order mark."""
    try:
        return read_bytes(path, max_bytes).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: byte {error.start} is not UTF-8 text; save the file as UTF-8") from None


def read_lines(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> list[str]:
    """Return the stripped lines of `path`, including the empty ones."""
    return [line.strip() for line in read_text(path, max_bytes).splitlines()]


def is_ignored_file(name: str) -> bool:
    """Return whether the file or directory `name` is hidden, system metadata, a mask directory or a visualization."""
    return name.startswith(".") or name.endswith(VISUALIZATION_SUFFIX) or name in _IGNORED_NAMES


def is_supported_image(file: str) -> bool:
    """Return whether `file` has the suffix of an image format that can be decoded."""
    return file.lower().endswith(SUPPORTED_SUFFIXES)


def _is_ultralytics_output(root: Path, directory: Path) -> bool:
    """Return whether `directory` is Ultralytics' output directory of a task, below `root`."""
    return directory.relative_to(root).parts[-2:] in [("runs", task) for task in ("detect", "segment", "obb", "pose")]


def warn_of_unreadable_directory(error: OSError) -> None:
    """Log that the directory of `error`, from `os.walk`, is skipped."""
    logger.warning(f"skipped the directory {error.filename}: {error.strerror}")


def walk_files(root: Path) -> Iterator[str]:
    """Yield the files below `root` as sorted, relative POSIX paths.

    A symlinked directory is visited once. Run directories are skipped, because they contain plots, predictions and the
    demo's data.
    """
    visited_directories: set[str] = set()
    for directory, subdirectories, names in os.walk(root, onerror=warn_of_unreadable_directory, followlinks=True):
        real_path = os.path.realpath(directory)
        is_run_directory = bool(visited_directories) and "config.json" in names and "metrics.jsonl" in names
        if real_path in visited_directories or is_run_directory or _is_ultralytics_output(root, Path(directory)):
            subdirectories.clear()
            continue
        visited_directories.add(real_path)
        subdirectories[:] = sorted(name for name in subdirectories if not is_ignored_file(name))
        prefix = "".join(f"{part}/" for part in Path(directory).relative_to(root).parts)
        yield from (prefix + name for name in sorted(names) if not is_ignored_file(name))


def get_dirname(file: str) -> str:
    """Return the part of the POSIX path `file` before its last slash, or "" if it has none."""
    return file.rpartition("/")[0]


def get_basename(file: str) -> str:
    """Return the last component of the POSIX path `file`."""
    return file.rpartition("/")[2]


def normalize_unicode(text: str) -> str:
    """Return `text` in Unicode NFC, because macOS may store file names in decomposed form."""
    return unicodedata.normalize("NFC", text)


def normalize_path_text(text: str) -> str:
    """Return `text`, a path in an annotation file, in Unicode NFC and with forward slashes."""
    return normalize_unicode(text).replace("\\", "/")


class ImageKey(NamedTuple):
    """Identifies an image: `train/images/a.jpg` and `train/labels/a.txt` both have the key ("train", "a")."""

    split: str | None
    id: str


def get_image_key(file: str) -> ImageKey:
    """Return the key of the image or annotation at the relative POSIX path `file`."""
    *directories, name = normalize_unicode(file).split("/")
    split = None
    id_parts = []
    for directory in directories:
        if split is None and (split := parse_split_name(directory)):
            continue
        if directory.lower() not in FILE_TYPE_DIRECTORIES:
            id_parts.append(directory)
    stem = name.rpartition(".")[0] or name
    if stem.lower().endswith(IMAGE_SUFFIXES) and not name.lower().endswith(IMAGE_SUFFIXES):  # such as a.jpg.xml
        stem = stem.rpartition(".")[0]
    return ImageKey(split, "/".join([*id_parts, stem]))


def _select_preferred_images(images: list[str]) -> list[str]:
    """Return those `images` with `COMMON_IMAGE_SUFFIXES`, else the supported ones, else all."""
    common_images = [image for image in images if image.lower().endswith(COMMON_IMAGE_SUFFIXES)]
    return common_images or list(filter(is_supported_image, images)) or images


class FileIndex:
    """The `files` of the directory `root` as relative POSIX paths, with lookup of images by `ImageKey`."""

    def __init__(self, root: Path, files: Iterable[str]) -> None:
        self.root = root
        self.files = list(files)
        keys = {image: get_image_key(image) for image in self.find_by_suffix(*IMAGE_SUFFIXES)}
        self._images_by_key: dict[ImageKey, list[str]] = defaultdict(list)
        for image, key in keys.items():
            self._images_by_key[key].append(image)
        for key, images in self._images_by_key.items():
            self._images_by_key[key] = _select_preferred_images(images)
        self.images = [image for image, key in keys.items() if image in self._images_by_key[key]]
        self._directory_splits = {find_path_split_word(image) for image in self.images}
        self._images_by_stem: dict[str, list[str]] = defaultdict(list)
        for image in self.images:
            self._images_by_stem[get_basename(keys[image].id)].append(image)

    def select_subdirectory(self, directory: str) -> "FileIndex":
        """Return the index of the relative POSIX path `directory`."""
        prefix = f"{directory}/"
        files = (file.removeprefix(prefix) for file in self.files if file.startswith(prefix))
        return FileIndex(self.root / directory, files)

    def find_by_suffix(self, *suffixes: str) -> list[str]:
        """Return the files that end with one of the lowercase `suffixes`, ignoring case."""
        return [file for file in self.files if file.lower().endswith(suffixes)]

    def find_images_by_key(self, key: ImageKey) -> list[str]:
        """Return the images that have exactly this `key`."""
        return self._images_by_key.get(key, [])

    def find_matching_images(self, key: ImageKey) -> list[str]:
        """Return the images with `key`, or if there are none, those with the same stem outside other splits."""
        matches = self.find_images_by_key(key)
        if not matches:
            matches = [
                image
                for image in self._images_by_stem.get(get_basename(key.id), [])
                if key.split is None or get_image_key(image).split in (None, key.split)
            ]
            matches = _select_preferred_images(matches)
            if len(matches) > 1 and (split := key.split or find_path_split_word(key.id)):
                matches = [image for image in matches if find_path_split_word(image) == split] or matches
        # An image in an annotations directory is a segmentation mask, unless there is no other match.
        return [image for image in matches if "annotations" not in image.lower().split("/")] or matches

    def find_named_images(self, file_name: str, annotation_file: str, split: str | None) -> list[Path]:
        """Return the images to which `file_name` refers in `annotation_file`, a table of the images of `split`.

        Images below the directory of `annotation_file` are preferred, and then those with the suffix of `file_name`.
        """
        key = get_image_key(file_name)
        # A table of a split that has no image directory describes images of another split's directory.
        split = key.split or (split if split in self._directory_splits else None)
        id_prefix = get_dirname(get_image_key(annotation_file).id)  # without components such as train/ or annotations/
        matches = self.find_images_by_key(ImageKey(split, f"{id_prefix}/{key.id}".lstrip("/")))
        matches = matches or self.find_matching_images(ImageKey(split, key.id))
        exact_matches = [match for match in matches if normalize_unicode(match).endswith(get_basename(file_name))]
        return [self.root / match for match in exact_matches or matches]
