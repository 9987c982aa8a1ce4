import numpy as np
import pytest
import torch
from helpers.meshes import sphere
from helpers.vertex_maps import requires_workbench, run_workbench
from scipy.special import eval_legendre

from torchfos.mesh.geometry import compute_vertex_areas
from torchfos.mesh.smoothing import smooth_maps
from torchfos.mesh.surface import Surface

MESH = sphere(4000, radius=30)
HEIGHTS = MESH.vertices[:, 2] / 30


@pytest.mark.parametrize("degree", [2, 6, 10])
def test_spherical_harmonic_decays_as_under_heat_flow(degree):
    values = torch.from_numpy(eval_legendre(degree, HEIGHTS.numpy()))[None]
    gain = np.exp(-degree * (degree + 1) / 30**2 * 10**2 / (16 * np.log(2)))
    np.testing.assert_allclose(smooth_maps(MESH, values, 10), gain * values, atol=0.01)


def test_values_outside_mask_are_ignored_and_mean_is_preserved():
    mask, values = HEIGHTS > 0, torch.rand(2, 4000, generator=torch.Generator().manual_seed(0))
    values[:, ~mask] = torch.nan
    smoothed = smooth_maps(MESH, values, 10, mask)
    areas = compute_vertex_areas(Surface(MESH.vertices, MESH.faces[mask[MESH.faces].all(1)]))
    totals = [maps[:, mask].double() @ areas[mask] for maps in (smoothed, values)]
    np.testing.assert_allclose(*totals, rtol=1e-6)
    assert smoothed[:, mask].std() < 0.3 * values[:, mask].std()
    assert smoothed[:, ~mask].isnan().all()


def test_vectors_are_smoothed_by_component_despite_zero_area_faces():
    degenerate = Surface(MESH.vertices, torch.cat([MESH.faces, torch.tensor([[0, 0, 1]])]))
    vectors = torch.rand(2, 4000, 3, generator=torch.Generator().manual_seed(0))
    expected = smooth_maps(MESH, vectors[..., 1], 5)
    torch.testing.assert_close(smooth_maps(degenerate, vectors, 5)[..., 1], expected)


@requires_workbench
def test_smoothing_matches_workbench(tmp_path):
    values, mask = np.random.default_rng(0).normal(size=(2, 4000)), HEIGHTS > -0.5
    arguments = values, mask, "10", "output.func.gii", "-fwhm"
    expected = run_workbench(tmp_path, "-metric-smoothing", MESH, *arguments)[:, mask]
    actual = smooth_maps(MESH, torch.from_numpy(values), 10, mask).numpy()[:, mask]
    assert (actual - expected).std() < 0.12 * expected.std()
