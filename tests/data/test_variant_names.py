import pytest

from frcnn.data.variant_names import get_source_name

VARIANT_NAMES = ["aug_{}", "flipped_{}", "{}_aug_0_1", "{}_flip_h", "{}_horizontal_flip", "{}_flip_blur", "{} - Copy"]


@pytest.mark.parametrize("template", VARIANT_NAMES)
def test_variant_of_a_known_image(template):
    assert get_source_name("images/" + template.format("cat"), known_names={"cat"}) == "cat"


@pytest.mark.parametrize("name", ["p1aug1", "p1-rot90", "p1_jpg.rf.abc", "p1_flip_png.rf.abc"])
def test_variant_of_a_numbered_image_needs_no_original(name):
    assert get_source_name(name) == "p1"


@pytest.mark.parametrize(
    "name", ["carrot_1", "august_2", "flip", "frame_001", "x.rf", "black_rot_7", "cam1_aug_001", "dark_001"]
)
def test_ordinary_name_is_its_own_source(name):
    assert get_source_name(name, known_names={"car"}) == name
