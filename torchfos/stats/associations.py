"""Rank-based associations of scores with the columns of a subject table."""

import numpy as np
import pandas as pd
import scipy.linalg
import scipy.stats

_MIN_SUBJECT_COUNT, _MIN_RESIDUAL_DEGREES = 5, 3
_RANK_TOLERANCE = 1e-7
_COLUMNS = ["score", "column", "measure", "value", "subject_count", "is_adjusted", "p_value"]


def compute_associations(
    scores: pd.DataFrame,
    columns: pd.DataFrame,
    groups: np.ndarray | None = None,
    covariates: pd.DataFrame | None = None,
) -> pd.DataFrame:
    """Test each of the `scores` against each of the `columns`, without their missing values.

    A float column gets Spearman's correlation; any other, the Kruskal-Wallis test and the fraction
    of the ranks' variance between its classes. With `covariates`, every other column gets the
    partial form of its measure and an F test on the ranks; one that they determine is omitted.
    Only the first subject of each of the `groups` is used, as the others are not independent of
    it. `q_value` is the false discovery rate.
    """
    rows = []
    covariates = pd.DataFrame(index=columns.index) if covariates is None else covariates
    for name, column in columns.items():
        is_adjusted = bool(len(covariates.columns)) and name not in covariates
        used = np.flatnonzero(column.notna() & (covariates.notna().all(axis=1) | (not is_adjusted)))
        if groups is not None:
            used = used[np.unique(groups[used], return_index=True)[1]]
        values = column.iloc[used]
        if len(used) < _MIN_SUBJECT_COUNT or values.nunique() < 2:
            continue
        measure = "spearman_rho" if pd.api.types.is_float_dtype(values) else "rank_eta_squared"
        if is_adjusted:
            tests = _test_partial_ranks(scores.iloc[used], values, covariates.iloc[used])
        else:
            tests = [_test_ranks(score, values) for _, score in scores.iloc[used].items()]
        rows += [
            (score_name, name, measure, value, len(used), is_adjusted, p_value)
            for score_name, (value, p_value) in zip(scores, tests, strict=True)
        ]
    table = pd.DataFrame(rows, columns=_COLUMNS).dropna()
    table["q_value"] = scipy.stats.false_discovery_control(table.p_value.to_numpy(float))
    return table


def _test_ranks(score: pd.Series, values: pd.Series) -> tuple[float, float]:
    if pd.api.types.is_float_dtype(values):
        value, p_value = scipy.stats.spearmanr(score, values)
        return value, p_value
    statistic, p_value = scipy.stats.kruskal(*(score[values == level] for level in values.unique()))
    return statistic / (len(values) - 1), p_value


def _encode_column(column: pd.Series, degree: int) -> np.ndarray:
    """Return indicators of the classes, or powers of the centered ranks of a float column."""
    if not pd.api.types.is_float_dtype(column):
        return pd.get_dummies(column).to_numpy(float)
    return np.power.outer(2 * column.rank(pct=True).to_numpy() - 1, np.arange(1, degree + 1))


def _test_partial_ranks(
    scores: pd.DataFrame, values: pd.Series, covariates: pd.DataFrame
) -> list[tuple[float, float]]:
    """Return each score's partial measure and p-value. Numeric covariates enter as cubics."""
    terms = [np.ones((len(values), 1)), *(_encode_column(x, 3) for _, x in covariates.items())]
    basis = scipy.linalg.orth(np.hstack(terms), _RANK_TOLERANCE)
    ranks, predictors = (
        matrix - basis @ (basis.T @ matrix)
        for matrix in (scores.rank().to_numpy(), _encode_column(values, 1))
    )
    vectors, lengths, _ = np.linalg.svd(predictors, full_matrices=False)
    vectors = vectors[:, lengths > _RANK_TOLERANCE * len(values)]
    degrees = vectors.shape[1], len(values) - basis.shape[1] - vectors.shape[1]
    if not degrees[0] or degrees[1] < _MIN_RESIDUAL_DEGREES:
        return [(np.nan, np.nan)] * len(scores.columns)
    totals = np.square(ranks).sum(0)
    fractions = np.square(vectors.T @ ranks).sum(0) / np.where(totals > 1e-6, totals, np.nan)
    # The F test, in terms of the fraction of the variance that is explained.
    p_values = scipy.stats.beta.sf(fractions, degrees[0] / 2, degrees[1] / 2)
    if pd.api.types.is_float_dtype(values):
        fractions = np.copysign(np.sqrt(fractions), predictors[:, 0] @ ranks)
    return list(zip(fractions, p_values, strict=True))
