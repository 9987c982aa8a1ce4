"""Plots of DIVAS scores against the outcomes that they are associated with."""

from collections.abc import Sequence
from typing import Any

import numpy as np
lazy import pandas as pd
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from torchfos.base.units import append_unit
from torchfos.report.divas.directions import abbreviate_label
from torchfos.report.divas.narrative import format_effect
from torchfos.report.figures import PALETTE, TEXT_COLOR, create_figure, use_report_style
from torchfos.results.divas_result import DivasResult

MAX_PANELS = 9


def select_associations(result: DivasResult) -> list[Any]:
    """Return each outcome's strongest association, and then all other significant ones."""
    if result.associations is None:
        return []
    table = result.associations.dropna(subset="r_squared").sort_values("r_squared", ascending=False)
    rows = [*table.drop_duplicates("outcome").itertuples(), *result.list_significant_associations()]
    return list({row.Index: row for row in rows}.values())


@use_report_style()
def plot_associations(result: DivasResult, associations: Sequence[Any]) -> Figure:
    """Plot the score against the outcome for the first rows of `associations`."""
    panel_count = min(len(associations), MAX_PANELS)
    row_count, column_count = -(-panel_count // 3), min(panel_count, 3)
    figure = create_figure(10 * column_count / 3, 3 * row_count)
    for index, row in enumerate(associations[:MAX_PANELS], 1):
        axes = figure.add_subplot(row_count, column_count, index)
        outcome = pd.Series(result.annotations.outcomes[row.outcome])
        scores = result.fit.scores[row.direction]
        if np.isnan(row.correlation):
            _plot_classes(axes, scores, outcome)
        else:
            axes.plot(outcome, scores, "o", color=PALETTE[0], ms=3, alpha=0.6, mew=0)
        label = append_unit(abbreviate_label(row.outcome), result.config.units.get(row.outcome, ""))
        axes.set(xlabel=label, ylabel=f"Score {abbreviate_label(row.direction)}")
        axes.set_title(format_effect(row), size=8)
    return figure


def _plot_classes(axes: Axes, scores: pd.Series, classes: pd.Series) -> None:
    """Plot the `scores` of each class as jittered points, with a line at their mean."""
    groups, rng = scores.groupby(classes), np.random.default_rng(0)
    for position, (_, values) in enumerate(groups):
        offsets, color = rng.uniform(-0.25, 0.25, len(values)), PALETTE[position % len(PALETTE)]
        axes.plot(position + offsets, values, "o", color=color, ms=3, alpha=0.6, mew=0)
        axes.hlines(values.mean(), position - 0.35, position + 0.35, color=TEXT_COLOR, lw=1.5)
    names = [abbreviate_label(name, 16) for name, _ in groups]
    axes.set_xticks(range(len(names)), names, rotation=90 * (sum(map(len, names)) > 30))
