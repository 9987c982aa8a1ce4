"""Figures of overlays on a surface: rows of views, each with a color bar."""

import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from torchfos.base.number_formatting import format_number
from torchfos.report.figures import DIVERGING_COLORMAP, TEXT_COLOR, use_report_style
from torchfos.report.rendering.cameras import (
    ViewRow,
    build_standard_cameras,
    rank_cameras,
    rasterize_views,
)
from torchfos.report.rendering.figure_options import apply_color_limits, select_cameras
from torchfos.report.rendering.overlays import (
    FADED_OPACITY,
    MISSING_COLOR,
    SurfaceOverlay,
    sample_colormap,
)
from torchfos.report.rendering.rasterizer import Raster
from torchfos.results.surface_maps import OrientedSurface

# In pixels. At 300 dpi, the figure is 183 mm wide, which is two columns of a journal.
_FIGURE_WIDTH, _LEGEND_WIDTH, _TITLE_HEIGHT, _FOOTER_HEIGHT, _LINE_HEIGHT = 2160, 270, 120, 90, 36
_ROW_WIDTH, _MIN_ROW_HEIGHT, _MAX_ROW_HEIGHT = _FIGURE_WIDTH - _LEGEND_WIDTH, 250, 320
_DPI, _FONT_SIZE, _LABEL_COLOR = 300, 6.5, "#5d6670"
_CAPTION_CHARACTERS, _UNIT_CHARACTERS = 140, 18  # Per line.
_CHARACTER_WIDTH = 15  # An upper bound on the mean, in pixels.
_CLIPPING_TOLERANCE = 1e-3  # As a fraction of the color bar.
_MAX_SUMMARY_PANELS = 2  # The titles of more panels would overlap.

type _Panel = tuple[ViewRow, SurfaceOverlay]


class SurfacePlotter:
    """Plots overlays on the views of `surface`, which are rasterized once.

    `use_figure_options` overrides the standard views and the overlays' limits.
    """

    def __init__(self, surface: OrientedSurface) -> None:
        self._surface = surface
        self._cameras = select_cameras(surface) or build_standard_cameras(surface)
        max_height = _MAX_ROW_HEIGHT * (2 if len(self._cameras) < 6 else 1)
        self._views = rasterize_views(surface, self._cameras, _ROW_WIDTH, max_height)

    def plot_overlays(self, block: str, overlays: Sequence[SurfaceOverlay]) -> Figure:
        """Plot a row for each of the `overlays`, with the name `block` in its title."""
        overlays = [
            replace(overlay, title=f"{overlay.title} in {block}")
            for overlay in apply_color_limits(block, overlays)
        ]
        return self.plot_rows(overlays)

    def plot_rows(self, overlays: Sequence[SurfaceOverlay]) -> Figure:
        """Plot a row for each of the `overlays`, with its own title and limits."""
        return _plot_grid([[(self._views, overlay)] for overlay in overlays])

    def plot_residuals(
        self, ids: Iterable[str], vertices: np.ndarray, distances: np.ndarray, unit: str = ""
    ) -> Figure:
        """Plot a row for each of m subjects: (m, s) `distances` on its (m, s, 3) `vertices`."""
        limits, labels, rows = (0, float(distances.max()) or 1), ("", "distance"), []
        for subject_id, points, values in zip(ids, vertices, distances, strict=True):
            surface = replace(self._surface, mesh=self._surface.mesh.with_vertices(points))
            overlay = SurfaceOverlay(subject_id, "", values, limits, limit_labels=labels, unit=unit)
            views = rasterize_views(surface, self._cameras, _ROW_WIDTH, _MIN_ROW_HEIGHT - 4)
            rows.append([(views, overlay)])
        return _plot_grid(rows)

    def plot_summary(self, overlays: Mapping[str, SurfaceOverlay]) -> Figure:
        """Plot the first blocks' `overlays` side by side, each from its best-ranked views."""
        blocks, panels = list(overlays)[:_MAX_SUMMARY_PANELS], []
        width, view_count = _FIGURE_WIDTH // len(blocks) - _LEGEND_WIDTH, 2 // len(blocks)
        for block in blocks:
            (overlay,) = apply_color_limits(block, [overlays[block]])
            ranking = rank_cameras(self._surface, self._cameras, overlays[block].compute_salience())
            cameras = [self._cameras[index] for index in ranking[:view_count]]
            views = rasterize_views(self._surface, cameras, width, 2 * _MAX_ROW_HEIGHT)
            panels.append(
                (views, replace(overlay, title=f"{overlay.title} in {block}", caption=""))
            )
        return _plot_grid([panels])


