import io
import zipfile
from pathlib import Path

import pytest
from helpers.cli import run_cli
from helpers.meshes import sphere
from matplotlib.image import imread

from torchfos import InputError
from torchfos.report.figures import encode_figure
from torchfos.report.rendering.figure_options import parse_color_limits, use_figure_options
from torchfos.report.rendering.overlays import build_signed_overlay
from torchfos.report.rendering.static_views import SurfacePlotter
from torchfos.results.surface_maps import OrientedSurface

MINUS = "\N{MINUS SIGN}"
SPHERE = OrientedSurface.from_surface(sphere(200))
OVERLAYS = [
    build_signed_overlay(SPHERE, title, "", SPHERE.vertices[:, 1], "mm")
    for title in ("Difference", "Haufe pattern", "Weights")
]


def plot_with_options(views=(), color_limits=None):
    with use_figure_options(views, color_limits):
        return SurfacePlotter(SPHERE).plot_overlays("a:b", OVERLAYS)


def test_figure_has_chosen_views_limits_and_unit_at_300_dpi():
    limits = parse_color_limits(["a:b=0.5", "a:b:pattern=-0.25,4"])
    figure = plot_with_options(["+X", "from -z"], limits)
    texts = [[text.get_text() for text in axes.texts] for axes in figure.axes]
    assert {f"{MINUS}0.5", "0.5", "mm"} <= set(texts[0])
    assert {f"{MINUS}0.25", "4"} <= set(texts[1])
    assert {f"{MINUS}1", "1"} <= set(texts[2])
    assert texts[2][-2:] == ["from +x", f"from {MINUS}z"]
    assert any("clipped" in text for text in texts[2])
    png = encode_figure(figure, "png")
    pixels_per_meter = int.from_bytes(png.partition(b"pHYs")[2][:4])
    assert (round(0.0254 * pixels_per_meter), imread(io.BytesIO(png)).shape[1]) == (300, 2160)
    # With unequal limits, 0 keeps the neutral color.
    image = figure.axes[1].images[0].get_array()
    assert image[len(image) // 2, image.shape[1] // 4].std() < 3


@pytest.mark.parametrize(
    ("views", "arguments", "message"),
    [
        (["left lateral"], [], r"'left lateral' is not one of '-x', '\+x'"),
        (["+x"] * 9, [], "a figure holds 8"),
        (["+x"], ["thickness=1"], "'thickness' is not one of 'a:b', 'a:b:Difference'"),
        ([], ["a:b=0,5,1"], "one positive number or two increasing"),
        ([], ["a:b=nan"], "one positive number or two increasing"),
        ([], ["0.5"], "must be NAME=LIMIT or NAME=LOW,HIGH"),
    ],
)
def test_invalid_option_is_rejected(views, arguments, message):
    with pytest.raises(InputError, match=message):
        plot_with_options(views, parse_color_limits(arguments))


def test_report_command_applies_options(tmp_path):
    with zipfile.ZipFile(Path(__file__).parents[1] / "store" / "format-1.zip") as archive:
        archive.extractall(tmp_path)
    options = "--view", "-y", "--color-limits", "thickness=-0.123,0.456"
    assert not run_cli("report", tmp_path / "landmarks", *options)
    svg = (tmp_path / "landmarks" / "figures" / "thickness.views.svg").read_text("utf-8")
    assert all(text in svg for text in (f"from {MINUS}y", f"{MINUS}0.123", "0.456"))
    assert "from +x" not in svg
