"""The sentences that summarize a fit and its limitations."""

from collections.abc import Iterator

import numpy as np
lazy import pandas as pd

from torchfos.base.formatting import format_count, join_words
from torchfos.base.number_formatting import (
    format_decimal,
    format_interval,
    format_number,
    format_p_value,
    format_percentage,
    format_quantity,
)
from torchfos.report.fit_tables import get_statistic_name
from torchfos.report.outcome_narrative import (
    describe_multiclass_evidence,
    describe_regression_evidence,
)
from torchfos.report.study_tables import describe_peak, describe_study_warnings
from torchfos.results.fit_result import FitResult, exceeds_chance
from torchfos.results.surface_maps import BlockMaps, OrientedSurface
from torchfos.stats.metrics import MulticlassMetrics
from torchfos.stats.outcome import OutcomeMetrics
from torchfos.stats.regression_metrics import RegressionMetrics

_MIN_RELIABLE_CLASS_SIZE = 20
# By the lower bound of the AUC's interval, as a small cohort's point estimate can be far too high.
_ACCURACY_GRADES = {0.8: "very well", 0.7: "well", 0.6: "moderately well", 0: "better than chance"}


def _format_estimate(metrics: OutcomeMetrics) -> str:
    if isinstance(metrics, RegressionMetrics):
        return f"R² {format_interval(metrics.r2, metrics.r2_interval)}"
    name = "mean pairwise AUC" if isinstance(metrics, MulticlassMetrics) else "AUC"
    return f"{name} {format_interval(metrics.auc, metrics.auc_interval)}"


def format_main_statistic(result: FitResult) -> str:
    """Return text such as `AUC 0.75 (95% CI 0.55 to 0.88), permutation p = 0.004`."""
    metrics, model = result.metrics, result.metrics.full_model
    text = _format_estimate(model)
    text = text[0].upper() + text[1:]
    if metrics.target_name:
        low, high = map(format_number, model.mae_interval)
        text = (
            f"MAE {format_quantity(model.mae, result.target_unit)} (95% CI {low} to {high}), {text}"
        )
        if baseline := metrics.covariate_metrics:
            text += f" against {format_decimal(baseline.r2)} for the covariates alone"
    if not metrics.is_testable:
        return f"{text}, not testable"
    if metrics.p_value is None:
        return f"{text}, no permutation test"
    return f"{text}, permutation p = {format_p_value(metrics.p_value)}"


def _describe_discrimination(result: FitResult) -> str:
    metrics, (negative, positive) = result.metrics, result.metrics.class_names
    if not metrics.is_significant:
        return (
            f"There is no significant evidence that the model discriminates {positive} from "
            f"{negative} by {join_words(result.predictor_names)}."
        )
    auc, lower_bound = metrics.full_model.auc, metrics.full_model.auc_interval[0]
    grade = next(text for threshold, text in _ACCURACY_GRADES.items() if lower_bound >= threshold)
    if auc >= 0.9 and 0.6 <= lower_bound < 0.8:
        grade += " or better"
    active = [name for name in result.predictor_names if result.is_block_active(name)]
    # The slope of the log size has no stored metrics; that of shape includes it.
    block_metrics = {"log size": metrics.size_metrics, **metrics.single_block_metrics}
    names = [name for name in active if exceeds_chance(block_metrics.get(name))] or active
    source = (
        f"{'mainly ' if len(names) < len(result.predictor_names) else ''}by {join_words(names)}"
    )
    caveat = ", but with too many errors to diagnose one person" if auc < 0.75 else ""
    return f"The model discriminates {positive} from {negative} {grade}, {source}{caveat}."


def describe_evidence(result: FitResult) -> Iterator[str]:
    """Yield the conclusion from `format_main_statistic`, and then any caveat."""
    metrics, model = result.metrics, result.metrics.full_model
    if not metrics.is_testable:
        yield (
            "The groups, sites and covariates allow too few permutations of the labels for any "
            "effect to be significant, so there is no p-value."
        )
        return
    if metrics.is_binary:
        yield _describe_discrimination(result)
    elif metrics.target_name:
        yield from describe_regression_evidence(result)
    else:
        yield from describe_multiclass_evidence(result)
    if not metrics.is_tested:
        count_text = format_count(metrics.permutation_count, "permutation")
        yield f"With {count_text} no p can be significant, so this rests on the interval."
    if metrics.is_significant and not exceeds_chance(model):
        yield "The evidence is borderline, as the interval includes chance."
    elif not metrics.is_significant and exceeds_chance(model):
        yield "Chance, or the composition of the cohort, could explain this result."
    elif not metrics.is_significant and metrics.is_binary:
        bound = format_decimal(model.auc_interval[1])
        yield f"This does not prove the groups alike: the data allow an AUC of up to {bound}."


