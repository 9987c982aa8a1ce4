"""FQDA: one penalized regression per class, then quadratic discriminant analysis of the two.

On data centered by the whole training set, class k minimizes

    (1 / n_k) sum_i (t_k - <x_i, beta_k>)^2 + lambda J(beta_k),   t_k = -1 or 1.

The penalty path comes from FLDA's tuning. Inner cross-validation chooses the step on it, and its
left-out projections give the class means and covariances, which training projections would bias.
They also give the covariates' effects on the projections' variance, and the score's calibration.
Each function takes p columns of labels, so that permutations are fitted in batches.
"""

import itertools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch

from torchfos.base.chunking import iterate_chunks
from torchfos.estimators.blocks.protocol import Block, BlockFields
from torchfos.estimators.classifier import DualClassifier, DualSolution
from torchfos.estimators.covariate_adjustment import (
    compute_scales,
    fit_log_scales,
    fit_outcome_slopes,
    fit_shared_effects,
)
from torchfos.estimators.penalty_grid import PenaltyGrid
from torchfos.estimators.tuning import TuningResult
from torchfos.stats.covariates import Residualizer
from torchfos.stats.folds import Fold, draw_inner_folds
from torchfos.stats.likelihood_ratio import fit_calibration_slope, fit_likelihood_ratios
from torchfos.stats.metrics import BinaryMetrics
from torchfos.stats.outcome import BinaryOutcome
from torchfos.stats.quadratic_form import QuadraticForm

INNER_FOLD_COUNT = 5
STEP_DISTANCE_COST = 0.15
"""Added to the Brier score's sum over the subjects for each step from FLDA's penalty. FLDA's
criterion is less noisy, so it decides unless the class covariances favor another step."""

MAX_SYSTEM_ELEMENTS = 2**17


class _ColumnFits(NamedTuple):
    """The fits to p columns of labels, at the (p,) chosen `steps`.

    `duals` and `projections` are (p, n, 2), and `effects` and `log_scales` (p, 1 + q, 2).
    `left_out` has the (p, steps, m, 2) projections of the training subjects at every step.
    """

    steps: np.ndarray
    duals: torch.Tensor
    ratios: QuadraticForm
    projections: torch.Tensor
    effects: torch.Tensor
    log_scales: torch.Tensor
    left_out: torch.Tensor


