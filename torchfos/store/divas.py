"""The files of a DIVAS run."""

from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
lazy import pandas as pd
lazy import pyvista as pv

from torchfos.base.errors import InputError
from torchfos.config.divas import DivasConfig
from torchfos.io.filenames import build_file_stems
from torchfos.io.tables.sheets import clean_cell
from torchfos.io.tables.table import write_table
from torchfos.mesh.surface import DEFAULT_PART_NAME, Surface, join_parts
from torchfos.results.divas_export import write_surface_loadings
from torchfos.results.divas_result import (
    Annotations,
    DivasFit,
    DivasResult,
    SurfaceLoadings,
    describe_dropped,
)
from torchfos.results.surface_maps import OrientedSurface
from torchfos.store import layout
from torchfos.store.atomic import CorruptFileError, read_json, write_json

_TEXT_COLUMNS = ("id", "blocks", "block", "trait", "outcome", "kind", "name", "reason")


def write_divas_result(directory: Path, result: DivasResult, device: str) -> None:
    """Write the tables and surfaces of `result`, which was computed on `device`."""
    _write_fit(directory, result.fit, result.list_plotted_directions())
    if result.validation:
        directions = result.validation.list_leading_directions(result.config.directions_shown)
        _write_fit(directory / layout.DIVAS_VALIDATION_DIRECTORY, result.validation, directions)
    tables = {
        layout.DIVAS_SIGNIFICANT_TRAITS_FILE: _list_significant_traits(result),
        layout.DIVAS_CORRELATIONS_FILE: result.correlations,
        layout.DIVAS_ASSOCIATIONS_FILE: result.associations,
        layout.DIVAS_AGREEMENT_FILE: result.agreement,
        layout.DIVAS_WEIGHTS_FILE: result.weights,
        layout.DIVAS_DROPPED_FILE: result.dropped,
    }
    _write_tables(
        directory, tables | _name_files(layout.DIVAS_JACKSTRAW_DIRECTORY, result.p_values)
    )
    write_json(
        directory / layout.DIVAS_ANNOTATIONS_FILE, _serialize_annotations(result.annotations)
    )
    record = {
        "study": result.config.model_dump(mode="json"),
        "device": device,
        "versions": {name: version(name) for name in ("torchfos", "torch", "numpy")},
    }
    write_json(directory / layout.DIVAS_STUDY_FILE, record)


def read_divas_result(directory: Path) -> DivasResult:
    """Read the result in a locked run `directory`, without its validation fit."""
    if not (study_path := directory / layout.DIVAS_STUDY_FILE).exists():
        raise InputError(f"{directory}: has no {study_path.name}; run `torchfos divas`")
    # Runs that predate the key `robust` were fitted without subject weights.
    config = DivasConfig.model_validate({"robust": False} | read_json(study_path)["study"])

    def read_optional_table(filename: str) -> pd.DataFrame | None:
        return _read_table(directory / filename) if (directory / filename).exists() else None

    def read_block_tables(subdirectory: str, names: list[str]) -> dict[str, pd.DataFrame]:
        return {name: _read_table(directory / subdirectory / f"{name}.csv") for name in names}

    table_names = [name for name, block in config.blocks.items() if not block.run]
    tested_names = [name for name in table_names if not config.blocks[name].pca]
    dropped = _read_table(directory / layout.DIVAS_DROPPED_FILE)
    annotations = Annotations({}, {}, None, {}, describe_dropped(dropped))
    if (annotations_path := directory / layout.DIVAS_ANNOTATIONS_FILE).exists():
        annotations = _deserialize_annotations(read_json(annotations_path))
    fit = DivasFit(
        ranks=_read_table(directory / layout.DIVAS_RANKS_FILE),
        blocks=_read_table(directory / layout.DIVAS_BLOCKS_FILE),
        variance_fractions=_read_table(directory / layout.DIVAS_VARIANCE_FRACTIONS_FILE),
        diagnostics=_read_table(directory / layout.DIVAS_DIAGNOSTICS_FILE),
        scores=_read_table(directory / layout.DIVAS_SCORES_FILE),
        loadings=read_block_tables(layout.DIVAS_LOADINGS_DIRECTORY, table_names),
        surfaces=_read_surfaces(directory / layout.DIVAS_SURFACES_DIRECTORY, config),
    )
    return DivasResult(
        config=config,
        fit=fit,
        validation=None,
        p_values=read_block_tables(layout.DIVAS_JACKSTRAW_DIRECTORY, tested_names),
        correlations=read_optional_table(layout.DIVAS_CORRELATIONS_FILE),
        associations=read_optional_table(layout.DIVAS_ASSOCIATIONS_FILE),
        agreement=read_optional_table(layout.DIVAS_AGREEMENT_FILE),
        weights=read_optional_table(layout.DIVAS_WEIGHTS_FILE),
        dropped=dropped,
        annotations=annotations,
    )


