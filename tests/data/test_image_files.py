"""Formats, pages and orientation of image files."""

import io
import re
import struct
import zlib
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image, ImageOps, PngImagePlugin
from support import get_cli_error, make_random_image, write_files

from frcnn import InputError
from frcnn.data.images import inspect_image, read_image

PIXELS = make_random_image(12, 8)
PIXELS[0, :2] = [[0] * 3, [255] * 3]  # Stretching `VALUES` then gives `PIXELS`.
VALUES = PIXELS.astype(np.uint16) + 1000
HEIC_CONTENT = b"\0\0\0\x18ftypheic\0\0\0\0mif1heic"


def encode_pixels(image_format):
    buffer = io.BytesIO()
    Image.fromarray(PIXELS).save(buffer, image_format)
    return buffer.getvalue()


def encode_tiff(values, **options):
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, values, **options)
    return buffer.getvalue()


def make_exif(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif.tobytes()


def make_xmp(orientation):
    return f'<x:xmpmeta><rdf:Description tiff:Orientation="{orientation}"/></x:xmpmeta>'.encode()


def insert_png_chunk(content, chunk_type, data, is_trailing):
    """Return the PNG `content` with a chunk before IEND if `is_trailing`, and otherwise after IHDR."""
    chunk = struct.pack(">I", len(data)) + chunk_type + data + struct.pack(">I", zlib.crc32(chunk_type + data))
    offset = len(content) - 12 if is_trailing else 33
    return content[:offset] + chunk + content[offset:]


def assert_oriented_consistently(name, expected):
    """Assert that the file `name` reads as `expected`, and that `inspect_image` gives the sizes of `read_image`."""
    np.testing.assert_allclose(read_image(name), expected, atol=1e-3)
    for decode in (False, True):
        metadata = inspect_image(Path(name), decode)
        for contrast in ("stretch", "full"):
            assert read_image(name, True, contrast).shape[1::-1] == metadata.oriented_size
            assert read_image(name, False, contrast).shape[1::-1] == metadata.stored_size


@pytest.mark.parametrize("suffix", ["gif", "avif", "jp2", "j2k", "ppm", "mpo"])
def test_format_is_read(suffix, caplog):
    Image.new("RGB", (12, 8), (200, 100, 50)).save(f"a.{suffix}")
    assert inspect_image(Path(f"a.{suffix}"), decode=False).oriented_size == (12, 8)
    np.testing.assert_allclose(read_image(f"a.{suffix}"), np.full((8, 12, 3), (200, 100, 50)), atol=3)
    assert caplog.messages == []


UNSUPPORTED_FILES = {
    "a.heic": (HEIC_CONTENT, "HEIC, is not supported; convert it"),
    "heic.jpg": (HEIC_CONTENT, "HEIC, is not supported"),
    "a.HEIF": (HEIC_CONTENT.replace(b"ftypheic", b"ftypmif1"), "HEIC, is not supported"),
    "a.jxl": (b"\xff\x0a", "JPEG XL, is not supported"),
    "a.dcm": (bytes(128) + b"DICM", "DICOM, is not supported"),
    "a.NEF": (encode_pixels("TIFF"), "camera RAW, is not supported"),
    "dng.tif": (encode_tiff(PIXELS, extratags=[(50706, "B", 4, (1, 4, 0, 0))]), "camera RAW, is not supported"),
    "color.pfm": (b"PF\n1 1\n-1\n" + bytes(12), "color PFM, is not supported"),
    "deep.ppm": (b"P6\n# comment\n1 1\n4095\n" + bytes(6), "16-bit color PPM, is not supported"),
    "complex.tif": (encode_tiff(np.zeros((8, 8), np.complex64)), r"TIFF whose sample format \(1 x complex64"),
    "bands.tif": (
        encode_tiff(np.zeros((8, 8, 5), np.uint16), photometric="minisblack", planarconfig="contig"),
        r"TIFF whose sample format \(5 x uint16",
    ),
    "truncated.tif": (encode_tiff(VALUES, compression="lzw")[:-20], "truncated"),
    "truncated.png": (imagecodecs.png_encode(VALUES)[:-40], "cannot be read"),
    "header.tif": (b"II*\0\xff\xff\0\0", "truncated or corrupt"),
}


@pytest.mark.parametrize("name", UNSUPPORTED_FILES)
def test_unsupported_file_error_names_the_file_and_the_cause(name):
    content, cause = UNSUPPORTED_FILES[name]
    write_files(".", {name: content})
    with pytest.raises(InputError, match=f"{name}: .*{cause}"):
        read_image(name)
    with pytest.raises(InputError, match=f"{name}: .*{cause}"):
        inspect_image(Path(name), decode=False)


def test_predict_reads_or_names_every_image_in_a_directory(run_directory):
    write_files("images", {"p0.jpg": PIXELS, "p1.avif": PIXELS, "p2.GIF": PIXELS, "p3.heic": HEIC_CONTENT})
    write_files("images", {"p4.dng": encode_pixels("TIFF"), "notes.txt": "text"})
    message = get_cli_error("predict", "images", load_path=run_directory, out="out", pictures=False)
    assert re.findall(r"p\d\.\w+", message) == ["p3.heic", "p4.dng"]
    assert re.findall(r"p\d\.\w+", Path("out/detections.json").read_text()) == ["p0.jpg", "p1.avif", "p2.GIF"]


@pytest.mark.parametrize("subifd_count", [0, 1])
def test_tiff_that_starts_with_a_thumbnail_raises(subifd_count):
    with tifffile.TiffWriter("a.tif") as writer:
        writer.write(PIXELS[::2, ::2], subfiletype=1, subifds=subifd_count)
        writer.write(VALUES)
    with pytest.raises(InputError, match=r"a\.tif.*first image is a thumbnail"):
        read_image("a.tif")


@pytest.mark.parametrize(("side_length", "cause"), [(9000, "9000 x 9000.*80 megapixels"), (64, "tiles are missing")])
def test_declared_size_of_a_float_tiff_is_validated_before_decoding(side_length, cause):
    tifffile.imwrite("a.tif", VALUES.astype(np.float32), photometric="rgb", tile=(16, 16))
    with tifffile.TiffFile("a.tif", mode="r+") as file:
        for name in ("ImageWidth", "ImageLength"):
            file.pages.first.tags[name].overwrite(side_length)
    with pytest.raises(InputError, match=cause):
        read_image("a.tif")


@pytest.mark.parametrize("suffix", ["tiff", "gif", "png", "webp", "avif"])
def test_multi_frame_file_logs_one_warning(suffix, caplog):
    frames = [Image.new("RGB", (12, 8), (level,) * 3) for level in (50, 100, 150)]
    frames[0].save(f"stack.{suffix}", save_all=True, append_images=frames[1:])
    inspect_image(Path(f"stack.{suffix}"), decode=False)
    for _ in range(2):
        np.testing.assert_allclose(read_image(f"stack.{suffix}"), 50, atol=2)
    unit = "pages" if suffix == "tiff" else "frames"
    assert caplog.messages == [f"stack.{suffix} has 3 {unit}, of which only the first is read"]


def test_float_tiff_stack_logs_its_page_count(caplog):
    tifffile.imwrite("stack.tif", np.stack([VALUES, *[VALUES[::-1]] * 4]).astype(np.float32), photometric="rgb")
    np.testing.assert_allclose(read_image("stack.tif"), PIXELS, atol=1e-3)
    assert caplog.messages == ["stack.tif has 5 pages, of which only the first is read"]


def test_previews_and_pyramid_levels_log_no_warning(caplog):
    image = Image.fromarray(PIXELS)
    image.save("phone.jpg", "MPO", save_all=True, append_images=[image.reduce(2)])
    with tifffile.TiffWriter("pyramid.tif") as writer:
        writer.write(PIXELS)
        writer.write(PIXELS[::2, ::2], subfiletype=1)
    assert read_image("phone.jpg").shape == read_image("pyramid.tif").shape == PIXELS.shape
    assert caplog.messages == []


@pytest.mark.parametrize("suffix", ["jpg", "webp", "avif"])
@pytest.mark.parametrize("metadata", [{"exif": make_exif(6)}, {"xmp": make_xmp(6)}], ids=["EXIF", "XMP"])
def test_orientation_matches_pillow(suffix, metadata):
    Image.fromarray(PIXELS).save(f"a.{suffix}", **metadata)
    with Image.open(f"a.{suffix}") as image:
        expected = np.array(ImageOps.exif_transpose(image))
        np.testing.assert_array_equal(read_image(image), expected)
    assert expected.shape == (12, 8, 3)
    assert_oriented_consistently(f"a.{suffix}", expected)


@pytest.mark.parametrize("values", [PIXELS, VALUES, VALUES[..., 0].copy()], ids=["8-bit", "16-bit RGB", "16-bit gray"])
@pytest.mark.parametrize("is_trailing", [False, True])
@pytest.mark.parametrize(
    ("chunk_type", "data"),
    [
        (b"eXIf", make_exif(6).removeprefix(b"Exif\0\0")),
        (b"iTXt", b"XML:com.adobe.xmp\0\0\0\0\0" + make_xmp(6)),
        (b"tEXt", b"Raw profile type exif\0\nexif\n0\n" + make_exif(6).hex().encode()),
    ],
    ids=["eXIf", "XMP", "raw profile"],
)
def test_png_orientation_is_read_before_and_after_the_pixel_data(values, is_trailing, chunk_type, data):
    write_files(".", {"a.png": insert_png_chunk(imagecodecs.png_encode(values), chunk_type, data, is_trailing)})
    assert_oriented_consistently("a.png", np.rot90(PIXELS if values.ndim == 3 else PIXELS[..., [0, 0, 0]], -1))
    assert inspect_image(Path("a.png"), decode=False).stored_size == (12, 8)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_tiff_orientation_is_equal_at_every_depth(orientation):
    image = Image.fromarray(PIXELS)
    image.getexif()[ExifTags.Base.Orientation] = orientation
    expected = np.array(ImageOps.exif_transpose(image))
    xmp = make_xmp(orientation)
    for tag in [(274, "H", 1, orientation), (700, "B", len(xmp), xmp)]:
        for values in (PIXELS, VALUES, PIXELS / np.float32(255)):
            tifffile.imwrite("a.tif", values, photometric="rgb", extratags=[tag])
            assert_oriented_consistently("a.tif", expected)


def test_plain_jpeg_and_png_are_validated_without_decoding(monkeypatch):
    png_content = insert_png_chunk(encode_pixels("PNG"), b"tEXt", b"date:create\0today", is_trailing=True)
    write_files(".", {"a.jpg": PIXELS, "a.png": png_content})
    for image_class in (Image.Image, PngImagePlugin.PngImageFile):
        monkeypatch.setattr(image_class, "load", lambda image: pytest.fail("the image was decoded"))
    for name in ("a.jpg", "a.png"):
        assert inspect_image(Path(name), decode=False).oriented_size == (12, 8)
