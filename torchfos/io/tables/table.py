"""Tables of text with a row per subject, and CSV output that is safe to open in a spreadsheet."""

import re
import unicodedata
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO

import numpy as np
lazy import pandas as pd

from torchfos.base.errors import ErrorCollector
from torchfos.io.files import FilePath
from torchfos.io.tables.decimal_separators import (
    NumberStyle,
)
from torchfos.io.tables.number_parsing import (
    MISSING_TEXT,
    SPREADSHEET_ERRORS,
    find_decimal_separators,
    parse_numbers,
)
from torchfos.io.tables.sheets import clean_cell, find_column, open_sheet

MAX_ERROR_COUNT = 10
STYLE_ROW_COUNT = 200
_FORMULA = re.compile(r"(?![+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?\Z)\s*[=+\-@].", re.DOTALL)


@dataclass(frozen=True)
class Table:
    """A table of text with one row per subject or scan. Ids may repeat."""

    path: Path
    columns: list[str]
    ids: list[str]
    line_numbers: list[int]
    rows: list[list[str]]
    delimiter: str = ","

    def __len__(self) -> int:
        return len(self.ids)

    def format_row(self, row: int) -> str:
        """Return the file, line and subject of `row`, for error messages."""
        return f"{self.path}: line {self.line_numbers[row]}, subject {self.ids[row]}"

    def format_column(self, column: str) -> str:
        """Return the file and the name of `column`, for error messages."""
        return f"{self.path}: column '{column}'"

    def get_cells(self, column: str) -> list[str]:
        """Return the cells of `column`, stripped of whitespace."""
        index = find_column(column, self.columns, self.path)
        cells = [clean_cell(row[index]) for row in self.rows]
        self._raise_cell_errors(
            column,
            {
                row: SPREADSHEET_ERRORS[cell]
                for row, cell in enumerate(cells)
                if cell in SPREADSHEET_ERRORS
            },
        )
        return cells

    def get_text(self, column: str) -> list[str | None]:
        """Return the cells of `column`, with None for missing values such as `n/a`."""
        return [
            None if cell.casefold() in MISSING_TEXT else unicodedata.normalize("NFC", cell)
            for cell in self.get_cells(column)
        ]

    def parse_numbers(self, column: str) -> np.ndarray:
        """Return the (n,) float64 values of `column`, with NaN for missing values."""
        cells = self.get_cells(column)
        try:
            separator = self._number_style.choose_separator(cells)
        except ValueError as error:
            message, cell = error.args
            values, cell_errors = np.empty(0), {cells.index(cell): message}
        else:
            values, cell_errors = parse_numbers(cells, separator)
        self._raise_cell_errors(column, cell_errors)
        return values

    def is_numeric(self, column: str) -> bool:
        """Return whether most cells of `column` are numbers, and none is a code such as 007."""
        cells = [cell for cell in self.get_text(column) if cell]
        number_count = sum(bool(find_decimal_separators(cell)) for cell in cells)
        return 2 * number_count > len(cells) and not any(
            re.fullmatch(r"0\d+", cell) for cell in cells
        )

    @cached_property
    def _number_style(self) -> NumberStyle:
        columns = zip(*self.rows[:STYLE_ROW_COUNT], strict=True)
        return NumberStyle.from_columns(columns, self.delimiter)

    def _raise_cell_errors(self, column: str, cell_errors: dict[int, str]) -> None:
        ErrorCollector(
            f"{self.format_row(row)}, column '{column}': {message}"
            for row, message in list(cell_errors.items())[:MAX_ERROR_COUNT]
        ).raise_if_any()


def read_table(path: FilePath, id_column: str | None = None) -> Table:
    """Read a CSV, TSV or xlsx table as text.

    Without `id_column`, the ids are in `id`, `participant_id` or else the first column.
    """
    sheet = open_sheet(path, id_column)
    line_numbers, rows = [], []
    for line_number, cells in sheet.iterate_rows():
        line_numbers.append(line_number)
        rows.append(cells + [""] * (len(sheet.header) - len(cells)))
    ids = [clean_cell(row[sheet.id_index]) for row in rows]
    return Table(sheet.path, sheet.header, ids, line_numbers, rows, sheet.row_source.delimiter)


def write_table(target: FilePath | IO[str], table: pd.DataFrame) -> None:
    """Write a table's columns, without its index, as CSV.

    Text that a spreadsheet would run as a formula gets a leading apostrophe, which `read_table`
    and `read_block` remove. Numbers and all other text are unchanged.
    """
    table = table.rename(columns=_escape_formula)
    for index, dtype in enumerate(table.dtypes):
        if not pd.api.types.is_numeric_dtype(dtype):
            cells = table.iloc[:, index]
            table.isetitem(index, pd.Series(map(_escape_formula, cells), cells.index, object))
    table.to_csv(target, index=False, lineterminator="\n")


def _escape_formula(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell
