"""The volume inside a surface."""

import math

import numpy as np
import torch
from scipy.sparse.csgraph import connected_components

from torchfos.mesh.geometry import compute_cone_volumes
from torchfos.mesh.surface import Surface
from torchfos.mesh.topology import build_adjacency_matrix, clean_and_orient_faces, find_edges


def compute_enclosed_volume(surface: Surface) -> float:
    """Return the volume, whatever the faces' orientation; NaN if the surface is open.

    A component inside another bounds a cavity.
    """
    surface = clean_and_orient_faces(surface.with_vertices(surface.vertices.detach().cpu()))
    faces = surface.faces.numpy()
    edges = find_edges(faces)
    if (edges.face_counts % 2).any():
        return math.nan
    adjacency = build_adjacency_matrix(edges.endpoints, len(surface.vertices))
    components = np.unique(connected_components(adjacency)[1][faces[:, 0]], return_inverse=True)[1]
    volumes = np.bincount(components, compute_cone_volumes(surface).numpy())
    corners, signs = surface.vertices.double()[surface.faces], np.ones(len(volumes))
    for index in np.flatnonzero(volumes < volumes.max()):
        points = corners[components == index, 0]
        # A component that merely overlaps another has some of these points outside it.
        extremes = points[torch.cat([points.argmin(0), points.argmax(0)])]
        angles = [np.bincount(components, _compute_solid_angles(corners - p)) for p in extremes]
        is_container = (np.min(angles, 0) > 2 * math.pi) & (volumes > volumes[index])
        signs[index] = (-1) ** is_container.sum()
    return float(signs @ volumes)


def _compute_solid_angles(corners: torch.Tensor) -> np.ndarray:
    """Return the (f,) signed solid angles of (f, 3, 3) triangles, seen from the origin."""
    a, b, c = torch.nn.functional.normalize(corners, dim=2).unbind(1)
    numerators = (a * torch.linalg.cross(b, c)).sum(1)
    return 2 * torch.atan2(numerators, 1 + (a * b + b * c + c * a).sum(1)).numpy()
