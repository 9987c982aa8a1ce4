import numpy as np
import pytest
from sklearn.decomposition import PCA

from torchfos.estimators.pca import fit_gram_pca


def compute_gram(features):
    centered = features - features.mean(0)
    return centered @ centered.T


@pytest.fixture
def features():
    return np.random.default_rng(0).normal(size=(24, 40)) * 0.8 ** np.arange(40) + 5


def test_modes_match_scikit_learn(features):
    result, expected = fit_gram_pca(compute_gram(features), 6), PCA(6).fit(features)
    assert result.variance_fractions == pytest.approx(expected.explained_variance_ratio_)
    assert abs(result.scores) == pytest.approx(abs(expected.transform(features)))
    assert abs(result.dual_weights.T @ features) == pytest.approx(abs(expected.components_))


def test_left_out_distances_match_refitting(features):
    result = fit_gram_pca(compute_gram(features), 6)
    residuals, mahalanobis = [], []
    for index, row in enumerate(features):
        model = PCA(result.retained_count).fit(np.delete(features, index, 0))
        scores = model.transform(row[None])
        residuals.append(np.linalg.norm(model.inverse_transform(scores) - row))
        mahalanobis.append(np.linalg.norm(scores / model.explained_variance_**0.5))
    assert result.residuals == pytest.approx(residuals)
    assert result.mahalanobis == pytest.approx(mahalanobis)
    assert result.generalization[result.retained_count] == pytest.approx(np.mean(residuals))


def test_specificity_matches_explicit_samples(features):
    model = PCA(3).fit(features)
    scores = np.random.default_rng(1).normal(size=(4000, 3)) * model.explained_variance_**0.5
    distances = np.linalg.norm(model.inverse_transform(scores)[:, None] - features, axis=2)
    result = fit_gram_pca(compute_gram(features), 3)
    assert result.specificity[3] == pytest.approx(distances.min(1).mean(), rel=0.04)


def test_repeated_scans_are_left_out_together(features):
    groups = np.repeat(np.arange(24), 2)
    repeated = fit_gram_pca(compute_gram(features[groups]), 20, groups)
    single = fit_gram_pca(compute_gram(features), 20)
    assert repeated.generalization == pytest.approx(single.generalization)


def test_outlier_that_forms_its_own_mode_is_most_atypical(features):
    features[7, 30] += 20
    assert fit_gram_pca(compute_gram(features), 10).atypicality.argmax() == 7


def test_mode_count_is_limited_by_rank(features):
    result = fit_gram_pca(compute_gram(features[:, :2]), 10)
    assert result.compactness[1:] == pytest.approx([result.variance_fractions[0], 1])
    assert np.isfinite(result.atypicality).all()
