"""A study's report as an author uses it: units, demographics, methods, paths and printing."""

import html
import os
import re
import shutil
import subprocess
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from helpers.meshes import sphere
from helpers.studies import make_cohort_arrays, write_study

import torchfos
from torchfos import Cohort, InputError
from torchfos.report import html as report_html
from torchfos.report.tables import Column, ReportTable

LONG_NAME = "<b>" + "lateraloccipital" * 4
AGES = np.random.default_rng(0).normal(60, 8, 24).round(1)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """A study of one map. Its table lacks a row for one file, which is a note with paths."""
    arrays = make_cohort_arrays(subject_count=25) | {"vertices": None}
    arrays["template"] = 10 * sphere(150).vertices.numpy()
    units = {"length": "cm", "thickness": "µm", "age": "years"}
    validation = {"repeats": 1, "permutations": 99, "bootstraps": 0, "split": "site"}
    directory = tmp_path_factory.mktemp("private study")
    study = write_study(directory, arrays, units=units, validation=validation)
    table = pd.read_csv(directory / "subjects.csv")[:24]
    table = table.assign(age=AGES, sex=["=F", "M", "M"] * 8, site=[LONG_NAME] * 12 + ["=b"] * 12)
    table.to_csv(directory / "subjects.csv", index=False)
    torchfos.fit(study)
    return study


def extract_pdf_text(page, paper_format):
    if not shutil.which("pdftotext"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("pdftotext is not on PATH")
    command = ["pdftotext", "-raw", "-", "-"]
    pdf = page.pdf(format=paper_format)
    return subprocess.run(command, input=pdf, capture_output=True, check=True).stdout.decode()


def assert_pdf_has_every_cell(page, paper_format):
    text = "".join(extract_pdf_text(page, paper_format).split())
    cells = page.locator(".report-table :is(th, td)").all_text_contents()
    counts = Counter("".join(cell.split()) for cell in cells)
    assert len(counts) > 40
    assert [cell for cell, count in counts.items() if text.count(cell) < count] == []


@pytest.mark.parametrize("paper_format", ["A4", "Letter"])
def test_pdf_has_every_column(page, study, paper_format):
    page.goto((study.parent / "run/report.html").as_uri())
    assert_pdf_has_every_cell(page, paper_format)


def test_pdf_has_every_column_of_wide_collapsed_table(page, tmp_path):
    columns = [Column(f"c{index}", f"Heading{index}x", has_interval=True) for index in range(25)]
    row = {"name": LONG_NAME} | {
        column.key + suffix: -1.23e-7 * (index + 1)
        for index, column in enumerate(columns)
        for suffix in ("", "_low", "_high")
    }
    table = ReportTable("wide", [row], [Column("name", "Name", str), *columns])
    body = "<details><summary>Table</summary>{{ render_table(table) }}</details>"
    source = f'{{% extends "base.html" %}}{{% block content %}}{body}{{% endblock %}}'
    template = report_html._get_environment().from_string(source)
    report_html.write_page(tmp_path / "report.html", template, table=table)
    page.goto((tmp_path / "report.html").as_uri())
    assert_pdf_has_every_cell(page, "A4")


def test_tables_fit_phone_without_scrolling(page, study):
    page.set_viewport_size({"width": 390, "height": 700})
    page.goto((study.parent / "run/report.html").as_uri())
    right_edges = page.locator(".report-table td").evaluate_all(
        "(cells) => cells.map((cell) => cell.getBoundingClientRect().right)"
    )
    assert max(right_edges) <= 390
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    assert page.locator("td", has_text=LONG_NAME).count() == 1


def test_figure_fits_phone_until_tapped(page, study):
    page.set_viewport_size({"width": 390, "height": 700})
    page.goto((study.parent / "run/report.html").as_uri())
    image = page.locator("figure img").first
    assert image.bounding_box()["width"] <= 390
    image.click()
    assert image.bounding_box()["width"] >= 760
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_warning_names_files_without_their_directory(study):
    page = (study.parent / "run/report.html").read_text()
    assert "subjects.csv has no row for 1 file: s24.thickness.shape.gii" in page
    assert "private study" not in page


def test_every_table_has_csv_without_formulas(study):
    page = (study.parent / "run/report.html").read_text()
    filenames = re.findall(r'href="(tables/[^"]+)"', page)
    assert len(filenames) == page.count('<figure class="table') == 5
    tables = {name: pd.read_csv(study.parent / "run" / name, dtype=str) for name in filenames}
    assert tables["tables/sites.csv"].site.tolist() == [LONG_NAME, "'=b"]


def test_demographics_include_age_and_sex_that_are_not_covariates(study):
    table = pd.read_csv(study.parent / "run/tables/demographics.csv").set_index("variable")
    age, (controls, patients) = table.loc["age (years), mean (SD)"], AGES.reshape(12, 2).T
    assert (age.mean_AD, age.sd_C) == pytest.approx((patients.mean(), controls.std(ddof=1)))
    pooled_sd = np.sqrt((patients.var(ddof=1) + controls.var(ddof=1)) / 2)
    assert age.smd == pytest.approx((patients.mean() - controls.mean()) / pooled_sd)
    assert table.summary["sex: =F, n (%)"] == "8 (33%)"


def test_amounts_have_stated_units(study):
    page = html.unescape((study.parent / "run/report.html").read_text())
    assert re.search(r"lower, by \S+ µm", page)
    assert "Area (cm²)" in page
    assert "No unit is known" not in page
    assert ">µm<" in (study.parent / "run/figures/thickness.views.svg").read_text()


def test_effect_of_number_is_per_unit(study, tmp_path):
    torchfos.fit_glm(study, test="age", permutations=0, output=tmp_path)
    assert "effect (µm per year)" in pd.read_csv(tmp_path / "glm/tables/regions_thickness.csv")


def test_model_rejects_subjects_in_another_unit(study):
    cohort = Cohort.from_study(study)
    cohort.units = cohort.units | {"thickness": "mm"}
    with pytest.raises(InputError, match="thickness is in 'mm', but the model's is in 'µm'"):
        torchfos.load(study.parent / "run").predict(cohort)
