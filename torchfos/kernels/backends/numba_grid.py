"""Compiled loops of the particle-mesh sums: spread, convolve and interpolate.

A grid is a flat float32 array of (x, y, z, 4) nodes, whose fourth component is padding. The four
nodes along z of a cubic B-spline's support are then one SIMD vector. With W the spline, F the
filter and cotangents (a, b), the sums are derivatives of two fields,

    v = F * Σ_j p_j W(· - q_j),    u = F * Σ_j (a_j - p_j b_j·∇) W(· - q_j).

The geodesic sum is (v, -∇(p·v)), and its adjoint (∇(p·u + a·v - p·(b·∇)v), u - (b·∇)v).
"""

from typing import Any

import numpy as np
from numba.extending import register_jitable

from torchfos.base.jit import jit_compile
from torchfos.kernels.backends import numba_simd
from torchfos.kernels.backends.numba_simd import (
    LANE_COUNT,
    VECTOR_SIZE,
    load,
    load_lanes,
    store,
    sum_lanes,
)

NODE_SIZE = 4

# Row k has the coefficients of t**k in the weights of the four nodes.
_SPLINE = np.array([[1, 4, 1, 0], [-3, 0, 3, 0], [3, -6, 3, 0], [-1, 3, -3, 1]]) / 6
#: Those rows with each node's value in its four lanes, then a mask for each component.
LANE_CONSTANTS = np.vstack([_SPLINE.repeat(4, 1), np.tile(np.eye(3, 4), 4)]).astype(np.float32)

_inline = register_jitable(forceinline=True, _nrt=False, fastmath=True)
_compile = jit_compile(numba_simd, error_model="numpy", _nrt=False, fastmath=True)

#: The inverse spacing, the lattice index of node (0, 0, 0), and the strides of x and y.
type GridGeometry = tuple[np.float32, tuple[int, int, int], tuple[int, int]]


@_inline
def _evaluate_spline(t: Any, scale: Any) -> Any:
    """Return the four nodes' weights at offset `t`, and their first and second derivatives."""
    one, half, sixth = np.float32(1), np.float32(0.5), np.float32(1 / 6)
    s = one - t
    w0, w3, d0, d3 = sixth * s * s * s, sixth * t * t * t, -half * s * s, half * t * t
    w1 = np.float32(2 / 3) - t * t + np.float32(3) * w3
    d1 = np.float32(3) * d3 - t - t
    square = scale * scale
    return (
        (w0, w1, one - w0 - w1 - w3, w3),
        (scale * d0, scale * d1, -scale * (d0 + d1 + d3), scale * d3),
        (square * s, square * (t - s - s), square * (s - t - t), square * t),
    )


@_inline
def _locate_point(state: np.ndarray, point: int, geometry: Any, constants: np.ndarray) -> Any:
    """Return the offset of a point's first node, and its spline along x, y and, in lanes, z."""
    scale, origin, strides = geometry
    x, y, z = state[point, 0] * scale, state[point, 1] * scale, state[point, 2] * scale
    i, j, k = np.floor(x), np.floor(y), np.floor(z)
    offset = (int(i) - 1 - origin[0]) * strides[0] + (int(j) - 1 - origin[1]) * strides[1]
    offset += (int(k) - 1 - origin[2]) * NODE_SIZE
    t = z - k
    c0, c1 = load_lanes(constants, 0), load_lanes(constants, LANE_COUNT)
    c2, c3 = load_lanes(constants, 2 * LANE_COUNT), load_lanes(constants, 3 * LANE_COUNT)
    spline_z = (
        ((c3 * t + c2) * t + c1) * t + c0,
        ((c3 * (3 * t) + c2 * 2) * t + c1) * scale,
        (c3 * (3 * t) + c2) * (2 * scale * scale),
    )
    return offset, _evaluate_spline(x - i, scale), _evaluate_spline(y - j, scale), spline_z


@_inline
def _load_component_masks(constants: np.ndarray) -> Any:
    return load(constants, 4 * LANE_COUNT, 1)[0]


