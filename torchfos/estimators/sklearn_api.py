"""FLDA, FQDA and functional regression on one map, as scikit-learn estimators."""

from typing import ClassVar, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_is_fitted, column_or_1d, validate_data

from torchfos.base.arrays import Array
from torchfos.base.errors import InputError
from torchfos.estimators.blocks.map_block import MapBlock
from torchfos.estimators.blocks.protocol import Block
from torchfos.estimators.blocks.tabular_block import TabularBlock
from torchfos.estimators.final_fit import FinalFit, build_classifier, fit_final_model
from torchfos.estimators.options import ClassifierKind
from torchfos.estimators.penalty_grid import PenaltyGrid, compute_gram_matrices
from torchfos.estimators.tuning import tune_penalties
from torchfos.mesh.converters import convert_mesh
from torchfos.mesh.surface import Surface
from torchfos.stats.covariates import Covariates
from torchfos.stats.design import Design
from torchfos.stats.folds import build_training_fold
from torchfos.stats.metrics import classify_scores
from torchfos.stats.outcome import BinaryOutcome, ContinuousOutcome, MulticlassOutcome, Outcome


class _MapEstimator(BaseEstimator):
    _kind: ClassVar[ClassifierKind] = "flda"

    def __init__(
        self,
        surface: Surface | None = None,
        penalty: float | None = None,
        epsilon: float | None = None,
        mask: Array | None = None,
    ) -> None:
        self.surface = surface
        self.penalty = penalty
        self.epsilon = epsilon
        self.mask = mask

    def fit(self, X: Array, y: Array, groups: Array | None = None) -> Self:
        """Fit to (n, s) maps and (n,) outcomes. Tuning leaves each of `groups` out whole."""
        values = self._validate_maps(X, reset=True)
        if y is None:
            raise InputError("this estimator requires y to be passed, but the target y is None")
        column = column_or_1d(_to_cpu(y), warn=True)
        column = check_array(column, dtype=None, ensure_2d=False, input_name="y")
        row_count = len(column)
        groups = Design(None if groups is None else _to_cpu(groups)).encode_groups(row_count)
        if len(groups) != row_count:
            raise InputError(f"there are {len(groups)} values of groups for {row_count} labels")
        outcome, blocks = self._build_outcome(column, groups), {"X": self._build_block(values)}
        penalties = {} if self.penalty is None else {"X": self.penalty}
        fold = build_training_fold(np.ones(row_count, bool), Covariates())
        grid = PenaltyGrid(compute_gram_matrices(blocks, row_count), penalties, fold)
        targets = outcome.encode_targets(outcome.values[:, None], fold.train)
        (tuning,) = tune_penalties(grid, [fold], groups, targets, "Tuning")
        classifier = build_classifier(self._kind, outcome, groups, seed=0)
        solution = classifier.solve_fold(grid, fold, tuning)
        fit = fit_final_model(classifier, blocks, grid, fold, solution)
        self._function, self.epsilon_ = fit.decision_function, fit.epsilons.get("X")
        self._set_fitted_attributes(fit)
        return self

    def _validate_maps(self, X: Array, reset: bool) -> np.ndarray:
        # Values outside the mask may be NaN; those inside are checked where they are used.
        return validate_data(
            self,
            _to_cpu(X),
            reset=reset,
            dtype=[np.float64, np.float32],
            ensure_all_finite=self.surface is None,
        )

    def _build_block(self, values: np.ndarray) -> Block:
        if self.surface is not None:
            return MapBlock(convert_mesh(self.surface), values, self.mask, self.epsilon)
        if self.mask is not None or self.epsilon is not None:
            raise InputError("`mask` and `epsilon` need a `surface`")
        return TabularBlock(values)

    def _build_outcome(self, y: np.ndarray, groups: np.ndarray) -> Outcome:
        raise NotImplementedError

    def _set_fitted_attributes(self, fit: FinalFit) -> None:
        block, form = self._function.blocks["X"], self._function.score_function
        linear, constant = form.linear, form.constant
        if self._has_unscaled_scores():
            linear, constant = torch.ones_like(linear), (constant / linear[0]).nan_to_num()
        self._linear, self._constant = linear.numpy(), constant.numpy()
        self.direction_ = block.direction.squeeze(0).numpy()
        self.coef_ = (linear @ block.coef).numpy()
        self.intercept_ = (constant - linear @ self._function.effects[0]).numpy()[()]
        self.penalty_ = fit.penalties["X"][0]
        self.residual_ = fit.convergence and fit.convergence.residual

    def _has_unscaled_scores(self) -> bool:
        return False

    def _compute_scores(self, X: Array) -> np.ndarray:
        check_is_fitted(self)
        features = {"X": self._validate_maps(X, reset=False)}
        if self._kind == "fqda":
            return self._function.compute_scores(features).numpy()
        return (
            self._function.compute_projections(features).numpy() @ self._linear.T + self._constant
        )


