"""Which command wrote each result, from which inputs, and which results a commit outdates."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from torchfos.store import layout
from torchfos.store.atomic import CorruptFileError, read_json, write_json

# A command that is not listed depends on every input.
_COMMAND_INPUT_NAMES = {
    "register": {"ids", "surfaces", "space"},
    # Its covariates include the tested column, and so differ from those of a fit.
    "glm": {"ids", "surfaces", "space", "maps", "labels", "groups"},
    "pca": {"ids", "surfaces", "space", "maps"},
    "export": {"ids", "surfaces", "space", "maps"},
}
# These hold every number of a result, and are identical when a command is repeated.
_TEXT_SUFFIXES = (".csv", ".json", ".gii")
_COMPARISON_FILES = {
    layout.COMPARISON_FILE,
    layout.COMPARISON_SPLITS_FILE,
    layout.COMPARISON_FIGURE_FILE,
}
# By the file that identifies a fit or a DIVAS run: the other results that it may have beside it.
_COMPANION_PATHS = {
    layout.METRICS_FILE: {
        layout.REGISTRATION_TABLE_FILE,
        layout.REGIONS_FILE,
        layout.DIRECTIONS_DIRECTORY,
        layout.REPORT_FILE,
        layout.FIGURES_DIRECTORY,
        layout.GLM_DIRECTORY,
        layout.PCA_DIRECTORY,
        layout.EXPORT_DIRECTORY,
    },
    layout.DIVAS_STUDY_FILE: {
        layout.REPORT_FILE,
        layout.FIGURES_DIRECTORY,
        *(value for name, value in vars(layout).items() if name.startswith("DIVAS_")),
    },
}


@dataclass(frozen=True)
class CommandRecord:
    """A command's result files, its hashed inputs, and the run's path then; empty if unknown."""

    filenames: set[str]
    input_hashes: Mapping[str, str] = field(default_factory=dict)
    run_path: str = ""


def read_records(directory: Path, filenames: set[str], default: str) -> dict[str, CommandRecord]:
    """Return the record of each command. The `default` command owns the unrecorded `filenames`."""
    try:
        records = {
            command: CommandRecord(filenames & set(item["files"]), item["inputs"], item["output"])
            for command, item in read_json(directory / layout.PROVENANCE_FILE).items()
        }
    except FileNotFoundError, CorruptFileError:
        # torchfos 0.1.0 kept no records, and did not list a comparison in the manifest.
        names = {name for name in _COMPARISON_FILES if (directory / name).is_file()}
        records = {"compare": CommandRecord(names)}
    unrecorded = filenames.difference(*(record.filenames for record in records.values()))
    if unrecorded := unrecorded - {layout.PROVENANCE_FILE}:
        owner = "register" if unrecorded == {layout.REGISTRATION_TABLE_FILE} else default
        records[owner] = CommandRecord(
            unrecorded | records.get(owner, CommandRecord(set())).filenames
        )
    return {command: record for command, record in records.items() if record.filenames}


def write_records(directory: Path, records: Mapping[str, CommandRecord]) -> None:
    content = {
        command: {"files": sorted(r.filenames), "inputs": r.input_hashes, "output": r.run_path}
        for command, r in records.items()
    }
    write_json(directory / layout.PROVENANCE_FILE, content)


def select_inputs(command: str, input_hashes: Mapping[str, str]) -> dict[str, str]:
    """Return those of `input_hashes` that the results of `command` depend on."""
    names = _COMMAND_INPUT_NAMES.get(command, input_hashes)
    return {name: value for name, value in input_hashes.items() if name in names}


def find_outdated_commands(
    records: Mapping[str, CommandRecord],
    command: str,
    new_record: CommandRecord,
    run_path: Path,
    staging_directory: Path,
) -> set[str]:
    """Return the commands whose results have other inputs than `new_record`, or would be lost."""
    outdated = set()
    for name, record in records.items():
        shared_names = record.input_hashes.keys() & new_record.input_hashes.keys()
        replaced = record.filenames if name == command else record.filenames & new_record.filenames
        if any(record.input_hashes[k] != new_record.input_hashes[k] for k in shared_names) or any(
            _loses_lines(run_path / filename, staging_directory / filename) for filename in replaced
        ):
            outdated.add(name)
    if "fit" in outdated:  # Unknown inputs are probably those of that fit.
        outdated |= {name for name, record in records.items() if not record.input_hashes}
    return outdated


def select_companion_files(replaced: set[str], unrecorded: set[str]) -> set[str]:
    """Return the `unrecorded` files that belong to a run whose unrecorded files are `replaced`.

    A copy without hidden files, as by `cp run/*`, has results but no records.
    """
    paths = {path for name in replaced for path in _COMPANION_PATHS.get(name, ())}
    return {filename for filename in unrecorded if filename.partition("/")[0] in paths}


def _loses_lines(old_path: Path, new_path: Path) -> bool:
    if old_path.suffix not in _TEXT_SUFFIXES:
        return False
    new_lines = new_path.read_bytes().splitlines() if new_path.exists() else []
    return not set(old_path.read_bytes().splitlines()).issubset(new_lines)
