"""The tables of a fit's report."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from torchfos.base.formatting import join_words
from torchfos.base.number_formatting import (
    format_decimal,
    format_integer,
    format_p_value,
    format_percentage,
)
from torchfos.base.units import LENGTH, get_unit
from torchfos.estimators.options import SHAPE_METRICS
from torchfos.report.study_tables import build_cluster_report_table
from torchfos.report.tables import Column, ReportTable
from torchfos.results.fit_result import FitMetrics, FitResult, exceeds_chance
from torchfos.results.glm_tables import build_cluster_table
from torchfos.results.surface_maps import BlockMaps
from torchfos.stats.glm import VertexTest

_MAX_ROW_COUNT = 10
_METRIC_COLUMNS = (
    Column("auc", "AUC", format_decimal, has_interval=True),
    Column("sensitivity", "Sensitivity", format_decimal, has_interval=True),
    Column("specificity", "Specificity", format_decimal, has_interval=True),
    Column("balanced_accuracy", "Balanced accuracy", format_decimal),
)


def list_class_sizes(metrics: FitMetrics) -> list[tuple[str, str]]:
    """Return each class's name and count; of two classes, the positive one is first."""
    sizes = list(zip(metrics.class_names, map(format_integer, metrics.class_counts), strict=True))
    return sizes[::-1] if metrics.is_binary else sizes


def _list_metric_columns(result: FitResult) -> Sequence[Column]:
    if result.metrics.is_binary:
        return _METRIC_COLUMNS
    if not result.metrics.target_name:
        auc = replace(_METRIC_COLUMNS[0], heading="Mean pairwise AUC")
        return auc, Column("accuracy", "Accuracy", format_decimal), _METRIC_COLUMNS[-1]
    return (
        Column("mae", "MAE", unit=result.target_unit, has_interval=True),
        Column("r2", "R²", format_decimal, has_interval=True),
        Column("partial_r2", "Partial R²", format_decimal, has_interval=True),
    )


def _flatten_metrics(metrics: Any, columns: Sequence[Column]) -> dict[str, float]:
    """Return the keys of `columns` that `metrics` has; None has none."""
    row = {}
    for key in (column.key for column in columns if metrics):
        row[key] = getattr(metrics, key)
        if interval := getattr(metrics, f"{key}_interval", None):
            row[f"{key}_low"], row[f"{key}_high"] = interval
    return row


def _iterate_models(result: FitResult) -> Iterator[tuple[str, Any]]:
    metrics = result.metrics
    yield join_words(result.predictor_names), metrics.full_model
    for name in metrics.ranked_block_names if len(result.predictor_names) > 1 else ():
        yield f"{name} alone", metrics.single_block_metrics[name]
    if metrics.size_metrics:
        yield "size alone", metrics.size_metrics
    if metrics.covariate_metrics:
        names = join_words(result.design.covariate_names)
        yield f"covariates alone ({names})", metrics.covariate_metrics


def build_performance_table(result: FitResult) -> ReportTable:
    """Compare the full model with each block, size and the covariates alone."""
    models, columns = list(_iterate_models(result)), _list_metric_columns(result)
    caption = "In a gray row, the AUC's interval includes chance (0.5)."
    if result.metrics.is_binary:
        negative, positive = result.metrics.class_names
        caption = (
            f"Sensitivity is the fraction of {positive} that is classified correctly, and "
            f"specificity that of {negative}. {caption}"
        )
    elif result.metrics.target_name:
        has_covariates = result.metrics.covariate_metrics is not None
        baseline = "the covariates" if has_covariates else "the training mean"
        caption = (
            f"{'Every model includes the covariates. ' * has_covariates}Partial R² is the fraction "
            f"of the squared error of {baseline} "
            f"that a model removes{' within the sites' * bool(result.design.sites)}. "
            "In a gray row, its interval reaches down to 0."
        )
    if len(models) > 1:
        caption += " Each row is a model of its own, tested on the same subjects."
    return ReportTable(
        "performance",
        [{"predictors": name} | _flatten_metrics(metrics, columns) for name, metrics in models],
        [Column("predictors", "Predictors", str), *columns],
        caption,
        muted_rows=[not exceeds_chance(metrics) for _, metrics in models],
    )


def build_site_table(result: FitResult) -> ReportTable:
    metrics, metric_columns = result.metrics, _list_metric_columns(result)
    keys = (
        ["negatives", "positives"] if metrics.is_binary else [f"n_{n}" for n in metrics.class_names]
    )
    headings = dict(zip(keys, metrics.class_names, strict=True)) or {"subjects": "Subjects"}
    rows = [
        {"site": site.name}
        | dict(zip(headings, site.class_counts, strict=True))
        | _flatten_metrics(site.metrics, metric_columns)
        for site in result.design.sites
    ]
    counts = [Column(key, heading, format_integer) for key, heading in headings.items()]
    counts = counts[::-1] if metrics.is_binary else counts
    columns = [Column("site", "Held-out site", str), *counts, *metric_columns]
    cause = "whose target is constant" if metrics.target_name else "that lacks a class"
    return ReportTable("sites", rows, columns, f"A site {cause} has no metrics.")


