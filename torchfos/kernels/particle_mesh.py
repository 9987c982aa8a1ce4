"""Particle-mesh sums on the CPU: wide Gaussians on grids, and narrow ones on tiles.

A grid replaces exp(-|x - y|² / w²) by Σ W(x - g) F(g - h) W(y - h) over nodes g and h, with a cubic
B-spline W and a separable filter F. Its cost depends on neither the width nor the mesh's density.
The lattice is fixed in space, so the sums remain those of a Hamiltonian, and the adjoint is exact.
"""

import functools
import math
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
from scipy.spatial.distance import cdist

from torchfos.base.parallel import get_thread_count
from torchfos.kernels.backends import numba_grid
from torchfos.kernels.backends.numba_simd import LANE_COUNT, VECTOR_SIZE
from torchfos.kernels.backends.registry import BACKENDS, Backend, KernelSums, bind_terms
from torchfos.kernels.formulas import Formula
from torchfos.kernels.splines import compute_filter_spectrum

# Nanoseconds of a sum and its adjoint on one AVX2 core. Only their ratios matter.
_COST_PER_TILE_PAIR, _COST_PER_TILE_POINT = 3.0, 300
_COST_PER_GRID_POINT, _COST_PER_NODE, _COST_PER_NODE_TAP = 250, 6, 1.2
_COST_PER_GRID = 300_000
# Plans stay below half of this, so that the points may spread out.
_MAX_NODE_COUNT = 2**23
_MAX_NODES_PER_WIDTH = 24
_SAMPLE_SIZE = 24

_buffers = threading.local()


@functools.cache
def _design_filter(nodes_per_width: float, tolerance: float) -> np.ndarray:
    """Return the least-squares taps, from the central one, of a Gaussian between two splines."""
    taps = np.fft.irfft(compute_filter_spectrum(np.fft.rfftfreq(1024), nodes_per_width, 4))[:512]
    return taps[: np.flatnonzero(np.abs(taps) > tolerance * taps[0])[-1] + 1].astype(np.float32)


