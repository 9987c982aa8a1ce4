"""Gaussian blur of vector fields at fixed points."""

import torch

from torchfos.kernels.backends.registry import Backend
from torchfos.kernels.gaussian import GaussianKernel
from torchfos.kernels.operator import KernelOperator


class GaussianBlur:
    """B = D⁻¹ G at (s, 3) `points`, where G is a Gaussian of `width` and D has its row sums."""

    def __init__(self, points: torch.Tensor, width: float, backend: Backend) -> None:
        self._operator = KernelOperator(points, GaussianKernel([width]), backend)
        self._row_sums = self._operator.apply(torch.ones(1, len(points), 3))

    def apply(self, fields: torch.Tensor) -> torch.Tensor:
        """Return B times each of (m, s, 3) float32 `fields` on the CPU."""
        return self._operator.apply(fields) / self._row_sums

    def apply_adjoint(self, fields: torch.Tensor) -> torch.Tensor:
        """Return Bᵀ times each of (m, s, 3) float32 `fields` on the CPU."""
        return self._operator.apply(fields / self._row_sums)
