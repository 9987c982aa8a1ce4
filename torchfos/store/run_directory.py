"""A directory that torchfos owns: its marker, format version, locks and result transactions."""

import json
import logging
import os
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Literal, Self

import filelock

from torchfos.base.errors import InputError
from torchfos.base.formatting import format_list
from torchfos.store import locks, provenance
from torchfos.store.atomic import (
    CorruptFileError,
    encode_json,
    read_arrays,
    read_json,
    sync_file,
    write_json,
)
from torchfos.store.layout import (
    ARCHIVE_DIRECTORY,
    ARCHIVE_JOURNAL_FILE,
    COMMITTED_DIRECTORY,
    LEASE_FILE,
    LOCK_FILE,
    MANIFEST_FILE,
    MARKER_FILE,
    PARTIAL_SUFFIX,
    PROVENANCE_FILE,
    STAGING_DIRECTORY,
    WORKERS_DIRECTORY,
    get_registration_filename,
)
from torchfos.store.provenance import CommandRecord

logger = logging.getLogger(__name__)

FORMAT_VERSION = 2

type DirectoryKind = Literal["run", "divas", "model", "demo"]

_KIND_DESCRIPTIONS = {
    "run": "a fitted run",
    "divas": "a DIVAS run",
    "model": "a saved model",
    "demo": "the demo",
}


