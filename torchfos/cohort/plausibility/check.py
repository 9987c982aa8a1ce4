"""All plausibility checks of a cohort, reported together."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch

from torchfos.base.errors import InputError
from torchfos.base.parallel import limit_torch_threads, parallel_map
from torchfos.cohort.cohort import Cohort
from torchfos.cohort.geometry import CorrespondingMeshes, TemplateMaps
from torchfos.cohort.plausibility.baselines import Baselines, Causes
from torchfos.cohort.plausibility.covariates import check_column, check_missing_codes, check_target
from torchfos.cohort.plausibility.maps import check_map
from torchfos.cohort.plausibility.sizes import check_sizes
from torchfos.cohort.validation import classify_vertices
from torchfos.config.settings import RegistrationSettings
from torchfos.lddmm.options import RegistrationOptions
from torchfos.mesh.surface import Surface
lazy from torchfos.cohort.plausibility.corresponding import check_corresponding_meshes
lazy from torchfos.cohort.plausibility.independent import check_independent_meshes
lazy from torchfos.lddmm.alignment import compute_size

type _Options = RegistrationSettings | RegistrationOptions

_REMEDY = "Correct it, or list the id under `exclude` or, if it proves valid, under `accept`"


@dataclass(frozen=True, eq=False)
class ModelReference:
    """What new subjects are compared with.

    `template` is None if the model does not use shape. The (s,) `mean_maps` are NaN where unused.
    """

    baselines: Baselines
    template: Surface | None
    mean_maps: Mapping[str, torch.Tensor]
    uses_size: bool


def check_plausibility(
    cohort: Cohort, options: _Options, model: ModelReference | None = None
) -> Baselines:
    """Reject the implausible subjects that are not in `cohort.accept`, and return the baselines."""
    baselines, findings = Baselines(model.baselines if model else {}), list[tuple[str, Causes]]()
    with limit_torch_threads():
        if not model or model.template:
            findings.append(("surfaces", _check_surfaces(cohort, options, model, baselines)))
        for name in model.mean_maps if model else cohort.maps:
            findings.append((f"maps.{name}", _check_map(cohort, name, options, model, baselines)))
    for name, column in () if cohort.covariates is None else cohort.covariates.items():
        if column.dtype == float and (
            not model or not model.baselines or f"columns.{name}" in baselines
        ):
            findings.append(("covariates", check_column(str(name), column.to_numpy(), baselines)))
    if cohort.time is not None:
        causes = check_missing_codes("time", cohort.time)
        # A visit shortly before the baseline may be at -1.
        findings.append(("time", {i: x for i, x in causes.items() if abs(cohort.time[i]) >= 99}))
    if cohort.target is not None:
        rows = np.flatnonzero(np.isfinite(cohort.target))
        check_values = check_missing_codes if model else check_target
        causes = check_values(cohort.metadata.target_name, cohort.target[rows])
        findings.append(("target", {int(rows[index]): cause for index, cause in causes.items()}))
    if messages := [
        f"{cohort.metadata.format_subject(row, key)}: {causes[row]}. {_REMEDY}"
        for key, causes in findings
        for row in sorted(causes)
        if cohort.ids[row] not in cohort.accept
    ]:
        raise InputError(*messages)
    return baselines


def _check_surfaces(
    cohort: Cohort, options: _Options, model: ModelReference | None, baselines: Baselines
) -> Causes:
    geometry = cohort.geometry
    if isinstance(geometry, TemplateMaps):
        return {}
    template, surfaces = model.template if model else cohort.template, geometry.surfaces
    if isinstance(geometry, CorrespondingMeshes) and options.data_term in ("auto", "landmarks"):
        has_correspondence = True
        causes = check_corresponding_meshes(
            geometry, template, baselines, reflect=options.reflect, rotate=options.rotate
        )
    else:
        has_correspondence = False
        causes = check_independent_meshes(
            surfaces,
            template,
            baselines,
            reflect=options.reflect,
            rotate=options.rotate,
            is_prediction=model is not None,
        )
    if model and not model.uses_size:
        return causes
    sizes = np.array(
        parallel_map(lambda surface: compute_size(surface, has_correspondence), surfaces)
    )
    return check_sizes(sizes, baselines) | causes


def _check_map(
    cohort: Cohort, name: str, options: _Options, model: ModelReference | None, baselines: Baselines
) -> Causes:
    rows, mean = cohort.maps[name], model.mean_maps[name] if model else None
    if mean is not None and not mean.isfinite().any():
        return {}
    is_resampled = model and model.template and options.data_term not in ("auto", "landmarks")
    if cohort.surfaces or is_resampled:
        return check_map(name, rows, None, baselines, mean)
    is_used = classify_vertices(rows)[0] if mean is None else mean.isfinite()
    if mean is None and cohort.mask is not None:
        is_used &= cohort.mask
    return check_map(name, rows, is_used, baselines, mean) if is_used.any() else {}
