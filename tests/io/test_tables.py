import csv
import gzip
import io

import numpy as np
import openpyxl
import pandas as pd
import pytest
from helpers.studies import get_input_error_message
from hypothesis import given, settings
from hypothesis import strategies as st

from torchfos.io.tables.block import read_block
from torchfos.io.tables.table import read_table, write_table

CLEAN = "id,group,age,volume\n007,AD,71.5,1534\n008,CN,68.25,987\n010,,-0.5,\n"
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")
TABLE_VARIANTS = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons and decimal commas": SEMICOLONS,
    "thousands beside decimal commas": SEMICOLONS.replace("1534", "1.534"),
    "thousands beside decimal points": CLEAN.replace("1534", '"1,534"'),
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old Mac lines": CLEAN.replace("\n", "\r"),
    "empty rows": "\n" + CLEAN.replace("\n", "\n,,,\n\n"),
    "empty columns": "".join(f",{line},,\n" for line in CLEAN.splitlines()),
    "title": "Memory clinic, second export\n\n" + CLEAN,
    "padded title": "id;;;\n;;;\n" + SEMICOLONS,
    "separator line": "sep=;\n" + SEMICOLONS,
    "spaces": CLEAN.replace(",", " ,\xa0"),
    "n/a": CLEAN.replace(",,", ",n/a,").replace(",\n", ",#N/A\n"),
    "typographic minus": CLEAN.replace("-", "\N{MINUS SIGN}"),
    "header in capitals": CLEAN.replace("id,group", "ID,Group"),
    "ids as formulas": CLEAN.replace("007", '="007"'),
    "short last row": CLEAN.removesuffix(",\n"),
    "joined files": CLEAN.replace("008", "id,group,age,volume\n008"),
}


def assert_equals_clean_table(table):
    assert table.ids == ["007", "008", "010"]
    assert table.get_text("group") == ["AD", "CN", None]
    np.testing.assert_array_equal(table.parse_numbers("age"), [71.5, 68.25, -0.5])
    np.testing.assert_array_equal(table.parse_numbers("volume"), [1534, 987, np.nan])
    assert [table.is_numeric(name) for name in ("id", "group", "age")] == [False, False, True]


@pytest.mark.parametrize("id_column", ["id", None])
@pytest.mark.parametrize("name", TABLE_VARIANTS)
def test_table_variants_equal_the_clean_table(tmp_path, name, id_column):
    (tmp_path / "a.csv").write_bytes(TABLE_VARIANTS[name].encode())
    assert_equals_clean_table(read_table(tmp_path / "a.csv", id_column))


def test_workbook_equals_the_clean_table(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["About this export"])
    sheet = workbook.create_sheet()
    rows = [
        ["Title"],
        [],
        ["id", "group", "age", "volume"],
        [7, "AD ", 71.5, 1534],
        ["008", "CN", 68.25, 987],
        [10, "n/a", -0.5],
    ]
    for row in rows:
        sheet.append(row)
    sheet["A4"].number_format = sheet["A6"].number_format = "000"
    workbook.save(tmp_path / "a.xlsx")
    assert_equals_clean_table(read_table(tmp_path / "a.xlsx", "id"))
    (tmp_path / "a.xlsx").write_bytes((tmp_path / "a.xlsx").read_bytes()[:2000])
    assert "cannot be read as an xlsx workbook" in get_input_error_message(
        read_table, tmp_path / "a.xlsx"
    )


