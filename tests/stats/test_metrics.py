import numpy as np
import pytest
import scipy.stats
from sklearn.metrics import roc_auc_score

from torchfos.stats.metrics import compute_aucs, compute_binary_metrics


def evaluate_scores(scores, labels, groups=None):
    rows = np.arange(len(labels))
    return compute_binary_metrics([(rows, scores)], labels, rows if groups is None else groups)


@pytest.mark.parametrize("shift", [0.0, 1.2, 3.5])
def test_interval_covers_true_auc(shift):
    rng, labels = np.random.default_rng(0), np.arange(40) < 15
    true_auc = scipy.stats.norm.cdf(shift / 2**0.5)
    intervals = np.array(
        [
            evaluate_scores(rng.normal(size=40) + shift * labels, labels).auc_interval
            for _ in range(200)
        ]
    )
    assert np.mean((intervals[:, 0] <= true_auc) & (true_auc <= intervals[:, 1])) >= 0.92
    assert np.ptp(intervals, axis=1).mean() < 0.4


def test_repeat_scans_do_not_narrow_interval():
    labels, groups = np.arange(40) < 15, np.arange(120) // 3
    scores = np.random.default_rng(0).normal(size=40) + labels
    repeated = evaluate_scores(scores[groups], labels[groups], groups)
    assert repeated.auc_interval == pytest.approx(evaluate_scores(scores, labels).auc_interval)


@pytest.mark.parametrize("level_count", [1, 3, 1000])
def test_weighted_aucs_equal_scikit_learns(level_count):
    rng = np.random.default_rng(0)
    scores, classes = rng.integers(level_count, size=(30, 4)), rng.integers(3, size=(30, 4))
    weights = rng.random((30, 1))
    expected = [
        roc_auc_score(y[y < 2], x[y < 2], sample_weight=weights[y < 2, 0])
        for x, y in zip(scores.T, classes.T, strict=True)
    ]
    np.testing.assert_allclose(compute_aucs(scores, classes == 1, classes == 0, weights), expected)


def test_rate_intervals_are_wilsons_and_count_each_group_once():
    labels, groups = np.arange(40) < 15, np.arange(120) // 3
    scores = np.random.default_rng(0).normal(size=40) + labels - 0.5
    metrics = evaluate_scores(scores[groups], labels[groups], groups)
    for interval, is_correct in (
        (metrics.sensitivity_interval, scores[labels] > 0),
        (metrics.specificity_interval, scores[~labels] <= 0),
    ):
        test = scipy.stats.binomtest(is_correct.sum(), len(is_correct))
        assert interval == pytest.approx(test.proportion_ci(method="wilson"))
