import numpy as np
import pytest
import torch
from helpers.divas_cases import simulate_blocks
from scipy import stats

from torchfos import DIVAS, InputError
from torchfos.divas.jackstraw import BIN_COUNT, ScoreRegression, _compute_bins


def compute_f_statistics(scores, traits, tested):
    def compute_residual(columns):
        return ((traits - columns @ np.linalg.lstsq(columns, traits)[0]) ** 2).sum(0)

    full, reduced = scores, np.delete(scores, tested, 1)
    rank, reduced_rank = np.linalg.matrix_rank(full), np.linalg.matrix_rank(reduced)
    mean_square = (compute_residual(reduced) - compute_residual(full)) / max(rank - reduced_rank, 1)
    return mean_square / (compute_residual(full) / (len(scores) - rank))


@pytest.mark.parametrize("dependent", [False, True])
def test_f_statistic_matches_nested_regressions(dependent):
    rng = np.random.default_rng(0)
    scores, traits = rng.normal(size=(30, 5)) + rng.normal(size=(30, 1)), rng.normal(size=(30, 7))
    if dependent:
        scores[:, 4] = scores[:, 0] - scores[:, 1]
    traits /= np.linalg.norm(traits, axis=0)
    tests = [[0], [2], [0, 1], [2, 3, 4]]
    regression = ScoreRegression(torch.tensor(scores), tests)
    actual = regression.compute_statistics(regression.basis.T @ torch.tensor(traits))
    assert np.allclose(actual, [compute_f_statistics(scores, traits, test) for test in tests])


def test_histogram_bins_are_monotonic_with_fine_resolution():
    bins = _compute_bins(torch.tensor([0, *np.geomspace(1e-7, 1e7, 32_000), np.inf]))
    assert (bins[0], bins[-1]) == (0, BIN_COUNT - 1)
    assert (bins.diff() > 0).all()


def test_statistics_match_leave_one_trait_out_refits():
    blocks, _ = simulate_blocks(
        {"AB": 1, "A": 1}, {"A": 30, "B": 60}, 300, 0, (1.6, 2.5), null_fraction=0.5
    )
    divas = DIVAS(n_bootstrap=20, n_permutations=19).fit(blocks)
    traits = (blocks["A"] - blocks["A"].mean(0))[:, :15]

    def compute_statistics(fit, traits):
        scores = np.hstack([fit.scores_["A", "B"], fit.scores_["A",]])
        return [compute_f_statistics(scores, traits, [column]) for column in (0, 1)]

    refits = (
        DIVAS(n_bootstrap=20, n_permutations=19).fit(blocks | {"A": np.delete(blocks["A"], j, 1)})
        for j in range(15)
    )
    expected = np.transpose([compute_statistics(fit, traits[:, j]) for j, fit in enumerate(refits)])
    actual = np.array([divas.jackstraw(c, "A").statistics[:15] for c in (("A", "B"), ("A",))])
    assert np.abs(actual - expected).sum() < 0.03 * expected.sum()
    assert np.abs(compute_statistics(divas, traits) - expected).sum() > 0.1 * expected.sum()


@pytest.fixture(scope="module")
def wide_fit():
    blocks, _ = simulate_blocks({"AB": 2, "A": 1}, {"A": 5000, "B": 60}, 100, 0, null_fraction=0.9)
    blocks["A"][:, 0] = 7
    return DIVAS(n_bootstrap=20, n_permutations=19).fit(blocks)


def test_p_values_follow_f_distribution_to_bonferroni_level(wide_fit):
    test = wide_fit.jackstraw(("B", "A"), "A")
    assert np.abs(test.p_values - stats.f.sf(test.statistics, 2, 96)).max() < 0.01
    assert stats.kstest(test.p_values[:4500], "uniform").pvalue > 0.01
    assert test.p_values[0] == 1
    assert test.p_values.min() == 1 / (test.n_draws + 1) < 0.05 / 5000
    assert test.significant[:4500].sum() <= 1
    assert test.significant[4500:].mean() > 0.6


def test_single_test_matches_batched_tests(wide_fit):
    results = wide_fit.run_all_jackstraws("B")
    assert list(results) == [(("A", "B"), direction) for direction in (None, 0, 1)]
    assert np.allclose(
        results[("A", "B"), 1].p_values, wide_fit.jackstraw(("A", "B"), "B", 1).p_values, atol=1e-4
    )


@pytest.mark.parametrize("p", [30, 45])
def test_family_wise_error_is_controlled_in_small_blocks(p):
    errors = []
    for seed in range(60):
        blocks, _ = simulate_blocks({"A": 1}, {"A": p}, 150, seed, (1.7, 1.7), null_fraction=0.8)
        test = DIVAS(n_bootstrap=20, xi=0.5, random_state=seed).fit(blocks).jackstraw("A", "A")
        errors.append(test.significant[: int(0.8 * p)].any())
    assert stats.binomtest(sum(errors), len(errors), 0.05, "greater").pvalue > 0.05


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((("A", "C"), "A"), "no block 'C'"),
        ((("A",), "B"), "not in the collection"),
        ((("B",), "B"), "rank 0"),
        ((("A", "B"), "A", 2), "from 0 to 1"),
    ],
)
def test_invalid_test_raises_input_error(wide_fit, arguments, message):
    with pytest.raises(InputError, match=message):
        wide_fit.jackstraw(*arguments)
