"""Closest points on a mesh, and interpolation of values from one mesh to another.

The search is exact. It descends a binary tree of boxes around faces sorted along a Morton curve,
nearer box first, and skips each box that is further away than the best face so far.
"""

from dataclasses import dataclass

import numpy as np
import torch

from torchfos.base.jit import jit_compile
from torchfos.mesh.geometry import compute_face_normals
from torchfos.mesh.surface import Surface

_LEAF_SIZE = 8
_SPHERE_TOLERANCE = 0.05


@dataclass(frozen=True)
class ClosestPoints:
    """For each of m points, the closest point of a mesh.

    Attributes
    ----------
    corners : (m, 3) int64 tensor
        The vertices of the face that it lies on.
    weights : (m, 3) float64 tensor
        Its barycentric coordinates there.
    distances : (m,) float64 tensor
        Its distance, in the mesh's unit.
    """

    corners: torch.Tensor
    weights: torch.Tensor
    distances: torch.Tensor

    def __call__(self, values: torch.Tensor) -> torch.Tensor:
        """Interpolate (s, ...) float values on the mesh to (m, ...) values at the points."""
        corner_values = values[self.corners]
        weights = self.weights.to(values.dtype).view(-1, 3, *[1] * (values.ndim - 1))
        # A NaN at a corner that has no weight must not propagate.
        return torch.where(weights > 0, weights * corner_values, 0).sum(1)


def find_closest_points(surface: Surface, points: torch.Tensor) -> ClosestPoints:
    """Find the closest point of `surface` to each of (m, 3) `points`. It releases the GIL."""
    vertices, queries = (
        np.ascontiguousarray(x.numpy(force=True), np.float64) for x in (surface.vertices, points)
    )
    faces = np.ascontiguousarray(surface.faces.numpy(force=True))
    if not (len(faces) and np.isfinite(vertices).all() and np.isfinite(queries).all()):
        raise ValueError("closest points need faces, and finite coordinates")
    codes = _compute_morton_codes(vertices, faces, vertices.min(), np.ptp(vertices))
    codes.sort()
    faces, nodes = faces[codes & (2**27 - 1)], _build_tree(codes)
    face_indices, weights, squared_distances = _search_tree(
        vertices, faces, nodes, _compute_bounding_boxes(vertices, faces, nodes), queries
    )
    results = (faces[face_indices], weights, np.sqrt(squared_distances))
    return ClosestPoints(*(torch.from_numpy(result).to(points.device) for result in results))


def find_closest_points_on_sphere(sphere: Surface, points: torch.Tensor) -> ClosestPoints:
    """Find (m, 3) `points` on a `sphere`. Both lie about the origin, at any radius."""
    unit, directions = (
        torch.nn.functional.normalize(x.double(), dim=1) for x in (sphere.vertices, points)
    )
    return find_closest_points(Surface(unit, sphere.faces), directions)


def find_nearest_normals(surface: Surface, points: torch.Tensor) -> torch.Tensor:
    """Return the (m, 3) unit normals of the faces that are closest to (m, 3) points."""
    normals = compute_face_normals(
        surface.vertices.to(points), find_closest_points(surface, points).corners
    )
    return torch.nn.functional.normalize(normals, dim=1, eps=1e-30)


def is_sphere(surface: Surface) -> bool:
    """Return whether all vertices lie at nearly one distance from the origin."""
    low, high = surface.vertices.norm(dim=1).aminmax()
    return bool(high - low < _SPHERE_TOLERANCE * high)


@jit_compile()
def _compute_morton_codes(
    vertices: np.ndarray, faces: np.ndarray, low: float, span: float
) -> np.ndarray:
    """Return (f,) keys: 36 bits of position on the curve, above 27 bits of face index."""
    codes, scale = np.arange(len(faces)), 4095 / 3 / max(span, 1e-300)
    for face in range(len(faces)):
        a, b, c = faces[face, 0], faces[face, 1], faces[face, 2]
        for axis in range(3):
            cell = int(
                (vertices[a, axis] + vertices[b, axis] + vertices[c, axis] - 3 * low) * scale
            )
            cell = (cell | cell << 16) & 0xFF0000FF
            cell = (cell | cell << 8) & 0xF00F00F
            cell = (cell | cell << 4) & 0xC30C30C3
            cell = (cell | cell << 2) & 0x249249249
            codes[face] |= cell << (27 + axis)
    return codes


@jit_compile()
def _build_tree(codes: np.ndarray) -> np.ndarray:
    """Return (nodes, 3) start face, stop face and first child (0 in a leaf); root first.

    A node is split where the leading bit of its sorted codes changes, which halves its cell.
    """
    nodes, node, node_count = np.zeros((2 * len(codes), 3), np.int64), 0, 1
    nodes[0, 1] = len(codes)
    while node < node_count:
        first, end = nodes[node, 0], nodes[node, 1]
        if end - first > _LEAF_SIZE:
            bit = 62
            while codes[first] >> bit == codes[end - 1] >> bit:
                bit -= 1
            split = first + np.searchsorted(codes[first:end], codes[end - 1] >> bit << bit)
            nodes[node, 2] = node_count
            nodes[node_count, 0], nodes[node_count, 1] = first, split
            nodes[node_count + 1, 0], nodes[node_count + 1, 1] = split, end
            node_count += 2
        node += 1
    return nodes[:node_count]


