import numpy as np
import pytest

from torchfos import InputError
from torchfos.evaluation.splits import plan_splits
from torchfos.stats.covariates import Covariates
from torchfos.stats.design import Design
from torchfos.stats.outcome import BinaryOutcome


@pytest.mark.parametrize("seed", range(5))
def test_splits_stratify_whole_groups(seed):
    rng = np.random.default_rng(seed)
    groups = rng.integers(0, 150, 300)
    labels = (rng.random(150) < 0.3)[groups] ^ (rng.random(300) < 0.05)
    splits = plan_splits(BinaryOutcome(labels), Design(groups), 4, seed)
    assert len({tuple(split.test) for split in splits}) == 4
    for split in splits:
        sets = split.train, split.validation, split.test
        assert sorted(np.concatenate(sets)) == list(range(300))
        assert sum(len(set(groups[rows])) for rows in sets) == len(set(groups))
        fractions = [len(set(groups[rows])) / len(set(groups)) for rows in sets]
        np.testing.assert_allclose(fractions, [0.5, 0.2, 0.3], atol=0.02)
        np.testing.assert_allclose([labels[rows].mean() for rows in sets], labels.mean(), atol=0.13)


def test_splits_use_test_sets_of_design():
    outcome, sites = BinaryOutcome(np.arange(60) % 2), np.arange(60) // 20
    splits = plan_splits(outcome, Design(sites=sites), 5, 0)
    assert [set(sites[split.test]) for split in splits] == [{0}, {1}, {2}] * 2
    for split in [*splits, *plan_splits(outcome, Design(test=sites == 2), 1, 0)]:
        assert not set(sites[split.test]) & set(sites[[*split.train, *split.validation]])
        assert (len(split.train), len(split.validation)) == (28, 12)


def test_splits_reject_too_many_covariates():
    columns = dict(zip("abcdefgh", np.random.default_rng(0).normal(size=(8, 20)), strict=True))
    with pytest.raises(InputError, match="covariates take 9 parameters"):
        plan_splits(BinaryOutcome(np.arange(20) % 2), Design(covariates=Covariates(columns)), 1, 0)
