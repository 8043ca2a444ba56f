"""Conversion of image files and in-memory images to RGB in 0..255, and validation of image files."""

import logging
import os
import threading
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from ..options import InputError
from .contrast import apply_contrast, compute_value_range, is_low_contrast, scale_nominal_range, stretch_contrast
from .image_files import EncodedImage, ImageFile, check_image_size, decode_pil_image, open_image_file
from .large_images import MAX_PILLOW_PIXELS, MAX_PIXELS

logger = logging.getLogger(__name__)

CHANNEL_COUNTS = (1, 3, 4)  # grayscale, RGB, RGBA

type ImageSource = str | os.PathLike[str] | Image.Image | np.ndarray | torch.Tensor

# A PIL image decodes lazily and not thread-safely, and a caller's list may contain one image several times.
_LAZY_DECODE_LOCK = threading.Lock()
_WARNING_LOCK = threading.Lock()
_logged_warnings: set[tuple[str, str]] = set()


class ImageMetadata(NamedTuple):
    """The sizes and the checksum of an image file."""

    stored_size: tuple[int, int]  # (width, height) of the stored pixels
    oriented_size: tuple[int, int]  # (width, height) after the EXIF or XMP orientation is applied
    digest: int  # the file's length and CRC-32


def _warn_once(path: Path | EncodedImage, message: str) -> None:
    """Log `message` about the file `path` only once, although validation and every epoch read the file."""
    key = os.path.abspath(str(path)), message
    with _WARNING_LOCK:
        if key in _logged_warnings:
            return
        _logged_warnings.add(key)
    logger.warning(f"{path} {message}")


def _warn_about_extra_frames(path: Path | EncodedImage, file: ImageFile) -> None:
    frame_count = file.count_frames()
    if frame_count > 1:
        _warn_once(path, f"has {frame_count} {'pages' if file.tiff else 'frames'}, of which only the first is read")


def _warn_about_low_contrast(path: Path | EncodedImage, values: np.ndarray) -> None:
    """Warn that `values`, the full-depth samples of `path`, have low contrast with `contrast="full"`."""
    low, high = compute_value_range(values)
    if low < high:  # No option adds contrast to a constant image.
        nominal_range = "float range" if values.dtype.kind == "f" else "16 bits"
        _warn_once(
            path,
            f"uses only {low:g}..{high:g} of its {nominal_range}, so it has low contrast with --contrast=full; "
            "train with --contrast=stretch",
        )


def _expand_to_rgb(pixels: np.ndarray) -> np.ndarray:
    """Return `pixels`, (H, W, 1) or (H, W, 3), as (H, W, 3)."""
    return pixels.repeat(3, axis=2) if pixels.shape[2] == 1 else pixels


def _read_file(path: Path | EncodedImage, apply_exif_orientation: bool, contrast: str) -> np.ndarray:
    """Return the image file `path` as (H, W, 1) or (H, W, 3) in 0..255. The arguments are those of `read_image`."""
    with open_image_file(path) as file:
        _warn_about_extra_frames(path, file)
        if contrast == "full" and file.image is not None:
            # Pillow keeps the high byte of 16-bit color, and format 1 checkpoints were trained on those pixels.
            values = decode_pil_image(file.image, apply_exif_orientation)
        else:
            values = file.decode(apply_exif_orientation)
        pixels = apply_contrast(values, contrast)
        if contrast == "full" and file.is_high_depth() and is_low_contrast(pixels):
            _warn_about_low_contrast(path, file.decode(apply_exif_orientation) if values.dtype == np.uint8 else values)
        return pixels


def _read_pil_image(image: Image.Image, apply_exif_orientation: bool, contrast: str) -> np.ndarray:
    """Return `image` as (H, W, 1) or (H, W, 3) in 0..255. The arguments are those of `read_image`."""
    check_image_size(*image.size)
    with _LAZY_DECODE_LOCK:
        image.load()
        if apply_exif_orientation:
            image.getexif()  # It is parsed lazily too.
    return apply_contrast(decode_pil_image(image, apply_exif_orientation), contrast)


