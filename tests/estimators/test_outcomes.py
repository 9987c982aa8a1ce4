"""Several classes and continuous targets, against dense float64 definitions."""

import numpy as np
import pytest
import torch
from helpers.reference_flda import PATCH, SPHERE, build_dense_matrices, simulate_maps, solve_ridge
from sklearn.metrics import confusion_matrix, mean_absolute_error, r2_score, roc_auc_score

from torchfos import InputError
from torchfos.estimators.analysis import analyze_blocks
from torchfos.estimators.blocks.map_block import MapBlock
from torchfos.estimators.blocks.tabular_block import TabularBlock
from torchfos.estimators.cross_validation import cross_validate
from torchfos.estimators.final_fit import build_classifier
from torchfos.estimators.options import ClassifierOptions
from torchfos.estimators.penalty_grid import PenaltyGrid, compute_gram_matrices
from torchfos.stats.calibration import fit_probability_calibration
from torchfos.stats.covariates import Covariates
from torchfos.stats.design import Design
from torchfos.stats.folds import plan_folds
from torchfos.stats.metrics import classify_scores
from torchfos.stats.options import OperatingPoint, ValidationOptions
from torchfos.stats.outcome import BinaryOutcome, ContinuousOutcome, MulticlassOutcome

VALIDATION = ValidationOptions(repeat_count=1, permutation_count=39, bootstrap_count=3)
NAMES = ("a", "b", "c")


def analyze_maps(maps, outcome, design=None, validation=VALIDATION):
    blocks = {"map": MapBlock(SPHERE, maps, epsilon=10.0)}
    return analyze_blocks(blocks, outcome, design, validation=validation)


def test_discriminant_axes_equal_dense_optimal_scoring():
    labels = np.repeat([0, 1, 2], [10, 15, 20])
    X = simulate_maps(45, effect=0)[0] + 2 * SPHERE.vertices.numpy().T[labels]
    result = analyze_maps(X, MulticlassOutcome(labels, NAMES))
    assert result.metrics.auc > 0.95
    assert result.permutation_test.p_value == 1 / 40
    assert result.direction_stability["map"].shape == (2, 60)
    # Whitened indicators give the same directions, up to a rotation that this product cancels.
    indicators = np.eye(3)[labels]
    targets = (indicators - indicators.mean(0)) / np.sqrt(indicators.mean(0))
    mass, roughness = build_dense_matrices(SPHERE, 10.0)
    penalty = result.fit.penalties["map"][0] * roughness
    expected = solve_ridge((X - X.mean(0)) @ mass, targets, penalty)
    function = result.fit.decision_function
    direction = function.blocks["map"].direction.numpy()
    np.testing.assert_allclose(direction.T @ direction, expected @ expected.T, atol=1e-8)
    assert (function.compute_scores({"map": X}).argmax(1).numpy() == labels).mean() > 0.95
    with pytest.raises(InputError, match="fqda needs exactly two classes"):
        build_classifier("fqda", result.outcome, np.arange(45), 0)


def test_middle_class_is_not_masked_and_equal_classes_are_not_significant():
    labels = np.arange(80) % 4
    X = simulate_maps(80, effect=0)[0] + 4 * np.outer(np.array([0, 0, 1, 2])[labels], PATCH)
    result = analyze_maps(X, MulticlassOutcome(labels, (*NAMES, "d")))
    assert result.metrics.confusion_matrix[2][2] >= 16
    p_values = result.permutation_test.pair_p_values
    assert p_values[0] > 0.2
    assert max(p_values[1:]) < 0.05


def test_multiclass_metrics_equal_scikit_learn():
    rng = np.random.default_rng(0)
    labels = rng.choice(3, 90, p=[0.2, 0.3, 0.5])
    scores = rng.normal(size=(90, 3)) + np.eye(3)[labels]
    outcome = MulticlassOutcome(labels, NAMES)
    metrics = outcome.compute_metrics([(np.arange(90), scores)], np.arange(90))
    for (first, second), pair in zip(outcome.pairs, metrics.pairs, strict=True):
        rows = np.isin(labels, (first, second))
        differences = (scores[:, second] - scores[:, first])[rows]
        assert pair.auc == pytest.approx(roc_auc_score(labels[rows] == second, differences))
    assert metrics.auc == pytest.approx(np.mean([pair.auc for pair in metrics.pairs]))
    np.testing.assert_array_equal(
        metrics.confusion_matrix, confusion_matrix(labels, scores.argmax(1))
    )


