"""One subject's decisions during an optimization: line search, accuracy and stopping.

Gradients come from a cheap integration. A probe with finer steps measures its error, which is then
added to the deformed points as a constant (defect correction). Only when that defect nears the
remaining distance does the gradients' own level of accuracy increase.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from torchfos.lddmm.data_terms.landmarks import DataTerm, Stage
from torchfos.lddmm.objective import (
    FINEST_LEVEL,
    MAX_SMOOTH_LEVEL,
    SMOOTH_VERIFICATION_LEVEL,
    VERIFICATION_LEVEL,
)
from torchfos.lddmm.optimizer import (
    SUFFICIENT_DECREASE,
    BatchOptimizer,
    Controller,
    Evaluation,
    Operation,
    Request,
)
from torchfos.lddmm.options import StoppingCriteria

# The default rule stops once this fraction of the initial distance remains and progress has slowed.
_RESIDUAL_FRACTION = 0.033
# A distance of this many RMS radii is rounding error in a file, and needs no optimization.
_NEGLIGIBLE_DISTANCE = 1e-4
# Its limit in widest widths, as the radius of distant parts says nothing of their size.
_MAX_NEGLIGIBLE_DISTANCE = 1e-3
_WINDOW = 3
_MAX_BACKTRACK_COUNT = 8
_PROBE_INTERVAL = 6
# The largest defect, and the largest error that needs no correction, in residuals.
_MAX_DEFECT, _MAX_ERROR = 1.0, 0.25
# The error of a single step, in widest widths, above which vertices may cross one another.
_MAX_SMOOTH_DEFECT = 0.01
# In a multiscale optimization: the relative decreases that end a stage, and the integration error
# that is allowed as a fraction of the stage's width.
_COARSE_DECREASE, _FINE_DECREASE = 0.15, 0.04
_INTEGRATION_TOLERANCE = 0.08
# A warm start skips the stages that are wider than this many times its distance.
_WARM_START_WIDTH_RATIO = 6


@dataclass(frozen=True, eq=False)
class OptimizationResult:
    """The (s, 3) momenta, and the points and scalars of their verification."""

    momenta: torch.Tensor
    deformed: torch.Tensor
    initial_evaluation: Evaluation
    final_evaluation: Evaluation
    verification: Evaluation
    iterations: int
    is_converged: bool


class _SubjectController:
    """The line search of subject `index` of a batch."""

    def __init__(
        self, batch: BatchOptimizer, index: int, data_term: DataTerm, stopping: StoppingCriteria
    ) -> None:
        self._batch, self._index = batch, index
        self._data_term, self._stopping = data_term, stopping
        self._initial = self._current = batch.initial_evaluations[index]
        self._level = self._iterations = 0
        self._decreases: list[float] = []

    @property
    def _is_at_iteration_limit(self) -> bool:
        return self._iterations >= self._stopping.max_iterations

    @property
    def _recent_decrease(self) -> float:
        return sum(self._decreases[-_WINDOW:]) if len(self._decreases) >= _WINDOW else math.inf

    def _evaluate_gradient(self, operation: Operation = Operation.EVALUATE) -> Controller[None]:
        self._iterations += 1
        self._current = yield Request(operation, self._level, self._data_term)

    def _probe_level(self, level: int) -> Controller[Evaluation]:
        return (yield Request(Operation.PROBE, level, self._data_term))

    def _take_step(self) -> Controller[bool]:
        """Take one step that decreases the objective enough, if backtracking finds one."""
        factor = 0.0
        for _ in range(_MAX_BACKTRACK_COUNT):
            self._iterations += 1
            trial = yield Request(Operation.STEP, self._level, self._data_term, factor)
            increase, slope = trial.value - self._current.value, trial.slope
            if trial.is_accepted:
                self._current = trial
                self._decreases.append(-increase)
            if not slope < -1e-6 * self._current.value:  # Below the resolution of float32.
                return False
            if trial.is_accepted:
                return True
            # To the minimum of the interpolating parabola, but at least a tenth.
            is_convex = increase > SUFFICIENT_DECREASE * slope
            factor = max(0.1, slope / (2 * (slope - increase))) if is_convex else 0.1
        return False

    def _start_from(
        self, momenta: torch.Tensor, get_tolerance: Callable[[Evaluation], float]
    ) -> Controller[None]:
        """Move to `momenta` if they beat zero, at the first level that is accurate enough."""
        self._batch.momenta[self._index] = momenta
        yield from self._evaluate_gradient()
        while self._level < FINEST_LEVEL:
            probe = yield from self._probe_level(self._level + 1)
            if probe.error <= get_tolerance(self._current):
                break
            self._level += 1
            yield from self._evaluate_gradient()
        if not self._current.value < self._initial.value:
            self._batch.momenta[self._index], self._level = 0, 0
            yield from self._evaluate_gradient()

    def _verify_momenta(self, is_converged: bool) -> Controller[OptimizationResult]:
        is_smooth = is_converged and self._level <= MAX_SMOOTH_LEVEL
        level = SMOOTH_VERIFICATION_LEVEL if is_smooth else VERIFICATION_LEVEL
        verification = yield from self._probe_level(level)
        if is_smooth and not verification.defect < _MAX_SMOOTH_DEFECT:
            verification = yield from self._probe_level(VERIFICATION_LEVEL)
        return OptimizationResult(
            self._batch.momenta[self._index].clone(),
            self._batch.probes[self._index].clone(),
            self._initial,
            self._current,
            verification,
            self._iterations,
            is_converged,
        )


class LandmarkController(_SubjectController):
    """Optimization of a data term that can fall to zero."""

    def run(self, start: torch.Tensor | None, radius: float) -> Controller[OptimizationResult]:
        """Optimize from zero or the (s, 3) momenta `start`, on a template of this RMS `radius`."""
        self._negligible_distance = min(_NEGLIGIBLE_DISTANCE * radius, _MAX_NEGLIGIBLE_DISTANCE)
        if start is not None:
            yield from self._start_from(start, lambda evaluation: evaluation.residual / 2.5)
        results: list[OptimizationResult] = []
        while True:
            is_stalled = not (yield from self._run_descent())
            results.append((yield from self._verify_momenta(is_stalled or self._has_converged())))
            verification = results[-1].verification
            if self._is_verified(verification, is_stalled):
                return results[-1]
            if self._is_at_iteration_limit or self._level == FINEST_LEVEL:
                # Where points nearly collide, an integration may diverge though an earlier did not.
                best = min(
                    results, key=lambda x: (math.isnan(x.verification.value), x.verification.value)
                )
                return dataclasses.replace(best, iterations=self._iterations)
            yield from self._correct_defect(verification, refine=True)
            self._decreases.clear()

    def _run_descent(self) -> Controller[bool]:
        """Step until convergence or the iteration limit; return False if the line search fails."""
        probe_threshold, step_count = self._current.residual / 2, 0
        while not (self._has_converged() or self._is_at_iteration_limit):
            if not (yield from self._take_step()):
                return False
            step_count += 1
            residual = self._current.residual
            is_due = residual < probe_threshold or step_count >= 2 * _PROBE_INTERVAL
            if is_due and self._level < FINEST_LEVEL and not self._has_converged():
                probe = yield from self._probe_level(self._level + 2)
                refine = not probe.defect < _MAX_DEFECT * residual
                if refine or probe.error > _MAX_ERROR * residual:
                    yield from self._correct_defect(probe, refine=refine)
                reduction = 3 if probe.defect < residual / 10 else 1.8
                probe_threshold, step_count = self._current.residual / reduction, 0
        return True

    def _correct_defect(self, probe: Evaluation, *, refine: bool) -> Controller[None]:
        """Take the defect from `probe` unless that diverged, at the next level if `refine`."""
        self._level += refine
        is_usable = probe.value < self._initial.value
        yield from self._evaluate_gradient(Operation.CORRECT if is_usable else Operation.EVALUATE)

    def _has_converged(self) -> bool:
        current, initial, decrease = self._current, self._initial, self._recent_decrease
        if self._stopping.tolerance is not None:
            return current.residual <= self._stopping.tolerance or decrease < 1e-5 * current.value
        is_close = current.residual <= _RESIDUAL_FRACTION * initial.residual
        return (
            current.residual <= self._negligible_distance
            or (is_close and decrease < 2e-3 * initial.value)
            # The kernel or the regularization keeps the distance higher.
            or decrease < min(0.02 * current.value, 2e-4 * initial.value)
            or decrease < 1e-3 * current.value
        )

    def _is_verified(self, verification: Evaluation, is_stalled: bool) -> bool:
        """Return whether the verification confirms the evaluation at the current level."""
        residual, tolerance = self._current.residual, self._stopping.tolerance
        if verification.residual <= (self._negligible_distance if tolerance is None else tolerance):
            return True
        if is_stalled and self._level < FINEST_LEVEL - 2:  # The cutoff is a discontinuity.
            return False
        return residual > (tolerance or 0) and verification.error < residual / 2


class MultiscaleController(_SubjectController):
    """Optimization through data terms of finer and finer scale, with one L-BFGS history.

    Such a data term never falls to zero, so a stage ends when progress has slowed, and the
    integration is accurate to a fraction of the stage's width.
    """

    def run(
        self,
        start: torch.Tensor | None,
        stages: Sequence[Stage],
        measure_distance: Callable[[torch.Tensor], float],
    ) -> Controller[OptimizationResult]:
        """`measure_distance` gives the RMS distance of (s, 3) deformed points from the subject."""
        self._measure_distance = lambda: measure_distance(self._batch.deformed[self._index])
        *coarse_stages, last = stages
        max_error, tolerance = _INTEGRATION_TOLERANCE * last.width, self._stopping.tolerance
        if start is not None:
            yield from self._start_from(start, lambda _: max_error)
            max_width = _WARM_START_WIDTH_RATIO * self._measure_distance()
            coarse_stages = [stage for stage in coarse_stages if stage.width < max_width]
        for stage in coarse_stages:
            yield from self._optimize_stage(stage, _COARSE_DECREASE)
        while True:
            yield from self._optimize_stage(
                last, _FINE_DECREASE if tolerance is None else 1e-5, tolerance
            )
            result = yield from self._verify_momenta(not self._is_at_iteration_limit)
            is_final = self._is_at_iteration_limit or self._level == FINEST_LEVEL
            if is_final or result.verification.error <= max_error:
                return result
            self._level += 1
            yield from self._evaluate_gradient()

    def _optimize_stage(
        self, stage: Stage, min_decrease: float, tolerance: float | None = None
    ) -> Controller[None]:
        """Step until recent steps decrease the objective by a fraction under `min_decrease`."""
        if self._is_at_iteration_limit:
            return
        if stage.data_term is not self._data_term:
            self._data_term = stage.data_term
            yield from self._evaluate_gradient()
        self._decreases.clear()
        while not self._is_at_iteration_limit and (yield from self._take_step()):
            if (len(self._decreases) + 1) % _PROBE_INTERVAL == 0 and self._level < FINEST_LEVEL:
                probe = yield from self._probe_level(self._level + 1)
                if not probe.error <= _INTEGRATION_TOLERANCE * stage.width:
                    self._level += 1
                    yield from self._evaluate_gradient()
                    self._decreases.clear()
            if self._recent_decrease < min_decrease * self._current.value:
                return
            if tolerance and self._measure_distance() <= tolerance:
                return
