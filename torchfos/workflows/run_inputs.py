"""A study's relation to its run directory: its hashed inputs, and inputs that lie inside it."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel

from torchfos.base.errors import ErrorCollector
from torchfos.base.hashing import hash_content
from torchfos.config.loader import read_config_content
from torchfos.config.study import StudyConfig
from torchfos.store.layout import MARKER_FILE, METRICS_FILE, STUDY_FILE
from torchfos.store.run_directory import DirectoryKind, RunDirectory
lazy from torchfos.cohort.cohort import Cohort
lazy from torchfos.lddmm.shape_space import ShapeSpace
lazy from torchfos.store.keys import build_registration_hasher


def hash_inputs(cohort: Cohort, labeled: object, space: ShapeSpace | None) -> dict[str, str]:
    """Hash, by name, the data that the commands of one run must share. Paths do not count."""

    def hash_values(*values: Any) -> str:
        return hash_content(repr([np.asarray(value, object).tolist() for value in values]))

    def hash_rows(rows: Any) -> str:
        return hash_content(*(row.numpy(force=True) for row in rows))

    hashes = {name: hash_values(value) for name, value in vars(cohort.metadata).items()}
    del hashes["files"]
    if labeled:
        hashes["classes"] = hash_values(*vars(labeled).values())
    surfaces = getattr(cohort.geometry, "surfaces", [])
    maps = {name: hash_rows(rows) for name, rows in cohort.maps.items()}
    return hashes | {
        "surfaces": hash_rows(surface.vertices for surface in surfaces),
        "maps": hash_values(maps, cohort.mask),
        "space": build_registration_hasher(space)(space.template) if space else "",
    }


def relocate_output(source: object, config: StudyConfig) -> StudyConfig:
    """If `source` is a run's own `study.yaml`, return `config` with that run as its `output`.

    The file names the path that the run had before it was copied or moved. An edited path is kept.
    """
    if not isinstance(source, str | os.PathLike) or Path(source).name != STUDY_FILE:
        return config
    directory = Path(source).absolute().parent
    run = RunDirectory(directory, "run")
    if not ((directory / MARKER_FILE).is_file() and run.get_result_path(METRICS_FILE).is_file()):
        return config
    # A run of torchfos 0.1.0, or a copy without hidden files, has no record of its path.
    record = run.read_records().get("fit")
    run_path = record.run_path if record and STUDY_FILE in record.filenames else ""
    output = str(read_config_content(source).get("output"))
    is_unedited = output == run_path if run_path else Path(output).is_absolute()
    return config.model_copy(update={"output": directory}) if is_unedited else config


def find_output_errors(config: BaseModel, output: Path, kind: DirectoryKind) -> list[str]:
    """Return why `output` cannot receive the results of `config`, without writing to it."""
    errors = ErrorCollector()
    with errors.collect_errors("output: "):
        RunDirectory.check_writable(output, kind)
    if errors or not (output / MARKER_FILE).exists():
        return errors
    records = RunDirectory(output, kind).read_records().values()
    prefix = f"{output.resolve()}{os.sep}"
    result_names = [filename for record in records for filename in record.filenames]
    for key, value in config.model_dump(mode="json", exclude={"output", "cluster"}).items():
        for pattern in _iterate_paths(value):
            path = os.path.realpath(pattern.replace("{{", "{").replace("}}", "}"))
            glob = re.sub(r"\{\w+\}", "*", path.removeprefix(prefix))
            if path.startswith(prefix) and any(Path(n).full_match(glob) for n in result_names):
                errors.append(
                    f"{key}: {pattern} is a result of this run, and would be replaced. Copy it "
                    f"out of {output}, or choose another `output`."
                )
    return errors


def _iterate_paths(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _iterate_paths(item)
    elif isinstance(value, str) and Path(value).is_absolute():
        yield value
