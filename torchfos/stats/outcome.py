"""The variable to predict. Folds, tuning, permutations and tests are written over `Outcome`."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np
import torch

from torchfos.base.errors import InputError
from torchfos.stats.calibration import (
    Calibration,
    fit_prediction_bias,
    fit_probability_calibration,
)
from torchfos.stats.covariates import Covariates, Residualizer
from torchfos.stats.discriminants import (
    compute_class_codes,
    fit_discriminant_axes,
    fit_linear_discriminants,
)
from torchfos.stats.metrics import (
    BinaryMetrics,
    MulticlassMetrics,
    ScoredSets,
    compute_aucs,
    compute_binary_metrics,
    compute_multiclass_metrics,
)
from torchfos.stats.options import OperatingPoint
from torchfos.stats.quadratic_form import QuadraticForm, fit_threshold
from torchfos.stats.regression_metrics import RegressionMetrics, compute_regression_metrics

type OutcomeMetrics = BinaryMetrics | MulticlassMetrics | RegressionMetrics

_MAX_STRATUM_COUNT, _MIN_STRATUM_SIZE = 5, 10


@dataclass(frozen=True, eq=False)
class Outcome[Metrics](ABC):
    """The (n,) `values` to predict, which a regression sees as k targets.

    If `predicts_from_covariates`, a score includes the covariates' own prediction of the outcome.
    """

    values: np.ndarray
    predicts_from_covariates: ClassVar[bool] = False

    def __len__(self) -> int:
        return len(self.values)

    def select_subjects(self, rows: np.ndarray) -> Self:
        return replace(self, values=self.values[rows])

    @property
    def value_indices(self) -> np.ndarray:
        """(n,) indices from 0, which are equal where the values are."""
        return np.unique(self.values, return_inverse=True)[1]

    @property
    def tested_repeat_count(self) -> int | None:
        """How many repeats of the cross-validation a permutation test uses; None for all."""
        return None

    @property
    @abstractmethod
    def strata(self) -> np.ndarray:
        """(n,) indices from 0, whose proportions folds and resamples preserve."""

    @abstractmethod
    def count_minority_groups(self, groups: np.ndarray, rows: np.ndarray | slice = np.s_[:]) -> int:
        """Return the number of distinct (n,) `groups` in the smallest class of `rows`."""

    @abstractmethod
    def encode_targets(self, values: np.ndarray, train: np.ndarray) -> torch.Tensor:
        """Return (n, ..., k) float64 targets of (n, ...) `values`, scaled on the mask `train`."""

    @abstractmethod
    def permute_values(self, permutations: np.ndarray, covariates: Covariates) -> np.ndarray:
        """Return (n, p) values under (n, p) `permutations`, still related to `covariates`."""

    def fit_axes(
        self, projections: torch.Tensor, targets: torch.Tensor, train: np.ndarray
    ) -> torch.Tensor:
        """Return the (k, k) rotation of (n, k) `targets` and left-out `projections` to axes."""
        return torch.ones_like(targets[:1])

    @abstractmethod
    def fit_score_function(
        self, projections: torch.Tensor, targets: torch.Tensor, train: np.ndarray
    ) -> QuadraticForm:
        """Fit the map from projections to scores on the `train` rows of (n, k) left-out ones."""

    @abstractmethod
    def fit_calibration(
        self, subjects: np.ndarray, scores: np.ndarray, groups: np.ndarray, matrix: np.ndarray
    ) -> Calibration:
        """Calibrate the out-of-fold `scores` of the (rows,) `subjects`, given (n,) `groups`.

        `matrix` is the final model's (n, 1 + q) design matrix.
        """

    @abstractmethod
    def compute_statistics(
        self,
        projections: torch.Tensor,
        values: np.ndarray,
        test: np.ndarray,
        residualizer: Residualizer,
        weights: np.ndarray,
    ) -> np.ndarray:
        """Return (p, c) statistics of (n, p, k) `projections` for (n, p) `values`, on `test`.

        c counts the pairs of classes, and is 1 for a target. The best value is 1, and NaN is none.
        The m tested subjects have (m, 1) `weights`.
        """

    @abstractmethod
    def count_pairs(self, values: np.ndarray) -> np.ndarray:
        """Return the (..., c) weights of the statistics of a test set with (m, ...) `values`."""

    @abstractmethod
    def compute_metrics(
        self,
        test_sets: ScoredSets,
        groups: np.ndarray,
        *,
        is_weighted: bool = False,
        residualizers: Sequence[Residualizer] | None = None,
    ) -> Metrics:
        """Return the metrics over `test_sets`, given (n,) group indices.

        If `is_weighted`, the sets are sites, whose AUCs are weighted by `count_pairs`. Each set's
        training set has one of `residualizers`, which is the model of the covariates alone.
        """


@dataclass(frozen=True, eq=False)
class ClassOutcome[Metrics](Outcome[Metrics]):
    """Classes: `values` index their `names`."""

    names: tuple[str, ...]

    @property
    def strata(self) -> np.ndarray:
        return self.values.astype(int)

    @property
    def pairs(self) -> list[tuple[int, int]]:
        return list(itertools.combinations(range(len(self.names)), 2))

    def count_groups(self, groups: np.ndarray, rows: np.ndarray | slice = np.s_[:]) -> list[int]:
        """Return the number of distinct (n,) `groups` in each class of `rows`."""
        values = self.values[rows]
        return [len(np.unique(groups[rows][values == index])) for index in range(len(self.names))]

    def count_minority_groups(self, groups: np.ndarray, rows: np.ndarray | slice = np.s_[:]) -> int:
        return min(self.count_groups(groups, rows))

    def permute_values(self, permutations: np.ndarray, covariates: Covariates) -> np.ndarray:
        """Apply Freedman-Lane to each class's indicator, unless `permutations` keep its fit.

        From the last class to the second, the highest results among the remaining subjects join it.
        """
        labels, indicators = self.values[permutations], np.eye(len(self.names))[self.strata]
        residuals = Residualizer(covariates, np.ones(len(self)))(torch.from_numpy(indicators))
        fitted, permuted_labels = indicators - residuals.numpy(), np.zeros(labels.shape, int)
        if all(np.allclose(fit[permutations], fit[:, None], atol=1e-9) for fit in fitted.T):
            return labels
        for index in range(len(self.names) - 1, 0, -1):
            # Rounding keeps the scans of one person tied.
            permuted = (fitted[:, index, None] + residuals.numpy()[permutations, index]).round(9)
            permuted[is_assigned := permuted_labels > 0] = -np.inf
            limits = np.take_along_axis(np.sort(permuted, 0), -(labels == index).sum(0)[None], 0)
            permuted_labels[(permuted >= limits) & ~is_assigned] = index
        return permuted_labels.astype(labels.dtype)

    def count_pairs(self, values: np.ndarray) -> np.ndarray:
        counts = [(values == index).sum(0) for index in range(len(self.names))]
        return np.stack([counts[first] * counts[second] for first, second in self.pairs], -1)

    def fit_calibration(
        self, subjects: np.ndarray, scores: np.ndarray, groups: np.ndarray, matrix: np.ndarray
    ) -> Calibration:
        return fit_probability_calibration(scores, self.strata[subjects], groups[subjects])


@dataclass(frozen=True, eq=False)
class BinaryOutcome(ClassOutcome[BinaryMetrics]):
    """Two classes: `values` is True for the positive class. It has one target.

    A score is 0 at `operating_point`, or by default where both classes have equal error rates.
    """

    names: tuple[str, ...] = ("negative", "positive")
    operating_point: OperatingPoint | None = None

    def __post_init__(self) -> None:
        if not np.isin(self.values, (0, 1)).all():
            raise InputError("the labels of a binary outcome must be boolean, or 0 and 1")
        object.__setattr__(self, "values", np.asarray(self.values, bool))

    def encode_targets(self, values: np.ndarray, train: np.ndarray) -> torch.Tensor:
        """Return -n / n1 and n / n2, as in Lila et al."""
        fraction = self.values[train].mean()
        return torch.from_numpy(np.where(values, 1 / fraction, -1 / (1 - fraction)))[..., None]

    def fit_score_function(
        self, projections: torch.Tensor, targets: torch.Tensor, train: np.ndarray
    ) -> QuadraticForm:
        function = fit_threshold(projections[train, 0], self.values[train])
        return self.apply_operating_point(function, projections[train], self.values[train])

    def fit_calibration(
        self, subjects: np.ndarray, scores: np.ndarray, groups: np.ndarray, matrix: np.ndarray
    ) -> Calibration:
        """Fit the intercepts too if `operating_point` has moved the score's zero."""
        labels, is_shifted = self.strata[subjects], self.operating_point is not None
        return fit_probability_calibration(
            scores, labels, groups[subjects], fit_intercepts=is_shifted
        )

    def apply_operating_point(
        self, function: QuadraticForm, projections: torch.Tensor, labels: np.ndarray
    ) -> QuadraticForm:
        """Shift `function` to 0 at `operating_point` of the (m, k) left-out `projections`."""
        if not (point := self.operating_point):
            return function
        is_sensitivity = point.metric == "sensitivity"
        scores = function(projections).numpy(force=True)[labels == is_sensitivity]
        # A new score is below the i-th lowest of m with probability i / (m + 1), as in this method.
        level = 1 - point.rate if is_sensitivity else point.rate
        threshold = float(np.quantile(scores, level, method="weibull"))
        return replace(function, constant=function.constant - threshold)

    def compute_statistics(
        self,
        projections: torch.Tensor,
        values: np.ndarray,
        test: np.ndarray,
        residualizer: Residualizer,
        weights: np.ndarray,
    ) -> np.ndarray:
        scores = projections[test][..., 0].numpy(force=True)
        return compute_aucs(scores, values[test], weights=weights)[:, None]

    def compute_metrics(
        self,
        test_sets: ScoredSets,
        groups: np.ndarray,
        *,
        is_weighted: bool = False,
        residualizers: Sequence[Residualizer] | None = None,
    ) -> BinaryMetrics:
        return compute_binary_metrics(test_sets, self.values, groups, is_weighted=is_weighted)


