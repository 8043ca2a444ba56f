"""Opening and decoding of image files: in Pillow, or beyond its depth and size limits in tifffile or imagecodecs."""

import io
import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from ..options import InputError
from .image_formats import FORMATS, RAW_SUFFIXES, describe_unidentified_file, describe_unsupported_format
from .image_headers import has_trailing_png_metadata, parse_bit_depth, parse_header_size
from .large_images import MAX_PILLOW_PIXELS, MAX_PIXELS, decode_large_image, is_large_image_supported, parse_orientation
from .readers.file_index import read_bytes
from .tiff import TIFFFile, is_tiff

MAX_IMAGE_BYTES = 2 * 2**30

_TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)  # the EXIF orientations that swap width and height
_FLIPPED_AXES_BY_ORIENTATION = {2: (1,), 3: (0, 1), 4: (0,), 6: (1,), 7: (0, 1), 8: (0,)}  # after that swap
_ORIENTATION_INFO_KEYS = frozenset(("exif", "Raw profile type exif", "xmp", "XML:com.adobe.xmp"))  # as in `getexif`
_JPEG_END_MARKER = b"\xff\xd9"
_DECODING_ERRORS = (
    *(OSError, ValueError, SyntaxError, EOFError, struct.error),
    RuntimeError,  # from the AVIF decoder and imagecodecs
    *(TypeError, IndexError, ZeroDivisionError),  # from TIFF tags with an invalid type, count or value
)


_LIMITS_TEXT = (
    f"{MAX_PILLOW_PIXELS // 10**6} megapixels, "
    f"or {MAX_PIXELS // 10**6} megapixels for an 8-bit RGB or grayscale JPEG, PNG, TIFF or array"
)


@dataclass(frozen=True)
class EncodedImage:
    """The content of an image file that is not on disk."""

    name: str
    content: bytes

    def __str__(self) -> str:
        return self.name


def check_image_size(width: int, height: int, max_pixel_count: int = MAX_PILLOW_PIXELS) -> None:
    """Raise ValueError if an image of `width` x `height` is empty or exceeds `max_pixel_count`."""
    if not 0 < width * height <= max_pixel_count:
        raise ValueError(f"its size is {width} x {height}; expected 1 pixel to {_LIMITS_TEXT}")


def _orient_size(size: tuple[int, int], orientation: int) -> tuple[int, int]:
    width, height = size
    return (height, width) if orientation in _TRANSPOSING_ORIENTATIONS else (width, height)


def _orient_array(values: np.ndarray, orientation: int) -> np.ndarray:
    """Return a view of `values` (H, W, C) with the EXIF `orientation` applied, as in `ImageOps.exif_transpose`."""
    if orientation in _TRANSPOSING_ORIENTATIONS:
        values = values.swapaxes(0, 1)
    return np.flip(values, _FLIPPED_AXES_BY_ORIENTATION.get(orientation, ()))


def _has_high_depth_mode(image: Image.Image) -> bool:
    """Return whether `image` is grayscale in 16-bit or 32-bit integers, or in floats."""
    return image.mode.startswith(("I", "F"))


def decode_pil_image(image: Image.Image, apply_exif_orientation: bool) -> np.ndarray:
    """Return `image` as (H, W, 3) uint8, or as (H, W, 1) in its own dtype if that has more than 8 bits."""
    image.load()  # This applies a TIFF's orientation, and reads the metadata after a PNG's pixel data.
    if apply_exif_orientation and image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        image = ImageOps.exif_transpose(image)
    if _has_high_depth_mode(image):
        return np.asarray(image)[..., None]
    if image.mode == "P":  # a palette, which may have transparency
        image = image.convert("RGBA")
    if image.mode != "RGB":
        image = image.convert("RGB")
    return np.array(image)


