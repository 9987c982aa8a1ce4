"""Training and test sets that keep groups whole."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
lazy from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold

from torchfos.base.errors import InputError
from torchfos.stats.covariates import Covariates, Residualizer
from torchfos.stats.design import Design
from torchfos.stats.options import ValidationOptions
from torchfos.stats.outcome import ClassOutcome, Outcome

MIN_GROUPS_PER_CLASS = 3
"""The minimum in a training set."""


@dataclass(frozen=True, eq=False)
class Fold:
    """(n,) boolean masks. `repeat` and `index` count from 0; `site` names the site left out."""

    train: np.ndarray
    test: np.ndarray
    covariates: Covariates
    repeat: int = 0
    index: int = 0
    site: str = ""

    @cached_property
    def residualizer(self) -> Residualizer:
        return Residualizer(self.covariates, self.train)


def build_training_fold(train: np.ndarray, covariates: Covariates) -> Fold:
    """Return a fold that is fitted to the (n,) boolean mask `train` and has no test set."""
    return Fold(train, np.zeros_like(train), covariates)


def draw_test_masks(
    outcome: Outcome, groups: np.ndarray, fold_count: int, rng: np.random.RandomState
) -> np.ndarray:
    """Return (folds, n) stratified boolean test masks that keep `groups` whole."""
    fold_count, strata = min(fold_count, outcome.count_minority_groups(groups)), outcome.strata
    if np.bincount(strata).min() < fold_count:  # Only a target's bins can be so small.
        strata = np.zeros_like(strata)
    if len(np.unique(groups)) == len(groups):
        splits = StratifiedKFold(fold_count, shuffle=True, random_state=rng).split(strata, strata)
    else:
        splitter = StratifiedGroupKFold(fold_count, shuffle=True, random_state=rng)
        splits = splitter.split(strata, strata, groups)
    return np.array([np.isin(np.arange(len(strata)), test) for _, test in splits if len(test)])


def draw_inner_folds(
    outcome: Outcome, groups: np.ndarray, fold: Fold, fold_count: int, seed: int
) -> list[Fold]:
    """Return `fold_count` folds that divide the training set of `fold`."""
    train, rng = fold.train, np.random.RandomState(seed)
    masks = draw_test_masks(outcome.select_subjects(train), groups[train], fold_count, rng)
    tests = np.zeros((len(masks), len(train)), bool)
    tests[:, train] = masks
    return [Fold(train & ~test, test, fold.covariates, 0, i) for i, test in enumerate(tests)]


def plan_folds(outcome: Outcome, design: Design, options: ValidationOptions) -> list[Fold]:
    """Return the outer folds, or raise `InputError` if the subjects cannot be validated.

    It needs no features, so it can check a study before registration.
    """
    subject_count = len(outcome)
    for name in ("groups", "test", "sites"):
        if (column := getattr(design, name)) is not None and len(column) != subject_count:
            raise InputError(
                f"there are {len(column)} values of {name} for {subject_count} subjects"
            )
    groups = design.encode_groups(subject_count)
    unit = "subjects" if design.groups is None else "groups"
    _check_cohort_size(outcome, groups, unit)
    if design.test is not None:
        folds = [_build_fixed_fold(groups, design)]
    elif design.sites is not None:
        folds = _build_site_folds(groups, design)
    else:
        rng = np.random.RandomState(options.seed)
        folds = [
            Fold(~test, test, design.covariates, repeat, index)
            for repeat in range(options.get_repeat_count(subject_count))
            for index, test in enumerate(draw_test_masks(outcome, groups, options.fold_count, rng))
        ]
    _check_test_sets(folds, outcome)
    for fold in folds:
        _check_training_set(fold, outcome, groups, unit)
    return folds


def _check_cohort_size(outcome: Outcome, groups: np.ndarray, unit: str) -> None:
    if (group_count := outcome.count_minority_groups(groups)) > MIN_GROUPS_PER_CLASS:
        return
    if not isinstance(outcome, ClassOutcome):
        raise InputError(
            f"{len(np.unique(groups))} {unit} have a target; validation needs "
            f"{2 * MIN_GROUPS_PER_CLASS + 2}"
        )
    name, advice = "the smaller class", ""
    if len(outcome.names) > 2:
        name = f"the class '{outcome.names[int(np.argmin(outcome.count_groups(groups)))]}'"
        advice = ", so pool it with another or omit it under `classes`"
    raise InputError(
        f"{name} has {group_count} {unit}; validation needs {MIN_GROUPS_PER_CLASS + 1} of each "
        f"class{advice}"
    )


def _check_test_sets(folds: list[Fold], outcome: Outcome) -> None:
    pair_counts = np.sum([outcome.count_pairs(outcome.values[fold.test]) for fold in folds], 0)
    if pair_counts.all():
        return
    if not isinstance(outcome, ClassOutcome):
        raise InputError("the target is constant within each test set; change the split")
    first, second = (outcome.names[index] for index in outcome.pairs[pair_counts.argmin()])
    names = "classes" if len(pair_counts) == 1 else f"'{first}' and '{second}'"
    raise InputError(f"no test set contains both {names}, so there is no AUC; change the split")


def _check_training_set(fold: Fold, outcome: Outcome, groups: np.ndarray, unit: str) -> None:
    location = f"a training set without site '{fold.site}'" if fold.site else "a training set"
    has_classes = isinstance(outcome, ClassOutcome)
    if (group_count := outcome.count_minority_groups(groups, fold.train)) < MIN_GROUPS_PER_CLASS:
        shortage = f"{group_count} {unit} of one class, and needs {MIN_GROUPS_PER_CLASS}"
        if not has_classes:
            shortage = f"fewer than {2 * MIN_GROUPS_PER_CLASS} {unit}"
        raise InputError(
            f"{location} has {shortage}; use more subjects, more folds or another split"
        )
    check_covariate_count(fold.residualizer, fold.train.sum())
    residuals = fold.residualizer(outcome.encode_targets(outcome.values, fold.train))[fold.train]
    if torch.linalg.svdvals(residuals)[-1] < 1e-6 * len(residuals) ** 0.5:
        name = "label" if has_classes else "target"
        if not fold.covariates:
            raise InputError(f"the {name} is constant in {location}; change the split")
        scope = ", or one of its classes," if residuals.shape[1] > 1 else ""
        raise InputError(
            f"the covariates determine the {name}{scope} in {location}, so removing them removes "
            f"all signal; drop the covariate that encodes the {name}"
        )


def check_covariate_count(residualizer: Residualizer, training_size: int) -> None:
    """Raise `InputError` if the covariates leave too few degrees of freedom."""
    if (rank := residualizer.basis.shape[1]) > training_size - MIN_GROUPS_PER_CLASS:
        raise InputError(
            f"the covariates take {rank - 1} parameters, too many for a training set of "
            f"{training_size} subjects; drop one, or merge rare levels"
        )


def _build_fixed_fold(groups: np.ndarray, design: Design) -> Fold:
    test = np.asarray(design.test, bool)
    if (is_in_both := test & np.isin(groups, groups[~test])).any():
        raise InputError(
            f"group '{np.asarray(design.groups)[is_in_both][0]}' has subjects in both the training "
            "and the test set; move them to one set"
        )
    return Fold(~test, test, design.covariates)


def _build_site_folds(groups: np.ndarray, design: Design) -> list[Fold]:
    sites, folds = np.asarray(design.sites).astype(str), []
    for index, site in enumerate(np.unique(sites)):
        test = sites == site
        is_unrelated = ~np.isin(groups, groups[test])
        folds.append(Fold(is_unrelated, test, design.covariates, 0, index, str(site)))
    return folds
