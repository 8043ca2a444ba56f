"""Parsing of image file headers: the size, the bit depth, and the position of a PNG's metadata.

`PIL.Image.open` emits a DecompressionBombWarning for a very large image, and a warning can be suppressed only through
process-wide state. Reading the size first lets `image_files.py` keep such a file from Pillow.
"""

import re
import struct
from collections.abc import Iterator

from PIL import TiffImagePlugin

from .tiff import is_tiff, iterate_tiff_directories

# The start-of-frame markers are 0xC0 to 0xCF, except for three that define tables or are reserved.
_JPEG_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_JPEG_SCAN_MARKER = 0xDA
_JPEG2000_CODESTREAM_SIGNATURE = b"\xff\x4f\xff\x51"  # the start-of-codestream marker, then the size marker
_JPEG2000_SIGNATURES = (b"\x00\x00\x00\x0cjP  ", _JPEG2000_CODESTREAM_SIGNATURE)
_PNG_SIGNATURE_LENGTH = 8
_PNG_TEXT_CHUNK_TYPES = (b"tEXt", b"zTXt", b"iTXt")
_PNG_METADATA_KEYWORDS = (b"XML:com.adobe.xmp\0", b"Raw profile type exif\0", b"exif\0")
_PPM_FIELD = rb"(?:\s|#[^\r\n]*+)++(\d++)"  # a number after whitespace and comments
_PPM_SIZE_PATTERN = re.compile(rb"P[1-6f]" + _PPM_FIELD * 2)
_PPM_MAXIMUM_PATTERN = re.compile(rb"P[2356]" + _PPM_FIELD * 3)


def iterate_jpeg_segments(content: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield the marker and the data of each segment of the JPEG file `content`, up to its pixel data."""
    offset = 2  # after the start-of-image marker
    while True:
        prefix, marker, segment_length = struct.unpack_from(">BBH", content, offset)
        if prefix != 0xFF or marker == _JPEG_SCAN_MARKER:
            return
        if marker == 0xFF:  # a fill byte
            offset += 1
            continue
        yield marker, content[offset + 4 : offset + 2 + segment_length]
        offset += 2 + segment_length


def iterate_png_chunks(content: bytes) -> Iterator[tuple[bytes, slice]]:
    """Yield the type of each chunk of the PNG file `content`, and the position of its data."""
    offset = _PNG_SIGNATURE_LENGTH
    while offset + 8 <= len(content):
        data_length, chunk_type = struct.unpack_from(">I4s", content, offset)
        yield chunk_type, slice(offset + 8, offset + 8 + data_length)
        offset += data_length + 12  # The length, the type and the CRC take 4 bytes each.


def find_jpeg_frame_header(content: bytes) -> bytes | None:
    """Return the segment of the JPEG file `content` that has its bit depth, height, width and channel count."""
    return next((data for marker, data in iterate_jpeg_segments(content) if marker in _JPEG_FRAME_MARKERS), None)


def _parse_jpeg_size(content: bytes) -> tuple[int, int]:
    _, height, width, _ = struct.unpack_from(">BHHB", find_jpeg_frame_header(content) or b"")
    return width, height


def _parse_bmp_size(content: bytes) -> tuple[int, int]:
    (header_length,) = struct.unpack_from("<I", content, 14)
    width, height = struct.unpack_from("<HH" if header_length == 12 else "<ii", content, 18)
    return width, abs(height)  # The height is negative if the rows are stored top-down.


def _parse_webp_size(content: bytes) -> tuple[int, int]:
    chunk_type = content[12:16]
    if chunk_type == b"VP8X":  # extended: two 24-bit fields, which store the size minus 1
        return int.from_bytes(content[24:27], "little") + 1, int.from_bytes(content[27:30], "little") + 1
    if chunk_type == b"VP8L":  # lossless: two 14-bit fields, which store the size minus 1
        (bits,) = struct.unpack_from("<I", content, 21)
        return (bits & 0x3FFF) + 1, ((bits >> 14) & 0x3FFF) + 1
    width, height = struct.unpack_from("<HH", content, 26)  # lossy: the low 14 bits of two 16-bit fields
    return width & 0x3FFF, height & 0x3FFF


def _parse_tiff_size(content: bytes) -> tuple[int, int]:
    tags = next(iterate_tiff_directories(content))
    return int(tags[TiffImagePlugin.IMAGEWIDTH]), int(tags[TiffImagePlugin.IMAGELENGTH])


def _parse_jpeg2000_size(content: bytes) -> tuple[int, int]:
    right, bottom, left, top = struct.unpack_from(">IIII", content, content.index(_JPEG2000_CODESTREAM_SIGNATURE) + 8)
    return right - left, bottom - top


def parse_header_size(content: bytes) -> tuple[int, int] | None:
    """Return the (width, height) that the image file `content` declares, or None if its header cannot be parsed."""
    try:
        if content.startswith(b"\xff\xd8"):
            return _parse_jpeg_size(content)
        if content.startswith(b"\x89PNG") and content[12:16] == b"IHDR":
            return struct.unpack_from(">II", content, 16)
        if content.startswith((b"GIF87a", b"GIF89a")):
            return struct.unpack_from("<HH", content, 6)
        if content.startswith(b"BM"):
            return _parse_bmp_size(content)
        if content.startswith(b"RIFF") and content[8:15] == b"WEBPVP8":
            return _parse_webp_size(content)
        if is_tiff(content):
            return _parse_tiff_size(content)
        if content.startswith(_JPEG2000_SIGNATURES):
            return _parse_jpeg2000_size(content)
        if content.startswith(b"ftypavi", 4):  # The first size property is that of the image, or of one of its tiles.
            return struct.unpack_from(">II", content, content.index(b"ispe") + 8)
        if match := _PPM_SIZE_PATTERN.match(content):
            return int(match[1]), int(match[2])
    except (struct.error, KeyError, TypeError, ValueError, OverflowError, SyntaxError, StopIteration):
        return None  # The cause is reported when the file is opened.
    return None


def parse_bit_depth(content: bytes) -> int:
    """Return the bits per sample of the valid PNG, JPEG 2000 or PPM file `content`, or 8 for another format.

    Pillow opens a color image of any depth in an 8-bit mode, and has no public attribute for the stored depth.
    """
    if content.startswith(b"\x89PNG"):
        return content[24]
    if content.startswith(_JPEG2000_SIGNATURES):
        (precision,) = struct.unpack_from("B", content, content.index(_JPEG2000_CODESTREAM_SIGNATURE) + 42)
        return (precision & 0x7F) + 1  # The high bit is the sign flag.
    if match := _PPM_MAXIMUM_PATTERN.match(content):
        return int(match[3]).bit_length()
    return 8


def has_trailing_png_metadata(content: bytes) -> bool:
    """Return whether the PNG file `content` has EXIF or XMP after its pixel data, which Pillow reads by decoding."""
    is_after_pixel_data = False
    for chunk_type, data_slice in iterate_png_chunks(content):
        if chunk_type == b"IDAT":
            is_after_pixel_data = True
        elif is_after_pixel_data:
            has_keyword = content.startswith(_PNG_METADATA_KEYWORDS, data_slice.start)
            if chunk_type == b"eXIf" or (chunk_type in _PNG_TEXT_CHUNK_TYPES and has_keyword):
                return True
    return False