class DualFQDA(DualClassifier[BinaryMetrics]):
    """FQDA. The (n,) group indices `groups` and `seed` determine the inner folds."""

    outcome: BinaryOutcome
    default_permutation_count = 199  # Each permutation needs a refit.
    tested_repeat_count = 1

    def __init__(self, outcome: BinaryOutcome, groups: np.ndarray, seed: int) -> None:
        self.outcome, self._groups, self._seed = outcome, groups, seed
        self._inner_folds: dict[Fold, list[Fold]] = {}

    def solve_fold(self, grid: PenaltyGrid, fold: Fold, tuning: TuningResult) -> DualSolution:
        points, labels = tuning.points[:1].numpy(force=True), self.outcome.values
        fits = self._fit_columns(grid, fold, points, labels[None])
        path_index, flda_steps = int(points[0]) // grid.step_count, points % grid.step_count
        step, is_positive = int(fits.steps[0]), labels[fold.train]
        ratio = fits.ratios[0].multiply(self._estimate_slope(fits.left_out, flda_steps, fold))
        ratio = self.outcome.apply_operating_point(ratio, fits.left_out[0, step], is_positive)
        return DualSolution(
            path_index,
            grid.inverse_penalties[path_index, step].repeat(2, 1),
            fold.residualizer.apply_transpose(fits.duals[0]),
            ratio,
            ratio(fits.projections[0]),
            fits.effects[0],
            fits.log_scales[0] if fold.covariates else None,
        )

    def project_columns(
        self, grid: PenaltyGrid, fold: Fold, tuning: TuningResult, values: np.ndarray
    ) -> torch.Tensor:
        """Return the scores without the calibration and the threshold, which change no AUC."""
        points = tuning.points.numpy(force=True)
        scores = grid.inverse_penalties.new_empty(values.shape)
        order = points.argsort(kind="stable")  # A batch then needs few of the Gram matrices.
        for batch in iterate_chunks(len(order), len(values) ** 2):
            columns = order[batch]
            fits = self._fit_columns(grid, fold, points[columns], values.T[columns])
            scores[:, columns] = fits.ratios(fits.projections)
        return scores[..., None]

    def solve_duals(
        self, kernels: torch.Tensor, counts: np.ndarray, residualizer: Residualizer
    ) -> torch.Tensor:
        centered, labels = residualizer.center_grams(kernels[:1]), self.outcome.values[None]
        duals = solve_classes(centered, kernels.new_ones(1, 1, 1), labels, counts)
        return residualizer.apply_transpose(duals[0, 0])

    def compute_fields(
        self, blocks: Mapping[str, Block], grid: PenaltyGrid, fold: Fold, solution: DualSolution
    ) -> tuple[dict[str, BlockFields], None]:
        fields = {}
        for index, (name, candidate) in enumerate(grid.get_candidates(solution.path_index).items()):
            weights = solution.duals * solution.inverse_penalties[:, index]
            fields[name] = blocks[name].compute_dual_fields(weights, candidate)
        return fields, None

    def project_left_out(
        self, grams: torch.Tensor, inverse_penalties: torch.Tensor, fold: Fold, labels: np.ndarray
    ) -> torch.Tensor:
        """Return the subjects' (p, steps, n, 2) projections when left out; 0 if not in training.

        The arguments are those of `solve_classes`, but `grams` need not be centered.
        """
        projections = grams.new_zeros(*inverse_penalties.shape[:2], len(fold.train), 2)
        for inner in self._get_inner_folds(fold):
            centered, test = inner.residualizer.center_grams(grams), np.flatnonzero(inner.test)
            duals = solve_classes(centered, inverse_penalties, labels, inner.train)
            projections[:, :, test] = _project_duals(centered[:, test], inverse_penalties, duals)
        return projections

    def _get_inner_folds(self, fold: Fold) -> list[Fold]:
        if fold not in self._inner_folds:
            self._inner_folds[fold] = draw_inner_folds(
                self.outcome, self._groups, fold, INNER_FOLD_COUNT, self._seed
            )
        return self._inner_folds[fold]

    def _fit_columns(
        self, grid: PenaltyGrid, fold: Fold, points: np.ndarray, labels: np.ndarray
    ) -> _ColumnFits:
        """Fit the (p, n) `labels` at the best step on the path of each of FLDA's (p,) `points`."""
        path_indices, flda_steps = np.divmod(points, grid.step_count)
        grams, paths = _gather_paths(grid, path_indices)
        left_out = self.project_left_out(grams, paths, fold, labels)
        effects, log_scales = self._fit_covariate_effects(left_out, fold, labels)
        left_out = _adjust_projections(left_out, effects, log_scales, fold)[:, :, fold.train]
        steps, ratios = _select_steps(left_out, labels[:, fold.train], flda_steps)

        chosen = np.arange(len(labels)), steps
        effects, log_scales = effects[chosen], log_scales[chosen]
        centered, inverse_penalties = fold.residualizer.center_grams(grams), paths[chosen][:, None]
        duals = solve_classes(centered, inverse_penalties, labels, fold.train)
        residuals = _project_duals(centered, inverse_penalties, duals)[:, 0]
        projections = _adjust_projections(residuals, effects, log_scales, fold)
        return _ColumnFits(steps, duals[:, 0], ratios, projections, effects, log_scales, left_out)

    def _fit_covariate_effects(
        self, left_out: torch.Tensor, fold: Fold, labels: np.ndarray
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the (p, steps, 1 + q, 2) shared effects and log scales of `left_out`."""
        if not fold.covariates:
            zeros = torch.zeros_like(left_out[:, :, :1])
            return zeros, zeros
        targets = torch.from_numpy(labels)[:, None, :, None].to(left_out)
        # A negative slope is chance, and the likelihood ratio would turn it into an accuracy.
        slopes = fit_outcome_slopes(left_out, targets, fold, self._groups).clamp(min=0)
        residuals = left_out - fold.residualizer(targets) * slopes
        return fit_shared_effects(slopes, targets, fold), fit_log_scales(residuals, fold)

    def _estimate_slope(self, left_out: torch.Tensor, flda_steps: np.ndarray, fold: Fold) -> float:
        """Return the calibration slope of ratios selected and fitted in the inner folds."""
        labels, scores = self.outcome.values[fold.train], left_out.new_zeros(left_out.shape[2])
        for inner in self._get_inner_folds(fold):
            test = inner.test[fold.train]
            steps, ratios = _select_steps(left_out[:, :, ~test], labels[None, ~test], flda_steps)
            scores[test] = ratios[0](left_out[0, int(steps[0]), test])
        return fit_calibration_slope(scores.numpy(force=True), labels)


def _gather_paths(grid: PenaltyGrid, path_indices: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the (g, n, n) Gram matrices of p paths, and their (p, steps, g) inverse penalties.

    An inverse penalty is 0 where the path uses another Gram matrix of that block.
    """
    candidates, paths = grid.candidates[path_indices], grid.inverse_penalties[path_indices]
    grams, inverse_penalties = [], []
    for index, block in enumerate(grid.blocks.values()):
        for candidate in candidates[:, index].unique().tolist():
            grams.append(block.grams[candidate])
            inverse_penalties.append(paths[..., index] * (candidates[:, index, None] == candidate))
    return torch.stack(grams), torch.stack(inverse_penalties, -1)


def _adjust_projections(
    residuals: torch.Tensor, effects: torch.Tensor, log_scales: torch.Tensor, fold: Fold
) -> torch.Tensor:
    if not fold.covariates:
        return residuals
    restored = residuals + fold.residualizer.evaluate_effects(effects)
    return restored / compute_scales(fold.residualizer.matrix, log_scales)


def _select_steps(
    projections: torch.Tensor, labels: np.ndarray, flda_steps: np.ndarray
) -> tuple[np.ndarray, QuadraticForm]:
    """Return the (p,) steps with the lowest balanced Brier score, and their likelihood ratios.

    `projections` is (p, steps, m, 2), and `labels` is (p, m).
    """
    ratios = fit_likelihood_ratios(projections, labels[:, None])
    probabilities = ratios(projections).sigmoid().numpy(force=True)  # (m, p, steps)
    fractions = labels.mean(1, keepdims=True)
    weights = 0.5 / np.where(labels, fractions, 1 - fractions)
    errors = np.einsum("pm,mps->ps", weights, np.square(probabilities - labels.T[..., None]))
    distances = np.abs(np.arange(errors.shape[1]) - flda_steps[:, None])
    steps = (errors + STEP_DISTANCE_COST * distances).argmin(1)
    return steps, ratios[np.arange(len(steps)), steps]


def _project_duals(
    gram_rows: torch.Tensor, inverse_penalties: torch.Tensor, duals: torch.Tensor
) -> torch.Tensor:
    """Return the (p, steps, m, 2) projections of the subjects with (g, m, n) `gram_rows`."""
    products = torch.tensordot(duals, gram_rows, ([2], [2]))  # (p, steps, 2, g, m)
    return (products * inverse_penalties[:, :, None, :, None]).sum(3).mT


def solve_classes(
    grams: torch.Tensor, inverse_penalties: torch.Tensor, labels: np.ndarray, counts: np.ndarray
) -> torch.Tensor:
    """Return the (p, steps, n, 2) duals of both classes' regressions; 0 outside each class.

    The centered `grams` are (g, n, n), `inverse_penalties` (p, steps, g), `labels`
    (p, n), and the subjects' multiplicities `counts` (n,).
    """
    column_count, step_count, _ = inverse_penalties.shape
    duals = grams.new_zeros(column_count, 2, step_count, len(counts))
    class_counts = np.stack([~labels, labels], 1) * counts
    # The inverse penalties are 1 / (n lambda), and a class needs 1 / (n_k lambda).
    all_weights = np.sqrt(class_counts * counts.sum() / class_counts.sum(2, keepdims=True).clip(1))
    for label, class_weights in enumerate(all_weights.transpose(1, 0, 2)):
        # Smaller classes are padded to the largest with rows of weight 0.
        size = np.count_nonzero(class_weights, 1).max()
        rows = (class_weights == 0).argsort(1, kind="stable")[:, :size]
        weights = torch.from_numpy(np.take_along_axis(class_weights, rows, 1)).to(grams)
        solutions = grams.new_empty(column_count, step_count, size)
        for columns, steps in itertools.product(
            iterate_chunks(column_count, step_count * size**2, MAX_SYSTEM_ELEMENTS),
            iterate_chunks(step_count, size**2),
        ):
            solutions[columns, steps] = _solve_weighted_ridge(
                grams, inverse_penalties[columns, steps], rows[columns], weights[columns]
            )
        indices = torch.from_numpy(rows).to(grams.device)[:, None].expand_as(solutions)
        duals[:, label].scatter_(2, indices, solutions if label else -solutions)
    return duals.movedim(1, -1)


def _solve_weighted_ridge(
    grams: torch.Tensor, inverse_penalties: torch.Tensor, rows: np.ndarray, weights: torch.Tensor
) -> torch.Tensor:
    """Return the (p, steps, m) duals W (W K W + I)^-1 W 1 for (p, m) `rows` and `weights` W."""
    indices = torch.from_numpy(rows[:, :, None] * grams.shape[1] + rows[:, None]).to(grams.device)
    submatrices = torch.stack([gram.take(indices) for gram in grams], 1)
    submatrices *= (weights[:, :, None] * weights[:, None])[:, None]
    systems = (inverse_penalties @ submatrices.flatten(2)).unflatten(2, indices.shape[1:])
    systems.diagonal(dim1=2, dim2=3).add_(1)
    factors = torch.linalg.cholesky_ex(systems.mT).L  # LAPACK's layout, which avoids a transpose.
    solutions = torch.linalg.solve_triangular(factors, weights[:, None, :, None], upper=False)
    return (
        torch.linalg.solve_triangular(factors.mT, solutions, upper=True)[..., 0] * weights[:, None]
    )
