"""The tuning error against each block's penalty."""

lazy from matplotlib.figure import Figure

from torchfos.base.number_formatting import format_number
from torchfos.estimators.analysis import TuningSummary
from torchfos.report.figures import MUTED_COLOR, PALETTE, use_report_style

_MAX_PANEL_COUNT = 4


@use_report_style()
def plot_tuning(tuning: TuningSummary) -> Figure:
    """Plot a line for each path of the grid, in a panel for each of the first blocks."""
    names, (path, step) = list(tuning.penalties)[:_MAX_PANEL_COUNT], tuning.best_point
    figure = Figure((10, 2.6))
    margins = {"left": 0.07, "right": 0.98, "bottom": 0.2, "top": 0.96, "wspace": 0.1}
    panels = figure.subplots(1, len(names), sharey=True, squeeze=False, gridspec_kw=margins)[0]
    for axes, name in zip(panels, names, strict=True):
        penalties = tuning.penalties[name]
        axes.axhline(1, color=MUTED_COLOR, ls=":", lw=1)
        axes.plot(penalties.T, tuning.errors.T, color=MUTED_COLOR, alpha=0.4, lw=0.7)
        axes.plot(penalties[path], tuning.errors[path], ".-", color=PALETTE[0])
        axes.plot(penalties[path, step], tuning.errors[path, step], "o", c=PALETTE[1], mec="white")
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter(lambda value, _: format_number(value))
        axes.locator_params("x", numticks=4)
        axes.minorticks_off()
        axes.set_xlabel(f"Penalty λ, {name[:24]}")
    panels[0].set(ylabel="Relative error", ylim=(0, max(1.3, 1.1 * tuning.errors[path, step])))
    return figure
