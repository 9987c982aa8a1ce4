"""Reading an input file: existence and size checks, decompression and decoding."""

import gzip
import os
import struct
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from torchfos.base.errors import InputError
from torchfos.base.limits import MAX_MESH_BYTES, check_limit

type FilePath = str | os.PathLike[str]

_GZIP_MAGIC = b"\x1f\x8b"


@dataclass(frozen=True)
class InputFile:
    """A file's decompressed `data`, and its `path` for error messages."""

    path: Path
    data: bytes
    is_compressed: bool = False

    @property
    def suffix(self) -> str:
        """The lowercase file extension, ignoring `.gz`."""
        return Path(self.path.name.lower().removesuffix(".gz")).suffix

    def decode_text(self) -> str:
        """Decode the data as UTF-8, with or without a byte-order mark."""
        try:
            return self.data.decode("utf-8-sig")
        except UnicodeDecodeError as error:
            line = self.data.count(b"\n", 0, error.start) + 1
            raise InputError(
                f"{self.path}: line {line} is not UTF-8 text; save the file with the encoding "
                "UTF-8 (in a spreadsheet: as 'CSV UTF-8' or xlsx)"
            ) from None

    @contextmanager
    def use_uncompressed_path(self, data: bytes | None = None) -> Iterator[str]:
        """Yield the path of an uncompressed file, for libraries that cannot read from memory.

        `data` replaces the file's content.
        """
        if data is None and not self.is_compressed:
            yield str(self.path)
            return
        with tempfile.NamedTemporaryFile(
            suffix=self.suffix, delete_on_close=False
        ) as temporary_file:
            temporary_file.write(self.data if data is None else data)
            temporary_file.close()
            yield temporary_file.name

    @contextmanager
    def wrap_parse_errors(self, format_name: str) -> Iterator[None]:
        """Convert any exception in the block to an InputError that names this file."""
        try:
            yield
        except Exception as error:  # Parsers raise exceptions of any type on corrupt input.
            if isinstance(error, InputError) and str(self.path) in str(error):
                raise
            cause = " ".join(str(error).split())[:200] or type(error).__name__
            if isinstance(error, EOFError | struct.error):
                cause = "it ends before all of its declared data, so it is truncated"
            elif isinstance(error, MemoryError):
                cause = "out of memory"
            raise InputError(f"{self.path}: cannot be read as {format_name}: {cause}") from error


def read_file(path: FilePath, max_bytes: int = MAX_MESH_BYTES) -> InputFile:
    """Read a file of at most `max_bytes` bytes, gzipped or not."""
    path = Path(path)
    try:
        if not path.is_file():
            cause = "is a directory or a device, not a file" if path.exists() else "no such file"
            raise InputError(f"{path}: {cause}")
        check_limit(path.stat().st_size, max_bytes, "bytes", path)
        file = InputFile(path, path.read_bytes())
    except OSError as error:
        raise InputError(f"{path}: cannot be opened: {error.strerror}") from None
    if file.data.startswith(_GZIP_MAGIC):
        with file.wrap_parse_errors("a gzip file"), gzip.open(path) as stream:
            # Seeking decompresses without buffering, so the check needs no memory.
            check_limit(stream.seek(max_bytes + 1), max_bytes, "bytes when decompressed", path)
            stream.seek(0)
            file = InputFile(path, stream.read(), is_compressed=True)
    if not file.data or file.data.isspace():
        raise InputError(f"{path}: the file is empty")
    if file.data.startswith((b"version https://git-lfs", b"/annex/objects/")):
        raise InputError(
            f"{path}: points to data that was not fetched; run `git lfs pull` or `datalad get`"
        )
    return file
