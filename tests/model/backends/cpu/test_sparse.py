"""`CSRMatrix` against dense matrices."""

import subprocess
import sys
import warnings

import pytest
import torch

from frcnn.model.backends.cpu.sparse import CSRMatrix, estimate_density


@pytest.fixture
def matrix():
    return torch.randn(7, 5).relu()


def test_matmul_and_transpose_match_the_dense_matrix(matrix):
    sparse_matrix = CSRMatrix.from_dense(matrix)
    assert torch.equal(sparse_matrix @ torch.eye(5), matrix)
    assert torch.equal(sparse_matrix.transpose(5) @ torch.eye(7), matrix.T)


def test_mask_rows_zeroes_the_other_rows(matrix):
    keep_mask = torch.arange(7) % 3 == 1
    assert torch.equal(CSRMatrix.from_dense(matrix).mask_rows(keep_mask) @ torch.eye(5), matrix * keep_mask[:, None])


def test_from_diagonal_blocks_matches_block_diag(matrix):
    blocks = matrix, 2 * matrix[:3]
    actual = CSRMatrix.from_diagonal_blocks([CSRMatrix.from_dense(block) for block in blocks], 5)
    assert torch.equal(actual @ torch.eye(10), torch.block_diag(*blocks))


def test_sampled_matmul_does_not_replace_the_warnings_filters_after_its_first_call(matrix, monkeypatch):
    sparse_matrix = CSRMatrix.from_dense(matrix)
    left, right = torch.randn(7, 4), torch.randn(5, 4)
    sparse_matrix.sampled_matmul(left, right)
    with monkeypatch.context() as patch:
        patch.delattr(warnings, "catch_warnings")
        actual = sparse_matrix.sampled_matmul(left, right)
    torch.testing.assert_close(actual, (left @ right.T)[matrix != 0])


def test_sampled_matmul_emits_no_warning_in_a_new_process():
    script = """
import torch, warnings
from frcnn.model.backends.cpu.sparse import CSRMatrix
warnings.simplefilter("error")
filters = list(warnings.filters)
identity = torch.eye(3)
for _ in range(2):
    CSRMatrix.from_dense(identity).sampled_matmul(identity, identity)
assert warnings.filters == filters
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


def test_estimate_density_returns_the_nonzero_fraction():
    assert estimate_density(torch.rand(500, 500) < 0.2) == pytest.approx(0.2, abs=0.03)
    assert estimate_density(torch.zeros(0, 5)) == 0
