"""The surface overlays of a fit."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from torchfos.base.units import get_unit
from torchfos.mesh.atlas import Atlas
from torchfos.report.rendering.interactive_viewer import Scene, build_scene
from torchfos.report.rendering.overlays import (
    SurfaceOverlay,
    build_signed_overlay,
    build_trajectory_overlays,
    compute_color_limit,
)
from torchfos.results.fit_result import FitMetrics
from torchfos.results.surface_maps import (
    SIGNIFICANCE_LEVEL,
    BlockMaps,
    BlockTrajectory,
    OrientedSurface,
)

#: A sign is stable if at least this fraction of the bootstrap resamples keep it.
STABILITY_THRESHOLD = 0.95


def build_fit_scene(
    surface: OrientedSurface,
    blocks: Mapping[str, BlockTrajectory],
    metrics: FitMetrics,
    units: Mapping[str, str],
    atlas: Atlas | None = None,
    difference_units: Mapping[str, str] | None = None,
    axis_ends: Sequence[tuple[str, str]] = (),
) -> Scene:
    """Build the viewer's scene for a fit's `BlockMaps`, or for a saved model's trajectories.

    `axis_ends` are those of `FitResult.list_axis_ends`.
    """
    overlays, endpoints = {}, {}
    for name, block in blocks.items():
        unit, has_weights = get_unit(units, name), _has_weights(block, metrics)
        difference_unit = difference_units[name] if difference_units else unit
        group = build_effect_overlays(surface, block, metrics, unit, difference_unit, axis_ends)
        if has_weights:
            endpoints[name] = block.endpoints
            position = len(group) if isinstance(block, BlockMaps) else 0
            group[position:position] = build_trajectory_overlays(surface, block, unit)
        if isinstance(block, BlockMaps):
            group += _build_diagnostic_overlays(block, metrics, difference_unit)
        overlays[name] = [replace(overlay, atlas=atlas) for overlay in group]
    slider_labels = ["more like " * metrics.is_binary + name for name in metrics.direction_names]
    if axis_ends:
        slider_labels = [f"towards {name} on axis 1" for name in axis_ends[0]]
    elif len(metrics.class_labels) > 2:
        slider_labels = ["negative on the axis", "positive on the axis"]
    return build_scene(surface, overlays, endpoints, slider_labels, metrics.ranked_block_names[0])


def _has_weights(block: BlockTrajectory, metrics: FitMetrics) -> bool:
    """The weights of a model at chance are noise, so a report draws only its tested map."""
    return metrics.is_significant or not isinstance(block, BlockMaps)


def build_effect_overlays(
    surface: OrientedSurface,
    block: BlockTrajectory,
    metrics: FitMetrics,
    unit: str,
    difference_unit: str | None = None,
    axis_ends: Sequence[tuple[str, str]] = (),
    axis_count: int | None = None,
) -> list[SurfaceOverlay]:
    """Return the tested map, patterns and weights; a bare trajectory has only the last.

    Of the discriminant axes of more than two classes, only the first `axis_count` are included.
    """
    weight_caption = "scaled to one SD of this block's score"
    weight_title = "Regression weights" if metrics.target_name else "Discriminant weights"

    def describe_direction(axis: int) -> str:
        if axis_ends:
            return "from {} towards {}".format(*axis_ends[axis])
        return f"towards {metrics.direction_names[1]}"

    if not isinstance(block, BlockMaps):
        caption = f"{weight_caption}, {describe_direction(0)}"
        return [build_signed_overlay(surface, weight_title, caption, block.direction, unit)]
    overlays = _build_difference_overlays(surface, block, metrics, difference_unit or unit)
    if not _has_weights(block, metrics):
        return overlays

    def add_overlays(
        title: str, caption: str, fields: np.ndarray, stability: np.ndarray | None = None
    ) -> None:
        titles = _list_projection_titles(title, block, metrics.class_names)
        for index, field in enumerate(fields[:axis_count]):
            label = titles[index] if len(fields) > 1 else title
            text = f"{caption}, {describe_direction(index)}"
            overlays.append(build_signed_overlay(surface, label, text, field, unit))
            if stability is not None:
                overlays[-1] = _fade_unstable_vertices(overlays[-1], stability[index])

    caption = "the change per SD of the score"
    add_overlays("Haufe pattern", caption, block.pattern, block.pattern_stability)
    directions, stability = [axis.direction for axis in block.axes], block.direction_stability
    if stability is not None and not block.axes:
        stability = stability.min(0, keepdims=True)
    add_overlays(weight_title, weight_caption, np.array(directions or [block.direction]), stability)
    if block.single_block_directions is not None:
        scope = ", without size" * block.is_shape
        caption = f"of a model of this block alone{scope}, scaled as the joint model's"
        add_overlays("Weights alone", caption, block.single_block_directions)
    return overlays


def _build_difference_overlays(
    surface: OrientedSurface, block: BlockMaps, metrics: FitMetrics, unit: str
) -> list[SurfaceOverlay]:
    """Return the tested map and, for more than two classes, each one minus the first."""
    if (mask := block.significant_mask) is None or not metrics.is_tested:
        test, mask = "not tested", None
    elif mask.any():
        test = f"full color where corrected p < {SIGNIFICANCE_LEVEL}"
    else:
        test = f"no vertex has a corrected p < {SIGNIFICANCE_LEVEL}"
    names, overlays = metrics.class_names, []
    if block.class_differences is not None:
        caption, limits = (
            f"between two class means; {test}",
            (0, compute_color_limit(block.difference)),
        )
        tested = SurfaceOverlay("Largest difference", caption, block.difference, limits, unit=unit)
        overlays = [
            build_signed_overlay(
                surface, f"{name} minus {names[0]}", "not tested on its own", field, unit
            )
            for name, field in zip(names[1:], block.class_differences, strict=True)
        ]
    else:
        title, caption = "Slope", f"the change with {metrics.target_name}"
        if metrics.is_binary:
            title, caption = "Group difference", f"{names[1]} minus {names[0]}"
        tested = build_signed_overlay(surface, title, f"{caption}; {test}", block.difference, unit)
    return [
        replace(tested, highlight_mask=mask, has_outline=True, p_values=block.p_value),
        *overlays,
    ]


def _build_diagnostic_overlays(
    block: BlockMaps, metrics: FitMetrics, unit: str
) -> list[SurfaceOverlay]:
    """Return the p-values and stabilities, which `build_effect_overlays` shows only as masks."""
    overlays = []
    if block.difference.ndim == 2:
        title, caption = "Length of the difference", "in any direction, also along the surface"
        norms = np.linalg.norm(block.difference, axis=1)
        limits = (0, compute_color_limit(norms))
        overlays.append(
            SurfaceOverlay(title, caption, norms, limits, unit=unit, p_values=block.p_value)
        )
    if block.p_value is not None:
        overlays.append(build_p_value_overlay("Corrected p", block.p_value))
    caption = "the fraction of bootstrap resamples that keep its sign"
    stabilities = {"pattern": block.pattern_stability, "weights": block.direction_stability}
    for name, stability in stabilities.items():
        if stability is not None and _has_weights(block, metrics):
            titles = _list_projection_titles(f"Stability of the {name}", block, metrics.class_names)
            overlays += [
                SurfaceOverlay(title, caption, fractions, (0.5, 1), "Purples")
                for title, fractions in zip(titles, stability, strict=True)
            ]
    return overlays


def build_p_value_overlay(
    title: str, p_values: np.ndarray, label: str = "corrected p"
) -> SurfaceOverlay:
    """Map (s,) `p_values` on a logarithmic scale; the pointer shows them as `label`."""
    caption = "\N{MINUS SIGN}log10: 1.3 is 0.05, and 3 is 0.001"
    values = -np.log10(p_values)
    return SurfaceOverlay(title, caption, values, (0, 3), p_values=p_values, p_value_label=label)


def _list_projection_titles(title: str, block: BlockMaps, class_names: Sequence[str]) -> list[str]:
    if block.axes:
        return [f"{title} (axis {index + 1})" for index in range(len(block.axes))]
    is_quadratic = len(block.pattern) > 1
    return [f"{title} ({name} regression)" for name in class_names] if is_quadratic else [title]


def _fade_unstable_vertices(overlay: SurfaceOverlay, stability: np.ndarray) -> SurfaceOverlay:
    caption = f"{overlay.caption}; faded where unstable"
    return replace(overlay, caption=caption, highlight_mask=stability >= STABILITY_THRESHOLD)
