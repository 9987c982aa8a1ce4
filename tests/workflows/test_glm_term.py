"""Missing visits, row order and reference levels in `fit_glm`."""

import numpy as np
import pandas as pd
import pytest
from helpers.studies import get_input_error_message
from helpers.vertex_maps import SPHERE, draw_noise

import torchfos
from torchfos.workflows.glm import describe_glm


def make_dropout_cohort(patient_visit_counts):
    """All 60 people decline alike; the 30 controls have four visits."""
    rng, counts = np.random.default_rng(0), np.r_[np.full(30, 4), patient_visit_counts]
    people = np.arange(60).repeat(counts)
    times = np.concatenate([np.arange(count, dtype=float) for count in counts])
    values = 0.1 * draw_noise(rng, 60)[people] + 0.03 * draw_noise(rng, len(people))
    maps = {"thickness": 2.5 + values - 0.08 * times[:, None]}
    return torchfos.Cohort(template=SPHERE, maps=maps, ids=people, labels=people >= 30, time=times)


def test_missing_visits_do_not_bias_the_means():
    result = torchfos.fit_glm(make_dropout_cohort(1 + np.arange(30) % 4), permutations=0)
    # The unadjusted means differ by 0.06.
    assert result.blocks["thickness"].effect.mean() == pytest.approx(0, abs=0.015)
    assert "mean time" in result.covariate_names[0]


def test_class_that_determines_the_visits_is_tested_on_slopes_only():
    cohort = make_dropout_cohort(np.full(30, 2))
    assert "test 'label:time'" in get_input_error_message(torchfos.fit_glm, cohort)
    result = torchfos.fit_glm(cohort, test="label:time", permutations=0)
    assert result.blocks["thickness_slope"].effect.mean() == pytest.approx(0, abs=0.01)


def test_summary_names_the_reference_level():
    values, labels = draw_noise(np.random.default_rng(0), 20), ["AD", "CN"] * 10
    cohort = torchfos.Cohort(template=SPHERE, maps={"thickness": values}, labels=labels)
    assert "(CN - AD)" in next(describe_glm(torchfos.fit_glm(cohort, permutations=0)))


def test_covariates_in_another_order_than_ids_are_rejected():
    rng, ids = np.random.default_rng(0), [f"s{row}" for row in range(20)]
    table = pd.DataFrame({"age": rng.uniform(20, 80, 20)}, ids)
    arguments = {"template": SPHERE, "maps": {"thickness": draw_noise(rng, 20)}, "ids": ids}
    assert len(torchfos.Cohort(**arguments, covariates=table)) == 20
    for covariates in (table.sort_index(), {"age": table.age.sort_index()}):
        message = get_input_error_message(torchfos.Cohort, **arguments, covariates=covariates)
        assert "another order" in message
