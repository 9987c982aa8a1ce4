"""The sources of blocks: tables, connectivity matrices, genotypes and fitted runs.

A source lists its subjects, and then reads those that the study selects. A new type of block needs
a key in `BlockSettings` and a function here that returns a `BlockSource`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
lazy import pandas as pd

from torchfos.base.errors import ErrorCollector, InputError
from torchfos.base.formatting import format_list
from torchfos.base.progress import track_progress
from torchfos.config.divas import BlockSettings, QualityControl
from torchfos.io.path_patterns import PathPattern
from torchfos.io.plink import PlinkReader
from torchfos.io.tables.block import read_block
from torchfos.io.tables.connectivity import read_connectivity_matrix
from torchfos.io.tables.sheets import find_column
from torchfos.io.tables.table import read_table
from torchfos.results.surface_maps import OrientedSurface
from torchfos.stats.genotype_qc import compute_missing_fractions, find_exclusion_reasons
from torchfos.workflows.divas.subject_matching import check_unique_ids
lazy from torchfos.workflows.divas.run_blocks import RunReader

CORRELATION_TOLERANCE = 1e-6


@dataclass(frozen=True)
class BlockData:
    """A block's values for the selected subjects.

    Attributes
    ----------
    values : (n, p), with NaN for missing values
    traits : p rows with the name in `trait`; optionally its `group` or, for an edge, the indices
        `row` and `column` in `regions`. On a surface, its flat `index` in a field and its `weight`.
    regions : for a connectivity block, each `region` and its `group`
    dropped : the name of each trait that is not among the p, and the reason
    surface, field_shape : for a block of a run, its mean surface, and (s,) or (s, 3)
    """

    values: np.ndarray
    traits: pd.DataFrame
    regions: pd.DataFrame | None = None
    dropped: Sequence[tuple[str, str]] = ()
    surface: OrientedSurface | None = None
    field_shape: tuple[int, ...] = ()


@dataclass(frozen=True)
class BlockSource:
    """A block whose subjects are known, but whose values may not have been read.

    Attributes
    ----------
    path : its location in messages
    ids : its subjects, all distinct
    read_subjects : returns the values of the given ids, in that order
    exclusion_reasons : by id, why a subject cannot be used
    columns : a table's column names, which are the ids if it is transposed
    """

    path: Path
    ids: list[str]
    read_subjects: Callable[[list[str]], BlockData]
    exclusion_reasons: dict[str, str] = field(default_factory=dict)
    columns: Sequence[str] = ()


def open_source(
    name: str, settings: BlockSettings, id_column: str | None, run_cache: dict[Path, RunReader]
) -> BlockSource:
    """Open the block `name`. A fitted run is opened once, and then kept in `run_cache`."""
    if settings.run:
        if (path := settings.run.resolve()) not in run_cache:
            run_cache[path] = RunReader(settings.run)
        return _open_run_field(run_cache[path], settings.field or name)
    if settings.plink:
        return _open_genotypes(settings.plink, settings.quality)
    if settings.matrices:
        return _open_matrices(settings.matrices, settings.groups, settings.fisher_z)
    assert settings.table
    return _open_table(settings.table, id_column, settings.groups, settings.reverse)


def _open_table(
    path: Path, id_column: str | None, groups_path: Path | None, reversed_names: Sequence[str]
) -> BlockSource:
    table = read_block(path, id_column)
    traits = pd.DataFrame({"trait": table.columns})
    if groups_path:
        traits["group"] = _look_up_groups(list(table.columns), groups_path)
    for index in {find_column(name, list(table.columns), path) for name in reversed_names}:
        table.iloc[:, index] *= -1
        traits.loc[index, "trait"] += " (reversed)"
    is_empty = table.isna().all(axis="columns")
    if is_empty.all():
        raise InputError(f"{path}: the block is empty: all of its values are missing")
    return BlockSource(
        path,
        list(table.index),
        lambda ids: BlockData(table.loc[ids].to_numpy(), traits),
        dict.fromkeys(table.index[is_empty], "all values are missing"),
        list(table.columns),
    )


def _open_matrices(pattern: Path, groups_path: Path | None, use_fisher_z: bool) -> BlockSource:
    path_pattern, paths = PathPattern.from_id_path(pattern), dict[str, list[Path]]()
    for cells, path in path_pattern.find_files().items():
        paths.setdefault(cells[path_pattern.columns.index("id")], []).append(path)
    if not paths:
        raise InputError(f"{pattern}: no file matches this pattern")
    use_fisher_z &= "run" in path_pattern.columns

    def read_subjects(ids: list[str]) -> BlockData:
        reference, reference_labels = read_connectivity_matrix(reference_path := paths[ids[0]][0])
        rows, columns = np.triu_indices(len(reference), 1)

        def read_edges(path: Path) -> np.ndarray:
            matrix, labels = read_connectivity_matrix(path)
            if matrix.shape != reference.shape or labels != reference_labels:
                cause = "has other regions, or another order,"
                if len(matrix) != len(reference):
                    cause = f"has {len(matrix)} regions, not {len(reference)},"
                raise InputError(f"{path}: {cause} as in {reference_path}")
            edges = matrix[rows, columns]
            if use_fisher_z and (abs(edges) > 1 + CORRELATION_TOLERANCE).any():
                raise InputError(
                    f"{path}: has values outside [-1, 1], which are not correlations; set "
                    "`fisher_z: false` to average the runs as they are"
                )
            limit = 1 - CORRELATION_TOLERANCE
            return np.arctanh(edges.clip(-limit, limit)) if use_fisher_z else edges

        values = np.empty((len(ids), len(rows)))
        for index, name in enumerate(track_progress(ids, f"Reading {pattern.name}", len(ids))):
            with (errors := ErrorCollector()).collect_errors(f"subject {name}: "):
                runs = np.ma.masked_invalid([read_edges(path) for path in paths[name]])
            errors.raise_if_any()
            values[index] = runs.mean(0).filled(np.nan)
        values = np.tanh(values) if use_fisher_z else values
        regions = _build_regions(reference_labels, len(reference), groups_path)
        names = regions["region"].to_numpy(object)
        traits = pd.DataFrame({"trait": names[rows] + " to " + names[columns]})
        return BlockData(values, traits.assign(row=rows, column=columns), regions)

    return BlockSource(pattern, list(paths), read_subjects)


def _open_run_field(run: RunReader, field_name: str) -> BlockSource:
    run.check_field(field_name)

    def read_subjects(ids: list[str]) -> BlockData:
        values, is_used = run.read_field(field_name, ids)
        areas, axis_count = run.surface.vertex_areas, values[0].size // len(is_used)
        indices = np.flatnonzero((is_used & (areas > 0)).repeat(axis_count))
        vertices, axes = divmod(indices, axis_count)
        suffixes = np.array([" x", " y", " z"] if axis_count == 3 else [""])
        # With these weights, sums over traits are surface integrals, independent of the meshing.
        weights = np.sqrt(areas[vertices] / areas[vertices].mean())
        names = "vertex " + vertices.astype(str) + suffixes[axes]
        traits = pd.DataFrame({"trait": names, "index": indices, "weight": weights})
        matrix = values.reshape(len(ids), -1).take(indices, 1)
        return BlockData(matrix, traits, surface=run.surface, field_shape=values.shape[1:])

    return BlockSource(run.path, list(run.row_by_id), read_subjects, run.exclusion_reasons)


def _open_genotypes(path: Path, quality: QualityControl) -> BlockSource:
    plink = PlinkReader(path)
    check_unique_ids(plink.path.with_suffix(".fam"), plink.ids)
    row_by_id = {name: row for row, name in enumerate(plink.ids)}

    def read_subjects(ids: list[str]) -> BlockData:
        rows = [row_by_id[name] for name in ids]
        reasons = find_exclusion_reasons(plink, rows, quality.build_snp_filter())
        is_kept = reasons == ""
        return BlockData(
            plink.read_dosages(rows, np.flatnonzero(is_kept)),
            pd.DataFrame({"trait": plink.snp_names[is_kept]}),
            dropped=list(zip(plink.snp_names[~is_kept].tolist(), reasons[~is_kept], strict=True)),
        )

    exclusion_reasons = {
        name: f"lacks a call for over {quality.subject_missing:.0%} of SNPs"
        for name, fraction in zip(plink.ids, compute_missing_fractions(plink), strict=True)
        if fraction > quality.subject_missing
    }
    return BlockSource(plink.path, plink.ids, read_subjects, exclusion_reasons)


def _build_regions(labels: list[str] | None, count: int, groups_path: Path | None) -> pd.DataFrame:
    """Return `count` regions. Without `labels`, their names are the rows of `groups_path`."""
    if labels is None and groups_path:
        labels = list(_read_groups(groups_path))
        if len(labels) != count:
            raise InputError(
                f"{groups_path}: has {len(labels)} regions, but the matrices have {count}"
            )
    labels = labels or [str(number) for number in range(1, count + 1)]
    groups = _look_up_groups(labels, groups_path) if groups_path else ""
    return pd.DataFrame({"region": labels, "group": groups})


def _look_up_groups(names: list[str], groups_path: Path) -> list[str]:
    group_by_name = _read_groups(groups_path)
    if unknown_names := [name for name in names if name not in group_by_name]:
        raise InputError(f"{groups_path}: has no row for {format_list(unknown_names)}")
    return [group_by_name[name] for name in names]


def _read_groups(path: Path) -> dict[str, str]:
    """Read the groups by name. The names are the ids, or the second column if `group` is first."""
    table = read_table(path)
    groups = table.get_cells("group")
    is_group_first = table.ids == groups and len(table.columns) > 1
    names = table.get_cells(table.columns[1]) if is_group_first else table.ids
    return dict(zip(names, groups, strict=True))