def test_regression_equals_dense_ridge_with_unpenalized_covariates():
    rng = np.random.default_rng(0)
    is_male, ages = np.arange(50) % 2, rng.uniform(20, 80, 50)
    X = simulate_maps(50, effect=0)[0] + np.outer(ages / 15 + is_male, PATCH)
    ages += 10 * is_male
    is_test = np.arange(50) >= 38
    design = Design(covariates=Covariates({}, {"sex": is_male}), test=is_test)
    result = analyze_maps(X, ContinuousOutcome(ages), design)
    mass, roughness = build_dense_matrices(SPHERE, 10.0)
    matrix, penalty = np.column_stack([X @ mass, np.ones(50), is_male]), np.zeros((62, 62))
    penalty[:60, :60] = result.fit.penalties["map"][0] * roughness
    expected = matrix @ solve_ridge(matrix[~is_test], ages[~is_test], penalty)
    scores = result.fit.decision_function.compute_scores({"map": X}, design.covariates)
    np.testing.assert_allclose(scores, expected, rtol=1e-7)
    np.testing.assert_allclose(result.predictions.score, expected[is_test], rtol=1e-7)
    assert result.metrics.mae == pytest.approx(mean_absolute_error(ages[38:], expected[38:]))
    assert result.metrics.r2 == pytest.approx(r2_score(ages[38:], expected[38:]))
    assert not is_test[result.training_predictions.subject].any()


def test_predictions_at_the_weakest_penalty_are_not_shrunk():
    rng = np.random.default_rng(0)
    values = rng.normal(size=1060)
    table = rng.normal(size=(1060, 2000)) + 0.2 * values[:, None]
    blocks, validation = {"table": TabularBlock(table[:60])}, ValidationOptions(2, 1, 0, 0)
    result = analyze_blocks(blocks, ContinuousOutcome(values[:60]), validation=validation)
    scores = result.fit.decision_function.compute_scores({"table": table[60:]})
    assert result.tuning.best_point[1] == 8
    assert np.polyfit(scores, values[60:], 1)[0] == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("kind", ["classes", "target"])
def test_confounder_alone_gives_no_effect(kind):
    rng = np.random.default_rng(1)
    confounder = rng.normal(size=90)
    X = simulate_maps(90, effect=0)[0] + 3 * np.outer(confounder, PATCH)
    values = confounder + rng.normal(0, 0.7, 90)
    outcome = ContinuousOutcome(values)
    if kind == "classes":
        outcome = MulticlassOutcome(np.digitize(values, [-0.5, 0.5]), NAMES)
    assert analyze_maps(X, outcome).permutation_test.p_value < 0.05
    result = analyze_maps(X, outcome, Design(covariates=Covariates({"age": confounder})))
    assert result.covariate_metrics.exceeds_chance
    assert not result.metrics.exceeds_chance
    assert result.permutation_test.p_value > 0.05


def test_repeat_scans_do_not_narrow_the_intervals_of_a_target():
    rng = np.random.default_rng(0)
    values = rng.normal(size=40)
    scores, people = values + rng.normal(size=40), np.arange(40).repeat(3)
    once = ContinuousOutcome(values).compute_metrics([(np.arange(40), scores)], np.arange(40))
    thrice = ContinuousOutcome(values[people]).compute_metrics(
        [(np.arange(120), scores[people])], people
    )
    assert thrice.mae_interval + thrice.r2_interval == pytest.approx(
        once.mae_interval + once.r2_interval
    )


def test_calibration_recovers_a_multinomial_logistic_model():
    rng = np.random.default_rng(0)
    scores = rng.normal(size=(6000, 3))
    labels = (0.6 * scores + [1, 0, -1] + rng.gumbel(size=scores.shape)).argmax(1)
    calibration = fit_probability_calibration(scores, labels, np.arange(6000), fit_intercepts=True)
    assert calibration.slope == pytest.approx(0.6, abs=0.05)
    assert np.diff(calibration.intercepts) == pytest.approx([-1, -1], abs=0.1)