def _read_array(array: np.ndarray, contrast: str, prefer_channels_first: bool = False) -> np.ndarray:
    """Return a copy of an (H, W), (H, W, C) or (C, H, W) `array` as (H, W, 1) or (H, W, 3) in 0..255.

    `prefer_channels_first` selects the layout if both the first and the last dimension could be the channels.
    """
    if array.ndim == 2:
        array = array[..., None]
    elif array.ndim == 3:
        can_be_channels_first = array.shape[0] in CHANNEL_COUNTS
        can_be_channels_last = array.shape[2] in CHANNEL_COUNTS
        if can_be_channels_first and (prefer_channels_first or not can_be_channels_last):
            array = array.transpose(1, 2, 0)
    if array.ndim != 3 or array.shape[2] not in CHANNEL_COUNTS or array.dtype.kind not in "uif":
        raise ValueError(
            f"it has dtype {array.dtype} and shape {array.shape}; expected integers or floats with 1, 3 or 4 channels"
        )
    height, width, _ = array.shape
    check_image_size(width, height, MAX_PIXELS if array.dtype == np.uint8 else MAX_PILLOW_PIXELS)
    if array.dtype.type in (np.uint8, np.uint16):
        return apply_contrast(array[..., :3].copy(), contrast)
    if contrast == "stretch" and array.dtype.kind != "f" and (array.min() < 0 or array.max() > 255):
        return stretch_contrast(array[..., :3])
    return scale_nominal_range(array)[..., :3].copy()


def read_image(
    source: ImageSource | EncodedImage, apply_exif_orientation: bool = True, contrast: str = "stretch"
) -> np.ndarray:
    """Decode `source` to RGB. Raise InputError if it is not a valid image.

    Args:
        source: a path, a PIL image, or an array or tensor of shape (H, W), (H, W, C) or (C, H, W) with 1, 3 or 4
            channels. A float array or tensor is in 0..1 or 0..255.
        apply_exif_orientation: whether to rotate and flip a file or PIL image as its EXIF or XMP metadata specifies.
        contrast: the option of that name, "stretch" or "full". It applies to files and PIL images with more than 8 bits
            per sample, and to uint16 arrays and tensors. "stretch" also accepts other integers outside 0..255.

    Returns:
        An (H, W, 3) array in 0..255: uint8 for an 8-bit source, and otherwise float32.
    """
    if isinstance(source, str | os.PathLike):
        return _expand_to_rgb(_read_file(Path(source).expanduser(), apply_exif_orientation, contrast))
    if isinstance(source, EncodedImage):
        return _expand_to_rgb(_read_file(source, apply_exif_orientation, contrast))
    try:
        if isinstance(source, Image.Image):
            return _expand_to_rgb(_read_pil_image(source, apply_exif_orientation, contrast))
        if isinstance(source, torch.Tensor):
            tensor = source.detach().cpu()
            if tensor.is_floating_point():
                tensor = tensor.float()  # NumPy has no bfloat16.
            return _expand_to_rgb(_read_array(tensor.numpy(), contrast, prefer_channels_first=True))
        if isinstance(source, np.ndarray):
            return _expand_to_rgb(_read_array(source, contrast))
    except (ValueError, OSError) as error:
        raise InputError(f"the {type(source).__name__} is not a valid image: {error}") from None
    raise InputError(f"expected a path, PIL image, array or tensor, not {type(source).__name__}")


def inspect_image(path: Path, decode: bool) -> ImageMetadata:
    """Validate the image file at `path` and return its metadata.

    Unless `decode` is true, a JPEG with an end marker and a PNG with valid checksums are accepted without decoding.
    """
    with open_image_file(path) as file:
        _warn_about_extra_frames(path, file)
        stored_size, oriented_size = file.read_sizes()
        if decode or not file.verify_without_decoding():
            file.decode(apply_exif_orientation=False)
        return ImageMetadata(stored_size, oriented_size, compute_digest(file.content))


def compute_digest(content: bytes) -> int:
    """Return the length and the CRC-32 of a file's `content` as one integer. Checkpoints store these."""
    return (len(content) << 32) | zlib.crc32(content)
