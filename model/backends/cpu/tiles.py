"""The three linear transforms of Winograd's F(m x m, 3 x 3) convolution (Lavin and Gray, 2016).

An m x m tile of the output is `A^T [(G g G^T) * (B^T d B)] A`, for a filter g and an n x n input tile d. Here m is
`tile_size`, and n = m + 2. `transform_tiles` applies B^T or A to every tile of a strip, and `transform_tiles_adjoint`
is its transpose. Along one axis, either is a sparse matrix that multiplies channel vectors, so tiling, padding and
transforming are a single operation.

The cached tensors may have been created under `torch.inference_mode()`: never modify one or save one for backward.
"""

from functools import cache, lru_cache
from typing import Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.polynomial.polynomial import polyfromroots
from torch import Tensor

from .sparse import CSRMatrix

TileKind = Literal["input", "output"]

# By tile size. The last interpolation point is always infinity.
_INTERPOLATION_POINTS = {3: (0, 1, -1, 2), 4: (0, 1, -1, 2, -2), 6: (0, 1, -1, 2, -2, 0.5, -0.5)}


class AxisTiling(NamedTuple):
    """The positions of the tiles along one axis of a strip. Pixels outside the strip are zero."""

    pixel_count: int
    tile_count: int
    start: int  # the first pixel of the first tile; -1 is the zero padding


def _build_vandermonde_matrix(points: np.ndarray, column_count: int) -> np.ndarray:
    """Return (n, `column_count`): the powers of `points` (n - 1,), followed by the row of the point at infinity."""
    return np.vstack([np.vander(points, column_count, increasing=True), np.eye(column_count)[-1]])


@cache
def _get_transform_matrices(tile_size: int) -> dict[str, Tensor]:
    """Return B^T ("input", n x n), A ("output", n x m) and G ("filter", n x 3) for `tile_size`, by Toom-Cook."""
    points = np.array(_INTERPOLATION_POINTS[tile_size], dtype=np.float64)
    numerators = []  # of the Lagrange basis polynomials
    denominators = []
    for index, point in enumerate(points):
        other_points = np.delete(points, index)
        numerators.append(np.append(polyfromroots(other_points), 0))
        denominators.append(np.prod(point - other_points))
    matrices = {
        "input": np.vstack([*numerators, polyfromroots(points)]),
        "output": _build_vandermonde_matrix(points, tile_size),
        "filter": _build_vandermonde_matrix(points, 3) / np.array([*denominators, 1])[:, None],
    }
    return {name: torch.from_numpy(matrix).float() for name, matrix in matrices.items()}


def _build_band_matrix(tile_size: int, kind: TileKind, tiling: AxisTiling) -> Tensor:
    """Return the dense matrix (n * tile_count, pixel_count) that applies the `kind` transform to a line of `tiling`."""
    matrix = _get_transform_matrices(tile_size)[kind]
    coefficient_count, pixels_per_tile = matrix.shape
    tile_indices = torch.arange(tiling.tile_count, dtype=torch.int64)[:, None]
    pixel_indices = tiling.start + tile_size * tile_indices + torch.arange(pixels_per_tile, dtype=torch.int64)
    is_inside = (pixel_indices >= 0) & (pixel_indices < tiling.pixel_count)
    # The pixels outside the strip are written to an extra column, which is then dropped.
    band_matrix = torch.zeros(coefficient_count, tiling.tile_count, tiling.pixel_count + 1, dtype=torch.float32)
    band_matrix[:, tile_indices, pixel_indices.where(is_inside, tiling.pixel_count)] = matrix[:, None]
    return band_matrix[..., :-1].flatten(0, 1)


@lru_cache(maxsize=128)
def _get_axis_transform(
    tile_size: int, kind: TileKind, tiling: AxisTiling, batch_shape: tuple[int, int, int], is_adjoint: bool
) -> CSRMatrix:
    """Return the map from pixels (outer, middle, pixel_count, inner) to (outer, n, middle, tile_count, inner).

    `outer` is the first dimension on both sides, so a thread reads the part that it wrote in the previous product.

    Args:
        tile_size: m.
        kind: "input" for B^T, "output" for A.
        tiling: of the transformed axis.
        batch_shape: outer, middle and inner, the sizes of the other dimensions.
        is_adjoint: return the transpose, which maps coefficients to pixels.
    """
    band_matrix = _build_band_matrix(tile_size, kind, tiling)
    if is_adjoint:
        band_matrix = band_matrix.T
    row_length = int((band_matrix != 0).sum(1).max())
    indices = band_matrix.abs().topk(row_length).indices  # Shorter rows are padded with zero entries.
    values = band_matrix.gather(1, indices)

    # Repeat the matrix over the batch dimensions.
    outer, middle, inner = batch_shape
    coefficient_count = tile_size + 2
    if is_adjoint:
        coefficient_indices = torch.arange(outer * coefficient_count * middle * tiling.tile_count, dtype=torch.int64)
        coefficient_indices = coefficient_indices.view(outer, coefficient_count, middle, tiling.tile_count)
        coefficient_indices = coefficient_indices.transpose(1, 2).flatten(2)
        indices = coefficient_indices[:, :, indices, None].mT
        values = values[:, None]
    else:
        line_indices = torch.arange(outer * middle, dtype=torch.int64).view(outer, 1, middle, 1, 1, 1)
        indices = indices.view(coefficient_count, 1, tiling.tile_count, 1, row_length)
        indices = indices + tiling.pixel_count * line_indices
        values = values.view(coefficient_count, 1, tiling.tile_count, 1, row_length)
    col_indices = indices.int() * inner + torch.arange(inner, dtype=torch.int32)[:, None]
    crow_indices = torch.arange(0, col_indices.numel() + 1, row_length, dtype=torch.int32)
    return CSRMatrix(crow_indices, col_indices.flatten(), values.expand(col_indices.shape).flatten())


