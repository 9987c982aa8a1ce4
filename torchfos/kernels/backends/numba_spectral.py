"""Products of wide Gaussians with many float32 columns, in time linear in the number of points.

Values are spread to a periodic grid by a B-spline, filtered in the Hartley basis, and interpolated.
The filter's cost does not depend on the number of Gaussians. Unlike the grids of a registration,
this one has no derivatives, and an error of a few parts in a million for white noise.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.interpolate import BSpline

from torchfos.base.chunking import iterate_chunks
from torchfos.base.jit import jit_compile
from torchfos.base.parallel import parallel_map
from torchfos.kernels.backends import numba_simd
from torchfos.kernels.backends.numba_simd import VECTOR_SIZE, load, store
from torchfos.kernels.splines import compute_filter_spectrum, estimate_filter_error

_ORDER = 8
# Of each term on the grid, as a fraction of the largest weight.
_TOLERANCE = 1e-6
_NODES_PER_WIDTH = 2.5 * 1.1 ** np.arange(32)
# A node has `VECTOR_SIZE` columns, and each thread holds two grids.
_MAX_NODE_COUNT = 2**19
# For one column, in the time of one pair of points on tiles.
_COST_PER_POINT, _COST_PER_NODE_MODE = 700, 1.6


@dataclass(frozen=True, eq=False)
class SpectralGrid:
    """A grid with `spacing` for the Gaussians of (k,) `widths` and `weights`.

    Its `periods` are the three axes' numbers of modes.
    """

    spacing: float
    periods: list[int]
    widths: np.ndarray
    weights: np.ndarray

    def add_product(self, points: np.ndarray, columns: np.ndarray, out: np.ndarray) -> None:
        """Add K @ `columns` to the (s, c) `out`, for (s, 3) `points`."""
        corners, offsets = np.divmod((points - points.min(0).astype(float)) / self.spacing, 1)
        x_count, y_count, z_count = shape = (corners.max(0).astype(int) + _ORDER).tolist()
        strides = y_count * z_count * VECTOR_SIZE, z_count * VECTOR_SIZE
        spline = BSpline(np.arange(1 - _ORDER, _ORDER + 1), np.eye(_ORDER), _ORDER - 1)
        starts = corners.astype(np.int64) @ (*strides, VECTOR_SIZE)
        stencils = starts, spline(offsets).astype(np.float32), strides
        bases = list(map(_build_hartley_basis, self.periods, shape, strict=True))
        spectrum = self._compute_spectrum().reshape(-1, 1)

        def multiply_axis(matrix: np.ndarray, grid: np.ndarray, axis: int) -> np.ndarray:
            """Apply `matrix` along `axis` of a grid whose earlier axes are in the Hartley basis."""
            return matrix @ grid.reshape(math.prod(self.periods[:axis]), matrix.shape[1], -1)

        def multiply_panel(span: slice) -> None:
            panel = np.zeros((len(points), VECTOR_SIZE), np.float32)
            panel[:, : span.stop - span.start] = columns[:, span]
            grid = np.zeros(x_count * strides[0], np.float32)
            _spread_rows(panel, *stencils, grid)
            for axis, basis in enumerate(bases):
                grid = multiply_axis(basis, grid, axis)
            grid = grid.reshape(-1, VECTOR_SIZE)
            grid *= spectrum
            for axis in reversed(range(len(bases))):
                grid = multiply_axis(bases[axis].T, grid, axis)
            _interpolate_rows(grid.ravel(), *stencils, panel)
            out[:, span] += panel[:, : span.stop - span.start]

        parallel_map(multiply_panel, list(iterate_chunks(columns.shape[1], 1, VECTOR_SIZE)))

    def _compute_spectrum(self) -> np.ndarray:
        x, y, z = (
            np.array([compute_filter_spectrum(f, w, _ORDER) for w in self.widths / self.spacing])
            for f in map(np.fft.fftfreq, self.periods)
        )
        spectrum = np.einsum("a,ax,ay,az->xyz", self.weights, x, y, z, optimize=True)
        # Subnormal products are slow.
        return np.where(spectrum > 1e-15 * spectrum.max(), spectrum, 0).astype(np.float32)


def plan_spectral_grid(
    terms: np.ndarray, extent: np.ndarray, point_count: int, count_pairs: Callable[[float], float]
) -> tuple[SpectralGrid | None, np.ndarray]:
    """Return the cheapest grid, if any is cheaper than tiles, and the `terms` left to the tiles.

    `count_pairs` estimates the pairs that tiles visit, given a squared cutoff radius.
    """
    widths, weights, cutoffs = terms[:, 0] ** -0.5, terms[:, 1], terms[:, -1]
    min_cost = count_pairs(cutoffs[0])
    best: tuple[SpectralGrid | None, np.ndarray] = None, terms
    for spacing in widths.max() / _NODES_PER_WIDTH:
        periods = np.ceil((extent + np.sqrt(cutoffs[0])) / spacing)
        cost = _COST_PER_POINT * point_count + _COST_PER_NODE_MODE * periods.prod() * periods.sum()
        if not (cost < min_cost and periods.prod() < _MAX_NODE_COUNT):
            break
        errors = np.array([_estimate_error(round(width / spacing, 2)) for width in widths])
        is_wide = errors * weights < _TOLERANCE * weights.max()
        cost += 0 if is_wide.all() else count_pairs(cutoffs[~is_wide][0])
        if cost < min_cost:
            grid = SpectralGrid(
                spacing, periods.astype(int).tolist(), widths[is_wide], weights[is_wide]
            )
            min_cost, best = cost, (grid, terms[~is_wide])
    return best


@functools.cache
def _estimate_error(nodes_per_width: float) -> float:
    return estimate_filter_error(nodes_per_width, _ORDER) if nodes_per_width > 1 else np.inf


def _build_hartley_basis(period: int, node_count: int) -> np.ndarray:
    """Return the (period, node_count) real basis in which every symmetric filter is diagonal."""
    angles = 2 * np.pi / period * np.outer(np.arange(period), np.arange(node_count))
    return ((np.cos(angles) + np.sin(angles)) / np.sqrt(period)).astype(np.float32)


@jit_compile(numba_simd, _nrt=False)
def _spread_rows(
    rows: np.ndarray,
    starts: np.ndarray,
    splines: np.ndarray,
    strides: tuple[int, int],
    grid: np.ndarray,
) -> None:
    for point in range(len(rows)):
        (row,) = load(rows, point * VECTOR_SIZE, 1)
        for i in range(_ORDER):
            for j in range(_ORDER):
                start = starts[point] + i * strides[0] + j * strides[1]
                weight = splines[point, 0, i] * splines[point, 1, j]
                for k in range(_ORDER):
                    node = start + k * VECTOR_SIZE
                    store(
                        grid, node, load(grid, node, 1)[0] + row * (weight * splines[point, 2, k])
                    )


@jit_compile(numba_simd, _nrt=False)
def _interpolate_rows(
    grid: np.ndarray,
    starts: np.ndarray,
    splines: np.ndarray,
    strides: tuple[int, int],
    rows: np.ndarray,
) -> None:
    for point in range(len(rows)):
        total = load(grid, starts[point], 1)[0] * 0
        for i in range(_ORDER):
            for j in range(_ORDER):
                start = starts[point] + i * strides[0] + j * strides[1]
                weight = splines[point, 0, i] * splines[point, 1, j]
                for k in range(_ORDER):
                    (node,) = load(grid, start + k * VECTOR_SIZE, 1)
                    total = total + node * (weight * splines[point, 2, k])
        store(rows, point * VECTOR_SIZE, total)