@_inline
def _repeat_vector(rows: np.ndarray, point: int, column: int, constants: np.ndarray) -> Any:
    """Return a point's 3-vector in the lanes of each of four nodes."""
    return (
        load_lanes(constants, 4 * LANE_COUNT) * rows[point, column]
        + load_lanes(constants, 5 * LANE_COUNT) * rows[point, column + 1]
        + load_lanes(constants, 6 * LANE_COUNT) * rows[point, column + 2]
    )


@_inline
def _contract_xy(grid: np.ndarray, offset: int, strides: Any, x: Any, y: Any) -> Any:
    """Sum over x and y: the field, and its derivatives by x, y, xx, xy and yy, in lanes of z."""
    f = fx = fy = fxx = fxy = fyy = load_lanes(grid, offset) * 0
    for i in range(4):
        start = offset + i * strides[0]
        g0, g1 = load_lanes(grid, start), load_lanes(grid, start + strides[1])
        g2, g3 = load_lanes(grid, start + 2 * strides[1]), load_lanes(grid, start + 3 * strides[1])
        value = g0 * y[0][0] + g1 * y[0][1] + g2 * y[0][2] + g3 * y[0][3]
        first = g0 * y[1][0] + g1 * y[1][1] + g2 * y[1][2] + g3 * y[1][3]
        second = g0 * y[2][0] + g1 * y[2][1] + g2 * y[2][2] + g3 * y[2][3]
        f, fx, fxx = f + value * x[0][i], fx + value * x[1][i], fxx + value * x[2][i]
        fy, fxy, fyy = fy + first * x[0][i], fxy + first * x[1][i], fyy + second * x[0][i]
    return f, fx, fy, fxx, fxy, fyy


@_inline
def _add_vector(out: np.ndarray, point: int, column: int, vector: Any) -> None:
    for axis in range(3):
        out[point, column + axis] += vector[axis]


@_inline
def _apply_taps(source: np.ndarray, offset: int, taps: np.ndarray, stride: int) -> Any:
    total = load(source, offset, 1)[0] * taps[0]
    for tap in range(1, len(taps)):
        pair = load(source, offset - tap * stride, 1)[0] + load(source, offset + tap * stride, 1)[0]
        total = total + pair * taps[tap]
    return total


@jit_compile()
def compute_bounds(state: np.ndarray) -> np.ndarray:
    """Return the (2, 3) lowest and highest coordinates of an (s, 6) state; NaN propagates."""
    bounds = np.empty((2, 3), state.dtype)
    for axis in range(3):
        low = high = checksum = state[0, axis]
        for point in range(len(state)):
            value = state[point, axis]
            low, high, checksum = min(low, value), max(high, value), checksum + value
        bounds[0, axis], bounds[1, axis] = low, high + 0 * checksum
    return bounds


@_compile
def spread_momenta(
    state: np.ndarray, geometry: GridGeometry, constants: np.ndarray, grid: np.ndarray
) -> None:
    """Add the source of v to `grid`, for an (s, 6) state."""
    strides = geometry[2]
    for point in range(len(state)):
        offset, x, y, z = _locate_point(state, point, geometry, constants)
        momentum = _repeat_vector(state, point, 3, constants) * z[0]
        for i in range(4):
            column = momentum * x[0][i]
            for j in range(4):
                node = offset + i * strides[0] + j * strides[1]
                store(grid, node, load_lanes(grid, node) + column * y[0][j])


@_compile
def spread_cotangents(
    state: np.ndarray,
    cotangent: np.ndarray,
    geometry: GridGeometry,
    constants: np.ndarray,
    grid: np.ndarray,
) -> None:
    """Add the source of u to `grid`, for an (s, 6) state and cotangent."""
    strides = geometry[2]
    for point in range(len(state)):
        offset, x, y, z = _locate_point(state, point, geometry, constants)
        p = _repeat_vector(state, point, 3, constants)
        a = _repeat_vector(cotangent, point, 0, constants)
        bx, by, bz = cotangent[point, 3], cotangent[point, 4], cotangent[point, 5]
        along_z, momentum = a * z[0] - p * z[1] * bz, p * z[0]
        for i in range(4):
            along_xz = along_z * x[0][i] - momentum * (bx * x[1][i])
            along_y = momentum * (by * x[0][i])
            for j in range(4):
                node = offset + i * strides[0] + j * strides[1]
                store(grid, node, load_lanes(grid, node) + along_xz * y[0][j] - along_y * y[1][j])


