"""Template estimation: Algorithm 1 of Lila et al. 2024.

Each iteration aligns and registers every subject, and shoots the template along the mean momenta.
At the cohort's mean shape they are zero.
"""

import itertools
import logging
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torchfos.base.errors import InputError
from torchfos.base.progress import report_progress
from torchfos.base.torch_modes import use_default_modes
from torchfos.kernels.gaussian import GaussianKernel
from torchfos.lddmm.alignment import check_sizes, compute_size, compute_typical_size
from torchfos.lddmm.optimizer import compute_rms_norm
from torchfos.lddmm.options import RegistrationOptions, StoppingCriteria
from torchfos.lddmm.registration import build_options, parse_surfaces
from torchfos.lddmm.result import FAILURE_DESCRIPTIONS, Registration
from torchfos.lddmm.shape_space import ShapeSpace
from torchfos.lddmm.shooting import shoot
from torchfos.lddmm.template_initialization import build_initial_template
from torchfos.mesh.converters import convert_mesh
from torchfos.mesh.procrustes import compute_mean_shape
from torchfos.mesh.surface import Surface

logger = logging.getLogger(__name__)

# For a template made from meshes that differ, unless the user sets the number of iterations.
_DEFAULT_ITERATION_COUNT, _DEFAULT_SUBJECT_COUNT = 3, 40
_MIN_SUBSAMPLE_SIZE = 10


@dataclass(frozen=True, eq=False)
class TemplateEstimate:
    """A mean shape, and the convergence of its estimation.

    Attributes
    ----------
    template : Surface
        In float64, on the CPU.
    registrations : list of Registration
        From it to each aligned subject, optimized from zero momenta.
    mean_velocities : list of float
        The RMS length of the subjects' mean velocity: initially, and after each iteration.
    kernel : GaussianKernel
        That of the registrations.
    """

    template: Surface
    registrations: list[Registration]
    mean_velocities: list[float]
    kernel: GaussianKernel


def build_shape_space(
    surfaces: Sequence[Surface],
    options: RegistrationOptions,
    initial_template: Surface | None = None,
    *,
    keep_size: bool = False,
    iteration_count: int | None = None,
    format_subject: Callable[[int], str] = "surfaces[{}]".format,
) -> tuple[ShapeSpace, list[float]]:
    """Return the space around a template, and the RMS mean velocity before each iteration.

    The template starts as `initial_template`, whose size subjects are scaled to; or else as the
    Procrustes mean or, without correspondence, a remeshed subject. Only the last is refined if
    `iteration_count` is None.
    """
    is_default_schedule = iteration_count is None
    sizes = [compute_size(surface, options.has_correspondence) for surface in surfaces]
    size, reference_size = compute_typical_size(sizes), statistics.median(sizes)
    if initial_template:
        template = initial_template.with_vertices(initial_template.vertices.double())
        size = reference_size = compute_size(template, options.has_correspondence)
    if keep_size:
        check_sizes(sizes, reference_size, format_subject)
    subject_size = None if keep_size else size
    if not initial_template and options.has_correspondence:
        shapes = [surface.vertices for surface in surfaces]
        template = surfaces[0].with_vertices(
            compute_mean_shape(shapes, subject_size, reflect=options.reflect)
        )
    elif not initial_template:
        # In order of size, so that the order of the subjects does not matter.
        surfaces = [surfaces[index] for index in sorted(range(len(sizes)), key=sizes.__getitem__)]
        if iteration_count is None:
            iteration_count, surfaces = _DEFAULT_ITERATION_COUNT, sample_evenly(surfaces)
        template = build_initial_template(surfaces, size, reflect=options.reflect)
    space = ShapeSpace(template, subject_size, options)
    return _refine_template(space, surfaces, iteration_count or 0, subsample=is_default_schedule)


