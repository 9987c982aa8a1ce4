"""Maps stored as delimited text."""

import re
from dataclasses import replace
from itertools import chain

import numpy as np

from torchfos.base.errors import InputError
from torchfos.base.limits import MAX_VERTICES, check_limit
from torchfos.io.files import InputFile
from torchfos.io.formats.mesh_data import MeshData, VertexArray, split_columns
from torchfos.io.tables.decimal_separators import describe_ambiguous_number, find_grouped_cell
from torchfos.io.tables.delimited import read_cell_grid
from torchfos.io.tables.number_parsing import (
    SPREADSHEET_ERRORS,
    find_decimal_separators,
    infer_decimal_separator,
    is_row_index,
    parse_numbers,
)

_AMBIGUOUS_COMMAS = re.compile(
    r"(?:\s*+(?:-?\d++(?:,\d++)?+|[#A-Za-z][^,\s]*+) *+(?:[\r\n]|\Z))++\s*"
)
_SPHARM_HEADER = re.compile(
    rb"\s*NUMBER_OF_POINTS\s*=\s*(\d+)\s+DIMENSION\s*=\s*(\d+)\s+TYPE\s*=\s*\w+", re.IGNORECASE
)
_INDEX_NAME = re.compile(r"|index|(vertex|node)[ _.]?(id|index|number)?", re.IGNORECASE)
_NO_UNIT = {"-", "--", "\N{EN DASH}", "\N{EM DASH}"}

type Rows = list[list[str]]


def parse_text_map(file: InputFile) -> MeshData:
    """Parse numbers in one row, or in columns with an optional header."""
    if header := _SPHARM_HEADER.match(file.data):
        return _parse_spharm_attributes(file, header)
    rows, delimiter = read_cell_grid(file, keep_empty_rows=True)
    names = [name.strip() for name in rows.pop(0)] if rows and _has_header(rows) else []
    check_limit(len(rows), MAX_VERTICES, "vertices", file.path)
    if not any(map(any, rows)):
        raise ValueError("no numbers")
    rows, separator = _resolve_commas(file, rows, delimiter, names)
    column_count = len(next(filter(None, rows)))
    rows, optional_rows, ambiguity = _fill_empty_rows(rows, column_count)
    if len(set(map(len, rows))) > 1:
        index = next(index for index, row in enumerate(rows) if len(row) != column_count)
        raise ValueError(
            f"row {index + 1} has {len(rows[index])} cells, but the first has {column_count}"
        )
    values, cell_errors = parse_numbers(
        list(chain.from_iterable(rows)), separator, allow_infinity=True
    )
    for index, message in cell_errors.items():
        raise ValueError(f"row {index // column_count + 1}: {message}")
    if len(rows) == 1 and not names:
        empty_cells = [index for index, cell in enumerate(rows[0]) if not cell]
        return MeshData(file.path, arrays=[VertexArray("", values)], optional_rows=empty_cells)
    if not (names or optional_rows) and _has_numbered_header(rows):
        optional_rows = [0]
        ambiguity = (
            f"its first row, '{delimiter.join(rows[0])}', may be values or the column numbers that "
            "pandas writes; name the columns, or save it with `header=False`"
        )
    elif names and _NO_UNIT & set(rows[0]) and np.isnan(values[:column_count]).all():
        optional_rows = [0, *optional_rows]
        ambiguity = (
            f"the row below its header, '{delimiter.join(rows[0])}', may be units or missing "
            "values; write NaN there, or remove the row"
        )
    arrays = _name_columns(values.reshape(-1, column_count), rows, names, delimiter)
    return MeshData(file.path, arrays=arrays, optional_rows=optional_rows, ambiguity=ambiguity)


def _parse_spharm_attributes(file: InputFile, header: re.Match[bytes]) -> MeshData:
    """Parse the attribute file of SPHARM-PDM's MeshMath and KWMeshVisu."""
    vertex_count, dimension = map(int, header.groups())
    values = np.array(file.data[header.end() :].split(), np.float64)
    if len(values) != vertex_count * dimension:
        raise ValueError(f"expected {vertex_count * dimension:,} values, found {len(values):,}")
    return MeshData(file.path, arrays=split_columns("", values.reshape(vertex_count, dimension)))


def _has_header(rows: Rows) -> bool:
    """Return whether the first of `rows` starts with a name, or lacks one above row numbers."""
    first_cell = next((cell.strip() for cell in rows[0] if cell.strip()), "")
    if first_cell in SPREADSHEET_ERRORS or find_decimal_separators(first_cell):
        first_column = (row[0] for row in rows[1:] if row)
        return (
            not rows[0][0]
            and len(rows) > 2
            and all(cell == str(index) for index, cell in enumerate(first_column))
        )
    return bool(parse_numbers([first_cell], None, allow_infinity=True)[1])


