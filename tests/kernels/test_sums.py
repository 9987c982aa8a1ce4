import numpy as np
import pytest
import torch
from helpers import reference_lddmm
from helpers.meshes import make_point_cloud
from helpers.reference_lddmm import compute_relative_error

from torchfos import GaussianKernel, InputError
from torchfos.kernels.backends.registry import load_backend
from torchfos.kernels.formulas import GEODESIC, GEODESIC_ADJOINT
from torchfos.kernels.operator import KernelOperator
from torchfos.kernels.tiling import compute_spatial_order, compute_tile_distances

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("backend", "dtype", "tolerance"),
    [
        ("numba", torch.float32, 1e-5),
        ("numba", torch.float64, 1e-10),
        ("keops", torch.float32, 1e-5),
    ],
)
@pytest.mark.parametrize("seed", range(6))
def test_sums_match_dense_hamiltonian_derivatives(backend, dtype, tolerance, seed):
    rng = np.random.default_rng(seed)
    point_count = (1, 15, 17, 256, 300, 700)[seed]
    widths = (1, 0.5, 0.25, 0.125, 0.02) if seed % 2 else rng.uniform(0.2, 1.5, 1 + seed)
    terms = GaussianKernel(widths).build_mixture().build_term_table(tolerance / 10)
    subjects = [
        make_point_cloud(point_count, 2 * seed + index, side=0.7 * point_count ** (1 / 3))
        for index in range(2)
    ]
    states = torch.stack([torch.cat(rows[:2], 1) for rows in subjects]).to(dtype)
    cotangents = torch.stack([torch.cat(rows[2:], 1) for rows in subjects]).to(dtype)
    implementation = load_backend(backend)
    forward = implementation.sum_pairs(GEODESIC, terms, states)
    backward = implementation.sum_pairs(GEODESIC_ADJOINT, terms, states, cotangents)
    for index in range(2):
        expected, pull_back = torch.func.vjp(
            lambda state: torch.cat(
                reference_lddmm.compute_derivatives(state[:, :3], state[:, 3:], widths), 1
            ),
            states[index].double(),
        )
        assert compute_relative_error(forward[index], expected) < tolerance
        assert (
            compute_relative_error(backward[index], pull_back(cotangents[index].double())[0])
            < tolerance
        )


def test_large_sum_is_exact_for_any_thread_count():
    points, momenta, *_ = make_point_cloud(9000, 0, side=30)
    state = torch.cat([points, momenta], 1).float()[None]
    terms = GaussianKernel((1.5, 0.4)).build_mixture().build_term_table(1e-6)
    before, results = torch.get_num_threads(), []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        results.append(load_backend("numba").sum_pairs(GEODESIC, terms, state))
        assert torch.get_num_threads() == threads
    torch.set_num_threads(before)
    assert torch.equal(*results)
    expected = reference_lddmm.build_kernel_matrix(points[::20], points, (1.5, 0.4)) @ momenta
    assert compute_relative_error(results[0][0, ::20, :3], expected) < 1e-5


def test_spatial_order_makes_most_tiles_distant():
    points = torch.rand(5000, 3, generator=torch.Generator().manual_seed(0))
    order = compute_spatial_order(points)
    assert sorted(order.tolist()) == list(range(5000))
    assert (compute_tile_distances(points[order], 16) < 0.1**2).float().mean() < 0.1


def build_dense_power(points, widths, power):
    """K₂ or K₃ from the closed form, term by term."""
    squared_distance, total = torch.cdist(points, points).square(), 0
    for variances in torch.cartesian_prod(*[torch.tensor(widths).double() ** 2] * power):
        weight = (torch.pi ** (power - 1) * variances.prod() / variances.sum()) ** 1.5
        total = total + weight * torch.exp(-squared_distance / variances.sum())
    return total


@pytest.mark.parametrize("backend", ["numba", "keops"])
def test_operator_matches_dense_matrices(backend, monkeypatch):
    monkeypatch.setattr("torchfos.kernels.operator._MAX_BATCH_ELEMENTS", 6000)
    widths = (2.0, 1.0, 0.5, 0.05)
    points = make_point_cloud(500, 1, side=25)[0].flip(0) + 1000
    momenta = torch.randn(7, 500, 3, generator=torch.Generator().manual_seed(0)) + 3
    operator = KernelOperator(points, GaussianKernel(widths), load_backend(backend))
    centered, cubed = (momenta - momenta.mean(0)).double(), build_dense_power(points, widths, 3)
    assert (
        compute_relative_error(
            operator.compute_gram(momenta),
            torch.einsum("iac,ab,jbc->ij", centered, cubed, centered),
        )
        < 1e-5
    )
    assert compute_relative_error(operator.apply(momenta, 3), cubed @ momenta.double()) < 1e-5


def test_operator_matches_quadrature():
    widths, spacing = (1.2, 0.7), 0.3
    points = make_point_cloud(5, 2, side=2)[0] - 1
    momenta = torch.randn(3, 5, 3, generator=torch.Generator().manual_seed(1)).double()
    axis = torch.arange(-6, 6.01, spacing).double()
    grid = torch.cartesian_prod(axis, axis, axis)
    to_grid = reference_lddmm.build_kernel_matrix(grid, points, widths)
    velocities = to_grid @ (momenta - momenta.mean(0))
    cube = velocities.reshape(3, *[len(axis)] * 3, 3)
    smoothed = 0
    for width in widths:  # A Gaussian convolves one axis at a time.
        line = torch.exp(-((axis[:, None] - axis) ** 2) / width**2) * spacing
        smoothed = smoothed + torch.einsum("nxyzc,xa,yb,zd->nabdc", cube, line, line, line)
    operator = KernelOperator(points, GaussianKernel(widths), load_backend("numba"))
    sigma = cube.flatten(1) @ smoothed.flatten(1).T * spacing**3
    assert compute_relative_error(operator.compute_gram(momenta), sigma) < 1e-6
    direction = to_grid.T @ velocities * spacing**3
    assert compute_relative_error(operator.apply(momenta - momenta.mean(0), 2), direction) < 1e-6


@pytest.mark.parametrize("widths", [(), (0,), (1, -1), (float("nan"),)])
def test_invalid_widths_raise(widths):
    with pytest.raises(InputError, match="widths"):
        GaussianKernel(widths)


def test_missing_compiler_is_named(monkeypatch):
    from torchfos.kernels.backends.keops_cache import capture_compiler_output

    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(InputError, match="no-such-compiler"), capture_compiler_output():
        pass
