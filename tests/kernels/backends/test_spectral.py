import pytest
import torch
from helpers.meshes import sphere
from helpers.reference_lddmm import compute_relative_error

from torchfos.kernels.backends.numba_spectral import SpectralGrid
from torchfos.kernels.backends.registry import load_backend
from torchfos.kernels.gaussian import GaussianKernel
from torchfos.kernels.operator import KernelOperator

POINTS = sphere(6000).vertices.double() * torch.tensor([40, 30, 20]) + 300


@pytest.fixture
def grids(monkeypatch):
    used, add_product = [], SpectralGrid.add_product
    monkeypatch.setattr(
        SpectralGrid, "add_product", lambda *args: (used.append(args[0]), add_product(*args))
    )
    return used


@pytest.mark.parametrize(("widths", "power"), [([16], 1), ([24, 2], 1), ([12, 6, 1], 3)])
def test_product_equals_dense_matrix(grids, widths, power):
    kernel = GaussianKernel(widths)
    # 17 fields fill one panel of columns and start another.
    fields = torch.randn(17, len(POINTS), 3, generator=torch.Generator().manual_seed(0))
    actual = KernelOperator(POINTS, kernel, load_backend("numba")).apply(fields, power)
    mixture, squares = kernel.build_mixture(power), torch.cdist(POINTS[::100], POINTS).square()
    terms = zip(mixture.variances, mixture.weights, strict=True)
    rows = sum(weight * (-squares / variance).exp() for variance, weight in terms)
    assert grids
    assert compute_relative_error(actual[:, ::100], rows @ fields.double()) < 3e-6


def test_gram_equals_that_of_float64_tiles(grids):
    operator = KernelOperator(POINTS, GaussianKernel([16, 1]), load_backend("numba"))
    momenta = torch.randn(3, len(POINTS), 3, generator=torch.Generator().manual_seed(1))
    actual, expected = operator.compute_gram(momenta), operator.compute_gram(momenta.double())
    assert len(grids) == 1
    assert compute_relative_error(actual, expected) < 3e-6


def test_narrow_kernel_stays_on_tiles(grids):
    KernelOperator(POINTS, GaussianKernel([1]), load_backend("numba")).apply(POINTS[None].float())
    assert not grids
