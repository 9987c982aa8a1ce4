from dataclasses import replace

import numpy as np
import pytest
import scipy.stats
import torch
from helpers.reference_flda import (
    PATCH,
    SPHERE,
    build_dense_matrices,
    compute_fisher_targets,
    compute_residuals,
    simulate_maps,
    solve_ridge,
)
from scipy.interpolate import CubicSpline
from sklearn.metrics import roc_auc_score

from torchfos import InputError, Surface
from torchfos.estimators import cross_validation
from torchfos.estimators.analysis import analyze_blocks
from torchfos.estimators.blocks.map_block import MapBlock
from torchfos.estimators.blocks.tabular_block import TabularBlock
from torchfos.estimators.flda import DualFLDA
from torchfos.estimators.options import ClassifierOptions
from torchfos.stats.covariates import Covariates, Residualizer
from torchfos.stats.design import Design
from torchfos.stats.options import ValidationOptions
from torchfos.stats.outcome import BinaryOutcome
from torchfos.store.atomic import CorruptFileError
from torchfos.store.decision_function import (
    deserialize_decision_function,
    serialize_decision_function,
)

FAST_VALIDATION = ValidationOptions(repeat_count=1, permutation_count=0, bootstrap_count=0)
EACH_KIND = pytest.mark.parametrize("kind", ["flda", "fqda"])


def run_analysis(blocks, y, design=None, kind="flda", penalties=None, sizes=None, **validation):
    options = ClassifierOptions(kind, penalties or {})
    validation = replace(FAST_VALIDATION, **validation)
    return analyze_blocks(blocks, BinaryOutcome(y), design, options, validation, sizes)


def analyze_map(X, *args, **kwargs):
    return run_analysis({"map": MapBlock(SPHERE, X)}, *args, **kwargs)


def make_covariates(subject_count):
    rng = np.random.default_rng(5)
    age, site = rng.normal(70, 8, subject_count), rng.choice(["a", "b", "c"], subject_count)
    covariates = Covariates({"age": age}, {"site": site})
    knots = covariates.knots["age"]
    spline = CubicSpline(knots, np.eye(len(knots))[:, 1:], bc_type="natural")
    inside = age.clip(knots[0], knots[-1])
    curves = spline(inside) + (age - inside)[:, None] * spline(inside, 1)
    return covariates, np.column_stack([curves, site == "a", site == "b"])


def test_final_fit_equals_dense_ridge_on_residuals():
    X, y = simulate_maps()
    Z, _ = simulate_maps(seed=1)
    covariates, table = make_covariates(40)
    blocks = {"a": MapBlock(SPHERE, X), "b": MapBlock(SPHERE, Z)}
    fit = run_analysis(blocks, y, Design(covariates=covariates), penalties={"b": 0.3}).fit
    assert fit.penalties["b"] == pytest.approx((0.3,))
    (mass, first), (_, second) = (build_dense_matrices(SPHERE, fit.epsilons[name]) for name in "ab")
    design = compute_residuals(np.hstack([X @ mass, Z @ mass]), table, np.ones(40, bool))
    penalty = scipy.linalg.block_diag(fit.penalties["a"][0] * first, 0.3 * second)
    expected = solve_ridge(design, compute_fisher_targets(y), penalty)
    actual = torch.cat([block.direction[0] for block in fit.decision_function.blocks.values()])
    np.testing.assert_allclose(actual, expected, atol=1e-8 * abs(expected).max())
    projections = fit.decision_function.compute_projections({"a": X, "b": Z}, covariates)
    residuals = compute_residuals(projections.numpy(), table, np.ones(40, bool))
    np.testing.assert_allclose(residuals[:, 0], design @ expected, atol=1e-8)


@EACH_KIND
def test_fixed_split_fit_is_independent_of_test_set(kind, tmp_path):
    X, y = simulate_maps(60)
    covariates, _ = make_covariates(60)
    test = np.arange(60) >= 40
    design = Design(covariates=covariates, test=test)
    result = analyze_map(X, y, design, kind)

    path = tmp_path / "model.npz"
    np.savez(path, allow_pickle=False, **serialize_decision_function(result.fit.decision_function))
    with np.load(path) as arrays:
        scores = deserialize_decision_function(arrays).compute_scores({"map": X}, covariates)
    np.testing.assert_allclose(scores, result.fit.scores, atol=1e-9)
    np.testing.assert_allclose(scores[test], result.predictions.score, atol=1e-7)
    test_set = np.flatnonzero(test), scores[test].numpy()
    assert result.outcome.compute_metrics([test_set], np.arange(len(y))) == result.metrics

    X[50:], y[40:] = 5 * X[50:] + 3, ~y[40:]
    changed = analyze_map(X, y, design, kind).predictions.score
    np.testing.assert_allclose(changed[:10], result.predictions.score[:10], atol=1e-6)


