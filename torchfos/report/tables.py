"""`ReportTable`: one table, which a page shows rounded and writes in full as CSV."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from torchfos.base.number_formatting import MISSING_TEXT, format_number
from torchfos.base.units import append_unit

# In characters: the widths of A4 and a phone, a cell's padding, and the longest unbroken word.
_PAGE_WIDTH, _PHONE_WIDTH, _CELL_PADDING, _MAX_WORD_LENGTH = 86, 38, 1.3, 20


@dataclass(frozen=True)
class Column:
    """How the page shows the values of `key`. With the `formatter` `str`, they are text.

    With `has_interval`, the keys `KEY_low` and `KEY_high` are the bounds of a 95% CI. The CSV file
    has a `unit` in the column's name, as in `distance (mm)`.
    """

    key: str
    heading: str
    formatter: Callable[[Any], str] = format_number
    unit: str = ""
    has_interval: bool = False

    @property
    def is_text(self) -> bool:
        return self.formatter is str

    @property
    def label(self) -> str:
        details = [self.unit, "95% CI" * self.has_interval]
        return append_unit(self.heading, ", ".join(filter(None, details)))

    def has_long_word(self, rows: Sequence[Mapping[str, Any]]) -> bool:
        """Return whether the page may break this column's words."""
        return self._measure_longest_word(rows) > _MAX_WORD_LENGTH

    def measure_width(self, rows: Sequence[Mapping[str, Any]]) -> float:
        """Return the least width in characters at which `rows` fit this column."""
        return min(self._measure_longest_word(rows), _MAX_WORD_LENGTH) + _CELL_PADDING

    def _measure_longest_word(self, rows: Sequence[Mapping[str, Any]]) -> int:
        texts = [text for row in rows for text in self.format_cell(row)]
        words = " ".join(texts).split() if self.is_text else texts  # A number is not wrapped.
        return max(map(len, [*self.label.split(), *words]), default=0)

    def format_cell(self, row: Mapping[str, Any]) -> tuple[str, str]:
        """Return the text of the value and of its interval, which may be empty."""
        if pd.isna(value := row.get(self.key)):
            return "" if self.is_text else MISSING_TEXT, ""
        if not self.has_interval or pd.isna(low := row.get(f"{self.key}_low")):
            return self.formatter(value), ""
        high = row[f"{self.key}_high"]
        return self.formatter(value), f"({self.formatter(low)} to {self.formatter(high)})"


@dataclass(frozen=True, eq=False)
class ReportTable:
    """A template shows it with `render_table(table)`, which also writes `tables/NAME.csv`.

    Attributes
    ----------
    name : str
        The stem of the CSV file.
    rows : DataFrame, or list of dict
        The file has all rows and keys; the page has the first `max_row_count` and the `columns`.
    emphasized_rows, muted_rows : sequence of bool
        Which rows are bold, and which gray.

    Examples
    --------
    >>> columns = [Column("id", "Subject", str), Column("distance", "Distance", unit="mm")]
    >>> table = ReportTable("distances", [{"id": "sub-01", "distance": 0.4}], columns)
    """

    name: str
    rows: pd.DataFrame | Sequence[Mapping[str, Any]]
    columns: Sequence[Column]
    caption: str = ""
    max_row_count: int | None = None
    emphasized_rows: Sequence[bool] | np.ndarray = ()
    muted_rows: Sequence[bool] | np.ndarray = ()

    def list_visible_rows(self) -> list[Any]:
        if isinstance(self.rows, pd.DataFrame):
            return self.rows.iloc[: self.max_row_count].to_dict("records")
        return list(self.rows[: self.max_row_count])

    def split_columns(self) -> Iterator[Sequence[Column]]:
        """Yield groups of columns that fit a printed page; each repeats the first column."""
        first, *others = self.columns
        rows, group = self.list_visible_rows(), [first]
        width = first_width = first.measure_width(rows)
        for column in others:
            width += (column_width := column.measure_width(rows))
            if width > _PAGE_WIDTH and len(group) > 1:
                yield group
                group, width = [first], first_width + column_width
            group.append(column)
        yield group

    def fits_phone(self) -> bool:
        rows = self.list_visible_rows()
        return sum(column.measure_width(rows) for column in self.columns) <= _PHONE_WIDTH

    def build_frame(self) -> pd.DataFrame:
        """Return the content of the CSV file."""
        keys = None if len(self.rows) else [column.key for column in self.columns]
        names = {
            key: append_unit(key, column.unit)
            for column in self.columns
            for key in (column.key, f"{column.key}_low", f"{column.key}_high")
        }
        return pd.DataFrame(self.rows, columns=keys).rename(columns=names)
