"""Tuning by leave-group-out error, for all folds and permutations from one inverse per grid point.

Let A be (K + I)^-1 with the intercept and covariates projected out, so that Ay are both the dual
weights and the residuals. Without a set V of subjects it becomes the Schur complement

    A - A[:, V] A[V, V]^-1 A[V, :],

which does not depend on V's targets or features. Applied once, this gives an outer fold. Applied
again, it gives the residuals of an inner group g that is left out, A[g, g]^-1 (Ay)[g].
"""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from operator import methodcaller

import numpy as np
import torch

from torchfos.base.chunking import iterate_chunks
from torchfos.base.errors import InputError
from torchfos.base.parallel import parallel_map
from torchfos.base.progress import track_progress
from torchfos.estimators.leave_group_out import LeaveGroupOutResiduals, build_null_projectors
from torchfos.estimators.penalty_grid import PenaltyGrid
from torchfos.stats.covariates import Residualizer
from torchfos.stats.folds import Fold

MAX_BATCH_ELEMENTS, MAX_GPU_BATCH_ELEMENTS = 2**19, 2**26
MAX_FLOAT64_SUBJECT_COUNT = 30
"""Above it, permuted targets are multiplied in float32, by matrices that were found in float64,
unless a permutation repeats the outcome: it must then tie with it."""


@dataclass(frozen=True)
class TuningResult:
    """One fold's best grid point for each of p columns of k targets.

    Attributes
    ----------
    points : (p,) int64 tensor
        path index x step count + step index.
    duals : (p, n, k) tensor
        Ay at that point; 0 outside the training set.
    errors : (points,) tensor
        Column 0's mean squared leave-group-out residual at every point, summed over the targets.
    left_out_projections : (n, k) tensor
        Column 0's leave-group-out predictions, less those of the intercept and covariates.
    targets : (n, k) tensor
        Column 0's targets.
    """

    points: torch.Tensor
    duals: torch.Tensor
    errors: torch.Tensor
    left_out_projections: torch.Tensor
    targets: torch.Tensor


def tune_penalties(
    grid: PenaltyGrid,
    folds: list[Fold],
    groups: np.ndarray,
    targets: torch.Tensor,
    task: str,
    untested_folds: Collection[Fold] = (),
) -> list[TuningResult]:
    """Tune in each fold's training set for (n, p, k) `targets`; the k targets share a point.

    Those of `folds` that are among `untested_folds` are tuned for column 0 alone.
    """
    arguments = folds, groups, task, untested_folds
    with suppress(torch.OutOfMemoryError):  # The CPU usually has more memory.
        if grid.tuning_device != grid.device:
            results = _search_grid(grid.to(grid.tuning_device), targets, *arguments)
            return [TuningResult(*(x.to(grid.device) for x in vars(r).values())) for r in results]
    return _search_grid(grid, targets, *arguments)


def _search_grid(
    grid: PenaltyGrid,
    targets: torch.Tensor,
    folds: list[Fold],
    groups: np.ndarray,
    task: str,
    untested_folds: Collection[Fold],
) -> list[TuningResult]:
    targets = targets.to(grid.device)
    subject_count, point_count = len(targets), len(grid.paths) * grid.step_count
    basis = Residualizer(folds[0].covariates, np.ones(subject_count)).basis.to(targets)
    column_sets = [targets[:, :1]]
    if targets.shape[1] > 1:
        repeats_outcome = (targets[:, 1:] == targets[:, :1]).all((0, 2)).any()
        may_tie = subject_count <= MAX_FLOAT64_SUBJECT_COUNT or repeats_outcome
        column_sets.append(targets[:, 1:].to(targets.dtype if may_tie else torch.float32))
    searches = [
        _FoldSearch(fold, basis, groups, column_sets[: 1 if fold in untested_folds else 2])
        for fold in folds
    ]
    point_size = max(subject_count**2, targets.numel())
    batch_size = MAX_GPU_BATCH_ELEMENTS if targets.is_cuda else MAX_BATCH_ELEMENTS
    batches = list(iterate_chunks(point_count, point_size, batch_size))
    for points in track_progress(batches, task, len(batches)):
        inverses, is_indefinite = _compute_projected_inverses(_build_systems(grid, points), basis)
        duals = [inverses.to(columns.dtype) @ columns.flatten(1) for columns in column_sets]
        evaluate = methodcaller("evaluate_points", points.start, inverses, duals, is_indefinite)
        if inverses.is_cpu:
            parallel_map(evaluate, searches)
        else:
            for search in searches:
                evaluate(search)
    return [search.build_result() for search in searches]


def _build_systems(grid: PenaltyGrid, points: slice) -> torch.Tensor:
    indices = (divmod(point, grid.step_count) for point in range(points.start, points.stop))
    kernels = [grid.build_kernels(i, grid.inverse_penalties[i, j, None]) for i, j in indices]
    systems = torch.cat(kernels)
    systems.diagonal(dim1=1, dim2=2).add_(1)
    return systems


def _build_identity(size: int, like: torch.Tensor) -> torch.Tensor:
    return torch.eye(size, dtype=like.dtype, device=like.device)