def test_id_column_defaults_to_the_first(tmp_path):
    (tmp_path / "a.tsv.gz").write_bytes(
        gzip.compress(b"Title\nRID\tage\tsex\n1\t70\tF\n2\t71\tM\n")
    )
    assert read_table(tmp_path / "a.tsv.gz").ids == ["1", "2"]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"id;x\na;1,234\nb;987\n", "line 2, subject a, column 'x': the comma in '1,234' may be"),
        (b"id;x\na;1,5\nb;2.5\n", "line 3, subject b, column 'x': '2.5' does not use the decimal"),
        (b"id,x\na,1\nb,>90\n", "subject b, column 'x': '>90' is not a number"),
        (b"id,x\na,1_0\n", "'1_0' is not a number"),
        (b"id,x\na,inf\n", "'inf' is not a number"),
        (b"id,x\na,1,5\nb,2\n", "line 2 has 3 cells, but the header on line 1 has 2"),
        (b"id,x\na,1\n,2\n", "line 3 has no id"),
        (b"id,x\na,1\nTotal,1\n", "line 3: 'Total' is a summary row"),
        (b"id,x,x\na,1,2\n", "'x'|duplicate column name: x"),
        (b"ids,x\na,1\n", "has no column 'id' (did you mean 'ids'?)"),
        (b"id,x\n", "no subjects"),
        (b"", "is empty"),
        ("id,x\nM\xfcller,1\n".encode("cp1252"), "line 2 is not UTF-8"),
        (b'id,x,note\na,1,"open\nb,2,\nc,3,\n', "quote"),
        (b"\xd0\xcf\x11\xe0old", "save it as xlsx"),
    ],
)
def test_invalid_table_is_reported(tmp_path, data, cause):
    (path := tmp_path / "a.csv").write_bytes(data)
    for message in (
        get_input_error_message(lambda: read_table(path, "id").parse_numbers("x")),
        get_input_error_message(read_block, path, "id"),
    ):
        assert str(path) in message
        assert any(part in message for part in cause.split("|"))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("id,x\na,1\na,2\n", "1 duplicate id: a"),
        ("id,x,y\na,1,2\nb,1", "subject b: has 2 cells, but the header has 3"),
        ("id,x,\na,1,2\n", "column 3 has values but no name"),
        ("id\na\n", "no columns of numbers"),
    ],
)
def test_invalid_block_is_reported(tmp_path, text, cause):
    (tmp_path / "a.csv").write_text(text)
    assert cause in get_input_error_message(read_block, tmp_path / "a.csv")


def test_pandas_index_column_is_ignored(tmp_path):
    pd.DataFrame({"id": ["a", "b"], "x": [1.5, 2]}).to_csv(tmp_path / "a.csv")
    assert read_block(tmp_path / "a.csv").to_dict() == {"x": {"a": 1.5, "b": 2}}


@settings(max_examples=80, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.lists(st.floats(allow_infinity=False), min_size=3, max_size=3), max_size=5),
    st.sampled_from([",.", ",,", ";.", ";,", "\t.", "\t,"]),
    st.sampled_from(["", "NA", "NaN", "-"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["", "Scores, by subject; 2026\n\n"]),
)
def test_block_is_read_in_any_dialect(tmp_path_factory, rows, separators, missing, quoting, title):
    rows, text = [*rows, [0.5, 1, 2]], io.StringIO()
    writer = csv.writer(text, delimiter=separators[0], quoting=quoting)
    writer.writerow(["id", "a, b", "c;d", "e"])
    for number, row in enumerate(rows):
        cells = [missing if np.isnan(x) else repr(x).replace(".", separators[1]) for x in row]
        writer.writerow([f"{number:03}", *cells])
    path = tmp_path_factory.getbasetemp() / "any.csv"
    path.write_bytes((title + text.getvalue()).encode())
    block = read_block(path)
    assert (list(block), block.index[0]) == (["a, b", "c;d", "e"], "000")
    np.testing.assert_array_equal(block, rows)


def test_written_formulas_are_escaped_reversibly(tmp_path):
    ids = ["=1+1", "+A1", "-A1", "@SUM(A1)", "sub-01", "007", "-5", "-"]
    frame = pd.DataFrame({"id": ids, "=x": -np.arange(8) / 3, "label": pd.Categorical(ids)})
    write_table(tmp_path / "a.csv", frame)
    header, *rows = csv.reader((tmp_path / "a.csv").read_text().splitlines())
    escaped = [f"'{text}" for text in ids[:4]] + ids[4:]
    assert header == ["id", "'=x", "label"]
    assert [row[0] for row in rows] == [row[2] for row in rows] == escaped
    assert list(frame["id"]) == ids

    table = read_table(tmp_path / "a.csv")
    assert table.ids == ids
    np.testing.assert_array_equal(table.parse_numbers("=x"), frame["=x"])


def test_real_blocks_agree_with_pandas(shared_data):
    path = shared_data / "multiblock/breast_tcga/protein.csv"
    expected = pd.read_csv(path, index_col="id")
    pd.testing.assert_frame_equal(read_block(path), expected, check_exact=True)
