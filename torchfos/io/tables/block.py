"""Reading a data block of DIVAS: a table of numbers with one row per subject."""

import logging
import re
from collections import Counter
from itertools import islice

import numpy as np
lazy import pandas as pd

from torchfos.base.errors import ErrorCollector, InputError
from torchfos.base.formatting import format_count, format_list
from torchfos.io.files import FilePath
from torchfos.io.tables.decimal_separators import (
    describe_ambiguous_number,
    find_grouped_cell,
    is_ambiguous_number,
    is_grouping_plausible,
)
from torchfos.io.tables.number_parsing import (
    infer_decimal_separator,
    is_row_index,
    parse_numbers,
)
from torchfos.io.tables.sheets import Sheet, clean_cell, open_sheet
from torchfos.io.tables.table import MAX_ERROR_COUNT, STYLE_ROW_COUNT

logger = logging.getLogger(__name__)

_MIN_INDEX_LENGTH = 10  # A shorter trait may equal the row numbers by chance.
# The names that pandas and R give to row numbers when they read a table and save it again.
_INDEX_NAME = re.compile(r"|Unnamed: \d+|index|level_0|X|\.\.\.\d+")


def read_block(path: FilePath, id_column: str | None = None) -> pd.DataFrame:
    """Read a table of numbers with one row per subject.

    Returns
    -------
    (n, p) DataFrame of float64
        Indexed by the ids, which are text and distinct. Missing values are NaN.
    """
    sheet = open_sheet(path, id_column)
    path, id_index, column_count = sheet.path, sheet.id_index, len(sheet.header)
    names = sheet.header[:id_index] + sheet.header[id_index + 1 :]
    separator = infer_decimal_separator(
        cells[:id_index] + cells[id_index + 1 :] for _, cells in sheet.iterate_rows()
    )
    ids, rows, errors = [], list[np.ndarray](), ErrorCollector()
    thousands_separator = "." if separator == "," else ","
    grouped_cells: dict[int, dict[int, str]] = {}  # By column and row: those such as 1.234.
    for line_number, cells in sheet.iterate_rows():
        ids.append(clean_cell(cells.pop(id_index)))
        location = f"{path}: line {line_number}, subject {ids[-1]}"
        if not sheet.is_workbook and any(names[len(cells) :]):
            errors.append(
                f"{location}: has {len(cells) + 1} cells, but the header has {column_count}"
            )
        values, cell_errors = parse_numbers(cells + [""] * (len(names) - len(cells)), separator)
        errors.extend(
            f"{location}, column '{names[index]}': {message}"
            for index, message in cell_errors.items()
        )
        if len(errors) >= MAX_ERROR_COUNT:
            raise InputError(
                *errors[:MAX_ERROR_COUNT], f"{path}: stopped reading at line {line_number}"
            )
        for index, cell in enumerate(cells) if thousands_separator in "".join(cells) else ():
            if thousands_separator in cell and is_ambiguous_number(cell.strip()):
                grouped_cells.setdefault(index, {})[len(rows)] = cell.strip()
        rows.append(values)
    errors.raise_if_any()

    block = np.stack(rows)
    for index, cell_by_row in grouped_cells.items():
        is_ambiguous = np.isin(np.arange(len(block)), list(cell_by_row))
        is_numeric_cell = sheet.is_workbook and separator == ","
        if is_numeric_cell or is_grouping_plausible(block[:, index], is_ambiguous) is False:
            row, cell = next(iter(cell_by_row.items()))
            location = f"{path}: subject {ids[row]}, column '{names[index]}'"
            raise InputError(f"{location}: {describe_ambiguous_number(cell)}")
    if separator is None and sheet.row_source.delimiter in ";\t":
        _reject_thousands_points(sheet)
    if not id_column and names and _has_row_numbers_as_ids(sheet, ids, block[:, 0]):
        raise InputError(
            f"{path}: its first column has row numbers, and '{names[0]}' may have the ids; name "
            "the column of ids `id`"
        )
    for index in (index for index, name in enumerate(names) if not name):
        # pandas and R number the rows in a column without a name.
        if not (np.isnan(block[:, index]).all() or index < id_index):
            errors.append(f"{path}: column {index + 2} has values but no name")
    named_indices = []
    for index, name in enumerate(names):
        if name and _is_index_column(name, block[:, index]):
            logger.warning(f"{path}: column '{name}' has row numbers, and is ignored")
        elif name:
            named_indices.append(index)
    if not named_indices:
        errors.append(f"{path}: has no columns of numbers other than the ids")
    for noun, texts in (("id", ids), ("column name", [names[index] for index in named_indices])):
        if duplicates := [text for text, count in Counter(texts).items() if count > 1]:
            errors.append(
                f"{path}: has {format_count(len(duplicates), f'duplicate {noun}')}: "
                f"{format_list(duplicates)}"
            )
    errors.raise_if_any()
    return pd.DataFrame(
        block if len(named_indices) == len(names) else block[:, named_indices],
        index=pd.Index(ids, name=sheet.header[id_index] or "id"),
        columns=[names[index] for index in named_indices],
        copy=False,
    )


def _reject_thousands_points(sheet: Sheet) -> None:
    """Raise if a column such as 1.234, 987, 1.102 may have points as thousands separators."""
    if not any("." in "".join(cells) for _, cells in sheet.iterate_rows()):
        return
    rows = (cells for _, cells in islice(sheet.iterate_rows(), STYLE_ROW_COUNT))
    for index, cells in enumerate(zip(*rows, strict=False)):
        if index != sheet.id_index and (cell := find_grouped_cell(cells, ".")):
            location = f"{sheet.path}: column '{sheet.header[index]}'"
            raise InputError(f"{location}: {describe_ambiguous_number(cell)}")


def _has_row_numbers_as_ids(sheet: Sheet, ids: list[str], first_trait: np.ndarray) -> bool:
    """Return whether `ids` are a saved index, possibly filtered, and `first_trait` may be ids."""
    return (
        len(ids) >= _MIN_INDEX_LENGTH
        and bool(_INDEX_NAME.fullmatch(sheet.header[sheet.id_index]))
        and all(text.isdecimal() and int(text) < 2 * len(ids) for text in ids)
        and _are_distinct_integers(first_trait)
    )


def _is_index_column(name: str, values: np.ndarray) -> bool:
    if _INDEX_NAME.fullmatch(name):
        return _are_distinct_integers(values)
    return len(values) >= _MIN_INDEX_LENGTH and is_row_index(values)


def _are_distinct_integers(values: np.ndarray) -> bool:
    return bool((values % 1 == 0).all()) and len(np.unique(values)) == len(values)
