"""Shape as a predictor block: velocity fields v_i = K p_i, under one of several metrics.

    metric     Gram matrix            direction of a combination b of momenta
    paper      p_iᵀ K₃ p_j (Sigma)    K₂ b
    kernel     p_iᵀ K p_j             K b
    momenta    p_iᵀ p_j               K b
    high_pass  (H v_i)ᵀ H v_j         Hᵀ H K b

H subtracts a field's Gaussian blur. Sigma is a low-pass filter, so it misses local differences.
"""

import math
from collections.abc import Sequence
from functools import cached_property

import torch

from torchfos.base.chunking import compute_centered_gram, iterate_chunks
from torchfos.base.row_storage import allocate_rows
from torchfos.estimators.blocks.protocol import Block
from torchfos.estimators.options import ShapeMetric
from torchfos.kernels.blur import GaussianBlur
from torchfos.kernels.operator import KernelOperator
from torchfos.mesh.geometry import compute_rms_radius

BLUR_WIDTH = 0.25
"""Of H, as a fraction of the template's RMS radius."""

_MAX_BATCH_ELEMENTS = 2**25


class ShapeBlock(Block):
    """(n, s, 3) `momenta` at the (s, 3) `points`, whose kernel matrices `operator` applies.

    Tuning chooses among `metrics`.
    """

    kind = "shape"

    def __init__(
        self,
        momenta: torch.Tensor,
        points: torch.Tensor,
        operator: KernelOperator,
        metrics: Sequence[ShapeMetric] = ("paper",),
    ) -> None:
        self.features = self._momenta = momenta
        self.metrics, self.epsilons = metrics, (math.nan,) * len(metrics)
        self._points, self._operator = points, operator

    def compute_gram(self, candidate: int) -> torch.Tensor:
        momenta, metric = self._momenta, self.metrics[candidate]
        if metric == "paper":
            return self._operator.compute_gram(momenta)
        if metric == "momenta":
            return compute_centered_gram(momenta, momenta, self._operator.points.device)
        return self._velocity_grams[metric]

    def compute_direction(self, combinations: torch.Tensor, candidate: int) -> torch.Tensor:
        metric = self.metrics[candidate]
        fields = self._apply_kernel(combinations, 2 if metric == "paper" else 1)
        if metric == "high_pass":
            fields = self._filter_fields(fields)
            fields = fields - self._blur.apply_adjoint(fields)
        return fields.double()

    def compute_coef(self, combinations: torch.Tensor, candidate: int) -> torch.Tensor:
        match self.metrics[candidate]:
            case "paper":
                return self._apply_kernel(combinations, 3).double()
            case "kernel":
                return self._apply_kernel(combinations).double()
            case "momenta":
                return combinations
            case "high_pass":
                return self._apply_kernel(self.compute_direction(combinations, candidate)).double()

    def _apply_kernel(self, fields: torch.Tensor, power: int = 1) -> torch.Tensor:
        return self._operator.apply(fields.to(self._momenta.dtype), power)

    def _filter_fields(self, fields: torch.Tensor) -> torch.Tensor:
        """Apply H to (m, s, 3) `fields`."""
        return fields - self._blur.apply(fields)

    @cached_property
    def _velocity_grams(self) -> dict[ShapeMetric, torch.Tensor]:
        """The Gram matrices of the metrics that share the velocities K p."""
        momenta, device = self._momenta, self._operator.points.device
        fields = allocate_rows(len(momenta), momenta.shape[1:], momenta.dtype)
        mean = momenta.mean(0)
        batches = list(iterate_chunks(len(momenta), mean.numel(), _MAX_BATCH_ELEMENTS))
        for rows in batches:
            fields[rows] = self._operator.apply(momenta[rows] - mean)
        grams: dict[ShapeMetric, torch.Tensor] = {}
        if "kernel" in self.metrics:
            grams["kernel"] = compute_centered_gram(momenta, fields, device)
        if "high_pass" in self.metrics:
            for rows in batches:
                fields[rows] = self._filter_fields(fields[rows])
            grams["high_pass"] = compute_centered_gram(fields, fields, device)
        return grams

    @cached_property
    def _blur(self) -> GaussianBlur:
        width = BLUR_WIDTH * float(compute_rms_radius(self._points))
        points = self._points.to(self._operator.points.device)
        return GaussianBlur(points, width, self._operator.backend)
