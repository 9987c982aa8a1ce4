"""The training, validation and test sets that all methods of a comparison share."""

import math
from dataclasses import dataclass

import numpy as np

from torchfos.base.errors import InputError
from torchfos.stats.covariates import Residualizer
from torchfos.stats.design import Design, stratify_groups
from torchfos.stats.folds import check_covariate_count, plan_folds
from torchfos.stats.options import ValidationOptions
from torchfos.stats.outcome import ClassOutcome, Outcome

TEST_FRACTION, VALIDATION_FRACTION, TRAIN_FRACTION = 0.3, 0.2, 0.5


@dataclass(frozen=True, eq=False)
class Split:
    """The row indices that fit the candidates, select one of them, and evaluate it."""

    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray


def plan_splits(outcome: Outcome, design: Design, split_count: int, seed: int) -> list[Split]:
    """Return `split_count` stratified splits that keep groups whole.

    With a fixed split or sites, the design's test sets are used in turn, each equally often.
    """
    groups, rng = design.encode_groups(len(outcome)), np.random.default_rng(seed)
    splits = []
    if design.test is None and design.sites is None:
        for _ in range(split_count):
            quantiles = _draw_quantiles(outcome.strata, groups, rng)
            bins = np.digitize(quantiles, [TEST_FRACTION, TEST_FRACTION + VALIDATION_FRACTION])
            splits.append(Split(*(np.flatnonzero(bins == index) for index in (2, 1, 0))))
    else:
        folds = plan_folds(outcome, design, ValidationOptions())
        folds = [fold for fold in folds if outcome.count_minority_groups(groups, fold.test)]
        if not folds:
            raise InputError("a comparison needs a test set with all classes; change the split")
        fraction = VALIDATION_FRACTION / (VALIDATION_FRACTION + TRAIN_FRACTION)
        for fold in folds * math.ceil(split_count / len(folds)):
            rows = np.flatnonzero(fold.train)
            is_held_out = _draw_quantiles(outcome.strata[rows], groups[rows], rng) < fraction
            splits.append(Split(rows[~is_held_out], rows[is_held_out], np.flatnonzero(fold.test)))
    for split in splits:
        _check_split(split, outcome, groups, design)
    return splits


def _draw_quantiles(strata: np.ndarray, groups: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return (n,) values in (0, 1), evenly spaced over the permuted groups of each stratum."""
    groups = np.unique(groups, return_inverse=True)[1]
    quantiles = np.empty(groups.max() + 1)
    for stratum in stratify_groups(strata, groups):
        quantiles[stratum] = (rng.permutation(len(stratum)) + 0.5) / len(stratum)
    return quantiles[groups]


def _check_split(split: Split, outcome: Outcome, groups: np.ndarray, design: Design) -> None:
    scope = "of one class" if isinstance(outcome, ClassOutcome) else "in each half of the target"
    for name, rows in vars(split).items():
        min_count = 2 if name == "train" else 1
        if (group_count := outcome.count_minority_groups(groups, rows)) < min_count:
            raise InputError(
                f"a comparison's {name} set has {group_count} unrelated subjects {scope}, and "
                f"needs {min_count}; the cohort is too small to be split into three sets"
            )
    counts = np.bincount(split.train, minlength=len(outcome))
    check_covariate_count(Residualizer(design.covariates, counts), len(split.train))
