"""A fit's metrics. `torchfos status` imports this module, so PyTorch is imported lazily."""

from collections.abc import Mapping
from typing import Any

from torchfos.base.number_formatting import (
    format_decimal,
    format_interval,
    format_number,
    format_p_value,
    format_quantity,
)
lazy from torchfos.cohort.labels import OutcomeDefinition
lazy from torchfos.estimators.analysis import Analysis
lazy from torchfos.results.fit_result import FitMetrics


def build_fit_metrics(
    analysis: Analysis,
    definition: OutcomeDefinition,
    *,
    excluded_count: int,
    shape_metric: str | None = None,
) -> FitMetrics:
    """Summarize `analysis`; `excluded_count` subjects had failed registrations."""
    test, values = analysis.permutation_test, analysis.outcome.values
    blocks = analysis.fit.decision_function.blocks
    return FitMetrics(
        full_model=analysis.metrics,
        p_value=test.p_value if test else None,
        permutation_count=len(test.null) if test else 0,
        pair_p_values=test.pair_p_values if test else (),
        target_name=definition.target,
        class_labels=definition.classes,
        class_counts=[int((values == index).sum()) for index in range(len(definition.classes))],
        subject_count=len(values),
        excluded_count=excluded_count,
        single_block_metrics={
            name: metrics
            for name, metrics in analysis.single_block_metrics.items()
            if blocks[name].kind != "tabular"
        },
        size_metrics=analysis.size_metrics,
        covariate_metrics=analysis.covariate_metrics,
        penalties=analysis.fit.penalties,
        epsilons=analysis.fit.epsilons,
        is_testable=analysis.is_testable,
        shape_metric=shape_metric,
    )


def format_metrics(metrics: Mapping[str, Any], units: Mapping[str, str] | None = None) -> str:
    """Return a one-line summary of `metrics.json`, or of the result of `Model.evaluate`."""

    def format_estimate(key: str) -> str:
        interval = metrics.get(f"{key}_interval")
        value = metrics[key]
        return format_interval(value, interval) if interval else format_decimal(value)

    p_value = metrics.get("p_value")
    p_value_text = f", permutation p = {format_p_value(p_value)}" if p_value else ""
    p_value_text += "" if metrics.get("testable", True) else ", not testable"
    if "mae" in metrics:
        unit = (units or {}).get("target", "")
        mae = format_interval(metrics["mae"], metrics["mae_interval"], format_number, unit)
        text = f"MAE {mae}, R² {format_estimate('r2')}"
        if baseline := metrics.get("covariates_alone"):
            text += f"; covariates alone: MAE {format_quantity(baseline['mae'], unit)}"
            text += f", R² {format_decimal(baseline['r2'])}"
        scopes = ["beyond them"] * bool(baseline)
        scopes += ["within sites"] * metrics.get("partial_r2_is_within_sites", False)
        if scopes:
            text += f"; {', '.join(scopes)}: partial R² {format_estimate('partial_r2')}"
        return text + p_value_text
    text = f"AUC {format_estimate('auc')}{p_value_text}; "
    if "pairs" in metrics:
        text = f"mean pairwise {text}accuracy {format_estimate('accuracy')}, "
    else:
        text += f"sensitivity {format_estimate('sensitivity')}, "
        text += f"specificity {format_estimate('specificity')}, "
    return f"{text}balanced accuracy {format_estimate('balanced_accuracy')}"
