"""Reading a study's table and files into a Cohort, with all errors reported together."""

import logging
from collections import ChainMap
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from torchfos.base.errors import ErrorCollector, InputError
from torchfos.base.formatting import format_list
from torchfos.base.parallel import limit_torch_threads
from torchfos.cohort.cohort import Cohort
from torchfos.cohort.labels import LabeledSubjects
from torchfos.cohort.loading import subject_table
from torchfos.cohort.loading.accumulator import ScanAccumulator
from torchfos.cohort.loading.file_reader import FileReader, LoadedSurface, check_coordinate_systems
from torchfos.cohort.loading.scan_reader import ScanReader
from torchfos.cohort.loading.segmentation import Mesher
from torchfos.cohort.plausibility.baselines import Baselines
from torchfos.cohort.plausibility.check import check_plausibility
from torchfos.cohort.units import read_study_units
from torchfos.config.study import ArraySource, StudyConfig
from torchfos.io.formats.mesh_data import VertexArray
from torchfos.io.tables.table import Table, read_table
from torchfos.mesh.atlas import as_atlas, as_mask, join_atlases, mentions_medial_wall

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class StudyData:
    """Every subject of a study, and those with its outcome, if they were requested."""

    cohort: Cohort
    labeled: LabeledSubjects | None
    baselines: Baselines


def read_study_data(
    config: StudyConfig,
    *,
    select_outcome: bool = False,
    mesher: Mesher | None = None,
    is_prediction: bool = False,
) -> StudyData:
    """Read and validate a study's data.

    One InputError reports the errors of the table, the classes and all files. With
    `is_prediction`, plausibility is left to the model, which has its own baselines.
    """
    errors, template, labeled, cohort = ErrorCollector(), None, None, None
    full_table = None
    with errors.collect_errors():
        full_table = read_table(config.subjects, config.id)
    if config.template:
        with errors.collect_errors("template: "):
            reader = FileReader(convert_lps=config.convert_lps)
            template = reader.read_template(config.template, config.parts)
    class_errors, baselines = ErrorCollector(), Baselines()
    if full_table is not None:
        table = full_table
        with errors.collect_errors():
            table = subject_table.remove_excluded_subjects(config, full_table)
        if select_outcome:
            with class_errors.collect_errors():
                labeled = subject_table.read_labeled_subjects(table, config)
        units = {}
        with class_errors.collect_errors():
            units = read_study_units(config, table.columns)
        with errors.collect_errors():
            cohort = _read_cohort(
                config, table, full_table, template, mesher, errors, is_prediction
            )
            if cohort:
                cohort.units = units
            if cohort and not is_prediction:
                baselines = check_plausibility(cohort, config.settings.registration)
    if cohort is None or errors or class_errors:
        raise InputError(*dict.fromkeys(class_errors + errors))
    return StudyData(cohort, labeled, baselines)


