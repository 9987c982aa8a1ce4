"""`ReportTable`, and the functions that every page shares."""

import csv
from types import SimpleNamespace

import pytest

from torchfos.base.units import get_unit
from torchfos.report import html
from torchfos.report.study_tables import describe_study_warnings
from torchfos.report.tables import Column, ReportTable


@pytest.fixture
def write_page(tmp_path):
    def write(body, **context):
        source = f'{{% extends "base.html" %}}{{% block content %}}{body}{{% endblock %}}'
        template = html._get_environment().from_string(source)
        html.write_page(tmp_path / "report.html", template, **context)
        return (tmp_path / "report.html").read_text()

    return write


def test_page_rounds_table_and_csv_keeps_it(write_page, tmp_path):
    rows = [
        {"id": "=1+1<b>", "effect": -0.123456, "effect_low": -0.2, "effect_high": 0.1, "extra": 7},
        {"id": "second", "effect": None},
    ]
    columns = [
        Column("id", "Subject", str),
        Column("effect", "Effect", unit="mm", has_interval=True),
    ]
    table = ReportTable("../a", rows, columns, max_row_count=1)
    page = write_page("{{ render_table(table) }}", table=table)
    assert "Effect (mm, 95% CI)" in page
    assert "<span>\N{MINUS SIGN}0.123</span> <span>(\N{MINUS SIGN}0.2 to 0.1)</span>" in page
    assert "=1+1&lt;b&gt;" in page
    assert "second" not in page
    assert list(csv.reader((tmp_path / "tables/_a.csv").read_text().splitlines())) == [
        ["id", "effect (mm)", "effect_low (mm)", "effect_high (mm)", "extra"],
        ["'=1+1<b>", "-0.123456", "-0.2", "0.1", "7.0"],
        ["second", "", "", "", ""],
    ]


@pytest.mark.parametrize("column_count", [1, 2, 9, 10, 40])
def test_split_columns_keeps_every_column(column_count):
    columns = [Column(str(index), "Heading") for index in range(column_count)]
    groups = list(ReportTable("a", [], columns).split_columns())
    assert all(group[0] is columns[0] and len(group) <= 10 for group in groups)
    assert [column for group in groups for column in group[1:]] == columns[1:]


def test_page_lists_only_cited_references(write_page):
    page = write_page('{{ cite("haufe2014", "wilson1927") }} {{ cite("haufe2014") }}')
    assert "Haufe et al. 2014; Wilson 1927" in page
    assert page.count("NeuroImage") == 1


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        (
            "/home/a b/study/t.csv has no row for: /d/x.gii, /d/y.gii",
            "t.csv has no row for: x.gii, y.gii",
        ),
        (
            "subject a: /d/e/a.gii has 2 faces, subject b: /d/b.gii",
            "subject a: a.gii has 2 faces, subject b: b.gii",
        ),
        (r"template: C:\Users\A B\t.gii: has", "template: t.gii: has"),
        ("/d/a.gii has left/right swapped", "a.gii has left/right swapped"),
        ("'/d/Smith, J/a.gii'", "'a.gii'"),
        ("mg/dL, a / b and n/a", "mg/dL, a / b and n/a"),
    ],
)
def test_warning_has_no_directory(write_page, message, expected):
    assert html.remove_directories(message) == expected
    assert "/d/" not in write_page("{{ render_warnings([message]) }}", message=message)


def test_derived_blocks_have_units():
    units = {"length": "cm", "thickness": "µm", "time": "year"}
    names = ["shape", "shape_area", "thickness_slope", "shape_area_slope", "curvature"]
    assert [get_unit(units, name) for name in names] == ["cm", "", "µm per year", "per year", ""]
    assert get_unit({}, "length") == "mm"


def test_warning_names_each_map_without_unit_once():
    settings = SimpleNamespace(units={"area": "mm²"})
    study = SimpleNamespace(excluded_count=0, notes=[], settings=settings)
    blocks = ["shape", "shape_area_slope", "area_slope", "myelin", "myelin_slope", "depth_slope"]
    (warning,) = describe_study_warnings(study, blocks)
    assert warning.startswith("No unit is known for myelin and depth_slope,")
