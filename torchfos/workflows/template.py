"""The choice of a study's template. A run keeps its own as its cohort grows."""

import logging
import math

import numpy as np
import torch

from torchfos.base.errors import InputError
from torchfos.cohort.cohort import Cohort
from torchfos.cohort.validation import check_part_names
from torchfos.config.settings import Settings
from torchfos.lddmm.alignment import compute_size
from torchfos.lddmm.shape_space import ShapeSpace
from torchfos.lddmm.template import build_shape_space, sample_evenly
from torchfos.mesh.procrustes import align_vertices
from torchfos.mesh.surface import Surface
from torchfos.store.keys import hash_surface, hash_template_method
from torchfos.store.run_directory import RunDirectory
from torchfos.store.template import StoredTemplate, read_template, write_template
from torchfos.workflows.registered_cohort import list_surfaces

logger = logging.getLogger(__name__)

_SIZE_TOLERANCE = 0.01  # Relative; it applies where the standard error is smaller.


def choose_space(
    cohort: Cohort, settings: Settings, run: RunDirectory | None, *, new_template: bool = False
) -> ShapeSpace:
    """Return the space around the user's template, the run's stored one, or the cohort's mean.

    The run's template is kept only while it represents the cohort.
    """
    options, surfaces = settings.build_registration_options(), list_surfaces(cohort)
    keep_size, iteration_count = bool(settings.keep_size), settings.registration.template_rounds
    for reason in options.selection.fallback_reasons:
        logger.warning(f"not using {reason}")
    if not options.has_correspondence:
        _check_remeshing(cohort, iteration_count)
        check_part_names(surfaces, cohort.metadata, cohort.parts)
        logger.warning(
            f"without correspondence, surfaces are aligned and matched by {options.data_term}"
        )
    mesh = cohort.template or surfaces[0]
    if len(mesh.parts) == 1:  # The subjects' parts are merged.
        (name,) = mesh.parts
        surfaces = [Surface(s.vertices, s.faces, {name: len(s.vertices)}) for s in surfaces]

    def build_space() -> ShapeSpace:
        return build_shape_space(
            surfaces,
            options,
            cohort.template,
            keep_size=keep_size,
            iteration_count=iteration_count,
            format_subject=cohort.metadata.format_subject,
        )[0]

    if not run or (cohort.template and not iteration_count):
        return build_space()
    method_hash = hash_template_method(
        mesh,
        options,
        is_initial_template=cohort.template is not None,
        keep_size=keep_size,
        iteration_count=iteration_count,
    )
    hashes = [hash_surface(surface, options.has_correspondence) for surface in surfaces]
    stored = None if new_template else read_template(run, list(mesh.parts))
    if stored and stored.method_hash == method_hash:
        space = ShapeSpace(stored.surface, None if keep_size else stored.size, options)
        if set(stored.surface_hashes) == set(hashes):
            return space
        is_procrustes_mean = options.has_correspondence and not iteration_count
        if _represents_cohort(stored, space, surfaces, hashes, is_procrustes_mean):
            logger.warning(
                "the surfaces have changed, but the run keeps its template, and so its "
                "registrations; `--new-template` builds another"
            )
            return space
        logger.warning("the run's template no longer represents its surfaces, so it is rebuilt")
    space = build_space()
    size = space.size or compute_size(space.template, options.has_correspondence)
    sample_hashes = hashes
    if not options.has_correspondence and iteration_count is None:
        sizes = [compute_size(surface, False) for surface in surfaces]
        sample_hashes = sample_evenly([hashes[row] for row in np.argsort(sizes, stable=True)])
    write_template(run, StoredTemplate(space.template, size, method_hash, hashes, sample_hashes))
    return space


def _represents_cohort(
    stored: StoredTemplate,
    space: ShapeSpace,
    surfaces: list[Surface],
    hashes: list[str],
    is_procrustes_mean: bool,
) -> bool:
    """Return whether the `stored` template can serve `surfaces`, which differ from its own.

    It must come from more than half of them. If any of its own was corrected or removed, it must be
    within one standard error of their mean in size and shape. Only a Procrustes mean can be
    compared in shape without registration; any other must have kept its whole sample.
    """
    stored_hashes = set(stored.surface_hashes)
    if 2 * len(stored_hashes.intersection(hashes)) <= max(len(stored_hashes), len(set(hashes))):
        return False
    if stored_hashes.issubset(hashes):
        return True
    sizes = np.array([compute_size(surface, space.has_correspondence) for surface in surfaces])
    size_tolerance = max(sizes.std() / math.sqrt(len(sizes)), _SIZE_TOLERANCE * stored.size)
    if space.size and abs(sizes.mean() - space.size) > size_tolerance:
        return False
    if not is_procrustes_mean:
        return set(stored.sample_hashes).issubset(hashes)
    template = stored.surface.vertices
    residual_sum, squared_sum = torch.zeros_like(template), 0.0
    for surface in surfaces:
        residual = align_vertices(surface.vertices, template, space.size) - template
        residual_sum += residual
        squared_sum += float(residual.square().sum())
    # Under sampling error alone, the two sides have equal expectations.
    return float(residual_sum.square().sum()) <= squared_sum


def _check_remeshing(cohort: Cohort, iteration_count: int | None) -> None:
    if cohort.template:
        return
    if iteration_count == 0:
        raise InputError(
            "registration.template_rounds: with 0, the template would be one subject's surface; "
            "omit the setting, or give a `template`"
        )
    if cohort.mask is not None or cohort.atlas:
        raise InputError("without correspondence, a `mask` or `atlas` needs a `template` to lie on")
