"""Geodesic shooting and distances between surfaces, as torch modules.

They support autograd, `torch.compile`, `vmap` and `jacrev`, to the first derivative.
"""

import math
from numbers import Real
from typing import Any

import torch

from torchfos.base.arrays import Array, as_tensor, compute_batch_shape, parse_points
from torchfos.base.errors import InputError
from torchfos.base.torch_modes import is_tracing
from torchfos.kernels.gaussian import GaussianKernel, require_kernel
from torchfos.kernels.sinkhorn import compute_sinkhorn_divergence
from torchfos.lddmm.shooting import DEFAULT_STEP_COUNT, parse_count, shoot
from torchfos.mesh.converters import convert_mesh, get_points, is_mesh
from torchfos.mesh.geometry import compute_area_radius, compute_triangle_normals
from torchfos.mesh.surface import Surface

__all__ = ["CurrentsLoss", "GeodesicShooting", "SinkhornLoss", "VarifoldLoss"]


class _KernelModule(torch.nn.Module):
    """A module whose `state_dict` includes the widths of its `kernel`."""

    kernel: GaussianKernel

    def get_extra_state(self) -> torch.Tensor:
        return torch.tensor(self.kernel.widths, dtype=torch.float64)

    def set_extra_state(self, state: torch.Tensor) -> None:
        self.kernel = GaussianKernel(state.tolist())


class GeodesicShooting(_KernelModule):
    """Maps (..., s, 3) momenta to the deformed vertices of a `template` mesh.

    `kernel` defaults to the one that `register` uses. `steps` and `order` are those of `shoot`.
    """

    def __init__(
        self,
        template: Any,
        kernel: GaussianKernel | None = None,
        *,
        steps: int = DEFAULT_STEP_COUNT,
        order: int = 2,
    ) -> None:
        super().__init__()
        surface = convert_mesh(template)
        self.kernel = require_kernel(kernel or GaussianKernel.for_template(surface))
        self.vertices = torch.nn.Buffer(surface.vertices.detach().clone())
        self.steps, self.order = parse_count("steps", steps), order

    def forward(self, momenta: torch.Tensor) -> torch.Tensor:
        """Return the deformed vertices, like `momenta` but in float32 for half precision."""
        (momenta,) = parse_points(momenta=momenta)
        return shoot(self.vertices.to(momenta), momenta, self.kernel, self.steps, order=self.order)


class _SurfaceLoss(_KernelModule):
    """A distance from a deformed `template` mesh to a target, insensitive to detail below `width`.

    `width` defaults to a quarter of the template's RMS radius.
    """

    def __init__(self, template: Any, width: float | None = None) -> None:
        super().__init__()
        surface = convert_mesh(template)
        self.radius, self.vertex_count = compute_area_radius(surface), len(surface.vertices)
        if not self.radius > 0:
            raise InputError("template: must have faces with an area, and finite vertices")
        if not (width is None or (isinstance(width, Real) and 0 < float(width) < math.inf)):
            raise InputError(f"width must be a positive number, not {width!r}")
        self.kernel = GaussianKernel([width or self.radius / 4])
        self.faces = torch.nn.Buffer(surface.faces.clone())

    def forward(
        self, vertices: Array, target: Any, target_faces: Array | None = None
    ) -> torch.Tensor:
        """Return the (...) losses of (..., s, 3) `vertices`, about their mean squared distance.

        `target` is a mesh; a list of b meshes; or (..., t, 3) vertices, on `target_faces` or else
        the template's.
        """
        (vertices,) = parse_points(vertices=get_points(vertices))
        if isinstance(target, list | tuple) and target and all(map(is_mesh, target)):
            if vertices.shape[:-2] not in ((), (len(target),)):
                raise InputError(
                    f"target: has {len(target)} meshes, but vertices has shape "
                    f"{tuple(vertices.shape)}"
                )
            batch = vertices.expand(len(target), -1, -1)
            return torch.stack([self.forward(*pair) for pair in zip(batch, target, strict=True)])
        if not isinstance(target, torch.Tensor) and is_mesh(target):
            surface = convert_mesh(target)
            target, target_faces = surface.vertices, surface.faces
        (target,) = parse_points(target=target)
        if target_faces is not None and not is_tracing():
            target_faces = Surface(target.reshape(-1, *target.shape[-2:])[0], target_faces).faces
            if not len(target_faces):
                raise InputError("target: has no faces")
        on_template = [vertices] if target_faces is not None else [vertices, target]
        if counts := [x.shape[-2] for x in on_template if x.shape[-2] != self.vertex_count]:
            raise InputError(f"the template has {self.vertex_count:,} vertices, not {counts[0]:,}")
        faces = self.faces, self.faces if target_faces is None else as_tensor(target_faces)
        batch_shape = compute_batch_shape(vertices, target)
        corners = [
            points[..., indices.to(vertices.device), :].expand(*batch_shape, -1, -1, -1)
            for points, indices in zip((vertices, target.to(vertices)), faces, strict=True)
        ]
        centroids = [each.mean(-2) for each in corners]
        normals = [compute_triangle_normals(each) for each in corners]
        # The offset keeps the gradient of a degenerate face finite.
        offset = max((1e-7 * self.radius) ** 4, torch.finfo(vertices.dtype).tiny)
        areas = [(each.square().sum(-1, keepdim=True) + offset).sqrt() for each in normals]
        return self._compare_faces(centroids, normals, areas)

    def _compare_faces(
        self, centroids: list[torch.Tensor], normals: list[torch.Tensor], areas: list[torch.Tensor]
    ) -> torch.Tensor:
        """Both surfaces are summed in one pass, so that they cancel point by point."""
        source, target = (
            self._compute_features(*pair) for pair in zip(normals, areas, strict=True)
        )
        points, features = torch.cat(centroids, -2), torch.cat([source, -target], -2)
        products = features * self.kernel(points, points, features)
        return products.sum((-2, -1)) / (2 * math.pi * areas[1].sum((-2, -1)))

    def _compute_features(self, normals: torch.Tensor, areas: torch.Tensor) -> torch.Tensor:
        return normals


class CurrentsLoss(_SurfaceLoss):
    """The squared distance between currents. Both meshes must be oriented alike."""


class VarifoldLoss(_SurfaceLoss):
    """The squared distance between varifolds, which ignores the faces' orientation."""

    def _compute_features(self, normals: torch.Tensor, areas: torch.Tensor) -> torch.Tensor:
        """Return features whose inner product is (n·m)² / (|n| |m|)."""
        cross_terms = math.sqrt(2) * normals * normals.roll(1, -1)
        return torch.cat([normals.square(), cross_terms], -1) / areas


class SinkhornLoss(_SurfaceLoss):
    """Twice the Sinkhorn divergence between the areas, with a blur of half the width.

    Its time is quadratic in the number of faces, and its memory linear.
    """

    def _compare_faces(
        self, centroids: list[torch.Tensor], normals: list[torch.Tensor], areas: list[torch.Tensor]
    ) -> torch.Tensor:
        fractions = [each / each.sum(-2, keepdim=True) for each in areas]
        return 2 * compute_sinkhorn_divergence(centroids, fractions, self.kernel.widths[0] / 2)
