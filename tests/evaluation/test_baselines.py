"""The comparison's classifiers, against their direct definitions."""

import numpy as np
import pytest
import torch
from helpers.meshes import sphere
from helpers.reference_flda import simulate_maps
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.svm import SVC

from torchfos import FLDA, FQDA
from torchfos.estimators.blocks.map_block import MapBlock
from torchfos.evaluation import baselines
from torchfos.evaluation.lasso import fit_lasso_path
from torchfos.evaluation.representations import build_predictor
from torchfos.evaluation.split_features import InnerProductOptions, SplitFeatures
from torchfos.evaluation.splits import Split
from torchfos.mesh.fem import build_mass_matrix, build_stiffness_matrix
from torchfos.stats.covariates import Covariates
from torchfos.stats.design import Design
from torchfos.stats.outcome import BinaryOutcome

SPHERE, EPSILON = sphere(60), 20.0
X, Y = simulate_maps(60)
SPLIT = Split(np.arange(29), np.arange(29, 42), np.arange(42, 60))
TRAIN, TEST = SPLIT.train, SPLIT.test
CENTERED = X - X[TRAIN].mean(0)
GRAM = MapBlock(SPHERE, X, epsilon=EPSILON).compute_gram(0)


def build_features(values=X, design=None):
    values = torch.from_numpy(values)
    gram = MapBlock(SPHERE, values, epsilon=EPSILON).compute_gram(0)
    return SplitFeatures(
        [build_predictor(values, [gram])], BinaryOutcome(Y), design or Design(), SPLIT, seed=0
    )


def score_candidate(method, index):
    complexity, scorer = sorted(method(build_features()), key=lambda pair: pair[0])[index]
    return complexity, scorer(TEST)


def assert_affinely_equal(first, second, tolerance=1e-6):
    """Assert equality up to an increasing affine function."""
    first, second = ((part - part.mean()) / part.std() for part in (first, second))
    np.testing.assert_allclose(first, second, atol=tolerance)


@pytest.mark.parametrize(
    ("method", "estimator"), [(baselines.fit_flda, FLDA), (baselines.fit_fqda, FQDA)]
)
def test_functional_methods_equal_public_estimators(method, estimator):
    complexity, scores = score_candidate(method, 12)
    gram = GRAM.numpy()[np.ix_(TRAIN, TRAIN)]
    variance = gram.diagonal().mean() - gram.mean()
    penalty = (
        baselines.compute_penalties(
            build_features().compute_components(InnerProductOptions(0, 1)), complexity
        )
        * variance
    )
    fitted = estimator(SPHERE, penalty / len(TRAIN), EPSILON).fit(X[TRAIN], Y[TRAIN])
    assert_affinely_equal(scores, fitted.decision_function(X[TEST]), 1e-5)


