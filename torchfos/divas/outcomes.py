"""Subject-level variables: the covariates to remove, and the outcomes to test against scores."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
lazy import pandas as pd

from torchfos.base.errors import InputError
from torchfos.divas.permutation import MIN_ASSOCIATION_DRAWS, compute_score_associations
from torchfos.divas.subspaces import RANK_TOLERANCE, compute_left_svd, project_to_complement
from torchfos.stats.covariates import Covariates, is_integer_coded

type Variables = pd.DataFrame | pd.Series | Mapping[str, Any] | np.ndarray


@dataclass(frozen=True)
class Associations:
    """The associations of one outcome with r scores, adjusted for the covariates.

    Attributes
    ----------
    r_squared : (r,) the fraction of each score's variance that the outcome explains; for classes,
        this is eta squared
    correlations : (r,) signed; NaN for classes
    p_values : (r,) corrected over all scores and all outcomes
    subject_count : the number of subjects who have the outcome
    """

    r_squared: np.ndarray
    correlations: np.ndarray
    p_values: np.ndarray
    subject_count: int


def convert_to_frame(variables: Variables, parameter: str, subject_count: int) -> pd.DataFrame:
    """Return `variables` as a data frame; raise unless it has `subject_count` rows."""
    try:
        frame = pd.DataFrame(variables).rename(columns=str)
    except (TypeError, ValueError) as error:
        raise InputError(f"{parameter} must be named columns of equal length: {error}") from None
    if len(frame) != subject_count:
        raise InputError(f"{parameter} has {len(frame)} rows, for {subject_count} subjects")
    # Numbers among pd.NA would otherwise keep the object dtype, and be treated as classes.
    return frame.mask(frame.isna()).infer_objects()


def find_coded_columns(frame: pd.DataFrame, continuous: Collection[str]) -> list[str]:
    """Return the numeric columns of `frame` that hold codes, except those in `continuous`."""
    return [
        name
        for name, column in frame.select_dtypes("number").items()
        if name not in continuous
        and np.isfinite(values := column.to_numpy(float, na_value=np.nan)).all()
        and is_integer_coded(name, values)
    ]


def split_covariates(frame: pd.DataFrame, coded_names: Collection[str]) -> Covariates:
    """Return the numeric columns of `frame` that are not in `coded_names`, and all others."""
    if frame.isna().to_numpy().any():
        row, column = np.argwhere(frame.isna())[0]
        raise InputError(f"covariate '{frame.columns[column]}' has no value in row {row} (from 0)")
    codes = frame.select_dtypes("number").filter(list(coded_names))
    frame = frame.assign(**{name: codes[name].map("{:.15g}".format) for name in codes})
    numeric = frame.select_dtypes("number")
    categorical = frame.drop(columns=numeric.columns)
    return Covariates(
        {name: numeric[name].to_numpy(float) for name in numeric},
        {name: categorical[name].to_numpy(str) for name in categorical},
    )


def compute_associations(
    scores: torch.Tensor,
    outcome: pd.Series,
    design: torch.Tensor,
    weights: torch.Tensor,
    outcome_count: int,
    seed: int,
) -> Associations:
    """Test the (n, r) `scores` against one of `outcome_count` outcomes, where it is not missing.

    `design`, (n, q), has the covariates, and `weights`, (n,), the subject weights of the fit.
    """
    is_numeric = pd.api.types.is_any_real_numeric_dtype(outcome)
    is_present = np.isfinite(outcome.astype(float)) if is_numeric else outcome.notna()
    values = outcome[is_present] if is_numeric else pd.get_dummies(outcome[is_present])
    rows = torch.tensor(is_present.to_numpy(), device=scores.device)
    weights = weights[rows, None]
    design = compute_left_svd(torch.cat([weights, weights * design[rows]], 1))[0]
    matrix = torch.tensor(pd.DataFrame(values).to_numpy(float)).to(scores)
    matrix = torch.nn.functional.normalize(weights * (matrix - matrix.mean(0)), dim=0)
    residuals = project_to_complement(matrix, design)
    basis, singular_values = compute_left_svd(residuals)
    basis = basis[:, singular_values > 10 * RANK_TOLERANCE]
    undefined = np.full(scores.shape[1], np.nan)
    if not 0 < basis.shape[1] < len(basis) - design.shape[1]:
        return Associations(undefined, undefined, undefined, len(basis))
    scores = torch.nn.functional.normalize(project_to_complement(scores[rows], design), dim=0)
    draw_count = max(MIN_ASSOCIATION_DRAWS, 100 * outcome_count)
    r_squared, p_values = compute_score_associations(scores, basis, design, draw_count, seed)
    signs = (residuals[:, 0] @ scores).sign().numpy(force=True) if is_numeric else undefined
    p_values = (outcome_count * p_values).clip(max=1)
    return Associations(r_squared, signs * r_squared**0.5, p_values, len(basis))