def test_stored_arrays_have_no_subject_axis():
    X, y = simulate_maps(37)
    fit = analyze_map(X, y, Design(covariates=make_covariates(37)[0])).fit
    arrays = serialize_decision_function(fit.decision_function)
    assert not any(37 in array.shape for array in arrays.values())


def test_every_format_1_key_is_required():
    arrays = serialize_decision_function(analyze_map(*simulate_maps()).fit.decision_function)
    del arrays["calibration"], arrays["kinds"]
    assert set(arrays) == {
        *("blocks", "numeric", "levels", "means", "scales", "effects"),
        *("boundary.quadratic", "boundary.linear", "boundary.constant"),
        *("0.mean", "0.direction", "0.coef", "0.spread"),
    }
    for missing_key in arrays:
        incomplete = {key: array for key, array in arrays.items() if key != missing_key}
        with pytest.raises(CorruptFileError, match=f"no array '{missing_key}'"):
            deserialize_decision_function(incomplete)


def test_unseen_level_gets_mean_effect():
    X, y = simulate_maps()
    site = np.where(np.arange(40) < 10, "a", "b")
    design = Design(covariates=Covariates({}, {"site": site}))
    function = analyze_map(X + (site == "a")[:, None], y, design).fit.decision_function
    a, b, new = function.compute_scores(
        {"map": X[[0, 0, 0]]}, Covariates({}, {"site": ["a", "b", "z"]})
    )
    assert abs(a - b) > 0.01
    assert float(new) == pytest.approx(float(a / 4 + 3 * b / 4))
    with pytest.raises(InputError, match="covariate 'site'"):
        function.compute_scores({"map": X})


@EACH_KIND
def test_analysis_identifies_informative_block(kind):
    X, y = simulate_maps(80, effect=2.5)
    noise, _ = simulate_maps(80, effect=0, seed=1)
    blocks = {"signal": MapBlock(SPHERE, X), "noise": TabularBlock(noise)}
    design = Design(covariates=make_covariates(80)[0])
    settings = {"repeat_count": 2, "permutation_count": 19, "bootstrap_count": 20}
    result = run_analysis(blocks, y, design, kind, sizes=np.full(80, 3.3), **settings)
    assert result.metrics.auc > 0.9
    assert result.single_block_metrics["signal"].auc > 0.9
    assert result.metrics.balanced_accuracy > 0.8
    assert result.single_block_metrics["noise"].auc < 0.7
    assert result.covariate_metrics.auc < 0.7
    assert result.size_metrics.auc == 0.5
    assert result.permutation_test.p_value == 1 / 20
    assert result.direction_stability["signal"][:, PATCH.argmax()].min() > 0.9
    rows = result.predictions
    folds = [(rows.repeat == repeat) & (rows.fold == fold) for repeat, fold in np.ndindex(2, 5)]
    aucs = [roc_auc_score(y[rows.subject[fold]], rows.score[fold]) for fold in folds]
    assert result.metrics.auc == pytest.approx(np.mean(aucs))


def test_null_statistics_equal_refits_to_permuted_labels(monkeypatch):
    X, y = simulate_maps(50, effect=0.5)
    design = Design(test=np.arange(50) % 3 == 0)
    permuted_labels = []

    def record_permutations(classifier, grid, folds, groups, permuted_values=None):
        permuted_labels.append(permuted_values)
        return cross_validation.cross_validate(classifier, grid, folds, groups, permuted_values)

    monkeypatch.setattr(cross_validation, "MAX_DUAL_ELEMENTS", 300)
    monkeypatch.setattr("torchfos.estimators.analysis.cross_validate", record_permutations)
    result = analyze_map(X, y, design, permutation_count=7)
    assert result.permutation_test.observed == pytest.approx(result.metrics.auc)
    expected = [analyze_map(X, labels, design).metrics.auc for labels in permuted_labels[0].T]
    np.testing.assert_allclose(result.permutation_test.null, expected)