@_compile
def convolve_axis(
    source: np.ndarray, taps: np.ndarray, stride: int, accumulate: bool, out: np.ndarray
) -> None:
    """Filter a flat array with symmetric `taps`, `stride` elements apart; `taps[0]` is central."""
    last = len(source) - VECTOR_SIZE
    for offset in range(0, len(source), VECTOR_SIZE):
        total = load(source, offset, 1)[0] * taps[0]
        if accumulate:
            total = total + load(out, offset, 1)[0]
        for tap in range(1, len(taps)):
            if offset >= tap * stride:
                total = total + load(source, offset - tap * stride, 1)[0] * taps[tap]
            if offset + tap * stride <= last:
                total = total + load(source, offset + tap * stride, 1)[0] * taps[tap]
        store(out, offset, total)


@jit_compile(numba_simd)
def convolve_planes(
    source: np.ndarray, taps: np.ndarray, y_stride: int, x_stride: int, out: np.ndarray
) -> None:
    """Filter along z and y, one plane of constant x at a time so that it stays in the cache."""
    # Margins of zeros keep every tap of the plane's first and last vectors in bounds.
    margin = -(-len(taps) * y_stride // VECTOR_SIZE) * VECTOR_SIZE
    plane = np.zeros(x_stride + 2 * margin, np.float32)
    out[:x_stride], out[-x_stride:] = 0, 0
    for start in range(x_stride, len(source) - x_stride, x_stride):
        for offset in range(0, x_stride, VECTOR_SIZE):
            store(plane, margin + offset, _apply_taps(source, start + offset, taps, NODE_SIZE))
        for offset in range(0, x_stride, VECTOR_SIZE):
            store(out, start + offset, _apply_taps(plane, margin + offset, taps, y_stride))


@_compile
def interpolate_geodesic(
    state: np.ndarray, geometry: GridGeometry, constants: np.ndarray, v: np.ndarray, out: np.ndarray
) -> None:
    """Add Hamilton's equations in the field `v` to the (s, 6) `out`."""
    for point in range(len(state)):
        offset, x, y, z = _locate_point(state, point, geometry, constants)
        f, fx, fy, _, _, _ = _contract_xy(v, offset, geometry[2], x, y)
        p = -_repeat_vector(state, point, 3, constants)
        force = sum_lanes(fx * z[0] * p) + sum_lanes(fy * z[0] * p) + sum_lanes(f * z[1] * p)
        _add_vector(out, point, 0, sum_lanes(f * z[0] * _load_component_masks(constants)))
        _add_vector(out, point, 3, force)


@_compile
def interpolate_adjoint(
    state: np.ndarray,
    cotangent: np.ndarray,
    geometry: GridGeometry,
    constants: np.ndarray,
    v: np.ndarray,
    u: np.ndarray,
    out: np.ndarray,
) -> None:
    """Add the adjoint of Hamilton's equations in the fields `v` and `u` to the (s, 6) `out`."""
    for point in range(len(state)):
        offset, x, y, z = _locate_point(state, point, geometry, constants)
        p = _repeat_vector(state, point, 3, constants)
        a = _repeat_vector(cotangent, point, 0, constants)
        bx, by, bz = cotangent[point, 3], cotangent[point, 4], cotangent[point, 5]
        g, gx, gy, _, _, _ = _contract_xy(u, offset, geometry[2], x, y)
        f, fx, fy, fxx, fxy, fyy = _contract_xy(v, offset, geometry[2], x, y)
        difference = g - fx * bx - fy * by  # The coefficient of z[0] in u - (b·∇)v.
        by_x = ((gx - fxx * bx - fxy * by) * z[0] - fx * z[1] * bz) * p + fx * z[0] * a
        by_y = ((gy - fxy * bx - fyy * by) * z[0] - fy * z[1] * bz) * p + fy * z[0] * a
        by_z = (difference * z[1] - f * z[2] * bz) * p + f * z[1] * a
        by_momentum = (difference * z[0] - f * z[1] * bz) * _load_component_masks(constants)
        _add_vector(out, point, 0, sum_lanes(by_x) + sum_lanes(by_y) + sum_lanes(by_z))
        _add_vector(out, point, 3, sum_lanes(by_momentum))
