"""A sparse factorization D = Q' L diag(d) L' Q, applied to many right-hand sides at once.

SuperLU finds the factor. Its own solver takes one column at a time; the loop here reads each entry
of L once for a whole panel of columns, which fills the vector units.
"""

import numpy as np
import scipy.sparse
import scipy.sparse.linalg

from torchfos.base.jit import jit_compile

PANEL_WIDTH = 32
"""Columns that are best solved together."""


class SparseCholesky:
    """The factor of a symmetric positive definite (s, s) matrix."""

    def __init__(self, matrix: scipy.sparse.sparray) -> None:
        factor = scipy.sparse.linalg.splu(
            scipy.sparse.csc_array(matrix),
            permc_spec="MMD_AT_PLUS_A",
            diag_pivot_thresh=0,
            relax=4,
            panel_size=16,
            options={"SymmetricMode": True},
        )
        # Without pivoting U = diag(d) L', so U's columns are the rows of L diag(d).
        self._lower, self._upper = factor.L, factor.U
        self._pivots = self._upper.diagonal()
        self._position = factor.perm_c.copy()
        self._order = self._position.argsort()

    def whiten(self, right_hand_sides: np.ndarray) -> np.ndarray:
        """Return (s, k) columns W such that W'W = B' D^-1 B for the right-hand sides B."""
        return self._solve_lower(right_hand_sides) * np.sqrt(self._pivots)[:, None]

    def solve(self, right_hand_sides: np.ndarray) -> np.ndarray:
        """Return D^-1 applied to (s, k) columns."""
        values, lower = self._solve_lower(right_hand_sides), self._lower
        _solve_triangular(
            lower.indptr, lower.indices, lower.data, np.ones(len(values)), values, True
        )
        return values[self._position]

    def _solve_lower(self, right_hand_sides: np.ndarray) -> np.ndarray:
        values, upper = np.ascontiguousarray(right_hand_sides[self._order]), self._upper
        _solve_triangular(upper.indptr, upper.indices, upper.data, self._pivots, values, False)
        return values


@jit_compile(fastmath=True, error_model="numpy")
def _solve_triangular(
    row_starts: np.ndarray,
    columns: np.ndarray,
    entries: np.ndarray,
    diagonal: np.ndarray,
    values: np.ndarray,
    upper: bool,
) -> None:
    """Solve a triangular system, given by rows, in place for (s, k) values."""
    size, width = values.shape
    total = np.empty(width)
    for step in range(size):
        row = size - 1 - step if upper else step
        # The row is cleared, so that its diagonal entry adds nothing.
        for k in range(width):
            total[k], values[row, k] = values[row, k], 0.0
        start, stop = row_starts[row], row_starts[row + 1]
        # Four entries at a time, as loading and storing `total` limits the speed.
        for i in range(start, stop - 3, 4):
            a, b, c, d = entries[i], entries[i + 1], entries[i + 2], entries[i + 3]
            w, x, y, z = columns[i], columns[i + 1], columns[i + 2], columns[i + 3]
            for k in range(width):
                total[k] -= (
                    a * values[w, k] + b * values[x, k] + c * values[y, k] + d * values[z, k]
                )
        for i in range(stop - (stop - start) % 4, stop):
            a, w = entries[i], columns[i]
            for k in range(width):
                total[k] -= a * values[w, k]
        for k in range(width):
            values[row, k] = total[k] / diagonal[row]
