"""Whether `1.234` and `1,234` in a table's column are about one or about a thousand.

A column's own cells decide if they can. Other columns are weaker evidence, as `1,2` may be a list,
so they never override the magnitude of the column's other values.
"""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from torchfos.io.tables.number_parsing import find_decimal_separators, parse_numbers

#: The `delimiter` of an xlsx worksheet, whose numeric cells always have a decimal point.
WORKBOOK = "xlsx"

_AMBIGUOUS_NUMBER = re.compile(r"[+\-\N{MINUS SIGN}]?[1-9]\d{0,2}[.,]\d{3}")
_OTHER_SEPARATOR = {".": ",", ",": "."}
_USUAL_DELIMITERS = {".": (",", "\t"), ",": (";",)}


@dataclass(frozen=True)
class NumberStyle:
    """What a table's delimiter and its wholly numeric columns show.

    Attributes
    ----------
    separators : frozenset of str
        The decimal separators of the unambiguous numbers.
    established : str or None
        The only such separator, if most cells of some column show it.
    """

    delimiter: str
    separators: frozenset[str]
    established: str | None

    @classmethod
    def from_columns(cls, columns: Iterable[Sequence[str]], delimiter: str) -> Self:
        separators, has_majority = set[str](), False
        for cells in columns:
            found = _list_unambiguous_separators(cells)
            if found and not parse_numbers(list(cells), found[0])[1]:
                separators.add(found[0])
                has_majority |= 2 * len(found) > sum(map(bool, cells))
        established = min(separators) if has_majority and len(separators) == 1 else None
        return cls(delimiter, frozenset(separators), established)

    def choose_separator(self, cells: Sequence[str]) -> str | None:
        """Return the decimal separator of a column's `cells`; raise a ValueError if ambiguous."""
        own_separators = _list_unambiguous_separators(cells)
        ambiguous_cells = list(filter(is_ambiguous_number, cells))
        own = own_separators[0] if own_separators else None
        # Cells that use the column's own decimal separator need no decision.
        if not (ambiguous_cells := [cell for cell in ambiguous_cells if cell[-4] != own]):
            return own
        mark = ambiguous_cells[0][-4]
        other = _OTHER_SEPARATOR[mark]
        values = parse_numbers(list(cells), other)[0]
        is_ambiguous = np.array([mark in cell and is_ambiguous_number(cell) for cell in cells])
        is_large = is_grouping_plausible(values, is_ambiguous)
        if self.delimiter == WORKBOOK and mark == ".":
            separator = None if own else "."
        elif own:
            is_grouped = any(mark in cell and other in cell for cell in cells)
            separator = own if is_large or is_grouped else None
        else:
            separator = self._infer_separator_from_other_columns(mark, is_large)
        if separator is None or len({cell[-4] for cell in ambiguous_cells}) > 1:
            raise ValueError(describe_ambiguous_number(ambiguous_cells[0]), ambiguous_cells[0])
        return separator

    def _infer_separator_from_other_columns(self, mark: str, is_large: bool | None) -> str | None:
        other = _OTHER_SEPARATOR[mark]
        if self.established == mark:
            return mark
        if self.established == other:
            if is_large or (is_large is None and self.delimiter in _USUAL_DELIMITERS[other]):
                return other
            is_list = self.delimiter == "," or (self.delimiter == "\t" and is_large is False)
            return "." if mark == "." and is_list else None
        if mark == ",":
            return "," if self.delimiter == ";" and self.separators == {","} else None
        if self.delimiter == ";" and "." not in self.separators:
            return None if is_large or (is_large is None and self.separators) else "."
        is_unproven = self.separators == {","} or (not self.separators and self.delimiter != ",")
        return None if is_large and is_unproven else "."


def is_ambiguous_number(cell: str) -> bool:
    """Return whether the stripped `cell` has different values with the two decimal separators."""
    return bool(_AMBIGUOUS_NUMBER.fullmatch(cell))


def is_grouping_plausible(values: np.ndarray, is_ambiguous: np.ndarray) -> bool | None:
    """Return whether a column's other values support reading its ambiguous cells as thousands.

    The (n,) `values` are read that way. None means that there is no other nonzero value.
    """
    magnitudes = np.abs(values)
    others = magnitudes[~is_ambiguous & (magnitudes > 0)]
    if not len(others):
        return None
    return bool(np.median(others) * math.sqrt(1000) > np.nanmin(magnitudes[is_ambiguous]))


def find_grouped_cell(cells: Sequence[str], mark: str, *, default: bool = False) -> str | None:
    """Return a cell of a column in which `mark` is plausible as a thousands separator, or None.

    `default` is that plausibility if the column has no nonzero value without `mark`.
    """
    marked_cells = (cell for cell in map(str.strip, cells) if mark in cell)
    if not (first_cell := next(marked_cells, None)) or not is_ambiguous_number(first_cell):
        return None
    is_marked = np.array([mark in cell for cell in cells])
    if (is_marked.all() and not default) or not all(map(is_ambiguous_number, marked_cells)):
        return None
    values = parse_numbers([cell.replace(mark, "") for cell in cells], _OTHER_SEPARATOR[mark])[0]
    is_plausible = is_grouping_plausible(values, is_marked)
    return first_cell if is_plausible or (is_plausible is None and default) else None


def describe_ambiguous_number(cell: str) -> str:
    """Return the error message for a `cell` such as `1,234`."""
    return (
        f"the {'comma' if ',' in cell else 'point'} in '{cell}' may be a decimal or a thousands "
        "separator; save all numbers with a decimal point and no thousands separator"
    )


def _list_unambiguous_separators(cells: Iterable[str]) -> list[str]:
    candidates = (find_decimal_separators(cell) for cell in cells if "." in cell or "," in cell)
    return [separators[0] for separators in candidates if len(separators) == 1]
