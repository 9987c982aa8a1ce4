"""Parsing of numbers and missing values in the notations of spreadsheets and locales."""

import math
import re
from collections.abc import Iterable

import numpy as np

# "None" and "-" can be classes, so they are missing only where a number is expected.
MISSING_TEXT = frozenset(
    {"", "n/a", "na", "n.a.", "#n/a", "#null!", "<na>", "nan", "null"}
    | {"#nv", "#n/d", "#n/b"}  # Excel's #N/A in other languages.
)
_MISSING_NUMBER = MISSING_TEXT | {".", "-", "--", "\N{EN DASH}", "\N{EM DASH}", "?", "none"}

#: The text of an xlsx formula whose result was not saved.
UNCALCULATED_FORMULA = "#UNCALCULATED!"
#: The cause to report for each cell that is neither a value nor a missing value.
SPREADSHEET_ERRORS = {
    code: f"'{code}' is a spreadsheet error; correct the formula, or empty the cell"
    for code in (
        *("#REF!", "#VALUE!", "#DIV/0!", "#NAME?", "#NUM!", "#SPILL!", "#CALC!"),
        *("#BEZUG!", "#WERT!", "#ZAHL!", "#VALEUR!", "#NOM?", "#NOMBRE!", "#VALORE!", "#RIF!"),
        *("#¡REF!", "#¡VALOR!", "#¡DIV/0!", "#¡NUM!", "#VALOR!", "#WAARDE!", "#DEEL/0!"),
    )
} | {
    UNCALCULATED_FORMULA: "a formula has no saved result; recalculate and save the workbook in "
    "Excel or LibreOffice"
}

_TO_ASCII = str.maketrans(
    {"\N{MINUS SIGN}": "-", "\N{NO-BREAK SPACE}": " ", "\N{NARROW NO-BREAK SPACE}": " "}
)
_NUMBER_PATTERNS = {
    separator: re.compile(
        rf"[+-]?(?:(?:\d+|[1-9]\d{{0,2}}(?:[{thousands_separator} ']\d{{3}})+)"
        rf"(?:[{separator}]\d*)?|[{separator}]\d+)(?:[eE][+-]?\d+)?"
    )
    for separator, thousands_separator in (".,", ",.")
}
_TO_FLOAT_SYNTAX = {".": str.maketrans("", "", ", '"), ",": str.maketrans(",", ".", ". '")}


def find_decimal_separators(cell: str) -> list[str]:
    """Return the decimal separators with which `cell` is a number: both for `12` and `1,234`."""
    text = cell.strip().translate(_TO_ASCII)
    return [separator for separator, pattern in _NUMBER_PATTERNS.items() if pattern.fullmatch(text)]


def infer_decimal_separator(rows: Iterable[list[str]]) -> str | None:
    """Return the decimal separator of the first unambiguous number: `.`, `,` or None."""
    for cells in rows:
        joined = "".join(cells)
        for cell in cells if "." in joined or "," in joined else ():
            if len(separators := find_decimal_separators(cell)) == 1:
                return separators[0]
    return None


def parse_number(cell: str, separator: str | None) -> float:
    """Return the value of `cell`, or NaN if it is missing; raise a ValueError if it is invalid.

    If the decimal `separator` is None, 1.234 has a decimal point, and 1,234 is rejected.
    """
    text = cell.strip().translate(_TO_ASCII)
    if text.casefold() in _MISSING_NUMBER:
        return math.nan
    if text in SPREADSHEET_ERRORS:
        raise ValueError(SPREADSHEET_ERRORS[text])
    if not _NUMBER_PATTERNS[separator or "."].fullmatch(text):
        if find_decimal_separators(text):
            raise ValueError(
                f"'{cell}' does not use the decimal separator '{separator}' of the other numbers"
            )
        raise ValueError(f"'{cell.strip()[:40]}' is not a number")
    if separator is None and "," in text:
        raise ValueError(
            f"the comma in '{text}' may be a decimal or a thousands separator; "
            "save the numbers with a decimal point and no thousands separator"
        )
    value = float(text.translate(_TO_FLOAT_SYNTAX[separator or "."]))
    if math.isinf(value):
        raise ValueError(f"'{text[:40]}' is too large")
    return value


def parse_numbers(
    cells: list[str], separator: str | None, *, allow_infinity: bool = False
) -> tuple[np.ndarray, dict[int, str]]:
    """Return the (len(cells),) float64 values, and the error message of each invalid index."""
    joined = "\0".join(cells)
    values = np.full(len(cells), np.nan)
    unparsed_indices: Iterable[int] = range(len(cells))
    # Python reads 1_0 as ten, and with decimal commas 1.234 means 1234.
    if "_" not in joined and not (separator == "," and "." in joined):
        texts = joined.replace(",", ".").split("\0") if separator == "," else cells
        try:
            values = np.array([cell or "nan" for cell in texts] if "" in texts else texts, float)
            unparsed_indices = [] if allow_infinity else np.flatnonzero(np.isinf(values)).tolist()
        except ValueError:
            pass
    cell_errors = {}
    for index in unparsed_indices:
        try:
            values[index] = parse_number(cells[index], separator)
        except ValueError as error:
            if allow_infinity and cells[index].strip().lstrip("+-").casefold() == "inf":
                values[index] = float(cells[index])
            else:
                cell_errors[index] = str(error)
    return values, cell_errors


def is_row_index(values: np.ndarray) -> bool:
    """Return whether the (n,) `values` count upward from 0 or 1."""
    return values[0] in (0, 1) and np.array_equal(values, values[0] + np.arange(len(values)))
