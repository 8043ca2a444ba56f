"""TIFF files: their pages and sample format, and the decoding of samples with more than 8 bits."""

import io
import math
import operator
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
from PIL import ExifTags, Image, TiffImagePlugin

from .image_formats import describe_unsupported_format

type TIFFTags = TiffImagePlugin.ImageFileDirectory_v2

Tag = ExifTags.Base

_BIGTIFF_VERSION = 43
_GDAL_NODATA_TAG = 42113
_REDUCED_RESOLUTION_FLAG = 0b001  # in NewSubfileType
_MASK_FLAG = 0b100
_READ_BUFFER_BYTES = 2**25
_GRAYSCALE_PHOTOMETRICS = (0, 1)
_BLACK_IS_ZERO_PHOTOMETRIC = 1
_RGB_PHOTOMETRIC = 2
_YCBCR_PHOTOMETRIC = 6
_JPEG_COMPRESSION = 7
_RAW_PHOTOMETRICS = (32803, 34892)  # color filter array, linear RAW
_ALPHA_EXTRA_SAMPLES = ((1,), (2,))  # premultiplied, straight
_TYPE_NAME_BY_SAMPLE_FORMAT = {1: "uint", 2: "int", 3: "float", 5: "complex int", 6: "complex"}


def is_tiff(content: bytes) -> bool:
    return content.startswith(tuple(TiffImagePlugin.PREFIXES))


def iterate_tiff_directories(content: bytes) -> Iterator[TIFFTags]:
    """Yield the tags of each image file directory (IFD) in the TIFF file `content`."""
    header = content[: 16 if _BIGTIFF_VERSION in content[2:4] else 8]
    file = io.BytesIO(content)
    offset = TiffImagePlugin.ImageFileDirectory_v2(header).next
    visited_offsets = set()
    while 0 < offset < len(content) and offset not in visited_offsets:
        visited_offsets.add(offset)
        tags = TiffImagePlugin.ImageFileDirectory_v2(header)
        file.seek(offset)
        tags.load(file)
        yield tags
        offset = tags.next


def _is_page(tags: TIFFTags) -> bool:
    """Return whether `tags` describe an image of its own, and not a thumbnail, pyramid level or mask."""
    return Tag.ImageWidth in tags and not tags.get(Tag.NewSubfileType, 0) & (_REDUCED_RESOLUTION_FLAG | _MASK_FLAG)


