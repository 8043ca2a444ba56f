"""The decoders of large images, on small files: the fixture lowers the size from which they are used."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image
from support import make_random_image

from frcnn import InputError
from frcnn.data import image_files, large_images
from frcnn.data.images import inspect_image, read_image


def lower_pillow_limit(monkeypatch):
    for module in (image_files, large_images):
        monkeypatch.setattr(module, "MAX_PILLOW_PIXELS", 1000)


@pytest.mark.parametrize("orientation", [1, 3, 6, 7])
@pytest.mark.parametrize(
    ("name", "mode", "options"),
    [
        *(("a.jpg", mode, {}) for mode in ("RGB", "L")),
        ("a.jpg", "RGB", {"progressive": True}),
        *(("a.png", mode, {}) for mode in ("RGB", "RGBA", "L", "LA", "P", "1")),
        *(("a.tif", mode, {"compression": "tiff_lzw"}) for mode in ("RGB", "RGBA", "L")),
    ],
)
def test_pixels_and_metadata_equal_those_from_pillow(monkeypatch, name, mode, options, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(make_random_image(96, 64)).convert(mode).save(name, exif=exif, **options)
    expected = read_image(name), read_image(name, False), inspect_image(Path(name), False)
    lower_pillow_limit(monkeypatch)
    monkeypatch.setattr(Image, "open", None)
    np.testing.assert_equal((read_image(name), read_image(name, False), inspect_image(Path(name), False)), expected)


@pytest.mark.parametrize("options", [{"compression": "jpeg", "tile": (32, 32)}, {"bigtiff": True}])
def test_a_tiff_as_gis_programs_write_it_gives_rgb(monkeypatch, options):
    pixels = np.full((64, 96, 3), (200, 100, 20), np.uint8)
    tifffile.imwrite("a.tif", pixels, **options)
    lower_pillow_limit(monkeypatch)
    np.testing.assert_allclose(read_image("a.tif").astype(int), pixels, atol=2)


def test_other_color_formats_keep_the_lower_limit(monkeypatch):
    Image.new("CMYK", (96, 64)).save("a.jpg")
    tifffile.imwrite("a.tif", np.zeros((64, 96, 8), np.uint8), photometric="minisblack", planarconfig="contig")
    lower_pillow_limit(monkeypatch)
    for name in ("a.jpg", "a.tif"):
        with pytest.raises(InputError, match=r"its size is 96 x 64; expected .* RGB or grayscale"):
            read_image(name)


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif"])
def test_a_truncated_file_raises(monkeypatch, name):
    Image.fromarray(make_random_image(96, 64)).save(name)
    Path(name).write_bytes(Path(name).read_bytes()[:3000])
    lower_pillow_limit(monkeypatch)
    with pytest.raises(InputError, match=f"{name}: the image cannot be read"):
        inspect_image(Path(name), False)


@pytest.mark.slow
def test_a_400_megapixel_image_is_predicted_in_bounded_memory(run_directory):
    script = f"""
import resource, imagecodecs, numpy as np
from pathlib import Path
from frcnn import predictors
from frcnn.train import COMMANDS, cli
prepare_tile = predictors.prepare_tile
predictors.prepare_tile = lambda pixels: prepare_tile(pixels, 1 / 16)  # 676 full tiles would take minutes.
Path("a.jpg").write_bytes(imagecodecs.jpeg8_encode(np.zeros((20_000, 20_000), np.uint8)))
cli.run_command(COMMANDS, ["predict", "a.jpg", "--load_path={run_directory}", "--tile_size=1024", "--device=cpu"])
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert int(output.split()[-1]) * 1024 < 2.5e9  # The decoded image has 1.2 GB.
    assert Image.open("predictions/a.boxes.jpg").size == (6667, 6667)