class _MapClassifier(ClassifierMixin, _MapEstimator):
    _min_groups_per_class: ClassVar[int]

    def decision_function(self, X: Array) -> np.ndarray:
        """Return the (m,) scores of (m, s) maps, where one above 0 predicts `classes_[1]`.

        More than two classes give (m, classes) scores, of which the highest is predicted.
        """
        return self._compute_scores(X)

    def predict(self, X: Array) -> np.ndarray:
        """Return the (m,) predicted labels of (m, s) maps."""
        indices = classify_scores(self.decision_function(X))
        return self.classes_[indices]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = self._kind == "flda"
        return tags

    def _build_outcome(self, y: np.ndarray, groups: np.ndarray) -> Outcome:
        check_classification_targets(y)
        self.classes_, indices = np.unique(y, return_inverse=True)
        if len(names := tuple(map(str, self.classes_))) < 2:
            raise InputError("y has one class, and must contain at least two classes")
        if len(names) > 2 and self._kind == "fqda":
            raise InputError(f"Only binary classification is supported. y has {len(names)} classes")
        outcome = MulticlassOutcome(indices, names) if len(names) > 2 else BinaryOutcome(indices)
        if outcome.count_minority_groups(groups) < (minimum := self._min_groups_per_class):
            raise InputError(f"each class needs at least {minimum} unrelated subjects")
        return outcome

    def _has_unscaled_scores(self) -> bool:
        return len(self.classes_) == 2


def _to_cpu(values: Array) -> Array:
    return values.detach().cpu().numpy() if isinstance(values, torch.Tensor) else values


class FLDA(_MapClassifier):
    """Functional linear discriminant analysis of maps on a surface.

    The direction minimizes (1/n) sum_i (y_i - <x_i, beta>)^2 + penalty J(beta) for centered maps,
    where y_i is -n/n1 or n/n2 and J(beta) = |Laplacian beta|^2 + epsilon |beta|^2.

    Parameters
    ----------
    surface : Surface, optional
        Without one, the columns are any features, standardized, under a ridge penalty.
    penalty, epsilon : float, optional
        Above 0, and not rescaled. One that is None is tuned by leave-one-out error.
    mask : (s,) boolean array, optional
        Vertices to use. Values elsewhere may be NaN.

    Attributes
    ----------
    direction_ : (s,) array
        Vertex values of beta; 0 outside the mask.
    coef_ : (s,) array
    intercept_ : float
        The score is `X @ coef_ + intercept_`. The intercept includes the mean and the threshold.
    penalty_, epsilon_ : float
    residual_ : float
        Relative residual of the conjugate gradients that minimized the objective.
    classes_ : array

    Notes
    -----
    With K > 2 classes, y is replaced by K - 1 optimal scores. `direction_` is then (K - 1, s), with
    a row per discriminant axis, and the K scores are `X @ coef_.T + intercept_`.

    Examples
    --------
    >>> surface = Surface([[0, 0, 0], [1, 0, 0], [0, 1, 0]], [[0, 1, 2]])
    >>> maps = [[2.5, 2.4, 2.6], [2.6, 2.5, 2.4], [2.0, 2.1, 2.2], [2.1, 1.9, 2.0]]
    >>> FLDA(surface).fit(maps, ["CN", "CN", "AD", "AD"]).predict([[2.0, 2.0, 2.0]]).tolist()
    ['AD']
    """

    _min_groups_per_class = 2


class FunctionalRegressor(RegressorMixin, _MapEstimator):
    """Regression of a continuous target on maps on a surface.

    The direction minimizes (1/n) sum_i (y_i - intercept - <x_i, beta>)^2 + penalty J(beta). The
    parameters, and J, are those of `FLDA`.

    Attributes
    ----------
    direction_ : (s,) array
        Vertex values of beta; 0 outside the mask.
    coef_ : (s,) array
    intercept_ : float
        The prediction is `X @ coef_ + intercept_`.
    penalty_, epsilon_, residual_ : float

    Examples
    --------
    >>> surface = Surface([[0, 0, 0], [1, 0, 0], [0, 1, 0]], [[0, 1, 2]])
    >>> maps = [[2.8, 2.8, 2.8], [2.6, 2.6, 2.6], [2.4, 2.4, 2.4], [2.2, 2.2, 2.2]]
    >>> FunctionalRegressor(surface).fit(maps, [20, 40, 60, 80]).predict([[2.5] * 3]).round()
    array([50.])
    """

    def predict(self, X: Array) -> np.ndarray:
        """Return the (m,) predictions of (m, s) maps."""
        return self._compute_scores(X)

    def _build_outcome(self, y: np.ndarray, groups: np.ndarray) -> Outcome:
        if (group_count := groups.max() + 1) < 3:
            raise InputError(f"a fit needs 3 unrelated subjects, not {group_count} sample(s)")
        return ContinuousOutcome(y.astype(np.float64))

    def _set_fitted_attributes(self, fit: FinalFit) -> None:
        super()._set_fitted_attributes(fit)
        self.direction_ = self.direction_ * self._linear  # From the standardized target to y.


class FQDA(_MapClassifier):
    """Functional quadratic discriminant analysis, for classes whose covariances differ.

    Each class has its own direction, and the score is the log likelihood ratio of the two
    projections. The parameters are those of `FLDA`; the classes share one penalty.

    Attributes
    ----------
    directions_, coef_ : (2, s) arrays
        For `classes_[0]` and `classes_[1]`: beta, and the functional that projects a map on it.
    penalties_ : (2,) tuple
        That penalty, for each class.
    epsilon_ : float
    classes_ : (2,) array
    """

    _kind = "fqda"
    _min_groups_per_class = 3

    def _set_fitted_attributes(self, fit: FinalFit) -> None:
        block = self._function.blocks["X"]
        self.directions_, self.coef_ = block.direction.numpy(), block.coef.numpy()
        self.penalties_ = fit.penalties["X"]
