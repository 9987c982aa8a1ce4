"""Scores as quadratic functions of k projections, and the threshold of one projection."""

from dataclasses import dataclass

import numpy as np
import torch


@dataclass(frozen=True)
class QuadraticForm:
    """The score p' `quadratic` p + `linear` . p + `constant`. Leading axes hold several forms.

    For two classes, `constant` includes the threshold: a score above 0 predicts the positive class.
    """

    quadratic: torch.Tensor
    linear: torch.Tensor
    constant: torch.Tensor

    def __call__(self, projections: torch.Tensor) -> torch.Tensor:
        """Return (m, ...) scores of (..., m, k) `projections`."""
        factors = projections @ self.quadratic + self.linear[..., None, :]
        return ((factors * projections).sum(-1) + self.constant[..., None]).movedim(-1, 0)

    def __getitem__(self, index: int | tuple[np.ndarray, ...]) -> QuadraticForm:
        return QuadraticForm(self.quadratic[index], self.linear[index], self.constant[index])

    def multiply(self, factor: float) -> QuadraticForm:
        return QuadraticForm(factor * self.quadratic, factor * self.linear, factor * self.constant)


def fit_threshold(projections: torch.Tensor, labels: np.ndarray) -> QuadraticForm:
    """Threshold (m,) `projections` where normal fits to the two classes have equal error rates.

    The score is in within-class standard deviations.
    """
    classes, quadratic = (projections[~labels], projections[labels]), projections.new_zeros(1, 1)
    means = torch.stack([members.mean() for members in classes])
    deviations = torch.stack([members.std() for members in classes]) + 1e-6 * projections.std()
    if not deviations.sum() > 1e-12:  # Constant features leave only rounding error.
        return QuadraticForm(quadratic, projections.new_zeros(1), projections.new_zeros(()))
    threshold = means @ deviations.flip(0) / deviations.sum()
    scale = 1 / deviations.square().mean().sqrt()
    return QuadraticForm(quadratic, scale[None], -threshold * scale)
