import numpy as np
import pytest
from dataset_support import VALID_XML, get_dataset_error, read_dataset
from PIL import ExifTags, Image
from support import make_random_image, make_voc_xml, write_files

from frcnn.config import SizeConfig
from frcnn.data.samples import read_input_image

INVALID_FILES_BY_MESSAGE = {
    "a.xml: there is no image": {"a.xml": VALID_XML, "b.jpg": None},
    "a.xml: it matches two images with the same stem": {"a.xml": VALID_XML, "a.jpg": None, "a.png": None},
    "a.xml: it declares the size 640 x 480, but a.jpg is 96 x 64": {
        "a.xml": make_voc_xml(size=(640, 480)),
        "a.jpg": None,
    },
    "a.jpg: it is not a JPEG": {"a.xml": VALID_XML, "a.jpg": "text"},
}


@pytest.mark.parametrize("message", INVALID_FILES_BY_MESSAGE)
def test_error_names_file_and_cause(message):
    assert message in get_dataset_error(INVALID_FILES_BY_MESSAGE[message])


def test_boxes_are_clipped_and_empty_boxes_are_reported(caplog):
    boxes = [(0, 0, 20, 20), (81, 51, 200, 200), (5, 5, 5, 9), (200, 5, 220, 9)]
    (annotation,) = read_dataset({"a.xml": make_voc_xml([("car", box) for box in boxes]), "a.jpg": None})
    assert annotation.filter_trainable().boxes.tolist() == [[0, 0, 19, 19], [80, 50, 96, 64]]
    assert len(annotation.boxes) == 4  # Evaluation counts the empty boxes too.
    assert "2 box(es) extend beyond the image" in caplog.text
    assert "a.xml: object 3 (car) has zero area" in caplog.text
    assert "a.xml: object 4 (car) is entirely outside the image" in caplog.text


@pytest.mark.parametrize(("declared_size", "is_rotated"), [((64, 96), True), ((96, 64), False), ((0, 0), True)])
def test_declared_size_determines_whether_exif_orientation_applies(declared_size, is_rotated):
    pixels = make_random_image(96, 64)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # 90 degrees clockwise
    write_files("dataset", {"a.xml": make_voc_xml(size=declared_size)})
    Image.fromarray(pixels).save("dataset/a.png", exif=exif)
    (annotation,) = read_dataset({})
    expected = np.rot90(pixels, -1) if is_rotated else pixels
    np.testing.assert_array_equal(read_input_image(annotation, SizeConfig()).pixels, expected)
