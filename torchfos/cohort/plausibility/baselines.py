"""Robust location and scale of per-subject statistics, and the outliers that they define."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

#: Why each implausible subject is rejected, by its row in the cohort.
type Causes = dict[int, str]

_MAX_Z_SCORE = 6.0
_MAX_SAMPLE_SIZE = 200
_QN_CONSISTENCY = 2.22  # Makes the spread of a normal distribution its standard deviation.


class Baseline(NamedTuple):
    """The typical value of a statistic, and its standard deviation among typical subjects."""

    center: float
    spread: float

    def find_outliers(
        self, values: np.ndarray, min_deviation: float, z_score: float = _MAX_Z_SCORE
    ) -> np.ndarray:
        """Return which (n,) `values` deviate by over `min_deviation` and `z_score` spreads."""
        return np.abs(values - self.center) > max(min_deviation, z_score * self.spread)

    def find_high_outliers(
        self, values: np.ndarray, min_deviation: float, z_score: float = _MAX_Z_SCORE
    ) -> np.ndarray:
        return self.find_outliers(values, min_deviation, z_score) & (values > self.center)


class Baselines(dict[str, Baseline]):
    """Baselines by name. A model stores its cohort's, against which new subjects are checked."""

    def get_or_estimate(self, name: str, values: np.ndarray) -> Baseline:
        """Return the baseline `name`, which is estimated from (n,) `values` if it is absent."""
        if name not in self:
            self[name] = estimate_baseline(values)
        return self[name]


def estimate_baseline(values: np.ndarray) -> Baseline:
    """Return the mean of the shortest half of (n,) `values`, and Rousseeuw and Croux's Qn.

    Both describe one cluster even if the other half of the values lies far from it.
    """
    values = np.sort(values.astype(float))
    half = (len(values) + 1) // 2
    start = int((values[half - 1 :] - values[: len(values) - half + 1]).argmin())
    center = float(values[start : start + half].mean())
    if len(values) < 3:
        return Baseline(center, 0.0)
    sample = values[sample_indices(len(values), _MAX_SAMPLE_SIZE)]
    first, second = np.triu_indices(len(sample), 1)
    quartile = np.quantile(sample[second] - sample[first], 0.25, method="lower")
    return Baseline(center, _QN_CONSISTENCY * float(quartile))


def sample_indices(count: int, max_count: int) -> np.ndarray:
    """Return at most `max_count` evenly spaced indices below `count`."""
    return np.linspace(0, count - 1, min(count, max_count)).round().astype(int)


def compute_log(values: np.ndarray) -> np.ndarray:
    """Return finite logarithms; zero and negative `values` give that of 1e-30."""
    return np.log(np.maximum(np.asarray(values, float), 1e-30))


def add_causes(causes: Causes, is_flagged: np.ndarray, describe: Callable[[int], str]) -> None:
    """Add `describe(row)` for each flagged row that has no cause yet."""
    for row in np.flatnonzero(is_flagged).tolist():
        if row not in causes:
            causes[row] = describe(row)
