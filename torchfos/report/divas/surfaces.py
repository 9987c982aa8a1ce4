"""The loadings of a DIVAS direction on surfaces, as static views and interactive viewers."""

from collections.abc import Mapping
from dataclasses import replace

lazy from matplotlib.figure import Figure

from torchfos.base.units import get_unit
from torchfos.report.rendering.interactive_viewer import build_scene, plot_scene
from torchfos.report.rendering.overlays import build_signed_overlay, build_trajectory_overlays
from torchfos.report.rendering.static_views import SurfacePlotter
from torchfos.results.divas_result import SurfaceLoadings

# Each viewer embeds its own mesh, and browsers allow a page 16 WebGL contexts.
MAX_VIEWERS, MAX_VIEWER_VERTICES = 8, 140_000


class SurfaceRenderer:
    """Renders the directions of `blocks`, highlighting the vertices significant at `alpha`."""

    def __init__(
        self, blocks: Mapping[str, SurfaceLoadings], alpha: float, units: Mapping[str, str]
    ) -> None:
        self._blocks, self._alpha, self._units = blocks, alpha, units
        surfaces = {block.surface for block in blocks.values() if block.loadings}
        self._plotters = {surface: SurfacePlotter(surface) for surface in surfaces}
        self._viewer_count = self._vertex_count = 0

    def plot_views(self, direction: str) -> dict[str, Figure]:
        """Return, by member block, the standard views of its loadings on `direction`."""
        figures = {}
        for name, block in self._get_members(direction).items():
            is_significant = block.p_values[direction] <= self._alpha
            caption = (
                "change per standard deviation of the score; "
                f"{is_significant.sum():,} vertices are significant, and the others are faded"
            )
            field, unit = block.loadings[direction], get_unit(self._units, name)
            overlay = build_signed_overlay(block.surface, "Loadings", caption, field, unit)
            overlay = replace(overlay, highlight_mask=is_significant, has_outline=True)
            figures[name] = self._plotters[block.surface].plot_overlays(name, [overlay])
        return figures

    def render_viewers(self, direction: str) -> list[str]:
        """Return an HTML page for each surface of `direction`, up to the report's size limits."""
        members, pages = self._get_members(direction), []
        for surface in dict.fromkeys(block.surface for block in members.values()):
            self._viewer_count += 1
            self._vertex_count += len(surface.vertices)
            is_full = self._viewer_count > MAX_VIEWERS or self._vertex_count > MAX_VIEWER_VERTICES
            if is_full and self._viewer_count > 1:
                break
            trajectories = {
                name: block.build_trajectory(direction)
                for name, block in members.items()
                if block.surface is surface
            }
            overlays = {
                name: build_trajectory_overlays(surface, x, get_unit(self._units, name))
                for name, x in trajectories.items()
            }
            endpoints = {name: trajectory.endpoints for name, trajectory in trajectories.items()}
            scene = build_scene(surface, overlays, endpoints, ("low score", "high score"))
            pages.append(plot_scene(scene, direction).page)
        return pages

    def _get_members(self, direction: str) -> dict[str, SurfaceLoadings]:
        return {name: block for name, block in self._blocks.items() if direction in block.loadings}