@dataclass(frozen=True)
class RunDirectory:
    """The directory of a run or of a saved model. Use `open` to read and `create` to write.

    `input_hashes` identifies the data of the current command, for `commit_results` to record.
    """

    path: Path
    kind: DirectoryKind
    input_hashes: dict[str, str] = field(default_factory=dict)

    @classmethod
    def open(cls, path: PathLike[str] | str, *kinds: DirectoryKind) -> Self:
        """Open an existing directory of one of `kinds`, in a format that this version reads."""
        path = Path(path)
        expected = " or ".join(_KIND_DESCRIPTIONS[kind] for kind in kinds)
        if not (path / MARKER_FILE).is_file():
            cause = f"it has no {MARKER_FILE}" if path.is_dir() else "there is no such directory"
            if path.is_file():
                cause = "it is a file; pass the study's `output` directory"
            raise InputError(f"{path}: not {expected}: {cause}")
        marker = read_json(path / MARKER_FILE)
        if marker["format"] > FORMAT_VERSION:
            raise InputError(
                f"{path}: written in format {marker['format']} by a newer torchfos; this version "
                f"reads up to format {FORMAT_VERSION}. Upgrade torchfos."
            )
        if marker["kind"] not in kinds:
            raise InputError(f"{path}: holds {_KIND_DESCRIPTIONS[marker['kind']]}, not {expected}")
        return cls(path, marker["kind"])

    def upgrade_marker(self) -> None:
        """Mark the directory as of this format, which must precede writing a model into it."""
        _write_marker(self.path, self.kind)

    @classmethod
    def check_writable(cls, path: Path, kind: DirectoryKind) -> None:
        """Raise unless `path` can be created, is empty, or is a writable directory of `kind`."""
        nearest = next(parent for parent in (path, *path.parents) if os.path.exists(parent))  # noqa: PTH110
        if not nearest.is_dir():
            raise InputError(f"{nearest} is a file, not a directory")
        if not os.access(nearest, os.W_OK):
            raise InputError(f"{nearest} cannot be written to")
        if nearest != path or _needs_marker(path, kind):
            return
        if not (path / MARKER_FILE).exists():
            raise InputError(
                f"{path}: this directory contains files that torchfos did not write, such as "
                f"'{min(_list_entries(path))}'. Choose a new or empty directory."
            )
        cls.open(path, kind)

    @classmethod
    def create(cls, path: PathLike[str] | str, kind: DirectoryKind) -> Self:
        """Initialize a new or empty directory, or open one of this `kind`. Others are rejected."""
        cls.check_writable(path := Path(path), kind)
        try:
            path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"{path}: cannot create this directory: {error.strerror}") from None
        if _needs_marker(path, kind):
            _write_marker(path, kind)
        return cls.open(path, kind)

    @contextmanager
    def acquire_lock(self, *, wait: bool = False) -> Iterator[Self]:
        """Hold the exclusive lock on the results. It is released if the process or node dies."""
        with ExitStack() as stack:
            try:
                paths = self.path / LOCK_FILE, self.path / LEASE_FILE
                stack.enter_context(locks.acquire_exclusive_lock(*paths, wait=wait))
            except filelock.Timeout:
                raise InputError(
                    f"{self.path}: is locked by another torchfos process. Wait for it to exit, "
                    "or choose another `output`."
                ) from None
            self._apply_commit()
            yield self

    @contextmanager
    def register_worker(self, name: str) -> Iterator[None]:
        """Include `name` in `list_workers` until the block or the process exits."""
        with locks.create_lease(self.path / WORKERS_DIRECTORY / f"{name}.{uuid.uuid4().hex}"):
            yield

    def list_workers(self) -> list[str]:
        """Return the names of the registered workers, after `torchfos` if the lock is held."""
        leases = [(path.stem, path) for path in sorted(self.path.glob(f"{WORKERS_DIRECTORY}/*"))]
        leases.insert(0, ("torchfos", self.path / LEASE_FILE))
        return [name for name, path in leases if locks.is_lease_held(path)]

    def read_registration_failure(self, key: str) -> str | None:
        """Return a registration's failure message: empty on success, None if it is not stored."""
        try:
            arrays = read_arrays(self.path / get_registration_filename(key), "about")
            return json.loads(arrays["about"].item())["failure"]
        except FileNotFoundError, CorruptFileError, KeyError:
            return None

    def get_result_path(self, filename: str) -> Path:
        """Return the path to read a result file from, even after an interrupted commit."""
        committed_path = self.path / COMMITTED_DIRECTORY / filename
        return committed_path if committed_path.exists() else self.path / filename

    def read_records(self) -> dict[str, CommandRecord]:
        """Return the record of each command that has results here."""
        default_command = "divas" if self.kind == "divas" else "fit"
        return provenance.read_records(self.path, self._list_results(), default_command)

    @contextmanager
    def commit_results(self, command: str, *, keep_existing: bool = False) -> Iterator[Path]:
        """Yield an empty staging directory, whose files become the results of `command`.

        They replace that command's previous results or, with `keep_existing`, are added to them.
        Results that would be lost or have other `input_hashes` move to the archive, as does a
        user's file at a result's path. An exception changes nothing. The caller holds the lock.
        """
        # The name is unique, in case a suspended process resumes after its lease has expired.
        staging_directory = self.path / f"{STAGING_DIRECTORY}-{uuid.uuid4().hex}"
        for pattern in (STAGING_DIRECTORY, f"{STAGING_DIRECTORY}-{'[0-9a-f]' * 32}"):
            for abandoned_directory in self.path.glob(pattern):
                shutil.rmtree(abandoned_directory, ignore_errors=True)
        staging_directory.mkdir()
        try:
            yield staging_directory
            note = self._write_commit_metadata(staging_directory, command, keep_existing)
            staging_directory.rename(self.path / COMMITTED_DIRECTORY)  # The commit point.
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)
        self._apply_commit()
        if note:
            logger.warning(note)

    def _write_commit_metadata(self, staging: Path, command: str, keep_existing: bool) -> str:
        """Write the records, the manifest and any archive. Return a note about the archive."""
        records, filenames = self.read_records(), _list_files(staging)
        for filename in filenames:
            sync_file(staging / filename)
        user_files = {name for name in filenames if os.path.lexists(self.path / name)}
        user_files -= (recorded := _collect_filenames(records))
        companions = provenance.select_companion_files(
            user_files, _list_files(self.path) - recorded
        )
        user_files |= companions
        outdated: dict[str, CommandRecord] = {}
        if keep_existing and (previous := records.get(command)):
            record = replace(previous, filenames=previous.filenames | filenames)
        else:
            input_hashes = provenance.select_inputs(command, self.input_hashes)
            record = CommandRecord(filenames, input_hashes, str(self.path))
            names = provenance.find_outdated_commands(records, command, record, self.path, staging)
            if companions:  # Unknown inputs are probably those of the unrecorded run.
                names |= {name for name, item in records.items() if not item.input_hashes}
            outdated = {name: records.pop(name) for name in sorted(names)}
            outdated.pop("register", None)  # Its table can be recomputed from `registrations/`.
        _write_manifest(staging, records | {command: record})
        if not (outdated or user_files):
            return ""
        archive = f"{ARCHIVE_DIRECTORY}/{time.strftime('%Y-%m-%d_%H%M%S')}"
        while (self.path / archive).exists():
            archive += "+"
        (staging / archive).mkdir(parents=True)
        _write_marker(staging / archive, self.kind)
        _write_manifest(staging / archive, outdated)
        moves = {name: f"{archive}/{name}" for name in user_files | _collect_filenames(outdated)}
        write_json(staging / ARCHIVE_JOURNAL_FILE, moves)
        items = [f"the previous results of `{name}`" for name in outdated] + sorted(user_files)
        return f"moved {format_list(items)} to {self.path / archive}"

    def _list_results(self) -> set[str]:
        try:
            filenames = set(read_json(self.path / MANIFEST_FILE))
        except FileNotFoundError, CorruptFileError:
            return set()
        return filenames & _list_files(self.path)

    def _apply_commit(self) -> None:
        """Move committed results to their final paths. Idempotent, for crash recovery."""
        source = self.path / COMMITTED_DIRECTORY
        if (journal_path := source / ARCHIVE_JOURNAL_FILE).exists():
            for filename, archived_name in read_json(journal_path).items():
                if os.path.lexists(self.path / filename):
                    _move_file(self.path / filename, self.path / archived_name)
                    self._remove_empty_parents(filename)
            journal_path.unlink()
        if (source / MANIFEST_FILE).exists():
            for filename in self._list_results() - set(read_json(source / MANIFEST_FILE)):
                (self.path / filename).unlink()
                self._remove_empty_parents(filename)
            for filename in [*_list_files(source) - {MANIFEST_FILE}, MANIFEST_FILE]:
                _move_file(source / filename, self.path / filename)
        shutil.rmtree(source, ignore_errors=True)

    def _remove_empty_parents(self, filename: str) -> None:
        with suppress(OSError):
            for parent in Path(filename).parents[:-1]:
                (self.path / parent).rmdir()


