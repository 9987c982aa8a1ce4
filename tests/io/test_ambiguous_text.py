"""Tables and text maps in which a cell could be scaled or shifted."""

import re
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest
from helpers.studies import get_input_error_message
from hypothesis import given, settings
from hypothesis import strategies as st

from torchfos import read_map
from torchfos.io.formats.registry import read_mesh_data
from torchfos.io.maps import select_array
from torchfos.io.tables.block import read_block
from torchfos.io.tables.table import read_table

SEEDED = settings(max_examples=50, deadline=None, derandomize=True, database=None)


def write_workbook(path, rows):
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    workbook.save(path)
    return path


@pytest.mark.parametrize("delimiter", [",", "\t", ";", "xlsx"])
@pytest.mark.parametrize("visits", [["1,2", "1", "1", "1"], ["1,2", "2,3", "1,3", "none yet"]])
def test_text_column_does_not_decide_the_decimal_separator(tmp_path, delimiter, visits):
    frame = pd.DataFrame({"id": list("abcd"), "visits": visits, "dose": [1.125, 2, 3.375, 4]})
    if delimiter == "xlsx":
        path = write_workbook(tmp_path / "a.xlsx", [list(frame), *frame.to_numpy().tolist()])
    else:
        frame.to_csv(path := tmp_path / "a.csv", sep=delimiter, index=False, float_format="%g")
    np.testing.assert_array_equal(read_table(path).parse_numbers("dose"), frame.dose)


@pytest.mark.parametrize(
    "text",
    [
        "id;w;x\na;70.5;1,456\nb;80.2;2\n",
        "id\tx\na\t1,2\nb\t1.125\nc\t3\n",
        "id;w;x\na;7,5;1.125\nb;8,5;2\n",
    ],
)
def test_implausible_thousands_separator_is_rejected(tmp_path, text):
    (path := tmp_path / "a.csv").write_text(text)
    for read in (lambda: read_table(path).parse_numbers("x"), lambda: read_block(path)):
        assert "may be a decimal or a thousands separator" in get_input_error_message(read)


def test_composed_and_decomposed_accents_are_one_class(tmp_path):
    (tmp_path / "a.csv").write_text("id,site\na,Z\xfcrich\nb,Zu\u0308rich\n", "utf-8")
    assert read_table(tmp_path / "a.csv").get_text("site") == ["Z\xfcrich"] * 2


def test_formula_without_result_is_rejected_where_used(tmp_path):
    rows = [["id", "a", "b", "c"], ["s1", 1, "=B2*2", "AD"], ["s2", 2, 4, "#REF!"]]
    table = read_table(path := write_workbook(tmp_path / "a.xlsx", rows))
    assert table.parse_numbers("a").tolist() == [1, 2]
    for read in (lambda: table.get_text("b"), lambda: read_block(path)):
        assert "s1, column 'b': a formula has no saved result" in get_input_error_message(read)
    assert "'#REF!' is a spreadsheet error" in get_input_error_message(table.get_text, "c")


@pytest.mark.parametrize(("result", "expected"), [(b"><v>2</v>", 2), (b' t="str"><v></v>', np.nan)])
def test_saved_formula_result_is_read(tmp_path, result, expected):
    source = zipfile.ZipFile(write_workbook(tmp_path / "a.xlsx", [["id", "a"], ["s1", "=1+1"]]))
    cell = b'<c r="B2"' + result.replace(b"<v>", b"<f>1+1</f><v>") + b"</c>"
    with zipfile.ZipFile(tmp_path / "b.xlsx", "w") as target:
        for name in source.namelist():
            target.writestr(name, re.sub(rb'<c r="B2".*?</c>', cell, source.read(name)))
    np.testing.assert_array_equal(read_table(tmp_path / "b.xlsx").parse_numbers("a"), [expected])


@pytest.mark.parametrize(
    ("text", "array", "expected"),
    [
        ("thickness\n2.1\n#N/A\n2.3\n", None, [2.1, np.nan, 2.3]),
        ("mean thickness\n2.1\n2.3\n", "mean thickness", [2.1, 2.3]),
        ("thickness\n2,1\n2,3\n3\n", None, [2.1, 2.3, 3]),
        ("a,b,c\n2.5,,0.1\n,,\n,1.2,0.2\n", "a", [2.5, np.nan, np.nan]),
        ("a\tb c\n2.5\t\n\t1.2\n", "b c", [np.nan, 1.2]),
        ("a\tb\n2,5\t1\n2,25\t3\n", "a", [2.5, 2.25]),
        (",mean a,b\n0,2.5,1.1\n1,2.6,1.2\n", "mean a", [2.5, 2.6]),
        (",0\n0,2.5\n1,2.6\n", None, [2.5, 2.6]),
        ('"x"\n"1" 2.5\n"2" 2.6\n', None, [2.5, 2.6]),
        ("sep=;\na;b\n2,5;1\n3;1\n", "a", [2.5, 3]),
        ("0\n0\n2.5\n", None, [0, 0, 2.5]),
        ("1.5\r\r\n2.5\r\r\n3.5\r\r\n", None, [1.5, 2.5, 3.5]),
        ("NUMBER_OF_POINTS = 2\r\nDIMENSION=1\r\nTYPE=Scalar\r\n1.5\r\n2\r\n", None, [1.5, 2]),
    ],
)
def test_text_map_values_keep_their_vertices(tmp_path, text, array, expected):
    (tmp_path / "a.csv").write_bytes(text.encode())
    np.testing.assert_array_equal(read_map(tmp_path / "a.csv", array), expected)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("1.5\n#DIV/0!\n2.5\n", "row 2: '#DIV/0!' is a spreadsheet error"),
        ("a,b\n1.5,2\n3.5\n", "row 2 has 1 cells"),
        ("NUMBER_OF_POINTS=3\nDIMENSION=1\nTYPE=Scalar\n1\n2\n", "expected 3 values, found 2"),
    ],
)
def test_invalid_text_map_names_the_cause(tmp_path, text, cause):
    (tmp_path / "a.txt").write_text(text)
    assert cause in get_input_error_message(read_map, tmp_path / "a.txt")


