"""The option `contrast`, for every kind of source."""

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from support import make_random_image, make_tiny_config, make_voc_xml, write_files

from frcnn import Detector, InputError, build_dataset
from frcnn.data.images import read_image

RGB_LEVELS = make_random_image(48, 32) // 51  # 0 to 5
RGB_LEVELS[:4] = 5  # The maximum is then frequent enough to be the 99.9th percentile.
GRAY_LEVELS = RGB_LEVELS[..., 0]
EXPECTED_RGB = RGB_LEVELS * 51.0
EXPECTED_GRAY = np.dstack([GRAY_LEVELS * 51.0] * 3)
THERMAL_VALUES = 7000 + GRAY_LEVELS.astype(np.uint16) * 80  # 7000 to 7400
RGB_VALUES = 1000 + RGB_LEVELS.astype(np.uint16)  # Only the low byte varies.
ALPHA = np.full_like(THERMAL_VALUES, 65535)


def assert_close(actual, expected):
    assert actual.dtype == np.float32 and actual.flags.c_contiguous
    np.testing.assert_allclose(actual, expected, atol=1e-3)


@pytest.mark.parametrize("suffix", ["png", "tif", "pgm", "jp2"])
def test_16_bit_grayscale_is_stretched_from_every_source(suffix, caplog):
    write_files(".", {f"a.{suffix}": THERMAL_VALUES})
    with Image.open(f"a.{suffix}") as image:
        arrays = THERMAL_VALUES, THERMAL_VALUES.astype(">u2"), THERMAL_VALUES.astype(np.int32) - 8000
        for source in (f"a.{suffix}", image, *arrays, torch.from_numpy(THERMAL_VALUES)):
            assert_close(read_image(source), EXPECTED_GRAY)
    assert caplog.messages == []


@pytest.mark.parametrize(
    ("dtype", "offset", "step"),
    [
        ("int16", -1000, 400),
        ("int32", -(10**9), 1),
        ("uint32", 2**31 - 2, 1),
        ("float16", 20, 2),
        ("float32", 290, 0.5),
        ("float32", 0, 1e-4),
        ("float64", -5, 1e-9),
    ],
)
def test_every_tiff_sample_type_is_stretched(dtype, offset, step):
    tifffile.imwrite("a.tif", (offset + GRAY_LEVELS * float(step)).astype(dtype))
    assert_close(read_image("a.tif"), EXPECTED_GRAY)


@pytest.mark.parametrize(
    ("values", "options"),
    [
        (RGB_VALUES, {}),
        (RGB_VALUES, {"compression": "lzw", "predictor": True, "byteorder": ">"}),
        (RGB_VALUES, {"tile": (16, 16), "bigtiff": True, "byteorder": ">"}),
        (RGB_VALUES, {"photometric": "minisblack", "planarconfig": "contig"}),
        (RGB_VALUES.transpose(2, 0, 1), {"planarconfig": "separate"}),
        (np.dstack([RGB_VALUES, ALPHA]), {}),
        (RGB_VALUES.astype(np.float32), {"compression": "zlib", "predictor": True}),
    ],
)
def test_color_tiff_keeps_its_bit_depth(values, options):
    tifffile.imwrite("a.tif", values, **{"photometric": "rgb"} | options)
    assert_close(read_image("a.tif"), EXPECTED_RGB)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (RGB_VALUES, EXPECTED_RGB),
        (np.dstack([RGB_VALUES, ALPHA]), EXPECTED_RGB),
        (np.dstack([THERMAL_VALUES, ALPHA]), EXPECTED_GRAY),
    ],
)
def test_multi_channel_png_and_jpeg_2000_keep_their_bit_depth(values, expected):
    write_files(".", {"a.png": imagecodecs.png_encode(values), "a.jp2": imagecodecs.jpeg2k_encode(values)})
    assert_close(read_image("a.png"), expected)
    assert_close(read_image("a.jp2"), expected)


def test_one_range_applies_to_all_channels():
    values = np.dstack([THERMAL_VALUES, THERMAL_VALUES + 400, THERMAL_VALUES])
    assert_close(read_image(values), EXPECTED_GRAY / 2 + [0, 127.5, 0])


@pytest.mark.parametrize(("outlier", "expected_level"), [(1e9, 255), (0, 0), (np.inf, 255), (np.nan, 0)])
def test_an_outlier_does_not_change_the_range(outlier, expected_level):
    values, expected = THERMAL_VALUES.astype(np.float32), EXPECTED_GRAY.copy()
    values[9, 9], expected[9, 9] = outlier, expected_level
    write_files(".", {"a.tif": values, "a.pfm": values})
    for source in ("a.tif", "a.pfm", Image.fromarray(values)):
        assert_close(read_image(source), expected)


