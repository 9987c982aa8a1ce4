"""The data that `templates/viewer.js` renders in the browser."""

import base64
import html
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from torchfos.report.html import render_page
from torchfos.report.rendering.cameras import (
    build_standard_cameras,
    find_right_direction,
    rank_cameras,
)
from torchfos.report.rendering.overlays import (
    FADED_OPACITY,
    MISSING_COLOR,
    SurfaceOverlay,
    sample_colormap,
)
from torchfos.results.surface_maps import SIGNIFICANCE_LEVEL, TRAJECTORY_EXTENT_SD, OrientedSurface

type Scene = dict[str, Any]


@dataclass(frozen=True, repr=False)
class InteractivePlot:
    """A rotatable surface with sliders. A notebook displays it; elsewhere, use `save`."""

    page: str

    def save(self, path: Path | str) -> None:
        """Write a self-contained HTML file."""
        Path(path).write_text(self.page, "utf-8")

    def __repr__(self) -> str:
        return "<InteractivePlot: display it in a notebook, or save it as HTML>"

    def _repr_html_(self) -> str:
        # The iframe isolates the page's styles and scripts from the notebook's.
        style = "width: 100%; height: 900px; border: 0"
        return f'<iframe srcdoc="{html.escape(self.page)}" style="{style}"></iframe>'


def plot_scene(scene: Scene, title: str) -> InteractivePlot:
    return InteractivePlot(render_page("plot.html", scene=scene, title=title))


def build_scene(
    surface: OrientedSurface,
    overlays: Mapping[str, Sequence[SurfaceOverlay]],
    endpoints: Mapping[str, np.ndarray | None] | None = None,
    slider_labels: Sequence[str] = ("negative", "positive"),
    initial_block: str | None = None,
    *,
    slider_per_block: bool = False,
) -> Scene:
    """Return the viewer's JSON, with arrays in base64, for each block's `overlays`.

    The shape slider moves the surface between the (2, s, 3) `endpoints` of the one block that has
    them. The maps slider drives all other overlays that have a `slope`. With
    `slider_per_block`, each block has a slider of its own, and their displacements add up.
    """
    cameras, blocks, sliders = build_standard_cameras(surface), list[Any](), dict[str, Any]()
    array_indices: dict[str, int] = {}  # Overlays share p-values, masks and slopes.

    def add_array(array: np.ndarray | None, dtype: str = "<f4") -> int | None:
        if array is None:
            return None
        return array_indices.setdefault(encode_array(array, dtype), len(array_indices))

    def encode_overlay(overlay: SurfaceOverlay) -> dict[str, Any]:
        mask = overlay.highlight_mask
        return {
            "title": overlay.title,
            "caption": overlay.caption,
            "unit": overlay.unit,
            "colormap": overlay.colormap,
            "limits": list(map(float, overlay.limits)),
            "limitLabels": overlay.limit_labels,
            "values": add_array(overlay.values + 0.0),  # Without negative zeros, zeros are equal.
            "slope": add_array(overlay.slope),
            "pValues": add_array(overlay.p_values),
            "pValueLabel": overlay.p_value_label,
            "highlightMask": None if mask is None else add_array(np.packbits(mask), "u1"),
            "fadedLabel": overlay.describe_fading(),
            "camera": rank_cameras(surface, cameras, overlay.compute_salience())[0],
        }

    mean_vertices = add_array(surface.vertices)
    for name, block_overlays in overlays.items():
        slider = "maps" if any(overlay.slope is not None for overlay in block_overlays) else None
        if (vertices := (endpoints or {}).get(name)) is not None:
            slider = "shape"
        if slider:
            slider, label = (
                (f"slider-{len(blocks)}", name) if slider_per_block else (slider, slider.title())
            )
            sliders[slider] = {"id": slider, "label": label, "endpoints": add_array(vertices)}
        encoded = list(map(encode_overlay, block_overlays))
        blocks.append({"name": name, "slider": slider, "overlays": encoded})
    all_overlays = [overlay for group in overlays.values() for overlay in group]
    atlas = next((overlay.atlas for overlay in all_overlays if overlay.atlas), None)
    part_starts = accumulate(surface.mesh.parts.values(), initial=0)
    return {
        **describe_view(surface, {overlay.colormap for overlay in all_overlays}),
        "sliderLabels": slider_labels,
        "sliderExtent": TRAJECTORY_EXTENT_SD,
        "significanceLevel": SIGNIFICANCE_LEVEL,
        "vertices": mean_vertices,
        "faces": encode_faces(surface.faces, len(surface.vertices)),
        "partStarts": list(zip(surface.mesh.parts, part_starts, strict=False)),
        "regions": add_array(atlas.regions.numpy(), "<i4") if atlas else None,
        "regionNames": atlas.names if atlas else [],
        "sliders": list(sliders.values()),
        "initialBlock": list(overlays).index(initial_block) if initial_block else 0,
        "blocks": blocks,
        "arrays": list(array_indices),
    }


def describe_view(
    surface: OrientedSurface, colormaps: Iterable[str], vertex_indices: np.ndarray | None = None
) -> Scene:
    """Return the JSON of a `SurfaceView` of `surface`, or of its `vertex_indices` alone."""
    cameras, right_direction = build_standard_cameras(surface), find_right_direction(surface)
    components = surface.components[slice(None) if vertex_indices is None else vertex_indices]
    return {
        "fadedOpacity": FADED_OPACITY,
        "missingColor": MISSING_COLOR,
        "components": encode_array(components, "<u2"),
        "componentNames": surface.component_names,
        "rightDirection": None if right_direction is None else right_direction.tolist(),
        "cameras": [vars(camera) | {"rotation": camera.rotation.tolist()} for camera in cameras],
        "colormaps": {name: encode_array(sample_colormap(name), "u1") for name in colormaps},
    }


def encode_faces(faces: np.ndarray, vertex_count: int) -> str:
    """Return the argument of `decodeFaces` in `surface_view.js`."""
    return encode_array(faces, "<u4" if vertex_count > 2**16 else "<u2")


def encode_array(array: np.ndarray, dtype: str) -> str:
    """Return the bytes of `array` as `dtype`, in base64."""
    return base64.b64encode(array.astype(dtype).tobytes()).decode()
