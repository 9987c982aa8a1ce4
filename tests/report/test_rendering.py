import base64
import io
from xml.etree import ElementTree

import numpy as np
import pytest
from helpers.meshes import sphere
from matplotlib.image import imread
from sklearn.metrics import roc_auc_score

from torchfos.base.number_formatting import format_number, format_p_value, format_percentage
from torchfos.mesh.surface import Surface, join_parts
from torchfos.report.figures import DIVERGING_COLORMAP, build_data_uri, encode_figure
from torchfos.report.performance_plots import compute_roc_curves
from torchfos.report.rendering.cameras import (
    Camera,
    build_standard_cameras,
    rank_cameras,
    rasterize_views,
)
from torchfos.report.rendering.interactive_viewer import build_scene, plot_scene
from torchfos.report.rendering.overlays import MISSING_COLOR, SurfaceOverlay
from torchfos.report.rendering.static_views import SurfacePlotter
from torchfos.results.fit_result import OutOfFoldScores
from torchfos.results.surface_maps import OrientedSurface

MINUS, TIMES = "\N{MINUS SIGN}", "\N{MULTIPLICATION SIGN}"
SPHERE = OrientedSurface.from_surface(sphere(800))


def make_spheres(**x_offsets):
    parts = {
        name: Surface(SPHERE.vertices + np.array([offset, 0, 0]), SPHERE.faces)
        for name, offset in x_offsets.items()
    }
    return OrientedSurface.from_surface(join_parts(parts))


@pytest.fixture(scope="module")
def striped_figure():
    """A sphere that is positive and highlighted on top, missing at the equator, negative below."""
    z = SPHERE.vertices[:, 2]
    values = np.where(abs(z) < 0.2, np.nan, np.sign(z))
    overlay = SurfaceOverlay("<b>$x$", "", values, (-1, 1), DIVERGING_COLORMAP, ("", ""), z > 0)
    return SurfacePlotter(SPHERE).plot_overlays("a & b", [overlay])


@pytest.mark.parametrize("camera", build_standard_cameras(SPHERE), ids=lambda camera: camera.name)
def test_camera_renders_near_hemisphere_without_mirroring(camera):
    raster = rasterize_views(SPHERE, [camera], 300, 200).raster
    rows, columns = np.nonzero(raster.coverage_mask)
    assert len(rows) == pytest.approx(np.pi * 100**2, rel=0.02)
    x, y = (columns - 150) / 100, (len(raster.coverage_mask) / 2 - rows) / 100
    points = np.stack([raster.sample_field(values) for values in SPHERE.vertices.T], 1)
    camera_direction = camera.sign * np.eye(3)[camera.axis]
    is_interior = np.hypot(x, y) < 0.9
    expected = np.sqrt(1 - x[is_interior] ** 2 - y[is_interior] ** 2)
    assert np.allclose(points[is_interior] @ camera_direction, expected, atol=0.03)
    right, up = np.linalg.lstsq(np.stack([x, y, 0 * x + 1], 1), points)[0][:2]
    assert np.allclose(np.cross(right, up), camera_direction, atol=0.02)
    assert raster.brightness[np.hypot(x, y).argmin()] > 0.9


def test_cameras_have_anatomical_names_in_ras_coordinates():
    cameras = build_standard_cameras(make_spheres(rh=2, lh=-2))
    assert cameras[0] == Camera("left lateral", 0, -1, 1)
    assert cameras[-1] == Camera("right lateral", 0, 1, 0)


def test_cameras_have_axis_names_if_left_is_at_higher_x():
    cameras = build_standard_cameras(make_spheres(rh=-2, lh=2))
    assert not any("lateral" in camera.name for camera in cameras)


@pytest.mark.parametrize("left_offset", [-2, 2])
def test_side_marks_are_next_to_their_parts(left_offset):
    surface = make_spheres(lh=left_offset, rh=-left_offset)
    for camera in Camera("", 2, 1), Camera("", 2, -1):
        views = rasterize_views(surface, [camera], 300, 300)
        columns = np.nonzero(views.raster.coverage_mask)[1]
        left_column = columns[views.raster.sample_field(surface.components) < 0.5].mean()
        assert min(views.side_marks, key=lambda mark: abs(mark[0] - left_column))[1] == "L"
    assert rasterize_views(surface, [Camera("", 0, 1)], 300, 300).side_marks == []


