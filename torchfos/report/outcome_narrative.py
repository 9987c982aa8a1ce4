"""The conclusion of a fit of more than two classes, or of a target."""

from collections.abc import Iterator

from torchfos.base.formatting import join_words
from torchfos.base.number_formatting import format_decimal, format_interval, format_quantity
from torchfos.report.outcome_tables import list_pair_names
from torchfos.results.fit_result import FitResult
from torchfos.results.surface_maps import SIGNIFICANCE_LEVEL


def describe_multiclass_evidence(result: FitResult) -> Iterator[str]:
    metrics, predictors = result.metrics, join_words(result.predictor_names)
    if not metrics.is_significant:
        yield f"There is no significant evidence that {predictors} can discriminate the classes."
        bound = format_decimal(metrics.full_model.auc_interval[1])
        yield f"This does not prove them alike: the data allow a mean AUC of up to {bound}."
        return
    yield (
        f"The model discriminates the classes by {predictors}, with a balanced accuracy of "
        f"{format_decimal(metrics.full_model.balanced_accuracy)} (chance is "
        f"{format_decimal(1 / len(metrics.class_labels))})."
    )
    if not (metrics.pair_p_values and metrics.is_tested):
        return
    pairs = list(zip(list_pair_names(metrics), metrics.pair_p_values, strict=True))
    significant = [name for name, p_value in pairs if p_value < SIGNIFICANCE_LEVEL]
    if 0 < len(significant) < len(pairs):
        listed = f": {join_words(significant)}" if len(significant) <= 3 else ""
        yield f"After correction, {len(significant)} of {len(pairs)} pairs differ{listed}."
    else:
        yield f"After correction, {'every' if significant else 'no single'} pair differs."


def describe_regression_evidence(result: FitResult) -> Iterator[str]:
    metrics, predictors = result.metrics, join_words(result.predictor_names)
    model, name, baseline = metrics.full_model, metrics.target_name, metrics.covariate_metrics
    claim = f"{predictors} can predict {name}{' beyond the covariates' if baseline else ''}"
    if metrics.is_significant:
        yield f"The data show that {claim}."
    elif metrics.p_value is not None and metrics.p_value < SIGNIFICANCE_LEVEL:
        yield (
            f"The predictions correlate with {name} within the test sets, but their errors are no "
            f"smaller than those of {'the covariates alone' if baseline else 'its mean'}."
        )
    else:
        yield f"There is no significant evidence that {claim}."
    if result.design.sites:
        yield (
            "The MAE and R² include the differences between sites, which scanners can cause. "
            "Within the sites, the partial R² is "
            f"{format_interval(model.partial_r2, model.partial_r2_interval)}."
        )
    if baseline:
        yield (
            f"The predictions include the covariates, which alone reach an MAE of "
            f"{format_quantity(baseline.mae, result.target_unit)} and an R² of "
            f"{format_decimal(baseline.r2)}. The partial R² beyond them, which is what was "
            f"tested, is {format_interval(model.partial_r2, model.partial_r2_interval)}."
        )
