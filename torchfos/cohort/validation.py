"""Validation of a cohort's maps and meshes, subject by subject to limit memory use.

A check raises an `InputError` for invalid data, and returns its notes about tolerable defects.
"""

import functools
from collections.abc import Collection
from itertools import accumulate

import numpy as np
import torch

from torchfos.base.errors import ErrorCollector, InputError
from torchfos.base.formatting import format_count, format_index_list, format_indices, format_list
from torchfos.base.parallel import parallel_map
from torchfos.cohort.geometry import CorrespondingMeshes, Geometry, IndependentMeshes, TemplateMaps
from torchfos.cohort.metadata import SubjectMetadata
from torchfos.mesh.surface import Surface
from torchfos.mesh.validation import (
    UNRELATED_DISTANCE,
    count_stretched_edges,
    diagnose_correspondence,
    find_degenerate_faces,
    find_unused_vertices,
    has_local_defect,
)

_MAX_CHUNK_ELEMENTS = 2**20
_MAX_DEFECT_FRACTION = 0.1  # Of the common mesh's faces or vertices.
_MAX_NOISE_DISTANCE = 0.5  # Procrustes distance.


def find_used_vertices(name: str, values: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
    """Return the (s,) `mask` without the vertices where the (n, s) map is missing or constant."""
    is_informative, _ = classify_vertices(values)
    is_used = is_informative if mask is None else is_informative & mask
    if not is_used.any():
        scope = "" if mask is None else " in the mask"
        raise InputError(f"map '{name}': is the same in every subject at every vertex{scope}")
    return is_used


def classify_vertices(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the (s,) masks of the informative and the incomplete vertices of an (n, s) map.

    An informative vertex is finite in every subject and, if n > 1, not constant. An incomplete one
    is missing in some subjects and nonzero in others, unlike a medial wall that mixes 0 and NaN.
    """
    low, high = torch.full_like(values[0], torch.inf), torch.full_like(values[0], -torch.inf)
    is_missing = torch.zeros_like(low, dtype=torch.bool)
    for rows in values.split(max(1, _MAX_CHUNK_ELEMENTS // values.shape[1])):
        is_missing |= (rows * 0).sum(0).isnan()
        low = low.minimum(rows.nan_to_num(torch.inf, torch.inf, torch.inf).amin(0))
        high = high.maximum(rows.nan_to_num(-torch.inf, -torch.inf, -torch.inf).amax(0))
    is_varying = (low < high) | (len(values) == 1)
    return ~is_missing & is_varying, is_missing & ((low < 0) | (high > 0))


def check_maps(
    geometry: Geometry, metadata: SubjectMetadata, mask: torch.Tensor | None
) -> list[str]:
    """Reject values that are missing in some subjects, and note the excluded vertices."""
    errors, notes = ErrorCollector(), []

    def add_error(row: int, name: str, cause: str) -> None:
        errors.append(f"{metadata.format_subject(row, f'maps.{name}')}: map '{name}' {cause}")

    def check_finite(row: int, name: str, is_missing: torch.Tensor, remedy: str) -> None:
        if is_missing.any():
            vertices = format_indices(is_missing, "vertex", "vertices")
            add_error(
                row, name, f"is NaN or infinite at {vertices}; {remedy}, or remove the subject"
            )

    if isinstance(geometry, IndependentMeshes):
        for name, subject_values in geometry.maps.items():
            for row, values in enumerate(subject_values):
                if values.shape == (vertex_count := len(geometry.surfaces[row].vertices),):
                    check_finite(row, name, ~values.isfinite(), "fill them in")
                else:
                    cause = f"has shape {tuple(values.shape)}, but the surface has"
                    add_error(row, name, f"{cause} {vertex_count:,} vertices")
    else:
        for name, values in geometry.maps.items():
            is_informative, is_incomplete = classify_vertices(values)
            is_in_mask = torch.ones_like(is_incomplete) if mask is None else mask
            is_incomplete &= is_in_mask
            if not (is_incomplete | is_informative).any() and not values[0].isfinite().any():
                add_error(0, name, "has only missing values")
            elif excluded_count := int((is_in_mask & ~is_informative & ~is_incomplete).sum()):
                notes.append(
                    f"map '{name}': excluding {format_count(excluded_count, 'vertex', 'vertices')} "
                    "missing or constant in every subject"
                )
            for row in range(len(values)) if is_incomplete.any() else ():
                is_missing = is_incomplete & ~values[row].isfinite()
                check_finite(row, name, is_missing, "fill them in, give a `mask` without them")
    errors.raise_if_any()
    return notes


def check_meshes(
    geometry: Geometry,
    metadata: SubjectMetadata,
    mask: torch.Tensor | None,
    accept: Collection[str],
) -> list[str]:
    """Reject meshes that would give NaN or meaningless results, and note harmless defects."""
    errors, template = ErrorCollector(), geometry.template
    if template and (defect := _find_coordinate_defect(template)):
        errors.append(f"template: {defect}")
    surfaces = [] if isinstance(geometry, TemplateMaps) else geometry.surfaces
    valid_rows, defects, is_always_degenerate = [], [], None
    for row, defect in enumerate(parallel_map(_find_coordinate_defect, surfaces)):
        if defect:
            errors.append(f"{metadata.format_subject(row)}: {defect}")
        else:
            valid_rows.append(row)
    # Masks are not kept, as together they would be nearly as large as the vertices.
    face_indices = parallel_map(
        lambda row: np.flatnonzero(find_degenerate_faces(surfaces[row])), valid_rows
    )
    for row, indices in zip(valid_rows, face_indices, strict=True):
        if len(indices):
            faces_text = format_index_list(indices.tolist(), "zero-area face")
            defects.append(f"{metadata.format_subject(row)} has {faces_text}")
    if isinstance(geometry, CorrespondingMeshes) and valid_rows:
        is_always_degenerate = torch.zeros(len(geometry.faces), dtype=torch.bool)
        is_always_degenerate[functools.reduce(np.intersect1d, face_indices)] = True
    notes = [f"registration continues, though {format_list(defects, 3)}"] if defects else []

    if (faces := geometry.faces) is not None:
        location = f"every surface, as of {metadata.format_subject(0)}"
        if template:
            location = ": ".join(["template", *metadata.files.get("template", [])[:1]])
            faces, is_always_degenerate = template.faces, find_degenerate_faces(template)
        is_unused = find_unused_vertices(faces, sum(geometry.parts.values()))
        if mask is not None and is_always_degenerate is not None:
            is_always_degenerate &= mask[faces].all(1)
            is_unused &= mask
        for is_invalid, *nouns in (
            (is_always_degenerate, "zero-area face"),
            (is_unused, "unused vertex", "unused vertices"),
        ):
            if is_invalid is None or not is_invalid.any():
                continue
            message = f"{location}: has {format_indices(is_invalid, *nouns)}"
            if is_invalid.float().mean() > _MAX_DEFECT_FRACTION:
                errors.append(f"{message}; repair the mesh, or give a `mask` without them")
            else:
                notes.append(f"{message}, which the maps' finite elements omit")
    if isinstance(geometry, CorrespondingMeshes) and valid_rows:
        rows = np.array(valid_rows)
        with errors.collect_errors():
            notes += check_correspondence(
                geometry.select_subjects(rows), metadata.select_subjects(rows), template, accept
            )
    errors.raise_if_any()
    return notes


def _find_coordinate_defect(surface: Surface) -> str | None:
    if not len(surface.faces):
        return "has no faces"
    low, high = surface.vertices.aminmax()
    if not (high - low).isfinite():
        vertices = format_indices(~surface.vertices.isfinite().all(1), "vertex", "vertices")
        return f"has NaN or infinite coordinates at {vertices}"
    if torch.equal(surface.vertices[1:], surface.vertices[:-1]):
        return "has all its vertices at one point"
    return None


def check_correspondence(
    geometry: CorrespondingMeshes,
    metadata: SubjectMetadata,
    template: Surface | None,
    accept: Collection[str],
) -> list[str]:
    """Reject subjects with another vertex order, unless in `accept`, and note outliers."""
    whole = template or Surface(geometry.vertices[0], geometry.faces)
    comparisons = [("", 0, whole)]
    if has_parts := len(geometry.parts) > 1:
        parts = Surface(whole.vertices, whole.faces, geometry.parts).split_parts()
        # The whole surface reveals swapped parts. Its edges are checked with the parts.
        comparisons = [("", 0, Surface(whole.vertices, whole.faces[:0]))]
        starts = accumulate(geometry.parts.values(), initial=0)
        comparisons += [(f" (part {name})", next(starts), part) for name, part in parts.items()]
    messages, outlier_ids = dict[int, str](), dict[str, None]()
    for suffix, start, mesh in comparisons:
        shapes = geometry.vertices.narrow(1, start, len(mesh.vertices))
        result = diagnose_correspondence(shapes, mesh.faces, mesh.vertices if template else None)
        reference = f"subject {metadata.ids[result.reference_index]}"
        reference = "the template" if template else reference
        swap_hint = ", or its parts are swapped" if has_parts and not suffix else ""
        expected = mesh.vertices if template else shapes[result.reference_index]
        # The plausibility checks name noise, and the vertices of a spike.
        for row in np.flatnonzero(result.best_distance >= _MAX_NOISE_DISTANCE).tolist():
            stretched_count = count_stretched_edges(shapes[row], expected, mesh.faces)
            is_permuted = stretched_count or result.best_distance[row] > UNRELATED_DISTANCE
            if metadata.ids[row] in accept or not is_permuted:
                continue
            if has_local_defect(
                geometry.vertices[row],
                template or Surface(geometry.vertices[result.reference_index], geometry.faces),
            ):
                continue
            messages.setdefault(
                row,
                f"{metadata.format_subject(row)}{suffix}: has lost correspondence with "
                f"{reference}, though their faces agree (residual {result.distance[row]:.0%} of "
                f"its size; {stretched_count:,} stretched edges); its vertex "
                f"order differs{swap_hint}. Restore the order, or register without correspondence "
                "(`registration.data_term: varifold`)",
            )
        outlier_ids |= {metadata.ids[row]: None for row in np.flatnonzero(result.is_outlier)}
    ErrorCollector(messages[row] for row in sorted(messages)).raise_if_any()
    note = f"outlying shapes; inspect their orientation and quality: {format_list(outlier_ids)}"
    return [note] if outlier_ids else []


def check_part_names(
    surfaces: list[Surface], metadata: SubjectMetadata, part_names: Collection[str]
) -> None:
    """Require each subject to have the template's parts, in order, if it has several."""
    ErrorCollector(
        f"{metadata.format_subject(row)}: has the parts {format_list(surface.parts)}, but parts "
        f"are matched by name, and the template has {format_list(part_names)}; give these, in "
        "this order"
        for row, surface in enumerate(surfaces)
        if len(part_names) > 1 and list(surface.parts) != list(part_names)
    ).raise_if_any()
