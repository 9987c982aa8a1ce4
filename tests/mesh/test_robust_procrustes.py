import numpy as np
import pytest
import torch
from helpers.meshes import sphere
from scipy.spatial.transform import Rotation

from torchfos.mesh.geometry import compute_rms_radius
from torchfos.mesh.procrustes import align_robustly, align_vertices

REFERENCE = sphere(3000).vertices.double() * torch.tensor([20, 16, 12])


@pytest.mark.parametrize("scale", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_robust_alignment_ignores_local_difference(seed, scale):
    rng = np.random.default_rng(seed)
    inside = (REFERENCE - REFERENCE[rng.integers(3000)]).norm(dim=1) < 10
    truth = REFERENCE * (1 + 0.3 * inside[:, None])
    posed = truth @ torch.from_numpy(Rotation.random(rng=rng).as_matrix()) + 7
    start = align_vertices(
        posed, REFERENCE, float(compute_rms_radius(REFERENCE)) if scale else None
    )
    assert (start - truth).abs().max() > 0.2
    assert torch.allclose(align_robustly(start, REFERENCE, scale=scale), truth, atol=1e-6)


def test_robust_alignment_scales_only_on_request():
    larger = 1.2 * REFERENCE
    assert torch.allclose(align_robustly(larger, REFERENCE, scale=False), larger, atol=0.5)
    assert torch.allclose(align_robustly(larger, REFERENCE, scale=True), REFERENCE)
    assert torch.equal(align_robustly(REFERENCE, REFERENCE, scale=True), REFERENCE)
