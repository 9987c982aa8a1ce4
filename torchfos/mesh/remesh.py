"""Isotropic remeshing: split long edges, collapse short ones, flip, and relax along the surface.

The topology is kept.
"""

import numpy as np
import torch

from torchfos.mesh.closest_points import find_closest_points
from torchfos.mesh.edge_operations import collapse_short_edges, flip_edges
from torchfos.mesh.geometry import compute_triangle_normals
from torchfos.mesh.surface import Surface
from torchfos.mesh.topology import Edges, build_adjacency_matrix, extract_submesh, find_edges

_ITERATION_COUNT = 8
_MAX_PASS_COUNT = 12
# Rounding, and so the pose, must not choose between edges of equal length.
_TIE_BREAK = (1.002, 1.001, 1.0)
_MAX_LENGTH_RATIO, _MIN_LENGTH_RATIO = 4 / 3, 4 / 5
# Taubin's pair of steps, which removes ripples and does not shrink.
_SMOOTHING = (0.5, -0.53) * 10


def remesh(surface: Surface, edge_length: float) -> Surface:
    """Return a smoothed float64 mesh of a clean, oriented surface, with nearly equal edges."""
    points, faces = surface.vertices.double().numpy(force=True), surface.faces.numpy(force=True)
    for _ in range(_ITERATION_COUNT):
        points, faces = _split_edges(points, faces, _MAX_LENGTH_RATIO * edge_length)
        points, faces = _collapse_edges(points, faces, edge_length)
        relaxed = torch.from_numpy(_relax_vertices(points, faces))
        points = find_closest_points(surface, relaxed)(surface.vertices.cpu().double()).numpy()
    edges = find_edges(faces)
    adjacency, is_interior = (
        build_adjacency_matrix(edges.endpoints, len(points)),
        ~_find_boundary_vertices(edges, len(points))[:, None],
    )
    for step in _SMOOTHING:
        points = points + step * is_interior * (
            adjacency @ points / adjacency.sum(1).clip(1)[:, None] - points
        )
    return extract_submesh(Surface(points, faces))[0]


def subdivide(surface: Surface, max_length: float) -> Surface:
    """Return the same surface, with edges halved until none is longer than `max_length`."""
    points, faces = _split_edges(
        surface.vertices.double().numpy(force=True), surface.faces.numpy(force=True), max_length
    )
    return Surface(torch.from_numpy(points).to(surface.vertices), faces)


def _compute_edge_lengths(points: np.ndarray, endpoints: np.ndarray) -> np.ndarray:
    return np.linalg.norm(points[endpoints[:, 0]] - points[endpoints[:, 1]], axis=1)


def _compute_normals(corners: np.ndarray) -> np.ndarray:
    return 2 * compute_triangle_normals(torch.from_numpy(corners)).numpy()


def _find_boundary_vertices(edges: Edges, vertex_count: int) -> np.ndarray:
    return np.bincount(edges.endpoints[edges.face_counts != 2].ravel(), minlength=vertex_count) > 0


def _gather_half_edges(faces: np.ndarray, half_edges: np.ndarray) -> np.ndarray:
    """Return (3, m): the start and end of each half-edge, and the opposite corner."""
    return faces[half_edges // 3, (half_edges + np.arange(3)[:, None]) % 3]


def _split_edges(
    points: np.ndarray, faces: np.ndarray, max_length: float
) -> tuple[np.ndarray, np.ndarray]:
    """Halve the edges that are too long; in each face, the longest first."""
    while True:
        edges = find_edges(faces)
        lengths = _compute_edge_lengths(points, edges.endpoints)
        is_long = lengths > max_length
        if not is_long.any():
            return points, faces
        # For each half-edge, the vertex that halves it, or -1.
        midpoints = np.where(is_long, len(points) + is_long.cumsum() - 1, -1)[
            edges.edge_indices
        ].reshape(-1, 3)
        lengths = lengths[edges.edge_indices].reshape(-1, 3) * (midpoints >= 0)
        points = np.concatenate([points, points[edges.endpoints[is_long]].mean(1)])
        while (cut := lengths.any(1)).any():
            half_edges = 3 * np.flatnonzero(cut) + (lengths[cut] * _TIE_BREAK).argmax(1)
            (a, b, c), (m, bc, ca) = (
                _gather_half_edges(faces, half_edges),
                _gather_half_edges(midpoints, half_edges),
            )
            _, long_bc, long_ca = _gather_half_edges(lengths, half_edges)
            none, zero = np.full_like(m, -1), np.zeros(len(m))
            faces, midpoints, lengths = (
                np.concatenate([old[~cut], np.stack(first, 1), np.stack(second, 1)])
                for old, first, second in (
                    (faces, (a, m, c), (m, b, c)),
                    (midpoints, (none, none, ca), (none, bc, none)),
                    (lengths, (zero, zero, long_ca), (zero, long_bc, zero)),
                )
            )


def _collapse_edges(
    points: np.ndarray, faces: np.ndarray, edge_length: float
) -> tuple[np.ndarray, np.ndarray]:
    """Collapse short edges in passes, each followed by flips, and drop the unused vertices."""
    is_boundary = _find_boundary_vertices(find_edges(faces), len(points))
    points, corners = np.concatenate([points, points[:1]]), faces.flatten()
    limits = _MIN_LENGTH_RATIO * edge_length, _MAX_LENGTH_RATIO * edge_length
    for _ in range(_MAX_PASS_COUNT):
        collapse_short_edges(points, corners, is_boundary, *limits)
        previous_count, corners = len(corners), corners[corners >= 0]
        if not flip_edges(points, corners) and len(corners) == previous_count:
            break
    is_used = np.bincount(corners, minlength=len(points)) > 0
    return points[is_used], (is_used.cumsum() - 1)[corners].reshape(-1, 3)


def _relax_vertices(points: np.ndarray, faces: np.ndarray) -> np.ndarray:
    """Move each interior vertex tangentially toward the centroid of its faces."""
    corners = points[faces]
    normals = _compute_normals(corners)
    areas = np.linalg.norm(normals, axis=1, keepdims=True)
    sums = np.zeros((len(points), 7))
    np.add.at(sums, faces, np.hstack([corners.mean(1) * areas, normals, areas])[:, None])
    is_interior = ~_find_boundary_vertices(find_edges(faces), len(points)) & sums[:, 3:6].any(1)
    shifts, normal_sums = (
        sums[is_interior, :3] / sums[is_interior, 6:] - points[is_interior],
        sums[is_interior, 3:6],
    )
    points = points.copy()
    points[is_interior] += (
        shifts
        - normal_sums
        * (np.vecdot(shifts, normal_sums) / np.vecdot(normal_sums, normal_sums))[:, None]
    )
    return points
