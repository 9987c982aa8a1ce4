"""Metrics of a classifier's scores."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
lazy from scipy.optimize import brentq
lazy from scipy.stats import norm

type ScoredSets = Sequence[tuple[np.ndarray, np.ndarray]]
"""The subject indices and the scores of each test set."""

type ConfusionMatrix = Sequence[Sequence[float]]
"""Subjects by true class (rows) and predicted class, averaged over the repeats."""


@dataclass(frozen=True)
class AucEstimate:
    """The mean of the test sets' AUCs, with its 95% interval."""

    auc: float
    auc_interval: tuple[float, float]

    @property
    def skill(self) -> float:
        """The gain over chance; 1 is perfect."""
        return 2 * self.auc - 1

    @property
    def exceeds_chance(self) -> bool:
        return self.auc_interval[0] > 0.5


@dataclass(frozen=True)
class BinaryMetrics(AucEstimate):
    """The AUC, and rates at the trained threshold. Runs of format 1 lack the optional ones."""

    sensitivity: float
    specificity: float
    balanced_accuracy: float
    accuracy: float | None = None
    confusion_matrix: ConfusionMatrix | None = None
    sensitivity_interval: tuple[float, float] | None = None
    specificity_interval: tuple[float, float] | None = None


@dataclass(frozen=True)
class MulticlassMetrics(AucEstimate):
    """The mean AUC of all `pairs` of classes, which are in the order (0, 1), (0, 2), ..."""

    balanced_accuracy: float
    accuracy: float
    confusion_matrix: ConfusionMatrix
    pairs: Sequence[AucEstimate]


def compute_aucs(
    scores: np.ndarray,
    labels: np.ndarray,
    is_negative: np.ndarray | None = None,
    weights: np.ndarray | None = None,
) -> np.ndarray:
    """Return the AUCs of (m, ...) `scores` for boolean `labels`; NaN where a class is absent.

    With `is_negative`, subjects that are in neither class are ignored. With (m, 1) `weights`, a
    pair of subjects counts with the product of theirs.
    """
    is_negative = np.logical_not(labels) if is_negative is None else is_negative
    positives, negatives = (x * (1 if weights is None else weights) for x in (labels, is_negative))
    order = np.asarray(scores).argsort(0)
    scores, positives, negatives = (
        np.take_along_axis(x, order, 0) for x in np.broadcast_arrays(scores, positives, negatives)
    )
    # Tied scores share the totals of the negatives' weights before and after their run.
    totals, is_new = negatives.cumsum(0), scores != np.roll(scores, 1, 0)
    before = np.maximum.accumulate(np.where(is_new, totals - negatives, 0))
    after = np.minimum.accumulate(np.where(np.roll(is_new, -1, 0), totals, totals[-1])[::-1])[::-1]
    pair_weight = positives.sum(0) * totals[-1]
    u_statistic = (positives * (before + after)).sum(0) / 2
    return u_statistic / np.where((pair_weight > 0) & ~np.isnan(scores[-1]), pair_weight, np.nan)


def classify_scores(scores: np.ndarray) -> np.ndarray:
    """Return the (m,) class indices that (m, K) `scores` predict, or (m,) for two classes."""
    return scores.argmax(1) if scores.ndim == 2 else (scores > 0).astype(int)


def compute_binary_metrics(
    test_sets: ScoredSets, labels: np.ndarray, groups: np.ndarray, *, is_weighted: bool = False
) -> BinaryMetrics:
    """Return the metrics over `test_sets`, given (n,) boolean `labels` and group indices."""
    pair_sets = [(subjects, scores[:, None]) for subjects, scores in test_sets]
    estimate, _ = estimate_pairwise_aucs(pair_sets, labels, groups, 2, is_weighted=is_weighted)
    (specificity, sensitivity), balanced_accuracy, accuracy, matrix = _compute_rates(
        test_sets, labels, 2
    )
    tested = np.concatenate([subjects for subjects, _ in test_sets])
    inflation = 2 if len(test_sets) > 1 else 1  # As for the AUC; without it, coverage is near 90%.
    negative_count, positive_count = (
        _compute_effective_size(groups[tested[labels[tested] == label]]) / inflation
        for label in (0, 1)
    )
    return BinaryMetrics(
        estimate.auc,
        estimate.auc_interval,
        sensitivity,
        specificity,
        balanced_accuracy,
        accuracy,
        matrix,
        compute_wilson_interval(sensitivity, positive_count),
        compute_wilson_interval(specificity, negative_count),
    )


def _compute_effective_size(groups: np.ndarray) -> float:
    """Return Kish's effective size of m rows, if those in one of the (m,) `groups` are equal."""
    sizes = np.bincount(groups).astype(float)
    return float(sizes.sum() ** 2 / np.square(sizes).sum())


def compute_wilson_interval(proportion: float, count: float) -> tuple[float, float]:
    """Return the 95% score interval of a `proportion` of `count` independent trials."""
    weight = float(norm.ppf(0.975)) ** 2 / count
    center = (proportion + weight / 2) / (1 + weight)
    margin = (weight * proportion * (1 - proportion) + weight**2 / 4) ** 0.5 / (1 + weight)
    return min(proportion, max(0.0, center - margin)), max(proportion, min(1.0, center + margin))


