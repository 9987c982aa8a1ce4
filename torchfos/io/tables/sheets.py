"""Detection of the header and the id column in a CSV, TSV or xlsx file."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from torchfos.base.errors import InputError
from torchfos.base.formatting import format_list, suggest_name
from torchfos.base.limits import MAX_SUBJECTS, MAX_TABLE_BYTES, check_limit
from torchfos.io.files import FilePath, read_file
from torchfos.io.tables.decimal_separators import WORKBOOK
from torchfos.io.tables.delimited import SAMPLE_ROW_COUNT, Row, RowSource, list_row_sources
from torchfos.io.tables.number_parsing import SPREADSHEET_ERRORS
from torchfos.io.tables.xlsx import list_worksheets

_DEFAULT_ID_COLUMNS = ("id", "participant_id")
_SUMMARY_ROW_NAMES = {"total", "totals", "grand total", "sum", "mean", "average", "median"}


@dataclass(frozen=True)
class Sheet:
    """A table whose rows can be iterated repeatedly without being held in memory as cells."""

    path: Path
    header: list[str]
    header_line_number: int
    id_index: int
    row_source: RowSource

    @property
    def is_workbook(self) -> bool:
        return self.row_source.delimiter == WORKBOOK

    def iterate_rows(self) -> Iterator[Row]:
        """Yield the data rows; each has an id, and no more cells than the header."""
        column_count, subject_count = len(self.header), 0
        for line_number, cells in self.row_source.iterate_rows():
            if line_number <= self.header_line_number or (
                cells[0].startswith("#") and _count_nonblank_cells(cells) == 1
            ):
                continue
            location = f"{self.path}: line {line_number}"
            if _count_nonblank_cells(cells[column_count:]):
                raise InputError(
                    f"{location} has {len(cells)} cells, but the header on line "
                    f"{self.header_line_number} has {column_count}; quote cells that contain the "
                    "delimiter"
                )
            name = clean_cell(cells[self.id_index]) if self.id_index < len(cells) else ""
            if not name:
                raise InputError(f"{location} has no id in column '{self.header[self.id_index]}'")
            if name in SPREADSHEET_ERRORS:
                raise InputError(f"{location}, id: {SPREADSHEET_ERRORS[name]}")
            if name.casefold().rstrip(":") in _SUMMARY_ROW_NAMES:
                raise InputError(f"{location}: '{name}' is a summary row, not a subject; remove it")
            if name == self.header[self.id_index] and list(map(clean_cell, cells)) == self.header:
                continue  # Concatenated files repeat the header.
            check_limit(subject_count := subject_count + 1, MAX_SUBJECTS, "subjects", self.path)
            yield line_number, cells[:column_count]
        if not subject_count:
            raise InputError(f"{self.path}: has a header but no subjects")


def open_sheet(path: FilePath, id_column: str | None) -> Sheet:
    """Detect a file's delimiter or worksheet, its header and its id column.

    Without `id_column`, the ids are in `id`, `participant_id` or else the first column.
    """
    file = read_file(path, MAX_TABLE_BYTES)
    if file.data.startswith(b"\xd0\xcf\x11\xe0"):
        raise InputError(f"{file.path}: is an xls or a protected workbook; save it as xlsx or CSV")
    is_workbook = file.data.startswith(b"PK\x03\x04")
    candidates = list_worksheets(file) if is_workbook else list_row_sources(file)
    for name in (id_column,) if id_column else _DEFAULT_ID_COLUMNS:
        for row_source in candidates:
            # A title may name the id column too, but the header has more cells.
            matching_rows = [
                row
                for row in islice(row_source.iterate_rows(), SAMPLE_ROW_COUNT)
                if _find_matching_cells(name, row[1])
            ]
            if matching_rows:
                line_number, cells = max(
                    matching_rows, key=lambda row: _count_nonblank_cells(row[1])
                )
                header = list(map(clean_cell, cells))
                id_index = find_column(name, header, file.path)
                return Sheet(file.path, header, line_number, id_index, row_source)
    sample = list(islice(candidates[0].iterate_rows(), SAMPLE_ROW_COUNT))
    if not sample:
        raise InputError(f"{file.path}: the table is empty")
    max_cell_count = max(_count_nonblank_cells(cells) for _, cells in sample)
    line_number, cells = next(
        row
        for row in sample
        if _count_nonblank_cells(row[1]) >= max(max_cell_count - 1, max_cell_count / 2 + 0.5)
    )
    header = list(map(clean_cell, cells))
    if id_column:
        find_column(id_column, header, file.path)
    id_index = min(
        next(index for index, cell in enumerate(row) if cell.strip()) for _, row in sample
    )
    return Sheet(file.path, header, line_number, id_index, candidates[0])


def find_column(name: str, header: list[str], path: Path) -> int:
    """Return the index of the column `name`, ignoring case and spaces if none matches exactly."""
    indices = [index for index, cell in enumerate(header) if cell == name] or _find_matching_cells(
        name, header
    )
    if len(indices) > 1:
        raise InputError(f"{path}: {len(indices)} columns are named '{name}'; rename all but one")
    if not indices:
        raise InputError(
            f"{path}: has no column '{name}'{suggest_name(name, header)}; "
            f"its columns are {format_list([cell for cell in header if cell], 15)}"
        )
    return indices[0]


def clean_cell(cell: str) -> str:
    """Strip whitespace, and the escaping that makes a spreadsheet treat a cell as text."""
    cell = cell.strip().strip("\u200b\ufeff")
    if cell.startswith(("'", "=")) and (match := re.fullmatch(r"""'([=+\-@].*)|="(.*)\"""", cell)):
        return match[1] or match[2]
    return cell


def _find_matching_cells(name: str, cells: list[str]) -> list[int]:
    def normalize_name(text: str) -> str:
        return "_".join(text.casefold().split())

    name = normalize_name(name)
    # A substring search rejects wide rows of numbers quickly.
    if name.partition("_")[0] not in "".join(cells).casefold():
        return []
    return [index for index, cell in enumerate(cells) if normalize_name(cell) == name]


def _count_nonblank_cells(cells: Iterable[str]) -> int:
    return sum(map(bool, map(str.strip, cells)))
