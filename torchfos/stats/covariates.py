"""Covariates, and their removal by least squares on the training subjects."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np
import torch

from torchfos.base.arrays import Array
from torchfos.base.errors import InputError
from torchfos.stats.splines import build_curvature_terms, choose_knots

MAX_UNCONDITIONAL_CODE_COUNT = 12
_AGE_NAME = re.compile(r"(?<![a-z])age", re.IGNORECASE)
_SITE_NAME = re.compile("site|scanner|cent(er|re)|batch|cohort|study|hospital", re.IGNORECASE)


@dataclass(frozen=True)
class Covariates:
    """Named (n,) columns. The levels of a categorical covariate are compared as strings."""

    numeric: Mapping[str, Array] = field(default_factory=dict)
    categorical: Mapping[str, Array] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.numeric or self.categorical)

    @cached_property
    def knots(self) -> dict[str, tuple[float, ...]]:
        """The splines' knots. They come from all rows, so that all folds share one basis."""
        return choose_knots({name: np.asarray(x, float) for name, x in self.numeric.items()})

    def build_table(
        self,
        numeric_names: tuple[str, ...],
        levels: tuple[tuple[str, str], ...],
        knots: Mapping[str, tuple[float, ...]],
        row_count: int,
    ) -> np.ndarray:
        """Return (n, q) columns: numeric values, (name, level) indicators, and curvature terms.

        A subject whose level is not in `levels` is NaN in all of that covariate's indicators.
        """
        table = np.empty((row_count, len(numeric_names) + len(levels)))
        for index, name in enumerate(numeric_names):
            table[:, index] = _get_column(self.numeric, name, row_count)
            if len(missing := np.flatnonzero(~np.isfinite(table[:, index]))):
                raise InputError(f"covariate '{name}' has no value in row {missing[0]} (from 0)")
        for name in dict(levels):
            indices = [index for index, pair in enumerate(levels) if pair[0] == name]
            values = _get_column(self.categorical, name, row_count).astype(str)
            matches = values[:, None] == np.array([levels[index][1] for index in indices])
            indicators = np.where(matches.any(1, keepdims=True), matches, np.nan)
            table[:, len(numeric_names) + np.array(indices)] = indicators
        curvature_terms = [
            build_curvature_terms(table[:, numeric_names.index(name)], knots[name])
            for name in knots
        ]
        return np.hstack([table, *curvature_terms])


def is_integer_coded(name: str, values: np.ndarray) -> bool:
    """Return whether the (n,) `values` of column `name` are codes: few integers that repeat.

    More than `MAX_UNCONDITIONAL_CODE_COUNT` must count from 0 or 1, be scattered, or be sites.
    """
    codes = np.unique(values)
    if (codes % 1).any() or not 2 <= len(codes) <= len(values) / 3 or _AGE_NAME.search(name):
        return False
    if len(codes) <= MAX_UNCONDITIONAL_CODE_COUNT or _SITE_NAME.search(name):
        return True
    span = np.ptp(codes) + 1
    is_enumeration = codes[0] in (0, 1) and span == len(codes)
    return len(codes) <= len(values) / 5 and bool(is_enumeration or span > 3 * len(codes))


def _get_column(columns: Mapping[str, Array], name: str, row_count: int) -> np.ndarray:
    if name not in columns:
        raise InputError(
            f"the model requires the covariate '{name}', which these subjects lack; add it to "
            "`covariates`, with the same name and type (numeric or categorical) as in the fit"
        )
    values = np.asarray(columns[name])
    if values.shape != (row_count,):
        raise InputError(f"covariate '{name}' has shape {values.shape}, for {row_count} subjects")
    return values


@dataclass(frozen=True)
class CovariateEncoder:
    """Encodes covariates as a design matrix.

    `levels` are the (name, level) pairs seen in training. `means` and `scales` are each column's
    (q,) training mean and reciprocal standard deviation, which is 0 for a constant column.
    Numeric covariates without `knots` are linear.
    """

    numeric_names: tuple[str, ...]
    levels: tuple[tuple[str, str], ...]
    means: np.ndarray
    scales: np.ndarray
    knots: Mapping[str, tuple[float, ...]] = field(default_factory=dict)

    @classmethod
    def fit(cls, covariates: Covariates, train: np.ndarray) -> Self:
        """Fit the encoder to the subjects in the (n,) boolean mask `train`."""
        names, categorical = tuple(covariates.numeric), covariates.categorical
        levels = tuple(
            (name, str(level))
            for name in categorical
            for level in np.unique(_get_column(categorical, name, len(train)).astype(str)[train])
        )
        table = covariates.build_table(names, levels, covariates.knots, len(train))[train]
        varies = np.ptp(table, axis=0) > 0
        scales = varies / np.where(varies, table.std(0), 1)
        return cls(names, levels, table.mean(0), scales, covariates.knots)

    def build_matrix(self, covariates: Covariates, row_count: int) -> torch.Tensor:
        """Return (n, 1 + q): ones, then standardized columns, which are 0 for an unseen level."""
        table = covariates.build_table(self.numeric_names, self.levels, self.knots, row_count)
        standardized = np.nan_to_num((table - self.means) * self.scales)
        return torch.from_numpy(np.column_stack([np.ones(row_count), standardized]))


class Residualizer:
    """The operator R that subtracts the training mean and covariate effects from every subject.

    `counts` (n,) is each subject's multiplicity in training: 0 or 1, or more in a resample.
    The orthonormal columns of `basis` (n, r) span the design `matrix` times sqrt(`counts`).
    """

    def __init__(self, covariates: Covariates, counts: np.ndarray) -> None:
        self.encoder = CovariateEncoder.fit(covariates, counts > 0)
        self.matrix = self.encoder.build_matrix(covariates, len(counts))
        weights = torch.from_numpy(np.sqrt(counts, dtype=float))[:, None]
        left, values, right = torch.linalg.svd(weights * self.matrix, full_matrices=False)
        rank = int((values > 1e-7 * values[0]).sum())
        self.basis = left[:, :rank] * (weights > 0)
        self._pseudoinverse = right[:rank].T / values[:rank] @ (weights * self.basis).T

    def __call__(self, values: torch.Tensor) -> torch.Tensor:
        """Return the residuals of (..., n, k) `values`."""
        return values - self.evaluate_effects(self.fit_effects(values))

    def evaluate_effects(self, effects: torch.Tensor) -> torch.Tensor:
        """Return every subject's (..., n, k) values of (..., 1 + q, k) `effects`."""
        return self.matrix.to(effects) @ effects

    def fit_effects(self, values: torch.Tensor) -> torch.Tensor:
        """Return the (..., 1 + q, k) least-squares coefficients of (..., n, k) `values`."""
        return self._pseudoinverse.to(values) @ values

    def apply_transpose(self, weights: torch.Tensor) -> torch.Tensor:
        """Convert (n, k) `weights` on residuals to the equivalent weights on raw features."""
        return weights - self._pseudoinverse.T.to(weights) @ (self.matrix.T.to(weights) @ weights)

    def center_grams(self, grams: torch.Tensor) -> torch.Tensor:
        """Return R G R', the Gram matrices of the residuals, for (..., n, n) `grams`."""
        return self(self(grams).mT)
