"""Maps with missing-value codes, in another unit, negated, constant, or unlike all others."""

import math
from collections.abc import Sequence

import numpy as np
import torch
lazy from scipy.spatial.distance import cdist

from torchfos.base.formatting import format_indices
from torchfos.cohort.plausibility.baselines import (
    Baselines,
    Causes,
    add_causes,
    compute_log,
    estimate_baseline,
    sample_indices,
)
from torchfos.cohort.plausibility.missing_codes import MISSING_CODES, find_missing_codes

_VERTEX_SAMPLE_SIZE, _SUBJECT_SAMPLE_SIZE, _MAX_CLUSTERED_COUNT = 1024, 101, 2000
_MIN_UNIT_RATIO = 5
_MIN_EXTREME_RATIO = 100  # Curvature has peaks far beyond those of the typical subject.
_MIN_DISTANCE_RATIO = 5
# The fraction of a map that has one value: rarely in a measured map, and mostly in a sparse one.
_RARELY_TIED, _MOSTLY_TIED = 0.1, 0.4
_MIN_TYPICAL_CORRELATION, _MAX_CORRELATION_SPREAD = 0.5, 0.1
_MIN_CORRELATION = 0.25  # Unsmoothed thickness has 0.5 to 0.75, and 0.2 with one side corrupt.
_RARE_FRACTION = 0.1


def check_map(
    name: str,
    rows: Sequence[torch.Tensor] | torch.Tensor,
    is_used: torch.Tensor | None,
    baselines: Baselines,
    mean: torch.Tensor | None = None,
) -> Causes:
    """Return why each subject's map in `rows` is implausible.

    `is_used` (s,) selects the vertices of a common mesh; it is None without correspondence.
    `mean` (s,) is a model's mean map, if the subjects are to be scored.
    """
    causes: Causes = {}
    used = None if is_used is None else np.flatnonzero(is_used.numpy())
    samples, peaks = np.empty((len(rows), 0), np.float32), np.empty(len(rows))
    for row, tensor in enumerate(rows):
        values = tensor.numpy() if used is None else tensor.numpy()[used]
        extremes = np.array([values.min(), values.max()])
        peaks[row] = np.abs(extremes).max()
        has_code = np.isin(extremes, MISSING_CODES.astype(values.dtype)).any()
        if has_code and (is_code := find_missing_codes(values)).any():
            is_listed = np.isin(tensor.numpy(), values[is_code])
            causes[row] = (
                f"is {values[is_code][0]:g}, which looks like a code for a missing value, at "
                + format_indices(is_listed, "vertex", "vertices")
            )
        sample = _sample_values(values, has_correspondence=used is not None)
        if not row:
            samples = np.empty((len(rows), len(sample)), np.float32)
        samples[row] = sample.clip(-1e15, 1e15)  # Their squares must not overflow.

    prefix = f"maps.{name}"
    ties = np.array([np.unique_counts(sample).counts.max() / len(sample) for sample in samples])
    if baselines.get_or_estimate(f"{prefix}.ties", ties).center < _MOSTLY_TIED:
        if (typical_ties := baselines[f"{prefix}.ties"]).center < _RARELY_TIED:
            is_tied = (ties > _MOSTLY_TIED) | typical_ties.find_high_outliers(ties, _RARELY_TIED)
            add_causes(causes, is_tied, lambda row: _describe_ties(samples[row]))
        if mean is not None:
            _add_legacy_baselines(
                prefix, mean.numpy() if used is None else mean.numpy()[used], baselines
            )
        _check_scale(prefix, samples, peaks, baselines, causes)
        center = np.median(samples[sample_indices(len(samples), _SUBJECT_SAMPLE_SIZE)], axis=0)
        if used is not None:
            pattern = center if mean is None else _sample_values(mean.numpy()[used], True)
            # One corrupt map makes the medial wall vary, and its zeros would dominate the pattern.
            is_varying = (samples == center).mean(0) < 0.5
            columns = is_varying if mean is None and is_varying.mean() > 0.5 else np.s_[:]
            _check_pattern(prefix, samples[:, columns], pattern[columns], baselines, causes)
        if mean is None:
            _check_distance(samples, center, causes)
    return {row: f"map '{name}' {cause}" for row, cause in causes.items()}


def _sample_values(values: np.ndarray, has_correspondence: bool) -> np.ndarray:
    """Return features that are comparable between subjects: some vertices, or else quantiles."""
    if has_correspondence:
        return values[sample_indices(len(values), _VERTEX_SAMPLE_SIZE)]
    return np.sort(values)[np.linspace(0, len(values) - 1, 202)[1:-1].round().astype(int)]


def _describe_ties(sample: np.ndarray) -> str:
    values, counts = np.unique(sample, return_counts=True)
    return f"is {values[counts.argmax()]:g} at {counts.max() / len(sample):.0%} of its vertices"


