"""`--tile_size`: the overlapping tiles of a large image, and the selection of those that training uses."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from ..config import TILE_OVERLAP_FRACTION, SizeConfig
from .annotation import Annotation, Window
from .transforms import Size

MIN_VISIBLE_FRACTION = 0.3  # of an object's area, for it to be an object of a tile
MIN_RELATIVE_SIZE = 0.01  # In the whole image, a smaller object would be under 8 pixels at the usual input sizes.


def _get_tile_spans(length: int, tile_size: int) -> list[tuple[int, int]]:
    """Return the start and stop of the fewest evenly spaced tiles that cover `length` with the required overlap."""
    if length <= tile_size:
        return [(0, length)]
    max_stride = math.floor(tile_size * (1 - TILE_OVERLAP_FRACTION))
    stride_count = math.ceil((length - tile_size) / max_stride)
    starts = [index * (length - tile_size) // stride_count for index in range(stride_count + 1)]
    return [(start, start + tile_size) for start in starts]


def get_tile_windows(size: Size, tile_size: int) -> list[Window]:
    """Return the tiles of an image of `size`, row by row. They have equal sizes, at most `tile_size` on each side."""
    column_spans, row_spans = (_get_tile_spans(length, tile_size) for length in size)
    return [Window(x1, y1, x2, y2) for y1, y2 in row_spans for x1, x2 in column_spans]


def _compute_areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2:] - boxes[:, :2]).prod(1)


def crop_annotation(annotation: Annotation, window: Window) -> Annotation:
    """Return the annotation of the tile `window`, with the objects that are sufficiently visible, clipped to it."""
    boxes = (annotation.boxes - window[:2] * 2).clip(0, window.size * 2)
    is_visible = _compute_areas(boxes) > MIN_VISIBLE_FRACTION * _compute_areas(annotation.boxes)
    tile_id = f"{annotation.id}@{window.x1},{window.y1}"
    return replace(annotation, id=tile_id, size=window.size, window=window, boxes=boxes).select(is_visible)


def _iterate_views(annotation: Annotation, tile_size: int) -> Iterator[Annotation]:
    """Yield the inputs that inference makes of the image of `annotation`: its tiles, and the whole of several."""
    assert annotation.size is not None
    windows = get_tile_windows(annotation.size, tile_size)
    for window in windows:
        yield crop_annotation(annotation, window)
    if len(windows) > 1:
        yield annotation.select(np.sqrt(_compute_areas(annotation.boxes)) >= MIN_RELATIVE_SIZE * max(annotation.size))


def select_training_views(annotations: Sequence[Annotation], tile_size: int) -> Sequence[Annotation]:
    """Return the samples of an epoch on `annotations`, which are unchanged if `tile_size` is 0.

    They are the whole images, the tiles with objects, and at most as many empty tiles, since most tiles of an aerial
    image are empty. The tiles are constant, so that their features can be cached.
    """
    if not tile_size:
        return annotations
    views = [view for annotation in annotations for view in _iterate_views(annotation, tile_size)]
    is_tile = np.array([view.window is not None for view in views], bool)
    has_objects = np.array([len(view.boxes) > 0 for view in views], bool)
    empty_tile_indices = np.random.default_rng(0).permutation(np.flatnonzero(is_tile & ~has_objects))
    dropped_indices = set(empty_tile_indices[(is_tile & has_objects).sum() :].tolist())
    return [view for index, view in enumerate(views) if index not in dropped_indices]


def count_training_samples(annotations: Sequence[Annotation], config: SizeConfig, source: SizeConfig | None) -> int:
    """Return the length of an epoch on `annotations`, for the unresolved `config` and a `source` model's options."""
    tile_size = config.get_explicit_options().get("tile_size", source.tile_size if source else 0)
    return len(select_training_views(annotations, tile_size))
