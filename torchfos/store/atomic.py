"""Atomic writes and verified reads of JSON files and npz archives."""

import json
import os
import uuid
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from torchfos.base.errors import InputError
from torchfos.store.layout import PARTIAL_SUFFIX


class CorruptFileError(InputError):
    """A stored file is truncated, altered or lacks a required key."""


def sync_file(path: Path) -> None:
    """Flush a file to the disk, so that its content is durable before it is renamed."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` if the block succeeds."""
    temporary_path = path.with_name(f".{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        yield temporary_path
        sync_file(temporary_path)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def encode_json(content: Any) -> bytes:
    return (json.dumps(content, indent=2, ensure_ascii=False) + "\n").encode()


def write_json(path: Path, content: Any) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(encode_json(content))


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise CorruptFileError(f"{path}: the file is corrupt ({error})") from None


def write_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    """Write an npz archive, whose checksums `read_arrays` verifies."""
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        np.savez(file, allow_pickle=False, **arrays)


def read_arrays(path: Path, *names: str) -> dict[str, np.ndarray]:
    """Read the arrays called `names` from an npz archive; by default, all of them."""
    with path.open("rb") as file:
        try:
            archive = np.load(file)
            return {name: archive[name] for name in names or archive}
        except (zipfile.BadZipFile, ValueError, EOFError, OSError, NotImplementedError) as error:
            raise CorruptFileError(f"{path}: the file is corrupt ({error})") from None
