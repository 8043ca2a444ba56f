import io

import pytest
from PIL import Image

from frcnn.data.image_headers import parse_header_size

SIZE = (301, 259)
ENCODINGS = {
    "JPEG": ("RGB", {"format": "JPEG", "comment": b"\xff\xc0 is not a marker here"}),
    "progressive JPEG": ("RGB", {"format": "JPEG", "progressive": True}),
    "PNG": ("RGB", {"format": "PNG"}),
    "GIF": ("P", {"format": "GIF"}),
    "BMP": ("L", {"format": "BMP"}),
    "lossy WebP": ("RGB", {"format": "WEBP"}),
    "lossless WebP": ("RGB", {"format": "WEBP", "lossless": True}),
    "extended WebP": ("RGBA", {"format": "WEBP"}),
    "TIFF": ("L", {"format": "TIFF"}),
    "big-endian TIFF": ("I;16B", {"format": "TIFF"}),
    "BigTIFF": ("L", {"format": "TIFF", "big_tiff": True}),
    "AVIF": ("L", {"format": "AVIF", "speed": 10}),
    "JPEG 2000": ("L", {"format": "JPEG2000"}),
    "JPEG 2000 codestream": ("L", {"format": "JPEG2000", "no_jp2": True}),
    "PPM": ("RGB", {"format": "PPM"}),
    "PFM": ("F", {"format": "PPM"}),
}


def encode_image(encoding):
    mode, options = ENCODINGS[encoding]
    buffer = io.BytesIO()
    Image.new(mode, SIZE).save(buffer, **options)
    return buffer.getvalue()


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_header_size_equals_image_size(encoding):
    assert parse_header_size(encode_image(encoding)) == SIZE


@pytest.mark.filterwarnings("ignore::UserWarning:PIL.TiffImagePlugin")
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_truncated_header_does_not_raise(encoding):
    content = encode_image(encoding)
    for length in range(200):
        size = parse_header_size(content[:length])
        assert size is None or len(size) == 2
    assert parse_header_size(content[:5]) is None
