"""The figures of a comparison and of the simulations."""

import numpy as np
import pandas as pd
lazy from matplotlib.figure import Figure

from torchfos.evaluation.baselines import METHODS
from torchfos.report.figures import MUTED_COLOR, PALETTE, create_figure, use_report_style

_COLORS = dict(zip(METHODS, PALETTE, strict=True))


@use_report_style()
def draw_comparison(table: pd.DataFrame, split_table: pd.DataFrame, heading: str) -> Figure:
    """Draw each method's AUC or R², its interval and the splits' values, by representation."""
    metric, label, chance = ("r2", "R²", 0) if "r2" in table else ("auc", "AUC", 0.5)
    titles, methods = table.representation.unique(), list(table.method.unique())
    figure = create_figure(max(6, 1 + 2.2 * len(titles)), 1.2 + 0.27 * len(methods))
    panels = figure.subplots(1, len(titles), sharex=True, sharey=True, squeeze=False)[0]
    for axes, title in zip(panels, titles, strict=True):
        axes.axvline(chance, color=MUTED_COLOR, lw=1, ls=":")
        splits = split_table[split_table.representation == title]
        for _, row in table[table.representation == title].iterrows():
            position, color = methods.index(row.method), _COLORS[row.method]
            values = splits[metric][splits.method == row.method]
            offsets = np.linspace(-0.3, 0.3, len(values) + 2)[1:-1]
            axes.plot(values, position + offsets, ".", c=MUTED_COLOR, ms=2)
            axes.plot(row[[f"{metric}_low", f"{metric}_high"]], [position, position], c=color)
            axes.plot(row[metric], position, "o", c=color, mec="white")
        axes.set(title=title, xlabel=label, ylim=(len(methods) - 0.5, -0.5))
    panels[0].set_yticks(range(len(methods)), methods)
    figure.suptitle(heading, size=10)
    return figure


@use_report_style()
def draw_simulation(results: pd.DataFrame, column: str, label: str) -> Figure:
    """Draw the median and quartiles of `column` over the repeats, for each strength and size.

    A `method` that is not in `METHODS` is drawn as a reference line.
    """
    results = results.dropna(subset=column)
    sizes, strengths = (sorted(results[key].unique()) for key in ("size", "strength"))
    methods = [method for method in METHODS if method in set(results.method)]
    offsets = (np.arange(len(methods)) - (len(methods) - 1) / 2) / 11
    figure = create_figure(max(6, 3 * len(strengths)), 3)
    panels = figure.subplots(1, len(strengths), squeeze=False)[0]
    for axes, strength in zip(panels, strengths, strict=True):
        for method, rows in results[results.strength == strength].groupby("method", sort=False):
            low, median, high = (rows.groupby("size")[column].quantile(q / 4) for q in (1, 2, 3))
            if method in methods:
                positions = np.arange(len(sizes)) + offsets[methods.index(method)]
                axes.vlines(positions, low, high, _COLORS[method], lw=1.2)
                axes.plot(positions, median, "o", c=_COLORS[method], ms=3, label=method)
            else:
                axes.axhline(rows[column].median(), c="black", lw=1, ls="--", label=method)
        axes.set_xticks(range(len(sizes)), sizes)
        axes.set(title=f"strength {strength:g}", xlabel="training subjects")
    panels[0].set_ylabel(label)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center")
    return figure