def _read_cohort(
    config: StudyConfig,
    table: Table,
    full_table: Table,
    template: LoadedSurface | None,
    mesher: Mesher | None,
    errors: ErrorCollector,
    is_prediction: bool,
) -> Cohort | None:
    """Build and validate the cohort of the readable subjects, even if others add to `errors`."""
    columns = subject_table.read_columns(config, table, errors)
    reader, accumulator = ScanReader(config, table, template, mesher), ScanAccumulator(len(table))
    with limit_torch_threads():
        for scan in reader.iterate_scans(errors):
            accumulator.add_scan(scan)
    if not accumulator.scans:
        return None

    is_declared, notes = reader.source.has_correspondence is not None, []
    common_mesh = template
    # A minority with another mesh is an error, not a reason to register without correspondence.
    if reader.source.has_correspondence if is_declared else accumulator.has_majority_mesh:
        accumulator = accumulator.select_common_mesh(errors)
        maps = {name: rows[: accumulator.row_count] for name, rows in accumulator.arrays.items()}
        arguments: dict[str, Any] = {"vertices": maps.pop(None, None), "maps": maps}
        if surface := accumulator.scans[0].surface:
            common_mesh = template or LoadedSurface(surface)
            arguments |= {"faces": surface.faces, "parts": common_mesh.surface.parts}
    else:
        errors += [] if is_declared else _find_ambiguous_maps(config, accumulator)
        arguments = {
            "surfaces": [scan.surface for scan in accumulator.scans],
            "maps": {name: [scan.maps[name] for scan in accumulator.scans] for name in config.maps},
        }
        if any(accumulator.mesh_indices) and not config.segmentations:
            notes.append("the meshes differ, so they are registered without correspondence")
    scans = accumulator.scans
    if not config.settings.registration.rotate:
        systems = [scan.coordinate_systems for scan in scans]
        systems += [template.coordinate_systems] if template else []
        with errors.collect_errors():
            check_coordinate_systems(dict(ChainMap(*systems)))
    arguments["template"] = template.surface if template else None
    arguments |= _read_mask_and_atlas(config, common_mesh, errors, notes)
    notes += (source_notes := reader.source.update_cohort_arguments(arguments, scans))
    if is_prediction:  # Only a registration or a summary shows a cohort's notes.
        for note in source_notes:
            logger.warning(note)
    files = {key: [scan.files[key] for scan in scans] for key in scans[0].files}
    if any(lps_paths := [str(scan.coordinate_systems.get("LPS", "")) for scan in scans]):
        files["surfaces.lps"] = lps_paths
    if template:
        files["template"] = [template.format_paths()] * len(scans)
    # After an error, rows may be missing; the columns were validated above.
    arguments |= {} if errors else columns
    arguments |= {"ids": (ids := [scan.id for scan in scans]), "files": files}
    arguments["accept"] = set(config.accept).intersection(ids)
    try:
        cohort = Cohort(**arguments)
    except InputError as error:
        # The other subjects are still checked for plausibility, so that one run lists all errors.
        errors += error.problems
        prefixes = {
            message.partition(": ")[0].partition(" (part ")[0] for message in error.problems
        }
        with suppress(InputError):
            return Cohort(**arguments, exclude=[i for i in ids if f"subject {i}" in prefixes])
        return None
    if config.exclude:
        notes.append(f"omitted, as listed under `exclude`: {format_list(config.exclude)}")
    if config.accept:
        notes.append(f"not checked for plausibility (`accept`): {format_list(config.accept)}")
    if not errors:
        cohort.notes += notes + reader.describe_unlisted_files(full_table)
    return cohort


def _find_ambiguous_maps(config: StudyConfig, accumulator: ScanAccumulator) -> list[str]:
    """Return an error if map files match every mesh in length, although the faces differ."""
    names = [
        name for name, parts in config.maps.items() if any(part.file for part in parts.values())
    ]
    if not names or len(set(accumulator.part_sizes)) > 1:
        return []
    return [
        f"the surfaces, such as {accumulator.scans[0].files['surfaces']}, have equal vertex counts "
        f"but different faces, so it is unclear which mesh {format_list(names)} lies on. If on a "
        "template, resample the surfaces to it; if on each subject's own, set "
        "`registration.data_term: varifold`"
    ]


def _read_mask_and_atlas(
    config: StudyConfig, mesh: LoadedSurface | None, errors: ErrorCollector, notes: list[str]
) -> dict[str, Any]:
    """Return Cohort's `mask` and `atlas` if `config` has them; None for an invalid one."""
    arguments: dict[str, Any] = {}
    for key, sources in (("mask", config.mask), ("atlas", config.atlas)):
        if not sources:
            continue
        arguments[key] = None
        with errors.collect_errors(f"{key}: "):
            if mesh is None:
                raise InputError("needs a `template` to lie on, as the subjects' meshes differ")
            arrays, paths = FileReader().read_arrays(sources, mesh)
            with errors.collect_errors(f"{key}: {paths}: "):
                if key == "atlas":
                    arguments[key] = join_atlases(
                        {
                            part: as_atlas(array.values, array.regions)
                            for part, array in arrays.items()
                        }
                    )
                    continue
                arguments[key] = torch.cat(
                    [_build_mask(array, sources.get(part), notes) for part, array in arrays.items()]
                )
    return arguments


def _build_mask(array: VertexArray, source: ArraySource | None, notes: list[str]) -> torch.Tensor:
    """Return the (s,) mask of `array`; if it is named after the medial wall and small, the rest."""
    mask = as_mask(array.values, array.regions)
    name = f"{Path(source.file).name if source and source.file else ''} {array.name}".strip()
    is_defined = torch.from_numpy(np.isfinite(array.values))
    if mentions_medial_wall(name) and 0 < 2 * mask.sum() < is_defined.sum():
        notes.append(f"mask: {name} marks the medial wall, so the other vertices are used")
        return ~mask & is_defined
    return mask