def _get_axis_transforms(
    tile_size: int, kind: TileKind, y_tiling: AxisTiling, x_tiling: AxisTiling, is_adjoint: bool
) -> tuple[CSRMatrix, CSRMatrix]:
    """Return `_get_axis_transform` for the vertical axis `y_tiling` and for the horizontal axis `x_tiling`."""
    y_transform = _get_axis_transform(tile_size, kind, y_tiling, (1, 1, x_tiling.pixel_count), is_adjoint)
    x_transform = _get_axis_transform(tile_size, kind, x_tiling, (tile_size + 2, y_tiling.tile_count, 1), is_adjoint)
    return y_transform, x_transform


def transform_tiles(
    pixels: Tensor, tile_size: int, kind: TileKind, y_tiling: AxisTiling, x_tiling: AxisTiling
) -> Tensor:
    """Return the coefficients (n * n, tiles, C) of a strip.

    Args:
        pixels: (h, w, C), contiguous.
        tile_size: m.
        kind: "input" applies B^T to n x n tiles, and "output" applies A to m x m tiles.
        y_tiling: of the vertical axis.
        x_tiling: of the horizontal axis.
    """
    channel_count = pixels.shape[-1]
    y_transform, x_transform = _get_axis_transforms(tile_size, kind, y_tiling, x_tiling, is_adjoint=False)
    coefficients = x_transform @ (y_transform @ pixels.view(-1, channel_count))
    return coefficients.view((tile_size + 2) ** 2, -1, channel_count)


def transform_tiles_adjoint(
    coefficients: Tensor, tile_size: int, kind: TileKind, y_tiling: AxisTiling, x_tiling: AxisTiling
) -> Tensor:
    """Return pixels (h, w, C) for `coefficients` (n * n, tiles, C). `transform_tiles` documents the other arguments."""
    channel_count = coefficients.shape[-1]
    y_transform, x_transform = _get_axis_transforms(tile_size, kind, y_tiling, x_tiling, is_adjoint=True)
    pixels = y_transform @ (x_transform @ coefficients.view(-1, channel_count))
    return pixels.view(y_tiling.pixel_count, x_tiling.pixel_count, channel_count)


@cache
def get_filter_transform(tile_size: int) -> Tensor:
    """Return the matrix (n * n, 9) that maps a flattened 3 x 3 filter to its coefficients for `tile_size`."""
    matrix = _get_transform_matrices(tile_size)["filter"]
    return torch.kron(matrix, matrix)


@lru_cache(maxsize=16)
def _get_filter_adjoint(tile_size: int, out_channels: int) -> CSRMatrix:
    """Return the transpose of the filter transform as a map from (n * n, `out_channels`) to (`out_channels`, 9)."""
    adjoint = CSRMatrix.from_dense(get_filter_transform(tile_size).T.contiguous())
    channel_indices = torch.arange(out_channels, dtype=torch.int32)[:, None]
    row_stops = adjoint.crow_indices[1:] + channel_indices * len(adjoint.values)
    col_indices = adjoint.col_indices * out_channels + channel_indices
    return CSRMatrix(F.pad(row_stops.flatten(), (1, 0)), col_indices.flatten(), adjoint.values.repeat(out_channels))


def transform_filters_adjoint(coefficients: Tensor, tile_size: int) -> Tensor:
    """Return (9, K, C), the transposed filter transform for `tile_size` applied to `coefficients` (n * n, K, C)."""
    _, out_channels, in_channels = coefficients.shape
    taps = _get_filter_adjoint(tile_size, out_channels) @ coefficients.view(-1, in_channels)
    return taps.view(out_channels, 9, in_channels).transpose(0, 1).contiguous()
