"""Figures as files of their own, in PNG and PDF. Their labels are literal text."""

import logging
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .drawing import Color, find_cjk_font
from .files import open_atomic

if TYPE_CHECKING:
    from matplotlib.figure import Figure

logger = logging.getLogger(__name__)

CREATOR = "frcnn, with matplotlib"  # This metadata distinguishes the files from a user's files with the same names.
METADATA_BY_SUFFIX = {".png": {"Software": CREATOR}, ".pdf": {"Creator": CREATOR, "CreationDate": None}}
PNG_DPI = 150
MISSING_GLYPH_PATTERN = "Glyph .* missing from"
LEGEND_ROW_COUNT = 22
STYLE: dict[Any, Any] = {
    "text.parse_math": False,
    "text.usetex": False,
    "pdf.fonttype": 42,  # TrueType. Many publishers reject the default, Type 3.
    "font.size": 9,
    "axes.grid": True,
    "grid.alpha": 0.3,
    "legend.frameon": False,
}


def get_figure_file_names(*stems: str) -> list[str]:
    """Return the names of the files that `create_figure` writes for `stems`."""
    return [stem + suffix for stem in stems for suffix in METADATA_BY_SUFFIX]


def has_figure_signature(path: Path) -> bool:
    """Return whether `create_figure` wrote the file `path`."""
    return path.suffix in METADATA_BY_SUFFIX and path.is_file() and CREATOR.encode() in path.read_bytes()


def convert_color(color: Color) -> str:
    """Return the RGB `color` in matplotlib's notation."""
    return "#{:02x}{:02x}{:02x}".format(*color)


def add_legend(figure: "Figure", handles: Sequence[Any], labels: Sequence[str]) -> None:
    """Add a legend of `handles` and `labels` to the right of all axes of `figure`, where it covers no curve."""
    if handles:
        column_count = (len(handles) - 1) // LEGEND_ROW_COUNT + 1
        figure.legend(
            handles, labels, loc="center left", bbox_to_anchor=(figure.subplotpars.right, 0.5), ncols=column_count
        )


@contextmanager
def _condense_font_messages(stem: str) -> Iterator[None]:
    """Hide the log of the PDF's font subsetting, and log one message about the figure `stem` if it lacks glyphs."""
    font_logger = logging.getLogger("fontTools")
    previous_level = font_logger.level
    font_logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(record=True) as caught_warnings:
            warnings.filterwarnings("always", MISSING_GLYPH_PATTERN)
            yield
    finally:
        font_logger.setLevel(previous_level)
    if any(re.match(MISSING_GLYPH_PATTERN, str(warning.message)) for warning in caught_warnings):
        logger.warning(f"the figure {stem} has characters that its fonts lack; for CJK, install Noto Sans CJK")


@contextmanager
def create_figure(directory: Path, stem: str, size: tuple[float, float]) -> "Iterator[Figure]":
    """Yield a figure of `size` inches, then write it to `directory` as `stem`.png and `stem`.pdf.

    The files are cropped or extended to fit the figure's content, including its legend.
    """
    # matplotlib is slow to import, and most commands do not need it.
    from matplotlib import font_manager, rc_context
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure

    style: dict[Any, Any] = STYLE | {"font.family": ["DejaVu Sans"]}
    if cjk_font := find_cjk_font():
        font_manager.fontManager.addfont(str(cjk_font.path))
        style["font.family"].append(str(cjk_font.getname()[0]))
    with rc_context(style), _condense_font_messages(stem):
        figure = Figure(figsize=size, dpi=PNG_DPI)
        yield figure
        # With bbox_inches="tight", `savefig` would draw each file twice.
        bounds = figure.get_tightbbox(FigureCanvasAgg(figure).get_renderer()).padded(0.05)
        for suffix, metadata in METADATA_BY_SUFFIX.items():
            with open_atomic(directory / f"{stem}{suffix}") as file:
                figure.savefig(file, format=suffix.removeprefix("."), bbox_inches=bounds, metadata=metadata)
