"""Line charts over the unit square, rendered by matplotlib."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from PIL import Image

from ..drawing import Color
from ..figures import convert_color

# Dimensions in CSS pixels.
LEFT_MARGIN = 46
RIGHT_MARGIN = 10
TOP_MARGIN = 8
BOTTOM_MARGIN = 36

CSS_DPI = 96
PIXEL_RATIO = 2  # Image pixels per CSS pixel, so that charts are sharp on high-density displays.
FONT_SIZE = 8  # In points.
TEXT_COLOR = "#444444"
GRID_COLOR = "#d5d9e0"


class Curve(NamedTuple):
    """A polyline of N points."""

    x: np.ndarray  # (N,) in [0, 1]
    y: np.ndarray  # (N,) in [0, 1]
    color: Color


class ChartRenderer:
    """Renders any number of charts that have the same axes.

    Drawing the axes takes much longer than drawing a curve, so they are drawn once and restored for every chart.

    Attributes:
        width: the display width of a chart in CSS pixels.
    """

    def __init__(self, x_label: str, y_label: str, axes_size: int) -> None:
        """Draw axes of `axes_size` by `axes_size` CSS pixels. `x_label` and `y_label` are literal text."""
        # matplotlib is slow to import, and an evaluation without a report does not need it.
        from matplotlib.backends.backend_agg import FigureCanvasAgg
        from matplotlib.figure import Figure

        self.width = LEFT_MARGIN + axes_size + RIGHT_MARGIN
        height = BOTTOM_MARGIN + axes_size + TOP_MARGIN
        figure = Figure((self.width / CSS_DPI, height / CSS_DPI), dpi=CSS_DPI * PIXEL_RATIO, facecolor="white")
        bounds = (LEFT_MARGIN / self.width, BOTTOM_MARGIN / height, axes_size / self.width, axes_size / height)
        axes = figure.add_axes(bounds, facecolor="white")
        limits = (-0.015, 1.015)  # The padding prevents the clipping of a curve at exactly 0 or 1.
        axes.set(xlim=limits, ylim=limits, xticks=(0, 0.5, 1), yticks=(0, 0.5, 1), frame_on=False)
        axes.set_xlabel(x_label, fontsize=FONT_SIZE, color=TEXT_COLOR, parse_math=False)
        axes.set_ylabel(y_label, fontsize=FONT_SIZE, color=TEXT_COLOR, parse_math=False)
        axes.tick_params(length=0, labelsize=FONT_SIZE, labelcolor=TEXT_COLOR)
        axes.grid(color=GRID_COLOR)

        (self._line,) = axes.plot([], [], linewidth=1.8)
        self._canvas = FigureCanvasAgg(figure)
        self._canvas.draw()
        self._background = self._canvas.copy_from_bbox(figure.bbox)

    def render_curves(self, curves: Iterable[Curve]) -> Image.Image:
        """Return an RGB image of `curves` on the axes."""
        self._canvas.restore_region(self._background)
        for curve in curves:
            self._line.set_data(curve.x, curve.y)
            self._line.set_color(convert_color(curve.color))
            self._line.set_marker("o" if len(curve.x) == 1 else "none")  # A line through one point is invisible.
            self._line.set_markersize(3)
            self._canvas.figure.draw_artist(self._line)
        return Image.fromarray(np.asarray(self._canvas.buffer_rgba())).convert("RGB")