def _has_numbered_header(rows: Rows) -> bool:
    """Return whether `rows` starts with 0, 1, ..., and has no other number without a point."""
    return rows[0] == list(map(str, range(len(rows[0])))) and all(
        "." in cell or "e" in cell or not cell for cell in chain.from_iterable(rows[1:])
    )


def _resolve_commas(
    file: InputFile, rows: Rows, delimiter: str, names: list[str]
) -> tuple[Rows, str | None]:
    """Return `rows`, with cells rejoined where a decimal comma split them, and the separator."""
    has_comma = b"," in file.data
    if delimiter != ",":
        _reject_thousands_separators(rows, "." if has_comma and delimiter == ";" else "")
    if not has_comma:
        return rows, None
    if delimiter == ";":
        return [[cell.replace(",", ".") for cell in row] for row in rows], None
    # R omits the name above its row numbers.
    has_row_numbers = len(names) == 1 < len(rows) - 1 and all(
        len(row) == 2 and row[0] == str(number) for number, row in enumerate(rows, 1)
    )
    if delimiter in ", " and len(names) < 2 and not has_row_numbers:
        lines = [delimiter.join(row) for row in rows]
        if "," in (text := "\n".join(lines)) and _AMBIGUOUS_COMMAS.fullmatch(text):
            if names:  # The header has one column.
                _reject_thousands_separators([[line] for line in lines], ",")
                return [[line.replace(",", ".")] if line else [] for line in lines], None
            raise InputError(
                f"{file.path}: its commas may be decimal separators or column delimiters; "
                "save it with decimal points, or add a header"
            )
    # Maps have no thousands separators, so a comma beside a point is an error.
    has_point = any("." in cell for cell in chain.from_iterable(rows))
    return rows, None if has_point else infer_decimal_separator(rows)


def _reject_thousands_separators(rows: Rows, unproven_mark: str) -> None:
    """Raise if a column may have thousands separators; for `unproven_mark`, unless it cannot."""
    for cells in zip(*filter(None, rows), strict=False):
        for mark in ".,":
            if cell := find_grouped_cell(cells, mark, default=mark == unproven_mark):
                raise ValueError(describe_ambiguous_number(cell))


def _fill_empty_rows(rows: Rows, column_count: int) -> tuple[Rows, list[int], str]:
    """Return `rows` without blank lines, and MeshData's `optional_rows` and `ambiguity`.

    In a single column, a spreadsheet writes a missing value as a blank line.
    """
    is_double_spaced = len(rows) > 4 and not (any(rows[::2]) and any(rows[1::2]))
    if column_count > 1 or is_double_spaced:
        rows = list(filter(None, rows))
    empty_rows = [index for index, row in enumerate(rows) if not any(row)]
    ambiguity = ""
    if blank_rows := [index for index in empty_rows if not rows[index]]:
        ambiguity = (
            f"row {blank_rows[0] + 1} is a blank line, which may be a missing value; write NaN "
            "there, or remove the line"
        )
    for index in empty_rows:
        rows[index] = [""] * column_count
    return rows, empty_rows, ambiguity


def _name_columns(
    table: np.ndarray, rows: Rows, names: list[str], delimiter: str
) -> list[VertexArray]:
    """Return the columns of the (s, k) `table`, with the `names` that are certain."""
    column_count = table.shape[1]
    has_index = column_count > 1 and is_row_index(table[:, 0])
    if column_count == 1 and names:
        names = [" ".join(names).strip()]
    elif has_index and len(names) == column_count - 1:  # R omits the name above row names.
        names = ["", *names]
    if len(names) == column_count:
        arrays = list(map(VertexArray, names, table.T, strict=True))
        if (
            column_count > 1
            and _INDEX_NAME.fullmatch(names[0])
            and not has_index
            and is_row_index(np.sort(table[:, 0]))
        ):
            raise ValueError("its first column numbers the vertices out of order; sort by it")
        if has_index and not names[0]:
            arrays[0] = replace(arrays[0], is_index=True)
        return [array for array in arrays if array.name or not np.isnan(array.values).all()]
    if len(names) > 1 and delimiter != " ":
        raise ValueError(f"the header has {len(names)} cells, but the rows have {column_count}")
    # Indentation and alignment with tabs create empty columns.
    return split_columns("", table[:, [any(column) for column in zip(*rows, strict=True)]])
