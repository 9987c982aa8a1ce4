"""Corrections of a classifier's projections for the covariates, fitted to left-out projections.

Directions are fitted to features from which the covariates were removed without the outcome, which
cannot leak a confounder. But that also removes the part of the outcome's effect that the covariates
predict. `fit_shared_effects` estimates this part, so that it can be restored in the score.
"""

import numpy as np
import torch

from torchfos.stats.folds import Fold

MIN_T_STATISTIC = 3.0
"""No effect is restored below it: a chance effect would put the covariates into the score."""

_SCALE_ITERATION_COUNT = 6


def fit_outcome_slopes(
    values: torch.Tensor, targets: torch.Tensor, fold: Fold, groups: np.ndarray
) -> torch.Tensor:
    """Return the (..., k, c) slopes of (..., n, c) `values` on (..., n, k) `targets`.

    They are adjusted for the covariates, and each column is multiplied by
    max(0, 1 - (`MIN_T_STATISTIC` / t)^4), where t counts `groups`.
    """
    residuals, regressors = (fold.residualizer(x)[..., fold.train, :] for x in (values, targets))
    slopes = torch.linalg.pinv(regressors, rtol=1e-7) @ residuals
    fitted = regressors @ slopes
    degrees_of_freedom = len(np.unique(groups[fold.train])) / targets.shape[-1]
    degrees_of_freedom *= 1 - fold.residualizer.basis.shape[1] / fold.train.sum()
    explained, unexplained = (
        x.square().sum(-2, keepdim=True) for x in (fitted, residuals - fitted)
    )
    t_squared = degrees_of_freedom * explained / unexplained
    return slopes * (1 - (MIN_T_STATISTIC**2 / t_squared).square()).nan_to_num().clamp(min=0)


def fit_shared_effects(slopes: torch.Tensor, targets: torch.Tensor, fold: Fold) -> torch.Tensor:
    """Return the (..., 1 + q, c) covariate effects due to `targets` with (..., k, c) `slopes`."""
    effects = fold.residualizer.fit_effects(targets) @ slopes
    effects[..., 0, :] = 0  # The columns are centered, so this keeps the training mean at 0.
    return effects


def fit_log_scales(residuals: torch.Tensor, fold: Fold) -> torch.Tensor:
    """Return the (..., 1 + q, c) effects on the log standard deviation of (..., n, c) `residuals`.

    It is a gamma regression of their squares, by Fisher scoring.
    """
    residualizer, squares = fold.residualizer, residuals.square()
    squares = (squares / squares[..., fold.train, :].mean(-2, keepdim=True)).nan_to_num(1.0)
    effects = squares.new_zeros(
        *squares.shape[:-2], residualizer.matrix.shape[1], squares.shape[-1]
    )
    for _ in range(_SCALE_ITERATION_COUNT):
        ratios = squares * residualizer.evaluate_effects(-effects).clamp(max=3).exp()
        # The step is limited by its fitted values: a spline's coefficients are large and cancel.
        step = residualizer.fit_effects(ratios - 1)
        changes = residualizer.evaluate_effects(step)[..., fold.train, :]
        effects += step / changes.abs().amax(-2, keepdim=True).clamp(min=1)
    effects[..., 0, :] = 0
    return effects / 2


def compute_scales(matrix: torch.Tensor, log_scales: torch.Tensor) -> torch.Tensor:
    """Return (m, k) scales for an (m, 1 + q) design `matrix`, within a factor of 3 of the mean."""
    return (matrix.to(log_scales) @ log_scales).exp().clamp(1 / 3, 3)
