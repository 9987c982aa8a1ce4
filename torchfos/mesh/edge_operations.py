"""Compiled edge collapses and flips on an oriented mesh. Both keep its topology.

Corner 3i + k is vertex k of face i. Each vertex has a linked list of its corners. Edges are
visited in the order of their faces, so the result does not depend on the mesh's pose.
"""

import numpy as np

from torchfos.base.jit import jit_compile

type Vector = tuple[float, float, float]


@jit_compile()
def _subtract(points: np.ndarray, first: int, second: int) -> Vector:
    return (
        points[first, 0] - points[second, 0],
        points[first, 1] - points[second, 1],
        points[first, 2] - points[second, 2],
    )


@jit_compile()
def _dot(u: Vector, v: Vector) -> float:
    return u[0] * v[0] + u[1] * v[1] + u[2] * v[2]


@jit_compile()
def _compute_normal(points: np.ndarray, a: int, b: int, c: int) -> Vector:
    u, v = _subtract(points, b, a), _subtract(points, c, a)
    return u[1] * v[2] - u[2] * v[1], u[2] * v[0] - u[0] * v[2], u[0] * v[1] - u[1] * v[0]


@jit_compile()
def _link_corners(corners: np.ndarray, vertex_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each vertex's first corner and each corner's successor; -1 ends a list."""
    heads, successors = np.full(vertex_count, -1), np.full(len(corners), -1)
    for corner in range(len(corners)):
        successors[corner], heads[corners[corner]] = heads[corners[corner]], corner
    return heads, successors


@jit_compile()
def _get_neighbors(corners: np.ndarray, corner: int) -> tuple[int, int]:
    """Return the two vertices that follow `corner` in its face."""
    start = corner - corner % 3
    return corners[start + (corner + 1) % 3], corners[start + (corner + 2) % 3]


@jit_compile()
def collapse_short_edges(
    points: np.ndarray,
    corners: np.ndarray,
    is_boundary: np.ndarray,
    min_length: float,
    max_length: float,
) -> None:
    """Merge the endpoints of edges below `min_length`, in place; each vertex at most once.

    A collapse must flip no face and make no edge above `max_length`. `points` is (s + 1, 3), with
    a last row as workspace. The (3f,) `corners` of a removed face become -1. Vertices in the (s,)
    mask `is_boundary` move only along the boundary.
    """
    merged = len(points) - 1
    heads, successors = _link_corners(corners, merged)
    is_changed, marks = np.zeros(merged, np.bool_), np.full(merged, -1)
    for edge in range(len(corners)):
        a, b = corners[edge], _get_neighbors(corners, edge)[0]
        if a < 0 or is_changed[a] or is_changed[b]:
            continue
        offset = _subtract(points, b, a)
        if _dot(offset, offset) >= min_length**2:
            continue
        weight = 0.5 + 0.5 * is_boundary[b] - 0.5 * is_boundary[a]
        for axis in range(3):
            points[merged, axis] = points[a, axis] + weight * offset[axis]

        is_valid, face_count, common_count, neighbor_count = True, 0, 0, 0
        for side in range(2):
            vertex = b if side else a
            corner = heads[vertex]
            while corner >= 0 and is_valid:
                if corners[corner] >= 0:
                    c, d = _get_neighbors(corners, corner)
                    for neighbor in (c, d):
                        if neighbor != a and neighbor != b and marks[neighbor] != 2 * edge + side:
                            common_count += marks[neighbor] == 2 * edge
                            neighbor_count += 1
                            marks[neighbor] = 2 * edge + side
                            offset = _subtract(points, neighbor, merged)
                            is_valid &= _dot(offset, offset) <= max_length**2
                    if c == a + b - vertex or d == a + b - vertex:
                        face_count += side
                    else:
                        before = _compute_normal(points, vertex, c, d)
                        after = _compute_normal(points, merged, c, d)
                        is_valid &= _dot(before, after) >= -1e-6 * min_length**4
                corner = successors[corner]
        # The link condition; and a tetrahedron or a single face must remain.
        is_valid &= common_count == face_count and neighbor_count > 2 * common_count
        if not is_valid or face_count != (1 if is_boundary[a] and is_boundary[b] else 2):
            continue

        for axis in range(3):
            points[a, axis] = points[merged, axis]
        is_changed[a] = True
        is_boundary[a] |= is_boundary[b]
        corner = heads[b]
        while corner >= 0:
            c, d = _get_neighbors(corners, corner)
            if c == a or d == a:
                for index in range(corner - corner % 3, corner - corner % 3 + 3):
                    corners[index] = -1
            elif corners[corner] >= 0:
                corners[corner] = a
            corner = successors[corner]


@jit_compile()
def _compute_cosine(points: np.ndarray, apex: int, a: int, b: int) -> float:
    u, v = _subtract(points, a, apex), _subtract(points, b, apex)
    return _dot(u, v) / max(np.sqrt(_dot(u, u) * _dot(v, v)), 1e-300)


@jit_compile()
def flip_edges(points: np.ndarray, corners: np.ndarray) -> int:
    """Swap the diagonal of two faces whose opposite angles exceed 180 degrees together, in place.

    Each vertex takes part in at most one flip. Returns the number of flips.
    """
    heads, successors = _link_corners(corners, len(points))
    is_changed, flip_count = np.zeros(len(points), np.bool_), 0
    for edge in range(len(corners)):
        a, (b, c) = corners[edge], _get_neighbors(corners, edge)
        if a > b or is_changed[a] or is_changed[b] or is_changed[c]:
            continue
        twin = heads[b]
        while twin >= 0 and _get_neighbors(corners, twin)[0] != a:
            twin = successors[twin]
        if twin < 0:
            continue
        d = _get_neighbors(corners, twin)[1]
        if c == d or is_changed[d]:
            continue
        if _compute_cosine(points, c, a, b) + _compute_cosine(points, d, a, b) >= -1e-6:
            continue
        is_valid = _dot(_compute_normal(points, c, a, d), _compute_normal(points, d, b, c)) > 0
        corner = heads[c]
        while corner >= 0:
            following, preceding = _get_neighbors(corners, corner)
            is_valid &= following != d and preceding != d
            corner = successors[corner]
        if is_valid:
            corners[edge - edge % 3 + (edge + 1) % 3] = d
            corners[twin - twin % 3 + (twin + 1) % 3] = c
            is_changed[a] = is_changed[b] = is_changed[c] = is_changed[d] = True
            flip_count += 1
    return flip_count
