"""The reader of delimited text, for subject tables, data blocks, matrices and maps."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice

from torchfos.base.errors import InputError
from torchfos.io.files import InputFile
from torchfos.io.tables.number_parsing import MISSING_TEXT, SPREADSHEET_ERRORS

type Row = tuple[int, list[str]]  # The 1-based line number, and the cells.

#: The number of leading rows from which the delimiter and the header are detected.
SAMPLE_ROW_COUNT = 40

_SPACE_BETWEEN_NUMBERS = re.compile(
    r"(?<!\S)(?:[-+]?\.?\d[\d.e+-]*|nan?) +(?:[-+]?\.?\d[\d.e+-]*|nan?)(?!\S)", re.IGNORECASE
)


@dataclass(frozen=True)
class RowSource:
    """The nonblank rows of a worksheet, or of text split at `delimiter`; it can be reiterated."""

    iterate_rows: Callable[[], Iterator[Row]]
    delimiter: str


def list_row_sources(file: InputFile) -> list[RowSource]:
    """Return the file's rows for each plausible delimiter, the most likely first."""
    if "\0" in file.decode_text():
        raise InputError(f"{file.path}: is not a table of UTF-8 text; save it as CSV UTF-8 or xlsx")

    def iterate_lines() -> Iterator[str]:  # A list of lines would take many times the file's size.
        return io.TextIOWrapper(io.BytesIO(file.data), "utf-8-sig", newline="")

    def iterate_nonblank_rows(delimiter: str) -> Iterator[Row]:
        rows = _split_lines(file, iterate_lines(), delimiter)
        return (row for row in rows if any(map(str.strip, row[1])))

    sample = "".join(islice(iterate_lines(), 4 * SAMPLE_ROW_COUNT))
    candidates = [delimiter for delimiter in "\t;,|" if delimiter in sample] or ","
    return [
        RowSource(partial(iterate_nonblank_rows, delimiter), delimiter)
        for delimiter in _rank_delimiters(candidates, iterate_nonblank_rows)
    ]


def read_cell_grid(file: InputFile, keep_empty_rows: bool = False) -> tuple[list[list[str]], str]:
    """Return the rows and the delimiter of a file of numbers, which may be whitespace-delimited.

    `#` comments and a delimiter that ends every line are removed. With `keep_empty_rows`, a blank
    line between others is a row without cells, and a line of delimiters is one of empty cells.
    """
    lines = [line.strip(" ") for line in file.decode_text().splitlines()]
    if lines and lines[0].startswith("sep="):  # Excel's delimiter declaration.
        del lines[0]
    if b"#" in file.data:
        lines = [line for line in lines if not _is_comment(line)]
    filled_lines = [line for line in lines if line.strip(" \t;,")]
    if not filled_lines:
        return [], " "
    if keep_empty_rows:
        stop = len(lines) - next(index for index, line in enumerate(reversed(lines)) if line)
        lines = lines[next(index for index, line in enumerate(lines) if line) : stop]
    else:
        lines = filled_lines
    sample = "\n".join(filled_lines[-SAMPLE_ROW_COUNT:][1:] or filled_lines)
    candidates = [delimiter for delimiter in "\t;," if delimiter in sample]
    delimiter = _rank_delimiters(candidates or " ", partial(_split_lines, file, filled_lines))[0]
    if delimiter == "\t" and _are_tabs_whitespace(filled_lines):
        delimiter = " "
    if delimiter == " ":
        if b'"' not in file.data:
            return list(map(str.split, lines)), " "
        lines = [line.replace("\t", " ").strip() for line in lines]
    elif all(line.endswith(delimiter) for line in filled_lines[:-1] or filled_lines):
        lines = [line.removesuffix(delimiter) for line in lines]
    return [cells for _, cells in _split_lines(file, lines, delimiter)], delimiter


def _is_comment(line: str) -> bool:
    """Return whether `line` starts with `#`, other than in a cell such as `#N/A`."""
    if not line.lstrip().startswith("#"):
        return False
    cell = re.split(r"[\s;,]", line.lstrip(), maxsplit=1)[0]
    return cell.casefold() not in MISSING_TEXT and cell not in SPREADSHEET_ERRORS


def _are_tabs_whitespace(lines: list[str]) -> bool:
    """Return whether tabs align the numbers in `lines`, instead of delimiting cells."""
    has_header = len(lines) > 1 and lines[0].lstrip()[0] not in "+-.0123456789"
    data = "\n".join(lines[has_header:])
    if _SPACE_BETWEEN_NUMBERS.search(data):
        return True
    # With equal tab counts and no spaces, consecutive tabs are empty cells.
    is_irregular = " " in data or len({line.count("\t") for line in lines}) > 1
    return is_irregular and len({len(line.split()) for line in lines}) == 1


def _split_lines(file: InputFile, lines: Iterable[str], delimiter: str) -> Iterator[Row]:
    is_exhausted = False

    def iterate_lines() -> Iterator[str]:
        nonlocal is_exhausted
        yield from lines
        is_exhausted = True

    reader = csv.reader(iterate_lines(), delimiter=delimiter, skipinitialspace=True)
    with file.wrap_parse_errors("a table"):
        for cells in reader:
            # Only an unclosed quote makes the reader look past the last line to end a row.
            if is_exhausted and "\n" in cells[-1].strip():
                raise InputError(f"{file.path}: a quote is never closed: {cells[-1][:40]!r}")
            yield reader.line_num, cells


def _rank_delimiters(
    candidates: Sequence[str], iterate_rows: Callable[[str], Iterator[Row]]
) -> list[str]:
    """Sort `candidates` by how many rows they split into equally many cells.

    Apart from the best, a candidate that splits no row is dropped.
    """

    def count_consistent_rows(delimiter: str) -> int:
        try:
            sample = islice(iterate_rows(delimiter), SAMPLE_ROW_COUNT)
            row_counts = Counter(len(cells) for _, cells in sample if len(cells) > 1)
        except InputError:
            return -1
        return max(row_counts.values(), default=0)

    scores = {delimiter: count_consistent_rows(delimiter) for delimiter in candidates}
    best, *others = sorted(scores, key=lambda delimiter: -scores[delimiter])
    return [best, *(delimiter for delimiter in others if scores[delimiter] > 0)]
