"""Covariates and outcomes as they come in users' tables."""

import numpy as np
import pandas as pd
import pytest
import torch

from torchfos import DIVAS, InputError
from torchfos.divas.outcomes import compute_associations

IDS = [f"s{row}" for row in range(120)]
SITES = np.arange(120) % 3
SCORE = np.random.default_rng(1).normal(size=120)


@pytest.fixture(scope="module")
def blocks():
    rng, signal = np.random.default_rng(0), np.c_[SCORE, 2 * (SITES == 1)]
    return {
        name: pd.DataFrame(signal @ rng.normal(size=(2, 40)) + rng.normal(size=(120, 40)), IDS)
        for name in "AB"
    }


@pytest.fixture(scope="module")
def divas(blocks):
    return DIVAS(n_bootstrap=20).fit(blocks, covariates={"site": SITES})


def test_integer_coded_site_is_removed(blocks, divas):
    assert divas.ranks_ == {("A", "B"): 1}
    first_rows = {name: block[:2] for name, block in blocks.items()}
    scores = divas.transform(first_rows, {"site": [0.0, 1.0]})["A", "B"]
    np.testing.assert_allclose(scores, divas.scores_["A", "B"][:2], atol=0.01)
    numeric = DIVAS(n_bootstrap=20).fit(blocks, covariates={"site": SITES}, continuous=["site"])
    scores = numeric.transform(first_rows, {"site": [0.001, 1.001]})["A", "B"]
    np.testing.assert_allclose(scores, numeric.scores_["A", "B"][:2], atol=0.01)


def test_series_in_another_order_is_rejected(blocks, divas):
    columns = {"memory": pd.Series(SCORE, IDS).sort_index()}
    with pytest.raises(InputError, match="different order"):
        divas.compute_associations(columns)
    with pytest.raises(InputError, match="different order"):
        DIVAS().fit(blocks, covariates=columns)


@pytest.mark.parametrize("missing", [None, pd.NA])
def test_missing_outcomes_are_omitted(divas, missing):
    result = divas.compute_associations({"memory": [missing] * 30 + list(SCORE[30:])})["memory"]
    assert result.subject_count == 90
    assert abs(result.correlations[0]) > 0.95


def test_small_class_with_larger_variance_is_not_associated():
    rng, is_patient = np.random.default_rng(0), np.arange(60) < 10
    weights = torch.ones(60, dtype=torch.float64)

    def compute_p_value(shift):
        scores = rng.normal(size=(60, 3)) * (1 + 2 * is_patient[:, None])
        scores[is_patient, 0] += shift
        arguments = pd.Series(is_patient), weights[:, None], weights, 1, 0
        return compute_associations(torch.from_numpy(scores), *arguments).p_values.min()

    # Permutations alone reject about half of these null hypotheses.
    assert sum(compute_p_value(0) <= 0.05 for _ in range(15)) <= 2
    assert compute_p_value(8) <= 0.05
