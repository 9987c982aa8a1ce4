import numpy as np
import pytest
import torch
from helpers.meshes import sphere

from torchfos.base.errors import InputError
from torchfos.mesh.fem import build_mass_matrix, build_stiffness_matrix
from torchfos.mesh.spectrum import compute_spectrum
from torchfos.mesh.surface import Surface
from torchfos.mesh.topology import extract_submesh


@pytest.mark.parametrize("radius", [0.05, 50])
def test_sphere_spectrum_matches_closed_form(radius):
    surface = sphere(2000, radius)
    values, functions = compute_spectrum(surface, 25)
    degrees = np.repeat(np.arange(5), 2 * np.arange(5) + 1)
    np.testing.assert_allclose(values * radius**2, degrees * (degrees + 1), rtol=0.015, atol=1e-8)
    products = functions @ (build_mass_matrix(surface) @ functions.T)
    np.testing.assert_allclose(products, np.eye(25), atol=1e-8)


def test_open_hemisphere_has_even_harmonics():
    whole = sphere(4000)
    half, _ = extract_submesh(whole, whole.vertices[:, 2] > -0.02)
    np.testing.assert_allclose(
        compute_spectrum(half, 6)[0], [0, 2, 2, 6, 6, 6], rtol=0.05, atol=1e-8
    )


def test_linear_functions_are_integrated_exactly():
    square = Surface([[0, 0, 0], [2, 0, 0], [2, 2, 0], [0, 2, 0]], [[0, 1, 2], [0, 3, 2]])
    x = square.vertices[:, 0]
    assert float(x @ (build_mass_matrix(square) @ x)) == pytest.approx(16 / 3)
    assert float(x @ (build_stiffness_matrix(square) @ x)) == pytest.approx(4)


def test_null_space_has_one_vector_per_component():
    one = sphere(30)
    vertices = torch.cat([one.vertices, one.vertices + 5, torch.zeros(1, 3)])
    values, functions = compute_spectrum(
        Surface(vertices, torch.cat([one.faces, one.faces + 30])), 10
    )
    assert (values < 1e-9).sum() == 2
    assert not functions[:, -1].any()


def test_degenerate_faces_raise():
    with pytest.raises(InputError, match="1 faces have no area"):
        build_mass_matrix(
            Surface([[0, 0, 0], [1, 0, 0], [2, 0, 0], [0, 1, 0]], [[0, 1, 2], [0, 1, 3]])
        )
