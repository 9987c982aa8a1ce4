"""The reader of xlsx workbooks."""

import io
import re
import zipfile
from collections.abc import Iterator
from functools import partial
from itertools import repeat
from typing import Any

lazy import openpyxl

from torchfos.base.limits import MAX_MESH_BYTES, check_limit
from torchfos.io.files import InputFile
from torchfos.io.tables.decimal_separators import WORKBOOK
from torchfos.io.tables.delimited import Row, RowSource
from torchfos.io.tables.number_parsing import UNCALCULATED_FORMULA


def list_worksheets(file: InputFile) -> list[RowSource]:
    """Return the nonblank rows of each visible worksheet."""
    with file.wrap_parse_errors("an xlsx workbook"):
        archive = zipfile.ZipFile(io.BytesIO(file.data))
        byte_count = sum(member.file_size for member in archive.infolist())
        check_limit(byte_count, MAX_MESH_BYTES, "bytes when decompressed", file.path)
        load_workbook = partial(openpyxl.load_workbook, read_only=True)
        workbook = load_workbook(io.BytesIO(file.data), data_only=True)
        # openpyxl gives either a cell's formula or its saved result.
        has_formulas = _search_members(archive, "xl/worksheets/", rb"<(\w+:)?f[ >]")
        formulas = load_workbook(io.BytesIO(file.data)) if has_formulas else None
        # XlsxWriter saves 0 as the result of every formula, and requests a recalculation.
        is_stale = _search_members(archive, "xl/workbook", rb'fullCalcOnLoad="(1|true)"')
    placeholders = (None, 0) if is_stale else (None,)

    def iterate_rows(title: str) -> Iterator[Row]:
        with file.wrap_parse_errors("an xlsx workbook"):
            formula_rows = _iterate_cells(formulas[title]) if formulas else repeat(())
            rows = zip(_iterate_cells(workbook[title]), formula_rows, strict=False)
            for line_number, (row, formula_row) in enumerate(rows, 1):
                cells = [_format_cell(cell) for cell in row]
                for index, cell in enumerate(formula_row):
                    result = row[index]  # An empty text result has the type `str`.
                    is_numeric_formula = cell.data_type == "f" and result.data_type == "n"
                    if is_numeric_formula and result.value in placeholders:
                        cells[index] = UNCALCULATED_FORMULA
                if any(map(str.strip, cells)):
                    yield line_number, cells

    titles = [sheet.title for sheet in workbook.worksheets if sheet.sheet_state == "visible"]
    return [RowSource(partial(iterate_rows, title), WORKBOOK) for title in titles]


def _search_members(archive: zipfile.ZipFile, prefix: str, pattern: bytes) -> bool:
    names = [name for name in archive.namelist() if name.startswith(prefix)]
    return any(re.search(pattern, archive.read(name)) for name in names)


def _iterate_cells(worksheet: Any) -> Iterator[tuple[Any, ...]]:
    worksheet.reset_dimensions()  # Many programs store wrong dimensions.
    return worksheet.iter_rows()


def _format_cell(cell: Any) -> str:
    """Return a cell as text, with the zero padding of its number format: 7 as `000` is `007`."""
    if type(cell.value) is int and set(cell.number_format) == {"0"}:
        return str(cell.value).zfill(len(cell.number_format))
    return "" if cell.value is None else str(cell.value)
