"""Subsets of a mesh's vertices, and the coarse mesh that a subset spans."""

import numpy as np
lazy from scipy.sparse import csr_array
lazy from scipy.sparse.csgraph import dijkstra

from torchfos.mesh.surface import Surface
lazy from torchfos.mesh.topology import find_edges

#: `select_sample_indices` returns at most this many indices.
MAX_SAMPLE_COUNT = 4096

_GOLDEN_RATIO = (5**0.5 - 1) / 2


def select_sample_indices(vertex_count: int) -> np.ndarray:
    """Return increasing indices that are evenly spread. Stored registrations depend on this rule.

    They have no constant stride, which could follow one line of a regular grid.
    """
    if vertex_count <= MAX_SAMPLE_COUNT:
        return np.arange(vertex_count)
    return np.unique((np.arange(MAX_SAMPLE_COUNT) * _GOLDEN_RATIO % 1 * vertex_count).astype(int))


def select_farthest_points(points: np.ndarray, count: int) -> np.ndarray:
    """Return `count` increasing indices of the (m, 3) `points`, by farthest-point sampling."""
    if count >= len(points):
        return np.arange(len(points))
    indices, distances = np.zeros(count, int), np.full(len(points), np.inf, np.float32)
    coordinates = np.ascontiguousarray(points.T, np.float32)
    for step in range(1, count):
        offsets = coordinates - coordinates[:, indices[step - 1], None]
        np.minimum(distances, np.square(offsets).sum(0), out=distances)
        distances[indices[step - 1]] = -1  # Coincident points must not repeat an index.
        indices[step] = distances.argmax()
    return np.sort(indices)


def find_geodesic_cells(surface: Surface, seeds: np.ndarray) -> np.ndarray:
    """Return each vertex's (s,) nearest of the (k,) `seeds` along edges, or -1 if none is linked.

    `seeds` are increasing vertex indices, and the result indexes them.
    """
    vertices, faces = surface.vertices.numpy(force=True), surface.faces.numpy(force=True)
    starts, ends = find_edges(faces).endpoints.T
    lengths = np.linalg.norm(vertices[starts] - vertices[ends], axis=1).clip(min=1e-30)
    graph = csr_array((lengths, (starts, ends)), shape=(len(vertices),) * 2)
    *_, sources = dijkstra(
        graph, directed=False, indices=seeds, min_only=True, return_predecessors=True
    )
    return np.where(sources >= 0, np.searchsorted(seeds, sources), -1)


def build_coarse_faces(faces: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """Return the mesh of the seeds: a face wherever three of the (s,) `cells` meet."""
    corners = cells[faces]
    return corners[(corners != np.roll(corners, 1, 1)).all(1)]
