"""Error rates and power on confounded cohorts. `benchmarks/designs.py` measures them precisely."""

import numpy as np
import pytest
import torch
from helpers.reference_flda import PATCH, SPHERE
from scipy.optimize import minimize_scalar
from sklearn.metrics import roc_auc_score

from torchfos import FQDA
from torchfos.estimators.analysis import analyze_blocks
from torchfos.estimators.blocks.map_block import MapBlock
from torchfos.estimators.covariate_adjustment import fit_log_scales
from torchfos.estimators.options import ClassifierOptions
from torchfos.stats.covariates import Covariates
from torchfos.stats.design import Design
from torchfos.stats.folds import build_training_fold
from torchfos.stats.options import ValidationOptions
from torchfos.stats.outcome import BinaryOutcome


def simulate_maps(rng, labels, effect=0.0):
    return rng.normal(size=(len(labels), 60)) + effect * np.outer(labels, PATCH)


def analyze_map(maps, labels, design=None, kind="flda", **keywords):
    keywords = {"repeat_count": 1, "permutation_count": 0, "bootstrap_count": 0} | keywords
    blocks, options = {"map": MapBlock(SPHERE, maps, epsilon=100)}, ClassifierOptions(kind)
    validation = ValidationOptions(**keywords)
    return analyze_blocks(blocks, BinaryOutcome(labels), design, options, validation)


@pytest.mark.parametrize("kind", ["flda", "fqda"])
def test_covariate_without_effect_costs_no_accuracy(kind):
    rng, labels = np.random.default_rng(0), np.arange(160) < 80
    maps, age = simulate_maps(rng, labels, 1.6), rng.normal(65, 7, 160) + 10 * labels
    result = analyze_map(maps, labels, Design(covariates=Covariates({"age": age})), kind)
    assert result.metrics.auc > analyze_map(maps, labels, kind=kind).metrics.auc - 0.04
    new_age, controls = rng.normal(70, 8, 1000), {"map": simulate_maps(rng, np.zeros(1000))}
    scores = result.fit.decision_function.compute_scores(controls, Covariates({"age": new_age}))
    assert abs(np.corrcoef(scores, new_age)[0, 1]) < 0.15


def test_curved_age_effect_does_not_leak():
    rng, labels = np.random.default_rng(0), np.arange(200) < 100
    age = rng.normal(65, np.where(labels, 5, 15))
    maps = simulate_maps(rng, labels) + 0.2 * np.logaddexp(0, age - 65)[:, None]
    assert analyze_map(maps - np.outer(age, np.full(60, 0.1)), labels).metrics.auc > 0.7
    result = analyze_map(maps, labels, Design(covariates=Covariates({"age": age})))
    assert result.metrics.auc < 0.6


def test_site_variance_does_not_leak_into_fqda():
    aucs, site = [], np.arange(120) % 2
    for rng in np.random.default_rng(0).spawn(5):
        labels = rng.random(120) < 0.2 + 0.6 * site
        maps = (simulate_maps(rng, labels) + rng.normal(size=(120, 1))) * (1 + site[:, None])
        designs = Design(covariates=Covariates({}, {"site": site})), None
        aucs.append([analyze_map(maps, labels, design, "fqda").metrics.auc for design in designs])
    adjusted_auc, unadjusted_auc = np.mean(aucs, 0)
    assert adjusted_auc < 0.56 < 0.62 < unadjusted_auc


def test_scales_of_homoscedastic_residuals_are_near_one():
    rng = np.random.default_rng(0)
    fold = build_training_fold(np.ones(200, bool), Covariates({"age": rng.normal(size=200)}))
    residuals = torch.from_numpy(rng.normal(size=(200, 30)))
    log_scales = fold.residualizer.evaluate_effects(fit_log_scales(residuals, fold))
    assert log_scales.std(0).max() < 0.3


def test_fqda_score_is_calibrated():
    slopes, labels, new_labels = [], np.arange(60) < 30, np.arange(1000) < 500
    for rng in np.random.default_rng(0).spawn(15):
        model = FQDA(SPHERE, epsilon=100).fit(simulate_maps(rng, labels, 0.9), labels)
        scores = model.decision_function(simulate_maps(rng, new_labels, 0.9))
        margins = np.where(new_labels, scores, -scores)
        slopes.append(minimize_scalar(lambda b, m=margins: np.logaddexp(0, -b * m).mean()).x)
    assert 0.8 < np.median(slopes) < 1.25


def test_effect_is_significant_if_only_patients_have_two_scans():
    rng, people = np.random.default_rng(0), np.r_[np.arange(15).repeat(2), 15:30]
    maps = simulate_maps(rng, np.arange(30) < 15, 3)[people] + rng.normal(0, 0.3, (45, 60))
    result = analyze_map(maps, people < 15, Design(people), permutation_count=39)
    assert result.permutation_test.p_value == 1 / 40


def test_effect_is_significant_under_crossed_covariates():
    rng, labels = np.random.default_rng(0), np.arange(60) < 30
    columns = {f"factor {count}": rng.integers(count, size=60) for count in (12, 2, 3, 4)}
    design = Design(covariates=Covariates({}, columns))
    result = analyze_map(simulate_maps(rng, labels, 3), labels, design, permutation_count=99)
    assert result.permutation_test.p_value == 1 / 100


def test_sites_are_weighted_by_their_pairs():
    sites = np.repeat(["large", "small 1", "small 2"], [60, 4, 4])
    labels = np.arange(68) % 2 == 0
    maps = simulate_maps(np.random.default_rng(0), labels ^ (sites == "small 1"), 3)
    result = analyze_map(maps, labels, Design(sites=sites), permutation_count=19)
    scores = result.predictions.score[result.predictions.subject.argsort()]
    aucs = [
        roc_auc_score(labels[sites == site], scores[sites == site]) for site in np.unique(sites)
    ]
    assert np.ptp(aucs) > 0.2
    assert result.metrics.auc == pytest.approx(np.average(aucs, weights=[900, 4, 4]))
    assert result.permutation_test.observed == pytest.approx(result.metrics.auc)


def test_permutation_test_weights_people_equally():
    rng, people = np.random.default_rng(0), np.arange(40).repeat(np.arange(40) % 5 + 1)
    maps = simulate_maps(rng, labels := people < 20, 0.3)
    design = Design(people, test=people % 2 == 0)
    result = analyze_map(maps, labels, design, permutation_count=19)
    rows, scores = result.predictions.subject, result.predictions.score
    expected = roc_auc_score(labels[rows], scores, sample_weight=1 / (people[rows] % 5 + 1))
    assert result.permutation_test.observed == pytest.approx(expected)
    assert expected != pytest.approx(result.metrics.auc)


def test_null_pattern_is_rarely_stable():
    fractions, labels = [], np.arange(40) < 20
    for rng in np.random.default_rng(0).spawn(10):
        maps = simulate_maps(rng, labels) + rng.normal(size=(40, 1))
        stability = analyze_map(maps, labels, bootstrap_count=40).compute_vertex_maps(maps)
        fractions.append(stability.pattern_stability >= 0.95)
    assert torch.stack(fractions).double().mean() < 0.11
