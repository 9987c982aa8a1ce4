"""The momenta that start a geodesic with given velocities."""

import torch

from torchfos.base.parallel import limit_torch_threads
from torchfos.kernels.backends.registry import Backend
from torchfos.kernels.gaussian import GaussianKernel
from torchfos.kernels.normalization import CoordinateNormalizer
from torchfos.lddmm.objective import FINEST_LEVEL, Objective
from torchfos.lddmm.preconditioner import Preconditioner

_TOLERANCE = 1e-3
_MAX_ITERATIONS = 200


def solve_momenta(
    vertices: torch.Tensor, velocities: torch.Tensor, kernel: GaussianKernel, backend: Backend
) -> torch.Tensor:
    """Solve K m = velocities at (s, 3) vertices, to a thousandth, by conjugate gradients.

    Stopping there keeps m smooth where K is nearly singular.
    """
    normalizer, norm = CoordinateNormalizer(vertices, kernel), float(velocities.norm())
    points, mixture = (
        normalizer.normalize_points(vertices).float(),
        kernel.build_mixture(1, normalizer.unit),
    )
    solution = torch.zeros_like(points)
    if not norm:
        return torch.zeros_like(velocities)
    objective, precondition = (
        Objective(points, mixture, 0, backend),
        Preconditioner(points, mixture),
    )
    residual = (velocities / norm).to(points)[normalizer.order]
    direction, previous = torch.zeros_like(points), 1.0
    with limit_torch_threads():
        for _ in range(_MAX_ITERATIONS):
            preconditioned = precondition(residual)
            product = float((residual * preconditioned).sum())
            direction, previous = preconditioned + product / previous * direction, product
            image = objective.apply_kernel(direction[None], FINEST_LEVEL)[0]
            step = product / float((direction * image).sum())
            solution += step * direction
            residual -= step * image
            if residual.norm() < _TOLERANCE:
                break
    return solution[normalizer.inverse].to(velocities) * norm
