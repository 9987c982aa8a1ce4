"""Mesh connectivity: edges, adjacency, orientation and submeshes."""

from dataclasses import dataclass

import numpy as np
import torch
lazy from scipy.sparse import csr_array
lazy from scipy.sparse.csgraph import connected_components

from torchfos.mesh.geometry import compute_face_normals
from torchfos.mesh.surface import Surface
lazy from torchfos.mesh.closest_points import find_nearest_normals


@dataclass(frozen=True)
class Edges:
    """The edges of f faces. Half-edge 3i + k runs from corner k of face i to the next corner.

    Attributes
    ----------
    endpoints : (e, 2) array
        The vertices of each edge, the lower first.
    edge_indices : (3f,) array
        The edge that each half-edge lies on.
    face_counts : (e,) array
        How many faces meet there: 1 on a boundary, and more than 2 on a non-manifold edge.
    half_edge_pairs : (m, 2) array
        The two half-edges of each edge with two faces.
    """

    endpoints: np.ndarray
    edge_indices: np.ndarray
    face_counts: np.ndarray
    half_edge_pairs: np.ndarray


def find_edges(faces: np.ndarray) -> Edges:
    starts, ends = faces.ravel(), np.roll(faces, -1, 1).ravel()
    keys = np.minimum(starts, ends) << 32 | np.maximum(starts, ends)
    order = keys.argsort()
    is_first = np.diff(keys[order], prepend=-1) > 0
    first = np.flatnonzero(is_first)
    edge_indices = np.empty_like(order)
    edge_indices[order] = is_first.cumsum() - 1
    face_counts = np.diff(first, append=len(keys))
    return Edges(
        np.stack(np.divmod(keys[order[first]], 2**32), 1),
        edge_indices,
        face_counts,
        order[first[face_counts == 2, None] + [0, 1]],
    )


def build_adjacency_matrix(pairs: np.ndarray, node_count: int) -> csr_array:
    """Return the symmetric (node_count, node_count) matrix with ones at the (m, 2) `pairs`."""
    directed_pairs = np.concatenate([pairs, pairs[:, ::-1]])
    return csr_array(
        (np.ones(len(directed_pairs)), tuple(directed_pairs.T)), shape=(node_count, node_count)
    )


def _find_unique_rows(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the `index` and `inverse` of `np.unique(rows, axis=0)`, which sorts far slower."""
    order, inverse = np.lexsort(rows.T[::-1]), np.empty(len(rows), int)
    is_first = np.ones(len(rows), bool)
    is_first[1:] = (rows[order[1:]] != rows[order[:-1]]).any(1)
    inverse[order] = is_first.cumsum() - 1
    return order[is_first], inverse


def clean_and_orient_faces(surface: Surface, reference: Surface | None = None) -> Surface:
    """Return the same vertices with faces that are welded, deduplicated and oriented outward.

    Of coincident vertices, only the first stays in use. An open component has no outside; it is
    oriented like `reference`, which must lie near it, if that is given.
    """
    points, faces = surface.vertices.numpy(force=True), surface.faces.numpy(force=True)
    used = np.unique(faces)
    first, inverse = _find_unique_rows(points[used])
    faces = np.sort(used[first][inverse][np.searchsorted(used, faces)], 1)
    faces = faces[(np.diff(faces) > 0).all(1)]
    faces = faces[_find_unique_rows(faces)[0]]
    edges, node_count = find_edges(faces), len(faces)

    # Each face has two states, unchanged and flipped. Neighbors' states are linked where they
    # run along their edge in opposite directions, so a component has two consistent sets of states.
    face, neighbor = (edges.half_edge_pairs // 3).T
    is_inconsistent = np.equal(*faces.ravel()[edges.half_edge_pairs].T)
    links = np.block(
        [
            [face, face + node_count],
            [neighbor + node_count * is_inconsistent, neighbor + node_count * ~is_inconsistent],
        ]
    )
    states = connected_components(build_adjacency_matrix(links.T, 2 * node_count), directed=False)[
        1
    ].reshape(2, -1)
    faces = np.where((states[0] > states[1])[:, None], faces[:, ::-1], faces)
    component = states.min(0)

    vertices = surface.vertices.detach().cpu().double()
    normals = compute_face_normals(vertices, torch.from_numpy(faces)).numpy()
    centroids = vertices.numpy()[faces].mean(1)
    outward = centroids - np.average(centroids, 0, np.linalg.norm(normals, axis=1))
    is_open = np.isin(
        component, component[(edges.face_counts[edges.edge_indices] == 1).reshape(-1, 3).any(1)]
    )
    if reference is not None and is_open.any():
        outward[is_open] = find_nearest_normals(
            reference, torch.from_numpy(centroids[is_open])
        ).numpy()
    is_inward = np.bincount(component, (normals * outward).sum(1))[component] < 0
    return Surface(surface.vertices, np.where(is_inward[:, None], faces[:, ::-1], faces))


def extract_submesh(
    surface: Surface, mask: torch.Tensor | None = None
) -> tuple[Surface, torch.Tensor]:
    """Return the faces whose corners are all in the (s,) `mask`, and their vertices' old indices.

    A vertex on no such face has no area, so it is left out even if the mask keeps it.
    """
    faces = surface.faces if mask is None else surface.faces[mask[surface.faces].all(1)]
    indices, renumbered = faces.unique(return_inverse=True)
    return Surface(surface.vertices[indices], renumbered), indices
