"""The figure of one DIVAS direction: its scores, and each member block's loadings."""

from dataclasses import dataclass
from itertools import combinations

import numpy as np
lazy import pandas as pd
lazy from matplotlib.axes import Axes
lazy from matplotlib.collections import LineCollection
lazy from matplotlib.colors import to_rgba_array
lazy from matplotlib.figure import Figure
lazy from matplotlib.patches import Patch

from torchfos.report.figures import (
    DIVERGING_COLORMAP,
    MUTED_COLOR,
    NEGATIVE_COLOR,
    PALETTE,
    POSITIVE_COLOR,
    create_figure,
    use_report_style,
)
from torchfos.results.divas_result import DivasResult, parse_members

MAX_BARS = 25
MAX_EDGES = 200


@dataclass(frozen=True)
class TraitLoadings:
    """One block's (p,) loadings on a direction. `is_significant` is None for an untested block."""

    block: str
    values: np.ndarray
    is_significant: np.ndarray | None
    traits: pd.DataFrame

    def rank_traits(self, max_count: int, mask: np.ndarray | None = None) -> np.ndarray:
        """Return up to `max_count` indices of traits in `mask`, by decreasing absolute loading."""
        order = np.argsort(-abs(self.values), stable=True)
        return (order if mask is None else order[mask[order]])[:max_count]

    def format_title(self) -> str:
        if self.is_significant is None:
            return f"{self.block}: not tested"
        return f"{self.block}: {self.is_significant.sum():,} of {len(self.values):,} significant"


def get_trait_loadings(result: DivasResult, block: str, direction: str) -> TraitLoadings:
    """Return the loadings of a `block` that is in `result.fit.loadings` on one `direction`."""
    table, significant_traits = result.fit.loadings[block], result.find_significant_traits(block)
    return TraitLoadings(
        block,
        table[direction].to_numpy(),
        None if significant_traits is None else significant_traits[direction].to_numpy(),
        table.iloc[:, :1].join(result.annotations.traits.get(block, pd.DataFrame())),
    )


@use_report_style()
def plot_combined_matrix(result: DivasResult, direction: str) -> Figure | None:
    """Plot two connectivity blocks' loadings in the triangles of one matrix, as in Figure 3.

    Returns None unless two members of `direction` have the same regions.
    """
    regions = result.annotations.regions
    members = [block for block in parse_members(direction) if block in regions]
    for pair in combinations(members, 2):
        if regions[pair[0]]["region"].equals(regions[pair[1]]["region"]):
            upper, lower = (get_trait_loadings(result, block, direction) for block in pair)
            figure = create_figure(6, 5.2)
            _plot_matrix(figure.subplots(), upper, regions[pair[0]], lower)
            return figure
    return None


