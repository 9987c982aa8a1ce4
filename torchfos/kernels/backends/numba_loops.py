"""Compiled loops over tiles of sixteen points. They visit each near pair once.

Points are packed as (tiles, vectors, 3, 16). Three levels of bounding boxes cull far pairs:
groups of sixteen tiles, single tiles, and each point against a tile. Sixteen boxes are stored as
one tile of two vectors, the low and the high corners.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import register_jitable

from torchfos.base.jit import jit_compile
from torchfos.kernels import formulas
from torchfos.kernels.backends import numba_simd as numba_simd
from torchfos.kernels.backends.numba_simd import (
    LANE_COUNT,
    VECTOR_SIZE,
    broadcast,
    compare_less,
    exp2,
    load,
    maximum,
    split_components,
    store,
    sum_lanes,
)
from torchfos.kernels.formulas import Formula

# The columns of a table of terms. EXPONENT is that of 2 per unit of r², or 0 for a term that is
# the fourth power of the one before.
EXPONENT, VALUE, FIRST_DERIVATIVE, SECOND_DERIVATIVE, CUTOFF_RADIUS_SQUARED = range(5)
PAIR_SIZE = 2 * VECTOR_SIZE
# Scratch memory has sixteen partial sums for each point of the row tile, then their profiles.
_PROFILES = LANE_COUNT * PAIR_SIZE
SCRATCH_SIZE = _PROFILES + LANE_COUNT * VECTOR_SIZE

_inline = register_jitable(forceinline=True, _nrt=False)
_compile = jit_compile(formulas, numba_simd, error_model="numpy", _nrt=False)


@_inline
def _pop_lowest_bit(bits: Any) -> tuple[int, int]:
    """Return the index of the lowest set bit, and the remaining bits."""
    return trailing_zeros(bits), bits & (bits - 1)  # type: ignore[call-arg]


@_inline
def _compute_box_distances(low: Any, high: Any, box: Any) -> Any:
    """Return the squared distances between boxes."""
    gap = maximum(maximum(low - box[1], box[0] - high), 0)
    return gap | gap


@_inline
def _broadcast_box(boxes: np.ndarray, tile: int) -> Any:
    return broadcast(boxes, tile // LANE_COUNT * PAIR_SIZE + tile % LANE_COUNT, 2)


@_inline
def _count_active_terms(table: np.ndarray, box_distances: Any) -> int:
    term_count = 1
    while term_count < len(table) and compare_less(
        box_distances, table[term_count, CUTOFF_RADIUS_SQUARED]
    ):
        term_count += 1
    return term_count


@_inline
def _evaluate_profile(squared_distance: Any, table: np.ndarray, term_count: int) -> Any:
    """Return k, -2k' and 4k'' of the first `term_count` terms."""
    e = exp2(squared_distance * table[0, EXPONENT])
    k, first_derivative, second_derivative = (
        e * table[0, VALUE],
        e * table[0, FIRST_DERIVATIVE],
        e * table[0, SECOND_DERIVATIVE],
    )
    for term in range(1, term_count):
        exponent = table[term, EXPONENT]
        e = exp2(squared_distance * exponent) if exponent else (e * e) * (e * e)
        k = k + e * table[term, VALUE]
        first_derivative = first_derivative + e * table[term, FIRST_DERIVATIVE]
        second_derivative = second_derivative + e * table[term, SECOND_DERIVATIVE]
    return k, first_derivative, second_derivative


@_inline
def _accumulate_pair(array: np.ndarray, offset: int, evaluate_pair: Any) -> None:
    first, second = load(array, offset, 2)
    store(array, offset, first + evaluate_pair[0])
    store(array, offset + VECTOR_SIZE, second + evaluate_pair[1])


@register_jitable(_nrt=False)
def _initialize_tile_sums(sums: np.ndarray, touched: np.ndarray, tile: int) -> None:
    """Clear a tile's sums when a chunk first adds to them; most tiles are never touched."""
    if not touched[tile]:
        touched[tile] = True
        for index in range(PAIR_SIZE):
            sums[tile, index] = 0


