import doctest

import numpy as np
import pytest
import torch
from helpers.meshes import sphere
from helpers.reference_flda import (
    PATCH,
    SPHERE,
    build_dense_matrices,
    compute_fisher_targets,
    simulate_maps,
    solve_ridge,
)
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from torchfos import FLDA, FQDA, FunctionalRegressor, InputError, Surface
from torchfos.estimators import sklearn_api
from torchfos.estimators.blocks import map_block
from torchfos.mesh.topology import extract_submesh


def make_disconnected_surface():
    cap, _ = extract_submesh(SPHERE, SPHERE.vertices[:, 2] > -0.3)
    ball = sphere(60 - len(cap.vertices))
    faces = torch.cat([cap.faces, ball.faces + len(cap.vertices)])
    return Surface(torch.cat([cap.vertices, ball.vertices + 4]), faces)


@pytest.mark.parametrize(
    "surface", [SPHERE, make_disconnected_surface()], ids=["closed", "open, disconnected"]
)
@pytest.mark.parametrize(("penalty", "epsilon"), [(1e-3, 1e-4), (1e-8, 10), (100, 1e-7)])
def test_flda_equals_dense_ridge(surface, penalty, epsilon):
    X, y = simulate_maps()
    mass, roughness = build_dense_matrices(surface, epsilon)
    expected = solve_ridge((X - X.mean(0)) @ mass, compute_fisher_targets(y), penalty * roughness)
    flda = FLDA(surface, penalty, epsilon).fit(X, y)
    np.testing.assert_allclose(flda.direction_, expected, atol=1e-6 * abs(expected).max())
    np.testing.assert_allclose(flda.coef_, mass @ flda.direction_, atol=1e-12)
    np.testing.assert_allclose(
        flda.decision_function(X), X @ flda.coef_ + flda.intercept_, atol=1e-9
    )
    assert (flda.penalty_, flda.epsilon_) == pytest.approx((penalty, epsilon))


@parametrize_with_checks([FLDA(), FQDA(), FunctionalRegressor()])
def test_estimator_passes_scikit_learn_check(estimator, check):
    check(estimator)


def test_regressor_equals_dense_ridge():
    X, _ = simulate_maps()
    y = 50 + 3 * X @ PATCH + np.random.default_rng(1).normal(size=40)
    mass, roughness = build_dense_matrices(SPHERE, 2.0)
    design = (X - X.mean(0)) @ mass
    expected = solve_ridge(design, y, 1e-3 * roughness)
    model = FunctionalRegressor(SPHERE, 1e-3, 2.0).fit(X, y)
    np.testing.assert_allclose(model.direction_, expected, atol=1e-6 * abs(expected).max())
    np.testing.assert_allclose(model.predict(X), design @ expected + y.mean())
    np.testing.assert_allclose(model.predict(X), X @ model.coef_ + model.intercept_)


def test_flda_scores_of_three_classes_are_linear():
    y = np.arange(45) % 3
    X = simulate_maps(45, effect=0)[0] + 2 * SPHERE.vertices.numpy().T[y]
    flda = FLDA(SPHERE).fit(X[:30], y[:30])
    assert flda.direction_.shape == (2, 60)
    assert flda.score(X[30:], y[30:]) > 0.9
    np.testing.assert_allclose(flda.decision_function(X), X @ flda.coef_.T + flda.intercept_)


def test_fqda_equals_dense_ridge_per_class():
    X, y = simulate_maps()
    mass, roughness = build_dense_matrices(SPHERE, 2.0)
    fqda = FQDA(SPHERE, epsilon=2.0).fit(X, y)
    for label, direction, penalty in zip((0, 1), fqda.directions_, fqda.penalties_, strict=True):
        design = (X - X.mean(0))[y == label] @ mass
        expected = solve_ridge(design, np.full(len(design), 2.0 * label - 1), penalty * roughness)
        np.testing.assert_allclose(direction, expected, atol=1e-7 * abs(expected).max())


def test_fqda_outperforms_flda_when_covariances_differ():
    X, y = simulate_maps(1200, effect=0.6)
    X[y] += np.outer(np.random.default_rng(1).normal(0, 4, y.sum()), PATCH)
    linear, quadratic = (
        roc_auc_score(
            y[200:], estimator_class(SPHERE).fit(X[:200], y[:200]).decision_function(X[200:])
        )
        for estimator_class in (FLDA, FQDA)
    )
    assert quadratic > linear + 0.1


