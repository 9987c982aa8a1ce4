"""The kernel of the deformations, and its convolutions."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch

from torchfos.base.arrays import Array, as_model_floats, compute_batch_shape, parse_points
from torchfos.base.errors import InputError
from torchfos.kernels.autograd import compute_derivatives, evaluate_at_points
from torchfos.kernels.mixture import GaussianMixture
from torchfos.mesh.converters import convert_mesh, get_points
from torchfos.mesh.geometry import (
    compute_area_radius,
    compute_face_areas,
    compute_mean_edge_length,
    compute_rms_radius,
)

PAPER_WIDTHS = (8.0, 4.0, 2.0, 1.0, 0.5, 0.1)


@dataclass(frozen=True, init=False)
class GaussianKernel:
    """The kernel k(x, y) = Σ_w exp(-|x - y|² / w²) of the deformations.

    Parameters
    ----------
    widths : sequence of float
        Each w, in the surfaces' unit of length. A width is √2 standard deviations.
    """

    widths: tuple[float, ...]

    def __init__(self, widths: Iterable[float] = PAPER_WIDTHS) -> None:
        try:
            if isinstance(widths, str):  # Its digits would be taken one by one.
                raise TypeError
            widths = tuple(float(width) for width in widths)
        except TypeError, ValueError:
            raise InputError(f"kernel widths must be a list of numbers, not {widths!r}") from None
        if not widths or not all(0 < width < math.inf for width in widths):
            raise InputError(f"kernel widths must be positive numbers, not {widths}")
        object.__setattr__(self, "widths", widths)

    def __call__(self, x: Array, y: Array, values: Array) -> torch.Tensor:
        """Return Σ_j k(x_i, y_j) values_j for (m, 3) `x`, (s, 3) `y`, and (s, c) or (s,) `values`.

        Leading batch dimensions broadcast. The result is differentiable, once, in all three.
        """
        is_square = x is y
        x, y = parse_points(x=get_points(x), y=get_points(y))
        values = as_model_floats(values)
        columns = values[:, None] if values.ndim == 1 else values
        if values.ndim == 0 or columns.shape[-2] != y.shape[-2] or not columns.shape[-1]:
            raise InputError(
                f"values must have one row for each of the {y.shape[-2]:,} points of y, not shape "
                f"{tuple(values.shape)}"
            )
        compute_batch_shape(x, y, columns)
        dtype, column_count = torch.promote_types(x.dtype, values.dtype), columns.shape[-1]
        # Each three columns are the momenta of one geodesic, whose velocity is the sum.
        momenta = torch.nn.functional.pad(columns.to(x.device, dtype), (0, -column_count % 3))
        x, y = (points.to(x.device, dtype).unsqueeze(-3) for points in (x, y))
        sums = evaluate_at_points(
            lambda state: compute_derivatives(state, self.widths, "auto"),
            y,
            momenta.unflatten(-1, (-1, 3)).transpose(-2, -3),
            max(self.widths),
            None if is_square else x,
        )
        sums = sums[..., :3].transpose(-2, -3).flatten(-2)[..., :column_count]
        return sums[..., 0] if values.ndim == 1 else sums

    @classmethod
    def for_template(cls, template: Any) -> GaussianKernel:
        """Return the widths of Lila et al. 2024, scaled so that the widest is five edges long.

        It is clamped to between an eighth and a half of the RMS radius. A kernel narrower than
        the edges moves each vertex independently, and not the faces between them.
        """
        template = convert_mesh(template)
        if compute_face_areas(template).any():
            radius = compute_area_radius(template)
            max_width = min(max(5 * compute_mean_edge_length(template), radius / 8), radius / 2)
        else:
            max_width = float(compute_rms_radius(template.vertices.double())) / 8
        return cls(max_width * width / max(PAPER_WIDTHS) for width in PAPER_WIDTHS)

    def build_mixture(self, power: int = 1, unit: float = 1.0) -> GaussianMixture:
        """Return K, K₂ = K * K or K₃ = K * K * K, convolved over R³, for lengths in `unit`s.

        Gaussians of variances v_1 … v_m convolve to one of variance Σv and weight
        (π^(m-1) Πv / Σv)^(3/2).
        """
        merged: dict[float, float] = defaultdict(float)
        for widths in product(self.widths, repeat=power):
            variances = [(width / unit) ** 2 for width in widths]
            total = math.fsum(variances)
            merged[total] += (math.pi ** (power - 1) * math.prod(variances) / total) ** 1.5
        return GaussianMixture(tuple(merged), tuple(merged.values()))


def require_kernel(kernel: object) -> GaussianKernel:
    """Return `kernel`, or raise an `InputError` if it has another type."""
    if not isinstance(kernel, GaussianKernel):
        raise InputError(
            f"kernel: is a {type(kernel).__name__}; pass `GaussianKernel(widths)` or a result's "
            f"`kernel`"
        )
    return kernel
