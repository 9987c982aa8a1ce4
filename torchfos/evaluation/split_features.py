"""One representation under one split: the input of a comparison's classifiers.

Means, covariate effects, scales and principal axes are all fitted here, on the training rows.
A Gram matrix G is held as any factor F with F F' = G, whose rows have the subjects' inner products
and distances in at most n columns, however many vertices there are.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from torchfos.base.chunking import iterate_chunks
from torchfos.evaluation.splits import Split
from torchfos.stats.covariates import Covariates
from torchfos.stats.design import Design
from torchfos.stats.folds import build_training_fold
from torchfos.stats.outcome import BinaryOutcome, ContinuousOutcome

MIN_VARIANCE_FRACTION = 1e-7
"""Below it, variance is rounding error, which must not be amplified into a signal."""


@dataclass(frozen=True, eq=False)
class Predictor:
    """One map, or one description of shape, of n subjects.

    `read_values` returns the (m, k) values at m row and k column indices. `euclidean_factor` is an
    (n, r) factor of their Gram matrix; `smooth_factors` are those of FLDA's, one per epsilon.
    """

    read_values: Callable[[np.ndarray, np.ndarray], np.ndarray]
    column_count: int
    euclidean_factor: np.ndarray
    smooth_factors: tuple[np.ndarray, ...]
    is_shape: bool = False


@dataclass(frozen=True)
class InnerProductOptions:
    """An epsilon's index (None for Euclidean), and the variance of shape relative to a map's."""

    epsilon_index: int | None
    shape_weight: float


@dataclass(frozen=True, eq=False)
class PrincipalComponents:
    """All subjects' (n, r) scores on the training axes, and the (r,) training sums of squares."""

    scores: np.ndarray
    eigenvalues: np.ndarray