@pytest.mark.parametrize(
    ("text", "all_rows"),
    [("a\n1.5\n\n2.5\n", [1.5, np.nan, 2.5]), ("0\n1.5\n2.5\n", [0, 1.5, 2.5])],
)
def test_vertex_count_resolves_ambiguous_rows(tmp_path, text, all_rows):
    (path := tmp_path / "a.csv").write_text(text)
    assert "may be" in get_input_error_message(read_map, path)
    for expected in ([1.5, 2.5], all_rows):
        values = select_array(read_mesh_data(path), None, ["surface"], len(expected)).values
        np.testing.assert_array_equal(values, expected)


@SEEDED
@given(st.integers(0, 999), st.integers(1, 5), st.integers(2, 4), st.booleans())
def test_text_map_may_mix_tabs_and_spaces(tmp_path_factory, seed, height, width, has_header):
    rng = np.random.default_rng(seed)
    values, gaps = rng.normal(size=(height, width)), [" ", "\t", " \t", "\t \t"]
    rows = [list("abcd"[:width])] * has_header + [list(map(repr, row)) for row in values.tolist()]
    lines = (
        rng.choice(["", " ", "\t"]) + "".join(cell + rng.choice(gaps) for cell in row)
        for row in rows
    )
    (path := tmp_path_factory.getbasetemp() / "mixed.txt").write_text("\n".join(lines))
    if height == 1 and not has_header:
        np.testing.assert_array_equal(read_map(path), values[0])
    else:
        np.testing.assert_array_equal(read_map(path, "b" if has_header else 2), values[:, 1])


@SEEDED
@given(st.integers(0, 999), st.sampled_from([",.", "\t.", ";,", "\t,"]), st.booleans())
def test_text_map_from_pandas_keeps_empty_cells(tmp_path_factory, seed, separators, has_index):
    rng = np.random.default_rng(seed)
    values = np.where(rng.random((6, 3)) < 0.4, np.nan, rng.normal(size=(6, 3)))
    values[rng.integers(6), 0] = 0.25
    frame = pd.DataFrame(values, columns=["mean a", "b 2", "c"])
    path = tmp_path_factory.getbasetemp() / "frame.csv"
    frame.to_csv(path, sep=separators[0], decimal=separators[1], index=has_index)
    for name in frame:
        np.testing.assert_array_equal(read_map(path, name), frame[name])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a\n1,234\n987\n1,102\n", "thousands separator"),
        ('a\n"1,234"\n"2,345"\n', "thousands separator"),
        ("a\n1.234\n987\n1.102\n", "thousands separator"),
        ("a;b\n1.234;2,5\n1.987;3,5\n", "thousands separator"),
        ("a\n-\n2.5\n2.6\n", "may be units"),
        ("vertex,a\n,-\n0,2.5\n1,2.6\n", "may be units"),
        ("vertex,a\n2,2.1\n0,2.5\n1,2.6\n", "out of order"),
        (",a\n2,2.1\n0,2.5\n1,2.6\n", "out of order"),
        ("a\n2,5\n#WERT!\n2,6\n", "spreadsheet error"),
    ],
)
def test_ambiguous_text_map_is_rejected(tmp_path, text, cause):
    (tmp_path / "a.csv").write_text(text)
    assert cause in get_input_error_message(read_map, tmp_path / "a.csv", "a")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a\n-\n2.5\n2.6\n", [2.5, 2.6]),
        ("a\n-\n2.5\n2.6\n", [np.nan, 2.5, 2.6]),
        ("a\n2,5\n#NV\n2,6\n", [2.5, np.nan, 2.6]),
        ('"a"\n"1",5\n"2",0\n"3",7\n', [5, 0, 7]),
        ("a\n2,456\n0,987\n0\n", [2.456, 0.987, 0]),
        ("a\n2.456\n3\n0\n", [2.456, 3, 0]),
    ],
)
def test_exported_text_map_matches_its_mesh(tmp_path, text, expected):
    (path := tmp_path / "a.csv").write_text(text)
    values = select_array(read_mesh_data(path), None, ["surface"], len(expected)).values
    np.testing.assert_array_equal(values, expected)


@pytest.mark.parametrize("delimiter", ";\t")
def test_points_among_large_integers_are_rejected(tmp_path, delimiter):
    (path := tmp_path / "a.csv").write_text("id;x\na;1.234\nb;987\n".replace(";", delimiter))
    assert "thousands separator" in get_input_error_message(read_block, path)
    assert "thousands separator" in get_input_error_message(read_table(path).parse_numbers, "x")


@pytest.mark.parametrize(("name", "step"), [("Unnamed: 0", 3), ("X", 1), ("No.", 1)])
def test_saved_row_numbers_are_not_a_trait(tmp_path, name, step):
    columns = {name: np.arange(12) * step + 1, "id": list("abcdefghijkl"), "a": 0.5}
    pd.DataFrame(columns).to_csv(tmp_path / "a.csv", index=False)
    assert list(read_block(tmp_path / "a.csv")) == ["a"]


def test_saved_row_numbers_are_not_ids_beside_numeric_ids(tmp_path):
    pd.DataFrame({"RID": range(900, 888, -1), "a": 0.5}).to_csv(path := tmp_path / "a.csv")
    assert "'RID' may have the ids" in get_input_error_message(read_block, path)
    assert read_block(path, "RID").index[0] == "900"
