"""The report in headless Chromium."""

import csv
import io
import re

import nibabel
import numpy as np
import pytest
from helpers.studies import FAST_VALIDATION, make_cohort_arrays
from matplotlib.image import imread

import torchfos
from torchfos.base.number_formatting import format_number, format_p_value

MAP_NAME = "</script><b>x"


@pytest.fixture(scope="module")
def run_directory(browser, tmp_path_factory):
    arrays, run_directory = (
        make_cohort_arrays(subject_count=16),
        tmp_path_factory.mktemp("browser") / "run",
    )
    arrays["maps"] = {MAP_NAME: arrays["maps"]["thickness"]}
    arrays["labels"] = np.where(arrays["labels"] == "AD", "<b>x", "=1+1")
    arrays["ids"] = [f"=1+{number}<b>x" for number in range(16)]
    cohort = torchfos.Cohort(**arrays, atlas=["=2+2<b>x"] * 150)
    torchfos.fit(
        cohort,
        positive="<b>x",
        output=run_directory,
        validation=FAST_VALIDATION | {"permutations": 199},
    )
    return run_directory


def capture_canvas(page):
    """Return the canvas as (height, width, 3) values from 0 to 255."""
    screenshot = page.locator("#viewer canvas").screenshot(
        style=".stage > :not(canvas) { opacity: 0 }"
    )
    return 255 * imread(io.BytesIO(screenshot))[2:-2, 2:-2, :3]


def compute_silhouette(image):
    return image.min(2) < 255


def test_shape_slider_deforms_surface(page, run_directory):
    page.goto((run_directory / "report.html").as_uri())
    page.fill("#shape", "-2")
    negative_image = capture_canvas(page)
    page.fill("#shape", "2")
    positive_image = capture_canvas(page)
    assert compute_silhouette(negative_image).mean() > 0.05
    assert (compute_silhouette(negative_image) != compute_silhouette(positive_image)).sum() > 500


def test_maps_slider_changes_only_colors(page, run_directory):
    page.goto((run_directory / "report.html").as_uri())
    page.select_option("#overlay", label=f"{MAP_NAME}: Change along the slider")
    page.fill("#maps", "-2")
    thick_image = capture_canvas(page)
    page.fill("#maps", "2")
    thin_image = capture_canvas(page)
    assert np.array_equal(compute_silhouette(thick_image), compute_silhouette(thin_image))
    redness = [(image[..., 0] - image[..., 2]).mean() for image in (thick_image, thin_image)]
    assert redness[0] > 1
    assert redness[1] < -1


def test_picked_value_equals_exported_file(page, run_directory):
    page.goto((run_directory / "report.html").as_uri())
    page.select_option("#overlay", label="shape: Group difference")
    page.locator("#viewer canvas").hover()
    text = page.inner_text("#viewer .readout")
    vertex = int(re.search(r"vertex (\d+)", text)[1])
    difference, p_value = (
        float(
            nibabel.load(run_directory / "directions" / f"shape.{name}.shape.gii").agg_data()[
                vertex
            ]
        )
        for name in ("difference_outward", "p_value")
    )
    expected = f"{format_number(difference)} mm", f"corrected p = {format_p_value(p_value)}"
    assert text.split(" · ")[:3] == [*expected, "=2+2<b>x"]
    assert page.locator("#subject-table td button").count() == 16


def test_drag_rotates_surface(page, run_directory):
    page.goto((run_directory / "report.html").as_uri())
    before = capture_canvas(page)
    box = page.locator("#viewer canvas").bounding_box()
    page.mouse.move(box["x"] + 100, box["y"] + 200)
    page.mouse.down()
    page.mouse.move(box["x"] + 220, box["y"] + 260, steps=2)
    assert (compute_silhouette(capture_canvas(page)) != compute_silhouette(before)).sum() > 500


def test_page_escapes_user_text(page, run_directory):
    page.goto((run_directory / "report.html").as_uri())
    assert page.title() == "Report: <b>x against =1+1"
    assert page.locator("b:text-matches('^x')").count() == 0
    assert page.locator("h3", has_text=MAP_NAME).count() == 1
    assert page.locator("figure td:text-matches('^=1.[0-9]+<b>x$')").count() == 5
    assert page.evaluate("[...document.images].every((image) => image.naturalWidth > 0)")
    for index in range(page.locator("#overlay option").count()):
        page.select_option("#overlay", index=index)
    assert page.inner_text("#caption").startswith(MAP_NAME)


@pytest.mark.parametrize(
    "name",
    [
        "predictions",
        "registration",
        "regions",
        "tables/worst_registrations",
        "tables/regions_shape",
    ],
)
def test_csv_files_escape_formulas(run_directory, name):
    rows = csv.reader((run_directory / f"{name}.csv").read_text().splitlines())
    cells = [cell for row in rows for cell in row]
    assert any(cell.startswith("'=") for cell in cells)
    assert not any(cell.startswith("=") for cell in cells)


def test_page_fits_mobile_viewport(page, run_directory):
    page.set_viewport_size({"width": 380, "height": 700})
    page.goto((run_directory / "report.html").as_uri())
    assert page.evaluate("document.documentElement.scrollWidth") <= 380
    assert page.locator("#shape").bounding_box()["width"] > 250


def test_model_plot_renders_in_notebook_iframe(page, run_directory, tmp_path):
    notebook = tmp_path / "notebook.html"
    notebook.write_text(
        '<meta charset="utf-8">' + torchfos.load(run_directory).plot()._repr_html_()
    )
    page.goto(notebook.as_uri())
    frame = page.frames[1]
    frame.fill("#shape", "2")
    before = capture_canvas(frame)
    frame.fill("#shape", "-2")
    assert (compute_silhouette(capture_canvas(frame)) != compute_silhouette(before)).sum() > 500
