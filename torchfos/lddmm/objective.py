"""The registration objective, data term + regularization pᵀKp, at several levels of accuracy."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from torchfos.kernels.backends.registry import EXACT_CUTOFF, Backend
from torchfos.kernels.formulas import GEODESIC
from torchfos.kernels.mixture import GaussianMixture
from torchfos.kernels.particle_mesh import SumPlanner
from torchfos.lddmm.data_terms.landmarks import DataTerm, LandmarkDistance
from torchfos.lddmm.integrator import FOURTH_ORDER, RALSTON, THIRD_ORDER, GeodesicIntegrator
from torchfos.lddmm.shooting import DEFAULT_STEP_COUNT

_EXACT = EXACT_CUTOFF[torch.float32]
# Scheme, steps, cutoff, and nodes per width where a grid is cheaper than tiles. The last two verify
# results: one has the steps of `shoot`, and the other their accuracy for a smooth flow.
_LEVELS = (
    (RALSTON, 1, 1e-2, 1.3),
    (FOURTH_ORDER, 1, 5e-3, 1.5),
    (THIRD_ORDER, 2, 2e-3, 1.5),
    (FOURTH_ORDER, 2, 3e-4, 2),
    (FOURTH_ORDER, 3, 3e-5, 2.5),
    (FOURTH_ORDER, 5, 3e-6, 3),
    (FOURTH_ORDER, 8, _EXACT, 3),
    (RALSTON, DEFAULT_STEP_COUNT, _EXACT, 3.5),
    (FOURTH_ORDER, 4, _EXACT, 3.5),
)
FINEST_LEVEL, VERIFICATION_LEVEL, SMOOTH_VERIFICATION_LEVEL = range(len(_LEVELS))[-3:]
#: Up to this level an integration takes a single step, which only a smooth flow allows.
MAX_SMOOTH_LEVEL = 1


@dataclass(frozen=True, eq=False)
class BatchEvaluation:
    """The (b,) float64 data terms and energies, and (b, s, 3) fields.

    `deformed` includes `defects`; `gradients` is empty unless requested.
    """

    data_values: torch.Tensor
    energies: torch.Tensor
    deformed: torch.Tensor
    defects: torch.Tensor
    gradients: torch.Tensor


class Objective:
    """The objective on one (s, 3) float32 template, in normalized coordinates."""

    def __init__(
        self,
        template: torch.Tensor,
        mixture: GaussianMixture,
        regularization: float,
        backend: Backend,
    ) -> None:
        self.template, self.regularization = template, regularization
        self._mixture, self._planner = mixture, SumPlanner(backend, template)
        self.get_integrator = functools.cache(self._build_integrator)

    def _build_integrator(self, level: int) -> GeodesicIntegrator:
        scheme, step_count, cutoff, nodes_per_width = _LEVELS[level]
        sums = self._planner.plan_sums(self._mixture.build_term_table(cutoff), nodes_per_width)
        return GeodesicIntegrator(sums, scheme, step_count)

    def apply_kernel(self, momenta: torch.Tensor, level: int) -> torch.Tensor:
        """Return K p for (b, s, 3) momenta."""
        state = torch.cat([self.template.expand_as(momenta), momenta], -1)
        return self.get_integrator(level).sums(GEODESIC, state)[..., :3]

    def evaluate_batch(
        self,
        data_terms: Sequence[DataTerm],
        momenta: torch.Tensor,
        level: int,
        *,
        gradient: bool = True,
        defects: torch.Tensor | None = None,
        reference: torch.Tensor | None = None,
    ) -> BatchEvaluation:
        """Evaluate at (b, s, 3) `momenta`, with constant `defects` added to the deformed points.

        Given the `reference` points of a finer level instead, the defects are what reaches them.
        """
        integrator = self.get_integrator(level)
        start = torch.cat([self.template.expand_as(momenta), momenta], -1)
        trajectory = integrator.integrate(start, keep_stages=gradient)
        points = trajectory.end[..., :3]
        if defects is None:
            defects = torch.zeros_like(points) if reference is None else reference - points
        deformed = points + defects
        data_values, data_gradients = evaluate_data_terms(data_terms, deformed)
        gradients = momenta[:, :0]
        if gradient:
            cotangent = torch.nn.functional.pad(data_gradients, (0, 3))
            gradients = integrator.pull_back(trajectory, cotangent)[..., 3:]
            gradients = gradients + trajectory.velocities * (2 * self.regularization)
        energies = (momenta * trajectory.velocities).flatten(1).sum(1, dtype=torch.float64)
        return BatchEvaluation(data_values, energies, deformed, defects, gradients)


def evaluate_data_terms(
    data_terms: Sequence[DataTerm], deformed: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the (b,) values and (b, s, 3) gradients; landmarks take one tensor operation."""
    targets = [term.target for term in data_terms if isinstance(term, LandmarkDistance)]
    if len(targets) == len(data_terms):
        return LandmarkDistance(torch.stack(targets))(deformed)
    results = [term(points) for term, points in zip(data_terms, deformed, strict=True)]
    values, gradients = map(torch.stack, zip(*results, strict=True))
    return values, gradients