@_compile
def pack_rows(rows: np.ndarray, first: int, packed: np.ndarray) -> None:
    """Copy (batch, s, components) rows into (batch, tiles, all components, 16), from `first`."""
    for subject in range(rows.shape[0]):
        for point in range(rows.shape[1]):
            tile, lane = point >> 4, point & 15
            for component in range(rows.shape[2]):
                packed[subject, tile, first + component, lane] = rows[subject, point, component]


@_compile
def compute_bounding_boxes(
    inner: np.ndarray, high: int, point_count: int, boxes: np.ndarray
) -> None:
    """Bound each tile of `point_count` points (`high` is 0) or boxes (`high` is 3)."""
    for subject in range(inner.shape[0]):
        for tile in range(boxes.shape[1] * LANE_COUNT):
            for axis in range(3):
                minimum_value, maximum_value = np.inf, -np.inf
                for lane in range(min(LANE_COUNT, point_count - tile * LANE_COUNT)):
                    minimum_value = min(minimum_value, inner[subject, tile, axis, lane])
                    maximum_value = max(maximum_value, inner[subject, tile, high + axis, lane])
                boxes[subject, tile >> 4, axis, tile & 15] = minimum_value
                boxes[subject, tile >> 4, 3 + axis, tile & 15] = maximum_value


@_compile
def reduce_chunks(sums: np.ndarray, touched: np.ndarray, rows: np.ndarray) -> None:
    """Sum the chunks' (batch, chunks, tiles, 96) sums, in order, into (batch, s, 6) rows."""
    for subject in range(sums.shape[0]):
        for tile in range(sums.shape[2]):
            first = -1
            for chunk in range(sums.shape[1]):
                if touched[subject, chunk, tile]:
                    if first < 0:
                        first = chunk
                    else:
                        for index in range(PAIR_SIZE):
                            sums[subject, first, tile, index] += sums[subject, chunk, tile, index]
            for lane in range(min(LANE_COUNT, rows.shape[1] - tile * LANE_COUNT)):
                for component in range(6):
                    value = sums[subject, first, tile, component * LANE_COUNT + lane]
                    rows[subject, tile * LANE_COUNT + lane, component] = value


