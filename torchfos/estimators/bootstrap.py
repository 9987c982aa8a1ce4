"""The stability of directions and patterns under bootstrap resampling."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from torchfos.base.chunking import Features, compute_weighted_sums, iterate_chunks, to_float64
from torchfos.base.progress import track_progress
from torchfos.estimators.classifier import DualClassifier, DualSolution
from torchfos.estimators.penalty_grid import PenaltyGrid
from torchfos.stats.covariates import Residualizer
from torchfos.stats.folds import Fold
from torchfos.stats.resampling import draw_bootstrap_counts

MAX_FIELD_ELEMENTS = 2**24


@dataclass(frozen=True)
class BootstrapWeights:
    """(n, 1 + resamples, k) weights on the subjects: those of the fit, then of each resample.

    `duals` give directions, and `patterns` give each feature's change per standard deviation of a
    projection. They describe single subjects, so they must not be stored in a model.
    """

    duals: torch.Tensor
    patterns: torch.Tensor


def bootstrap_solution(
    classifier: DualClassifier,
    grid: PenaltyGrid,
    fold: Fold,
    solution: DualSolution,
    groups: np.ndarray,
    rngs: list[np.random.Generator],
) -> BootstrapWeights:
    """Refit `solution`, at fixed penalties, to one resample per generator in `rngs`.

    A resample's pattern is measured on the subjects that it omits. If its projection does not
    covary positively with their targets, its weights are 0, and so it confirms no sign.
    """
    kernels = grid.build_kernels(solution.path_index, solution.inverse_penalties)

    outcome = classifier.outcome
    targets = fold.residualizer(outcome.encode_targets(outcome.values, fold.train).to(kernels))
    targets = solution.rotate_to_axes(targets)

    def compute_pattern(
        duals: torch.Tensor, rows: np.ndarray, center: Residualizer
    ) -> torch.Tensor:
        """Return the weights of the covariance with each projection, over the (n,) mask `rows`."""
        projections = center((duals.T[:, None] @ kernels)[:, 0].T)
        projections -= projections[rows].mean(0).nan_to_num()
        weights = torch.from_numpy(rows / max(1, rows.sum() - 1)).to(duals)[:, None] * projections
        weights /= (weights * projections).sum(0).sqrt().clamp(min=1e-100)
        return center.apply_transpose(weights)

    duals = [solution.duals]
    patterns = [compute_pattern(solution.duals, fold.train, fold.residualizer)]
    for rng in track_progress(rngs, "Bootstrap", len(rngs)):
        counts = draw_bootstrap_counts(outcome.strata, groups, fold.train, rng)
        residualizer = Residualizer(fold.covariates, counts)
        resample_duals = solution.rotate_to_axes(
            classifier.solve_duals(kernels, counts, residualizer)
        )
        # The resample's own subjects would reproduce the noise that its direction was fitted to.
        pattern = compute_pattern(resample_duals, fold.train & (counts == 0), residualizer)
        is_predictive = (pattern * targets).sum(0) > 0
        duals.append(resample_duals * is_predictive)
        patterns.append(pattern * is_predictive)
    return BootstrapWeights(torch.stack(duals, 1).cpu(), torch.stack(patterns, 1).cpu())


def compute_sign_stability(
    features: Features,
    weights: torch.Tensor,
    estimate: torch.Tensor,
    transform: Callable[[torch.Tensor], torch.Tensor] | None = None,
) -> torch.Tensor | None:
    """Return (k, s) fractions of resamples with the sign of a (k, s) or (k, s, 3) `estimate`.

    A resample's field is a linear `transform` of `features` under its (n, resamples, k) `weights`.
    Vectors agree if they are less than 90 degrees apart. The fraction is NaN where `estimate` is 0
    or missing. Without resamples the result is None.
    """
    if not (resample_count := weights.shape[1]):
        return None
    has_fewer_subjects = len(features) < weights[0].numel()
    if transform and has_fewer_subjects and math.prod(features.shape) <= MAX_FIELD_ELEMENTS:
        features, transform = transform(to_float64(features)), None
    estimate = estimate.reshape(*estimate.shape[:2], -1)
    agreement_counts = estimate.new_zeros(estimate.shape[:2])
    for batch in iterate_chunks(resample_count, estimate.numel(), MAX_FIELD_ELEMENTS):
        fields = compute_weighted_sums(features, weights[:, batch].flatten(1))
        if transform:
            fields = transform(fields)
        agreement_counts += (fields.reshape(-1, *estimate.shape).mul_(estimate).sum(-1) > 0).sum(0)
    return torch.where(estimate.norm(dim=-1) > 0, agreement_counts / resample_count, torch.nan)
