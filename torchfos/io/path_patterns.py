"""Paths with `{column}` placeholders, and the files that they match."""

import glob
import os
import re
from pathlib import Path
from typing import Self

from torchfos.base.errors import ErrorCollector, InputError
from torchfos.base.formatting import format_count, format_list, normalize_id
from torchfos.io.id_mismatches import find_id_mismatch
from torchfos.io.tables.table import Table

_TOKEN = re.compile(r"(\{\{|\}\}|\{[^{}]+\})")


class PathPattern:
    """A path in which `{column}` is replaced by a subject's cell, and `{{` is a literal brace."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.columns: list[str] = []
        self.literals = [""]  # Before, between and after the columns.
        for index, token in enumerate(_TOKEN.split(text)):
            if index % 2 and token not in ("{{", "}}"):
                self.columns.append(token[1:-1].strip())
                self.literals.append("")
            else:
                self.literals[-1] += token[0] if index % 2 else token

    @classmethod
    def from_id_path(cls, path: Path) -> Self:
        """Build a pattern whose placeholders are `{id}` and `{run}`; other braces are literal."""
        text = str(path).replace("{", "{{").replace("}", "}}")
        return cls(text.replace("{{id}}", "{id}").replace("{{run}}", "{run}"))

    def format_path(self, cells: tuple[str, ...] = ()) -> Path:
        """Return the path with the placeholders replaced by `cells`."""
        if len(cells) != len(self.columns):
            raise InputError(f"{self.text}: is one file for all subjects, so it takes no {{...}}")
        texts = [literal + cell for literal, cell in zip(self.literals, (*cells, ""), strict=True)]
        # An absolute path in a cell replaces the study's directory.
        if cells and self.literals[0].endswith(os.sep) and Path(cells[0]).is_absolute():
            texts[0] = cells[0]
        return Path("".join(texts))

    def get_cells(self, table: Table) -> list[tuple[str, ...]]:
        """Return each row's placeholder values. `{id}` is the id column, whatever its name."""
        columns = [table.ids if name == "id" else table.get_cells(name) for name in self.columns]
        return list(zip(*columns, strict=True)) if columns else [()] * len(table)

    def find_files(self) -> dict[tuple[str, ...], Path]:
        """Return the existing files that match, by their placeholder values."""
        first_indices = [self.columns.index(name) for name in self.columns]
        # On Windows, `glob` may return another separator than the pattern has.
        literals = [re.escape(literal.replace(os.sep, "/")) for literal in self.literals]
        expression = literals[0]
        for index, first_index in enumerate(first_indices):
            expression += f"(?P<c{index}>[^/]+)" if index == first_index else f"(?P=c{first_index})"
            expression += literals[index + 1]
        return {
            tuple(match[f"c{index}"] for index in first_indices): Path(name)
            for name in sorted(glob.iglob("*".join(map(glob.escape, self.literals))))  # noqa: PTH207
            if (match := re.fullmatch(expression, name.replace(os.sep, "/")))
        }

    def locate_files(self, table: Table, errors: ErrorCollector) -> list[Path | None]:
        """Return each row's file, or None if it is missing, which is reported in `errors`."""
        paths: list[Path | None] = [None] * len(table)
        with errors.collect_errors(f"{self.text}: "):
            if not self.columns and len(table) > 1:
                raise InputError("is the same file for every subject; put {id} in the pattern")
            expected_paths = map(self.format_path, self.get_cells(table))
            paths = [path if os.path.exists(path) else None for path in expected_paths]  # noqa: PTH110
            errors += self._describe_missing_files(table, paths)
            errors += _describe_duplicate_files(table, paths)
        return paths

    def describe_unlisted_files(self, table: Table) -> list[str]:
        """Return a note about the matching files that belong to no row of `table`, if any."""
        if not self.literals[-1]:  # A trailing placeholder matches everything in its directory.
            return []
        listed_paths = set(map(self.format_path, self.get_cells(table)))
        paths = [
            path
            for cells, path in self.find_files().items()
            if path not in listed_paths
            and not "".join(map(normalize_id, cells)).startswith(("fsaverage", "template"))
        ]
        count_text = format_count(len(paths), "file")
        return (
            [f"{table.path} has no row for {count_text}: {format_list(paths, 3)}"] if paths else []
        )

    def _describe_missing_files(self, table: Table, paths: list[Path | None]) -> list[str]:
        rows = [row for row, path in enumerate(paths) if path is None]
        if not rows:
            return []
        files, cells = self.find_files(), self.get_cells(table)
        candidates = {tuple(map(normalize_id, key)): path for key, path in files.items()}
        messages = []
        listed_cells = set(cells)
        unlisted_cells = [key for key in files if key not in listed_cells]
        for index, column in enumerate(self.columns):
            names = dict.fromkeys(key[index] for key in unlisted_cells)
            existing = {key[index] for key in files}
            ids = [cells[row][index] for row in rows if cells[row][index] not in existing]
            if mismatch := find_id_mismatch(ids, names, column):
                # The pattern is not named, so that all patterns give one message.
                text, name = next(iter(mismatch.spellings.items()))
                messages.append(
                    f"{table.path}: {len(mismatch.spellings):,} values of {{{column}}} differ from "
                    f"their file names in the same way, such as '{text}' from '{name}'; "
                    f"{mismatch.remedy}"
                )
                rows = [row for row in rows if cells[row][index] not in mismatch.spellings]
        for row in rows:
            hint = ""
            if near_match := candidates.get(tuple(map(normalize_id, cells[row]))):
                hint = f"; did you mean {near_match}? Ids are text, and must be spelled as on disk"
            elif "" in cells[row]:
                hint = f"; its '{self.columns[cells[row].index('')]}' in {table.path} is empty"
            path = self.format_path(cells[row])
            messages.append(f"subject {table.ids[row]}: {path}: no such file{hint}")
        if len(rows) == len(table) > 1:
            other_ids = format_list(table.ids[1:])
            return [f"{messages[0]}. Nor is there one for the other subjects: {other_ids}"]
        return messages


def _describe_duplicate_files(table: Table, paths: list[Path | None]) -> list[str]:
    rows_by_path: dict[Path | None, list[int]] = {}
    for row, path in enumerate(paths):
        rows_by_path.setdefault(path, []).append(row)
    return [
        f"{table.path}: lines {format_list([table.line_numbers[row] for row in rows])} are "
        f"duplicates: subject {format_list(dict.fromkeys(table.ids[row] for row in rows))} is "
        f"given {path} more than once; remove a row, or for repeated scans put a column such as "
        "{session} in the pattern"
        for path, rows in rows_by_path.items()
        if path and len(rows) > 1
    ]