def test_fpca_equals_lda_of_penalized_components():
    mass, stiffness = (
        part.to_dense().numpy()
        for part in (build_mass_matrix(SPHERE), build_stiffness_matrix(SPHERE))
    )
    smoother = np.linalg.solve(mass + stiffness / mass.sum(1) @ stiffness / EPSILON, mass)
    complexity, scores = score_candidate(baselines.fit_fpca, 9)
    deflated, components = CENTERED[TRAIN], []
    for _ in range(round((len(TRAIN) // 2) ** complexity)):
        component = deflated[0]
        for _ in range(2000):  # Lila, Aston and Sangalli's alternating least squares.
            loadings = deflated @ mass @ component
            loadings /= np.linalg.norm(loadings)
            component = smoother @ (loadings @ deflated)
        components.append(component)
        deflated = deflated - np.outer(loadings, loadings @ deflated)
    assert len(components) == 3
    projected = CENTERED @ mass @ np.array(components).T
    lda = LinearDiscriminantAnalysis().fit(projected[TRAIN], Y[TRAIN])
    assert_affinely_equal(scores, lda.decision_function(projected[TEST]))


def test_ridge_on_gram_equals_ridge_on_vertices():
    complexity, scores = score_candidate(baselines.fit_ridge, 15)
    scaled = CENTERED / np.sqrt(CENTERED[TRAIN].var(0).sum())
    penalty = baselines.compute_penalties(
        build_features().compute_components(InnerProductOptions(None, 1)), complexity
    )
    model = LogisticRegression(alpha=penalty / 4, tol=1e-10, max_iter=1000)
    assert_affinely_equal(
        scores, model.fit(scaled[TRAIN], Y[TRAIN]).decision_function(scaled[TEST]), 1e-3
    )


def test_svm_on_gram_equals_svm_on_vertices():
    complexity, scores = score_candidate(baselines.fit_svm, 12)
    model = SVC(C=0.05 * 1000**complexity, gamma=0.5 / CENTERED[TRAIN].var(0).sum())
    assert_affinely_equal(scores, model.fit(X[TRAIN], Y[TRAIN]).decision_function(X[TEST]), 5e-3)


@pytest.mark.parametrize("seed", range(3))
def test_active_set_lasso_equals_full_lasso(seed):
    rng = np.random.default_rng(seed)
    table = rng.normal(size=(40, 400)) + rng.normal(size=(40, 1))
    labels = table[:, :3].sum(1) + rng.normal(size=40) > 1
    *_, (columns, weights) = fit_lasso_path(table, labels, np.array([0.9, 0.1]))
    penalty = 0.1 * abs((labels - labels.mean()) @ table).max()
    model = LogisticRegression(alpha=penalty, l1_ratio=1, solver="newton-cd", tol=1e-8)
    expected = model.fit(table, labels).coef_[0]
    assert len(columns) > 5
    np.testing.assert_allclose(np.bincount(columns, weights, 400), expected, atol=5e-3)


def test_truncated_forest_equals_forest_with_min_split_size():
    features = build_features(np.repeat(X[:, 20:21], 60, 1))  # Equal columns: no random choice.
    complexity, scorer = next(pair for pair in baselines.fit_forest(features) if pair[0] > 0.3)
    size = int(np.ceil(len(TRAIN) / 2 * (4 / len(TRAIN)) ** complexity))
    model = RandomForestClassifier(baselines.TREE_COUNT, min_samples_split=size, random_state=0)
    model.fit(features.training_table, Y[TRAIN])
    np.testing.assert_allclose(scorer(TEST), model.predict_proba(features.build_table(TEST))[:, 1])


def test_covariate_effects_are_fitted_on_training_rows():
    age = np.random.default_rng(0).normal(size=2)[np.arange(60) % 3 % 2]  # Too few for a spline.
    values = X + np.outer(age, X[0])
    features = build_features(values, Design(covariates=Covariates({"age": age})))
    design = np.column_stack([np.ones(60), age])
    residuals = values - design @ np.linalg.lstsq(design[TRAIN], values[TRAIN])[0]
    expected = residuals / residuals[TRAIN].std(0)
    np.testing.assert_allclose(features.build_table(TEST), expected[TEST], atol=1e-5)
    points = features.compute_coordinates(InnerProductOptions(None, 1))
    products = residuals @ residuals.T / residuals[TRAIN].var(0).sum()
    np.testing.assert_allclose(points @ points.T, products, atol=1e-8)


@pytest.mark.parametrize("name", baselines.METHODS)
def test_candidates_depend_only_on_training_rows(name):
    """Outliers among other held-out subjects change no candidate's score of a subject."""
    scored_rows, scores = TEST[:6], []
    for outlier_scale in (0, 5):
        rng = np.random.default_rng(0)
        offsets = outlier_scale * ~np.isin(np.arange(60), [*TRAIN, *scored_rows])
        values = torch.from_numpy(X + offsets[:, None] * rng.normal(size=X.shape))
        design = Design(covariates=Covariates({"age": rng.normal(size=60) + offsets}))
        gram = MapBlock(SPHERE, values, epsilon=EPSILON).compute_gram(0)
        predictors = [
            build_predictor(values, [gram]),
            build_predictor(values[:, :5] ** 2, is_shape=True),
        ]
        features = SplitFeatures(
            predictors, BinaryOutcome(Y ^ (offsets > 0)), design, SPLIT, seed=0
        )
        scores.append([scorer(scored_rows) for _, scorer in baselines.METHODS[name](features)])
    assert len(scores[0]) == baselines.CANDIDATE_COUNT
    assert np.ptp(scores[0], axis=1).max() > 0.01
    np.testing.assert_allclose(*scores, atol=5e-3 if name == "SVM" else 1e-4)
