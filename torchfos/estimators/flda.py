"""FLDA: penalized regression of the outcome's k targets, at one penalty."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch

from torchfos.estimators.blocks.protocol import Block, BlockFields
from torchfos.estimators.classifier import DualClassifier, DualSolution
from torchfos.estimators.covariate_adjustment import fit_outcome_slopes, fit_shared_effects
from torchfos.estimators.objective import ConvergenceInfo, FLDAObjective
from torchfos.estimators.penalty_grid import PenaltyGrid
from torchfos.estimators.tuning import TuningResult, compute_projections
from torchfos.stats.covariates import Residualizer
from torchfos.stats.folds import Fold
from torchfos.stats.outcome import Outcome

_MAX_GAIN = 1.5


def _fit_gain(left_out: torch.Tensor, targets: torch.Tensor) -> float:
    """Return the slope, from 1 to `_MAX_GAIN`, of (m, 1) `targets` on their left-out predictions.

    With more features than subjects, even the weakest penalty leaves predictions too small.
    """
    slope = (left_out * targets).sum() / left_out.square().sum()
    return float(slope.nan_to_num(1.0).clamp(1, _MAX_GAIN))


class DualFLDA[Metrics](DualClassifier[Metrics]):
    """FLDA. The (n,) group indices `groups` default to one group per subject."""

    def __init__(self, outcome: Outcome[Metrics], groups: np.ndarray | None = None) -> None:
        self.outcome, self.tested_repeat_count = outcome, outcome.tested_repeat_count
        self._groups = np.arange(len(outcome)) if groups is None else groups

    def solve_fold(self, grid: PenaltyGrid, fold: Fold, tuning: TuningResult) -> DualSolution:
        path_index, step_index = divmod(int(tuning.points[0]), grid.step_count)
        outcome, left_out = self.outcome, tuning.left_out_projections
        axes = outcome.fit_axes(left_out, tuning.targets, fold.train)
        duals, left_out, targets = tuning.duals[0] @ axes, left_out @ axes, tuning.targets @ axes
        inverse_penalties = grid.inverse_penalties[path_index, step_index].repeat(duals.shape[1], 1)
        if outcome.predicts_from_covariates:
            slopes = torch.ones_like(axes)
        else:
            slopes = fit_outcome_slopes(left_out, targets, fold, self._groups)
        effects = fit_shared_effects(slopes, targets, fold)
        offsets = fold.residualizer.evaluate_effects(effects)
        function = outcome.fit_score_function(left_out + offsets, targets, fold.train)
        if outcome.predicts_from_covariates and 0 < step_index == grid.step_count - 1:
            gain = _fit_gain(left_out[fold.train], fold.residualizer(targets)[fold.train])
            function = replace(function, linear=gain * function.linear)
            effects, offsets = effects / gain, offsets / gain
        projections = compute_projections(grid, tuning.points[:1], duals[None])[:, 0]
        scores = function(fold.residualizer(projections) + offsets)
        return DualSolution(
            path_index, inverse_penalties, duals, function, scores, effects, axes=axes
        )

    def project_columns(
        self, grid: PenaltyGrid, fold: Fold, tuning: TuningResult, values: np.ndarray
    ) -> torch.Tensor:
        projections = compute_projections(grid, tuning.points, tuning.duals)
        return fold.residualizer(projections.flatten(1)).view_as(projections)

    def solve_duals(
        self, kernels: torch.Tensor, counts: np.ndarray, residualizer: Residualizer
    ) -> torch.Tensor:
        rows = np.flatnonzero(counts)
        weights = torch.from_numpy(np.sqrt(counts))[rows, None].to(kernels)
        system = kernels[0, rows[:, None], rows].mul_(weights).mul_(weights.T)
        system.diagonal().add_(1)
        targets = self.outcome.encode_targets(self.outcome.values, counts > 0).to(kernels)
        basis = residualizer.basis[rows].to(kernels)
        right_sides = torch.cat([weights * targets[rows], basis], 1)
        solutions = torch.cholesky_solve(right_sides, torch.linalg.cholesky(system))
        unconstrained, corrections = solutions.tensor_split([targets.shape[1]], 1)
        multipliers = torch.linalg.solve(basis.T @ corrections, basis.T @ unconstrained)
        duals = torch.zeros_like(targets)
        duals[rows] = weights * (unconstrained - corrections @ multipliers)
        return duals

    def compute_fields(
        self, blocks: Mapping[str, Block], grid: PenaltyGrid, fold: Fold, solution: DualSolution
    ) -> tuple[dict[str, BlockFields], ConvergenceInfo]:
        """Minimize the primal objective for each target, and report the worst convergence."""
        candidates = grid.get_candidates(solution.path_index).items()
        terms = [blocks[name].build_term(grid.blocks[name].grams[i], i) for name, i in candidates]
        penalties = (1 / (grid.training_size * solution.inverse_penalties[0])).tolist()
        basis, train = fold.residualizer.basis, torch.from_numpy(fold.train)
        targets = self.outcome.encode_targets(self.outcome.values, fold.train).to(grid.device)
        targets = solution.rotate_to_axes(targets)
        objectives = [FLDAObjective(terms, penalties, y, basis, train) for y in targets.unbind(1)]
        results = [objective.minimize() for objective in objectives]
        fields = {}
        for index, (name, candidate) in enumerate(candidates):
            variables = torch.stack([objective.variables[index] for objective in objectives], 1)
            fields[name] = blocks[name].compute_primal_fields(variables.detach().cpu(), candidate)
        return fields, max(results, key=lambda result: result.residual)