def _compute_scale_and_sign(samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's log mean magnitude, and its mean as a fraction of that magnitude."""
    magnitudes = np.abs(samples).mean(1, float)
    return compute_log(magnitudes), samples.mean(1, float) / magnitudes.clip(1e-30)


def _add_legacy_baselines(prefix: str, mean: np.ndarray, baselines: Baselines) -> None:
    """For a model without baselines, take them from its mean map if that has one sign."""
    scale, sign = _compute_scale_and_sign(mean[np.isfinite(mean)][None])
    if abs(sign[0]) > 0.99:
        baselines.get_or_estimate(f"{prefix}.scale", scale)
        baselines.get_or_estimate(f"{prefix}.sign", sign)


def _check_scale(
    prefix: str, samples: np.ndarray, peaks: np.ndarray, baselines: Baselines, causes: Causes
) -> None:
    scales, signs = _compute_scale_and_sign(samples)
    is_legacy = f"{prefix}.scale" in baselines and f"{prefix}.deviation" not in baselines
    scale = baselines.get_or_estimate(f"{prefix}.scale", scales)
    is_rescaled = scale.find_outliers(scales, math.log(_MIN_UNIT_RATIO))
    if not is_legacy:  # Another unit also scales the spatial variation; an offset does not.
        deviations = compute_log(samples.std(1))
        deviation = baselines.get_or_estimate(
            f"{prefix}.deviation",
            deviations[np.abs(scales - scale.center).argsort()[: (len(scales) + 1) // 2]],
        )
        is_rescaled &= deviation.find_outliers(deviations, math.log(_MIN_UNIT_RATIO / 2), 0)
    add_causes(
        causes,
        is_rescaled,
        lambda row: (
            f"has a mean magnitude of {math.exp(scales[row]):.3g}, against a typical "
            f"{math.exp(scale.center):.3g}; it may be in another unit"
        ),
    )
    peak = baselines.get_or_estimate(f"{prefix}.peak", compute_log(peaks))
    add_causes(
        causes,
        peak.find_high_outliers(compute_log(peaks), math.log(_MIN_EXTREME_RATIO)),
        lambda row: (
            f"reaches a magnitude of {peaks[row]:.3g}, against a typical maximum of "
            f"{math.exp(peak.center):.3g}"
        ),
    )
    sign = baselines.get_or_estimate(f"{prefix}.sign", signs)
    # A map that varies about zero, as a z-score does, can have one sign in a whole subject.
    if abs(sign.center) > 0.9 and scale.spread < 0.3:
        add_causes(
            causes,
            sign.find_outliers(signs, 1.8),
            lambda row: "has the opposite sign to the other subjects'; it may be negated",
        )


def _check_pattern(
    prefix: str, samples: np.ndarray, pattern: np.ndarray, baselines: Baselines, causes: Causes
) -> None:
    """Flag maps that lack the spatial pattern of the others, if that covers the whole surface."""
    pattern = pattern.astype(float) - pattern.mean()
    # A local pattern may be the effect under study.
    if not np.median(np.abs(pattern - np.median(pattern))) > 0.4 * pattern.std():
        return
    correlations = samples @ pattern / (len(pattern) * pattern.std() * samples.std(1).clip(1e-30))
    is_stored = f"{prefix}.correlation" in baselines
    baseline = baselines.get_or_estimate(f"{prefix}.correlation", correlations)
    if baseline.center < _MIN_TYPICAL_CORRELATION or baseline.spread > _MAX_CORRELATION_SPREAD:
        return
    is_outlier = baseline.find_outliers(correlations, 0)
    is_outlier &= correlations < max(0.3 * baseline.center, _MIN_CORRELATION)
    is_negated = is_outlier & (correlations < -0.7 * baseline.center)
    if not is_stored and (is_outlier & ~is_negated).sum() > max(1, _RARE_FRACTION * len(samples)):
        del baselines[f"{prefix}.correlation"]  # A large group, such as a class, lacks it.
        is_outlier = is_negated
    add_causes(
        causes,
        is_outlier,
        lambda row: (
            f"correlates at {correlations[row]:.2f} with the cohort's, against a typical "
            f"{baseline.center:.2f}; it may be "
            + (
                "negated"
                if is_negated[row]
                else "partly corrupt, of the other side, or in another vertex order"
            )
        ),
    )


def _check_distance(samples: np.ndarray, center: np.ndarray, causes: Causes) -> None:
    """Flag maps far from the median map, except clusters of three or more, such as a site's."""
    distances = np.array([np.linalg.norm(sample - center) for sample in samples], float)
    logs = compute_log(distances)
    baseline = estimate_baseline(logs)
    typical = math.exp(baseline.center)
    # With few subjects the median is one of them, and with duplicates most of them.
    if len(samples) < 6 or not typical > 1e-6 * np.linalg.norm(center):
        return
    rows = np.flatnonzero(baseline.find_high_outliers(logs, math.log(_MIN_DISTANCE_RATIO)))
    if not len(rows):
        return
    peers = samples[rows[sample_indices(len(rows), _MAX_CLUSTERED_COUNT)]]
    is_near = cdist(samples[rows], peers) < np.maximum(3 * typical, distances[rows, None] / 2)
    add_causes(
        causes,
        np.isin(np.arange(len(samples)), rows[is_near.sum(1) < 3]),
        lambda row: (
            f"is {distances[row] / typical:.0f} times as far from the cohort's median map as a "
            "typical subject's; it may be another measure, or corrupt"
        ),
    )
