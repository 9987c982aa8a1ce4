"""Figures of a whole DIVAS fit: its ranks, variance fractions and angles."""

from itertools import combinations

import numpy as np
lazy from matplotlib.figure import Figure

from torchfos.report.figures import MUTED_COLOR, PALETTE, create_figure, use_report_style
from torchfos.results.divas_result import (
    MAX_PLOTTED_COLLECTIONS,
    DivasFit,
    DivasResult,
    parse_members,
)


@use_report_style()
def plot_rank_grid(result: DivasResult) -> Figure:
    """Plot each collection's rank in the rows of its members, as in Ackerman et al. 2025.

    Collections of rank 0 are gray, and are omitted for more than five blocks.
    """
    names, table = list(result.fit.blocks["block"]), result.fit.ranks
    ranks = dict(zip(table["blocks"], table["rank"], strict=True))
    collections = list(ranks)[: 2 * MAX_PLOTTED_COLLECTIONS]
    if 2 ** len(names) - 1 <= MAX_PLOTTED_COLLECTIONS:
        sizes = range(len(names), 0, -1)
        collections = ["+".join(members) for size in sizes for members in combinations(names, size)]
    figure = create_figure(min(10, 2 + 0.7 * len(collections)), 0.5 + 0.42 * len(names))
    axes, chance_collections = figure.subplots(), result.list_chance_collections()
    columns_by_size: dict[int, list[int]] = {}
    for column, collection in enumerate(collections):
        rows, rank = list(map(names.index, parse_members(collection))), ranks.get(collection, 0)
        columns_by_size.setdefault(len(rows), []).append(column)
        color = PALETTE[(len(rows) - 1) % 7] if rank else MUTED_COLOR
        is_chance = collection in chance_collections
        opacity = 0.55 if rank and not is_chance else 0.2
        axes.barh(rows, 0.9, 0.9, column - 0.45, color=color, alpha=opacity)
        for row in rows:
            label = f"({rank})" if is_chance else str(rank)
            axes.text(column, row, label, ha="center", va="center", size=8)
    for columns in list(columns_by_size.values())[1:]:
        axes.axvline(columns[0] - 0.5, color="black", lw=0.6)
    labels = [f"{size}-way" if size > 1 else "individual" for size in columns_by_size]
    axes.set_xticks([np.mean(columns) for columns in columns_by_size.values()], labels)
    axes.set_yticks(range(len(names)), names)
    axes.set(xlim=(-0.5, len(collections) - 0.5), ylim=(len(names) - 0.5, -0.5))
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    return figure


@use_report_style()
def plot_variance_fractions(fit: DivasFit) -> Figure:
    """Plot one bar per block, split by collection; individual variation is gray."""
    names = list(fit.blocks["block"])
    figure = create_figure(10, 0.6 + 0.55 * len(names))
    axes = figure.subplots()
    indices = {blocks: index for index, blocks in enumerate(fit.ranks["blocks"])}
    for row, name in enumerate(names):
        block_rows = fit.variance_fractions[fit.variance_fractions["block"] == name]
        widths = 100 * block_rows["share"].to_numpy()
        colors = [PALETTE[indices[c] % 7] if "+" in c else "#c9ced4" for c in block_rows["blocks"]]
        starts = widths.cumsum() - widths
        axes.barh(row, widths, left=starts, color=colors, edgecolor="white", alpha=0.6)
        for blocks, start, width in zip(block_rows["blocks"], starts, widths, strict=True):
            label = blocks if "+" in blocks else "individual"
            if width > 0.75 * len(label) + 1:
                axes.text(start + width / 2, row, label, ha="center", va="center", size=8)
    axes.set_yticks(range(len(names)), names)
    axes.set(xlim=(0, 100), ylim=(len(names) - 0.5, -0.5), xlabel="fraction of the signal (%)")
    return figure


@use_report_style()
def plot_angles(fit: DivasFit, side: str) -> Figure:
    """Plot the `score` or `loading` angles to each block's signal, and the ENC or the ECT."""
    collections = list(fit.ranks["blocks"])
    table = fit.diagnostics.merge(fit.ranks.assign(position=range(len(collections))), on="blocks")
    table["x"] = table["position"] + 0.1 + 0.8 * (table["direction"] - 0.5) / table["rank"]
    figure = create_figure(10, 2.2 + 1.05 * len(fit.blocks))
    *block_axes, count_axes = figure.subplots(len(fit.blocks) + 1, squeeze=False)[:, 0]
    for index, (axes, block) in enumerate(
        zip(block_axes, fit.blocks.to_dict("records"), strict=True)
    ):
        block_rows, color = table[table["block"] == block["block"]], PALETTE[index % len(PALETTE)]
        member_positions = [
            position
            for position, name in enumerate(collections)
            if block["block"] in parse_members(name)
        ]
        axes.broken_barh(
            [(position, 1) for position in member_positions],
            (-5, 100),
            color=color,
            alpha=0.12,
            lw=0,
        )
        if block["filtered_rank"]:
            axes.axhline(block[f"{side}_bound"], color="black", lw=0.8, ls="--")
            axes.axhline(block[f"{side}_random_bound"], color="black", lw=0.8, ls="-.")
            axes.plot(
                block_rows["x"], block_rows[f"{side}_observed"], "x", color=color, ms=4, mew=0.9
            )
            axes.plot(block_rows["x"], block_rows[f"{side}_upper"], "o", color=color, ms=2.5)
        axes.set(ylim=(-5, 95), yticks=[0, 45, 90], yticklabels=["0°", "45°", "90°"], xticks=[])
        axes.set_ylabel(block["block"], rotation=0, ha="right", va="center")
        if side == "loading":
            count_axes.plot(block_rows["x"], block_rows["ect"], "o", color=color, ms=2.5)
    if side == "score":
        directions = table.drop_duplicates("x")
        count_axes.plot(directions["x"], directions["enc"], "o", color="black", ms=2.5)
    count_axes.set_ylim(bottom=0)
    count_axes.set_ylabel(
        "ENC" if side == "score" else "ECT (%)", rotation=0, ha="right", va="center"
    )
    is_crowded = len(collections) * max(map(len, collections)) > 110
    label_options = {"rotation": 30, "ha": "right", "rotation_mode": "anchor"} if is_crowded else {}
    count_axes.set_xticks(np.arange(len(collections)) + 0.5, collections, **label_options)
    for axes in (*block_axes, count_axes):
        boundaries = range(1, len(collections))
        axes.vlines(
            boundaries, 0, 1, transform=axes.get_xaxis_transform(), color=MUTED_COLOR, lw=0.4
        )
        axes.set_xlim(0, len(collections))
    return figure
