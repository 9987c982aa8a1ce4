"""The viewer's controls, in headless Chromium, on two spheres with known fields."""

import io
import re
from dataclasses import replace

import numpy as np
import pytest
from helpers.meshes import sphere
from matplotlib.image import imread

from torchfos.base.number_formatting import format_number, format_p_value
from torchfos.mesh.atlas import as_atlas
from torchfos.mesh.surface import Surface, join_parts
from torchfos.report.rendering.interactive_viewer import build_scene, plot_scene
from torchfos.report.rendering.overlays import SurfaceOverlay, build_trajectory_overlays
from torchfos.results.surface_maps import BlockTrajectory, OrientedSurface

VERTEX_COUNT, REGION = 1500, "<img src=x>"
MESH = sphere(VERTEX_COUNT)
POINTS = MESH.vertices.numpy()
SURFACE = OrientedSurface.from_surface(
    join_parts(
        {
            name: Surface(POINTS + np.array([x, 0, 0]), MESH.faces)
            for name, x in [("lh", -2), ("rh", 2)]
        }
    )
)
X, Y, Z = np.tile(POINTS, (2, 1)).T
IS_RIGHT_MEDIAL = (SURFACE.components == 1) & (X < -0.7)
VALUES = np.where(Z > 0.9, np.nan, np.random.default_rng(0).normal(size=len(X)) * 10.0 ** (7 * Y))
P_VALUES = np.where(IS_RIGHT_MEDIAL, 50 / 1001, 0.5)


@pytest.fixture
def viewer(page, tmp_path):
    difference = SurfaceOverlay("Difference", "", VALUES, (-1, 1), unit="mm", p_values=P_VALUES)
    atlas = as_atlas(np.where(IS_RIGHT_MEDIAL, REGION, "rest"))
    difference = replace(difference, highlight_mask=IS_RIGHT_MEDIAL, has_outline=True, atlas=atlas)
    block = BlockTrajectory(direction=(SURFACE.components == 0) * (X < -0.7) * 0.25, mean=2 + Y)
    scene = build_scene(SURFACE, {"map": [*build_trajectory_overlays(SURFACE, block), difference]})
    plot_scene(scene, "Spheres").save(tmp_path / "viewer.html")
    page.set_viewport_size({"width": 700, "height": 1000})
    page.goto((tmp_path / "viewer.html").as_uri())
    return page


def get_canvas_point(page, x=0, y=0):
    """Return the page coordinates of the pixel offset (x, y) from the canvas's center."""
    box = page.locator("canvas").bounding_box()
    return box["x"] + box["width"] / 2 + x, box["y"] + box["height"] / 2 + y


def read_vertex(page):
    index, part = re.search(r"vertex (\d+) of (\w+)", page.inner_text(".readout")).groups()
    return int(index) + VERTEX_COUNT * (part == "rh")


def pick_vertex(page, x=0, y=0):
    page.mouse.move(*get_canvas_point(page, x + 1, y))
    page.mouse.move(*get_canvas_point(page, x, y))
    return read_vertex(page)


def test_selected_layer_faces_its_effect_and_shows_values(viewer):
    assert viewer.text_content(".state").startswith("View: left lateral.")
    viewer.select_option("#overlay", label="map: Difference")
    assert viewer.text_content(".state").startswith("View: right medial.")
    for x, y in [(-190, 0), (-90, 40), (0, 0), (70, -60), (190, 20)]:
        vertex = pick_vertex(viewer, x, y)
        # From -x, +y is to the left. The sphere's radius is about 210 pixels.
        assert vertex >= VERTEX_COUNT
        assert X[vertex] < 0
        assert [-Y[vertex], -Z[vertex]] == pytest.approx([x / 210, y / 210], abs=0.08)
        assert viewer.inner_text(".readout").split(" · ")[:3] == [
            f"{format_number(VALUES[vertex])} mm",
            f"corrected p = {format_p_value(P_VALUES[vertex])}",
            REGION if IS_RIGHT_MEDIAL[vertex] else "rest",
        ]
    pick_vertex(viewer, 0, -204)
    assert viewer.inner_text(".readout").startswith("masked or missing")
    assert viewer.locator(".swatches span").all_inner_texts() == [
        f"clipped, down to {format_number(np.nanmin(VALUES))} mm",
        f"clipped, up to {format_number(np.nanmax(VALUES))} mm",
        "faded: not significant",
        "masked or missing",
    ]


