"""Hamilton's equations integrated to time 1, and the exact adjoint of that integration.

A state is (batch, s, 6): positions q, then momenta p.
"""

from dataclasses import dataclass

import torch

from torchfos.kernels.backends.registry import KernelSums
from torchfos.kernels.formulas import GEODESIC, GEODESIC_ADJOINT


@dataclass(frozen=True)
class RungeKuttaScheme:
    """An explicit Runge-Kutta method in which each stage starts from the one before.

    Stage i + 1 lies `offsets[i]` of a step along stage i's derivative, and `weights` combine
    the derivatives.
    """

    offsets: tuple[float, ...]
    weights: tuple[float, ...]


RALSTON = RungeKuttaScheme((2 / 3,), (1 / 4, 3 / 4))
THIRD_ORDER = RungeKuttaScheme((1 / 2, 3 / 4), (2 / 9, 1 / 3, 4 / 9))
FOURTH_ORDER = RungeKuttaScheme((1 / 2, 1 / 2, 1), (1 / 6, 1 / 3, 1 / 3, 1 / 6))


@dataclass(frozen=True)
class Trajectory:
    """The final state, the initial velocities K p, and the state of each stage if it was kept."""

    end: torch.Tensor
    velocities: torch.Tensor
    stages: list[torch.Tensor]


@dataclass(frozen=True, eq=False)
class GeodesicIntegrator:
    """The kernel sums, a scheme and its steps."""

    sums: KernelSums
    scheme: RungeKuttaScheme
    steps: int

    def integrate(self, state: torch.Tensor, *, keep_stages: bool = False) -> Trajectory:
        """Integrate from `state`. `pull_back` needs the stages to be kept."""
        stages = []
        velocities = None
        for _ in range(self.steps):
            start = stage = state
            for weight, offset in zip(self.scheme.weights, (*self.scheme.offsets, 0), strict=True):
                if keep_stages:
                    stages.append(stage)
                derivative = self.sums(GEODESIC, stage)
                if velocities is None:
                    velocities = derivative[..., :3]
                state = state.add(derivative, alpha=weight / self.steps)
                if offset:
                    stage = start.add(derivative, alpha=offset / self.steps)
        assert velocities is not None
        return Trajectory(state, velocities, stages)

    def pull_back(self, trajectory: Trajectory, cotangent: torch.Tensor) -> torch.Tensor:
        """Return the cotangent of the initial state, given that of the final state."""
        stages = reversed(trajectory.stages)
        schedule = list(zip(self.scheme.weights, (*self.scheme.offsets, 0), strict=True))[::-1]
        for _ in range(self.steps):
            end_cotangent = stage_cotangent = cotangent
            for weight, offset in schedule:
                derivative_cotangent = end_cotangent * (weight / self.steps)
                if offset:
                    derivative_cotangent.add_(stage_cotangent, alpha=offset / self.steps)
                stage = next(stages)
                stage_cotangent = self.sums(GEODESIC_ADJOINT, stage, derivative_cotangent)
                cotangent = cotangent + stage_cotangent
        return cotangent