def get_statistic_name(block: BlockMaps) -> str:
    if block.axes:
        return "statistic" if block.is_shape else "F"
    return "Hotelling's T" if block.is_shape else "t"


def find_clusters(result: FitResult, name: str) -> pd.DataFrame:
    """Return the significant clusters of the block `name`; shape's sign is that of outward."""
    block = result.blocks[name]
    effect = result.surface.project_on_normals(block.difference)
    test = VertexTest(
        coefficients=effect[None],
        margins=np.full((1, len(effect)), np.nan),
        statistic=block.statistic,
        robust_statistic=effect,
        degrees_of_freedom=np.nan,
        p_value=block.p_value,
    )
    clusters = build_cluster_table({name: test}, result.surface.mesh, result.atlas)
    return clusters.drop(columns=["peak_effect_low", "peak_effect_high"])


def _name_difference(result: FitResult, name: str) -> str:
    if (block := result.blocks[name]).axes:
        return "largest difference"
    return "outward " * block.is_shape + ("slope" if result.metrics.target_name else "difference")


def build_peak_table(result: FitResult, name: str, clusters: pd.DataFrame) -> ReportTable:
    block = result.blocks[name]
    heading = f"{_name_difference(result, name).capitalize()} at the peak"
    effect = Column("peak_effect", heading, unit=result.get_difference_unit(name))
    statistic = get_statistic_name(block)
    return build_cluster_report_table(f"clusters_{name}", clusters, result.study, effect, statistic)


def build_region_table(result: FitResult, name: str) -> ReportTable:
    regions, is_tested = result.rank_regions(name), result.metrics.is_tested
    rows = [
        {
            "region": row.region,
            "vertices": row.vertex_count,
            "difference": row.field_means["difference"],
            "significant": row.significant_fraction,
            "p_value": row.min_p_value,
        }
        for row in regions
    ]
    heading = f"Mean {_name_difference(result, name)}"
    columns = [
        Column("region", "Region", str),
        Column("vertices", "Vertices", format_integer),
        Column("difference", heading, unit=result.get_difference_unit(name)),
        *[Column("significant", "Significant area", format_percentage)] * is_tested,
        *[Column("p_value", "Least corrected p", format_p_value)] * is_tested,
    ]
    caption = "The p-value is that of a vertex, and does not test the region's mean." * is_tested
    is_significant = [bool(row.significant_fraction) for row in regions]
    return ReportTable(f"regions_{name}", rows, columns, caption, _MAX_ROW_COUNT, is_significant)


def build_registration_table(result: FitResult) -> ReportTable:
    unit = get_unit(result.settings.units, LENGTH)
    rows = [
        {
            "id": row.id,
            "initial_distance": row.initial_distance,
            "distance": row.distance,
            "folded_faces": row.folded_face_count,
            "status": f"excluded: {row.failure}" if row.failure else "used",
        }
        for row in (result.registration.worst_subjects if result.registration else ())
    ]
    columns = [
        Column("id", "Subject", str),
        Column("initial_distance", "RMS distance before", unit=unit),
        Column("distance", "RMS distance after", unit=unit),
        Column("folded_faces", "Folded faces", format_integer),
        Column("status", "Status", str),
    ]
    return ReportTable("worst_registrations", rows, columns)


def build_tuning_table(result: FitResult) -> ReportTable:
    """Return the whole grid. It starts with the selected point, then each other path's best."""
    tuning, model = result.tuning, result.settings.model
    has_metrics = result.metrics.shape_metric and model.shape_metric == "auto"
    has_metrics = has_metrics and not model.shape_penalty
    errors, rows = np.nan_to_num(tuning.errors, nan=np.inf), []
    for path, step in np.ndindex(errors.shape):
        row: dict[str, Any] = {"path": path + 1, "error": tuning.errors[path, step]}
        row |= {f"penalty_{name}": table[path, step] for name, table in tuning.penalties.items()}
        row |= {f"epsilon_{name}": tuning.epsilons[path][name] for name in result.metrics.epsilons}
        if has_metrics:
            row["shape_metric"] = SHAPE_METRICS[tuning.paths[path].epsilon_index]
        row["selected"] = (path, step) == tuning.best_point
        best_step = tuning.best_point[1] if path == tuning.best_point[0] else errors[path].argmin()
        rows.append(((not row["selected"], step != best_step, errors[path, step]), row))
    columns = [
        Column("path", "Path", format_integer),
        Column("error", "Relative error", lambda error: format_decimal(error, 3)),
        *(Column(f"penalty_{name}", f"λ, {name}") for name in tuning.penalties),
        *(Column(f"epsilon_{name}", f"ε, {name}") for name in result.metrics.epsilons),
        *[Column("shape_metric", "Shape metric", str)] * bool(has_metrics),
    ]
    ranked = [row for _, row in sorted(rows, key=lambda item: item[0])]
    caption = "The best point of each path, by error; the selected one is bold."
    row_count = min(len(tuning.paths), _MAX_ROW_COUNT // 2)
    is_selected = [row["selected"] for row in ranked]
    return ReportTable("tuning", ranked, columns, caption, row_count, is_selected)
