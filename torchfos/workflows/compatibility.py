"""Whether a model can score a cohort."""

import math
from dataclasses import replace

import numpy as np
import torch

from torchfos.base.errors import ErrorCollector, InputError
from torchfos.base.formatting import format_count, format_list
from torchfos.base.units import LENGTH
from torchfos.cohort.cohort import Cohort
from torchfos.cohort.geometry import CorrespondingMeshes
from torchfos.cohort.levels import match_covariates
from torchfos.cohort.metadata import SubjectMetadata
from torchfos.cohort.people import People
from torchfos.cohort.plausibility.baselines import Baseline, Baselines
from torchfos.cohort.plausibility.check import ModelReference, check_plausibility
from torchfos.cohort.plausibility.corresponding import MAX_SHAPE_DISTANCE
from torchfos.cohort.units import check_same_units
from torchfos.cohort.validation import check_correspondence
from torchfos.lddmm.alignment import compute_size
from torchfos.lddmm.shape_space import ShapeSpace
from torchfos.mesh.structures import infer_hemisphere
from torchfos.mesh.surface import Surface
from torchfos.mesh.validation import diagnose_correspondence, have_same_faces
from torchfos.stats.covariates import Covariates
from torchfos.store.model import ModelParameters
from torchfos.workflows.blocks import SIZE, build_covariates


def check_compatibility(model: ModelParameters, cohort: Cohort) -> None:
    """Reject subjects that lack what the model needs, or lie on another mesh."""
    if not isinstance(cohort, Cohort):
        raise InputError("give the subjects as a Cohort, such as `Cohort.from_study(path)`")
    if model.space and not cohort.has_shape:
        raise InputError("the model uses shape, but these subjects have no surfaces like its own")
    map_names = model.map_names
    if missing := [name for name in map_names if name not in cohort.maps]:
        raise InputError(
            f"the model needs the map {format_list(missing)}, which these subjects lack"
        )
    names = [LENGTH] * bool(model.space) + [*map_names, *build_covariates(cohort.metadata).numeric]
    check_same_units(cohort.units, model.settings.units, names)
    is_resampled = model.space is not None and not model.space.has_correspondence
    if not is_resampled:
        check_mesh(model.template, model.space, cohort)
    errors = ErrorCollector()
    for name in map_names:
        coef = model.classifier.blocks[name].coef
        is_used = torch.tensor(True) if is_resampled else (coef != 0).any(0)
        for row, values in enumerate(cohort.maps[name]):
            if missing_count := int((is_used & ~values.isfinite()).sum()):
                errors.append(
                    f"{cohort.metadata.format_subject(row, f'maps.{name}')}: {name} is NaN at "
                    f"{format_count(missing_count, 'vertex', 'vertices')} that the model uses"
                )
    errors.raise_if_any()
    check_plausibility(cohort, model.settings.registration, _build_reference(model, map_names))
    if model.schedule:
        people = People.from_scans(replace(cohort.metadata, split=None))
        people.check_visits()
        people.check_follow_ups(model.schedule, cohort.accept)
    build_design_matrix(model, summarize_subjects(model, cohort))


def summarize_subjects(model: ModelParameters, cohort: Cohort) -> SubjectMetadata:
    """Return the metadata of each row of scores: a scan or, if the fit had `time`, a person."""
    if not model.schedule:
        return cohort.metadata
    return People.from_scans(cohort.metadata).summarize_metadata(model.schedule)


def build_model_covariates(model: ModelParameters, subjects: SubjectMetadata) -> Covariates:
    """Return the subjects' covariates with the types and spellings of the model's fit."""
    covariates, encoder = build_covariates(subjects), model.classifier.encoder
    return match_covariates(covariates, encoder, subjects.new_levels)


def build_design_matrix(model: ModelParameters, subjects: SubjectMetadata) -> np.ndarray:
    """Return the subjects' (m, 1 + q) covariates as the model encodes them."""
    covariates = build_model_covariates(model, subjects)
    return model.classifier.encoder.build_matrix(covariates, len(subjects)).numpy()