@pytest.mark.parametrize(("dtype", "nodata"), [("uint16", "65535"), ("int16", "-9999"), ("float32", "nan")])
def test_gdal_nodata_is_excluded_from_the_range(dtype, nodata):
    values, expected = THERMAL_VALUES.astype(dtype), EXPECTED_GRAY.copy()
    values[16:], expected[16:] = float(nodata), 0
    tifffile.imwrite("a.tif", values, extratags=[(42113, "s", 0, nodata)])
    assert_close(read_image("a.tif"), expected)


def test_a_single_pixel_on_a_uniform_background_stays_visible():
    values = np.full((64, 64), 7000, np.uint16)
    values[5, 5] = 7010
    assert_close(read_image(values), np.dstack([values == 7010] * 3) * 255)


@pytest.mark.parametrize(
    ("value", "expected"), [(np.uint16(25700), 100), (np.float32(0.2), 51), (np.float32("nan"), 0)]
)
def test_a_constant_image_uses_its_nominal_range(value, expected, caplog):
    assert_close(read_image(Image.fromarray(np.full((8, 8), value))), np.full((8, 8, 3), expected))


@pytest.mark.parametrize("contrast", ["stretch", "full"])
def test_unit_range_float_file_is_multiplied_by_255(contrast):
    values = (0.1 + RGB_LEVELS * 0.16).astype(np.float32)
    tifffile.imwrite("rgb.tiff", values, photometric="rgb")
    assert_close(read_image("rgb.tiff", contrast=contrast), 25.5 + RGB_LEVELS * 40.8)


@pytest.mark.parametrize("contrast", ["stretch", "full"])
def test_8_bit_images_and_arrays_in_a_documented_range_are_unchanged(contrast, caplog):
    pixels = RGB_LEVELS + 100
    write_files(".", {"a.png": pixels, "a.tif": pixels})
    for source in ("a.png", "a.tif", pixels, pixels.astype(int), pixels / 1, pixels / 255, torch.tensor(pixels) / 255):
        np.testing.assert_allclose(read_image(source, contrast=contrast), pixels, atol=1e-4)
    assert caplog.messages == []


def test_full_contrast_keeps_the_high_byte_of_16_bit_color(caplog):
    values = RGB_LEVELS.astype(np.uint16) * 13_000
    write_files(".", {"a.png": imagecodecs.png_encode(values)})
    tifffile.imwrite("a.tif", values, photometric="rgb")
    for name in ("a.png", "a.tif"):
        np.testing.assert_array_equal(read_image(name, contrast="full"), values >> 8)
    assert caplog.messages == []


@pytest.mark.parametrize("channel_count", [1, 3])
@pytest.mark.parametrize(
    ("name", "encode"), [("warm.tiff", imagecodecs.tiff_encode), ("a.png", imagecodecs.png_encode)]
)
def test_full_contrast_warns_once_about_a_low_contrast_file(name, encode, channel_count, caplog):
    write_files(".", {name: encode(np.dstack([THERMAL_VALUES] * channel_count).squeeze())})
    for _ in range(2):
        assert read_image(name, contrast="full").max() < 29
    [message] = caplog.messages
    assert message.startswith(f"{name} uses only 7000..7400 of its 16 bits") and "--contrast=stretch" in message


@pytest.mark.parametrize("dtype", ["int16", "float32"])
def test_full_contrast_raises_for_values_outside_its_range(dtype):
    tifffile.imwrite("a.tif", GRAY_LEVELS.astype(dtype) - 1)
    with pytest.raises(InputError, match=r"a\.tif.*from -1 to 4.*--contrast=stretch"):
        read_image("a.tif", contrast="full")


@pytest.mark.parametrize("contrast", ["stretch", "full"])
def test_training_and_prediction_read_the_same_pixels(run_directory, contrast):
    annotation = make_voc_xml([("red", (5, 5, 25, 25))], (48, 32))
    write_files("data", {"train/a.png": THERMAL_VALUES, "train/a.xml": annotation})
    write_files("data", {"test/b.png": RGB_LEVELS, "test/b.xml": annotation})
    expected = EXPECTED_GRAY if contrast == "stretch" else np.dstack([THERMAL_VALUES / 257] * 3)
    dataset = build_dataset(make_tiny_config("data", None, contrast=contrast, flip=False))
    assert_close(dataset[0].image.pixels.numpy(), expected)

    detector = Detector.load(run_directory, device="cpu", contrast=contrast)
    expected_scores = detector.predict(expected).scores
    assert len(expected_scores) > 0
    for prediction in detector.stream(["data/train/a.png", THERMAL_VALUES, dataset.annotations[0]]):
        np.testing.assert_allclose(prediction.scores, expected_scores, atol=1e-5)