@use_report_style()
def plot_direction(result: DivasResult, direction: str) -> Figure:
    """Plot bars for each table, a matrix and a circle for connectivity, and a score histogram."""
    members = [block for block in parse_members(direction) if block in result.fit.loadings]
    panel_count = 1 + sum(2 if block in result.annotations.regions else 1 for block in members)
    has_matrix = bool(result.annotations.regions.keys() & members)
    max_columns = 2 if panel_count == 4 or (panel_count > 3 and has_matrix) else 3
    row_count, column_count = -(-panel_count // max_columns), min(panel_count, max_columns)
    size = 10 * column_count / max_columns, (3.7 if max_columns == 3 else 4.2) * row_count
    figure = create_figure(*size) if members else create_figure(6, 2)
    panels = (figure.add_subplot(row_count, column_count, 1 + i) for i in range(panel_count))
    # Connectivity blocks come first, which keeps their two panels in one row.
    for block in sorted(members, key=lambda block: block not in result.annotations.regions):
        loadings = get_trait_loadings(result, block, direction)
        if block in result.annotations.regions:
            _plot_matrix(next(panels), loadings, result.annotations.regions[block])
            _plot_circle(next(panels), loadings, result.annotations.regions[block])
        else:
            _plot_bars(next(panels), loadings)
    _plot_histogram(
        next(panels), result.fit.scores[direction].to_numpy(), result.annotations.labels
    )
    return figure


def _plot_histogram(axes: Axes, scores: np.ndarray, labels: list[str] | None) -> None:
    edges = np.histogram_bin_edges(scores, min(30, max(8, len(scores) // 8)))
    classes = pd.Series(labels or [""] * len(scores))
    names = classes.value_counts().index
    if len(names) > len(PALETTE):
        classes = classes.where(classes.isin(names[: len(PALETTE) - 1]), "other")
    baseline, legend = np.zeros(len(edges) - 1), {}
    for color, (name, class_scores) in zip(
        PALETTE, pd.Series(scores).groupby(classes), strict=False
    ):
        totals = baseline + np.histogram(class_scores, edges)[0]
        fill = color if labels else MUTED_COLOR
        legend[abbreviate_label(name)] = axes.stairs(
            totals, edges, baseline=baseline, fill=True, color=fill
        )
        baseline = totals
    if labels:
        axes.legend(legend.values(), legend.keys(), fontsize=8, handlelength=1)
    axes.set(
        title="Scores", ylabel="subjects", ylim=(0, baseline.max() * (1.3 if labels else 1.05))
    )
    axes.locator_params(axis="x", nbins=4)
    axes.locator_params(axis="y", nbins=5, integer=True)


def _plot_bars(axes: Axes, loadings: TraitLoadings) -> None:
    indices = loadings.rank_traits(MAX_BARS)
    indices = indices[np.argsort(-loadings.values[indices])]
    values = loadings.values[indices]
    colors = np.where(values > 0, POSITIVE_COLOR, NEGATIVE_COLOR)
    if "group" in loadings.traits:
        codes, groups = pd.factorize(loadings.traits["group"])
        indices = indices[np.argsort(codes[indices], stable=True)]
        values, colors = loadings.values[indices], np.take(PALETTE, codes[indices], mode="wrap")
        used_codes = np.unique(codes[indices])
        patches = [Patch(color=color) for color in np.take(PALETTE, used_codes, mode="wrap")]
        names, anchor = map(abbreviate_label, groups[used_codes]), (0.5, -0.14)
        axes.legend(patches, names, loc="upper center", bbox_to_anchor=anchor, ncols=2, fontsize=7)
    opacity = (
        np.ones(len(indices))
        if loadings.is_significant is None
        else loadings.is_significant[indices]
    )
    axes.barh(range(len(indices)), values, color=to_rgba_array(colors, 0.25 + 0.75 * opacity))
    axes.axvline(0, color="black", lw=0.6)
    # Plain text is drawn several times faster than ticks.
    for row, name in enumerate(loadings.traits["trait"].iloc[indices]):
        transform = axes.get_yaxis_transform()
        axes.text(
            -0.02,
            row,
            abbreviate_label(name),
            transform=transform,
            ha="right",
            va="center",
            size=7,
        )
    axes.set(yticks=[], ylim=(max(len(indices), 8) - 0.4, -0.6), xlabel="loading")
    axes.set_title(loadings.format_title(), loc="right")
    axes.spines["left"].set_visible(False)
    axes.locator_params(axis="x", nbins=3)


def _sort_regions(regions: pd.DataFrame) -> tuple[np.ndarray, list[str], np.ndarray]:
    """Return each region's position in group order, the group names, and their boundaries."""
    codes, groups = pd.factorize(regions["group"])
    positions = np.argsort(np.argsort(codes, stable=True))
    return (
        positions,
        [abbreviate_label(group) for group in groups],
        np.cumsum([0, *np.bincount(codes)]),
    )


def _plot_matrix(
    axes: Axes, loadings: TraitLoadings, regions: pd.DataFrame, lower: TraitLoadings | None = None
) -> None:
    """Plot `loadings` as a matrix. With a `lower` triangle, each block is scaled to its maximum."""
    positions, groups, bounds = _sort_regions(regions)
    size, title = len(regions), f"{loadings.block}: loadings"
    matrix = np.full((size, size), np.nan)
    for triangle, order in ((loadings, 1), (lower or loadings, -1)):
        indices = np.sort(positions[triangle.traits[["row", "column"]].to_numpy().T], 0)[::order]
        matrix[*indices] = triangle.values / (abs(triangle.values).max() if lower else 1)
    if lower:
        title = f"{loadings.block} (upper) and {lower.block} (lower): relative loadings"
    limit = np.nanmax(abs(matrix))
    image = axes.imshow(
        matrix,
        DIVERGING_COLORMAP,
        vmin=-limit,
        vmax=limit,
        extent=(0, size, size, 0),
        interpolation="none",
    )
    axes.figure.colorbar(image, cax=axes.inset_axes((1.03, 0.15, 0.04, 0.7)))
    if groups != [""]:
        axes.hlines(bounds[1:-1], 0, size, color="black", lw=0.4)
        axes.vlines(bounds[1:-1], 0, size, color="black", lw=0.4)
        centers = (bounds[:-1] + bounds[1:]) / 2
        axes.set_xticks(centers, groups, size=7, rotation=90)
        axes.set_yticks(centers, groups, size=7)
    axes.set(title=title, facecolor="#eeeeee")
    axes.spines[:].set_visible(True)


def _plot_circle(axes: Axes, loadings: TraitLoadings, regions: pd.DataFrame) -> None:
    """Plot the regions on a circle, with the largest significant connections as edges."""
    positions, groups, bounds = _sort_regions(regions)
    codes = np.searchsorted(bounds, positions, "right") - 1
    slot_count = len(regions) + len(groups)  # with a gap after each group
    points = 1j * np.exp(-2j * np.pi * (positions + codes + 1) / slot_count)
    edges = loadings.rank_traits(MAX_EDGES, loadings.is_significant)[::-1]
    first, second = (points[loadings.traits[end].iloc[edges], None] for end in ("row", "column"))
    t = np.linspace(0, 1, 16)
    curves = (1 - t) ** 2 * first + 2 * t * (1 - t) * (first + second) / 5 + t**2 * second
    values = loadings.values[edges]
    lines = LineCollection(
        list(np.stack([curves.real, curves.imag], -1)),
        colors=np.where(values > 0, POSITIVE_COLOR, NEGATIVE_COLOR),
        linewidths=0.2 + 1.3 * abs(values) / abs(loadings.values).max(),
        alpha=0.6,
    )
    axes.add_collection(lines)
    axes.scatter(points.real, points.imag, 12, np.take(PALETTE, codes, mode="wrap"), zorder=3)
    if groups != [""]:
        labels = [(name, points[codes == code]) for code, name in enumerate(groups)]
    else:
        stride = -(-len(regions) // 40)
        labels = [
            (abbreviate_label(regions["region"][index]), points[[index]])
            for index in range(0, len(regions), stride)
        ]
    for name, label_points in labels:
        anchor = 1.07 * label_points[len(label_points) // 2]
        horizontal = "center" if abs(anchor.real) < 0.15 else "left" if anchor.real > 0 else "right"
        axes.text(anchor.real, 1.02 * anchor.imag, name, size=7, ha=horizontal, va="center")
    axes.set(xlim=(-1.3, 1.3), ylim=(-1.2, 1.2), aspect=1, title=loadings.format_title())
    axes.set_axis_off()


def abbreviate_label(name: object, max_length: int = 30) -> str:
    """Return `name` on one line, abbreviated in the middle to `max_length` characters."""
    text = " ".join("".join(c if c.isprintable() else " " for c in str(name)).split())
    return text if len(text) <= max_length else f"{text[: max_length - 12]}…{text[-11:]}"