@functools.cache
def build_pair_sum_kernel(formula: Formula) -> Callable[..., None]:
    """Return the loop that sums `formula` over all near pairs.

    Its work comes in jobs: one chunk of one subject's tiles, paired with all later tiles. Each
    job has sums of its own, so the result does not depend on how threads share the jobs.
    """
    evaluate_pair, vector_count, derivative_count = (
        _inline(formula.evaluate_pair),
        formula.vector_count,
        formula.derivative_count,
    )
    stride = vector_count * VECTOR_SIZE

    @_compile
    def run_kernel(
        packed: np.ndarray,
        boxes: np.ndarray,
        groups: np.ndarray,
        table: np.ndarray,
        sums: np.ndarray,
        touched: np.ndarray,
        scratch: np.ndarray,
        first_job: int,
        last_job: int,
    ) -> None:
        _, chunk_count, tile_count = touched.shape
        cutoff_squared = table[0, CUTOFF_RADIUS_SQUARED]
        for job in range(first_job, last_job):
            subject, chunk = divmod(job, chunk_count)
            points, out, is_touched = packed[subject], sums[subject, chunk], touched[subject, chunk]
            tile_boxes, group_boxes = boxes[subject], groups[subject]
            for row_tile in range(
                chunk * tile_count // chunk_count, (chunk + 1) * tile_count // chunk_count
            ):
                for index in range(_PROFILES):
                    scratch[index] = 0
                (positions,) = load(points, row_tile * stride, 1)
                low, high = _broadcast_box(tile_boxes, row_tile)
                for group in range(row_tile // LANE_COUNT, len(tile_boxes)):
                    if group % LANE_COUNT == 0 or group == row_tile // LANE_COUNT:
                        box = load(group_boxes, group // LANE_COUNT * PAIR_SIZE, 2)
                        near_groups = compare_less(
                            _compute_box_distances(low, high, box), cutoff_squared
                        )
                    if not near_groups >> (group % LANE_COUNT) & 1:
                        continue
                    near_tiles = compare_less(
                        _compute_box_distances(low, high, load(tile_boxes, group * PAIR_SIZE, 2)),
                        cutoff_squared,
                    )
                    while near_tiles:
                        tile, near_tiles = _pop_lowest_bit(near_tiles)
                        tile += group * LANE_COUNT
                        if tile < row_tile:
                            continue
                        box_distances = _compute_box_distances(
                            positions, positions, _broadcast_box(tile_boxes, tile)
                        )
                        term_count = _count_active_terms(table, box_distances)
                        vectors_i = load(points, tile * stride, vector_count)
                        # Two short loops over the near points overlap better than one long one.
                        pending = near = compare_less(box_distances, cutoff_squared)
                        while pending:
                            lane, pending = _pop_lowest_bit(pending)
                            d = vectors_i[0] - broadcast(points, row_tile * stride + lane, 1)[0]
                            profile = _evaluate_profile(d | d, table, term_count)
                            for order in range(derivative_count + 1):
                                offset = _PROFILES + lane * VECTOR_SIZE + order * LANE_COUNT
                                store(scratch, offset, profile[order])
                        _initialize_tile_sums(out, is_touched, tile)
                        first, second = load(out, tile * PAIR_SIZE, 2)
                        while near:
                            lane, near = _pop_lowest_bit(near)
                            vectors_j = broadcast(points, row_tile * stride + lane, vector_count)
                            profile = split_components(
                                load(scratch, _PROFILES + lane * VECTOR_SIZE, 1)[0]
                            )
                            sums_i, sums_j = evaluate_pair(
                                vectors_i[0] - vectors_j[0], profile, vectors_i, vectors_j
                            )
                            first, second = first + sums_i[0], second + sums_i[1]
                            _accumulate_pair(scratch, lane * PAIR_SIZE, sums_j)
                        if tile != row_tile:  # Within one tile, `scratch` already has every pair.
                            store(out, tile * PAIR_SIZE, first)
                            store(out, tile * PAIR_SIZE + VECTOR_SIZE, second)
                _initialize_tile_sums(out, is_touched, row_tile)
                for lane in range(LANE_COUNT):
                    first, second = load(scratch, lane * PAIR_SIZE, 2)
                    for component, value in enumerate(sum_lanes(first) + sum_lanes(second)):
                        out[row_tile, component * LANE_COUNT + lane] += value

    return run_kernel


@functools.cache
def build_matrix_kernel() -> Callable[..., None]:
    """Return the loop that writes k between a range of tiles and a list of tiles into `out`."""

    @_compile
    def run_kernel(
        points: np.ndarray,
        boxes: np.ndarray,
        table: np.ndarray,
        rows: tuple[int, int],
        columns: np.ndarray,
        out: np.ndarray,
    ) -> None:
        for row_tile in range(rows[0], rows[1]):
            (positions,) = load(points, row_tile * VECTOR_SIZE, 1)
            for index in range(len(columns)):
                tile = columns[index]
                term_count = _count_active_terms(
                    table, _compute_box_distances(positions, positions, _broadcast_box(boxes, tile))
                )
                (vectors_i,) = load(points, tile * VECTOR_SIZE, 1)
                for lane in range(LANE_COUNT):
                    d = vectors_i - broadcast(points, row_tile * VECTOR_SIZE + lane, 1)[0]
                    row = (row_tile - rows[0]) * LANE_COUNT + lane
                    offset = row * out.shape[1] + index * LANE_COUNT
                    store(out, offset, _evaluate_profile(d | d, table, term_count)[0])

    return run_kernel
