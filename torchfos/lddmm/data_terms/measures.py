"""Distances between surfaces that do not correspond, as measures on small patches.

With centroids c, normals n as long as the areas, and signs s that tell the surfaces apart,

    currents   Σ_ij s_i s_j exp(-|c_i - c_j|² / w²) n_i·n_j
    varifold   Σ_ij s_i s_j exp(-|c_i - c_j|² / w²) (n_i·n_j)² / (|n_i| |n_j|).

Two sheets of area A that are d apart give 2π A d² for any width w well above d. Each distance is
scaled to give d², the mean squared distance. Summing both surfaces in one pass lets them cancel
point by point, which float32 needs.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torchfos.kernels.backends.keops_cache import capture_compiler_output
from torchfos.kernels.backends.registry import Backend
from torchfos.kernels.formulas import GEODESIC, VARIFOLD
from torchfos.kernels.mixture import GaussianMixture
from torchfos.kernels.tiling import compute_spatial_order
from torchfos.mesh.patches import Patches
from torchfos.mesh.surface import Surface

# A patch's radius, as a fraction of the kernel's width.
_PATCH_RADIUS_RATIO = 0.5
_CUTOFF = 1e-4
_TILE_SIZE = 16

#: From (m, 3) centroids and normals to a float64 distance, and a scalar with the same gradient.
type PatchDistance = Callable[[torch.Tensor, torch.Tensor], tuple[torch.Tensor, torch.Tensor]]


@dataclass(frozen=True, eq=False)
class SurfaceDataTerm:
    """A data term: for each part, the template's patches, their distance and its weight."""

    parts: Sequence[tuple[Patches, PatchDistance, float]]
    penalty: Callable[[torch.Tensor], torch.Tensor]

    @functools.cached_property
    def _joined_patches(self) -> Patches:
        """The patches of all parts; on small meshes, the number of operations sets the time."""
        faces, indices, count = [], [], 0
        for patches, _, _ in self.parts:
            faces.append(patches.faces)
            indices.append(patches.patch_indices + count)
            count += patches.count
        return Patches(torch.cat(faces), torch.cat(indices), count)

    def __call__(self, vertices: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        if not vertices.isfinite().all():  # A step that was far too long.
            return vertices.new_full((), math.inf, dtype=torch.float64), torch.zeros_like(vertices)
        with torch.enable_grad():
            vertices = vertices.detach().requires_grad_()
            surrogate = self.penalty(vertices)
            total = surrogate.detach().double()
            counts = [patches.count for patches, _, _ in self.parts]
            fields = (field.split(counts) for field in self._joined_patches(vertices))
            for (_, distance, weight), centroids, normals in zip(self.parts, *fields, strict=True):
                value, linear = distance(centroids, normals)
                total, surrogate = total + weight * value, surrogate + weight * linear
            return total, torch.autograd.grad(surrogate, vertices)[0]


def build_patches(surface: Surface, width: float) -> Patches:
    """Return patches that are fine enough for a width, numbered so that sums can skip far tiles."""
    patches = Patches.from_surface(surface, _PATCH_RADIUS_RATIO * width)
    ranks = compute_spatial_order(patches(surface.vertices)[0]).argsort()
    return Patches(patches.faces, ranks[patches.patch_indices], patches.count)


class KernelDistance:
    """Currents if `oriented`, else the varifold, against a subject's (m, 3) patches."""

    def __init__(
        self,
        centroids: torch.Tensor,
        normals: torch.Tensor,
        width: float,
        backend: Backend,
        *,
        oriented: bool,
    ) -> None:
        self._oriented, self._backend = oriented, backend
        self._terms = GaussianMixture((width**2,), (1.0,)).build_term_table(_CUTOFF)
        self._scale = 1 / (2 * math.pi * float(normals.norm(dim=1).sum()))
        rows = self._pack_rows(centroids, normals, -1)
        # Empty rows, so that the template's tiles begin where its spatial order expects.
        padding = rows[-1:].repeat(-len(rows) % _TILE_SIZE, 1)
        padding[:, 3:] = 0
        self._subject = torch.cat([rows, padding])

    def _pack_rows(self, centroids: torch.Tensor, normals: torch.Tensor, sign: int) -> torch.Tensor:
        if self._oriented:
            return torch.cat([centroids, sign * normals], 1)
        roots = normals * (normals.square().sum(1, keepdim=True) + 1e-24).pow(-0.25)
        return torch.cat([centroids, roots, centroids.new_tensor([sign, 0, 0]).expand_as(roots)], 1)

    def __call__(
        self, centroids: torch.Tensor, normals: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        rows = torch.cat([self._subject, self._pack_rows(centroids.detach(), normals.detach(), 1)])
        # A formula gives the derivatives of H, which is homogeneous in the normals.
        formula, degree = (GEODESIC, 2) if self._oriented else (VARIFOLD, 4)
        normal_gradient, force = self._backend.sum_pairs(formula, self._terms, rows[None])[0].split(
            3, 1
        )
        value = (rows[:, 3:6] * normal_gradient).sum(dtype=torch.float64)
        start = len(self._subject)
        normal_gradient, force = normal_gradient[start:], force[start:]
        if not self._oriented:  # The chain rule for u = n / √|n|.
            roots = rows[start:, 3:6]
            areas = roots.square().sum(1, keepdim=True) + 1e-12
            radial = (roots * normal_gradient).sum(1, keepdim=True) / (2 * areas)
            normal_gradient = (normal_gradient - radial * roots) * areas.rsqrt()
        linear = (normals * normal_gradient - centroids * force).sum()
        return self._scale * value, self._scale * degree * linear


class SinkhornDistance:
    """Twice geomloss' Sinkhorn divergence from a subject's (m, 3) patches; memory is quadratic."""

    def __init__(self, centroids: torch.Tensor, normals: torch.Tensor, width: float) -> None:
        self._subject = _compute_area_fractions(normals), centroids
        # A fixed diameter fixes the annealing, and so keeps the distance continuous.
        diameter = max(float((centroids.amax(0) - centroids.amin(0)).norm()), width)
        self._loss = import_samples_loss()(
            "sinkhorn", blur=width / 2, diameter=diameter, scaling=0.8, backend="tensorized"
        )

    def __call__(
        self, centroids: torch.Tensor, normals: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        value = 2 * self._loss(_compute_area_fractions(normals), centroids, *self._subject)
        return value.detach().double(), value


@functools.cache
def import_samples_loss() -> Any:
    """Return geomloss' `SamplesLoss`. The first call redirects all output while KeOps loads."""
    with capture_compiler_output():
        from geomloss import SamplesLoss
    return SamplesLoss


def _compute_area_fractions(normals: torch.Tensor) -> torch.Tensor:
    areas = normals.norm(dim=1)
    return areas / areas.sum()
