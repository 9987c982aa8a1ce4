import math

import numpy as np
import pytest
import torch
from scipy import integrate, stats

from torchfos.divas.bootstrap import (
    SpikedModel,
    compute_cosines,
    count_chebyshev_steps,
    run_bootstrap,
    sample_frames,
)
from torchfos.divas.noise import (
    compute_marchenko_pastur_quantile,
    compute_random_direction_bound,
    shrink_singular_values,
)
from torchfos.divas.signal_extraction import _compute_perturbation_bound, _select_stable_rank
from torchfos.divas.subspaces import compute_left_svd, compute_principal_angles


def make_generator(seed=0):
    return torch.Generator().manual_seed(seed)


def make_model(signal, short, long):
    noise = torch.randn(short, long, generator=make_generator(), dtype=torch.float64) / long**0.5
    return SpikedModel(noise.new_tensor(signal), torch.linalg.svdvals(noise), long)


@pytest.mark.parametrize("beta", [0.002, 0.3, 1.0])
def test_quantiles_invert_integrated_density(beta):
    low, high = (1 - beta**0.5) ** 2, (1 + beta**0.5) ** 2
    levels = torch.tensor([0.01, 0.5, 0.9], dtype=torch.float64)
    for level, quantile in zip(
        levels, compute_marchenko_pastur_quantile(levels, beta), strict=True
    ):
        mass, _ = integrate.quad(
            lambda x: ((high - x) * (x - low)) ** 0.5 / (2 * np.pi * beta * x), low, quantile
        )
        assert mass == pytest.approx(float(level), abs=1e-7)


def test_shrinkage_inverts_spike_inflation():
    true, beta = torch.tensor([9.0, 2.0, 0.9], dtype=torch.float64), 0.4
    observed = ((true + 1 / true) * (true + beta / true)).sqrt()
    assert torch.allclose(
        shrink_singular_values(torch.cat([observed, true.new_tensor([1.6, 1.0])]), beta), true
    )


def test_random_direction_bound_has_five_percent_coverage():
    vectors = np.random.default_rng(0).normal(size=(40_000, 30))
    angles = np.arccos(np.linalg.norm(vectors[:, :4], axis=1) / np.linalg.norm(vectors, axis=1))
    assert np.mean(angles < compute_random_direction_bound(30, 4)) == pytest.approx(0.05, abs=0.004)


@pytest.mark.parametrize("shape", [(12, 40), (40, 12)])
def test_left_svd_matches_dense_svd(shape):
    matrix = torch.randn(shape, generator=make_generator(), dtype=torch.float64)
    matrix[-1], matrix[:, -1] = matrix[0], matrix[:, 0]
    matrix[-1, -1] = matrix[0, 0]
    vectors, values = compute_left_svd(matrix)
    dense = torch.linalg.svd(matrix)
    assert torch.allclose(values, dense.S[:11])
    assert torch.allclose((vectors * dense.U[:, :11]).sum(0).abs(), torch.ones(11).double())


def test_principal_angles_are_accurate_at_extremes():
    angles = torch.tensor([1e-9, 0.7, math.pi / 2 - 1e-9], dtype=torch.float64)
    frame = torch.linalg.qr(torch.randn(9, 7, generator=make_generator(), dtype=torch.float64)).Q
    rotated = frame[:, :3] * angles.cos() + frame[:, 4:] * angles.sin()
    mixed = rotated @ torch.randn(3, 3, generator=make_generator(), dtype=torch.float64)
    assert torch.allclose(compute_principal_angles(frame[:, :4], mixed), angles, rtol=0, atol=1e-12)


@pytest.mark.parametrize(("rank", "length"), [(3, 9), (3, 50), (7, 8)])
def test_sampled_frames_match_uniform_distribution(rank, length):
    frames = sample_frames(3000, 6, length, torch.ones(rank).double(), make_generator())
    uniform = stats.ortho_group.rvs(length, 1000, random_state=0)[:, :rank, :6]
    for statistic in (
        lambda f: f[:, -1, 0],
        lambda f: (f[:, -1] ** 2).sum(1),
        lambda f: (f[:, 0] * f[:, -1]).sum(1),
    ):
        assert stats.ks_2samp(statistic(frames.numpy()), statistic(uniform)).pvalue > 1e-3


@pytest.mark.parametrize("signal", [[900.0, 30.0, 1.3], [3.0, 2.9, 2.0], [1.2]])
@pytest.mark.parametrize("is_iterative", [False, True])
def test_replicate_matches_dense_svd(signal, is_iterative):
    model = make_model(signal, 60, 150)
    short = sample_frames(5, 60, 60, model.signal, make_generator(1))
    long = sample_frames(5, 150, 150, model.signal, make_generator(2))
    dense = (short.mT * model.signal) @ long + torch.eye(60, 150) * model.noise[:, None]
    left, _, right = torch.linalg.svd(dense)
    expected = left.mT[:, : len(signal)] @ short.mT, right[:, : len(signal)] @ long.mT
    actual = compute_cosines(
        model, short, long[..., :60], count_chebyshev_steps(model, 0.7) if is_iterative else None
    )
    for actual_cosines, expected_cosines in zip(actual, expected, strict=True):
        assert torch.allclose(
            actual_cosines.abs(), expected_cosines.abs(), atol=1e-3 if is_iterative else 1e-8
        )


@pytest.mark.parametrize("max_value", [5.0, 70.0, 1e5])
def test_bootstrap_matches_asymptotic_overlaps(max_value):
    short, long = run_bootstrap(
        make_model([max_value, 1.5], 300, 1200), 0.7, 40, make_generator(), ""
    )
    power, beta = 1.5**2, 0.25
    expected = (power**2 - beta) / (power**2 + np.array([beta, 1]) * power)
    assert [short[:, 1, 1].mean(), long[:, 1, 1].mean()] == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("long", [200, 5000])
@pytest.mark.parametrize("max_angle", [0.3, 0.6])
def test_iteration_matches_full_decomposition_for_weak_signal(long, max_angle):
    model = make_model((np.geomspace(8, 1, 20) * (200 / long) ** 0.25).tolist(), 200, long)
    frames = [
        sample_frames(20, 200, side, model.signal, make_generator(side)) for side in (200, long + 1)
    ]
    results = []
    for steps in (None, count_chebyshev_steps(model, max_angle)):
        short, long = (cross @ cross.mT for cross in compute_cosines(model, *frames, steps))
        rank = _select_stable_rank(short, max_angle)
        results.append(
            [rank, *(_compute_perturbation_bound(m[:, :rank, :rank]) for m in (short, long))]
        )
    assert 0 < results[0][0] < 20
    assert results[1] == pytest.approx(results[0], abs=3e-4)


def test_stable_rank_counts_bounds_below_max_angle():
    overlaps, _ = run_bootstrap(
        make_model([6, 4, 3, 2, 1.5, 1.1], 40, 60), 1.5, 100, make_generator(), ""
    )
    bounds = np.array([_compute_perturbation_bound(overlaps[:, :j, :j]) for j in range(1, 7)])
    for max_angle in (0.01, *(bounds - 1e-3), *(bounds + 1e-3)):
        assert (
            _select_stable_rank(overlaps, min(max_angle, math.pi / 2)) == (bounds < max_angle).sum()
        )
