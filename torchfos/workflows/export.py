"""The `export` command: corresponding meshes and features, for the user's own statistics."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from torchfos.base.parallel import parallel_map
from torchfos.config.study import StudyConfig
from torchfos.execution.resources import use_execution_context
from torchfos.io.filenames import build_file_stems
from torchfos.io.tables.table import write_table
from torchfos.io.writers import write_surface
from torchfos.mesh.atlas import Atlas
from torchfos.mesh.geometry import compute_face_areas, compute_vertex_areas
from torchfos.mesh.surface import DEFAULT_PART_NAME, Surface
from torchfos.mesh.volume import compute_enclosed_volume
from torchfos.results.regions import average_regions, build_membership_matrix
from torchfos.store.layout import EXPORT_ARRAYS_FILE, EXPORT_DIRECTORY, EXPORT_FEATURES_FILE
from torchfos.store.run_directory import RunDirectory
from torchfos.workflows.blocks import check_map_blocks
from torchfos.workflows.check import check_study
from torchfos.workflows.label_free import commit_subdirectory, register_all_subjects
from torchfos.workflows.registered_cohort import RegisteredCohort, list_surfaces

_MAX_CSV_CELLS = 2_000_000


def export_study(config: StudyConfig, *, new_template: bool = False) -> Path:
    """Register a study with an `output`, write its `export` directory, and return that."""
    with use_execution_context():
        check_map_blocks((study := check_study(config, "analyze")).cohort)
        with register_all_subjects(study, new_template=new_template) as data:
            assert isinstance(data.run, RunDirectory)
            surfaces = list_surfaces(cohort := study.cohort.subset(data.rows))
            lps_paths = cohort.metadata.files.get("surfaces.lps", [""] * len(cohort))
            systems = [
                "LPS" if path else "RAS" if config.segmentations else "" for path in lps_paths
            ]
            with commit_subdirectory(data.run, EXPORT_DIRECTORY) as output_directory:
                _write_export(output_directory, data.registered, surfaces, systems)
            return data.run.path / EXPORT_DIRECTORY


def _write_export(
    output_directory: Path,
    registered: RegisteredCohort,
    surfaces: Sequence[Surface],
    coordinate_systems: Sequence[str],
) -> None:
    template, filenames = registered.template, _choose_filenames(registered.ids)
    part_indices = np.arange(len(template.parts)).repeat(list(template.parts.values()))

    def export_subject(row: int) -> tuple[dict[str, float], np.ndarray | None]:
        mesh = _restore_pose(registered, row, surfaces[row]) if surfaces else template
        arrays = {"part": part_indices} if len(template.parts) > 1 else {}
        maps = {name: values[row] for name, values in registered.maps.items()}
        path = output_directory / filenames[row]
        write_surface(path, mesh, arrays | maps, coordinate_system=coordinate_systems[row])
        if not surfaces:
            return {}, None
        areas = compute_vertex_areas(mesh).numpy() if registered.atlas else None
        return _measure_parts(surfaces[row]), areas

    rows = range(len(filenames))
    first = export_subject(0)  # Alone, as threads must not import a library at once.
    measures, areas = zip(first, *parallel_map(export_subject, rows[1:], "Exporting"), strict=True)

    def write_rows(filename: str, table: pd.DataFrame) -> None:
        ids = pd.DataFrame({"id": registered.ids})
        write_table(output_directory / filename, pd.concat([ids, table], axis=1))

    features = pd.DataFrame(measures).assign(file=filenames)
    stems = build_file_stems(registered.block_names)
    prefixes = [_get_part_prefix(part) for part in template.parts]
    parts = Atlas(torch.from_numpy(part_indices), tuple(template.parts))
    for name, values in registered.maps.items():
        weights = registered.build_field_block(name).weights.numpy()
        means = average_regions(values, parts, weights)
        features[[f"{prefix}{name}_mean" for prefix in prefixes]] = means
        if atlas := registered.atlas:
            means = average_regions(values, atlas, weights)
            write_rows(f"regions.{stems[name]}.csv", pd.DataFrame(means, columns=atlas.names))
    if surfaces and (atlas := registered.atlas):
        sums = np.array(areas) @ build_membership_matrix(atlas)
        write_rows("region_areas.csv", pd.DataFrame(sums, columns=atlas.names))
    write_rows(EXPORT_FEATURES_FILE, features)

    grams = {name: registered.compute_gram(name).numpy() for name in registered.block_names}
    for name, gram in grams.items():
        write_rows(f"gram.{stems[name]}.csv", pd.DataFrame(gram, columns=registered.ids))
    fields = {f"maps.{stems[name]}": values for name, values in registered.maps.items()}
    if surfaces:
        fields |= {"vertices": registered.vertices, "momenta": registered.momenta}
    for name, values in fields.items():
        if values.numel() <= _MAX_CSV_CELLS:
            axes = ["_x", "_y", "_z"] if values.ndim == 3 else [""]
            columns = [f"v{vertex}{axis}" for vertex in range(values.shape[1]) for axis in axes]
            write_rows(f"{name}.csv", pd.DataFrame(values.flatten(1).numpy(), columns=columns))
    np.savez(
        output_directory / EXPORT_ARRAYS_FILE,
        allow_pickle=False,
        ids=registered.ids,
        template=template.vertices.numpy(),
        faces=template.faces.numpy(),
        part_names=list(template.parts),
        part_indices=part_indices,
        kernel_widths=registered.kernel.widths if surfaces else (),
        **{name: values.numpy() for name, values in fields.items()},
        **{f"gram.{stems[name]}": gram for name, gram in grams.items()},
    )


def _choose_filenames(ids: Sequence[str]) -> list[str]:
    """Return `ID.vtp` for each id, with a counter where it repeats on any file system."""
    filenames: dict[str, str] = {}
    for subject_id in ids:
        stem, count = re.sub(r"^\.|[^\w.+ -]", "_", subject_id)[:60], 1
        filename = f"{stem}.vtp"
        while filename.casefold() in filenames:
            filename = f"{stem}~{(count := count + 1)}.vtp"
        filenames[filename.casefold()] = filename
    return list(filenames.values())


def _restore_pose(registered: RegisteredCohort, row: int, surface: Surface) -> Surface:
    """Return the template's mesh on subject `row`, in the coordinates of its `surface`."""
    shapes = registered.require_shapes()
    vertices, faces = shapes.vertices[row].double(), registered.template.faces
    if shapes.space.has_correspondence:
        return registered.template.with_vertices(surface.vertices)
    aligned, original = shapes.space.align_surface(surface).vertices, surface.vertices.double()
    center, original_center = aligned.mean(0), original.mean(0)
    matrix = torch.linalg.pinv(aligned - center, rtol=1e-6) @ (original - original_center)
    return Surface(
        (vertices - center) @ matrix + original_center,
        faces.flip(1) if matrix.det() < 0 else faces,
        registered.template.parts,
    )


def _get_part_prefix(part: str) -> str:
    return "" if part == DEFAULT_PART_NAME else f"{part}_"


def _measure_parts(surface: Surface) -> dict[str, float]:
    measures = {}
    for name, part in surface.split_parts().items():
        measures[f"{_get_part_prefix(name)}volume"] = compute_enclosed_volume(part)
        measures[f"{_get_part_prefix(name)}area"] = float(compute_face_areas(part).sum())
    return measures
