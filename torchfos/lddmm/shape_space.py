"""The space in which shapes are compared: a template, a size and a kernel."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from torchfos.base.errors import InputError
from torchfos.base.parallel import limit_torch_threads, parallel_map
from torchfos.kernels.backends.registry import BACKENDS, Backend
from torchfos.kernels.backends.selection import select_backend
from torchfos.kernels.gaussian import GaussianKernel
from torchfos.kernels.operator import KernelOperator
from torchfos.lddmm.alignment import RigidAligner
from torchfos.lddmm.integrator import GeodesicIntegrator
from torchfos.lddmm.objective import SMOOTH_VERIFICATION_LEVEL, Objective
from torchfos.lddmm.options import RegistrationOptions
from torchfos.lddmm.result import Registration
from torchfos.lddmm.solver import InitialMomenta, Solver, build_solver, choose_kernel
from torchfos.mesh.surface import Surface

# The L-BFGS history and the stages of the finest level, with a margin of two.
_BYTES_PER_VERTEX = 4096


@dataclass(frozen=True, eq=False)
class ShapeSpace:
    """All that a subject's momenta depend on, apart from the subject.

    Attributes
    ----------
    template : Surface
        In float64, on the CPU.
    size : float or None
        The RMS radius that subjects are scaled to, or None if they keep their own.
    options : RegistrationOptions
    """

    template: Surface
    size: float | None
    options: RegistrationOptions

    @cached_property
    def kernel(self) -> GaussianKernel:
        return choose_kernel(self.template, self.options)

    @property
    def has_correspondence(self) -> bool:
        return self.options.has_correspondence

    @property
    def device(self) -> torch.device:
        return self.options.selection.device

    @property
    def backend(self) -> Backend:
        return self.options.selection.backend

    @cached_property
    def operator(self) -> KernelOperator:
        """The kernel matrices at the template's vertices."""
        return KernelOperator(self.template.vertices.to(self.device), self.kernel, self.backend)

    @cached_property
    def aligner(self) -> RigidAligner:
        return RigidAligner(self.template, self.size, self.options)

    @cached_property
    def solver(self) -> Solver:
        return build_solver(self.template, self.options)

    @cached_property
    def _integrator(self) -> GeodesicIntegrator:
        mixture = self.kernel.build_mixture(1, self.operator.normalizer.unit)
        objective = Objective(self.operator.points.float(), mixture, 0, self.backend)
        return objective.get_integrator(SMOOTH_VERIFICATION_LEVEL)

    def deform_template(self, momenta: torch.Tensor) -> Surface:
        """Return the float32 template at the end of the geodesic of (s, 3) `momenta`."""
        if not momenta.isfinite().all():
            raise InputError("the momenta, and the number of steps along them, must be finite")
        normalizer, points = self.operator.normalizer, self.operator.points.float()
        state = torch.cat([points, normalizer.normalize_vectors(momenta.to(points))], 1)
        with limit_torch_threads():
            end = self._integrator.integrate(state[None]).end[0, :, :3]
        displacements = normalizer.denormalize_vectors(end - points).cpu()
        return self.template.with_vertices(self.template.vertices.float() + displacements)

    def with_device(self, device: torch.device) -> ShapeSpace:
        """Return the same space on another device, whose back end is checked anew."""
        selection = select_backend(self.options.selection.requested_name, device)
        options = dataclasses.replace(self.options, selection=selection, kernel=self.kernel)
        return ShapeSpace(self.template, self.size, options)

    def match_parts(self, surface: Surface) -> Surface:
        """Return `surface`, with its parts merged if the template has only one."""
        return surface if len(self.template.parts) > 1 else Surface(surface.vertices, surface.faces)

    def align_surface(self, surface: Surface) -> Surface:
        """Return a subject's surface in the template's pose and size, in float64 on the CPU."""
        return self.aligner(self.match_parts(surface))

    def register(
        self,
        surfaces: Sequence[Surface],
        initial_momenta: InitialMomenta = None,
        *,
        align: bool = True,
    ) -> list[Registration]:
        """Align and register one batch of subjects; the results are on the CPU.

        A batch that exhausts the device's memory is halved.
        """
        starts = list(initial_momenta or [None] * len(surfaces))
        targets = list(map(self.align_surface, surfaces)) if align else surfaces
        try:
            results = self.solver.register(targets, starts)
            return [result.to(torch.device("cpu")) for result in results]
        except torch.OutOfMemoryError:
            if len(surfaces) == 1:
                raise
        # Outside the handler, whose traceback holds the failed batch's tensors.
        halves = slice(len(surfaces) // 2), slice(len(surfaces) // 2, None)
        return [
            result
            for half in halves
            for result in self.register(targets[half], starts[half], align=False)
        ]

    def split_batches(self, indices: Sequence[int]) -> list[Sequence[int]]:
        """Divide subjects into batches that are large enough to occupy the device."""
        vertices_per_batch = BACKENDS[self.backend.name].vertices_per_batch
        if self.device.type == "cuda":
            free_bytes = torch.cuda.mem_get_info(self.device)[0]
            vertices_per_batch = min(vertices_per_batch, free_bytes // _BYTES_PER_VERTEX)
        batch_size = max(1, vertices_per_batch // len(self.template.vertices))
        return list(itertools.batched(indices, batch_size, strict=False))

    def map_batches(
        self, function: Callable[[Sequence[int]], None], indices: Sequence[int]
    ) -> None:
        """Call `function` on each batch of `indices`, in threads if the back end allows it."""
        _ = self.solver  # Built before threads share it.
        batches = self.split_batches(indices)
        if BACKENDS[self.backend.name].is_thread_safe:
            parallel_map(function, batches)
        else:
            for batch in batches:
                function(batch)
