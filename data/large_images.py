"""Images beyond Pillow's pixel limit, such as aerial ones: 8-bit JPEG, PNG and TIFF.

That limit can be changed only for the whole process. These decoders also need less memory than Pillow.
"""

import math
import threading

import numpy as np
from PIL import ExifTags, Image

from .image_headers import find_jpeg_frame_header, iterate_jpeg_segments, iterate_png_chunks, parse_bit_depth
from .tiff import TIFFFile

MAX_PILLOW_PIXELS = 80_000_000  # below the size at which Pillow emits a DecompressionBombWarning
MAX_PIXELS = 500_000_000

_JPEG_SIGNATURE = b"\xff\xd8"
_PNG_SIGNATURE = b"\x89PNG"
_JPEG_METADATA_MARKER = 0xE1
_DECODE_LOCK = threading.Lock()  # Concurrent loader threads would multiply the peak memory.


def is_large_image_supported(content: bytes, tiff: TIFFFile | None) -> bool:
    """Return whether `decode_large_image` reads the file `content`. `tiff` is that file, if it is a TIFF."""
    if tiff:
        return tiff.is_plain_8_bit()
    if content.startswith(_JPEG_SIGNATURE):
        frame_header = find_jpeg_frame_header(content)
        return frame_header is not None and frame_header[0] == 8 and frame_header[5] in (1, 3)  # bits, channels
    return content.startswith(_PNG_SIGNATURE) and parse_bit_depth(content) <= 8


def parse_orientation(content: bytes) -> int:
    """Return the EXIF or XMP orientation of the JPEG or PNG file `content`."""
    placeholder = Image.Image()  # Pillow parses XMP only through an image's `info`.
    if content.startswith(_JPEG_SIGNATURE):
        for marker, data in iterate_jpeg_segments(content):
            if marker == _JPEG_METADATA_MARKER:
                placeholder.info.setdefault("exif" if data.startswith(b"Exif\0\0") else "xmp", data)
    else:
        for chunk_type, data_slice in iterate_png_chunks(content):
            if chunk_type == b"eXIf":
                placeholder.info["exif"] = content[data_slice]
            elif content.startswith(b"XML:com.adobe.xmp\0", data_slice.start):
                placeholder.info["xmp"] = content[data_slice]
    return placeholder.getexif().get(ExifTags.Base.Orientation, 1)


def decode_large_image(content: bytes, tiff: TIFFFile | None) -> np.ndarray:
    """Return the stored pixels of the file `content` as (H, W, C) uint8. `tiff` is that file, if it is a TIFF."""
    import imagecodecs  # Other images rarely need it.

    with _DECODE_LOCK:
        if tiff:
            return tiff.decode(MAX_PIXELS)
        if content.startswith(_PNG_SIGNATURE):
            return np.atleast_3d(imagecodecs.png_decode(content))
        scan_start = sum(len(data) + 4 for _, data in iterate_jpeg_segments(content))
        if content.rfind(b"\xff\xd9", scan_start) < 0:  # libjpeg would fill the missing rows with gray.
            raise ValueError("it has no end marker, so it is truncated")
        return imagecodecs.jpeg8_decode(content, outcolorspace="RGB")


def subsample_large_image(pixels: np.ndarray) -> np.ndarray:
    """Return every n-th row and column of `pixels` (H, W, C), for the smallest n that meets `MAX_PILLOW_PIXELS`."""
    step = math.ceil(math.sqrt(pixels.shape[0] * pixels.shape[1] / MAX_PILLOW_PIXELS))
    return pixels[::step, ::step]
