import math

import pytest
import torch
from helpers.meshes import join_pair, make_asymmetric_surface, make_tube, randomize_pose

from torchfos import Surface
from torchfos.mesh.geometry import (
    compute_area_moments,
    compute_area_radius,
    compute_face_normals,
    compute_mean_edge_length,
)
from torchfos.mesh.patches import Patches


def test_moments_are_weighted_by_area():
    corners = torch.tensor([[0, 0, 0], [6, 0, 0], [6, 2, 0], [0, 2, 0], [0.5, 0.5, 0]])
    rectangle = Surface(corners, [[0, 1, 4], [1, 2, 4], [2, 3, 4], [3, 0, 4]])
    mean, covariance = compute_area_moments(rectangle)
    assert mean.tolist() == pytest.approx([3, 1, 0])
    assert torch.allclose(covariance, torch.tensor([36 / 12, 4 / 12, 0]).double().diag())
    assert compute_area_radius(rectangle) == pytest.approx(math.sqrt(40 / 12))
    assert compute_mean_edge_length(Surface(torch.eye(3), [[0, 1, 2]])) == pytest.approx(
        math.sqrt(2)
    )


@pytest.mark.parametrize("radius", [0.1, 3, 8])
def test_patches_sum_nearby_faces_in_any_pose(radius):
    mesh = make_asymmetric_surface(600)
    patches = Patches.from_surface(mesh, radius)
    centroids, normals = patches(mesh.vertices)
    face_normals, face_centroids = (
        compute_face_normals(mesh.vertices, mesh.faces),
        mesh.vertices[mesh.faces].mean(1),
    )
    members = torch.nn.functional.one_hot(patches.patch_indices).double().T
    weights = members * face_normals.norm(dim=1)
    assert torch.allclose(normals, members @ face_normals)
    assert torch.allclose(centroids, weights @ face_centroids / weights.sum(1, keepdim=True))
    assert (face_centroids - centroids[patches.patch_indices]).norm(dim=1).max() < 2 * radius
    assert patches.count <= 2 * face_normals.norm(dim=1).sum() / radius**2
    assert torch.equal(
        Patches.from_surface(randomize_pose(mesh, 1), radius).patch_indices, patches.patch_indices
    )


def test_patch_never_joins_two_sheets():
    inner, outer = join_pair(make_tube(), make_tube(radius=10.1)).part_views
    assert int(inner.faces.max()) + 1 == int(outer.faces.min()) == 240
    patch_indices = Patches.from_surface(
        join_pair(make_tube(), make_tube(radius=10.1)), 5
    ).patch_indices
    first, second = patch_indices.split(len(inner.faces))
    assert not torch.isin(first, second).any()