class TIFFFile:
    """The first image of a TIFF file."""

    def __init__(self, content: bytes) -> None:
        """Parse the tags in `content`. Raise ValueError if they are missing, or describe RAW data or a thumbnail."""
        directories = iterate_tiff_directories(content)
        tags = next(directories, None)
        if tags is None or Tag.ImageWidth not in tags or Tag.ImageLength not in tags:
            raise ValueError("its TIFF tags are missing, so it is truncated or corrupt")
        self.content = content
        self.tags = tags
        self.page_count = 1 + sum(map(_is_page, directories))
        self.size: tuple[int, int] = tags[Tag.ImageWidth], tags[Tag.ImageLength]
        self.compression = tags.get(Tag.Compression, 1)
        self.photometric = tags.get(Tag.PhotometricInterpretation, 0)
        self.sample_count = tags.get(Tag.SamplesPerPixel, 1)
        self.bit_depth = max(tags.get(Tag.BitsPerSample, (1,)))
        self.sample_format = max(tags.get(Tag.SampleFormat, (1,)))

        is_canon_raw = content[8:11] == b"CR\x02"
        if is_canon_raw or Tag.DNGVersion in tags or self.photometric in _RAW_PHOTOMETRICS:
            raise ValueError(describe_unsupported_format("camera RAW"))
        if not _is_page(tags) and (Tag.SubIFDs in tags or self.page_count > 1):
            raise ValueError("its first image is a thumbnail, as in camera RAW; convert it to JPEG, PNG or plain TIFF")

    def get_orientation(self) -> int:
        """Return the orientation from the TIFF tag, or else from the XMP packet."""
        xmp = self.tags.get(TiffImagePlugin.XMP, b"")
        placeholder = Image.Image()  # Pillow parses XMP only through an image's `info`.
        placeholder.info["xmp"] = xmp[0] if isinstance(xmp, tuple) else xmp
        return self.tags.get(Tag.Orientation) or placeholder.getexif().get(Tag.Orientation, 1)

    def describe_sample_format(self) -> str:
        """Return a description such as "3 x float32, photometric interpretation 2"."""
        type_name = _TYPE_NAME_BY_SAMPLE_FORMAT.get(self.sample_format, "undefined")
        return f"{self.sample_count} x {type_name}{self.bit_depth}, photometric interpretation {self.photometric}"

    def is_high_depth(self) -> bool:
        """Return whether the image is grayscale or RGB, with optional alpha, in real numbers of more than 8 bits."""
        if self.bit_depth <= 8 or self.sample_format not in (1, 2, 3):
            return False
        if self.photometric == _RGB_PHOTOMETRIC:
            return self.sample_count in (3, 4)
        has_alpha = self.tags.get(Tag.ExtraSamples, ())[-1:] in _ALPHA_EXTRA_SAMPLES
        # GDAL declares three 16-bit bands as grayscale with two extra samples.
        return self.photometric in _GRAYSCALE_PHOTOMETRICS and self.sample_count - has_alpha in (1, 3)

    def is_plain_8_bit(self) -> bool:
        """Return whether `decode` gives 8-bit RGB or grayscale with black at 0, with at most one further channel."""
        is_jpeg_color = self.photometric == _YCBCR_PHOTOMETRIC and self.compression == _JPEG_COMPRESSION
        is_color = (self.photometric == _RGB_PHOTOMETRIC or is_jpeg_color) and self.sample_count in (3, 4)
        is_grayscale = self.photometric == _BLACK_IS_ZERO_PHOTOMETRIC and self.sample_count in (1, 2)
        return self.bit_depth == 8 and self.sample_format == 1 and (is_color or is_grayscale)

    def decode(self, max_pixel_count: int) -> np.ndarray:
        """Return the stored samples as (H, W, C), with GDAL's no-data value masked above 8 bits.

        Raises:
            ValueError: the file is truncated, or the image or one of its tiles exceeds `max_pixel_count`.
        """
        import tifffile  # Only high-depth and very large images need it.

        with tifffile.TiffFile(io.BytesIO(self.content)) as file:
            page = file.pages.first
            if page.imagedepth > 1 or page.dtype is None:
                raise ValueError(f"its TIFF samples ({self.describe_sample_format()}, {page.axes}) are not supported")
            if page.tilewidth * page.tilelength * page.tiledepth > max_pixel_count:
                raise ValueError(f"its tiles of {page.tilewidth} x {page.tilelength} exceed the image size limit")
            segment_ends = list(map(operator.add, page.dataoffsets, page.databytecounts))
            # tifffile would fill a missing strip or tile with zeros.
            if len(segment_ends) < math.prod(page.chunked) or max(segment_ends) > len(self.content):
                raise ValueError("some of its strips or tiles are missing, so it is truncated or corrupt")
            planes = page.asarray(squeeze=False, maxworkers=1, buffersize=_READ_BUFFER_BYTES)[:, 0]
        # `planes` is (planar samples, H, W, interleaved samples).
        values = planes[0] if len(planes) == 1 else np.moveaxis(planes[..., 0], 0, 2)
        if values.dtype == np.uint8:  # Only the contrast stretch uses the mask.
            return values
        with suppress(KeyError, ValueError):  # The tag is absent, or is not a number.
            return np.ma.masked_where(values == float(self.tags[_GDAL_NODATA_TAG]), values, copy=False)
        return values
