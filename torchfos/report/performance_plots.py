"""A classifier's ROC curve, out-of-fold scores and permutation distribution."""

import numpy as np
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from torchfos.base.number_formatting import format_decimal
from torchfos.estimators.cross_validation import PermutationTest
from torchfos.report.figures import (
    MUTED_COLOR,
    NEGATIVE_COLOR,
    POSITIVE_COLOR,
    TEXT_COLOR,
    use_report_style,
)
from torchfos.results.fit_result import FitResult, OutOfFoldScores

_THRESHOLD_COLOR = "#e69f00"


def compute_roc_curves(scores: OutOfFoldScores) -> tuple[np.ndarray, np.ndarray]:
    """Return a grid of false-positive rates, and the (test sets, rates) sensitivities on it.

    Each test set is scored by a different model, so scores are not pooled. The area under the mean
    curve is the mean AUC, up to the grid's resolution.
    """
    rates, curves = (np.arange(400) + 0.5) / 400, []
    for index in np.unique(scores.test_set_index):
        rows = scores.test_set_index == index
        positives = np.sort(scores.score[rows & scores.value])
        negatives = np.sort(scores.score[rows & ~scores.value])[::-1]
        if len(positives) and len(negatives):
            thresholds = negatives[(rates * len(negatives)).astype(int)]
            ranks = sum(positives.searchsorted(thresholds, side) for side in ("left", "right")) / 2
            curves.append(1 - ranks / len(positives))
    return rates, np.array(curves)


@use_report_style()
def plot_performance(result: FitResult) -> Figure:
    figure, test = Figure((10, 3.3), dpi=200), result.permutation_test
    # Fixed positions halve the rendering time.
    _plot_roc_curve(figure.add_axes((0.06, 0.15, 0.25, 0.75)), result)
    _plot_scores(figure.add_axes((0.385, 0.15, 0.27 if test else 0.45, 0.75)), result)
    if test:
        plot_null_distribution(figure.add_axes((0.73, 0.15, 0.255, 0.75)), test)
    return figure


def _plot_roc_curve(axes: Axes, result: FitResult) -> None:
    metrics, (rates, curves) = result.metrics.full_model, compute_roc_curves(result.scores)
    if len(curves) > 2:
        quartiles = np.percentile(curves, (25, 75), 0)
        axes.fill_between(rates, *quartiles, color=MUTED_COLOR, alpha=0.2, lw=0)
    axes.plot([0, 1], [0, 1], ":", color=MUTED_COLOR, lw=1)
    axes.plot([0, *rates, 1], [0, *curves.mean(0), 1], color=TEXT_COLOR)
    axes.plot(1 - metrics.specificity, metrics.sensitivity, "o", c=_THRESHOLD_COLOR, mec="white")
    axes.text(0.98, 0.05, f"AUC {format_decimal(metrics.auc)}", ha="right")
    axes.set(xlim=(-0.03, 1), ylim=(0, 1.03), xticks=[0, 0.5, 1], yticks=[0, 0.5, 1])
    axes.set(xlabel="1 \N{MINUS SIGN} specificity", ylabel="Sensitivity", title="ROC curve")


def _plot_scores(axes: Axes, result: FitResult) -> None:
    is_positive, means = result.scores.average_repeats()
    jitter = np.random.default_rng(0).uniform(-0.28, 0.28, len(means))
    colors = np.where(is_positive, POSITIVE_COLOR, NEGATIVE_COLOR)
    marker_size = np.clip(1500 / len(means), 2, 16)
    axes.axhline(0, color=_THRESHOLD_COLOR, lw=1)
    axes.scatter(is_positive + jitter, means, marker_size, colors, alpha=0.7, lw=0)
    tick_labels = [
        f"{name[:24]}\nn = {(is_positive == label).sum():,}"
        for label, name in enumerate(result.metrics.class_names)
    ]
    axes.set_xticks([0, 1], tick_labels)
    axes.locator_params("y", nbins=5)
    axes.set(xlim=(-0.6, 1.6), ylabel="Discriminant score", title="Out-of-fold scores")


def plot_null_distribution(
    axes: Axes, test: PermutationTest, label: str = "AUC", lowest: float = 0
) -> None:
    """Plot the permutations of the statistic `label`, whose range is from `lowest` to 1."""
    counts, edges = np.histogram(test.null, round(40 * (1 - lowest)), (lowest, 1))
    y_limit = 1.25 * counts.max()
    axes.stairs(counts, edges, fill=True, color=MUTED_COLOR, alpha=0.6)
    axes.axvline(test.observed, color=TEXT_COLOR)
    axes.text(test.observed - 0.02, 0.98 * y_limit, "observed", ha="right", va="top")
    axes.locator_params("y", nbins=4, integer=True)
    axes.set(xlim=(lowest, 1.02), ylim=(0, y_limit), xticks=np.linspace(lowest, 1, 5))
    axes.set(xlabel=label, ylabel="Permutations", title="Permutation test")
