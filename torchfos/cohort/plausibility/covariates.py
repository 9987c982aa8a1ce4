"""Missing-value codes and other units in a numeric column."""

import math

import numpy as np

from torchfos.cohort.plausibility.baselines import (
    Baseline,
    Baselines,
    Causes,
    add_causes,
    compute_log,
)
from torchfos.cohort.plausibility.missing_codes import find_missing_codes

_MIN_UNIT_RATIO, _CERTAIN_UNIT_RATIO = 8, 50
# In a column that varies more than this on a log scale, a large ratio is no evidence of an error.
_MAX_LOG_SPREAD = 0.35
_RARE_FRACTION = 0.1
# An extreme value is this many ranges of the other values away from them.
_MIN_GAP_RATIO, _MIN_DISTINCT_COUNT = 30, 10
# A new value may be this many standard deviations from the mean, or twice as far as any in the fit.
_MIN_EXTRAPOLATION_Z_SCORE = 6


def check_target(name: str, values: np.ndarray) -> Causes:
    """Return why the (n,) finite `values` of a target are implausible. It stores no baseline."""
    return check_column(name, values, Baselines()) if len(set(values)) > 2 else {}


def check_missing_codes(name: str, values: np.ndarray, typical: np.ndarray | None = None) -> Causes:
    """Return which (n,) `values` of the column `name` are codes; see `find_missing_codes`."""
    causes: Causes = {}
    add_causes(
        causes,
        find_missing_codes(values, typical),
        lambda row: f"'{name}' is {values[row]:g}, which looks like a code for a missing value",
    )
    return causes


def check_column(name: str, values: np.ndarray, baselines: Baselines) -> Causes:
    """Return why (n,) float `values` of the column `name` are implausible."""
    typical = None
    if stored := baselines.get(f"columns.{name}"):
        typical = stored.center + stored.spread * np.linspace(-3, 3, 20)
    baseline = baselines.get_or_estimate(f"columns.{name}", values)
    causes = check_missing_codes(name, values, typical)
    logs = compute_log(values)
    # Ratios mean nothing in a column of both signs, such as z-scores; its spread is stored as 0.
    has_ratios = (values > 0).any() and (values < 0).sum() <= max(1, _RARE_FRACTION * len(values))
    sample = logs[values > 0] if has_ratios else np.zeros(1)
    log_baseline = baselines.get_or_estimate(f"columns.{name}.log", sample)
    if baseline.center > 0 and 0 < log_baseline.spread < _MAX_LOG_SPREAD:
        is_outlier = log_baseline.find_outliers(logs, math.log(_MIN_UNIT_RATIO))
        if is_outlier.sum() > max(1, _RARE_FRACTION * len(values)) or (values <= 0).sum() > 1:
            # A large group may be real: children beside adults, or controls with a dose of 0.
            is_outlier &= log_baseline.find_outliers(logs, math.log(_CERTAIN_UNIT_RATIO))
            is_outlier &= values > 0
        # A model that was fitted to such values accepts them.
        has_zeros = baselines.get_or_estimate(
            f"columns.{name}.has_zeros", np.array([((values <= 0) & ~is_outlier).any()])
        ).center
        add_causes(
            causes,
            is_outlier & ((values > 0) | (not has_zeros)),
            lambda row: (
                f"'{name}' is {values[row]:g}, against a typical {baseline.center:.3g}; it may "
                "be in another unit, or a code for a missing value"
            ),
        )
    if limits := baselines.get(f"columns.{name}.limits"):
        is_extreme, scope = limits.find_outliers(values, 0, 1), "values of the fit"
    else:
        is_extreme, scope = _find_isolated_extremes(values), "other values"
        if not stored and len(np.unique(values)) >= _MIN_DISTINCT_COUNT:
            baselines[f"columns.{name}.limits"] = _estimate_limits(values)
    add_causes(
        causes,
        is_extreme,
        lambda row: (
            f"'{name}' is {values[row]:g}, far outside the {scope}, which are typically "
            f"{baseline.center:.3g}; it may be on another scale, or a code for a missing value"
        ),
    )
    return causes


def _find_isolated_extremes(values: np.ndarray) -> np.ndarray:
    """Return which (n,) `values` are the lowest or highest, and far from all the others."""
    if len(inner := np.unique(values)[1:-1]) < _MIN_DISTINCT_COUNT:
        return np.zeros(len(values), bool)
    return np.maximum(inner[0] - values, values - inner[-1]) > _MIN_GAP_RATIO * np.ptp(inner)


def _estimate_limits(values: np.ndarray) -> Baseline:
    """Return the mean, and the distance from it up to which a covariate's effect is extrapolated.

    The distance is rounded, so that it is no subject's value.
    """
    mean = float(values.mean())
    distance = max(_MIN_EXTRAPOLATION_Z_SCORE * values.std(), 2 * np.abs(values - mean).max())
    return Baseline(mean, float(f"{distance:.2g}"))