def test_calibration_recovers_the_posterior_of_unequal_normal_classes():
    rng, frequencies = np.random.default_rng(0), np.array([0.7, 0.2, 0.1])
    labels = rng.choice(3, 6000, p=frequencies)
    points = np.eye(3)[labels] + rng.normal(size=(6000, 3))
    expected = frequencies * np.exp(points)
    calibration = fit_probability_calibration(3 * points, labels, np.arange(6000))
    probabilities = calibration.compute_probabilities(3 * points)
    np.testing.assert_allclose(probabilities, expected / expected.sum(1)[:, None], atol=0.03)


@pytest.mark.parametrize("class_sizes", [(20, 20), (30, 10), (14, 14, 14), (22, 12, 6)])
def test_predicted_class_has_the_highest_probability_relative_to_its_frequency(class_sizes):
    rng, class_count = np.random.default_rng(0), len(class_sizes)
    labels = np.arange(class_count).repeat(class_sizes)
    maps = rng.normal(size=(len(labels), 60)) + np.outer(labels, PATCH)
    names = tuple("abc"[:class_count])
    outcome = BinaryOutcome(labels) if class_count == 2 else MulticlassOutcome(labels, names)
    function = analyze_maps(maps, outcome).fit.decision_function
    scores = function.compute_scores({"map": rng.normal(0, 2, (500, 60))}).numpy()
    relative_probabilities = function.calibration.compute_probabilities(scores) / class_sizes
    np.testing.assert_array_equal(relative_probabilities.argmax(1), classify_scores(scores))


@pytest.mark.parametrize(("kind", "metric"), [("flda", "sensitivity"), ("fqda", "specificity")])
def test_threshold_gives_the_chosen_rate_on_new_subjects(kind, metric):
    X, y = simulate_maps(2200, effect=0.7)
    outcome = BinaryOutcome(y[:200], operating_point=OperatingPoint(metric, 0.95))
    blocks = {"map": MapBlock(SPHERE, X[:200], epsilon=10.0)}
    result = analyze_blocks(
        blocks, outcome, None, ClassifierOptions(kind), ValidationOptions(2, 1, 0, 0)
    )
    function = result.fit.decision_function
    scores = function.compute_scores({"map": X[200:]}).numpy()
    is_correct = (scores > 0) == y[200:]
    assert is_correct[y[200:] == (metric == "sensitivity")].mean() == pytest.approx(0.95, abs=0.045)
    assert is_correct[y[200:] != (metric == "sensitivity")].mean() < 0.75
    probabilities = function.calibration.compute_probabilities(scores)
    assert probabilities[:, 1].mean() == pytest.approx(y[200:].mean(), abs=0.06)


def test_single_block_direction_is_that_of_a_model_of_the_block():
    X, y = simulate_maps()
    blocks = {name: MapBlock(SPHERE, maps, epsilon=10.0) for name, maps in (("a", X), ("b", X**2))}
    joint = analyze_blocks(blocks, BinaryOutcome(y), validation=VALIDATION)
    expected = analyze_maps(X, BinaryOutcome(y)).fit.decision_function.blocks["map"].direction
    assert torch.cosine_similarity(joint.single_block_directions["a"], expected) > 1 - 1e-9


@pytest.mark.parametrize("kind", ["flda", "fqda"])
def test_cross_validation_ignores_default_device(kind):
    X, y = simulate_maps()
    outcome, groups = BinaryOutcome(y), np.arange(40) * 2 // 3
    folds = plan_folds(outcome, Design(groups), VALIDATION)
    grams = compute_gram_matrices({"map": MapBlock(SPHERE, X)}, 40)

    def compute_scores(default_device):
        with torch.device(default_device):
            grid = PenaltyGrid(grams, {}, folds[0])
            classifier = build_classifier(kind, outcome, groups, seed=0)
            return cross_validate(classifier, grid, folds, groups, y[::-1, None]).predictions.score

    np.testing.assert_array_equal(compute_scores("meta"), compute_scores("cpu"))