def compute_multiclass_metrics(
    test_sets: ScoredSets, labels: np.ndarray, groups: np.ndarray, *, is_weighted: bool = False
) -> MulticlassMetrics:
    """Return the metrics over `test_sets` of (m, K) scores, given (n,) class and group indices."""
    class_count = test_sets[0][1].shape[1]
    first, second = np.triu_indices(class_count, 1)
    pair_sets = [(subjects, scores[:, second] - scores[:, first]) for subjects, scores in test_sets]
    mean, pairs = estimate_pairwise_aucs(
        pair_sets, labels, groups, class_count, is_weighted=is_weighted
    )
    _, balanced_accuracy, accuracy, matrix = _compute_rates(test_sets, labels, class_count)
    return MulticlassMetrics(
        mean.auc, mean.auc_interval, balanced_accuracy, accuracy, matrix, pairs
    )


def _compute_rates(
    test_sets: ScoredSets, labels: np.ndarray, class_count: int
) -> tuple[list[float], float, float, ConfusionMatrix]:
    """Return each class's recall, their mean, the accuracy and the confusion matrix."""
    subjects, scores = (np.concatenate(column) for column in zip(*test_sets, strict=True))
    counts = np.zeros((class_count, class_count))
    np.add.at(counts, (labels[subjects].astype(int), classify_scores(scores)), 1)
    recalls, repeat_count = counts.diagonal() / counts.sum(1), len(subjects) / len(set(subjects))
    accuracy = float(counts.trace() / counts.sum())
    return recalls.tolist(), float(recalls.mean()), accuracy, (counts / repeat_count).tolist()


def estimate_pairwise_aucs(
    test_sets: ScoredSets,
    labels: np.ndarray,
    groups: np.ndarray,
    class_count: int,
    *,
    is_weighted: bool = False,
) -> tuple[AucEstimate, list[AucEstimate]]:
    """Return the mean AUC and each pair's, for `test_sets` with a column of scores per pair.

    The sets have equal weights or, if `is_weighted`, that of their pairs of subjects.
    """
    tested = np.concatenate([subjects for subjects, _ in test_sets])
    group_counts = [len(np.unique(groups[tested[labels[tested] == c]])) for c in range(class_count)]
    # In cross-validation each pair of subjects counts twice, as either trains the model that tests
    # the other. Under the null hypothesis, that doubles the variance.
    inflation = 2 if len(test_sets) > 1 else 1

    def build_estimate(auc: float, influence: np.ndarray, counts: list[int]) -> AucEstimate:
        variance = np.square(np.bincount(groups, influence)).sum()
        return AucEstimate(auc, _compute_auc_interval(auc, variance, counts, inflation))

    pairs, influences = [], []
    for column, (first, second) in enumerate(itertools.combinations(range(class_count), 2)):
        auc = total_weight = 0.0
        influence = np.zeros(len(labels))
        for subjects, scores in test_sets:
            is_negative, is_positive = labels[subjects] == first, labels[subjects] == second
            if not (pair_count := int(is_negative.sum() * is_positive.sum())):
                continue
            # DeLong's placement values: the fraction of the other class that is ranked correctly.
            positive = _compute_placements(scores[is_positive, column], scores[is_negative, column])
            negative = 1 - _compute_placements(
                scores[is_negative, column], scores[is_positive, column]
            )
            weight = pair_count if is_weighted else 1
            auc, total_weight = auc + weight * float(positive.mean()), total_weight + weight
            for mask, values in ((is_positive, positive), (is_negative, negative)):
                influence[subjects[mask]] += weight * (values - values.mean()) / len(values)
        influences.append(influence / total_weight)
        counts = [group_counts[first], group_counts[second]]
        pairs.append(build_estimate(auc / total_weight, influences[-1], counts))
    mean_auc = float(np.mean([pair.auc for pair in pairs]))
    return build_estimate(mean_auc, np.mean(influences, 0), group_counts), pairs


def _compute_placements(scores: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return the fraction of `others` below each of `scores`; a tie counts half."""
    others = np.sort(others)
    return (others.searchsorted(scores) + others.searchsorted(scores, "right")) / (2 * len(others))


def _compute_auc_interval(
    auc: float, variance: float, group_counts: list[int], inflation: float
) -> tuple[float, float]:
    """Return a 95% score interval, which has a nonzero width at an AUC of 1.

    It uses Hanley and McNeil's variance for classes of `group_counts` groups, scaled up to the
    measured `variance` if that is larger, and multiplied by `inflation`. The pairs of K classes
    count as K - 1 independent ones.
    """
    first, second = np.array(list(itertools.combinations(group_counts, 2))).T

    def compute_variance(value: float) -> float:
        covariance = ((first + second) / 2 - 1) * ((1 - value) / (2 - value) + value / (1 + value))
        variances = value * (1 - value) * (1 + covariance) / (first * second)
        return float(variances.mean()) / (len(group_counts) - 1)

    clipped = min(max(auc, 1e-9), 1 - 1e-9)
    scale = inflation * max(1, variance / compute_variance(clipped)) * norm.ppf(0.975) ** 2

    def compute_residual(value: float) -> float:
        return (value - clipped) ** 2 - scale * compute_variance(value)

    lower, upper = brentq(compute_residual, 0, clipped), brentq(compute_residual, clipped, 1)
    return min(auc, lower), max(auc, upper)