def describe_block(result: FitResult, name: str, clusters: pd.DataFrame | None) -> Iterator[str]:
    """Yield sentences on the single-block AUC and the vertex-wise test of the block `name`.

    `clusters` are those of `find_clusters`, or None without a significant vertex.
    """
    block, surface = result.blocks[name], result.surface
    unit, target = result.get_difference_unit(name), result.metrics.target_name
    if len(result.predictor_names) > 1:
        scope = "with the covariates" if target and result.metrics.covariate_metrics else "alone"
        yield f"{_format_estimate(result.metrics.single_block_metrics[name])} {scope}."
        if result.metrics.is_significant and not result.is_block_active(name):
            yield "The final model hardly uses it."
    if block.p_value is None or not result.metrics.is_tested:
        yield "Vertices were not tested."
        return
    if (mask := block.significant_mask) is None or not mask.any():
        p_value = format_p_value(np.nanmin(block.p_value))
        verb = "varies" if target else "differs"
        yield f"No vertex {verb} significantly (least corrected p = {p_value})."
        return
    areas, location = np.bincount(surface.components, surface.vertex_areas * mask), ""
    percentage = format_percentage(areas.sum() / surface.vertex_areas[block.used_mask].sum())
    if len(surface.component_names) > 1 and areas.max() > 0.75 * areas.sum():
        component = surface.component_names[areas.argmax()]
        extent = "all" if np.count_nonzero(areas) == 1 else "mostly"
        location = f", {extent} {'on the' if component in ('left', 'right') else 'in'} {component}"
    claim = (
        f"It varies significantly with {target}" if target else "The groups differ significantly"
    )
    yield f"{claim} on {percentage} of the surface{location}."
    if not block.axes:
        changes = _describe_changes(surface, block, mask, unit, has_mean=not target)
        (fraction, change), *minor = sorted(changes, reverse=True)
        clauses = [
            f"{f'{format_percentage(fraction)} of that area' if minor else 'it'} is {change}"
        ]
        clauses += [f"{format_percentage(fraction)} is {change}" for fraction, change in minor]
        positive = result.metrics.direction_names[1]
        scope = f"At {positive}" if target else f"In the {positive} group"
        yield f"{scope}, {'; '.join(clauses)}."
    if clusters is not None and len(clusters):
        yield describe_peak(clusters, unit, get_statistic_name(block), list(surface.mesh.parts))
    if regions := [row.region for row in result.rank_regions(name) if row.significant_fraction]:
        yield f"Most affected regions: {join_words(regions[:3])}."


def _describe_changes(
    surface: OrientedSurface, block: BlockMaps, mask: np.ndarray, unit: str, *, has_mean: bool
) -> Iterator[tuple[float, str]]:
    """Yield the area fraction and description of each direction of change within `mask`."""
    normal_changes = surface.project_on_normals(block.difference)
    norms = np.linalg.norm(block.difference.reshape(len(mask), -1), axis=1)
    is_normal = np.abs(normal_changes) >= norms / 2  # Always true for a map.
    magnitudes = np.where(is_normal, np.abs(normal_changes), norms)
    for label, category_mask in (
        ("further inward" if block.is_shape else "lower", is_normal & (normal_changes < 0)),
        ("further outward" if block.is_shape else "higher", is_normal & (normal_changes >= 0)),
        ("displaced tangentially", ~is_normal),
    ):
        if (areas := surface.vertex_areas[selection := mask & category_mask]).sum() > 0:
            magnitude = np.average(magnitudes[selection], weights=areas)
            text = f"{label}, by {format_quantity(magnitude, unit, 2)} on average"
            if has_mean and block.mean is not None:
                cohort_mean = np.average(block.mean[selection], weights=areas)
                text += f" (the cohort's mean there is {format_quantity(cohort_mean, unit)})"
            yield areas.sum() / surface.vertex_areas[mask].sum(), text


def describe_limitations(result: FitResult) -> Iterator[str]:
    """Yield a warning for each of: a small class, confounders, the data, no external site."""
    metrics, design, scores = result.metrics, result.design, result.scores
    values, target = scores.average_repeats()[0], metrics.target_name
    min_size = len(values) if target else int(np.bincount(values.astype(int)).min())
    if min_size < _MIN_RELIABLE_CLASS_SIZE * (2 if target else 1):
        has_repeats = design.person_count < metrics.subject_count
        name = "cohort" if target else "smaller group" if metrics.is_binary else "smallest group"
        size_text = format_count(min_size, "scan" if has_repeats else "subject")
        scope = " in the test set" if design.held_out_count else ""
        yield f"The {name} has only {size_text}{scope}, so every estimate is imprecise."
    if not target and metrics.covariate_metrics and exceeds_chance(metrics.covariate_metrics):
        yield (
            f"The groups also differ in the covariates ({join_words(design.covariate_names)}), "
            f"which alone reach {_format_estimate(metrics.covariate_metrics)}. The scores are "
            "adjusted for them."
        )
    is_size_separate = result.settings.keep_size is None
    if metrics.size_metrics and exceeds_chance(metrics.size_metrics) and not is_size_separate:
        implication = (
            "Size was left in the shapes, so it may be much of what the model sees."
            if result.settings.keep_size
            else "Size was taken out of the shapes, so the shape results are about proportions; "
            "omit the setting keep_size to use it."
        )
        yield f"Size alone reaches {_format_estimate(metrics.size_metrics)}. {implication}"
    if not design.covariate_names and (metrics.is_significant or result.list_informative_blocks()):
        cause = f"{target} varies with sex" if target else "the groups differ in age, sex"
        yield f"No covariates were given. If {cause} or scanner, the result may reflect that."
    yield from describe_study_warnings(result.study, result.blocks)
    if metrics.is_significant and not design.sites:
        yield "Performance was measured within this cohort, and may be lower at another site."