def _compute_projected_inverses(
    systems: torch.Tensor, basis: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return A for each (n, n) system, and whether rounding has made the system indefinite."""
    factors, status = torch.linalg.cholesky_ex(systems)
    if (is_indefinite := status > 0).any():
        factors[is_indefinite] = _build_identity(len(basis), basis)
    inverses = torch.cholesky_inverse(factors).mT.contiguous()
    products = inverses @ basis
    inverses.baddbmm_(products, torch.linalg.solve(basis.T @ products, products.mT), alpha=-1)
    return inverses, is_indefinite


class _ColumnSearch:
    """The best point so far for each of p columns of k `targets`, and its (p, t, k) duals."""

    def __init__(self, targets: torch.Tensor, training_size: int) -> None:
        _, column_count, target_count = targets.shape
        self.min_errors = targets.new_full((column_count,), torch.inf)
        self.points = torch.zeros_like(self.min_errors, dtype=torch.int64)
        self.duals = targets.new_zeros(column_count, training_size, target_count)

    def update_best(self, first_point: int, errors: torch.Tensor, duals: torch.Tensor) -> None:
        """Consider b points with (b, p) `errors` and (b, t, p, k) `duals`."""
        min_errors, best = errors.nan_to_num(torch.inf, torch.inf).min(0)
        improved = (min_errors < self.min_errors).nonzero()[:, 0]
        if len(improved):
            self.min_errors[improved] = min_errors[improved]
            self.points[improved] = first_point + best[improved]
            self.duals[improved] = duals[best[improved], :, improved]


class _FoldSearch:
    """The search in one fold, for column 0 and, as a second of `column_sets`, for the others."""

    def __init__(
        self, fold: Fold, basis: torch.Tensor, groups: np.ndarray, column_sets: list[torch.Tensor]
    ) -> None:
        self.fold, self.targets = fold, column_sets[0][:, 0]
        self.leave_groups_out = LeaveGroupOutResiduals(fold, groups, basis.device)
        self.train = self.leave_groups_out.rows
        self.held_out = torch.as_tensor(np.flatnonzero(~fold.train), device=basis.device)
        self.null_projector = build_null_projectors(basis[self.held_out])
        self.searches = [_ColumnSearch(columns, len(self.train)) for columns in column_sets]
        self.errors: list[torch.Tensor] = []
        self.residuals: list[torch.Tensor] = []

    def evaluate_points(
        self,
        first_point: int,
        inverses: torch.Tensor,
        dual_sets: list[torch.Tensor],
        is_indefinite: torch.Tensor,
    ) -> None:
        """Evaluate b points, given their (b, n, n) A and each column set's (b, n, p k) Ay."""
        rows = inverses.index_select(1, self.held_out)
        held_out_block = rows.index_select(2, self.held_out) + self.null_projector
        factors, status = torch.linalg.cholesky_ex(held_out_block)
        # Products with the inverse factor take half the time of triangular solves.
        identity = _build_identity(len(self.held_out), factors)
        whitening = torch.linalg.solve_triangular(factors, identity, upper=False)
        updates = rows.mT.index_select(1, self.train) @ whitening.mT
        blocks = self.leave_groups_out.invert_blocks(inverses, updates)
        for search, all_duals in zip(self.searches, dual_sets, strict=False):
            duals = all_duals.index_select(1, self.train)
            whitened = whitening.to(duals.dtype) @ all_duals.index_select(1, self.held_out)
            duals.baddbmm_(updates.to(duals.dtype), whitened, alpha=-1)
            residuals = self.leave_groups_out.compute_residuals(blocks, duals)
            shape = len(search.points), self.targets.shape[1]
            if is_first := search is self.searches[0]:
                self.residuals.append(residuals.clone())
            errors = residuals.square_().sum(1).unflatten(1, shape).sum(2)
            errors.masked_fill_((is_indefinite | (status > 0))[:, None], torch.inf)
            if is_first:
                self.errors.append(errors[:, 0])
            search.update_best(first_point, errors, duals.unflatten(2, shape))

    def build_result(self) -> TuningResult:
        if not all(search.min_errors.isfinite().all() for search in self.searches):
            raise InputError(
                "a penalty is too small for these data; increase it or let it be tuned"
            )
        points, targets = torch.cat([search.points for search in self.searches]), self.targets
        duals = targets.new_zeros(len(points), *targets.shape)
        duals[:, self.train] = torch.cat([search.duals for search in self.searches])
        # A left-out prediction includes its training set's intercept, which is biased against the
        # target left out. Subtracting the residual from that of the covariates alone removes it.
        residualizer, left_out = self.fold.residualizer, torch.zeros_like(targets)
        blocks = self.leave_groups_out.invert_blocks(
            _build_identity(len(targets), targets)[None],
            residualizer.basis.to(targets)[None, self.train],
        )
        baseline_duals = residualizer(targets)[None, self.train]
        baseline_residuals = self.leave_groups_out.compute_residuals(blocks, baseline_duals)[0]
        left_out[self.train] = baseline_residuals - torch.cat(self.residuals)[points[0]]
        return TuningResult(
            points, duals, torch.cat(self.errors) / len(self.train), left_out, targets
        )


def compute_projections(
    grid: PenaltyGrid, points: torch.Tensor, duals: torch.Tensor
) -> torch.Tensor:
    """Return the (n, p, k) products K w, for p grid `points` and their (p, n, k) `duals`."""
    inverse_penalties = grid.inverse_penalties.flatten(0, 1)[points, :, None, None]
    weights, candidates = duals.mT, grid.candidates[points // grid.step_count]
    products = weights.new_zeros(weights.shape)
    for index, block in enumerate(grid.blocks.values()):
        for candidate, gram in enumerate(block.grams):
            columns = candidates[:, index] == candidate
            products[columns] += inverse_penalties[columns, index] * weights[columns] @ gram
    return products.permute(2, 0, 1)
