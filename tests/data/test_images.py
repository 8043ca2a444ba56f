import struct
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image
from support import make_random_image, write_files

from frcnn import InputError
from frcnn.data.images import inspect_image, read_image

# Prints the frcnn modules that modify `warnings.filters` while they are imported. Dependencies add filters too, so the
# script attributes a modification to the first caller outside the `warnings` module.
WARNINGS_FILTER_SCRIPT = """
import importlib, pkgutil, sys, warnings

def trace_calls(function):
    def call_function(*arguments, **options):
        caller = sys._getframe(1).f_globals["__name__"]
        if caller.partition(".")[0] == "frcnn":
            print(caller)
        return function(*arguments, **options)
    return call_function

for name in ("filterwarnings", "simplefilter", "resetwarnings"):
    setattr(warnings, name, trace_calls(getattr(warnings, name)))

import frcnn
names = [module.name for module in pkgutil.iter_modules(frcnn.__path__, "frcnn.") if not module.ispkg]
for package in ("frcnn.data", "frcnn.model", "frcnn.utils"):
    path = importlib.import_module(package).__path__
    names += [module.name for module in pkgutil.walk_packages(path, package + ".")]
assert "frcnn.data.images" in names
for name in names:
    try:
        importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name != "triton":  # Only CUDA builds of torch include it.
            raise
assert not [entry for entry in warnings.filters if entry[2].__module__.startswith(("PIL", "frcnn"))]
"""


def write_image_with_declared_size(suffix, side_length):
    """Write a small image whose header declares `side_length` x `side_length` pixels, and return its path."""
    path = Path(f"a.{suffix}")
    Image.new("RGB", (96, 64)).save(path)
    content = bytearray(path.read_bytes())
    match suffix:
        case "png":
            struct.pack_into(">II", content, 16, side_length, side_length)
            struct.pack_into(">I", content, 29, zlib.crc32(content[12:29]))
        case "jpg":
            struct.pack_into(">HH", content, content.index(b"\xff\xc0") + 5, side_length, side_length)
        case "gif":
            struct.pack_into("<HH", content, 6, side_length, side_length)
        case "bmp":
            struct.pack_into("<ii", content, 18, side_length, side_length)
        case "webp":
            struct.pack_into("<HH", content, 26, side_length, side_length)
        case "tif":  # the values of the first two directory entries
            struct.pack_into("<I", content, 18, side_length)
            struct.pack_into("<I", content, 30, side_length)
    path.write_bytes(content)
    return path


@pytest.mark.parametrize(
    ("mode", "suffix"), [("L", "jpg"), ("P", "png"), ("RGBA", "png"), ("LA", "png"), ("CMYK", "jpg")]
)
def test_color_modes_are_converted_to_rgb(mode, suffix):
    Image.new("RGB", (9, 7), (102, 102, 102)).convert(mode).save(f"a.{suffix}")
    np.testing.assert_allclose(read_image(f"a.{suffix}"), np.full((7, 9, 3), 102), atol=1)


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_full_contrast_divides_16_bit_values_by_257(suffix):
    values = np.array([[0, 257, 1000, 65535]], np.uint16)
    Image.fromarray(values).save(f"a.{suffix}")
    for source in (f"a.{suffix}", values):
        np.testing.assert_array_equal(read_image(source, contrast="full")[0, :, 1], values[0] / np.float32(257))


def test_exif_orientation_is_applied_by_default():
    pixels = make_random_image(96, 64)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # 90 degrees clockwise
    Image.fromarray(pixels).save("a.png", exif=exif)
    np.testing.assert_array_equal(read_image("a.png"), np.rot90(pixels, -1))
    np.testing.assert_array_equal(read_image("a.png", apply_exif_orientation=False), pixels)


@pytest.mark.parametrize("suffix", ["jpg", "png", "bmp", "webp", "tif", "gif", "avif", "jp2", "ppm"])
def test_inspect_image_detects_truncation_without_decode_option(suffix):
    path = Path(f"a.{suffix}")
    write_files(".", {path.name: None})
    assert inspect_image(path, decode=False).oriented_size == (96, 64)
    content = path.read_bytes()
    path.write_bytes(content[: len(content) * 2 // 3])
    with pytest.raises(InputError, match=path.name):
        inspect_image(path, decode=False)


@pytest.mark.parametrize("suffix", ["jpg", "png", "bmp", "webp", "tif", "gif"])
@pytest.mark.parametrize("side_length", [9000, 9500, 16_000], ids=["our limit", "Pillow warning", "Pillow error"])
def test_oversized_image_raises_without_pillow_warning(suffix, side_length, recwarn):
    if suffix in ("jpg", "png", "tif"):
        side_length += 13_500  # These formats have a limit of 500 megapixels, which 22,500 x 22,500 exceeds.
    path = write_image_with_declared_size(suffix, side_length)
    with pytest.raises(InputError, match=rf"a\.{suffix}.*{side_length} x {side_length}.*80 megapixels"):
        read_image(path)
    assert not recwarn.list


def test_importing_frcnn_adds_no_warnings_filter():
    process = subprocess.run([sys.executable, "-c", WARNINGS_FILTER_SCRIPT], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert [line for line in process.stdout.splitlines() if line.startswith("frcnn")] == []


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (np.zeros((4, 4, 5, 3)), "1, 3 or 4 channels"),
        (np.full((9, 9), -1.0), "range from -1 to -1"),
        (np.full((9, 9), 1.02), "range is ambiguous"),
        (np.full((9, 9), np.nan), "range from nan"),
        (np.zeros((0, 9)), "its size is 9 x 0"),
        (7, "not int"),
    ],
)
def test_invalid_source_raises_input_error(source, cause):
    with pytest.raises(InputError, match=cause):
        read_image(source)
