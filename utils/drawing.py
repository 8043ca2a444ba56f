"""Drawing of labeled boxes on images, and image encoding."""

import base64
import colorsys
import contextlib
import importlib.util
import io
import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ..data.large_images import subsample_large_image
from ..data.transforms import get_resized_size

Color = tuple[int, int, int]  # RGB in 0..255

# Sizes in pixels. They scale up with images whose long side exceeds BASE_IMAGE_SIZE.
BASE_IMAGE_SIZE = 700
LINE_WIDTH = 2
FONT_SIZE = 13
LABEL_HEIGHT = 17
LABEL_PADDING = 3
BASE_BOX_SIZE = 60  # They also stay small enough for the median box, as they are for one of this size.
MAX_LABEL_COUNT = 1000  # Positioning the labels takes quadratic time.
MAX_JPEG_SIDE = 65_500
JPEG_OPTIONS: dict[str, Any] = {"quality": 88, "subsampling": 0}  # Chroma subsampling would blur thin colored lines.

_FIRST_HUE = 0.55
_GOLDEN_ANGLE = 0.381966  # As a fraction of a full turn.
_SATURATION_VALUE_PAIRS = ((0.85, 0.98), (0.95, 0.62), (0.42, 0.95))
_CLASSES_PER_PAIR = 7
_LUMA_WEIGHTS = (0.299, 0.587, 0.114)
_BLACK_TEXT_LUMA_THRESH = 115

# matplotlib's font covers Latin, Greek and Cyrillic. Chinese and Japanese text needs one of these system fonts.
_CJK_FONTS = ("msyh.ttc", "Hiragino Sans GB.ttc", "NotoSansCJK-Regular.ttc", "wqy-microhei.ttc", "wqy-zenhei.ttc")
_FIRST_CJK_CHARACTER = "\u2e80"


class BoxOverlay(NamedTuple):
    """A box to draw, with an optional text label."""

    box: Sequence[float]  # x1, y1, x2, y2 in pixels of the image before resizing
    color: Color
    label: str = ""
    line_width_factor: float = 1  # multiplies LINE_WIDTH