def test_fqda_handles_collinear_projections():
    X, y = simulate_maps()
    X = np.outer(X @ PATCH, PATCH)
    flda_accuracy = FLDA(SPHERE).fit(X, y).score(X, y)
    assert flda_accuracy > 0.7
    assert FQDA(SPHERE).fit(X, y).score(X, y) >= flda_accuracy - 0.1


@pytest.mark.parametrize("estimator_class", [FLDA, FQDA])
def test_estimator_works_in_grid_search(estimator_class):
    X, y = simulate_maps(60, effect=3)
    names = np.where(y, "patient", "control")
    with pytest.raises(NotFittedError):
        estimator_class(SPHERE).predict(X)
    pipeline = make_pipeline(StandardScaler(), clone(estimator_class(SPHERE, epsilon=1)))
    grid = {f"{estimator_class.__name__.lower()}__penalty": [1e-3, 1e-1]}
    search = GridSearchCV(pipeline, grid, cv=3, scoring="roc_auc").fit(X, names)
    assert search.best_score_ > 0.9
    assert (search.predict(X) == names).mean() > 0.9


def test_docstring_example_passes():
    result = doctest.testmod(sklearn_api)
    assert result.attempted
    assert not result.failed


@pytest.mark.parametrize("estimator_class", [FLDA, FQDA])
def test_scores_are_invariant_to_input_representation(estimator_class):
    X, y = simulate_maps()
    expected = estimator_class(SPHERE).fit(X, y).decision_function(X)
    for length, unit in [(1e-3, 1e4), (1e3, 1e-4)]:
        scaled = torch.tensor(unit * X, dtype=torch.float32, requires_grad=True)
        model = estimator_class(Surface(length * SPHERE.vertices, SPHERE.faces)).fit(
            scaled, torch.tensor(y)
        )
        np.testing.assert_allclose(model.decision_function(scaled), expected, atol=1e-4)


def test_masked_fit_equals_submesh_fit():
    X, y = simulate_maps()
    mask = SPHERE.vertices[:, 2] > 0
    submesh, used_vertices = extract_submesh(SPHERE, mask)
    mask[-1] = True  # An isolated vertex, at the opposite pole.
    X[:, ~mask] = np.nan
    masked, small = FLDA(SPHERE, mask=mask).fit(X, y), FLDA(submesh).fit(X[:, used_vertices], y)
    np.testing.assert_allclose(
        masked.decision_function(X), small.decision_function(X[:, used_vertices])
    )
    assert np.count_nonzero(masked.direction_) == len(used_vertices)
    X[3, 0] = np.nan
    with pytest.raises(InputError, match="row 3"):
        masked.predict(X)


def test_chunked_gram_of_memory_mapped_maps_equals_dense(tmp_path, monkeypatch):
    X, _ = simulate_maps(100)
    np.save(tmp_path / "maps.npy", X.astype(np.float32))
    stored = np.load(tmp_path / "maps.npy", mmap_mode="r")
    monkeypatch.setattr(map_block, "MAX_WHITENED_ELEMENTS", 60 * 45)
    mass, roughness = build_dense_matrices(SPHERE, 3.0)
    right_sides = (stored - stored.mean(0, float)) @ mass
    gram = map_block.MapBlock(SPHERE, stored, epsilon=3.0).compute_gram(0)
    np.testing.assert_allclose(
        gram, right_sides @ np.linalg.solve(roughness, right_sides.T), atol=1e-12
    )


@pytest.mark.parametrize(
    ("settings", "corrupt_input", "message"),
    [
        ({"epsilon": 0}, lambda X, y: (X, y), "epsilon must be"),
        ({"penalty": 0}, lambda X, y: (X, y), "above 0"),
        ({"mask": np.arange(60) < 1}, lambda X, y: (X, y), "no face"),
        ({}, lambda X, y: (X[:, 1:], y), "60 vertices"),
        ({}, lambda X, y: (X, y[1:]), "40 subjects, for 39 labels"),
        ({}, lambda X, y: (X, y | True), "two classes"),
        ({}, lambda X, y: (0 * X + 2.3, y), "the same"),
        ({}, lambda X, y: (np.where(X[7, 5] == X, np.nan, X), y), "row 7"),
    ],
)
def test_invalid_input_raises_input_error(settings, corrupt_input, message):
    with pytest.raises(InputError, match=message):
        FLDA(SPHERE, **settings).fit(*corrupt_input(*simulate_maps()))


def test_nan_label_is_rejected():
    X, y = simulate_maps()
    with pytest.raises(ValueError, match="y contains NaN"):
        FLDA(SPHERE).fit(X, np.where(y, np.nan, 1))