def test_slider_keeps_chosen_map_and_view(viewer):
    viewer.select_option("#overlay", label="map: Values")
    viewer.fill("#maps", "-1")
    vertex = pick_vertex(viewer)
    assert viewer.inner_text(".readout").startswith(f"{format_number(1.75 + Y[vertex])} ")
    viewer.select_option("#overlay", label="map: Difference")
    viewer.click("text=superior")
    viewer.fill("#maps", "1")
    assert viewer.inner_text("#caption") == "map: Difference"
    assert viewer.text_content(".state").startswith("View: superior.")
    assert "does not follow" in viewer.inner_text("#slider-note")


def test_keyboard_rotates_pans_zooms_and_reads_values(viewer):
    def press_keys(*keys):
        for key in keys:
            viewer.press("canvas", key)
        return POINTS[read_vertex(viewer) % VERTEX_COUNT]

    assert press_keys("Enter") == pytest.approx([-1, 0, 0], abs=0.08)
    assert press_keys(*["ArrowDown"] * 3) == pytest.approx([-0.707, 0, 0.707], abs=0.08)
    assert press_keys("0", *["ArrowRight"] * 3) == pytest.approx([-0.707, 0.707, 0], abs=0.08)
    assert press_keys("6", *["Shift+ArrowLeft"] * 3)[1] == pytest.approx(0.63, abs=0.08)
    assert press_keys("6", *"+++", *["Shift+ArrowLeft"] * 3)[1] == pytest.approx(0.32, abs=0.08)
    assert viewer.text_content(".state").startswith(
        "View: right lateral, zoom 2\N{MULTIPLICATION SIGN}"
    )


def test_wheel_zooms_on_pointer_and_drag_pans(viewer):
    vertex, center_vertex = pick_vertex(viewer, 120, -80), pick_vertex(viewer)
    viewer.mouse.move(*get_canvas_point(viewer, 120, -80))
    viewer.keyboard.down("Control")
    for _ in range(3):
        viewer.mouse.wheel(0, -100)
    viewer.keyboard.up("Control")
    viewer.wait_for_function("document.querySelector('.state').textContent.includes('zoom 2')")
    assert pick_vertex(viewer) != center_vertex
    assert pick_vertex(viewer, 120, -80) == vertex
    viewer.mouse.down(button="right")
    viewer.mouse.move(*get_canvas_point(viewer, -30, 50))
    viewer.mouse.up(button="right")
    assert pick_vertex(viewer, -30, 50) == vertex


def test_pinch_zooms_and_tap_reads_value(viewer):
    session = viewer.context.new_cdp_session(viewer)

    def dispatch_touch(kind, *offsets):
        points = [dict(zip("xy", get_canvas_point(viewer, x), strict=True)) for x in offsets]
        session.send("Input.dispatchTouchEvent", {"type": f"touch{kind}", "touchPoints": points})

    dispatch_touch("Start", -40, 40)
    dispatch_touch("Move", -80, 80)
    dispatch_touch("End")
    dispatch_touch("Start", 210)
    dispatch_touch("End")
    viewer.wait_for_selector(".readout:not(:empty)")
    assert Y[read_vertex(viewer)] == pytest.approx(-0.5, abs=0.08)


def test_side_marks_follow_camera(viewer):
    assert not viewer.is_visible(".left-mark")
    for view, left_sign in ("superior", -1), ("inferior", 1):
        viewer.click(f"text={view}")
        assert pick_vertex(viewer, 140 * left_sign) < VERTEX_COUNT
        offset = viewer.locator(".left-mark").bounding_box()["x"] - get_canvas_point(viewer)[0]
        assert np.sign(offset) == left_sign


def test_print_keeps_aspect_ratio_and_states_view(viewer):
    viewer.emulate_media(media="print")
    assert viewer.inner_text(".state") == "View: left lateral. Maps: 2.0 steps (positive)."
    # Printing changes the layout without a redraw.
    viewer.evaluate("Object.defineProperty(document.querySelector('canvas'), 'clientWidth', {})")
    viewer.set_viewport_size({"width": 400, "height": 1000})
    image = imread(io.BytesIO(viewer.locator("canvas").screenshot()))[2:-2, 2:-2, :3]
    rows, columns = np.nonzero(image.min(2) < 1)
    assert np.ptp(rows) == pytest.approx(np.ptp(columns), abs=3)
