import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from frcnn.config import SizeConfig
from frcnn.data.augmentations import flip_horizontally
from frcnn.data.samples import make_training_sample, prepare_image


@given(st.integers(0, 30), st.integers(0, 20), st.integers(4, 30), st.booleans())
def test_boxes_follow_the_pixels_through_resize_and_flip(x, y, side, flip):
    pixels = np.zeros((50, 64, 3), np.uint8)
    pixels[y : y + side, x : x + side] = 255
    image = prepare_image(pixels, SizeConfig(min_size=125))
    sample = make_training_sample("a", image, np.array([[x, y, x + side, y + side]]), [0], flip=flip)
    sample = flip_horizontally(sample, np.random.default_rng(0))
    rows, columns = (sample.pixels[..., 0] > 127).nonzero().T
    np.testing.assert_allclose([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], sample.boxes[0], atol=1)
    assert sample.boxes[0, 0] == 2.5 * (64 - x - side if flip else x)
