import numpy as np
import pytest
import torch
from helpers.meshes import sphere
from scipy.optimize import nnls
from scipy.spatial.transform import Rotation

from torchfos.mesh.closest_points import (
    find_closest_points,
    find_closest_points_on_sphere,
    is_sphere,
)
from torchfos.mesh.surface import Surface


def compute_brute_force_distance(triangles, point):
    """Non-negative least squares on every face, with a heavy row that makes weights sum to 1."""

    def compute_distance(corners):
        weights = nnls(
            np.vstack([corners.T - point[:, None], np.ones(3)]), np.array([0, 0, 0, 1.0])
        )[0]
        return np.linalg.norm(weights @ corners / weights.sum() - point)

    return min(map(compute_distance, triangles))


@pytest.mark.parametrize(("seed", "count"), [(0, 1), (1, 5), (2, 37), (3, 64)])
def test_closest_points_match_brute_force(seed, count):
    rng = np.random.default_rng(seed)
    vertices = rng.normal(size=(40, 3)) * rng.choice([0.05, 1, 5], size=(40, 1))
    faces = rng.integers(40, size=(count, 3))  # Some have a corner twice, and no area.
    points = torch.from_numpy(np.vstack([2 * rng.normal(size=(30, 3)), vertices[faces[0]]]))
    actual = find_closest_points(surface := Surface(vertices, faces), points)
    expected = [compute_brute_force_distance(vertices[faces], point) for point in points.numpy()]
    np.testing.assert_allclose(actual.distances, expected, atol=1e-9)
    np.testing.assert_allclose((actual(surface.vertices) - points).norm(dim=1), expected, atol=1e-9)
    assert actual.weights.min() >= -1e-15


def test_resampling_reproduces_a_smooth_function_to_second_order():
    def evaluate_function(points):
        x, y, z = (points / points.norm(dim=1, keepdim=True)).T
        return torch.sin(3 * x) + y * z

    points = sphere(500).vertices @ torch.from_numpy(Rotation.random(rng=0).as_matrix())
    errors = []
    for source in (sphere(2000, 100), sphere(8000, 100)):
        values = find_closest_points_on_sphere(source, points)(evaluate_function(source.vertices))
        errors.append(float((values - evaluate_function(points)).square().mean().sqrt()))
    assert errors[1] < 2e-3
    assert errors[0] / errors[1] == pytest.approx(4, rel=0.15)


def test_nan_does_not_propagate():
    mesh = sphere(50)
    values = torch.arange(50.0).index_fill(0, torch.tensor(7), torch.nan)
    np.testing.assert_allclose(find_closest_points(mesh, mesh.vertices)(values), values)


def test_is_sphere():
    mesh = sphere(50, 100)
    assert is_sphere(mesh)
    assert not is_sphere(Surface(mesh.vertices * torch.tensor([1, 1, 0.8]), mesh.faces))
