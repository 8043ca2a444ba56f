"""Conversion of tensors to the overlays, heatmaps and figures of the `explain` page."""

from collections.abc import Sequence

import numpy as np
import torch
from matplotlib import colormaps
from PIL import Image
from torch import Tensor

from ...model.structures import ImageBatch
from ..drawing import BoxOverlay, Color, draw_boxes, get_class_color

# The long side of a figure, in pixels. Two, three and six landscape figures fit in a row of the page.
LARGE_FIGURE_SIZE = 570
MEDIUM_FIGURE_SIZE = 375
SMALL_FIGURE_SIZE = 180

MAX_DRAWN_BOXES = 40
LABEL_MARGIN = 30
POINT_RADIUS = 1.5
THIN_LINE_FACTOR = 0.5
THICK_LINE_FACTOR = 1.5

YELLOW = (255, 214, 0)
GREEN = (0, 220, 90)
RED = (255, 70, 70)
GRAY = (170, 170, 170)
WHITE = (255, 255, 255)
MARGIN_COLOR = (60, 60, 60)


def convert_to_pil_image(images: ImageBatch) -> Image.Image:
    """Return the first image of `images`, without its padding."""
    width, height = images.image_sizes[0].int().tolist()
    pixels = images.tensor[0, :, :height, :width].permute(1, 2, 0)
    return Image.fromarray(pixels.to(torch.uint8).numpy())


def select_evenly(rows: Tensor, max_count: int) -> Tensor:
    """Return at most `max_count` of `rows` (N, ...), at evenly spaced indices."""
    return rows[torch.linspace(0, len(rows) - 1, min(len(rows), max_count)).round().long()]


def make_box_overlays(boxes: Tensor, color: Color, line_width_factor: float = THIN_LINE_FACTOR) -> list[BoxOverlay]:
    """Return overlays in `color` for at most `MAX_DRAWN_BOXES` of `boxes` (N, 4), at evenly spaced indices."""
    drawn_boxes = select_evenly(boxes, MAX_DRAWN_BOXES).tolist()
    return [BoxOverlay(box, color, line_width_factor=line_width_factor) for box in drawn_boxes]


def make_numbered_overlays(boxes: Tensor, boxes_per_color: int = 1) -> list[BoxOverlay]:
    """Return overlays for `boxes` (N, 4), labeled from 1. The color changes after every `boxes_per_color` boxes."""
    return [
        BoxOverlay(box, get_class_color(index // boxes_per_color), str(index + 1))
        for index, box in enumerate(boxes.tolist())
    ]


def make_point_overlays(points: Tensor, color: Color) -> list[BoxOverlay]:
    """Return a small square in `color` for every x, y row of `points` (N, 2)."""
    boxes = torch.cat([points - POINT_RADIUS, points + POINT_RADIUS], 1)
    return [BoxOverlay(box, color) for box in boxes.tolist()]


def make_grid_overlays(box: Sequence[float], bins_per_side: int, color: Color) -> list[BoxOverlay]:
    """Return the overlays in `color` that divide `box` into `bins_per_side` rows and columns."""
    x1, y1, x2, y2 = box
    x_edges = np.linspace(x1, x2, bins_per_side + 1).tolist()
    y_edges = np.linspace(y1, y2, bins_per_side + 1).tolist()
    overlays = []
    for row, column in np.ndindex(bins_per_side, bins_per_side):
        bin_box = [x_edges[column], y_edges[row], x_edges[column + 1], y_edges[row + 1]]
        overlays.append(BoxOverlay(bin_box, color, line_width_factor=THIN_LINE_FACTOR))
    return overlays


def compute_margin(image: Image.Image, overlays: Sequence[BoxOverlay]) -> int:
    """Return the pixels to add to every side of `image` so that it contains all `overlays` and their labels."""
    overhangs = [max(-x1, -y1, x2 - image.width, y2 - image.height) for (x1, y1, x2, y2), *_ in overlays]
    return max(0, int(max(overhangs, default=-LABEL_MARGIN)) + LABEL_MARGIN)


def draw_figure(
    image: Image.Image, overlays: Sequence[BoxOverlay] = (), long_side: int = LARGE_FIGURE_SIZE, margin: int = 0
) -> Image.Image:
    """Return a copy of `image` with `overlays` drawn on it.

    Args:
        image: the background.
        overlays: the boxes, in pixels of `image`.
        long_side: the length in pixels of the result's long side.
        margin: pixels added to every side of `image`, to show boxes that cross its boundary.
    """
    padded_image = Image.new("RGB", (image.width + 2 * margin, image.height + 2 * margin), MARGIN_COLOR)
    padded_image.paste(image, (margin, margin))
    shifted_overlays = [overlay._replace(box=[value + margin for value in overlay.box]) for overlay in overlays]
    return draw_boxes(padded_image, shifted_overlays, long_side)


def draw_heatmap(values: Tensor, size: tuple[int, int], max_value: float | None = None) -> Image.Image:
    """Return a heatmap in which black is 0, or the minimum of `values` if that is negative.

    Args:
        values: (rows, columns).
        size: the width and height of the result, in pixels.
        max_value: the value of the brightest color. The default is the maximum of `values`.
    """
    if max_value is None:
        max_value = float(values.max())
    min_value = min(float(values.min()), 0)  # A layer without a ReLU has negative outputs.
    normalized_values = (values - min_value) / (max_value - min_value or 1)
    pixels = colormaps["inferno"](normalized_values.numpy(), bytes=True)[..., :3]
    return Image.fromarray(pixels).resize(size, Image.Resampling.NEAREST)
