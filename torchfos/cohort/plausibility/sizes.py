"""Surfaces whose size suggests another unit of length."""

import math

import numpy as np

from torchfos.cohort.plausibility.baselines import Baselines, Causes, add_causes, compute_log

_MIN_SIZE_RATIO = 1.8
# Sizes that vary more than this on a log scale, as across species, have heavy tails.
_MAX_LOG_SPREAD, _HEAVY_TAIL_Z_SCORE = 0.25, 15


def check_sizes(sizes: np.ndarray, baselines: Baselines) -> Causes:
    """Return why each of the (n,) RMS radii is implausible."""
    causes, logs = dict[int, str](), compute_log(sizes)
    baseline = baselines.get_or_estimate("shape.size", logs)
    z_score = 6 if baseline.spread < _MAX_LOG_SPREAD else _HEAVY_TAIL_Z_SCORE
    add_causes(
        causes,
        baseline.find_outliers(logs, math.log(_MIN_SIZE_RATIO), z_score),
        lambda row: (
            f"has an RMS radius of {sizes[row]:.3g}, against a typical "
            f"{math.exp(baseline.center):.3g}; it may be in another unit"
        ),
    )
    return causes
