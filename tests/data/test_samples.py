import pytest
from PIL import Image

from frcnn.config import SizeConfig
from frcnn.data.samples import read_input_image


def test_a_48_megapixel_image_is_resized_before_the_device_copy():
    Image.new("RGB", (8000, 6000), (10, 128, 250)).save("a.jpg")
    image = read_input_image("a.jpg", SizeConfig())
    assert image.pixels.shape == (600, 800, 3) and image.original_size == (8000, 6000)
    assert image.pixels[300, 400].tolist() == pytest.approx([10, 128, 250], abs=2)
