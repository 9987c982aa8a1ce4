import pytest
import torch
from helpers import reference_lddmm
from helpers.meshes import make_point_cloud
from helpers.reference_lddmm import compute_relative_error

from torchfos import GaussianKernel
from torchfos.kernels import particle_mesh
from torchfos.kernels.backends.registry import load_backend
from torchfos.kernels.formulas import GEODESIC, GEODESIC_ADJOINT


def plan_grid_sums(monkeypatch, points, widths, nodes_per_width):
    """Plan as for a large mesh, on which tiles are expensive."""
    monkeypatch.setattr(particle_mesh, "_COST_PER_TILE_PAIR", 1e4)
    terms = GaussianKernel(widths).build_mixture().build_term_table(1e-6)
    planner = particle_mesh.SumPlanner(load_backend("numba"), points.float())
    sums = planner.plan_sums(terms, nodes_per_width)
    assert sums.grids
    return sums


@pytest.mark.parametrize(
    ("nodes_per_width", "tolerance", "adjoint_tolerance"), [(1.5, 8e-2, 0.4), (4, 2.5e-3, 0.03)]
)
@pytest.mark.parametrize("widths", [(1.0,), (2.0, 1.0, 0.02), (1.3, 0.5, 0.01)])
@pytest.mark.parametrize("seed", range(2))
def test_sums_match_dense_autograd(
    monkeypatch, seed, widths, nodes_per_width, tolerance, adjoint_tolerance
):
    """White noise is the worst case. The errors are of third and of second order in the spacing."""
    points, *vectors = make_point_cloud(300, seed, side=5)
    points = (points - 2.5) * torch.tensor([1, 1.4, 0.6]).roll(seed)
    state, cotangent = torch.cat([points, vectors[0]], 1), torch.cat(vectors[1:], 1)
    sums = plan_grid_sums(monkeypatch, points, widths, nodes_per_width)
    expected, pull_back = torch.func.vjp(
        lambda x: torch.cat(reference_lddmm.compute_derivatives(x[:, :3], x[:, 3:], widths), 1),
        state,
    )
    rows = state[None].float(), cotangent[None].float()
    assert compute_relative_error(sums(GEODESIC, rows[0])[0], expected) < tolerance
    actual = sums(GEODESIC_ADJOINT, *rows)[0]
    assert compute_relative_error(actual, pull_back(cotangent)[0]) < adjoint_tolerance


def test_adjoint_is_exact_for_grid_sums(monkeypatch):
    points, *vectors = make_point_cloud(200, 0, side=4)
    state, cotangent = torch.cat([points, vectors[0]], 1), torch.cat(vectors[1:], 1)
    state, cotangent = state[None].float(), cotangent[None].float()
    sums = plan_grid_sums(monkeypatch, points, (1.0,), 1.3)
    gradient = sums(GEODESIC_ADJOINT, state, cotangent)
    step = 2e-3 * gradient / gradient.std()
    difference = (sums(GEODESIC, state + step) - sums(GEODESIC, state - step)) / 2
    assert float((difference * cotangent).sum()) == pytest.approx(
        float((gradient * step).sum()), 1e-3
    )


@pytest.mark.parametrize("coordinate", [1e6, -1e30, torch.inf])
def test_diverged_point_falls_back_to_tiles(monkeypatch, coordinate):
    points, momenta, *_ = make_point_cloud(100, 0, side=4)
    sums = plan_grid_sums(monkeypatch, points, (1.0,), 2)
    state = torch.cat([points, momenta], 1)[None].float()
    state[0, 7, 1] = coordinate
    expected = load_backend("numba").sum_pairs(GEODESIC, sums.terms, state)
    torch.testing.assert_close(sums(GEODESIC, state), expected, equal_nan=True)


def test_result_is_independent_of_batch_or_threads(monkeypatch):
    states = torch.stack([torch.cat(make_point_cloud(200, seed, 4)[:2], 1) for seed in (0, 1)])
    sums = plan_grid_sums(monkeypatch, states[0, :, :3], (1.0, 0.02), 2)
    expected = sums(GEODESIC, states[1:].float())
    monkeypatch.setattr(particle_mesh, "get_thread_count", lambda: 2)
    assert torch.equal(sums(GEODESIC, states.float())[1:], expected)
