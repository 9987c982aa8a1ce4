"""Linear discriminant analysis of K classes by regression on K - 1 codes (optimal scoring)."""

import numpy as np
import torch

from torchfos.stats.quadratic_form import QuadraticForm

MIN_CORRELATION = 0.05
"""An axis that predicts its target worse, which is chance, keeps this correlation and its sign."""


def compute_class_codes(labels: np.ndarray, class_count: int) -> np.ndarray:
    """Return (K, K - 1) codes with mean 0 and identity covariance over the (m,) `labels`.

    Column j contrasts class j + 1 with all classes before it.
    """
    fractions = np.bincount(labels, minlength=class_count) / len(labels)
    before, own = fractions.cumsum()[:-1], fractions[1:]
    contrasts = np.eye(class_count)[:, 1:] / own - np.tri(class_count - 1, class_count).T / before
    return contrasts / np.sqrt(1 / own + 1 / before)


def fit_discriminant_axes(
    projections: torch.Tensor, targets: torch.Tensor, labels: np.ndarray
) -> torch.Tensor:
    """Return (k, k) orthonormal axes, by decreasing covariance of (m, k) projections and targets.

    Along each axis, the targets increase on average with the (m,) class indices `labels`.
    """
    centered = targets - targets.mean(0)
    covariance = centered.T @ projections
    axes = torch.linalg.eigh(covariance + covariance.T).eigenvectors.flip(1)
    trends = torch.from_numpy(labels).to(targets) @ centered @ axes
    return torch.where(trends < 0, -axes, axes)


def fit_linear_discriminants(
    projections: torch.Tensor, targets: torch.Tensor, labels: np.ndarray
) -> QuadraticForm:
    """Return the K log likelihoods, less their mean, of normal classes with one covariance.

    The (m, k) `projections` are left-out predictions of `targets`, which are the codes of `labels`.
    """
    row_count, axis_count = targets.shape
    center, codes = projections.mean(0), targets - targets.mean(0)
    centered = projections - center
    covariance = codes.T @ centered / row_count
    # Leaving a subject out biases its projection against its class, which must not be learned.
    values, axes = torch.linalg.eigh((covariance + covariance.T) / 2)
    shortfalls = (MIN_CORRELATION * (centered @ axes).std(0) - values).clamp(min=0)
    covariance = covariance + axes * shortfalls @ axes.T
    fitted = codes @ torch.linalg.solve(codes.T @ codes / row_count, covariance)
    scatter = (centered - fitted).T @ (centered - fitted) / max(1, row_count - axis_count - 1)
    # The diagonal stabilizes a small sample's covariance; constant features leave rounding error.
    ridge = axis_count / row_count * scatter.diagonal() + 1e-6 * centered.square().mean() + 1e-16
    means = fitted[np.unique(labels, return_index=True)[1]]
    linear = torch.linalg.solve(scatter + ridge.diag(), means.T).T
    constant = -(linear * (center + means / 2)).sum(1)
    quadratic = linear.new_zeros(axis_count + 1, axis_count, axis_count)
    return QuadraticForm(quadratic, linear - linear.mean(0), constant - constant.mean())