class SplitFeatures:
    """The features of all subjects. `outcome`, `groups` and `fold` cover the `train` rows only.

    `response` is their labels or, if `is_regression`, the standardized target less its covariates.
    """

    def __init__(
        self,
        predictors: Sequence[Predictor],
        outcome: BinaryOutcome | ContinuousOutcome,
        design: Design,
        split: Split,
        seed: int,
    ) -> None:
        self.predictors, self.seed, self.train = predictors, seed, split.train
        self.outcome = outcome.select_subjects(self.train)
        self.groups = design.encode_groups(len(outcome))[self.train]
        numeric, categorical = (
            {name: np.asarray(column)[self.train] for name, column in columns.items()}
            for columns in (design.covariates.numeric, design.covariates.categorical)
        )
        covariates = Covariates(numeric, categorical)
        self.fold = build_training_fold(np.ones(len(self.train), bool), covariates)
        encoder = self.fold.residualizer.encoder
        self._design = encoder.build_matrix(design.covariates, len(outcome)).numpy()
        self.is_regression, self.response = outcome.predicts_from_covariates, self.outcome.values
        if self.is_regression:
            targets = self.outcome.encode_targets(self.outcome.values, self.fold.train)
            self.response = self.fold.residualizer(targets)[:, 0].numpy()
        self._components: dict[InnerProductOptions, PrincipalComponents] = {}

    def predict_target(self, rows: np.ndarray, responses: np.ndarray) -> np.ndarray:
        """Convert the predicted `responses` of `rows` to the target, with its covariates."""
        values = self.outcome.values
        return (
            self._design[rows] @ self._fit_effects(values[:, None])[:, 0] + values.std() * responses
        )

    def list_inner_products(self, *, smooth: bool) -> list[InnerProductOptions]:
        """Return the inner products that tuning chooses among."""
        has_shape_and_maps = len({predictor.is_shape for predictor in self.predictors}) > 1
        epsilon_count = max(len(predictor.smooth_factors) for predictor in self.predictors)
        return [
            InnerProductOptions(epsilon_index, shape_weight)
            for epsilon_index in (range(epsilon_count) if smooth else [None])
            for shape_weight in ((1, 0.1, 10) if has_shape_and_maps else [1])
        ]

    def compute_coordinates(self, options: InnerProductOptions) -> np.ndarray:
        """Return (n, r) residual coordinates, whose total variance in training is 1."""
        parts, total = [], 0.0
        for predictor in self.predictors:
            factor, smooth_factors = predictor.euclidean_factor, predictor.smooth_factors
            if options.epsilon_index is not None:
                factor = smooth_factors[min(options.epsilon_index, len(smooth_factors) - 1)]
            residuals = factor - self._design @ self._fit_effects(factor[self.train])
            variance = residuals[self.train].var(0).sum()
            if variance > MIN_VARIANCE_FRACTION * factor[self.train].var(0).sum():
                weight = options.shape_weight if predictor.is_shape else 1
                parts.append(residuals * np.sqrt(weight / variance))
                total += weight
        return np.hstack(parts) / np.sqrt(total) if parts else np.zeros((len(self._design), 1))

    def compute_components(self, options: InnerProductOptions) -> PrincipalComponents:
        """Return the coordinates on all principal axes of the training rows; they are cached."""
        if options not in self._components:
            coordinates = self.compute_coordinates(options)
            left, values, axes = np.linalg.svd(coordinates[self.train], full_matrices=False)
            rank = max(1, np.sum(values**2 > MIN_VARIANCE_FRACTION * np.sum(values**2)))
            # A factor is defined up to a rotation, which would otherwise determine the signs.
            signs = np.sign(left[abs(left).argmax(0), np.arange(len(values))])
            scores = coordinates @ (axes.T * signs)[:, :rank]
            eigenvalues = np.maximum(values[:rank] ** 2, MIN_VARIANCE_FRACTION)
            self._components[options] = PrincipalComponents(scores, eigenvalues)
        return self._components[options]

    @cached_property
    def training_table(self) -> np.ndarray:
        return self.build_table(self.train)

    def build_table(self, rows: np.ndarray, columns: np.ndarray | None = None) -> np.ndarray:
        """Return the standardized float32 residuals of `rows`, in all or in ascending `columns`."""
        effects, scales = self._standardization
        columns = np.arange(len(scales)) if columns is None else columns
        table = np.empty((len(rows), len(columns)), np.float32, order="F")
        for span, values in self._iterate_columns(rows, columns):
            fitted = self._design[rows] @ effects[:, columns[span]]
            table[:, span] = (values - fitted) * scales[columns[span]]
        return table

    @cached_property
    def _standardization(self) -> tuple[np.ndarray, np.ndarray]:
        """Each column's (1 + q, p) effects, and (p,) reciprocal residual standard deviation."""
        column_count = sum(predictor.column_count for predictor in self.predictors)
        effects, scales = np.empty((self._design.shape[1], column_count)), np.zeros(column_count)
        for span, values in self._iterate_columns(self.train, np.arange(column_count)):
            effects[:, span] = self._fit_effects(values)
            std = (values - self._design[self.train] @ effects[:, span]).std(0)
            np.divide(1, std, out=scales[span], where=std > 1e-6 * abs(values).max(0))
        return effects, scales

    def _iterate_columns(
        self, rows: np.ndarray, columns: np.ndarray
    ) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield slices of `columns`, which index the concatenated predictors, with their values."""
        offset = 0
        for predictor in self.predictors:
            start, stop = columns.searchsorted([offset, offset + predictor.column_count])
            for chunk in iterate_chunks(stop - start, len(rows), 2**18):
                span = slice(start + chunk.start, start + chunk.stop)
                yield span, predictor.read_values(rows, columns[span] - offset)
            offset += predictor.column_count

    def _fit_effects(self, values: np.ndarray) -> np.ndarray:
        return self.fold.residualizer.fit_effects(torch.from_numpy(values).double()).numpy()