@dataclass(frozen=True, eq=False)
class Grid:
    """A lattice's spacing, and the filter of each Gaussian on it, times its weight's cube root."""

    spacing: float
    filters: list[np.ndarray]

    def compute_shape(self, extent: np.ndarray) -> np.ndarray:
        """Return the node counts for points within `extent`.

        Rows are separated by the filters' radius, and the first and last x are empty, so that the
        flat array can be filtered without regard to its rows.
        """
        radius = max(map(len, self.filters)) - 1
        return np.floor(extent / self.spacing + 0.01) + np.array([7, 5 + radius, 5 + radius])

    def estimate_cost(self, extent: np.ndarray, point_count: int) -> float:
        node_count = self.compute_shape(extent).prod()
        node_cost = sum(_COST_PER_NODE + _COST_PER_NODE_TAP * 2 * len(f) for f in self.filters)
        cost = _COST_PER_GRID + _COST_PER_GRID_POINT * point_count + node_cost * node_count
        return cost if node_count < _MAX_NODE_COUNT / 2 else math.inf

    def add_sums(
        self,
        rows: list[np.ndarray],
        bounds: np.ndarray,
        buffers: dict[str, np.ndarray],
        out: np.ndarray,
    ) -> None:
        """Add the geodesic sums of an (s, 6) state, or with a cotangent their adjoint, to `out`."""
        scale = np.float32(1 / self.spacing)
        x_count, y_count, z_count = map(int, self.compute_shape(bounds[1] - bounds[0]))
        y_stride = z_count * numba_grid.NODE_SIZE
        x_stride = -(-y_count * y_stride // VECTOR_SIZE) * VECTOR_SIZE
        origin = tuple((np.floor(bounds[0] * scale).astype(int) - [2, 1, 1]).tolist())
        layout = (scale, origin, (x_stride, y_stride)), numba_grid.LANE_CONSTANTS
        size = (2 + len(rows)) * x_count * x_stride
        if len(buffers.get("memory", ())) < size:  # torch aligns it to a cache line.
            buffers["memory"] = torch.empty(size * 3 // 2, dtype=torch.float32).numpy()
        source, temporary, *fields = buffers["memory"][:size].reshape(2 + len(rows), -1)
        spreaders = numba_grid.spread_momenta, numba_grid.spread_cotangents
        for index, field in enumerate(fields):
            source[:] = 0
            spreaders[index](*rows[: index + 1], *layout, source)
            for term, taps in enumerate(self.filters):
                numba_grid.convolve_planes(source, taps, y_stride, x_stride, temporary)
                numba_grid.convolve_axis(temporary, taps, x_stride, term > 0, field)
        interpolators = numba_grid.interpolate_geodesic, numba_grid.interpolate_adjoint
        interpolators[len(rows) - 1](*rows, *layout, *fields, out)


@dataclass(frozen=True, eq=False)
class ParticleMeshSums:
    """`GEODESIC` sums of a (batch, s, 6) float32 state, and with a cotangent their adjoint."""

    backend: Backend
    terms: torch.Tensor
    narrow_terms: torch.Tensor
    grids: list[Grid]

    def __call__(self, formula: Formula, *rows: torch.Tensor) -> torch.Tensor:
        subjects = zip(*(row.split(1) for row in rows), strict=True)
        sums = [self._sum_subject(formula, *subject) for subject in subjects]
        return sums[0] if len(sums) == 1 else torch.cat(sums)

    def _sum_subject(self, formula: Formula, *rows: torch.Tensor) -> torch.Tensor:
        arrays = [row[0].contiguous().numpy() for row in rows]
        bounds = numba_grid.compute_bounds(arrays[0])
        # The loops check no index. A diverged integration is too large, too far away or NaN.
        extent = np.maximum(bounds[1], 0).astype(float) - np.minimum(bounds[0], 0)
        if not self.grids[-1].compute_shape(extent).prod() < _MAX_NODE_COUNT:
            return self.backend.sum_pairs(formula, self.terms, *rows)
        sums, buffers = torch.zeros(rows[0].shape, dtype=torch.float32), vars(_buffers)

        def sum_on_grids() -> None:
            for grid in self.grids:
                grid.add_sums(arrays, bounds, buffers, sums[0].numpy())

        if not len(self.narrow_terms):
            sum_on_grids()
            return sums
        with ThreadPoolExecutor(1) as pool:
            # The tiles' many small jobs fill whatever the grids leave of the threads' time.
            finish_grids = (
                pool.submit(sum_on_grids).result if get_thread_count() > 1 else sum_on_grids
            )
            narrow_sums = self.backend.sum_pairs(formula, self.narrow_terms, *rows)
            finish_grids()
        return sums.add_(narrow_sums)


class SumPlanner:
    """Chooses between tiles and grids for the sums near a template's (s, 3) centered points."""

    def __init__(self, backend: Backend, points: torch.Tensor) -> None:
        self._backend, self._point_count = backend, len(points)
        self._allows_grids = BACKENDS[backend.name].supports_particle_mesh
        if self._allows_grids:
            coordinates = points.numpy()
            self._extent = np.ptp(coordinates, 0)
            stride = max(1, len(points) // _SAMPLE_SIZE)
            self._distances = np.sort(cdist(coordinates[::stride], coordinates).astype(np.float32))
            self._tile_radius = np.median(self._distances[:, min(LANE_COUNT, len(points)) - 1])

    def plan_sums(self, terms: torch.Tensor, nodes_per_width: float) -> KernelSums:
        """Return the cheapest sums of the table `terms`.

        A term on a grid has at least `nodes_per_width` nodes to its width. For white-noise momenta
        its relative error is 7% with 1.5 nodes and 0.5% with 3; for a cortex's, far less.
        """
        if self._allows_grids:
            by_width = terms[terms[:, 0].argsort()]
            plans = self._plan_grids(by_width, nodes_per_width)
            costs = [
                plan[0] + self._estimate_tile_cost(by_width[k:]) for k, plan in enumerate(plans)
            ]
            if split := int(np.argmin(costs)):
                return ParticleMeshSums(self._backend, terms, by_width[split:], plans[split][1])
        return bind_terms(self._backend, terms)

    def _estimate_tile_cost(self, terms: torch.Tensor) -> float:
        if not len(terms):
            return 0
        radius = math.sqrt(terms[:, -1].max()) + self._tile_radius
        pair_count = np.mean([row.searchsorted(radius) for row in self._distances]) / 2
        return self._point_count * (_COST_PER_TILE_POINT + _COST_PER_TILE_PAIR * float(pair_count))

    def _plan_grids(
        self, terms: torch.Tensor, nodes_per_width: float
    ) -> list[tuple[float, list[Grid]]]:
        """Return, for each k, the cost and grids of the cheapest plan for the k widest terms."""
        widths, factors = terms[:, 0].rsqrt().tolist(), np.cbrt(terms[:, 1].numpy()).tolist()
        tolerance = 0.02 / nodes_per_width**6
        plans: list[tuple[float, list[Grid]]] = [(0, [])]
        for stop in range(1, len(terms) + 1):
            spacing, candidates = widths[stop - 1] / nodes_per_width, []
            for start, (cost, grids) in enumerate(plans):
                if widths[start] < _MAX_NODES_PER_WIDTH * spacing:
                    filters = [
                        _design_filter(widths[term] / spacing, tolerance) * factors[term]
                        for term in range(start, stop)
                    ]
                    grid = Grid(spacing, filters)
                    grid_cost = grid.estimate_cost(self._extent, self._point_count)
                    candidates.append((cost + grid_cost, [*grids, grid]))
            plans.append(min(candidates, key=lambda plan: plan[0]))
        return plans
