"""Covariates, outlying subjects, unlike scales, duplicate traits and missing values."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers.divas_cases import compute_max_angle, simulate_blocks, simulate_nuisance_blocks
from sklearn.base import clone

from torchfos import DIVAS, InputError
from torchfos.divas.imputation import impute_missing_values

TRUE_RANKS = {("A", "B"): 1, ("A",): 3, ("B",): 3}


def fit_quickly(blocks, covariates=None, **parameters):
    return DIVAS(n_bootstrap=20, n_permutations=19, **parameters).fit(blocks, covariates=covariates)


@pytest.mark.parametrize("nuisance", ["site", "noisy", "zeros", "-999", "heavy tails, site"])
def test_nuisance_does_not_change_ranks(nuisance):
    blocks, covariates = simulate_nuisance_blocks(nuisance, 0, shared_rank=1)
    assert fit_quickly(blocks, covariates).ranks_ == TRUE_RANKS
    assert fit_quickly(blocks, robust=False).ranks_ != TRUE_RANKS


@pytest.mark.parametrize(
    ("nuisance", "rows"), [("none", []), ("zeros", [3]), ("noisy", range(5)), ("-999", range(3, 8))]
)
def test_only_outliers_are_down_weighted(nuisance, rows):
    blocks, _ = simulate_nuisance_blocks(nuisance, 1)
    divas = fit_quickly({name: pd.DataFrame(x).rename("s{}".format) for name, x in blocks.items()})
    assert list(np.flatnonzero(divas.weights_ < 1)) == list(rows)
    assert all(f"s{row} (" in divas.notes_[0] for row in rows)
    assert ("A", "B") not in divas.ranks_


def test_small_subgroup_is_not_down_weighted():
    rng, is_member = np.random.default_rng(0), np.arange(150)[:, None] < 15
    blocks = {x: 5 * is_member * rng.normal(size=80) + rng.normal(size=(150, 80)) for x in "AB"}
    divas = fit_quickly(blocks)
    assert divas.ranks_ == {("A", "B"): 1}
    assert divas.weights_.min() == 1


def test_covariates_match_fit_in_their_orthogonal_complement():
    blocks, covariates = simulate_nuisance_blocks("site", 2, shared_rank=1)
    covariates["age"] = np.random.default_rng(0).choice([50.0, 90.0], 120)
    design = np.column_stack([pd.get_dummies(covariates["site"]), covariates["age"]])
    complement = np.linalg.svd(design.astype(float)).U[:, 4:]
    divas = fit_quickly(blocks, covariates)
    expected = fit_quickly({name: complement.T @ x for name, x in blocks.items()}, center=False)
    for names, scores in expected.scores_.items():
        assert compute_max_angle(divas.scores_[names], complement @ scores) < 1e-3
    assert divas.blocks_["A"].noise == pytest.approx(expected.blocks_["A"].noise, rel=0.02)


@pytest.mark.parametrize("scale", [30, 1e6, 1e12])
def test_unlike_scales_are_standardized(scale):
    blocks, _ = simulate_nuisance_blocks("none", 3, shared_rank=1)
    rng = np.random.default_rng(0)
    head_size = rng.normal(size=(120, 1))
    blocks = {name: np.hstack([x, scale * head_size]) for name, x in blocks.items()}
    divas = fit_quickly(blocks)
    assert divas.standardized_ == {"A": True, "B": True}
    assert divas.ranks_["A", "B"] == 1
    assert abs(np.corrcoef(divas.scores_["A", "B"].T, head_size.T)[0, 1]) < 0.3


def test_strong_sparse_signal_is_not_standardized():
    blocks, _ = simulate_blocks({"A": 1}, {"A": 200}, 100, 0, (50, 50), null_fraction=0.9)
    assert fit_quickly(blocks).standardized_ == {"A": False}


def test_duplicate_traits_count_once():
    blocks, _ = simulate_blocks({"AB": 1, "A": 1}, {"A": 45, "B": 80}, 100, 0)
    columns, signs = np.r_[0:45, 0:40, 0:5], np.r_[np.ones(85), -np.ones(5)]
    expected, divas = (
        fit_quickly(blocks),
        fit_quickly(blocks | {"A": blocks["A"][:, columns] * signs}),
    )
    assert divas.ranks_ == expected.ranks_
    assert divas.notes_ == ["A: 45 duplicate traits counted once"]
    loadings = expected.loadings_["A", "B"]["A"][columns]
    assert np.allclose(abs(divas.loadings_["A", "B"]["A"]), abs(loadings))
    statistics = expected.jackstraw("A", "A").statistics[columns]
    assert np.allclose(divas.jackstraw("A", "A").statistics, statistics)


def test_imputation_recovers_signal_of_incomplete_subjects():
    rng = np.random.default_rng(0)
    signal = rng.normal(size=(100, 2)) @ rng.normal(size=(2, 60)) + 5
    values = signal + 0.5 * rng.normal(size=signal.shape)
    values[:10, :28] = np.nan
    imputed = impute_missing_values(torch.tensor(values)).numpy()
    assert np.array_equal(imputed[10:], values[10:])
    assert (imputed - signal)[:10, :28].std() < 0.25 < (5 - signal)[:10, :28].std()


def test_transform_recovers_scores_of_new_subjects():
    blocks, true_scores = simulate_blocks({"AB": 1, "B": 1}, {"A": 60, "B": 200}, 200, 0)
    sites = pd.DataFrame({"site": ["x", "y"] * 100})
    blocks = {name: x + 3 * (np.arange(200)[:, None] % 2) for name, x in blocks.items()}
    blocks["A"] *= np.geomspace(1, 1e4, 60)
    training, held_out = (
        {name: x[rows] for name, x in blocks.items()} for rows in np.s_[:150, 150:]
    )
    divas = clone(DIVAS(n_bootstrap=20)).fit(training, covariates=sites[:150])
    fitted, new = divas.transform(training, sites[:150]), divas.transform(held_out, sites[150:])
    for names, scores in divas.scores_.items():
        assert np.linalg.norm(fitted[names] - scores) < 0.1
        assert abs(np.corrcoef(new[names].T, true_scores[names][150:].T)[0, 1]) > 0.97
    single = divas.transform({name: x[:1] for name, x in held_out.items()}, sites[150:151])
    assert np.allclose(single["B",], new["B",][:1])
    for arguments, message in [
        ((held_out,), "covariates must be given"),
        ((held_out, sites[150:].replace("y", "z")), "no level 'z'"),
        ((held_out | {"A": held_out["A"][:, 1:]}, sites[150:]), "has 59 traits"),
    ]:
        with pytest.raises(InputError, match=message):
            divas.transform(*arguments)


def test_variance_fraction_matches_regression_on_score():
    blocks, _ = simulate_blocks({"AB": 2}, {"A": 30, "B": 50}, 80, 0)
    divas, data = fit_quickly(blocks), blocks["A"] - blocks["A"].mean(0)
    expected = ((data.T @ divas.scores_["A", "B"]) ** 2).sum(0) / (data**2).sum()
    assert np.allclose(divas.diagnostics_["A", "B"].variance_fractions["A"], expected)


@pytest.mark.parametrize(
    ("covariates", "message"),
    [
        ({"age": [np.nan, *range(19)]}, "'age' has no value in row 0"),
        ({"age": range(19)}, "19 rows, for 20 subjects"),
        ({"name": list("abcdefghijklmnopqrst")}, "leaves too few"),
        (pd.DataFrame({"age": range(20)})[::-1], "different order"),
    ],
)
def test_invalid_covariates_raise_input_error(covariates, message):
    with pytest.raises(InputError, match=message):
        fit_quickly({"A": pd.DataFrame(np.random.default_rng(0).normal(size=(20, 5)))}, covariates)
