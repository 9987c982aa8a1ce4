"""Registration of a template to a subject: equation (23) of Lila et al. 2024."""

import dataclasses
import math
import numbers
from collections.abc import Sequence
from typing import Any, cast, get_args

import numpy as np
import torch

from torchfos.base.arrays import parse_points
from torchfos.base.errors import InputError
from torchfos.base.torch_modes import use_default_modes
from torchfos.kernels.backends.selection import select_backend
from torchfos.kernels.gaussian import GaussianKernel, require_kernel
from torchfos.lddmm.options import DataTermName, RegistrationOptions, StoppingCriteria
from torchfos.lddmm.result import Registration
from torchfos.lddmm.shape_space import ShapeSpace
from torchfos.lddmm.shooting import shoot
from torchfos.mesh.converters import convert_mesh, is_mesh
from torchfos.mesh.geometry import compute_face_areas
from torchfos.mesh.surface import Surface
from torchfos.mesh.validation import have_same_faces


def build_options(
    surfaces: Sequence[Surface],
    kernel: GaussianKernel | None,
    regularization: float,
    stopping: StoppingCriteria,
    data_term: str,
    device: str,
    backend: str,
) -> RegistrationOptions:
    """Validate a user's arguments and resolve `auto`; `surfaces` starts with the template."""
    if data_term not in (names := ("auto", *get_args(DataTermName.__value__))):
        raise InputError(f"data_term: '{data_term}' is not one of {', '.join(names)}")
    for name, value in (("regularization", regularization), *vars(stopping).items()):
        is_default = name == "tolerance" and value is None
        if not (is_default or (isinstance(value, numbers.Real) and 0 <= float(value) < math.inf)):
            raise InputError(f"{name} must be a number that is not negative, but is {value!r}")
    if kernel is not None:
        require_kernel(kernel)
    if not all(surface.vertices.isfinite().all() for surface in surfaces):
        raise InputError("the vertices of the template and the target must be finite")
    template = surfaces[0]
    other_counts = {len(surface.vertices) for surface in surfaces} - {len(template.vertices)}
    if data_term == "auto":
        is_same_mesh = not other_counts and all(
            have_same_faces(surface.faces.cpu(), template.faces.cpu()) for surface in surfaces
        )
        data_term = "landmarks" if is_same_mesh else "varifold"
    selection = select_backend(backend, device)
    options = RegistrationOptions(
        cast(DataTermName, data_term), selection, kernel, regularization, stopping
    )
    if options.has_correspondence and other_counts:
        raise InputError(
            f"the template has {len(template.vertices):,} vertices and the target "
            f"{min(other_counts):,}; they must correspond for `data_term` = landmarks"
        )
    if not options.has_correspondence and not all(compute_face_areas(s).any() for s in surfaces):
        raise InputError("surfaces that do not correspond must have faces with an area")
    return options


def parse_surfaces(meshes: Sequence[Any]) -> list[Surface]:
    """Convert meshes, detached from autograd. Parts are merged unless all have the same names."""
    if not isinstance(meshes, Sequence) or isinstance(meshes, str) or not meshes:
        raise InputError("surfaces: give a list with one mesh per subject")
    surfaces = list(map(convert_mesh, meshes))
    keep_parts = len({tuple(surface.parts) for surface in surfaces}) == 1
    return [
        Surface(surface.vertices.detach(), surface.faces, surface.parts if keep_parts else None)
        for surface in surfaces
    ]


def parse_targets(target: Any, template: Surface) -> tuple[list[Any], bool]:
    """Return the meshes of one `target` or of a batch, and whether it is a batch.

    An (s, 3) or (b, s, 3) array holds vertices on the template's faces.
    """
    if isinstance(target, list) or (isinstance(target, tuple) and all(map(is_mesh, target))):
        return [mesh for each in target for mesh in parse_targets(each, template)[0]], True
    if not isinstance(target, torch.Tensor | np.ndarray):
        return [target], False
    (vertices,) = parse_points(target=target)
    if vertices.shape[-2] != len(template.vertices):
        raise InputError(
            f"target: has {vertices.shape[-2]:,} vertices and the template "
            f"{len(template.vertices):,}; pass a mesh, such as a (vertices, faces) pair"
        )
    batch = vertices.reshape(-1, *template.vertices.shape)
    return list(map(template.with_vertices, batch)), vertices.ndim > 2


@use_default_modes()
def register(
    template: Any,
    target: Any,
    kernel: GaussianKernel | None = None,
    regularization: float = RegistrationOptions.regularization,
    *,
    data_term: str = "auto",
    tolerance: float | None = None,
    max_iterations: int = StoppingCriteria.max_iterations,
    device: str = "auto",
    backend: str = "auto",
) -> Any:
    """Find the momenta whose geodesic deforms `template` into `target`, without aligning them.

    Parameters
    ----------
    template : mesh
    target : mesh, or a list of meshes
        An (s, 3) or (b, s, 3) array stands for meshes with the template's faces.
    kernel : GaussianKernel, optional
        By default, `GaussianKernel.for_template(template)`.
    regularization : float
        Weight of the energy pᵀKp against the sum of squared distances.
    data_term : {"auto", "landmarks", "currents", "varifold", "sinkhorn"}
        `auto` is landmarks if the two have the same faces, and otherwise the varifold.
    tolerance : float, optional
        RMS distance to stop at; 0 runs to the optimum. By default the optimization stops once
        progress has slowed and, with landmarks, 3.3% of the initial distance remains.
    max_iterations : int
        Limit of gradient evaluations.
    device, backend : str
        As in a study file.

    Returns
    -------
    Registration, or a list for a list of targets
        With the template's dtype and device. Check `quality.status` before you use it.
    """
    meshes, is_batch = parse_targets(target, template := convert_mesh(template))
    template, *targets = surfaces = parse_surfaces([template, *meshes])
    stopping = StoppingCriteria(tolerance, max_iterations)
    options = build_options(surfaces, kernel, regularization, stopping, data_term, device, backend)
    space, results = ShapeSpace(template, None, options), dict[int, Registration]()

    def register_batch(indices: Sequence[int]) -> None:
        batch = space.register([targets[index] for index in indices], align=False)
        for index, result in zip(indices, batch, strict=True):
            results[index] = _match_precision(result.to(template.vertices.device), targets[index])

    space.map_batches(register_batch, range(len(targets)))
    return [results[index] for index in range(len(targets))] if is_batch else results[0]


def _match_precision(result: Registration, target: Surface) -> Registration:
    """The optimization is in float32; for a float64 template, integrate its result in float64."""
    if result.points.dtype != torch.float64 or result.quality.status == "diverged":
        return result
    deformed, distances = shoot(result.points, result.momenta, result.kernel), result.distances
    if not result.closest:
        distances = (deformed - target.vertices.to(deformed)).norm(dim=1)
    return dataclasses.replace(result, deformed=deformed, distances=distances)
