"""Small meshes with known properties."""

import numpy as np
import torch
from scipy.spatial import ConvexHull
from scipy.spatial.transform import Rotation

from torchfos.kernels.tiling import compute_spatial_order
from torchfos.mesh.closest_points import find_closest_points
from torchfos.mesh.surface import Surface, join_parts


def sphere(vertex_count=200, radius=1.0):
    """Return a closed mesh of nearly even vertices on a sphere, with faces oriented outward."""
    index = np.arange(vertex_count) + 0.5
    height, angle = 1 - 2 * index / vertex_count, np.pi * (1 + 5**0.5) * index
    ring = np.sqrt(1 - height**2)
    vertices = np.stack([ring * np.cos(angle), ring * np.sin(angle), height], 1)
    faces = ConvexHull(vertices).simplices
    inward = np.linalg.det(vertices[faces]) < 0
    faces[inward] = faces[inward, ::-1]
    return Surface(radius * vertices, faces)


def make_point_cloud(vertex_count, seed, side=12):
    """Return float64 points in spatial order, and three random vectors at each."""
    generator = torch.Generator().manual_seed(seed)
    points = torch.rand(vertex_count, 3, generator=generator, dtype=torch.float64) * side
    vectors = torch.randn(3, vertex_count, 3, generator=generator, dtype=torch.float64)
    return points[compute_spatial_order(points)], *vectors


def make_rotated_sphere(vertex_count, seed):
    """Return a unit sphere with a random rotation of its vertices."""
    mesh = sphere(vertex_count)
    return Surface(mesh.vertices.numpy() @ Rotation.random(rng=seed).as_matrix(), mesh.faces)


def compute_bump(unit, pole):
    return torch.exp(-(unit - torch.tensor(pole)).square().sum(1) / 0.4)


def make_asymmetric_surface(vertex_count=200, seed=0, bulge=0.0):
    """Return a shape of about 17 mm radius with no symmetry. `bulge` raises it at +x."""
    mesh = make_rotated_sphere(vertex_count, seed)
    unit = mesh.vertices
    radii = 1 + bulge * compute_bump(unit, (1, 0, 0))
    radii += 0.5 * compute_bump(unit, (0, 0.8, 0.6)) + 0.3 * compute_bump(unit, (-0.8, 0, 0.6))
    return Surface(radii[:, None] * unit * torch.tensor([20, 15, 11]), mesh.faces)


def randomize_pose(surface, seed):
    """Rotate and translate the surface at random."""
    rng = np.random.default_rng(seed)
    rotation, translation = Rotation.random(rng=rng).as_matrix(), rng.normal(0, 40, 3)
    return surface.with_vertices(surface.vertices.numpy() @ rotation + translation)


def flip_random_faces(surface, seed=0):
    """Flip about half of the faces."""
    is_kept = torch.rand(len(surface.faces), 1, generator=torch.Generator().manual_seed(seed)) < 0.5
    return Surface(surface.vertices, surface.faces.where(is_kept, surface.faces.flip(1)))


def make_tube(column_count=24, row_count=10, radius=10.0, length=24.0):
    """Return an open cylinder about the z axis, with faces oriented outward."""
    angle, height = np.meshgrid(
        np.arange(column_count) * 2 * np.pi / column_count, np.linspace(0, 1, row_count)
    )
    points = np.stack([radius * np.cos(angle), radius * np.sin(angle), length * height], -1)
    indices = np.arange(column_count * row_count).reshape(row_count, column_count)
    a, b, c, d = (
        indices[:-1],
        np.roll(indices, -1, 1)[:-1],
        indices[1:],
        np.roll(indices, -1, 1)[1:],
    )
    return Surface(points.reshape(-1, 3), np.stack([a, b, d, a, d, c], -1).reshape(-1, 3))


def join_pair(first, second):
    return join_parts({"left": first, "right": second})


def compute_mean_surface_distance(first, second):
    """Return the mean distance from each surface's vertices to the other surface."""
    pairs = (first, second), (second, first)
    return sum(float(find_closest_points(a, b.vertices).distances.mean()) for a, b in pairs) / 2