def get_class_color(class_index: int) -> Color:
    """Return the color of `class_index`, which is the same in all visualizations and reports.

    The hue advances by the golden angle, so that consecutive classes have dissimilar colors.
    """
    hue = (_FIRST_HUE + class_index * _GOLDEN_ANGLE) % 1
    saturation, value = _SATURATION_VALUE_PAIRS[class_index // _CLASSES_PER_PAIR % len(_SATURATION_VALUE_PAIRS)]
    red, green, blue = colorsys.hsv_to_rgb(hue, saturation, value)
    return round(255 * red), round(255 * green), round(255 * blue)


def make_class_overlays(
    boxes: np.ndarray,
    labels: Iterable[int],
    class_names: Sequence[str] | Mapping[int, str],
    scores: Iterable[float] | None = None,
) -> list[BoxOverlay]:
    """Return one overlay per box, in the color of its class and labeled with the class name.

    Args:
        boxes: (N, 4) x1, y1, x2, y2 in pixels.
        labels: N indices into `class_names`.
        class_names: the class names, by index.
        scores: N confidence scores to append to the class names, or None.
    """
    suffixes = [""] * len(boxes) if scores is None else [f" {score:.2f}" for score in scores]
    return [
        BoxOverlay(box, get_class_color(label), class_names[label] + suffix)
        for box, label, suffix in zip(boxes.tolist(), labels, suffixes, strict=True)
    ]


@cache
def find_cjk_font() -> ImageFont.FreeTypeFont | None:
    """Return the first installed font of `_CJK_FONTS`, or None."""
    for font_name in _CJK_FONTS:
        with contextlib.suppress(OSError):
            return ImageFont.truetype(font_name)
    return None


@lru_cache(maxsize=32)
def _load_font(size: int, needs_cjk: bool) -> ImageFont.FreeTypeFont:
    """Return a system CJK font if `needs_cjk` and one is installed, and otherwise matplotlib's DejaVu Sans."""
    if needs_cjk and (cjk_font := find_cjk_font()):
        return cjk_font.font_variant(size=size)
    module_spec = importlib.util.find_spec("matplotlib")  # Importing it would take longer than the drawing.
    assert module_spec is not None and module_spec.origin is not None
    return ImageFont.truetype(Path(module_spec.origin).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf", size)


def _find_label_rectangle(
    box: Sequence[float], label_size: tuple[int, int], image_size: tuple[int, int], occupied_rectangles: np.ndarray
) -> list[float] | None:
    """Return the first rectangle along the edges of `box` that overlaps no other label, or None if all do.

    Args:
        box: x1, y1, x2, y2 of the labeled box.
        label_size: width and height of the rectangle.
        image_size: width and height of the image, to which the rectangle's position is clamped.
        occupied_rectangles: (N, 4) x1, y1, x2, y2 of the labels already drawn.
    """
    x1, y1, x2, y2 = box
    label_width, label_height = label_size
    image_width, image_height = image_size
    for y in (y1 - label_height, y1, y2 - label_height, y2, y1 + label_height, y1 + 2 * label_height):
        for x in (x1, x2 - label_width):
            left = max(0, min(x, image_width - label_width))
            top = max(0, min(y, image_height - label_height))
            rectangle = [left, top, left + label_width, top + label_height]
            axis_overlaps = (occupied_rectangles[:, :2] < rectangle[2:]) & (occupied_rectangles[:, 2:] > rectangle[:2])
            if not axis_overlaps.all(axis=1).any():
                return rectangle
    return None


def _draw_labels(image: Image.Image, overlays: Sequence[BoxOverlay], style_scale: float) -> None:
    """Draw the labels of `overlays` on `image`, omitting any that would overlap an earlier label."""
    image_draw = ImageDraw.Draw(image)
    padding = LABEL_PADDING * style_scale
    label_height = round(LABEL_HEIGHT * style_scale)
    occupied_rectangles = np.zeros((0, 4))
    for overlay in [overlay for overlay in overlays if overlay.label][:MAX_LABEL_COUNT]:
        font = _load_font(round(FONT_SIZE * style_scale), needs_cjk=max(overlay.label) >= _FIRST_CJK_CHARACTER)
        label_width = round(font.getlength(overlay.label) + 2 * padding)
        rectangle = _find_label_rectangle(overlay.box, (label_width, label_height), image.size, occupied_rectangles)
        if rectangle is None:
            continue
        occupied_rectangles = np.vstack([occupied_rectangles, rectangle])
        image_draw.rectangle(rectangle, fill=overlay.color)
        text_color = "black" if np.dot(overlay.color, _LUMA_WEIGHTS) > _BLACK_TEXT_LUMA_THRESH else "white"
        text_position = (rectangle[0] + padding, rectangle[1] + label_height / 2)
        image_draw.text(text_position, overlay.label, fill=text_color, font=font, anchor="lm")


def _get_style_scale(image_size: tuple[int, int], overlays: Sequence[BoxOverlay]) -> float:
    """Return the factor of the line width and the font size, for `overlays` on an image of `image_size`."""
    box_sizes = [max(x2 - x1, y2 - y1) for (x1, y1, x2, y2), *_ in overlays]
    median_box_size = float(np.median(box_sizes)) if box_sizes else math.inf
    return max(1, min(max(image_size) / BASE_IMAGE_SIZE, median_box_size / BASE_BOX_SIZE))


def draw_boxes(
    pixels: np.ndarray | Image.Image,
    overlays: Sequence[BoxOverlay] = (),
    long_side: int | None = None,
    scale_to_boxes: bool = True,
) -> Image.Image:
    """Return a copy of an image with `overlays` drawn on it.

    Args:
        pixels: a PIL image, or an (H, W, 3) RGB array in 0..255.
        overlays: the boxes, in the coordinates of `pixels`. Earlier overlays are drawn over later ones.
        long_side: the length in pixels of the result's long side. None keeps the size of `pixels`, up to 80
            megapixels.
        scale_to_boxes: use thinner lines and smaller text for small boxes. In a video, their sizes would fluctuate.
    """
    if isinstance(pixels, Image.Image):
        image, original_size = pixels.copy(), pixels.size
    else:
        image = Image.fromarray(subsample_large_image(pixels).astype(np.uint8, copy=False))
        original_size = pixels.shape[1], pixels.shape[0]
    scale_factor = (long_side or min(max(image.size), MAX_JPEG_SIDE)) / max(original_size)
    size = get_resized_size(original_size, scale_factor)
    if size != image.size:
        image = image.resize(size, reducing_gap=2)
    if scale_factor != 1:
        overlays = [overlay._replace(box=[value * scale_factor for value in overlay.box]) for overlay in overlays]

    style_scale = _get_style_scale(image.size, overlays if scale_to_boxes else ())
    image_draw = ImageDraw.Draw(image)
    for overlay in reversed(overlays):
        line_width = max(1, round(LINE_WIDTH * style_scale * overlay.line_width_factor))
        image_draw.rectangle(list(overlay.box), outline=overlay.color, width=line_width)
    _draw_labels(image, overlays, style_scale)
    return image


def encode_jpeg(image: Image.Image) -> bytes:
    """Return `image` as a JPEG file."""
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", **JPEG_OPTIONS)
    return buffer.getvalue()


def encode_png(image: Image.Image) -> bytes:
    """Return `image` as a PNG file with a 256-color palette, which suits charts but not photographs."""
    buffer = io.BytesIO()
    image.convert("RGB").quantize(method=Image.Quantize.FASTOCTREE).save(buffer, "PNG")
    return buffer.getvalue()


def make_data_url(image: Image.Image, image_format: Literal["JPEG", "PNG"] = "JPEG") -> str:
    """Return a `data:` URL that contains `image`, encoded in `image_format`."""
    encoded_image = encode_png(image) if image_format == "PNG" else encode_jpeg(image)
    return f"data:image/{image_format.lower()};base64,{base64.b64encode(encoded_image).decode()}"
