import numpy as np
import skimage.transform
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import make_random_image

from frcnn.config import SizeConfig
from frcnn.data.transforms import flip_image, get_resize_scale, get_resized_size, resize_image

side_lengths = st.integers(4, 90)


@given(side_lengths, side_lengths, side_lengths, side_lengths)
def test_resize_matches_scikit_image_except_at_the_border(width, height, new_width, new_height):
    pixels = make_random_image(width, height)
    expected = skimage.transform.resize(pixels / 1, (new_height, new_width), mode="reflect", anti_aliasing=False)
    actual = resize_image(torch.from_numpy(pixels), (new_width, new_height))
    y_margin = new_height // height // 2 + 1
    x_margin = new_width // width // 2 + 1
    interior = slice(y_margin, -y_margin), slice(x_margin, -x_margin)
    np.testing.assert_allclose(actual[interior], expected[interior], atol=0.02)


@given(st.integers(1, 9000), st.integers(1, 9000))
def test_one_side_reaches_its_limit_and_neither_exceeds_it(width, height):
    scale = get_resize_scale((width, height), SizeConfig())
    short_side, long_side = sorted(get_resized_size((width, height), scale))
    assert 1 <= short_side <= 600 and long_side <= 1000
    assert short_side == 600 or long_side == 1000


@given(side_lengths, side_lengths)
def test_flip_image_matches_torch(width, height):
    image = torch.from_numpy(make_random_image(width, height))
    assert torch.equal(flip_image(image), image.flip(1))
