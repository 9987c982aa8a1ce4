"""Tuning's closed forms, against refitting without each fold and each group."""

import numpy as np
import pytest
import torch
from helpers.reference_flda import SPHERE, compute_residuals, simulate_maps

from torchfos.estimators import tuning
from torchfos.estimators.blocks.map_block import MapBlock
from torchfos.estimators.blocks.tabular_block import TabularBlock
from torchfos.estimators.penalty_grid import PenaltyGrid, compute_gram_matrices
from torchfos.estimators.tuning import compute_projections, tune_penalties
from torchfos.stats.covariates import Covariates
from torchfos.stats.folds import Fold, build_training_fold


def refit_kernel_ridge(kernel, table, targets, train):
    """Return every subject's projections, and its targets' residuals on the covariates."""
    centered = compute_residuals(compute_residuals(kernel, table, train).T, table, train)
    residuals = compute_residuals(targets, table, train)
    duals = np.linalg.solve(centered[np.ix_(train, train)] + np.eye(train.sum()), residuals[train])
    return centered[:, train] @ duals, residuals


@pytest.mark.parametrize(("held_out", "target_count"), [("families", 1), ("site", 2)])
def test_tuning_equals_refitting(held_out, target_count):
    rng = np.random.default_rng(0)
    X, y = simulate_maps(30)
    groups = np.repeat(np.arange(15), [1, 2, 3] * 5)
    site, age = (
        groups % 4,
        rng.normal(size=2)[rng.integers(2, size=30)],
    )  # Too few values for a spline.
    test = groups < 3 if held_out == "families" else site == 0
    fold = Fold(~test, test, Covariates({"age": age}, {"site": site}))
    table = np.column_stack([age, site[:, None] == np.arange(4)])
    if held_out == "site":
        table[test, 1:] = table[~test, 1:].mean(0)
    blocks = {"map": MapBlock(SPHERE, X + site[:, None]), "table": TabularBlock(X[:, :4] ** 2)}
    grid = PenaltyGrid(compute_gram_matrices(blocks, 30), {"table": 0.7}, fold)
    columns = [y, *(rng.permutation(y) for _ in range(3 * target_count - 1))]
    targets = np.column_stack(columns).astype(float).reshape(30, 3, target_count)

    (result,) = tune_penalties(grid, [fold], groups, torch.tensor(targets), "")

    kernels = torch.cat([grid.build_kernels(*path) for path in enumerate(grid.inverse_penalties)])
    left_out, errors = np.zeros((2, len(kernels), *targets.shape))
    for point, kernel in enumerate(kernels.numpy()):
        for group in np.unique(groups[~test]):
            rows = groups == group
            fit = refit_kernel_ridge(kernel, table, targets.reshape(30, -1), ~test & ~rows)
            projections, residuals = (values.reshape(targets.shape)[rows] for values in fit)
            left_out[point, rows], errors[point, rows] = projections, (residuals - projections) ** 2
    errors = errors[:, ~test].mean(1).sum(2)
    np.testing.assert_allclose(result.errors, errors[:, 0], rtol=1e-6)
    np.testing.assert_array_equal(result.points, errors.argmin(0))
    expected = left_out[result.points[0], :, 0]
    np.testing.assert_allclose(result.left_out_projections, expected, atol=1e-7)
    projections = compute_projections(grid, result.points, result.duals)
    for column, point in enumerate(result.points):
        expected, _ = refit_kernel_ridge(kernels[point].numpy(), table, targets[:, column], ~test)
        np.testing.assert_allclose(fold.residualizer(projections[:, column]), expected, atol=1e-7)


def test_grid_size_is_linear_in_block_count():
    X, _ = simulate_maps(10)
    fold = build_training_fold(np.ones(10, bool), Covariates())
    (grams,) = compute_gram_matrices({"map": MapBlock(SPHERE, X)}, 10).values()
    grids = [PenaltyGrid(dict.fromkeys("abcdef"[:count], grams), {}, fold) for count in (2, 4, 6)]
    assert np.diff([len(grid.paths) for grid in grids]).tolist() == [12, 12]


def test_float32_permutations_match_float64(monkeypatch):
    rng = np.random.default_rng(0)
    X, y = simulate_maps(150)
    groups = np.arange(150) * 2 // 3
    fold = Fold(groups % 5 > 0, groups % 5 == 0, Covariates({"age": rng.normal(size=150)}))
    grid = PenaltyGrid(compute_gram_matrices({"map": MapBlock(SPHERE, X)}, 150), {}, fold)
    columns = [y, *(rng.permutation(y) for _ in range(50))]
    targets = torch.tensor(np.column_stack(columns).astype(float))[..., None]
    (actual,) = tune_penalties(grid, [fold], groups, targets, "")
    monkeypatch.setattr(tuning, "MAX_FLOAT64_SUBJECT_COUNT", 150)
    (expected,) = tune_penalties(grid, [fold], groups, targets, "")
    assert torch.equal(actual.points, expected.points)
    assert torch.equal(actual.duals[0], expected.duals[0])
    assert 0 < (actual.duals - expected.duals).abs().max() < 1e-5 * expected.duals.abs().max()


def test_permutation_that_repeats_outcome_ties_with_it():
    X, y = simulate_maps(60)
    fold = Fold(np.arange(60) % 5 > 0, np.arange(60) % 5 == 0, Covariates())
    grid = PenaltyGrid(compute_gram_matrices({"map": MapBlock(SPHERE, X)}, 60), {}, fold)
    targets = torch.tensor(np.column_stack([y, np.roll(y, 1), y]).astype(float))[..., None]
    (result,) = tune_penalties(grid, [fold], np.arange(60), targets, "")
    torch.testing.assert_close(result.duals[2], result.duals[0], atol=1e-12, rtol=0)
