"""Batched L-BFGS on (b, s, 3) momenta.

All tensors of a batch stay on the device. Each subject has a controller: a generator that yields
requests and receives scalars. Equal requests are served together, with one synchronization, so a
subject takes exactly the steps that it would take alone.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from enum import IntEnum

import torch

from torchfos.lddmm.data_terms.landmarks import DataTerm
from torchfos.lddmm.lbfgs import InverseHessians, Rows, compute_inner_products
from torchfos.lddmm.objective import BatchEvaluation, Objective, evaluate_data_terms

#: The fraction of the predicted decrease that a step must achieve.
SUFFICIENT_DECREASE = 1e-4


class Operation(IntEnum):
    #: Evaluate the objective and its gradient at the current momenta, without a defect.
    EVALUATE = 0
    #: The same, with the defect that makes the deformed points the last probe's.
    CORRECT = 1
    #: Try a step, and accept it if the objective decreases enough.
    STEP = 2
    #: Integrate the current momenta, without a defect or a gradient.
    PROBE = 3


@dataclass(frozen=True, eq=False)
class Request:
    """A step is a new L-BFGS step if `backtrack_factor` is 0, and else the last one scaled."""

    operation: Operation
    level: int
    data_term: DataTerm
    backtrack_factor: float = 0.0


@dataclass(frozen=True)
class Evaluation:
    """The scalars of one request. Lengths are RMS over the vertices.

    Attributes
    ----------
    value, energy : float
    residual : float
        The root of the data term per vertex.
    error : float
        A probe's distance from the current deformed points.
    defect : float
        Its distance from those points without their defect.
    slope : float
        The derivative of the objective along a step.
    is_accepted : bool
    """

    value: float
    energy: float
    residual: float
    error: float = 0.0
    defect: float = 0.0
    slope: float = 0.0
    is_accepted: bool = False


type Controller[T] = Generator[Request, Evaluation, T]


def compute_rms_norm(vectors: torch.Tensor) -> torch.Tensor:
    """Return the (...) root mean square lengths of (..., s, 3) vectors."""
    return (compute_inner_products(vectors, vectors) / vectors.shape[-2]).sqrt()


class BatchOptimizer:
    """The tensors of a batch, which starts at zero momenta.

    Attributes
    ----------
    momenta, deformed, probes : (b, s, 3) tensors
        The current momenta, the points that they give with the defect, and the last probe's.
    initial_evaluations : list of Evaluation
    """

    def __init__(
        self,
        objective: Objective,
        precondition: Callable[[torch.Tensor], torch.Tensor],
        data_terms: Sequence[DataTerm],
    ) -> None:
        self._objective = objective
        self.deformed = objective.template.repeat(len(data_terms), 1, 1)
        self.probes = self.deformed.clone()
        self.momenta, self._defects, self._steps = self.deformed.new_zeros(3, *self.deformed.shape)
        # At zero momenta the flow is the identity, and its linearization gives the first step.
        self._values, data_gradients = evaluate_data_terms(data_terms, self.deformed)
        self._gradients = objective.apply_kernel(data_gradients, 0).contiguous()
        directions = precondition(self._gradients)
        velocities = objective.apply_kernel(directions, 0)
        curvatures = 2 * compute_inner_products(
            velocities, velocities + objective.regularization * directions
        )
        scales = compute_inner_products(self._gradients, directions) / curvatures
        self._hessians = InverseHessians(
            precondition, scales.where(curvatures > 0, 0), objective.template.shape
        )
        self.initial_evaluations = [
            Evaluation(value, 0.0, math.sqrt(abs(value) / len(objective.template)))
            for value in self._values.tolist()
        ]

    def run[T](self, controllers: Sequence[Controller[T]]) -> list[T]:
        """Serve one controller per subject until all have returned."""
        results: dict[int, T] = {}
        pending: dict[tuple[int, Operation], dict[int, Request]] = defaultdict(dict)

        def advance_controller(index: int, evaluation: Evaluation | None) -> None:
            try:
                request = controllers[index].send(evaluation)  # type: ignore[arg-type]
                pending[request.level, request.operation][index] = request
            except StopIteration as stop:
                results[index] = stop.value

        for index in range(len(controllers)):
            advance_controller(index, None)
        while pending:
            # Coarsest first, so that slower subjects catch up and batches stay full.
            requests = dict(sorted(pending.pop(min(pending)).items()))
            for index, evaluation in zip(requests, self._serve_requests(requests), strict=True):
                advance_controller(index, evaluation)
        return [results[index] for index in range(len(controllers))]

    def _serve_requests(self, requests: dict[int, Request]) -> list[Evaluation]:
        first = next(iter(requests.values()))
        rows: Rows = slice(None)
        if len(requests) < len(self.momenta):
            rows = torch.tensor(list(requests), device=self.momenta.device)
        data_terms, momenta = [each.data_term for each in requests.values()], self.momenta[rows]
        evaluate_batch, extras = self._objective.evaluate_batch, {}
        match first.operation:
            case Operation.STEP:
                steps = self._propose_steps(rows, [r.backtrack_factor for r in requests.values()])
                result = evaluate_batch(
                    data_terms, momenta + steps, first.level, defects=self._defects[rows]
                )
                extras = self._accept_steps(rows, steps, result)
            case Operation.PROBE:
                result = evaluate_batch(data_terms, momenta, first.level, gradient=False)
                self.probes[rows] = result.deformed
                offsets = result.deformed - self.deformed[rows]
                extras["error"] = compute_rms_norm(offsets)
                extras["defect"] = compute_rms_norm(offsets + self._defects[rows])
            case _:
                reference = self.probes[rows] if first.operation is Operation.CORRECT else None
                result = evaluate_batch(data_terms, momenta, first.level, reference=reference)
                self.deformed[rows], self._defects[rows] = result.deformed, result.defects
                self._values[rows] = self._compute_values(result)
                self._gradients[rows] = result.gradients
        residuals = (result.data_values.abs() / momenta.shape[1]).sqrt()
        columns = [self._compute_values(result), result.energies, residuals, *extras.values()]
        return [
            Evaluation(value, energy, residual, **dict(zip(extras, others, strict=True)))
            for value, energy, residual, *others in torch.stack(columns, 1).tolist()
        ]

    def _compute_values(self, result: BatchEvaluation) -> torch.Tensor:
        return result.data_values + self._objective.regularization * result.energies

    def _propose_steps(self, rows: Rows, backtrack_factors: list[float]) -> torch.Tensor:
        steps = -self._hessians.apply(rows, self._gradients[rows])
        if any(backtrack_factors):
            factors = steps.new_tensor(backtrack_factors)[:, None, None]
            steps = steps.where(factors == 0, factors * self._steps[rows])
        self._steps[rows] = steps
        return steps

    def _accept_steps(
        self, rows: Rows, steps: torch.Tensor, result: BatchEvaluation
    ) -> dict[str, torch.Tensor]:
        """Move the subjects whose step decreases the objective enough, and mask the others."""
        values, gradients = self._compute_values(result), self._gradients[rows]
        slopes = compute_inner_products(gradients, steps)
        is_accepted = (values - self._values[rows] <= SUFFICIENT_DECREASE * slopes) & (slopes < 0)
        is_accepted &= result.energies >= 0
        self._hessians.update_history(rows, steps, result.gradients - gradients, is_accepted)
        self._values[rows] = values.where(is_accepted, self._values[rows])
        for field, candidate in (
            (self.momenta, self.momenta[rows] + steps),
            (self.deformed, result.deformed),
            (self._gradients, result.gradients),
        ):
            field[rows] = candidate.where(is_accepted[:, None, None], field[rows])
        return {"slope": slopes, "is_accepted": is_accepted}
