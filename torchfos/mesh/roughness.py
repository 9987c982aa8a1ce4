"""Measures of spikes and noise on a mesh."""

from dataclasses import dataclass

import numpy as np
import scipy.sparse

from torchfos.base.jit import jit_compile
from torchfos.mesh.surface import Surface
from torchfos.mesh.topology import build_adjacency_matrix, find_edges


def _build_neighbor_mean(endpoints: np.ndarray, vertex_count: int) -> scipy.sparse.csr_array:
    """Return the (s, s) matrix that averages each vertex's neighbors along the (e, 2) edges.

    A vertex without neighbors is its own mean.
    """
    adjacency = build_adjacency_matrix(endpoints, vertex_count)
    adjacency += scipy.sparse.diags_array((adjacency.sum(1) == 0).astype(float))
    return scipy.sparse.csr_array(scipy.sparse.diags_array(1 / adjacency.sum(1)) @ adjacency)


@dataclass(frozen=True)
class Roughness:
    """Measures that need no other mesh, and depend little on a mesh's size or density.

    Attributes
    ----------
    spike_heights : (s,) array
        Each vertex's distance from the mean of its neighbors, in units of their RMS distance
        from that mean, or of the median edge if that is longer.
    crease_fraction : float
        The fraction of the edges' length at which the surface bends by over 90 degrees.
    """

    spike_heights: np.ndarray
    crease_fraction: float


@jit_compile()
def compute_edge_changes(
    displacements: np.ndarray, endpoints: np.ndarray, units: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return how much (s, 3) `displacements` change the (e, 2) edges, in their (e,) `units`.

    The results are each vertex's least change, (s,), and each edge's change, (e,). The least is
    small on a shifted slice, whose vertices move together, but not at a spike.
    """
    least, changes = np.empty(len(displacements)), np.empty(len(endpoints))
    least[:] = np.inf
    for edge in range(len(endpoints)):
        start, end, square = endpoints[edge, 0], endpoints[edge, 1], 0.0
        for axis in range(3):
            square += (displacements[start, axis] - displacements[end, axis]) ** 2
        changes[edge] = change = np.sqrt(square) / units[edge]
        least[start], least[end] = min(least[start], change), min(least[end], change)
    for vertex in range(len(least)):
        least[vertex] = 0 if least[vertex] == np.inf else least[vertex]
    return least, changes


def measure_roughness(surface: Surface) -> Roughness:
    vertices, faces = surface.vertices.double().numpy(), surface.faces.numpy()
    vertices, edges = vertices - np.median(vertices, 0), find_edges(faces)
    edge_length = np.median(np.linalg.norm(np.subtract(*vertices[edges.endpoints.T]), axis=1))
    neighbor_mean = _build_neighbor_mean(edges.endpoints, len(vertices))
    centers = neighbor_mean @ vertices
    variances = neighbor_mean @ np.vecdot(vertices, vertices) - np.vecdot(centers, centers)
    radii = np.sqrt(variances.clip(max(edge_length**2, 1e-300)))

    # Unlike the faces' normals, these two vectors do not depend on their orientation.
    start, end = vertices[edges.endpoints[edges.edge_indices[edges.half_edge_pairs[:, 0]]].T]
    opposite = vertices[np.roll(faces, 1, 1).ravel()[edges.half_edge_pairs.T]]
    is_crease = np.vecdot(*np.cross(opposite - start, end - start)) > 0
    lengths = np.linalg.norm(end - start, axis=1)
    return Roughness(
        np.linalg.norm(vertices - centers, axis=1) / radii,
        float(lengths[is_crease].sum() / max(lengths.sum(), 1e-300)),
    )