def _serialize_annotations(annotations: Annotations) -> dict[str, Any]:
    return {
        "traits": {name: table.to_dict("list") for name, table in annotations.traits.items()},
        "regions": {name: table.to_dict("list") for name, table in annotations.regions.items()},
        "labels": annotations.labels,
        "outcomes": annotations.outcomes,
        "notes": annotations.notes,
    }


def _deserialize_annotations(record: dict[str, Any]) -> Annotations:
    return Annotations(
        traits={name: pd.DataFrame(columns) for name, columns in record["traits"].items()},
        regions={name: pd.DataFrame(columns) for name, columns in record["regions"].items()},
        labels=record["labels"],
        outcomes=record["outcomes"],
        notes=record["notes"],
    )


def _read_table(path: Path) -> pd.DataFrame:
    """Read a table that `write_table` wrote; its text columns stay text."""
    try:
        if not path.read_bytes().endswith(b"\n"):
            raise ValueError("the last line is truncated")
        converters = dict.fromkeys(_TEXT_COLUMNS, clean_cell)
        return pd.read_csv(path, converters=converters)
    except (FileNotFoundError, ValueError) as error:
        raise CorruptFileError(f"{path}: cannot be read ({error}); run `torchfos divas`") from None


def _read_surfaces(directory: Path, config: DivasConfig) -> dict[str, SurfaceLoadings]:
    """Read the `.vtp` files of each block of a fitted run. A block without signal has none."""
    blocks, surfaces = {}, {}
    for name, stem in build_file_stems(n for n, x in config.blocks.items() if x.run).items():
        paths = [
            path for path in sorted(directory.glob("*.vtp")) if path.stem.split(".")[-1] == stem
        ]
        meshes = {
            path.stem.rpartition(".")[0] or DEFAULT_PART_NAME: pv.read(path) for path in paths
        }
        if not meshes:
            continue
        if (run := config.blocks[name].run) not in surfaces:
            parts = {part: Surface(x.points, x.regular_faces) for part, x in meshes.items()}
            surfaces[run] = OrientedSurface.from_surface(join_parts(parts))
        fields = {
            key: np.concatenate([np.asarray(mesh[key]) for mesh in meshes.values()])
            for key in next(iter(meshes.values())).point_data
        }
        mean = fields.pop("mean", None)
        p_values = {key[:-2]: fields.pop(key) for key in list(fields) if key.endswith(" p")}
        blocks[name] = SurfaceLoadings(surfaces[run], mean, fields, p_values)
    return blocks


def _write_fit(directory: Path, fit: DivasFit, directions: list[str]) -> None:
    """Write `fit`, with the endpoints of the shape along `directions`."""
    tables = {
        layout.DIVAS_RANKS_FILE: fit.ranks,
        layout.DIVAS_BLOCKS_FILE: fit.blocks,
        layout.DIVAS_VARIANCE_FRACTIONS_FILE: fit.variance_fractions,
        layout.DIVAS_DIAGNOSTICS_FILE: fit.diagnostics,
        layout.DIVAS_SCORES_FILE: fit.scores,
    }
    _write_tables(directory, tables | _name_files(layout.DIVAS_LOADINGS_DIRECTORY, fit.loadings))
    write_surface_loadings(directory / layout.DIVAS_SURFACES_DIRECTORY, fit.surfaces, directions)


def _name_files(subdirectory: str, tables: dict[str, pd.DataFrame]) -> dict[str, pd.DataFrame]:
    """Key `tables` by their path in `subdirectory` instead of by block."""
    return {f"{subdirectory}/{block}.csv": table for block, table in tables.items()}


def _write_tables(directory: Path, tables: dict[str, pd.DataFrame | None]) -> None:
    for filename, table in tables.items():
        if table is not None:
            (directory / filename).parent.mkdir(parents=True, exist_ok=True)
            write_table(directory / filename, table)


def _list_significant_traits(result: DivasResult) -> pd.DataFrame:
    """Return one row for each test and each trait that passes it."""
    columns: dict[str, list[Any]] = {"block": [], "test": [], "trait": [], "p_value": []}
    for block, table in result.p_values.items():
        tests, traits = np.nonzero(np.asarray(result.find_significant_traits(block)).T)
        columns["block"] += [block] * len(tests)
        columns["test"] += table.columns[1:][tests].tolist()
        columns["trait"] += table.iloc[traits, 0].tolist()
        columns["p_value"] += table.iloc[:, 1:].to_numpy()[traits, tests].tolist()
    return pd.DataFrame(columns)
