import numpy as np
import pytest
import torch
from scipy.stats import multivariate_normal, norm

from torchfos.stats.likelihood_ratio import fit_likelihood_ratios
from torchfos.stats.metrics import compute_aucs

COLLINEAR_COVARIANCE = [[1, 0.95], [0.95, 1]]


def test_large_sample_gives_the_true_log_likelihood_ratio():
    rng, labels = np.random.default_rng(0), np.arange(60_000) >= 40_000
    negative = multivariate_normal([0, 0], [[1, 0.8], [0.8, 2]], seed=rng)
    positive = multivariate_normal([1, 0.2], [[3, 0.5], [0.5, 1]], seed=rng)
    points = torch.from_numpy(np.r_[negative.rvs(40_000), positive.rvs(20_000)])
    scores = fit_likelihood_ratios(points, labels)(points[:50])
    expected = positive.logpdf(points[:50]) - negative.logpdf(points[:50])
    np.testing.assert_allclose(scores, expected, atol=0.1, rtol=0.05)


def test_collinear_projections_give_the_ratio_of_one_projection():
    rng, labels = np.random.default_rng(0), np.arange(40_000) >= 20_000
    values = rng.normal(1.0 * labels, 1 + labels)
    points = torch.from_numpy(np.outer(values, [1, 3]))
    expected = norm.logpdf(values[:50], 1, 2) - norm.logpdf(values[:50])
    scores = fit_likelihood_ratios(points, labels)(points[:50])
    np.testing.assert_allclose(scores, expected, atol=0.05, rtol=0.05)


def test_small_samples_with_equal_covariances_nearly_reach_the_bayes_auc():
    rng, labels = np.random.default_rng(0), np.arange(560) % 2 == 1
    noise = rng.multivariate_normal([0, 0], COLLINEAR_COVARIANCE, (100, 560))
    points = torch.from_numpy(noise + 0.8 * labels[:, None])
    scores = fit_likelihood_ratios(points[:, :60], labels[None, :60])(points[:, 60:])
    aucs = compute_aucs(scores.numpy(), labels[60:, None])
    bayes_aucs = compute_aucs(points[:, 60:].sum(2).numpy().T, labels[60:, None])
    assert aucs.mean() == pytest.approx(bayes_aucs.mean(), abs=0.015)


def test_constant_projections_give_a_score_of_zero():
    points = torch.zeros(10, 2, dtype=torch.float64)
    assert not fit_likelihood_ratios(points, np.arange(10) < 4)(points).any()
