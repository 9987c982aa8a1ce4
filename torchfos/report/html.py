"""Self-contained HTML pages from the Jinja templates.

A page extends `base.html`. Its template can call the `format_*` functions of `base`, the macros of
`components.html`, and:

- `render_table(table)` for a `ReportTable`, with a link to its CSV;
- `cite("key", ...)` for a citation from `references.py`, which adds it to the page's references.
"""

import io
import re
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any
from urllib.parse import quote

lazy import jinja2

from torchfos.base import formatting, number_formatting, units
from torchfos.io.filenames import build_file_stems
from torchfos.io.tables.table import write_table
from torchfos.report.references import REFERENCES, Reference
from torchfos.store.layout import TABLES_DIRECTORY
lazy from torchfos.report.tables import ReportTable

_DIRECTORY_PREFIX = re.compile(
    r"""(?<![^\s'"`(\[=]) (?:[A-Za-z]:|\\)? [/\\]  # The root, at the start of a word.
    (?: [^\s/\\]+  # A directory's name has spaces, but not after a file extension.
        (?: (?<!\.\w{3}) (?<!\.\w{3}[:;,]) (?<!:) \ [^\s/\\]+ )*
    [/\\] )+""",
    re.VERBOSE,
)


def write_page(
    path: Path, template: str, *, table_directory: str = TABLES_DIRECTORY, **context: Any
) -> None:
    """Write a page, and each of its tables as CSV in the `table_directory` next to it."""
    page, tables = _render(template, table_directory, context)
    for filename, table in tables.items():
        (path.parent / table_directory).mkdir(exist_ok=True)
        write_table(path.parent / filename, table.build_frame())
    path.write_text(page, "utf-8")


def render_page(template: str, **context: Any) -> str:
    """Render a file of `templates/` with the variables in `context`, which are HTML-escaped.

    The CSV of each table is embedded in the page.
    """
    return _render(template, None, context)[0]


def remove_directories(message: str) -> str:
    """Reduce each absolute path in `message` to its file name."""
    return _DIRECTORY_PREFIX.sub("", message)


def _render(
    template: str, table_directory: str | None, context: dict[str, Any]
) -> tuple[str, dict[str, ReportTable]]:
    """Return the page, and its tables by relative path."""
    environment = _get_environment()
    components: Any = environment.get_template("components.html").module
    tables: dict[str, ReportTable] = {}
    names: dict[str, None] = {}
    references: set[Reference] = set()

    def render_table(table: ReportTable) -> str:
        names[table.name] = None
        filename = f"{build_file_stems(names)[table.name]}.csv"
        if table_directory:
            tables[filename := f"{table_directory}/{filename}"] = table
            return components.render_table_markup(table, filename, quote(filename))
        write_table(content := io.StringIO(), table.build_frame())
        uri = f"data:text/csv;charset=utf-8,{quote(content.getvalue())}"
        return components.render_table_markup(table, filename, uri)

    def cite(*keys: str) -> str:
        references.update(cited := [REFERENCES[key] for key in keys])
        return "; ".join(reference.label for reference in cited)

    functions = {"render_table": render_table, "cite": cite} | {
        name: macro for name, macro in vars(components).items() if name.startswith("render_")
    }
    page = environment.get_template(template).render(
        version=version("torchfos"), references=references, **functions, **context
    )
    return page, tables


@cache
def _get_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("torchfos.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.globals |= {
        function.__name__: function
        for function in (
            formatting.format_count,
            formatting.join_words,
            number_formatting.format_decimal,
            number_formatting.format_integer,
            number_formatting.format_interval,
            number_formatting.format_number,
            number_formatting.format_p_value,
            number_formatting.format_percentage,
            number_formatting.format_quantity,
            remove_directories,
            units.append_unit,
            units.get_unit,
        )
    }
    return environment
