"""Registration of one template to many subjects, with or without correspondence."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import torch

from torchfos.base.parallel import limit_torch_threads
from torchfos.kernels.gaussian import GaussianKernel
from torchfos.kernels.normalization import CoordinateNormalizer
from torchfos.lddmm.controllers import LandmarkController, MultiscaleController, OptimizationResult
from torchfos.lddmm.data_terms.landmarks import LandmarkDistance
from torchfos.lddmm.data_terms.multiscale import MultiscaleDataTermBuilder
from torchfos.lddmm.objective import Objective
from torchfos.lddmm.optimizer import BatchOptimizer, compute_rms_norm
from torchfos.lddmm.options import RegistrationOptions
from torchfos.lddmm.preconditioner import Preconditioner
from torchfos.lddmm.result import Quality, Registration, Status
from torchfos.mesh.geometry import compute_face_normals
from torchfos.mesh.surface import Surface
from torchfos.mesh.surface_distance import compute_surface_distance, count_folded_faces

type InitialMomenta = Sequence[torch.Tensor | None] | None

_MAX_FOLDED_FRACTION = 0.05
# With correspondence, the largest usable RMS distance, in RMS radii of the template.
_MAX_RELATIVE_DISTANCE = 0.1


def choose_kernel(template: Surface, options: RegistrationOptions) -> GaussianKernel:
    """Return the options' kernel, or the default one for `template`."""
    return options.kernel or GaussianKernel.for_template(template)


def build_solver(template: Surface, options: RegistrationOptions) -> Solver:
    """Prepare all that the registrations from `template` have in common."""
    return (LandmarkSolver if options.has_correspondence else SurfaceSolver)(template, options)


class Solver:
    """The template's objective and preconditioner. It may be used from several threads."""

    def __init__(self, template: Surface, options: RegistrationOptions) -> None:
        kernel, stopping = choose_kernel(template, options), options.stopping
        self.template = template.with_vertices(template.vertices.to(options.selection.device))
        self._normalizer = normalizer = CoordinateNormalizer(
            self.template.vertices.double(), kernel
        )
        if stopping.tolerance is not None:
            stopping = dataclasses.replace(stopping, tolerance=stopping.tolerance / normalizer.unit)
        self._stopping = stopping
        self._build_result = functools.partial(
            Registration, points=self.template.vertices, kernel=kernel
        )
        points = normalizer.normalize_points(self.template.vertices).float()
        mixture, backend = kernel.build_mixture(1, normalizer.unit), options.selection.backend
        self._objective = Objective(points, mixture, options.regularization, backend)
        self._preconditioner = Preconditioner(points, mixture)
        self._radius = float(compute_rms_norm(points))

    def register(
        self, targets: Sequence[Surface], initial_momenta: InitialMomenta = None
    ) -> list[Registration]:
        """Register to a batch of aligned `targets`, each from zero or its (s, 3) momenta."""
        points = self._objective.template
        starts = [
            None if momenta is None else self._normalizer.normalize_vectors(momenta.to(points))
            for momenta in initial_momenta or [None] * len(targets)
        ]
        with limit_torch_threads():
            return self._register_batch(targets, starts)

    def _register_batch(
        self, targets: Sequence[Surface], starts: Sequence[torch.Tensor | None]
    ) -> list[Registration]:
        raise NotImplementedError

    def _denormalize_result(self, result: OptimizationResult) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the (s, 3) momenta and deformed vertices in the template's coordinates."""
        momenta = self._normalizer.denormalize_vectors(result.momenta)
        deformed = self._normalizer.denormalize_points(result.deformed)
        return momenta.to(self.template.vertices), deformed.to(self.template.vertices)