@dataclass(frozen=True, eq=False)
class MulticlassOutcome(ClassOutcome[MulticlassMetrics]):
    """K > 2 classes, as K - 1 optimal-scoring targets. A subject has a score for each class."""

    @property
    def tested_repeat_count(self) -> int:
        return count_tested_repeats(len(self.names))

    def encode_targets(self, values: np.ndarray, train: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(compute_class_codes(self.values[train], len(self.names))[values])

    def fit_axes(
        self, projections: torch.Tensor, targets: torch.Tensor, train: np.ndarray
    ) -> torch.Tensor:
        return fit_discriminant_axes(projections[train], targets[train], self.values[train])

    def fit_score_function(
        self, projections: torch.Tensor, targets: torch.Tensor, train: np.ndarray
    ) -> QuadraticForm:
        return fit_linear_discriminants(projections[train], targets[train], self.values[train])

    def compute_statistics(
        self,
        projections: torch.Tensor,
        values: np.ndarray,
        test: np.ndarray,
        residualizer: Residualizer,
        weights: np.ndarray,
    ) -> np.ndarray:
        """Return each pair's AUC along the difference of its two codes."""
        codes, labels = compute_class_codes(self.values, len(self.names)), values[test]
        scores, aucs = projections[test].numpy(force=True) @ codes.T, []
        for first, second in self.pairs:
            differences = scores[..., second] - scores[..., first]
            aucs.append(compute_aucs(differences, labels == second, labels == first, weights))
        return np.stack(aucs, -1)

    def compute_metrics(
        self,
        test_sets: ScoredSets,
        groups: np.ndarray,
        *,
        is_weighted: bool = False,
        residualizers: Sequence[Residualizer] | None = None,
    ) -> MulticlassMetrics:
        return compute_multiclass_metrics(test_sets, self.values, groups, is_weighted=is_weighted)


@dataclass(frozen=True, eq=False)
class ContinuousOutcome(Outcome[RegressionMetrics]):
    """A float64 target. A score is its prediction, in its unit, from features and covariates."""

    predicts_from_covariates = True

    @property
    def strata(self) -> np.ndarray:
        """Bins between quantiles."""
        count = min(_MAX_STRATUM_COUNT, max(1, len(self) // _MIN_STRATUM_SIZE))
        edges = np.quantile(self.values, np.arange(1, count) / count)
        return np.unique(edges.searchsorted(self.values), return_inverse=True)[1]

    def count_minority_groups(self, groups: np.ndarray, rows: np.ndarray | slice = np.s_[:]) -> int:
        """Return half of the groups, as if they were two classes of low and high values."""
        return len(np.unique(groups[rows])) // 2

    def encode_targets(self, values: np.ndarray, train: np.ndarray) -> torch.Tensor:
        """Standardize on all subjects: an affine change, which `fit_score_function` inverts."""
        return torch.from_numpy((values - self.values.mean()) / self._scale)[..., None]

    @property
    def _scale(self) -> float:
        return float(self.values.std()) or 1.0

    def permute_values(self, permutations: np.ndarray, covariates: Covariates) -> np.ndarray:
        """Add the permuted residuals to the covariates' fit (Freedman-Lane)."""
        residuals = _compute_residuals(self.values, Residualizer(covariates, np.ones(len(self))))
        return (self.values - residuals)[:, None] + residuals[permutations]

    def fit_score_function(
        self, projections: torch.Tensor, targets: torch.Tensor, train: np.ndarray
    ) -> QuadraticForm:
        mean, one = float(self.values[train].mean()), projections.new_ones(1)
        return QuadraticForm(0 * one[None], self._scale * one, mean * one[0])

    def fit_calibration(
        self, subjects: np.ndarray, scores: np.ndarray, groups: np.ndarray, matrix: np.ndarray
    ) -> Calibration:
        """Return the bias of a prediction that is shrunk towards the covariates' own.

        The covariates' effects on `scores` would not apply to the final model if a fold lacked a
        level, such as the site that it left out.
        """
        values, matrix = self.values[subjects], matrix[subjects]
        slope = fit_prediction_bias(scores, values, matrix).slope
        effects = np.linalg.pinv(matrix, rtol=1e-7) @ values
        return Calibration(slope, tuple(((1 - slope) * effects).tolist()))

    def compute_statistics(
        self,
        projections: torch.Tensor,
        values: np.ndarray,
        test: np.ndarray,
        residualizer: Residualizer,
        weights: np.ndarray,
    ) -> np.ndarray:
        """Return the correlation of the projections with what the covariates leave of `values`."""
        pair = projections[test][..., 0], residualizer(torch.from_numpy(values))[test]
        fractions = torch.from_numpy(weights / weights.sum())
        centered = (fractions.sqrt() * (x.cpu() - fractions.T @ x.cpu()) for x in pair)
        first, second = (torch.nn.functional.normalize(x, dim=0, eps=1e-100) for x in centered)
        correlations = (first * second).sum(0).numpy()[:, None]
        return np.where(self.count_pairs(values[test]) > 0, correlations, np.nan)

    def count_pairs(self, values: np.ndarray) -> np.ndarray:
        """Return m - 1, which is a correlation's precision; 0 if `values` are constant."""
        return (max(0, len(values) - 1) * (values != values[:1]).any(0))[..., None]

    def compute_metrics(
        self,
        test_sets: ScoredSets,
        groups: np.ndarray,
        *,
        is_weighted: bool = False,
        residualizers: Sequence[Residualizer] | None = None,
    ) -> RegressionMetrics:
        baseline_errors = None
        if residualizers:
            baseline_errors = [
                _compute_residuals(self.values, residualizer)[subjects]
                for (subjects, _), residualizer in zip(test_sets, residualizers, strict=True)
            ]
        return compute_regression_metrics(
            test_sets, self.values, groups, baseline_errors, has_sites=is_weighted
        )


def count_tested_repeats(class_count: int) -> int:
    """Return how many repeats of `class_count` > 2 classes cost as much as ten of two classes."""
    return math.ceil(10 / (class_count - 1))


def _compute_residuals(values: np.ndarray, residualizer: Residualizer) -> np.ndarray:
    return residualizer(torch.from_numpy(values)[:, None])[:, 0].numpy()