@pytest.mark.parametrize("offsets", [{"lh": -0.1, "rh": 0.1}, {"lv": -2, "rv": 2}, {"lh": -2}])
def test_unknown_orientation_has_no_side_marks(offsets):
    surface = make_spheres(**offsets)
    views = rasterize_views(surface, build_standard_cameras(surface), 600, 100)
    assert views.side_marks == []
    assert all("from" in name for name in views.names)


def test_camera_ranking_ignores_occluded_vertices():
    surface = make_spheres(first=-3, second=0, third=3)
    x, y, _ = surface.vertices.T
    values = (surface.components == 1) & (x > 0.6) & (y > 0)
    cameras = build_standard_cameras(surface)
    assert cameras[rank_cameras(surface, cameras, values)[0]].name == "from +y"


def test_pair_of_components_in_one_part_is_separated():
    mesh = make_spheres(first=-2, second=2).mesh
    surface = OrientedSurface.from_surface(Surface(mesh.vertices, mesh.faces))
    assert np.array_equal(surface.components, surface.vertices[:, 0] > 0)


def test_colors_follow_overlay(striped_figure):
    image = 255 * imread(io.BytesIO(encode_figure(striped_figure, "png")))
    highlighted, missing, faded = image[[170, 282, 390], 158]
    assert highlighted[0] > 3 * highlighted[1]
    assert missing[0] == missing[2]
    assert missing[0] <= MISSING_COLOR[0]
    assert faded[2] > faded[0]
    assert faded[0] > 100


def test_data_uri_keeps_user_text_over_webp_images(striped_figure):
    svg = base64.b64decode(build_data_uri(striped_figure).partition(",")[2])
    assert "<b>$x$ in a & b" in ElementTree.fromstring(svg).itertext()
    assert b"image/webp" in svg
    assert b"image/png" not in svg


def test_summary_views_face_highlighted_vertices():
    x, y, _ = SPHERE.vertices.T
    overlays = {
        "front": SurfaceOverlay("", "", y + 3 * (x > 0.8), (-1, 1), highlight_mask=y > 0.8),
        "side": SurfaceOverlay("", "", x, (-1, 1), highlight_mask=x < -0.8),
    }
    figure = SurfacePlotter(SPHERE).plot_summary(overlays)
    view_names = [axes.texts[-1].get_text() for axes in figure.axes]
    assert view_names == ["from +y", f"from {MINUS}x"]


def test_viewer_of_static_overlay_has_no_slider():
    overlay = SurfaceOverlay("Statistic", "", SPHERE.vertices[:, 0], (-1, 1))
    page = plot_scene(build_scene(SPHERE, {"thickness": [overlay]}), "Age").page
    assert "thickness: Statistic" in page
    assert "<input" not in page


@pytest.mark.parametrize("seed", range(3))
def test_area_under_mean_roc_curve_equals_mean_auc(seed):
    rng = np.random.default_rng(seed)
    test_sets, labels = np.arange(90) % 3, rng.random(90) < 0.4
    scores = (rng.normal(size=90) + labels + 10 * test_sets).round(seed)  # Rounding creates ties.
    _, curves = compute_roc_curves(OutOfFoldScores(np.arange(90), test_sets, labels, scores))
    aucs = [roc_auc_score(labels[test_sets == i], scores[test_sets == i]) for i in range(3)]
    assert curves.mean() == pytest.approx(np.mean(aucs), abs=0.005)


def test_p_value_rounding_preserves_significance():
    assert list(map(format_p_value, (1 / 1001, 50 / 1001, 0.05))) == ["0.001", "0.04995", "0.05"]


def test_number_has_exponent_only_if_extreme():
    expected = [f"{MINUS}0.0168", "455,000", f"1.8{TIMES}10⁹", f"{MINUS}5.6{TIMES}10⁻⁷", "0"]
    assert list(map(format_number, (-0.0168, 454991.3, 1.8e9, -5.6e-7, 0))) == expected


def test_percentage_is_not_rounded_to_bounds():
    expected = ["0%", "under 1%", "50%", "over 99%", "100%"]
    assert list(map(format_percentage, (0, 0.002, 0.5, 0.998, 1))) == expected
