import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from torchfos.mesh.geometry import compute_rms_radius
from torchfos.mesh.procrustes import align_vertices, compute_mean_shape


def apply_random_poses(shapes, rng):
    rotations = Rotation.random(len(shapes), rng=rng).as_matrix()
    return shapes @ rotations + rng.normal(0, 30, (len(shapes), 1, 3))


@pytest.mark.parametrize("seed", range(5))
def test_alignment_removes_similarity_without_reflecting(seed):
    rng = np.random.default_rng(seed)
    shape = torch.from_numpy(rng.normal(size=(40, 3)))
    moved = torch.from_numpy(apply_random_poses(shape.numpy()[None], rng)[0])
    assert torch.allclose(align_vertices(moved, shape, None), shape)
    assert torch.allclose(align_vertices(3 * moved, shape, float(compute_rms_radius(shape))), shape)
    mirrored = align_vertices(-moved, shape, None)
    volumes = [torch.det(points[1:4] - points[0]) for points in (mirrored, shape)]
    assert float(volumes[0]) == pytest.approx(-float(volumes[1]))


def test_mean_recovers_planted_shape():
    rng = np.random.default_rng(0)
    truth = rng.normal(size=(50, 3)) * 10
    sizes = rng.uniform(0.5, 1.5, (200, 1, 1))
    shapes = torch.from_numpy(
        apply_random_poses((truth + rng.normal(0, 0.3, (200, 50, 3))) * sizes, rng)
    )
    mean = compute_mean_shape(shapes, float(compute_rms_radius(shapes).mean()))
    expected = torch.from_numpy(truth * sizes.mean())
    assert compute_rms_radius(align_vertices(mean, expected, None) - expected) < 0.06
