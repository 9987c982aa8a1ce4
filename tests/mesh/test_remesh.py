import numpy as np
import pytest
import torch
from helpers.meshes import (
    compute_mean_surface_distance,
    join_pair,
    make_asymmetric_surface,
    make_tube,
    randomize_pose,
)

from torchfos import Surface
from torchfos.lddmm.template_initialization import build_initial_template
from torchfos.mesh.closest_points import find_closest_points
from torchfos.mesh.geometry import compute_area_radius, compute_face_areas
from torchfos.mesh.remesh import remesh, subdivide
from torchfos.mesh.topology import find_edges


def compute_edge_lengths(surface):
    ends = surface.vertices[find_edges(surface.faces.numpy()).endpoints]
    return (ends[:, 0] - ends[:, 1]).norm(dim=1)


def compute_euler_characteristic(surface):
    return len(surface.vertices) - len(compute_edge_lengths(surface)) + len(surface.faces)


@pytest.mark.parametrize("mesh", [make_asymmetric_surface(80), make_tube(12, 3)])
def test_subdivision_preserves_geometry(mesh):
    fine = subdivide(mesh, 2.5)
    assert compute_edge_lengths(fine).max() <= 2.5 < compute_edge_lengths(mesh).max()
    assert float(compute_face_areas(fine).sum()) == pytest.approx(
        float(compute_face_areas(mesh).sum())
    )
    assert compute_mean_surface_distance(mesh, fine) < 1e-9
    assert compute_euler_characteristic(fine) == compute_euler_characteristic(mesh)


@pytest.mark.parametrize(
    ("mesh", "edge"),
    [
        (make_asymmetric_surface(1500), 3),
        (make_asymmetric_surface(300), 1.5),
        (make_tube(60, 4), 2.5),
    ],
)
def test_remeshing_equalizes_edges_on_same_surface(mesh, edge):
    actual = remesh(mesh, edge)
    assert (
        0.65 * edge
        < compute_edge_lengths(actual).quantile(0.02)
        < compute_edge_lengths(actual).quantile(0.98)
        < 1.4 * edge
    )
    assert compute_mean_surface_distance(mesh, actual) < edge / 20
    assert compute_euler_characteristic(actual) == compute_euler_characteristic(mesh)
    half_edges = np.stack([actual.faces, actual.faces.roll(-1, 1)], -1).reshape(-1, 2)
    assert len(np.unique(half_edges, axis=0)) == len(half_edges)  # Orientation is consistent.


def test_initial_template_is_central_closed_surface():
    shapes = [
        make_asymmetric_surface(300 + 10 * i, i, bulge)
        for i, bulge in enumerate([-0.4, 0, 0, 0.3, 0.6])
    ]
    shapes[1] = Surface(shapes[1].vertices, shapes[1].faces[1:])
    actual = build_initial_template(shapes, compute_area_radius(shapes[2]))
    assert compute_euler_characteristic(actual) == 2
    assert len(actual.vertices) == pytest.approx(320, rel=0.25)
    assert np.argmin([compute_mean_surface_distance(actual, shapes[i]) for i in (2, 0, 3, 4)]) == 0


def test_initial_template_keeps_parts_in_any_pose():
    far = Surface(
        make_asymmetric_surface(350).vertices * 0.8 + 30, make_asymmetric_surface(350).faces
    )
    shape = join_pair(make_asymmetric_surface(500), far)
    size = compute_area_radius(shape)
    actual = build_initial_template([shape], size)
    for points, part in zip(
        actual.vertices.split(list(actual.parts.values())), shape.part_views, strict=True
    ):
        assert find_closest_points(part, points).distances.mean() < 0.2
    rotated = build_initial_template([randomize_pose(shape, 0)], size)
    assert torch.allclose(compute_edge_lengths(rotated), compute_edge_lengths(actual), atol=1e-6)
