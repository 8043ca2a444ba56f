import numpy as np

from frcnn.utils.drawing import BoxOverlay, draw_boxes, get_class_color, make_class_overlays

RED = (255, 0, 0)
BLUE = (0, 0, 255)


def test_boxes_are_scaled_and_the_first_overlay_is_on_top():
    pixels = np.zeros((50, 100, 3), np.uint8)
    box = (10, 10, 40, 40)
    image = draw_boxes(pixels, [BoxOverlay(box, RED), BoxOverlay(box, BLUE)], long_side=200)
    assert image.size == (200, 100)
    assert image.getpixel((20, 50)) == RED
    assert not pixels.any()


def test_labels_of_identical_boxes_do_not_overlap():
    box = (20, 40, 180, 90)
    image = draw_boxes(np.zeros((100, 200, 3), np.uint8), [BoxOverlay(box, RED, "a"), BoxOverlay(box, BLUE, "b")])
    assert image.getpixel((20, 24)) == RED
    assert image.getpixel((179, 24)) == BLUE


def test_class_overlays_show_class_name_and_score():
    overlays = make_class_overlays(np.array([[1, 2, 3, 4]]), [1], ["cat", "dog"], [0.456])
    assert overlays == [BoxOverlay([1, 2, 3, 4], get_class_color(1), "dog 0.46")]
