"""Multiplication of a sparse matrix by a dense one, on which most of these kernels are built."""

import threading
import warnings
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

DENSITY_SAMPLE_STRIDE = 61

_warnings_lock = threading.Lock()


@cache
def _suppress_first_use_warnings() -> None:
    """Trigger and discard the warnings that torch emits for the first sparse CSR tensor of a process.

    Every constructor emits them, and `catch_warnings` is not thread-safe, so it is confined to this one call.
    """
    crow_indices = torch.zeros(1, dtype=torch.int32)
    col_indices = torch.zeros(0, dtype=torch.int32)
    values = torch.zeros(0, dtype=torch.float32)
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        torch.sparse_csr_tensor(crow_indices, col_indices, values, (0, 0))


def _compute_crow_indices(row_lengths: Tensor) -> Tensor:
    """Return the `crow_indices` (rows + 1,) of a matrix whose rows have `row_lengths` (rows,) entries."""
    return F.pad(row_lengths.cumsum(0, dtype=torch.int32), (1, 0))


class CSRMatrix(NamedTuple):
    """A matrix in compressed sparse row format. The field names are those of `torch.sparse_csr_tensor`."""

    crow_indices: Tensor  # (rows + 1,) int32: row i has the entries crow_indices[i] : crow_indices[i + 1]
    col_indices: Tensor  # (entries,) int32
    values: Tensor  # (entries,)

    @classmethod
    def from_dense(cls, matrix: Tensor) -> "CSRMatrix":
        """Return the nonzero entries of `matrix` (rows, columns)."""
        matrix = matrix.detach()
        row_count, column_count = matrix.shape
        flat_indices = np.flatnonzero(matrix.numpy() != 0)  # NumPy is several times faster at this than torch.
        crow_indices = flat_indices.searchsorted(np.arange(row_count + 1) * column_count).astype(np.int32)
        col_indices = flat_indices.astype(np.int32) % np.int32(column_count)
        values = matrix.take(torch.from_numpy(flat_indices))
        return cls(torch.from_numpy(crow_indices), torch.from_numpy(col_indices), values)

    @classmethod
    def from_diagonal_blocks(cls, blocks: Sequence["CSRMatrix"], columns_per_block: int) -> "CSRMatrix":
        """Return the block diagonal matrix of `blocks`, which start `columns_per_block` columns apart."""
        row_stops = []
        entry_count = 0
        for block in blocks:
            row_stops.append(block.crow_indices[1:] + entry_count)
            entry_count += len(block.values)
        crow_indices = F.pad(torch.cat(row_stops), (1, 0))
        col_indices = torch.cat([block.col_indices + index * columns_per_block for index, block in enumerate(blocks)])
        return cls(crow_indices, col_indices, torch.cat([block.values for block in blocks]))

    def get_row_lengths(self) -> Tensor:
        """Return the number of entries in every row: (rows,)."""
        return self.crow_indices.diff()

    def get_row_indices(self) -> Tensor:
        """Return the row index of every entry: (entries,)."""
        return torch.repeat_interleave(self.get_row_lengths(), output_size=len(self.values))

    def mask_rows(self, keep_mask: Tensor) -> "CSRMatrix":
        """Return a matrix of the same shape that has entries only in the rows where `keep_mask` (rows,) is true."""
        entry_indices = keep_mask.index_select(0, self.get_row_indices()).nonzero()[:, 0]
        crow_indices = _compute_crow_indices(self.get_row_lengths() * keep_mask)
        return CSRMatrix(crow_indices, self.col_indices.take(entry_indices), self.values.take(entry_indices))

    def transpose(self, column_count: int) -> "CSRMatrix":
        """Return the transpose of this matrix, which has `column_count` columns."""
        sort_keys = self.col_indices.numpy().astype(np.min_scalar_type(column_count))  # Radix sort needs <= 16 bits.
        order = torch.from_numpy(sort_keys.argsort(kind="stable"))
        crow_indices = _compute_crow_indices(self.col_indices.bincount(minlength=column_count))
        return CSRMatrix(crow_indices, self.get_row_indices().take(order), self.values.take(order))

    def __matmul__(self, dense: Tensor) -> Tensor:
        """Return the product (rows, N) with `dense` (columns, N). No gradient is recorded.

        A row of the product is a weighted sum of rows of `dense`, for which `embedding_bag` has a vectorized kernel.
        """
        return F.embedding_bag(
            self.col_indices,
            dense.detach(),
            self.crow_indices,
            mode="sum",
            per_sample_weights=self.values,
            include_last_offset=True,
        )

    def sampled_matmul(self, left: Tensor, right: Tensor) -> Tensor:
        """Return `left @ right.T` at the entries of this matrix, for `left` (rows, N) and `right` (columns, N)."""
        with _warnings_lock:
            _suppress_first_use_warnings()
        pattern = torch.sparse_csr_tensor(self.crow_indices, self.col_indices, self.values, (len(left), len(right)))
        return torch.sparse.sampled_addmm(pattern, left, right.T, beta=0).values()


def estimate_density(x: Tensor) -> float:
    """Return the fraction of nonzero values in a strided sample of `x`, which has any shape."""
    sample = x.flatten()[::DENSITY_SAMPLE_STRIDE]
    return float(sample.count_nonzero()) / max(1, len(sample))