@pytest.mark.parametrize("leak", ["repeat scans", "site"])
def test_design_prevents_leakage(leak):
    aucs = []
    for seed in range(8):
        rng = np.random.default_rng(seed)
        X, y = simulate_maps(60, effect=0, seed=seed)
        if leak == "site":
            site = y ^ (rng.random(60) < 0.2)
            X, design = X + site[:, None], Design(covariates=Covariates({}, {"site": site}))
        else:
            groups = np.arange(60) // 2
            X, y, design = X[groups], y[groups], Design(groups)
        aucs.append([analyze_map(X, y, design).metrics.auc, analyze_map(X, y).metrics.auc])
    adjusted_auc, naive_auc = np.mean(aucs, 0)
    assert abs(adjusted_auc - 0.5) < 0.08
    assert naive_auc > 0.7


def test_single_class_site_is_scored_without_auc():
    X, y = simulate_maps(60, effect=3)
    sites = np.where(y & (np.arange(60) < 15), "clinic", np.arange(60) % 3)
    result = analyze_map(
        X, y, Design(covariates=Covariates({}, {"site": sites}), sites=sites), permutation_count=19
    )
    assert sorted(result.predictions.subject) == list(range(60))
    assert result.metrics.auc > 0.9
    assert result.permutation_test.p_value == 1 / 20


def test_weighted_duals_equal_fit_to_repeated_rows():
    X, y = simulate_maps()
    covariates, table = make_covariates(40)
    counts = np.random.default_rng(0).poisson(1, 40)
    kernels = torch.tensor(X @ X.T)[None]
    duals = DualFLDA(BinaryOutcome(y)).solve_duals(
        kernels, counts, Residualizer(covariates, counts)
    )
    rows = np.repeat(np.arange(40), counts)
    design = compute_residuals(X[rows], table[rows], np.ones(len(rows), bool))
    expected = solve_ridge(design, compute_fisher_targets(y[rows]), np.eye(60) / len(rows))
    actual = X.T @ duals[:, 0].numpy()
    np.testing.assert_allclose(actual / np.linalg.norm(actual), expected / np.linalg.norm(expected))


def test_vertex_maps_match_definitions():
    X, y = simulate_maps(100, effect=2)
    result = analyze_map(X, y, permutation_count=199, bootstrap_count=40)
    X[:, 1], X[5, 2] = 2.3, np.nan
    maps = result.compute_vertex_maps(X, mask=np.arange(60) > 0)
    scores = result.fit.scores.numpy()
    covariance = np.cov(scores, X[:, 3:].T)[0]
    np.testing.assert_allclose(maps.pattern[0, 3:], covariance[1:] / covariance[0] ** 0.5)
    assert (maps.pattern_stability[0, PATCH > 0.5] == 1).all()
    assert maps.pattern_stability[0, PATCH < 0.05].nanmean() < 0.9


def test_auc_on_real_maps(shared_data):
    ventricles = np.load(shared_data / "cohorts" / "ventricles.npz")
    is_included = ventricles["labels"] != "DCM"
    block = MapBlock(
        Surface(ventricles["vertices"].mean(0), ventricles["faces"]),
        ventricles["maps"][is_included],
    )
    labels = ventricles["labels"][is_included] == "HCM"
    assert run_analysis({"wall": block}, labels).metrics.auc > 0.95
    permuted_labels = np.random.default_rng(0).permuted(np.tile(labels, (50, 1)), axis=1)
    null = [run_analysis({"wall": block}, y).metrics.auc for y in permuted_labels]
    assert np.mean(null) == pytest.approx(0.5, abs=0.05)

    thalami = np.load(shared_data / "cohorts" / "thalamus.npz")
    block = MapBlock(Surface(thalami["template"], thalami["faces"]), thalami["maps"])
    labels = thalami["labels"] == thalami["labels"][0]
    assert run_analysis({"radius": block}, labels, repeat_count=10).metrics.auc > 0.57


def test_noise_block_does_not_reduce_auc_of_weakly_penalized_block():
    rng = np.random.default_rng(0)
    X, y = simulate_maps(120, effect=1.5)
    nuisance = 100 * rng.normal(size=(120, 8)) @ rng.normal(size=(8, 60))
    blocks = {"map": MapBlock(SPHERE, X + nuisance), "noise": TabularBlock(rng.random((120, 100)))}
    result = run_analysis(blocks, y)
    assert result.single_block_metrics["map"].auc > 0.78
    assert result.metrics.auc > result.single_block_metrics["map"].auc - 0.03
