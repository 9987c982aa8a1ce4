import pytest
import torch
from helpers.meshes import (
    flip_random_faces,
    join_pair,
    make_asymmetric_surface,
    randomize_pose,
    sphere,
)

from torchfos import Surface
from torchfos.mesh.geometry import compute_area_radius
from torchfos.mesh.icp import IcpPointCloud


@pytest.mark.parametrize(("seed", "unit"), [(1, 1), (2, 1e-3), (3, 2)])
def test_planted_pose_is_recovered(seed, unit):
    truth = make_asymmetric_surface(300 + 50 * seed, seed)
    posed = randomize_pose(flip_random_faces(truth), seed)
    posed = Surface(posed.vertices * unit, posed.faces)
    pose = IcpPointCloud(posed).estimate_transform(
        IcpPointCloud(make_asymmetric_surface(400)),
        None if unit == 1 else compute_area_radius(truth),
    )
    assert (pose(posed.vertices) - truth.vertices).norm(dim=1).max() < 0.3


def test_result_is_invariant_to_pose():
    reference, shape = (
        IcpPointCloud(make_asymmetric_surface()),
        make_asymmetric_surface(250, 1, bulge=0.4),
    )
    first, second = (
        IcpPointCloud(s).estimate_transform(reference, None)(s.vertices)
        for s in (shape, randomize_pose(shape, 0))
    )
    assert torch.allclose(first, second, atol=1e-6)


def test_transform_never_reflects():
    shape = make_asymmetric_surface()
    mirrored = Surface(shape.vertices * torch.tensor([-1, 1, 1]), shape.faces)
    pose = IcpPointCloud(mirrored).estimate_transform(IcpPointCloud(shape), None)
    assert float(torch.linalg.det(pose.rotation)) == pytest.approx(1)


def test_identical_parts_are_distinguished():
    ball = sphere(100, 5)
    left, right = (Surface(ball.vertices + torch.tensor([x, 0, 0]), ball.faces) for x in (-6, 6))
    swapped = join_pair(right, left)
    aligned = IcpPointCloud(swapped).estimate_transform(
        IcpPointCloud(join_pair(left, right)), None
    )(swapped.vertices)
    assert aligned[:100].mean(0).tolist() == pytest.approx([-6, 0, 0], abs=0.2)