def _build_reference(model: ModelParameters, map_names: list[str]) -> ModelReference:
    blocks, space, baselines = model.classifier.blocks, model.space, Baselines(model.baselines)
    if space and not baselines:  # A model of torchfos 0.1.0 has only its template to compare with.
        size = compute_size(space.template, space.has_correspondence)
        baselines["shape.size"] = Baseline(math.log(size), 0.24)
        baselines["shape.distance"] = Baseline(math.log(MAX_SHAPE_DISTANCE / 3), 0)
    mean_maps = {
        name: blocks[name].mean.where((blocks[name].coef != 0).any(0), torch.nan)
        for name in map_names
    }
    uses_size = space is not None and (space.size is None or SIZE in blocks)
    return ModelReference(baselines, space.template if space else None, mean_maps, uses_size)


def check_mesh(template: Surface, space: ShapeSpace | None, cohort: Cohort) -> None:
    """Reject subjects whose vertices do not correspond to those of a model's `template`."""
    if cohort.surfaces:
        raise InputError(
            "the model was fitted to meshes that correspond, but these subjects' meshes "
            "differ; resample them to its mesh, or fit with `registration.data_term: varifold`"
        )
    if (vertex_count := sum(cohort.parts.values())) != len(template.vertices):
        raise InputError(
            f"{cohort.metadata.format_subject(0)}: has {vertex_count:,} vertices, but the model's "
            f"template has {len(template.vertices):,}; resample the subjects to its mesh"
        )
    if cohort.parts.keys() == template.parts.keys() and list(cohort.parts) != list(template.parts):
        raise InputError(f"list the parts in the model's order: {', '.join(template.parts)}")
    if not have_same_faces(cohort.faces, template.faces):
        raise InputError(
            f"{cohort.metadata.format_subject(0)}: has other faces than the model's template; "
            "resample the subjects to its mesh"
        )
    if space and isinstance(cohort.geometry, CorrespondingMeshes):
        check_correspondence(cohort.geometry, cohort.metadata, template, cohort.accept)
    if not (space and space.options.reflect):
        _check_sides(template, cohort, compare_geometry=space is None)


def _check_sides(template: Surface, cohort: Cohort, *, compare_geometry: bool) -> None:
    """Reject parts of the other side, whose faces are equal in fsaverage and fs_LR."""
    sides = [list(map(infer_hemisphere, parts)) for parts in (template.parts, cohort.parts)]
    if any(all(pair) and pair[0] != pair[1] for pair in zip(*sides, strict=False)):
        raise InputError(
            f"the model was fitted to {format_list(template.parts)}, but these subjects have "
            f"{format_list(cohort.parts)}, which is the other side"
        )
    if not compare_geometry:
        return
    vertices = cohort.template.vertices if cohort.template else cohort.vertices[0]  # type: ignore[index]
    counts = list(template.parts.values())
    for name, expected, actual in zip(
        template.parts, template.vertices.split(counts), vertices.split(counts), strict=True
    ):
        result = diagnose_correspondence(actual[None].double(), template.faces[:0], expected)
        is_other = result.is_mirrored.any() or result.distance[0] > MAX_SHAPE_DISTANCE
        if is_other and not (_is_sphere_or_plane(expected) or _is_sphere_or_plane(actual)):
            raise InputError(
                f"the subjects' mesh differs from the model's ({name}) by "
                f"{float(result.distance[0]):.0%} of its size, so it is the other side or another "
                "structure; if it is not, give the `template` that the model was fitted on"
            )


def _is_sphere_or_plane(vertices: torch.Tensor) -> bool:
    """Return whether (s, 3) `vertices` are a parametrization, whose shape shows no side."""
    radii = (vertices - vertices.mean(0)).norm(dim=1)
    variances = torch.linalg.eigvalsh(torch.cov(vertices.double().T))
    return bool(radii.std() < 0.03 * radii.mean() or variances[0] < 1e-6 * variances[2])