@use_report_style()
def _plot_grid(rows: Sequence[Sequence[_Panel]]) -> Figure:
    """Lay out panels so that one pixel of a raster is one pixel of the figure."""
    shapes = np.array([views.raster.coverage_mask.shape for row in rows for views, _ in row])
    row_height, panel_width = shapes.max(0).clip(min=_MIN_ROW_HEIGHT)
    overlays = [overlay for row in rows for _, overlay in row]
    swatches = _list_swatches(overlays)
    extra_line_count = max(_wrap_caption(overlay).count("\n") for overlay in overlays)
    title_height = _TITLE_HEIGHT + _LINE_HEIGHT * extra_line_count
    footer_height = _FOOTER_HEIGHT + _LINE_HEIGHT * bool(swatches)
    height = len(rows) * (title_height + row_height) + footer_height
    figure = Figure((_FIGURE_WIDTH / _DPI, height / _DPI), dpi=_DPI)
    spacing = {"hspace": title_height / row_height, "wspace": _LEGEND_WIDTH / panel_width}
    margins = {"top": 1 - title_height / height, "bottom": footer_height / height}
    margins |= {"left": 0, "right": _ROW_WIDTH / _FIGURE_WIDTH}
    grid = figure.add_gridspec(len(rows), len(rows[0]), **spacing, **margins)
    for row_index, row in enumerate(rows):
        for column_index, (views, overlay) in enumerate(row):
            axes = figure.add_subplot(grid[row_index, column_index], autoscale_on=False)
            axes.set(xlim=(0, panel_width), ylim=(0, row_height))
            axes.set_axis_off()  # Ticks and color bar axes would be much slower than plain text.
            if row is rows[-1] and column_index == 0:
                _draw_swatches(axes, swatches, 22 - footer_height)
            _draw_panel(axes, views, overlay, row_height)
            for x, name in zip(views.centers, views.names, strict=True) if row is rows[-1] else ():
                _draw_label(axes, x, -14, name, ha="center", va="top")
    return figure


def _draw_label(axes: Axes, x: float, y: float, text: str, **style: Any) -> None:
    defaults: dict[str, Any] = {"size": _FONT_SIZE, "color": _LABEL_COLOR, "va": "center"}
    axes.text(x, y, text, **defaults | style)


def _wrap_caption(overlay: SurfaceOverlay) -> str:
    return textwrap.fill(overlay.caption, _CAPTION_CHARACTERS)


def _draw_panel(axes: Axes, views: ViewRow, overlay: SurfaceOverlay, row_height: int) -> None:
    """Draw the image, title and color bar. Data coordinates are pixels from the bottom left."""
    height, width = views.raster.coverage_mask.shape
    bottom, caption = (row_height - height) // 2, _wrap_caption(overlay)
    extent = (0, width, bottom, bottom + height)
    axes.imshow(_render_overlay(views.raster, overlay), interpolation="none", extent=extent)
    title_y = row_height + 34 + _LINE_HEIGHT * len(caption.splitlines())
    _draw_label(axes, 10, title_y, overlay.title, size=7.5, weight="bold", color=TEXT_COLOR)
    _draw_label(axes, 10, row_height + 16, caption, va="bottom")
    for x, letter in views.side_marks:
        _draw_label(axes, x, bottom + 14, letter, ha="center", weight="bold")
    _draw_color_bar(axes, overlay, width + 20, row_height / 2)


