"""A registered cohort as blocks for tests at each vertex, in `glm` and in a fit's report."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import scipy.stats
import torch

from torchfos.base.devices import choose_working_device
from torchfos.base.errors import InputError
from torchfos.base.units import SLOPE_SUFFIX
from torchfos.config.settings import Settings
from torchfos.mesh.morphometry import estimate_rigid_component
from torchfos.mesh.smoothing import smooth_maps
from torchfos.mesh.surface import Surface
from torchfos.results.surface_maps import OrientedSurface
from torchfos.stats.design import Design
from torchfos.stats.glm import (
    GlmBlock,
    VertexTest,
    build_block_model,
    find_varying_vertices,
    fit_vertex_tests,
)
from torchfos.stats.glm_design import Factor, GlmDesign, build_glm_design
from torchfos.stats.options import DEFAULT_PERMUTATION_COUNT
from torchfos.workflows.blocks import SHAPE, SHAPE_SLOPE
from torchfos.workflows.longitudinal import resize_shapes
from torchfos.workflows.registered_cohort import RegisteredCohort, RegisteredShapes

logger = logging.getLogger(__name__)

SHAPE_AREA, SHAPE_VECTOR = f"{SHAPE}_area", f"{SHAPE}_vector"
# The Bonferroni level at which shapes differ clearly enough to have biased their alignment.
_BIAS_LEVEL = 0.01


def restore_sizes(shapes: RegisteredShapes, aligned: torch.Tensor, settings: Settings) -> None:
    """Give the (n, s, 3) `aligned` vertices their own sizes in place, unless `keep_size` is false.

    At a common size, a region that did not change moves outward wherever another one shrinks.
    """
    if settings.maps_keep_size:
        resize_shapes(shapes.space, aligned, shapes.sizes)


def build_displacement_blocks(
    displacements: torch.Tensor,
    surface: OrientedSurface,
    design: GlmDesign,
    settings: Settings,
    suffix: str = "",
) -> list[GlmBlock]:
    """Return the outward and the vector block of (n, s, 3) `displacements`, which are modified."""
    is_used = torch.from_numpy(surface.vertex_areas > 0)
    vectors = GlmBlock(SHAPE_VECTOR + suffix, displacements, design, is_used)
    # A slope has one scale for each person, so it keeps the change of size.
    _remove_alignment_bias(vectors, surface, with_scaling=not (settings.maps_keep_size or suffix))
    normals = torch.from_numpy(surface.vertex_normals).to(displacements)
    outward = displacements.new_empty(displacements.shape[:2])
    for row, field in enumerate(displacements):
        torch.linalg.vecdot(field, normals, out=outward[row])
    return [GlmBlock(SHAPE + suffix, outward, design, is_used), vectors]


def _remove_alignment_bias(block: GlmBlock, surface: OrientedSurface, with_scaling: bool) -> None:
    """Subtract from each coefficient's field the rigid motion of the region that did not change.

    This uses the tested term, which resampling does not repeat. So it applies only to a field that
    is significant without it, and under the null hypothesis the data stay as they are.
    """
    values, mask = block.values, find_varying_vertices(block.values, block.mask)
    if not mask.any():
        return
    model = build_block_model(block.design, values, mask)
    fields, standard_errors = model.estimate_coefficients(model.compute_residuals(values, mask))
    degrees_of_freedom = model.compute_interval_degrees_of_freedom().cpu().numpy()
    thresholds = scipy.stats.t.isf(_BIAS_LEVEL / 2 / fields.numel(), degrees_of_freedom)
    points, motion = surface.mesh.vertices[mask].to(fields), torch.zeros_like(values[0])
    for field, errors, threshold, column in zip(
        fields, standard_errors, thresholds, block.design.tested.T, strict=True
    ):
        if (field.abs() > threshold * errors).any():
            rigid = estimate_rigid_component(points, field, errors, with_scaling=with_scaling)
            motion[mask] = rigid.to(motion)
            values.flatten(1).addr_(column.to(values), motion.flatten(), alpha=-1)


def smooth_block(block: GlmBlock, template: Surface, fwhm: float) -> GlmBlock:
    """Return `block` smoothed within the vertices that are to be tested."""
    mask = find_varying_vertices(block.values, block.mask)
    return replace(block, values=smooth_maps(template, block.values, fwhm, mask), mask=mask)


def run_fit_vertex_tests(
    registered: RegisteredCohort,
    features: Mapping[str, torch.Tensor],
    factors: Sequence[Factor],
    design: Design,
    settings: Settings,
) -> dict[str, VertexTest]:
    """Test a fit's outcome on its `features`, as one family. The shapes among them are modified.

    The p-value of shape is the lower of those of its outward displacement and of its vector.
    """
    options = settings.build_inference_options()
    permutations = settings.validation.permutations
    options = replace(
        options,
        permutation_count=DEFAULT_PERMUTATION_COUNT if permutations is None else permutations,
    )
    count, device, is_testable = (
        len(registered.metadata),
        choose_working_device(settings.device),
        True,
    )
    try:
        glm_design = build_glm_design(factors, design, count, device)
    except InputError as error:
        logger.warning(f"the maps of the difference are not testable: {error}")
        glm_design, is_testable = build_glm_design(factors, Design(), count, device), False
    surface = OrientedSurface.from_surface(registered.template)

    def iterate_blocks() -> Iterator[GlmBlock]:
        for name, values in features.items():
            if values.ndim == 2:
                yield GlmBlock(name, values, glm_design, registered.mask)
            elif name == SHAPE_SLOPE:
                yield from build_displacement_blocks(
                    values, surface, glm_design, settings, SLOPE_SUFFIX
                )
            elif registered.shapes:
                restore_sizes(registered.shapes, values, settings)
                values -= surface.mesh.vertices
                yield from build_displacement_blocks(values, surface, glm_design, settings)

    template, fwhm = registered.template, settings.glm.smoothing
    blocks = (smooth_block(block, template, fwhm) for block in iterate_blocks())
    tests = fit_vertex_tests(blocks, template, options)
    for name in tests.keys() & {SHAPE, SHAPE_SLOPE}:
        outward, tests[name] = tests[name], tests.pop(name.replace(SHAPE, SHAPE_VECTOR))
        if outward.p_value is not None and (vector_p_value := tests[name].p_value) is not None:
            p_value = np.fmin(outward.p_value, vector_p_value)
            tests[name] = replace(tests[name], p_value=p_value)
    for test in () if is_testable else tests.values():
        if test.p_value is not None:
            test.p_value[np.isfinite(test.p_value)] = 1
    return tests
