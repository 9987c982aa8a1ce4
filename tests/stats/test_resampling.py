import numpy as np
import pytest

from torchfos.stats.covariates import Covariates
from torchfos.stats.design import Design
from torchfos.stats.outcome import BinaryOutcome
from torchfos.stats.resampling import draw_bootstrap_counts, draw_permutations, is_testable

SUBJECTS = np.arange(40)


def permute_labels(labels, design):
    outcome = BinaryOutcome(labels)
    permutations = draw_permutations(outcome.strata, design, 100, np.random.default_rng(0))
    return outcome.permute_values(permutations, design.covariates)


@pytest.mark.parametrize("seed", range(5))
def test_permutations_move_whole_groups_within_sites(seed):
    rng = np.random.default_rng(seed)
    groups = rng.integers(50, size=100)
    sites, labels = rng.integers(2, size=(2, 50))[:, groups]
    design = Design(groups, Covariates({}, {"site": sites}))
    permutations = draw_permutations(labels, design, 20, rng).T
    assert (sites[permutations] == sites).all()
    assert (groups[permutations] != groups).mean() > 0.9
    for permuted in groups[permutations]:
        assert ((permuted[:, None] == permuted) == (groups[:, None] == groups)).all()


def test_people_are_permuted_whatever_their_scan_counts():
    people = np.r_[np.repeat(np.arange(10), 2), np.arange(10, 20)]
    permuted = permute_labels(people < 10, Design(people))
    assert (permuted[0:20:2] == permuted[1:20:2]).all()
    assert permuted[20:].mean() == pytest.approx(0.5, abs=0.05)
    assert is_testable(people < 10, permuted)


def test_four_matched_pairs_are_not_testable():
    labels = np.arange(8) % 2 == 0
    assert not is_testable(labels, permute_labels(labels, Design(np.arange(8) // 2)))


def test_crossed_covariates_leave_labels_free_to_move():
    rng, labels = np.random.default_rng(0), np.arange(60) < 30
    columns = {f"factor {count}": rng.integers(count, size=60) for count in (12, 2, 3, 4)}
    permuted = permute_labels(labels, Design(covariates=Covariates({}, columns)))
    assert (permuted != labels[:, None]).mean() > 0.3


@pytest.mark.parametrize("size", [2, 4])
def test_labels_are_permuted_within_matched_sets(size):
    permuted = permute_labels(SUBJECTS % size == 0, Design(SUBJECTS // size))
    assert (permuted.reshape(-1, size, 100).sum(1) == 1).all()
    assert permuted[::size].mean() == pytest.approx(1 / size, abs=0.05)


def test_repeat_scans_of_discordant_twins_keep_equal_labels():
    permuted = permute_labels(SUBJECTS % 4 < 2, Design(SUBJECTS // 4))
    assert (permuted[::2] == permuted[1::2]).all()
    assert permuted[::4].mean() == pytest.approx(0.5, abs=0.05)


def test_permuted_labels_stay_correlated_with_numeric_covariate():
    labels = np.arange(400) < 150
    age = np.random.default_rng(0).normal(size=400) + 1.5 * labels
    permuted = permute_labels(labels, Design(covariates=Covariates({"age": age})))
    assert (permuted.sum(0) == 150).all()
    correlation = np.mean([np.corrcoef(age, column)[0, 1] for column in permuted.T])
    assert correlation > 0.75 * np.corrcoef(age, labels)[0, 1]


def test_bootstrap_draws_whole_training_groups_within_strata():
    labels, train = SUBJECTS < 14, SUBJECTS < 36
    counts = draw_bootstrap_counts(labels * 1, SUBJECTS // 2, train, np.random.default_rng(0))
    assert (counts[::2] == counts[1::2]).all()
    assert (counts[labels].sum(), counts[train].sum(), counts[~train].sum()) == (14, 36, 0)
    assert counts.max() > 1
