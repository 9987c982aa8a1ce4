"""The L-BFGS estimates of a batch's inverse Hessians, starting from a preconditioner P.

torch's optimizer takes neither a preconditioner nor a batch. With past steps S and gradient changes
Y as rows, scaled to unit curvature, and R the upper triangle of S Yᵀ, the usual two loops are

    a = R⁻¹ S g,   r = scale P (g - Yᵀa),   H g = r + Sᵀ R⁻ᵀ (a - Y r).

Products are elementwise sums, whose rounding on the CPU does not depend on the batch's size.
"""

from collections.abc import Callable

import torch

HISTORY_SIZE = 12

#: Subjects of a batch: all of them, or their indices.
type Rows = slice | torch.Tensor


def compute_inner_products(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """Return the (...) inner products of (..., s, 3) fields."""
    return (left * right).flatten(-2).sum(-1)


def _solve_systems(matrices: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    return torch.linalg.solve_ex(matrices.double(), values.double()[..., None])[0][..., 0].to(
        values
    )


def _combine_fields(weights: torch.Tensor, fields: torch.Tensor) -> torch.Tensor:
    return (weights[..., None, None] * fields).sum(1)


class InverseHessians:
    """One estimate per subject, for (b, s, 3) fields. Nothing here synchronizes a device."""

    def __init__(
        self,
        precondition: Callable[[torch.Tensor], torch.Tensor],
        scales: torch.Tensor,
        shape: torch.Size,
    ) -> None:
        self._precondition, self._scales = precondition, scales
        # Ring buffers, in which an unused slot is zero. R is in the order of the slots.
        self._steps, self._changes = scales.new_zeros(2, len(scales), HISTORY_SIZE, *shape)
        self._triangles = torch.diag_embed(scales.new_ones(len(scales), HISTORY_SIZE))
        self._next_slots = torch.zeros_like(scales, dtype=torch.int64)
        self._indices = torch.arange(len(scales), device=scales.device)

    def update_history(
        self, rows: Rows, steps: torch.Tensor, changes: torch.Tensor, is_active: torch.Tensor
    ) -> None:
        """Add steps and their gradient changes, where active and of positive curvature."""
        curvatures = compute_inner_products(steps, changes)
        is_active = is_active & (curvatures > 0)
        scales = curvatures / compute_inner_products(changes, self._precondition(changes))
        self._scales[rows] = scales.where(is_active, self._scales[rows])
        indices, slots = self._indices[rows], self._next_slots[rows].clone()
        mask, divisors = is_active[:, None, None], curvatures.sqrt()[:, None, None]
        changes = changes / divisors
        for history, values in ((self._steps, steps / divisors), (self._changes, changes)):
            history[indices, slots] = values.where(mask, history[indices, slots])
        triangles = self._triangles[rows].clone()
        positions = self._indices[: len(slots)]
        triangles[positions, slots] = 0
        triangles[positions, :, slots] = compute_inner_products(self._steps[rows], changes[:, None])
        self._triangles[rows] = triangles.where(mask, self._triangles[rows])
        self._next_slots[rows] = (slots + is_active) % HISTORY_SIZE

    def apply(self, rows: Rows, gradients: torch.Tensor) -> torch.Tensor:
        """Return H g for the gradients of these subjects."""
        steps, changes, triangles = self._steps[rows], self._changes[rows], self._triangles[rows]
        first = _solve_systems(triangles, compute_inner_products(steps, gradients[:, None]))
        result = self._precondition(gradients - _combine_fields(first, changes))
        result = result * self._scales[rows][:, None, None]
        remainder = first - compute_inner_products(changes, result[:, None])
        return result + _combine_fields(_solve_systems(triangles.mT, remainder), steps)
