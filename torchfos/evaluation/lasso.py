"""Logistic regression with the lasso penalty, along a path of penalties.

    minimize  mean log(1 + exp(-y (x'w + b))) + penalty |w|_1

There may be 260,000 columns, and few nonzero weights. So scikit-learn's solver is given the
columns with the largest gradients, and the optimality conditions are then checked on all of them.
"""

from collections.abc import Iterator

import numpy as np
from scipy.special import expit
from sklearn.linear_model import LogisticRegression, lasso_path

TOLERANCE = 1e-3
"""The allowed violation of the optimality conditions, relative to the penalty."""

_EXTRA_COLUMN_COUNT = 64


def fit_least_squares_path(
    table: np.ndarray, response: np.ndarray, fractions: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """As `fit_lasso_path`, but under the squared loss, for a centered `table` and `response`."""
    response = response.astype(table.dtype)
    penalties = (float(abs(response @ table).max()) or 1.0) / len(response) * fractions
    path = lasso_path(table, response, alphas=penalties, tol=TOLERANCE, max_iter=100_000)[1]
    for weights in path.T:
        yield np.flatnonzero(weights), weights[weights != 0]


def fit_lasso_path(
    table: np.ndarray, labels: np.ndarray, fractions: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the active columns and their weights, for an (m, p) `table` and boolean `labels`.

    The penalties are decreasing `fractions` of the smallest one at which all weights are 0.
    """

    def compute_gradient(residuals: np.ndarray) -> np.ndarray:
        return abs(residuals.astype(table.dtype) @ table) / len(labels)

    model = LogisticRegression(l1_ratio=1, solver="newton-cd-gram", warm_start=True)
    model.intercept_ = np.log([labels.sum() / (~labels).sum()])
    weights, gradient = np.zeros(table.shape[1]), compute_gradient(labels - labels.mean())
    for penalty in float(gradient.max()) * fractions:
        model.alpha, model.tol = penalty * len(labels), TOLERANCE * penalty
        column_count = _EXTRA_COLUMN_COUNT + int(np.count_nonzero(weights))
        while penalty > 0:
            start = max(0, len(weights) - column_count)
            columns = np.argpartition(np.where(weights != 0, np.inf, gradient), start)[start:]
            submatrix, model.coef_ = table[:, columns].astype(float), weights[None, columns]
            weights[columns] = model.fit(submatrix, labels).coef_[0]
            gradient = compute_gradient(
                labels - expit(submatrix @ weights[columns] + model.intercept_)
            )
            if np.delete(gradient, columns).max(initial=0) <= (1 + TOLERANCE) * penalty:
                break
            column_count += column_count // 2
        used_columns = np.flatnonzero(weights)
        yield used_columns, weights[used_columns]
