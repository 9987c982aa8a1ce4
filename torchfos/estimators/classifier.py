"""The interface of FLDA and FQDA on the n x n dual problem."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch

from torchfos.estimators.blocks.protocol import Block, BlockFields
from torchfos.estimators.objective import ConvergenceInfo
from torchfos.estimators.penalty_grid import PenaltyGrid
from torchfos.estimators.tuning import TuningResult
from torchfos.stats.covariates import Residualizer
from torchfos.stats.folds import Fold
from torchfos.stats.options import DEFAULT_PERMUTATION_COUNT
from torchfos.stats.outcome import Outcome
from torchfos.stats.quadratic_form import QuadraticForm


@dataclass(frozen=True)
class DualSolution:
    """A classifier of k projections, fitted in one fold.

    The (n, k) `duals`, times a block's column of the (k, blocks) `inverse_penalties`, are its
    weights on the raw features. `scores` has a row for every subject, in training or not.
    The (1 + q, k) `shared_effects` are added to the residualized projections, which are then
    divided by the scales of any (1 + q, k) `log_scales`; see `covariate_adjustment`.
    FLDA's projections predict the targets times the orthogonal (k, k) `axes`.
    """

    path_index: int
    inverse_penalties: torch.Tensor
    duals: torch.Tensor
    score_function: QuadraticForm
    scores: torch.Tensor
    shared_effects: torch.Tensor
    log_scales: torch.Tensor | None = None
    axes: torch.Tensor | None = None

    def rotate_to_axes(self, values: torch.Tensor) -> torch.Tensor:
        """Convert (n, k) targets, or duals that were fitted to them, to the solution's axes."""
        return values if self.axes is None else values @ self.axes.to(values)


class DualClassifier[Metrics](Protocol):
    """Fits `outcome`. Its permutation test uses the first `tested_repeat_count` repeats, or all."""

    outcome: Outcome[Metrics]
    default_permutation_count: int = DEFAULT_PERMUTATION_COUNT
    tested_repeat_count: int | None = None

    def solve_fold(self, grid: PenaltyGrid, fold: Fold, tuning: TuningResult) -> DualSolution:
        """Return the solution for `outcome`, which is column 0 of `tuning`."""

    def project_columns(
        self, grid: PenaltyGrid, fold: Fold, tuning: TuningResult, values: np.ndarray
    ) -> torch.Tensor:
        """Return (n, p, k) inputs of `Outcome.compute_statistics` for (n, p) outcome `values`."""

    def solve_duals(
        self, kernels: torch.Tensor, counts: np.ndarray, residualizer: Residualizer
    ) -> torch.Tensor:
        """Return (n, k) duals for (k, n, n) `kernels`, with subject multiplicities `counts`."""

    def compute_fields(
        self, blocks: Mapping[str, Block], grid: PenaltyGrid, fold: Fold, solution: DualSolution
    ) -> tuple[dict[str, BlockFields], ConvergenceInfo | None]:
        """Return each block's fields, and the convergence of the primal solver if one is used."""
