import numpy as np
import pandas as pd
import pytest
import torch
from helpers.divas_cases import simulate_blocks
from scipy import stats
from scipy.linalg import subspace_angles

from torchfos import DIVAS
from torchfos.divas.permutation import compute_canonical_correlations, compute_family_p_values


def test_correlated_scores_are_detected_without_shared_direction():
    rng = np.random.default_rng(0)
    scores = rng.normal(size=(200, 3)) @ np.array([[1, 0.978, 0], [0, 0.209, 0], [0, 0, 1]])
    blocks = {
        name: np.outer(score, rng.normal(size=300)) + rng.normal(size=(200, 300))
        for name, score in zip("ABC", scores.T, strict=True)
    }
    divas = DIVAS(n_bootstrap=20).fit(blocks)
    tests = divas.compute_correlations()
    assert all(len(names) == 1 for names in divas.ranks_)
    expected = np.cos(subspace_angles(divas.scores_["A",], divas.scores_["B",]))
    assert tests["A", "B"].correlations == pytest.approx(expected)
    assert [test.p_values[0] < 0.05 for test in tests.values()] == [True, False, False]


def test_common_heavy_tails_do_not_inflate_correlation_test():
    rng, design, p_values = np.random.default_rng(0), torch.full((60, 1), 60**-0.5).double(), []
    for seed in range(40):
        scores = rng.normal(size=(2, 60, 2)) * rng.lognormal(0, 0.7, (60, 1))
        bases = torch.linalg.qr(torch.tensor(scores - scores.mean(1, keepdims=True))).Q
        p_values += [compute_canonical_correlations(list(bases), design, seed)[0].p_values[0]]
    assert stats.binomtest(sum(p <= 0.05 for p in p_values), 40, 0.05, "greater").pvalue > 0.02


def test_family_p_values_are_uniform_over_groups_of_unequal_scale():
    rng, minima = np.random.default_rng(0), []
    for _ in range(400):
        draws = rng.normal(size=(3, 100)) * [[1], [10], [0.1]] + [[0], [50], [3]]
        minima.append(np.min(compute_family_p_values(list(draws[:, :1]), list(draws[:, 1:]))))
    assert stats.kstest(minima, "uniform").pvalue > 0.01


def test_chance_overlap_has_no_significant_traits_or_reproduction():
    rng, n, rank = np.random.default_rng(0), 50, 20
    loadings = {
        name: rng.normal(size=(rank, 600)) / np.arange(1, rank + 1)[:, None] ** 0.5 for name in "AB"
    }
    first, second = (
        DIVAS(n_bootstrap=20, n_permutations=19, xi=0.5).fit(
            {x: rng.normal(size=(n, rank)) @ loadings[x] + rng.normal(size=(n, 600)) for x in "AB"}
        )
        for _ in range(2)
    )
    assert first.compute_rank_p_values()["A", "B"] > 0.05
    assert not first.jackstraw(("A", "B"), "A").significant.any()
    assert first.jackstraw("A", "A").significant.any()
    for name, agreement in first.compare(second)["A", "B"].items():
        assert agreement.angles[0] < first.blocks_[name].loading_random_bound
        assert not agreement.reproduced


def test_common_heavy_tails_do_not_make_overlap_significant():
    rng = np.random.default_rng(1)
    loadings = rng.normal(size=(2, 20, 600)) / np.arange(1, 21)[:, None] ** 0.5
    blocks = rng.normal(size=(2, 50, 20)) @ loadings + rng.normal(size=(2, 50, 600))
    blocks *= rng.lognormal(0, 0.5, (50, 1))
    divas = DIVAS(n_bootstrap=20, n_permutations=19, xi=0.5).fit({"A": blocks[0], "B": blocks[1]})
    assert divas.ranks_["A", "B"] > divas.chance_ranks(19)["A", "B"].max()
    assert divas.compute_rank_p_values()["A", "B"] > 0.05


def test_associations_match_anova_and_partial_correlation():
    blocks, true_scores = simulate_blocks({"AB": 1, "A": 2}, {"A": 40, "B": 60}, 90, 0)
    rng, score = np.random.default_rng(1), true_scores["A", "B"][:, 0] * 90**0.5
    age = rng.normal(size=90)
    divas = DIVAS(n_bootstrap=20).fit(blocks)
    assert divas.compute_rank_p_values() == {("A", "B"): 0.01}
    classes = pd.cut(score + rng.normal(size=90), [-9, -0.5, 0.5, 9], labels=list("xyz"))
    memory = np.where(np.arange(90) < 20, np.nan, -score + age)
    tests = divas.compute_associations({"class": classes, "memory": memory, "age": age})
    fitted = divas.scores_["A", "B"][:, 0]
    f = stats.f_oneway(*(fitted[classes == name] for name in "xyz")).statistic
    assert tests["class"].r_squared[0] == pytest.approx(2 * f / (2 * f + 87))
    assert tests["memory"].correlations[0] == pytest.approx(
        np.corrcoef(fitted[20:], memory[20:])[0, 1]
    )
    assert tests["class"].p_values[0] == tests["memory"].p_values[0] == 3 / 2000
    assert min(*tests["class"].p_values[1:], *tests["age"].p_values) > 0.05

    adjusted = DIVAS(n_bootstrap=20).fit(blocks, covariates={"age": age})
    tests = adjusted.compute_associations({"sum": score + 5 * age, "age": age})
    assert tests["sum"].r_squared[0] > 0.95
    assert np.isnan(tests["age"].p_values).all()
