"""The compiled loop for a velocity field at points that carry no momenta.

It is apart from the sums over pairs, as it needs neither derivatives nor the pairs of such points.
"""

import functools
from collections.abc import Callable

import numpy as np

from torchfos.base.jit import jit_compile
from torchfos.kernels.backends import numba_loops, numba_simd
from torchfos.kernels.backends.numba_loops import (
    CUTOFF_RADIUS_SQUARED,
    PAIR_SIZE,
    _broadcast_box,
    _compute_box_distances,
    _count_active_terms,
    _evaluate_profile,
    _pop_lowest_bit,
)
from torchfos.kernels.backends.numba_simd import (
    LANE_COUNT,
    VECTOR_SIZE,
    broadcast,
    compare_less,
    load,
    store,
)


@functools.cache
def build_field_kernel() -> Callable[..., None]:
    """Return the loop that replaces packed `points` by Σ_j k(x, q_j) p_j, for `sources` (q, p)."""

    @jit_compile(numba_loops, numba_simd, error_model="numpy", _nrt=False)
    def run_kernel(
        points: np.ndarray,
        point_boxes: np.ndarray,
        sources: np.ndarray,
        source_boxes: np.ndarray,
        table: np.ndarray,
    ) -> None:
        cutoff_squared = table[0, CUTOFF_RADIUS_SQUARED]
        for point_tile in range(len(points)):
            (positions,) = load(points, point_tile * VECTOR_SIZE, 1)
            low, high = _broadcast_box(point_boxes, point_tile)
            total = positions * 0
            for group in range(len(source_boxes)):
                box = load(source_boxes, group * PAIR_SIZE, 2)
                near_tiles = compare_less(_compute_box_distances(low, high, box), cutoff_squared)
                while near_tiles:
                    tile, near_tiles = _pop_lowest_bit(near_tiles)
                    offset = (group * LANE_COUNT + tile) * PAIR_SIZE
                    (centers,) = load(sources, offset, 1)
                    distances = _compute_box_distances(centers, centers, (low, high))
                    term_count = _count_active_terms(table, distances)
                    near = compare_less(distances, cutoff_squared)
                    while near:
                        lane, near = _pop_lowest_bit(near)
                        center, momentum = broadcast(sources, offset + lane, 2)
                        d = positions - center
                        total = total + _evaluate_profile(d | d, table, term_count)[0] * momentum
            store(points, point_tile * VECTOR_SIZE, total)

    return run_kernel
