import numpy as np
import pytest
import torch
from helpers.meshes import sphere

from torchfos.evaluation import spectra


def test_each_component_has_its_own_cached_spectrum(tmp_path, monkeypatch):
    small, large = sphere(300), sphere(300, 2.0)
    vertices = torch.cat([small.vertices, large.vertices + 5])[None]
    arguments = vertices, torch.cat([small.faces, large.faces + 300]), ["s1"], tmp_path / "spectra"
    values = spectra.compute_spectra(*arguments)
    eigenvalues = values.reshape(2, 100) * np.arange(1, 101)
    expected = np.repeat([2, 6], [3, 5])  # l (l + 1), on the unit sphere
    np.testing.assert_allclose(eigenvalues[:, :8], [expected, expected / 4], rtol=0.04)
    monkeypatch.delattr(spectra, "compute_spectrum")
    np.testing.assert_array_equal(spectra.compute_spectra(*arguments), values)


@pytest.mark.parametrize("stretch", [1, 3])
def test_block_lanczos_equals_arpack(stretch, monkeypatch):
    mesh = sphere(1500, 50.0)
    mesh = mesh.with_vertices(mesh.vertices * torch.tensor([stretch, 1, 1]))
    expected = spectra.compute_spectrum(mesh, 40)[0]
    monkeypatch.delattr(spectra, "compute_spectrum")
    actual = spectra.solve_block_lanczos(mesh, 40)
    np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-12)
