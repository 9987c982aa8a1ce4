"""Normals, areas, moments and sizes of surfaces."""

import math

import torch

from torchfos.mesh.surface import Surface


def compute_triangle_normals(corners: torch.Tensor) -> torch.Tensor:
    """Return the (..., 3) normals of (..., 3, 3) triangles; their lengths are the areas."""
    first, second, third = corners.unbind(-2)
    return torch.linalg.cross(second - first, third - first) / 2


def gather_corners(vertices: torch.Tensor, faces: torch.Tensor) -> torch.Tensor:
    """Return `vertices[faces]`; `index_select` is faster, and so is its gradient."""
    return vertices.index_select(0, faces.flatten()).view(*faces.shape, 3)


def compute_face_normals(vertices: torch.Tensor, faces: torch.Tensor) -> torch.Tensor:
    """Return the (f, 3) normals of faces; their lengths are the areas."""
    return compute_triangle_normals(gather_corners(vertices, faces))


def compute_face_areas(surface: Surface) -> torch.Tensor:
    """Return the (f,) float64 areas."""
    return compute_face_normals(surface.vertices.double(), surface.faces).norm(dim=1)


def compute_vertex_areas(surface: Surface) -> torch.Tensor:
    """Return the (s,) float64 areas: a third of each adjacent face's."""
    thirds = (compute_face_areas(surface) / 3).repeat_interleave(3)
    return thirds.new_zeros(len(surface.vertices)).index_add_(0, surface.faces.flatten(), thirds)


def compute_cone_volumes(surface: Surface) -> torch.Tensor:
    """Return the (f,) float64 signed volumes between each face and the vertices' centroid.

    Their sum is the volume inside a closed surface with outward normals.
    """
    vertices = surface.vertices.double() - surface.vertices.double().mean(0)
    normals = compute_face_normals(vertices, surface.faces)
    return (normals * vertices[surface.faces[:, 0]]).sum(1) / 3


def compute_rms_radius(vertices: torch.Tensor) -> torch.Tensor:
    """Return the root mean square distance of (..., s, 3) vertices from their centroid."""
    return vertices.var(-2, correction=0).sum(-1).sqrt()


def compute_area_moments(surface: Surface) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the float64 (3,) mean and (3, 3) covariance of a point uniform on the surface."""
    corners, areas = surface.vertices.double()[surface.faces], compute_face_areas(surface)
    # The edges' midpoints integrate quadratics exactly.
    points = ((corners + corners.roll(1, 1)) / 2).flatten(0, 1)
    weights = (areas / areas.sum() / 3).repeat_interleave(3)
    mean = weights @ points
    return mean, (points - mean).T * weights @ (points - mean)


def compute_area_radius(surface: Surface) -> float:
    """Return the RMS radius weighted by area, which does not depend on the mesh's density."""
    return math.sqrt(compute_area_moments(surface)[1].trace())


def compute_mean_edge_length(surface: Surface) -> float:
    """Return the edge length of an equilateral triangle with the faces' mean area."""
    return math.sqrt(compute_face_areas(surface).mean() * 4 / math.sqrt(3))
