"""The transforms of Winograd's algorithm."""

import pytest
import torch

from frcnn.model.backends.cpu import tiles


@pytest.mark.parametrize("tile_size", [3, 4, 6])
@pytest.mark.parametrize(("kind", "start"), [("input", -1), ("output", 0)])
def test_the_adjoint_is_the_transpose_of_the_tile_transform(tile_size, kind, start):
    arguments = tile_size, kind, tiles.AxisTiling(5, 2, start), tiles.AxisTiling(8, 3, start)
    pixel_count = 5 * 8
    coefficient_count = (tile_size + 2) ** 2 * 2 * 3
    # With one basis vector in every channel, the result is the matrix of the transform.
    matrix = tiles.transform_tiles(torch.eye(pixel_count).view(5, 8, -1), *arguments)
    adjoint = tiles.transform_tiles_adjoint(torch.eye(coefficient_count).view(-1, 2 * 3, coefficient_count), *arguments)
    assert matrix.count_nonzero() > 0
    torch.testing.assert_close(adjoint.flatten(0, 1), matrix.flatten(0, 1).T)