def _write_marker(directory: Path, kind: DirectoryKind) -> None:
    write_json(directory / MARKER_FILE, {"format": FORMAT_VERSION, "kind": kind})


def _needs_marker(directory: Path, kind: DirectoryKind) -> bool:
    """Return whether `directory` is empty, or has a truncated marker of `kind`."""
    if MARKER_FILE not in (names := _list_entries(directory)):
        return not names
    content = (directory / MARKER_FILE).read_bytes()
    expected = encode_json({"format": FORMAT_VERSION, "kind": kind})
    return content != expected and expected.startswith(content)


def _write_manifest(directory: Path, records: dict[str, CommandRecord]) -> None:
    provenance.write_records(directory, records)
    write_json(directory / MANIFEST_FILE, sorted({PROVENANCE_FILE, *_collect_filenames(records)}))


def _collect_filenames(records: dict[str, CommandRecord]) -> set[str]:
    return {filename for record in records.values() for filename in record.filenames}


def _move_file(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    source.replace(destination)


def _list_entries(directory: Path) -> set[str]:
    return {entry.name for entry in directory.iterdir() if entry.suffix != PARTIAL_SUFFIX}


def _list_files(root: Path) -> set[str]:
    return {path.relative_to(root).as_posix() for path in root.rglob("*") if path.is_file()}
