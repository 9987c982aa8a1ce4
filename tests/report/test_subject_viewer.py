"""The table and viewer of all subjects, in headless Chromium."""

import io

import numpy as np
import pytest
from helpers.meshes import sphere
from matplotlib.image import imread

from torchfos.report.html import render_page
from torchfos.report.rendering.subject_viewer import build_subject_scene
from torchfos.results.registration_previews import RegistrationPreviews
from torchfos.results.surface_maps import OrientedSurface

SURFACE = OrientedSurface.from_surface(sphere(400))
IDS = ["s10", "s9", "</script><b>x", "error"]


def open_subjects(page, directory, has_correspondence):
    """Subject `s9` is twice as large as its registered template, and two subjects failed."""
    scales = np.array([1, 2, 1, np.nan])[:, None, None]
    previews = RegistrationPreviews(
        ids=np.array(IDS),
        statuses=np.array(["ok", "ok", "folded", "error"]),
        initial_distances=np.array([10, 9, 2e-5, np.nan]),
        distances=np.array([0.1, 1, 0.2, np.nan]),
        folded_face_counts=np.array([0, 0, 90, 0]),
        seeds=np.arange(400),
        cells=np.arange(400),
        deformed=0 * scales + SURFACE.vertices,
        subjects=scales * SURFACE.vertices,
        max_distances=scales[:, 0] * np.full(400, 0.6),
        has_correspondence=has_correspondence,
    )
    body = render_page("subjects.html", subject_scene=build_subject_scene(SURFACE, previews, "cm"))
    (directory / "page.html").write_text(f'<!doctype html><meta charset="utf-8">{body}', "utf-8")
    page.set_viewport_size({"width": 600, "height": 1000})
    page.goto((directory / "page.html").as_uri())


def test_table_lists_failures_first_and_sorts(page, tmp_path):
    def sort_rows(heading):
        page.press(f"th button:text('{heading}')", "Enter")
        return page.locator("td:first-child").all_inner_texts()

    open_subjects(page, tmp_path, True)
    assert page.locator("td:first-child").all_inner_texts() == [IDS[2], "error", "s9", "s10"]
    assert sort_rows("RMS before") == ["s10", "s9", IDS[2], "error"]
    assert sort_rows("RMS before") == [IDS[2], "s9", "s10", "error"]
    assert sort_rows("Subject")[2:] == ["s9", "s10"]
    assert page.locator("td button").all_inner_texts() == [IDS[2], "s9", "s10"]
    page.click("td button")
    assert page.inner_text("#subject-caption").startswith(f"Blue lines: {IDS[2]}.")


@pytest.mark.parametrize("has_correspondence", [True, False])
def test_subject_is_drawn_over_its_template(page, tmp_path, has_correspondence):
    open_subjects(page, tmp_path, has_correspondence)
    page.click("td button:text('s9')")
    page.press("canvas", "Enter")
    assert page.inner_text(".readout") == "about 1.2 cm from the subject"
    screenshot = page.locator("canvas").screenshot(style=".stage > :not(canvas) { opacity: 0 }")
    red, _, blue = imread(io.BytesIO(screenshot))[4:-4, 4:-4, :3].transpose(2, 0, 1)
    subject_width, template_width = (
        np.ptp(np.nonzero(difference > 0.1)[1]) for difference in (blue - red, red - blue)
    )
    assert subject_width / template_width == pytest.approx(2, abs=0.05)