def _draw_color_bar(axes: Axes, overlay: SurfaceOverlay, x: float, y: float) -> None:
    """Draw a bar with the left edge `x` and the center `y`. A pointed end means clipped values."""
    colors, (low, high) = sample_colormap(overlay.colormap), overlay.limits
    gradient = colors[(255 * _compute_positions(overlay, np.linspace(high, low, 256))).astype(int)]
    extent = (x, x + 24, y - 75, y + 75)
    axes.imshow(gradient[:, None], interpolation="none", extent=extent, clip_on=False)
    ends = zip((-1, 1), gradient[[-1, 0]], _find_clipped_ends(overlay), strict=True)
    for sign, color, is_clipped in ends:
        if is_clipped:
            rows = y + sign * np.array([74, 93, 74])
            axes.fill([x, x + 12, x + 24], rows, color=color / 255, linewidth=0, clip_on=False)
    for offset, tick in zip((-70, 0, 70), np.linspace(low, high, 3), strict=True):
        _draw_label(axes, x + 32, y + offset, format_number(tick), size=6, color=TEXT_COLOR)
    for offset, label in zip((-112, 112), overlay.limit_labels, strict=True):
        _draw_label(axes, x, y + offset, label, size=6)
    unit = textwrap.fill(overlay.unit, _UNIT_CHARACTERS)
    unit_x = x + 60 + _CHARACTER_WIDTH * max(len(format_number(tick)) for tick in (low, high))
    _draw_label(axes, unit_x + 20 * unit.count("\n") + 10, y, unit, rotation=90, ha="center")


def _find_clipped_ends(overlay: SurfaceOverlay) -> tuple[bool, bool]:
    positions, tolerance = overlay.normalize_values(), _CLIPPING_TOLERANCE
    return bool((positions < -tolerance).any()), bool((positions > 1 + tolerance).any())


def _list_swatches(overlays: Sequence[SurfaceOverlay]) -> dict[str, np.ndarray | None]:
    """Return the legend's labels, each with its (m, 3) colors if it has a swatch."""
    swatches: dict[str, np.ndarray | None] = {}
    faded = [
        overlay
        for overlay in overlays
        if (mask := overlay.highlight_mask) is not None and np.isfinite(overlay.values[~mask]).any()
    ]
    if faded:
        labels = dict.fromkeys(overlay.describe_fading() for overlay in faded)
        swatches[f"faded: {' or '.join(labels)}"] = _fade_colors(sample_colormap(faded[0].colormap))
    if any(np.isnan(overlay.values).any() for overlay in overlays):
        swatches["masked or missing"] = np.array([MISSING_COLOR])
    if any(any(_find_clipped_ends(overlay)) for overlay in overlays):
        swatches["\N{BLACK UP-POINTING TRIANGLE} values beyond the limit are clipped"] = None
    return swatches


def _draw_swatches(axes: Axes, swatches: Mapping[str, np.ndarray | None], y: float) -> None:
    x = 10
    for label, colors in swatches.items():
        if colors is not None:
            pixels, extent = colors[None].astype(np.uint8), (x, x + 50, y - 11, y + 11)
            axes.imshow(pixels, interpolation="none", extent=extent, clip_on=False)
            x += 62
        _draw_label(axes, x, y, label)
        x += _CHARACTER_WIDTH * len(label) + 30


def _fade_colors(colors: np.ndarray) -> np.ndarray:
    return 247 + FADED_OPACITY * (colors.astype(np.float32) - 247)


def _compute_positions(overlay: SurfaceOverlay, values: np.ndarray) -> np.ndarray:
    """Return the colormap positions of `values`. A diverging colormap stays centered on 0."""
    low, high = overlay.limits
    values = values.clip(low, high)
    if overlay.colormap == DIVERGING_COLORMAP:
        low, high = -max(-low, high), max(-low, high)
    return (values - low) / (high - low or 1)


def _render_overlay(raster: Raster, overlay: SurfaceOverlay) -> np.ndarray:
    """Return the (height, width, 3) uint8 image."""
    colors = sample_colormap(overlay.colormap)
    faded_colors = _fade_colors(colors)
    lookup_table = np.vstack([colors, faded_colors, [MISSING_COLOR, (0, 0, 0)]], dtype=np.float32)
    missing_index, outline_index = -2, -1
    positions = _compute_positions(overlay, raster.sample_field(overlay.values))
    indices = (np.nan_to_num(positions) * 255 + 0.5).astype(np.int16)
    if overlay.highlight_mask is not None:
        is_highlighted = raster.sample_field(overlay.highlight_mask) > 0.5
        indices[~is_highlighted] += len(colors)
        if overlay.has_outline:
            indices[raster.find_boundary(is_highlighted)] = outline_index
    indices[np.isnan(positions)] = missing_index
    return raster.shade_pixels(lookup_table.take(indices, 0))