@jit_compile()
def _compute_bounding_boxes(
    vertices: np.ndarray, faces: np.ndarray, nodes: np.ndarray
) -> np.ndarray:
    """Return (nodes, 6) lowest and highest corners."""
    boxes = np.empty((len(nodes), 6))
    for node in range(len(nodes) - 1, -1, -1):
        child = nodes[node, 2]
        for axis in range(3):
            low, high = np.inf, -np.inf
            if child:
                low = min(boxes[child, axis], boxes[child + 1, axis])
                high = max(boxes[child, axis + 3], boxes[child + 1, axis + 3])
            else:
                for face in range(nodes[node, 0], nodes[node, 1]):
                    for corner in range(3):
                        value = vertices[faces[face, corner], axis]
                        low, high = min(low, value), max(high, value)
            boxes[node, axis], boxes[node, axis + 3] = low, high
    return boxes


@jit_compile()
def _search_tree(
    vertices: np.ndarray,
    faces: np.ndarray,
    nodes: np.ndarray,
    boxes: np.ndarray,
    points: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each point's closest face, the weights of its corners, and the squared distance."""
    face_indices, weights = np.zeros(len(points), np.int64), np.empty((len(points), 3))
    squared_distances = np.empty(len(points))
    stack, box_distances = np.empty(65, np.int64), np.empty(65)  # Each level uses up a bit of 63.
    for index in range(len(points)):
        point = (points[index, 0], points[index, 1], points[index, 2])
        best, depth, stack[0], box_distances[0] = np.inf, 1, 0, 0.0
        while depth:
            depth -= 1
            node = stack[depth]
            if box_distances[depth] >= best:
                continue
            child = nodes[node, 2]
            if child:
                left_distance, right_distance = (
                    _compute_box_distance(boxes, child, point),
                    _compute_box_distance(boxes, child + 1, point),
                )
                nearer = int(right_distance < left_distance)
                stack[depth], box_distances[depth] = (
                    child + 1 - nearer,
                    max(left_distance, right_distance),
                )
                stack[depth + 1], box_distances[depth + 1] = (
                    child + nearer,
                    min(left_distance, right_distance),
                )
                depth += 2
                continue
            for face in range(nodes[node, 0], nodes[node, 1]):
                squared_distance, u, v = _project_onto_face(vertices, faces, face, point)
                if squared_distance < best:
                    best, face_indices[index] = squared_distance, face
                    weights[index, 0], weights[index, 1], weights[index, 2] = 1 - u - v, u, v
        squared_distances[index] = best
    return face_indices, weights, squared_distances


type Vector = tuple[float, float, float]


@jit_compile(inline="always")
def _compute_box_distance(boxes: np.ndarray, node: int, point: Vector) -> float:
    """Return the squared distance to a box."""
    squared_distance = 0.0
    for axis in range(3):
        squared_distance += (
            max(boxes[node, axis] - point[axis], point[axis] - boxes[node, axis + 3], 0.0) ** 2
        )
    return squared_distance


@jit_compile(inline="always")
def _project_onto_face(vertices: np.ndarray, faces: np.ndarray, face: int, point: Vector) -> Vector:
    """Minimize |a + u e + v f - point|² over a face with edges e, f; return the value, u and v."""
    a, b, c = faces[face, 0], faces[face, 1], faces[face, 2]
    ee = ef = ff = ed = fd = 0.0
    for axis in range(3):
        e, f = vertices[b, axis] - vertices[a, axis], vertices[c, axis] - vertices[a, axis]
        d = point[axis] - vertices[a, axis]
        ee, ef, ff, ed, fd = ee + e * e, ef + e * f, ff + f * f, ed + e * d, fd + f * d
    determinant = ee * ff - ef * ef
    u, v = ff * ed - ef * fd, ee * fd - ef * ed
    if determinant > 1e-14 * ee * ff and u >= 0 and v >= 0 and u + v <= determinant:
        u, v = u / determinant, v / determinant
    else:  # The closest point lies on one of the three edges.
        across = _clamp_ratio(fd - ed + ee - ef, ee - 2 * ef + ff)
        minimum = np.inf
        for x, y in (
            (_clamp_ratio(ed, ee), 0.0),
            (0.0, _clamp_ratio(fd, ff)),
            (1 - across, across),
        ):
            excess = x * (x * ee + 2 * y * ef - 2 * ed) + y * (y * ff - 2 * fd)
            if excess < minimum:
                minimum, u, v = excess, x, y
    squared_distance = 0.0
    for axis in range(3):
        on = (1 - u - v) * vertices[a, axis] + u * vertices[b, axis] + v * vertices[c, axis]
        squared_distance += (on - point[axis]) ** 2
    return squared_distance, u, v


@jit_compile(inline="always")
def _clamp_ratio(numerator: float, denominator: float) -> float:
    return min(max(numerator / denominator, 0.0), 1.0) if denominator > 0 else 0.0
