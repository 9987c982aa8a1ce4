"""Metrics of the predictions of a continuous target."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
lazy from scipy.stats import t as student_t

from torchfos.stats.metrics import ScoredSets

MAE_VARIANCE_INFLATION, R2_VARIANCE_INFLATION = 2.0, 3.0
"""Under cross-validation, where each subject both trains and tests. The variation between the
subjects cancels in R², so that of the fitted model is a larger part of its error."""


@dataclass(frozen=True)
class RegressionMetrics:
    """The mean absolute error and R² of all predictions, with 95% intervals.

    `partial_r2` is the fraction of the squared error of the covariates alone, or of the training
    mean, that the model removes. With `partial_r2_is_within_sites`, both errors are centered in
    each site, so that a scanner's offset cannot stand for the mean target of its site.
    """

    mae: float
    mae_interval: tuple[float, float]
    r2: float
    r2_interval: tuple[float, float]
    partial_r2: float
    partial_r2_interval: tuple[float, float]
    partial_r2_is_within_sites: bool = False

    @property
    def skill(self) -> float:
        """The gain over chance; 1 is perfect."""
        return self.partial_r2

    @property
    def exceeds_chance(self) -> bool:
        return self.partial_r2_interval[0] > 0


def compute_regression_metrics(
    test_sets: ScoredSets,
    values: np.ndarray,
    groups: np.ndarray,
    baseline_errors: Sequence[np.ndarray] | None = None,
    *,
    has_sites: bool = False,
) -> RegressionMetrics:
    """Return the metrics over `test_sets`, given the (n,) true `values` and group indices.

    `baseline_errors` are those of the covariates alone in each set; by default, of the mean.
    If `has_sites`, each test set is a site.
    """
    subjects, predictions = (np.concatenate(column) for column in zip(*test_sets, strict=True))
    errors, deviations = predictions - values[subjects], values[subjects] - values[subjects].mean()
    baseline = deviations if baseline_errors is None else np.concatenate(baseline_errors)
    row_groups = np.unique(groups[subjects], return_inverse=True)[1]
    degrees_of_freedom = max(1, int(row_groups.max()))
    quantile = student_t.ppf(0.975, degrees_of_freedom) * np.sqrt(1 + 1 / degrees_of_freedom)

    def estimate_ratio(
        numerators: np.ndarray, denominators: np.ndarray, inflation: float
    ) -> list[float]:
        """Return the ratio of the sums, and its interval by the delta method on the logarithm."""
        first, second = (max(float(terms.sum()), 1e-300) for terms in (numerators, denominators))
        influence = np.bincount(row_groups, numerators / first - denominators / second)
        margin = quantile * np.sqrt(influence @ influence * (inflation if test_sets[1:] else 1))
        return (first / second * np.exp([0, -margin, margin])).tolist()

    def estimate_r2(own: np.ndarray, reference: np.ndarray) -> tuple[float, tuple[float, float]]:
        ratio, low, high = estimate_ratio(own**2, reference**2, R2_VARIANCE_INFLATION)
        return 1 - ratio, (1 - high, 1 - low)

    def center_sites(terms: np.ndarray) -> np.ndarray:
        parts = np.split(terms, np.cumsum([len(rows) for rows, _ in test_sets])[:-1])
        return np.concatenate([part - part.mean() for part in parts]) if has_sites else terms

    mae, low, high = estimate_ratio(np.abs(errors), np.ones(len(errors)), MAE_VARIANCE_INFLATION)
    r2 = estimate_r2(errors, deviations)
    partial_r2 = estimate_r2(center_sites(errors), center_sites(baseline))
    return RegressionMetrics(mae, (low, high), *r2, *partial_r2, has_sites)