class LandmarkSolver(Solver):
    """A solver for subjects whose vertices correspond to the template's."""

    def _register_batch(
        self, targets: Sequence[Surface], starts: Sequence[torch.Tensor | None]
    ) -> list[Registration]:
        landmarks = [target.vertices.to(self.template.vertices.device) for target in targets]
        data_terms = [
            LandmarkDistance(self._normalizer.normalize_points(points).float())
            for points in landmarks
        ]
        batch = BatchOptimizer(self._objective, self._preconditioner, data_terms)
        results = batch.run(
            [
                LandmarkController(batch, index, data_terms[index], self._stopping).run(
                    start, self._radius
                )
                for index, start in enumerate(starts)
            ]
        )
        return list(map(self._assess_quality, results, landmarks, strict=True))

    def _assess_quality(self, result: OptimizationResult, target: torch.Tensor) -> Registration:
        faces, unit = self.template.faces, self._normalizer.unit
        momenta, deformed = self._denormalize_result(result)
        normals = compute_face_normals(deformed, faces)
        opposes_template, opposes_target = (
            (normals * compute_face_normals(vertices, faces)).sum(1) < 0
            for vertices in (self.template.vertices, target)
        )
        folded_count = int((opposes_template & opposes_target).sum())
        # A thousandth of the widest width is no error, however small the initial distance.
        initial_residual = max(result.initial_evaluation.residual, 1e-3)
        tolerance = self._stopping.tolerance or 0
        max_residual = max(result.final_evaluation.residual + initial_residual / 10, tolerance)
        status: Status = "ok"
        if not result.verification.residual <= max_residual:
            status = "diverged"
        elif folded_count > _MAX_FOLDED_FRACTION * len(faces):
            status = "folded"
        elif not result.is_converged and result.verification.residual > initial_residual / 4:
            status = "unfinished"
        elif result.verification.residual > max(_MAX_RELATIVE_DISTANCE * self._radius, tolerance):
            status = "distant"
        quality = Quality(
            status,
            initial_distance=result.initial_evaluation.residual * unit,
            distance=result.verification.residual * unit,
            folded_faces=folded_count,
            energy=result.verification.energy * unit**2,
            iterations=result.iterations,
        )
        return self._build_result(momenta, deformed, (deformed - target).norm(dim=1), quality)


class SurfaceSolver(Solver):
    """A solver for subjects on meshes of their own, with the same parts as the template."""

    def __init__(self, template: Surface, options: RegistrationOptions) -> None:
        super().__init__(template, options)
        self._builder = MultiscaleDataTermBuilder(
            self.template.with_vertices(self.template.vertices.double()),
            self._normalizer,
            options.data_term,
            options.selection.backend,
        )

    def _register_batch(
        self, targets: Sequence[Surface], starts: Sequence[torch.Tensor | None]
    ) -> list[Registration]:
        targets = [self._builder.prepare_target(target) for target in targets]
        distances = [compute_surface_distance(self._builder.template, target) for target in targets]
        stages = [
            self._builder.build_stages(target, distance.percentile_95)
            for target, distance in zip(targets, distances, strict=True)
        ]
        data_terms = [each[0].data_term for each in stages]
        batch = BatchOptimizer(self._objective, self._preconditioner, data_terms)
        results = batch.run(
            [
                MultiscaleController(batch, index, data_terms[index], self._stopping).run(
                    start, stages[index], functools.partial(self._measure_distance, targets[index])
                )
                for index, start in enumerate(starts)
            ]
        )
        return [
            self._assess_quality(result, target, distance.rms)
            for result, target, distance in zip(results, targets, distances, strict=True)
        ]

    def _measure_distance(self, target: Surface, points: torch.Tensor) -> float:
        deformed = self._builder.template.with_vertices(self._normalizer.denormalize_points(points))
        return compute_surface_distance(deformed, target).rms / self._normalizer.unit

    def _assess_quality(
        self, result: OptimizationResult, target: Surface, initial_distance: float
    ) -> Registration:
        template, unit = self._builder.template, self._normalizer.unit
        momenta, deformed = self._denormalize_result(result)
        integration_error = unit * result.verification.error
        if not math.isfinite(integration_error):
            quality = Quality(
                "diverged", initial_distance, math.inf, 0, math.inf, result.iterations, math.inf
            )
            return self._build_result(
                momenta, deformed, torch.full((len(deformed),), math.inf), quality
            )
        surface = template.with_vertices(deformed.double())
        distance = compute_surface_distance(surface, target)
        folded_count = count_folded_faces(template, surface.vertices, target)
        max_distance = self._builder.max_distance
        status: Status = "ok"
        if integration_error > max_distance:
            status = "diverged"
        elif folded_count > _MAX_FOLDED_FRACTION * len(self.template.faces):
            status = "folded"
        elif not result.is_converged and distance.rms > initial_distance / 4:
            status = "unfinished"
        elif distance.mean > max(max_distance, (self._stopping.tolerance or 0) * unit):
            status = "distant"
        quality = Quality(
            status,
            initial_distance,
            distance.rms,
            folded_count,
            result.verification.energy * unit**2,
            result.iterations,
            distance.mean,
        )
        closest = distance.closest_points
        return self._build_result(momenta, deformed, closest.distances, quality, closest=closest)
