"""Color-mapped scalar fields, for both the static views and the interactive viewer."""

from dataclasses import dataclass, replace

import numpy as np
lazy import matplotlib

from torchfos.mesh.atlas import Atlas
from torchfos.report.figures import DIVERGING_COLORMAP
from torchfos.results.surface_maps import TRAJECTORY_EXTENT_SD, BlockTrajectory, OrientedSurface

FADED_OPACITY = 0.35
MISSING_COLOR = (125, 125, 125)


@dataclass(frozen=True, eq=False)
class SurfaceOverlay:
    """(s,) `values`, NaN where missing, with the `limits` and `limit_labels` of their `colormap`.

    Vertices outside the (s,) `highlight_mask` are faded; with `has_outline`, static views also draw
    its boundary. `slope` is the (s,) change of the values per step of the block's slider.

    Attributes
    ----------
    unit : str
        The unit of `values`, such as "mm"; empty if they have none or it is unknown.
    p_values : (s,) array or None
        Shown under the pointer, with the name `p_value_label`.
    atlas : Atlas or None
        Names the region under the pointer. One overlay's atlas serves its whole scene.
    faded_label : str
        What the legend says of faded vertices. By default: "not significant" with `has_outline`,
        and otherwise "unstable".
    """

    title: str
    caption: str
    values: np.ndarray
    limits: tuple[float, float]
    colormap: str = "Oranges"
    limit_labels: tuple[str, str] = ("", "")
    highlight_mask: np.ndarray | None = None
    has_outline: bool = False
    slope: np.ndarray | None = None
    unit: str = ""
    p_values: np.ndarray | None = None
    p_value_label: str = "corrected p"
    atlas: Atlas | None = None
    faded_label: str = ""

    def describe_fading(self) -> str:
        return self.faded_label or ("not significant" if self.has_outline else "unstable")

    def normalize_values(self) -> np.ndarray:
        """Return the (s,) colormap positions: 0 and 1 at the limits."""
        low, high = self.limits
        return (self.values - low) / (high - low or 1)

    def compute_salience(self) -> np.ndarray:
        """Return the (s,) size of the effect, from 0 to 1, for `rank_cameras`."""
        low, high = self.limits
        if self.slope is not None:
            sizes = abs(self.slope) / compute_color_limit(self.slope)
        elif low < 0 < high:
            sizes = abs(self.values) / max(-low, high)
        else:
            sizes = self.normalize_values()
        sizes, mask = np.nan_to_num(sizes).clip(0, 1), self.highlight_mask
        return sizes * mask if mask is not None and (sizes * mask).any() else sizes


def sample_colormap(name: str) -> np.ndarray:
    """Return the (256, 3) uint8 lookup table of a matplotlib colormap."""
    return matplotlib.colormaps[name](np.linspace(0, 1, 256), bytes=True)[:, :3]


def compute_color_limit(values: np.ndarray) -> float:
    """Return a rounded, positive bound on the absolute `values` that ignores outliers."""
    return float(f"{np.nanpercentile(np.abs(values), 99.8):.2g}") or 1.0


def build_signed_overlay(
    surface: OrientedSurface, title: str, caption: str, field: np.ndarray, unit: str = ""
) -> SurfaceOverlay:
    """Map an (s,) `field`, or the outward component of an (s, 3) one, to a diverging colormap."""
    limit = compute_color_limit(values := surface.project_on_normals(field))
    labels = ("inward", "outward") if field.ndim == 2 else ("lower", "higher")
    limits = (-limit, limit)
    return SurfaceOverlay(title, caption, values, limits, DIVERGING_COLORMAP, labels, unit=unit)


def build_trajectory_overlays(
    surface: OrientedSurface, block: BlockTrajectory, unit: str = ""
) -> list[SurfaceOverlay]:
    """Return the overlays that follow the block's slider: the change and, for a map, the values."""
    title, caption = "Change along the slider", "from the cohort's mean"
    step = build_signed_overlay(surface, title, caption, block.direction, unit)
    slope, limit = step.values, TRAJECTORY_EXTENT_SD * step.limits[1]
    change = replace(step, values=0 * slope, limits=(-limit, limit), slope=slope)
    if block.mean is None:
        return [change]
    offset, caption = TRAJECTORY_EXTENT_SD * slope, "the cohort's mean, moved by the slider"
    limits = tuple(np.nanpercentile([block.mean - offset, block.mean + offset], (1, 99)))
    values = SurfaceOverlay("Values", caption, block.mean, limits, "viridis", slope=slope)
    return [change, replace(values, unit=unit)]