def sample_evenly[T](items: Sequence[T]) -> list[T]:
    """Return the subjects that a default template uses, of `items` in order of size."""
    sample_size = min(_DEFAULT_SUBJECT_COUNT, len(items))
    return [items[(2 * i + 1) * len(items) // (2 * sample_size)] for i in range(sample_size)]


def _refine_template(
    space: ShapeSpace, surfaces: Sequence[Surface], iteration_count: int, *, subsample: bool
) -> tuple[ShapeSpace, list[float]]:
    """With `subsample`, each iteration uses half the subjects of the next, which corrects it."""
    initial_momenta: list[torch.Tensor | None] = [None] * len(surfaces)
    # Only landmarks pull tangentially. Any other optimization that started on its subject would
    # stay there, and the template's vertices would not move along the surface.
    warm_start_fraction, velocities = 1 if space.has_correspondence else 0.5, []
    for iteration in range(iteration_count):
        task = f"Template, iteration {iteration + 1} of {iteration_count}"
        stride = 2 ** (iteration_count - 1 - iteration) if subsample else 1
        rows = slice(None, None, max(1, min(stride, len(surfaces) // _MIN_SUBSAMPLE_SIZE)))
        results = _register_all(space, surfaces[rows], initial_momenta[rows], task)
        mean, velocity = _compute_mean_momenta(space, results)
        velocities.append(velocity)
        # From the moved template, a subject is approximately at its momenta minus the mean.
        initial_momenta = [None] * len(surfaces)
        initial_momenta[rows] = [
            warm_start_fraction * (result.momenta - mean) if result.quality.status == "ok" else None
            for result in results
        ]
        center = space.template.vertices.mean(0)
        centered = (space.template.vertices - center).float()
        moved = shoot(centered, mean.to(space.device), space.kernel, backend=space.backend.name)
        template = space.template.with_vertices(moved.cpu().double() + center)
        space = ShapeSpace(template, space.size, space.options)
    if velocities:
        logger.warning(
            "the template was estimated from %d subjects; its RMS displacement per iteration: %s",
            len(surfaces),
            ", ".join(f"{velocity:.2g}" for velocity in velocities),
        )
    return space, velocities


def _register_all(
    space: ShapeSpace,
    surfaces: Sequence[Surface],
    initial_momenta: Sequence[torch.Tensor | None],
    task: str,
) -> list[Registration]:
    results: dict[int, Registration] = {}
    completed = itertools.count(1)

    def register_batch(batch: Sequence[int]) -> None:
        batch_results = space.register(
            [surfaces[index] for index in batch], [initial_momenta[index] for index in batch]
        )
        for index, result in zip(batch, batch_results, strict=True):
            results[index] = result
            report_progress(task, next(completed), len(surfaces))

    report_progress(task, 0, len(surfaces))
    space.map_batches(register_batch, range(len(surfaces)))
    return [results[index] for index in range(len(surfaces))]


def _compute_mean_momenta(
    space: ShapeSpace, results: Sequence[Registration]
) -> tuple[torch.Tensor, float]:
    """Return the (s, 3) mean momenta of the valid registrations, and their RMS velocity."""
    momenta = [result.momenta for result in results if result.quality.status == "ok"]
    if 2 * len(momenta) <= len(results):
        status = statistics.mode(s for result in results if (s := result.quality.status) != "ok")
        raise InputError(
            f"no template can be estimated: {len(results) - len(momenta)} of {len(results)} "
            f"registrations failed (most often: {FAILURE_DESCRIPTIONS[status]}). Check that the "
            "surfaces show one organ in one unit, or start from another template"
        )
    mean = (sum(momenta[1:], momenta[0]) / len(momenta)).float()
    return mean, float(compute_rms_norm(space.operator.apply(mean[None])[0]))


@use_default_modes()
def estimate_template(
    surfaces: Sequence[Any],
    initial_template: Any = None,
    *,
    rounds: int = 5,
    keep_size: bool = False,
    kernel: GaussianKernel | None = None,
    regularization: float = RegistrationOptions.regularization,
    data_term: str = "auto",
    tolerance: float | None = None,
    max_iterations: int = StoppingCriteria.max_iterations,
    device: str = "auto",
    backend: str = "auto",
) -> TemplateEstimate:
    """Find the mean shape of surfaces, whether or not their vertices correspond.

    Parameters
    ----------
    surfaces : list of meshes
        In any pose.
    initial_template : mesh, optional
        Its mesh is kept. By default the Procrustes mean or, without correspondence, an even mesh
        of the most central surface.
    rounds : int
        Number of template updates. Each starts its optimizations from the previous results; a
        final pass, from zero momenta, gives the registrations.
    keep_size : bool
        Keep each surface's size, instead of scaling all to their mean size.
    kernel, regularization, data_term, tolerance, max_iterations, device, backend
        As for `register`.
    """
    surfaces = parse_surfaces(surfaces)
    initial_template = None if initial_template is None else convert_mesh(initial_template)
    if not isinstance(rounds, int) or rounds < 0:
        raise InputError(f"rounds must be an integer that is not negative, but is {rounds}")
    meshes = [
        surface.with_vertices(surface.vertices.cpu())
        for surface in parse_surfaces([initial_template or surfaces[0], *surfaces])
    ]
    stopping = StoppingCriteria(tolerance, max_iterations)
    options = build_options(meshes, kernel, regularization, stopping, data_term, device, backend)
    template, *surfaces = meshes
    if initial_template and not keep_size:
        size, *sizes = (compute_size(mesh, options.has_correspondence) for mesh in meshes)
        points = template.vertices.double()
        template = template.with_vertices(
            points.mean(0).lerp(points, compute_typical_size(sizes) / size)
        )
    space, velocities = build_shape_space(
        surfaces,
        options,
        initial_template and template,
        keep_size=keep_size,
        iteration_count=rounds,
    )
    results = _register_all(space, surfaces, [None] * len(surfaces), "Registering")
    velocities.append(_compute_mean_momenta(space, results)[1])
    return TemplateEstimate(space.template, results, velocities, space.kernel)
