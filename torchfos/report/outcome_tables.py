"""The tables of the pairs, the confusion matrix and the axes of more than two classes."""

import itertools

from torchfos.base.number_formatting import format_decimal, format_p_value
from torchfos.report.tables import Column, ReportTable
from torchfos.results.fit_result import FitMetrics, FitResult
from torchfos.results.surface_maps import SIGNIFICANCE_LEVEL


def list_pair_names(metrics: FitMetrics) -> list[str]:
    pairs = itertools.combinations(metrics.class_names, 2)
    return [f"{second} against {first}" for first, second in pairs]


def build_pair_table(metrics: FitMetrics) -> ReportTable:
    rows = [
        {"pair": name, "auc": pair.auc}
        | dict(zip(("auc_low", "auc_high"), pair.auc_interval, strict=True))
        | ({} if p_value is None else {"p_value": p_value})
        for name, pair, p_value in itertools.zip_longest(
            list_pair_names(metrics), metrics.full_model.pairs, metrics.pair_p_values
        )
    ]
    columns = [Column("pair", "Pair", str), Column("auc", "AUC", format_decimal, has_interval=True)]
    caption = "The intervals are not corrected for the number of pairs"
    if metrics.pair_p_values:
        columns.append(Column("p_value", "Corrected p", format_p_value))
        caption += "; the p-values are, by the maximum statistic"
    is_significant = [p_value < SIGNIFICANCE_LEVEL for p_value in metrics.pair_p_values]
    return ReportTable("pairs", rows, columns, f"{caption}.", emphasized_rows=is_significant)


def build_confusion_table(metrics: FitMetrics) -> ReportTable:
    keys = [f"predicted_{name}" for name in metrics.class_names]
    rows = [
        {"class": name} | dict(zip(keys, counts, strict=True))
        for name, counts in zip(
            metrics.class_names, metrics.full_model.confusion_matrix, strict=True
        )
    ]
    columns = [
        Column(key, name, lambda count: format_decimal(count, 1))
        for key, name in zip(keys, metrics.class_names, strict=True)
    ]
    caption = "Confusion matrix: counts by predicted class, averaged over the repeats."
    return ReportTable("confusion", rows, [Column("class", "True class", str), *columns], caption)


def build_axis_table(result: FitResult) -> ReportTable | None:
    """Return each class's mean on each discriminant axis; None if there are no such axes."""
    if (means := result.axis_class_means) is None:
        return None
    keys = [f"axis{index + 1}" for index in range(len(means))]
    rows = [
        {"class": name} | dict(zip(keys, values, strict=True))
        for name, values in zip(result.metrics.class_names, means.T, strict=True)
    ]
    columns = [
        Column(key, f"Axis {number}", format_decimal, "SD") for number, key in enumerate(keys, 1)
    ]
    caption = (
        "Each class's mean on the discriminant axes; a map of an axis leads from its lowest class "
        "towards its highest. The final model was fitted to these subjects, so the distances are "
        "overestimated, even on an axis that is noise. The table of pairs has the evidence."
    )
    return ReportTable("axes", rows, [Column("class", "Class", str), *columns], caption)
