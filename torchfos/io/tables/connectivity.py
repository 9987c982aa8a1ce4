"""Reading connectivity matrices."""

import io
from pathlib import Path

import numpy as np

from torchfos.base.errors import InputError
from torchfos.base.formatting import format_list
from torchfos.io.files import InputFile, read_file
from torchfos.io.tables.delimited import read_cell_grid
from torchfos.io.tables.number_parsing import infer_decimal_separator, parse_numbers
from torchfos.io.tables.sheets import clean_cell


def read_connectivity_matrix(path: Path) -> tuple[np.ndarray, list[str] | None]:
    """Read a square float64 matrix from npy or text, with its region names if it has any.

    Only the entries above the diagonal are guaranteed to be finite or NaN.
    """
    file, labels = read_file(path), None
    if file.suffix == ".npy":
        with file.wrap_parse_errors("an npy array"):
            matrix = np.load(io.BytesIO(file.data)).astype(float)
    else:
        matrix, labels = _parse_text_matrix(file)
    if matrix.ndim != 2 or not 1 < len(matrix) == matrix.shape[1]:
        raise InputError(f"{path}: has shape {matrix.shape}, but a connectivity matrix is square")
    upper, lower = np.triu(matrix, 1), np.tril(matrix, -1).T
    if np.isinf(upper).any():
        raise InputError(f"{path}: has an infinite value above the diagonal")
    if not np.nan_to_num(upper).any() and np.nan_to_num(lower).any():
        matrix = matrix.T  # Some programs write only the lower triangle.
    return matrix, labels


def _parse_text_matrix(file: InputFile) -> tuple[np.ndarray, list[str] | None]:
    rows, _ = read_cell_grid(file)
    if len(rows) < 2:
        raise InputError(f"{file.path}: has one row or none, but a connectivity matrix is square")
    separator = infer_decimal_separator(rows[1:])

    # The first cell and the shape determine whether there are column names, row names, or both.
    first_cell, column_count = rows[0][0].strip(), max(map(len, rows))
    is_name = bool(parse_numbers([first_cell], separator)[1]) and first_cell.casefold() != "inf"
    is_blank_corner = not first_cell and any(rows[1][1:2])  # Not just an empty diagonal.
    has_row_names = (is_name or is_blank_corner) and len(rows) <= column_count
    has_header = len(rows) == column_count + (not has_row_names)
    header = rows.pop(0) if has_header else None
    first_column = [row[0] for row in rows]
    if has_row_names:
        rows = [row[1:] for row in rows]
    matrix = np.empty((len(rows), len(rows)))
    for index, cells in enumerate(rows):
        location = f"{file.path}: row {index + 1}"
        if len(cells) != len(rows):
            raise InputError(f"{location} has {len(cells)} values, but there are {len(rows)} rows")
        matrix[index], cell_errors = parse_numbers(cells, separator)
        cell_errors.pop(index, None)  # Fisher's z is infinite on the diagonal.
        for column, message in cell_errors.items():
            raise InputError(f"{location}, column {column + 1}: {message}")
    names = header[-len(rows) :] if header else first_column if has_row_names else []
    labels = [clean_cell(name) for name in names]
    # A title, or a row of values with an invalid cell, would otherwise be read as names.
    fractions = (value % 1 for value in parse_numbers(labels, separator)[0])
    if (
        len(labels) not in (0, len(rows))
        or "" in labels
        or any(fraction > 0 for fraction in fractions)
    ):
        raise InputError(
            f"{file.path}: starts with '{format_list(labels, 4)}', which is neither a full row of "
            "values nor a name for each region"
        )
    row_names = [clean_cell(name) for name in first_column]
    if has_row_names and row_names != labels and sorted(row_names) == sorted(labels):
        raise InputError(f"{file.path}: its rows and its columns list the regions in other orders")
    return matrix, labels if labels and labels != list(map(str, range(len(rows)))) else None
