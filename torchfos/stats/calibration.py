"""Lines fitted to out-of-fold scores: class probabilities, and the bias of a predicted target."""

from dataclasses import dataclass

import numpy as np
lazy from scipy.optimize import minimize
lazy from scipy.special import log_softmax, softmax

MIN_SLOPE = 1e-3
"""A negative slope is chance, and would reverse the order of the scores."""


@dataclass(frozen=True)
class Calibration:
    """For K classes, the probabilities are softmax(`slope` x scores + `intercepts`).

    For a target y, the expected prediction is `slope` x y + `intercepts` . x, where x is 1
    followed by the encoded covariates.
    """

    slope: float
    intercepts: tuple[float, ...]

    @property
    def class_frequencies(self) -> list[float] | None:
        """The (K,) frequencies whose logarithms are the `intercepts`; None if those were fitted."""
        frequencies = np.exp(self.intercepts)
        return frequencies.tolist() if abs(frequencies.sum() - 1) < 1e-12 else None

    def compute_probabilities(self, scores: np.ndarray) -> np.ndarray:
        """Return the (m, K) probabilities of (m, K) `scores`, or of (m,) for two classes."""
        return softmax(self.slope * _expand_scores(scores) + self.intercepts, axis=1)

    def compute_adjusted_residuals(
        self, predictions: np.ndarray, values: np.ndarray, matrix: np.ndarray | None = None
    ) -> np.ndarray:
        """Return (m,) `predictions` minus those expected at the true `values`.

        With covariates, it needs their (m, 1 + q) design `matrix`.
        """
        matrix = np.ones((len(values), 1)) if matrix is None else matrix
        return predictions - self.slope * values - matrix @ self.intercepts


def _expand_scores(scores: np.ndarray) -> np.ndarray:
    return scores if scores.ndim == 2 else np.column_stack([np.zeros_like(scores), scores])


def fit_probability_calibration(
    scores: np.ndarray, labels: np.ndarray, groups: np.ndarray, *, fit_intercepts: bool = False
) -> Calibration:
    """Fit a multinomial logistic model to rows of `scores`, class indices and group indices.

    Each group has the same total weight. Platt's smoothed targets keep the slope finite.
    Without `fit_intercepts`, the intercepts are the log class frequencies. The class that the
    scores predict then has the highest probability relative to its frequency.
    """
    logits, weights = _expand_scores(scores), 1 / np.bincount(groups)[groups]
    class_count, scale = logits.shape[1], float(logits.std(0).max()) or 1.0
    class_sizes = np.bincount(labels, weights, class_count)
    error_rates = 1 / (2 + class_sizes)[labels, None]
    is_own = labels[:, None] == np.arange(class_count)
    targets = np.where(is_own, 1 - error_rates, error_rates / (class_count - 1))
    logits, weights = logits / scale, weights[:, None] / weights.sum()

    def compute_loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        log_probabilities = log_softmax(parameters[0] * logits + parameters[1:], axis=1)
        residuals = weights * (np.exp(log_probabilities) - targets)
        gradient = np.append((residuals * logits).sum(), residuals.sum(0))
        return -(weights * targets * log_probabilities).sum(), gradient

    start = np.append(1.0, np.log(class_sizes / class_sizes.sum()))
    bounds = [(MIN_SLOPE, None), *((None, None) if fit_intercepts else (x, x) for x in start[1:])]
    slope, *intercepts = minimize(
        compute_loss, start, jac=True, bounds=bounds, tol=1e-12
    ).x.tolist()
    return Calibration(slope / scale, tuple(intercepts))


def fit_prediction_bias(
    predictions: np.ndarray, values: np.ndarray, matrix: np.ndarray | None = None
) -> Calibration:
    """Regress (m,) `predictions` on the true `values`, and on any (m, 1 + q) design `matrix`.

    Shrinkage makes the slope less than 1.
    """
    matrix = np.ones((len(values), 1)) if matrix is None else matrix
    pseudoinverse = np.linalg.pinv(matrix, rtol=1e-7)
    deviations = values - matrix @ (pseudoinverse @ values)
    slope = float(deviations @ predictions / (deviations @ deviations))
    return Calibration(slope, tuple((pseudoinverse @ (predictions - slope * values)).tolist()))