@dataclass(frozen=True)
class ImageFile:
    """An image file whose header is parsed. A TIFF's orientation is always applied, because Pillow does so."""

    content: bytes
    image: Image.Image | None  # None for a TIFF whose sample format only tifffile decodes
    tiff: TIFFFile | None  # None for other formats

    def read_orientation(self) -> int:
        """Return the EXIF or XMP orientation. Only a PNG with metadata after its pixel data is decoded for that."""
        if self.tiff:
            return self.tiff.get_orientation()
        assert self.image is not None
        if self.image.format == "PNG" and has_trailing_png_metadata(self.content):
            self.image.load()
        if _ORIENTATION_INFO_KEYS.isdisjoint(self.image.info):
            return 1
        return Image.Image.getexif(self.image).get(ExifTags.Base.Orientation, 1)  # PNG's override would decode.

    def read_sizes(self) -> tuple[tuple[int, int], tuple[int, int]]:
        """Return the (width, height) that `decode` gives without and with `apply_exif_orientation`."""
        if self.tiff:
            size = _orient_size(self.tiff.size, self.read_orientation())
            return size, size
        assert self.image is not None
        return self.image.size, _orient_size(self.image.size, self.read_orientation())

    def count_frames(self) -> int:
        """Return the number of pages or animation frames. An MPO's further images are previews or depth maps."""
        if self.tiff:
            return self.tiff.page_count
        assert self.image is not None
        return 1 if self.image.format == "MPO" else getattr(self.image, "n_frames", 1)

    def is_high_depth(self) -> bool:
        """Return whether `decode` gives more than 8 bits per sample."""
        if self.tiff:
            return self.tiff.is_high_depth()
        assert self.image is not None
        return _has_high_depth_mode(self.image) or parse_bit_depth(self.content) > 8

    def verify_without_decoding(self) -> bool:
        """Return whether this is a JPEG with an end marker or a PNG with valid checksums. Call no method afterwards."""
        if self.image is None:
            return False
        if self.image.format == "PNG" and not has_trailing_png_metadata(self.content):
            self.image.verify()
            return True
        return self.image.format == "JPEG" and self.content.endswith(_JPEG_END_MARKER)

    def _decode_high_depth_color(self) -> np.ndarray:
        """Return the stored (H, W, C) samples of a multi-channel image that Pillow would reduce to 8 bits."""
        import imagecodecs  # Only high-depth images need it.

        assert self.image is not None
        match self.image.format:
            case "PNG":
                return imagecodecs.png_decode(self.content)
            case "JPEG2000":
                return imagecodecs.jpeg2k_decode(self.content)
        raise ValueError(describe_unsupported_format(f"16-bit color {self.image.format}"))

    def decode(self, apply_exif_orientation: bool) -> np.ndarray:
        """Return the first frame at its full bit depth, as (H, W, 1) grayscale or (H, W, 3) RGB."""
        if self.tiff and self.tiff.is_high_depth():
            values = self.tiff.decode(MAX_PILLOW_PIXELS)
        else:
            assert self.image is not None
            if _has_high_depth_mode(self.image) or not self.is_high_depth():
                return decode_pil_image(self.image, apply_exif_orientation)
            values = self._decode_high_depth_color()
        if apply_exif_orientation or self.tiff:
            values = _orient_array(values, self.read_orientation())
        return values[..., :3] if values.shape[2] >= 3 else values[..., :1]


@dataclass(frozen=True)
class LargeImageFile(ImageFile):
    """An image file beyond `MAX_PILLOW_PIXELS`, which Pillow does not open."""

    stored_size: tuple[int, int]

    def read_orientation(self) -> int:
        return self.tiff.get_orientation() if self.tiff else parse_orientation(self.content)

    def read_sizes(self) -> tuple[tuple[int, int], tuple[int, int]]:
        oriented_size = _orient_size(self.stored_size, self.read_orientation())
        return oriented_size if self.tiff else self.stored_size, oriented_size

    def count_frames(self) -> int:
        return self.tiff.page_count if self.tiff else 1

    def is_high_depth(self) -> bool:
        return False

    def verify_without_decoding(self) -> bool:
        return not self.tiff and self.content.endswith(_JPEG_END_MARKER)

    def decode(self, apply_exif_orientation: bool) -> np.ndarray:
        values = decode_large_image(self.content, self.tiff)
        if apply_exif_orientation or self.tiff:
            values = _orient_array(values, self.read_orientation())
        return np.ascontiguousarray(values[..., :3] if values.shape[2] >= 3 else values[..., :1])


def _open_pil_image(path: Path | EncodedImage, content: bytes, tiff: TIFFFile | None) -> Image.Image | None:
    """Return the undecoded image in `content`, or None if `tiff` is valid but has a sample format that Pillow lacks."""
    try:
        return Image.open(io.BytesIO(content), formats=FORMATS)
    except UnidentifiedImageError:
        if tiff is None:
            raise InputError(f"{path}: {describe_unidentified_file(Path(str(path)), content)}") from None
        if tiff.is_high_depth():
            return None
        raise InputError(
            f"{path}: it is a TIFF whose sample format ({tiff.describe_sample_format()}) or compression "
            f"({tiff.compression}) is not supported; convert it to grayscale or RGB"
        ) from None


@contextmanager
def open_image_file(path: Path | EncodedImage) -> Iterator[ImageFile]:
    """Yield the undecoded image at `path`, once it is within the limits. Convert decoding errors to InputError."""
    # Most RAW files are TIFF containers, of which Pillow would decode the thumbnail.
    if str(path).lower().endswith(RAW_SUFFIXES):
        raise InputError(f"{path}: {describe_unsupported_format('camera RAW')}")
    content = read_bytes(path, MAX_IMAGE_BYTES) if isinstance(path, Path) else path.content
    try:
        header_size = parse_header_size(content)
        tiff = TIFFFile(content) if is_tiff(content) else None
        if header_size and min(header_size) > 0 and math.prod(header_size) > MAX_PILLOW_PIXELS:
            check_image_size(*header_size, MAX_PIXELS if is_large_image_supported(content, tiff) else MAX_PILLOW_PIXELS)
            yield LargeImageFile(content, None, tiff, header_size)
            return
        image = _open_pil_image(path, content, tiff)
        if sized_image := tiff or image:
            check_image_size(*sized_image.size)
        yield ImageFile(content, image, tiff)
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):  # A caller's filter can raise the warning.
        raise InputError(f"{path}: it exceeds the limit of {_LIMITS_TEXT}") from None
    except _DECODING_ERRORS as error:
        raise InputError(f"{path}: the image cannot be read: {error}") from None
