"""The performance figure of a fit of more than two classes, or of a target."""

import numpy as np
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from torchfos.base.units import append_unit
from torchfos.report.figures import (
    MUTED_COLOR,
    PALETTE,
    TEXT_COLOR,
    create_figure,
    use_report_style,
)
from torchfos.report.performance_plots import plot_null_distribution
from torchfos.results.fit_result import FitResult
from torchfos.stats.calibration import fit_prediction_bias

_MAX_LABEL_LENGTH, _MAX_ANNOTATED_CLASS_COUNT = 14, 8


@use_report_style()
def plot_outcome_performance(result: FitResult) -> Figure:
    figure, test = create_figure(10, 3.4), result.permutation_test
    first, second, *remaining = figure.subplots(1, 3 if test else 2)
    values, scores = result.scores.average_repeats()
    marker = {"s": np.clip(1500 / len(values), 2, 16), "alpha": 0.7, "lw": 0}
    if name := result.metrics.target_name:
        _plot_predictions(first, second, values, scores, name, result.target_unit, marker)
    else:
        names = [label[:_MAX_LABEL_LENGTH] for label in result.metrics.class_names]
        _plot_confusion_matrix(first, np.array(result.metrics.full_model.confusion_matrix), names)
        _plot_class_scores(second, values, scores, names, marker)
    if test:
        label, lowest = ("Mean correlation", -1) if name else ("Mean pairwise AUC", 0)
        plot_null_distribution(remaining[0], test, label, lowest)
    return figure


def _plot_predictions(
    axes: Axes,
    residual_axes: Axes,
    values: np.ndarray,
    predictions: np.ndarray,
    name: str,
    unit: str,
    marker: dict,
) -> None:
    limits, bias = np.array([values.min(), values.max()]), fit_prediction_bias(predictions, values)
    axes.plot(limits, limits, ":", color=MUTED_COLOR, lw=1)
    axes.plot(limits, bias.slope * limits + bias.intercepts[0], color=PALETTE[1], lw=1.2)
    axes.scatter(values, predictions, **marker)
    axes.set(xlabel=append_unit(name, unit), ylabel=append_unit("Prediction", unit))
    axes.set_title("Out-of-fold predictions")
    residual_axes.axhline(0, color=PALETTE[1], lw=1.2)
    residual_axes.scatter(values, bias.compute_adjusted_residuals(predictions, values), **marker)
    residual_axes.set(xlabel=append_unit(name, unit), ylabel=append_unit("Adjusted residual", unit))
    residual_axes.set_title("Residuals without their trend")


def _plot_confusion_matrix(axes: Axes, counts: np.ndarray, names: list[str]) -> None:
    fractions, positions = counts / counts.sum(1, keepdims=True), np.arange(len(names))
    axes.pcolormesh(positions, positions, fractions, cmap="Blues", vmin=0, vmax=1)
    for (row, column), fraction in np.ndenumerate(fractions):
        if len(names) <= _MAX_ANNOTATED_CLASS_COUNT:
            color = "white" if fraction > 0.6 else TEXT_COLOR
            axes.text(column, row, f"{fraction:.0%}", color=color, ha="center", va="center")
    is_crowded = len(names) * max(map(len, names)) > 30
    axes.set_xticks(positions, names, rotation=90 * is_crowded)
    axes.set_yticks(positions, names)
    axes.invert_yaxis()
    axes.set(xlabel="Predicted class", ylabel="True class", title="Confusion matrix")


def _plot_class_scores(
    axes: Axes, labels: np.ndarray, scores: np.ndarray, names: list[str], marker: dict
) -> None:
    """Plot the (m, K) `scores` on their first two principal axes, which use no labels."""
    centered = scores - scores.mean(0)
    points = centered @ np.linalg.svd(centered, full_matrices=False).Vh[:2].T
    for index, name in enumerate(names):
        axes.scatter(*points[labels == index].T, label=name, marker="os^"[index // 8], **marker)
    axes.legend(fontsize=8, handletextpad=0, loc="upper left", bbox_to_anchor=(0.95, 1))
    axes.set(xlabel="First component", ylabel="Second component", title="Out-of-fold scores")
