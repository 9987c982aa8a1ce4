"""Regularized quadratic discriminant analysis of two projections, and its calibration.

Both projections estimate the class difference, so they are nearly collinear. On the axes of their
sum and their difference, four parameters beyond those of a linear discriminant are mostly noise in
a small sample. Each is multiplied by max(0, 1 - threshold / chi^2), where chi^2 tests that it is 0.
"""

import numpy as np
import torch
lazy from scipy.optimize import minimize_scalar

from torchfos.stats.quadratic_form import QuadraticForm

MEAN_THRESHOLD = 6.0
"""For the difference of the class means on the second axis, given that on the first."""
SCALE_THRESHOLD, SHAPE_THRESHOLD = 1.0, 4.0
"""For the ratio of the class covariances' scales, and for the two parameters of their shapes."""
MIN_CALIBRATION_SLOPE = 0.05


def fit_likelihood_ratios(projections: torch.Tensor, labels: np.ndarray) -> QuadraticForm:
    """Return the log likelihood ratios of two normal classes, for (..., m, 2) `projections`.

    Both projections are oriented towards the positive class of the boolean (..., m) `labels`.
    """
    scales = projections.std(-2, keepdim=True).clamp(min=1e-100)
    axes = projections.new_tensor([[1, 1], [1, -1]]) / scales.mT
    points = projections @ axes
    deviations = points.std(-2, keepdim=True)
    is_used = deviations > 1e-3  # Collinear projections contribute only their common axis.
    whitening = torch.where(is_used, 1 / deviations, 0)
    points, axes = points * whitening, axes * whitening

    members = torch.from_numpy(np.stack([~labels, labels])[..., None]).to(points)
    counts = members.sum(-2, keepdim=True).clamp(min=2)
    means = (members * points).sum(-2, keepdim=True) / counts
    residuals = members * (points - means)
    ridge = torch.where(is_used, 1e-4, 1.0)[..., 0, :].diag_embed()
    covariances = residuals.mT @ residuals / (counts - 1) + ridge
    pooled = _pool_classes(covariances, counts - 1)
    means = _shrink_means(means, pooled, counts)
    covariances = _shrink_covariances(covariances, pooled, counts - 1, is_used)

    precisions = _invert_matrices(covariances)
    linear = means @ precisions
    constants = (linear * means).sum(-1, keepdim=True) + _compute_determinants(covariances).log()
    return QuadraticForm(
        axes @ (precisions[0] - precisions[1]) @ axes.mT / 2,
        ((linear[1] - linear[0]) @ axes.mT)[..., 0, :],
        (constants[0] - constants[1])[..., 0, 0] / 2,
    )


def _shrink_means(means: torch.Tensor, pooled: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
    """Return the (2, ..., 1, 2) class `means` with a regularized difference."""
    first, second = (means[1] - means[0]).chunk(2, -1)
    slope, relative_variance = pooled[..., :1, 1:] / pooled[..., :1, :1], (1 / counts).sum(0)
    residual = second - slope * first
    variance = relative_variance * _compute_determinants(pooled) / pooled[..., :1, :1]
    residual *= _compute_shrinkage(residual.square() / variance, MEAN_THRESHOLD)
    # A lower difference than one standard error is chance, and must not reverse the direction.
    first = first.maximum(relative_variance.sqrt())
    difference = torch.cat([first, slope * first + residual], -1)
    return means.mean(0) + torch.stack([-difference, difference]) / 2


def _shrink_covariances(
    covariances: torch.Tensor, pooled: torch.Tensor, degrees: torch.Tensor, is_used: torch.Tensor
) -> torch.Tensor:
    """Shrink the scales and shapes of (2, ..., 2, 2) `covariances` by their Box's M statistics."""
    ratios = (_invert_matrices(pooled) * covariances).sum(-2, keepdim=True)
    mean_ratios = (ratios * is_used).sum(-1, keepdim=True) / is_used.sum(-1, keepdim=True)
    scales = torch.where(is_used, mean_ratios, 1)
    shapes = covariances / scales
    shape = _pool_classes(shapes, degrees)
    scale_statistic = -(degrees * scales.log()).sum(0).sum(-1, keepdim=True)
    log_ratios = (_compute_determinants(shape) / _compute_determinants(shapes)).log()
    scales = 1 + (scales - 1) * _compute_shrinkage(scale_statistic, SCALE_THRESHOLD)
    shrinkage = _compute_shrinkage((degrees * log_ratios).sum(0), SHAPE_THRESHOLD)
    return scales * shape.lerp(shapes, shrinkage)


def _compute_shrinkage(statistic: torch.Tensor, threshold: float) -> torch.Tensor:
    return 1 - threshold / statistic.clamp(min=threshold)


def _pool_classes(matrices: torch.Tensor, degrees: torch.Tensor) -> torch.Tensor:
    return (degrees * matrices).sum(0) / degrees.sum(0)


def _compute_determinants(matrices: torch.Tensor) -> torch.Tensor:
    """Return the (..., 1, 1) determinants of (..., 2, 2) `matrices`."""
    return torch.linalg.det(matrices)[..., None, None]


def _invert_matrices(matrices: torch.Tensor) -> torch.Tensor:
    return torch.linalg.inv_ex(matrices).inverse


def fit_calibration_slope(scores: np.ndarray, labels: np.ndarray) -> float:
    """Return the factor, at most 1, that makes (m,) held-out `scores` log likelihood ratios.

    It minimizes the logistic loss of equally weighted classes, with Platt's smoothed targets.
    """
    margins = np.nan_to_num(np.where(labels, scores, -scores))
    error_rates = 1 / (2 + np.where(labels, labels.sum(), (~labels).sum()))

    def compute_loss(slope: float) -> float:
        losses = np.logaddexp(0, -slope * margins) + error_rates * slope * margins
        return losses[labels].mean() + losses[~labels].mean()

    return float(minimize_scalar(compute_loss, bounds=(MIN_CALIBRATION_SLOPE, 1)).x)
