import numpy as np
import pytest

from torchfos import InputError
from torchfos.stats.covariates import Covariates
from torchfos.stats.design import Design
from torchfos.stats.folds import plan_folds
from torchfos.stats.options import ValidationOptions
from torchfos.stats.outcome import BinaryOutcome

SUBJECTS = np.arange(40)
LABELS = SUBJECTS % 2 == 1


@pytest.mark.parametrize("seed", range(5))
def test_each_repeat_partitions_whole_groups(seed):
    groups = np.random.default_rng(seed).integers(20, size=40)
    options = ValidationOptions(repeat_count=2, seed=seed)
    folds = plan_folds(BinaryOutcome(LABELS), Design(groups), options)
    assert (sum(fold.test for fold in folds) == 2).all()
    assert not any(np.isin(groups[fold.test], groups[fold.train]).any() for fold in folds)
    assert not np.array_equal(folds[0].test, folds[5].test)


def test_small_class_reduces_fold_count():
    folds = plan_folds(BinaryOutcome(SUBJECTS < 4), Design(), ValidationOptions(repeat_count=1))
    assert [fold.test[:4].sum() for fold in folds] == [1, 1, 1, 1]


def test_site_fold_excludes_relatives_from_training():
    design = Design(np.r_[0, SUBJECTS[1:-1], 0], sites=SUBJECTS // 10)
    fold = plan_folds(BinaryOutcome(LABELS), design, ValidationOptions())[0]
    assert np.flatnonzero(~fold.train).tolist() == [*range(10), 39]


@pytest.mark.parametrize(
    ("labels", "design", "message"),
    [
        (SUBJECTS < 3, Design(), "smaller class has 3 subjects"),
        (SUBJECTS < 0, Design(), "smaller class has 0 subjects"),
        (SUBJECTS / 10, Design(), "must be boolean"),
        (LABELS, Design(SUBJECTS % 4), "smaller class has 2 groups"),
        (LABELS, Design(SUBJECTS[1:]), "39 values of groups"),
        (LABELS, Design(SUBJECTS // 2, test=SUBJECTS < 9), "group '4' has subjects in both"),
        (LABELS, Design(test=SUBJECTS < 1), "no test set contains both"),
        (LABELS, Design(sites=SUBJECTS < 2), "without site 'False' has 1 subjects"),
        (LABELS, Design(covariates=Covariates({"dose": 2.0 * LABELS})), "determine the label"),
        (LABELS, Design(covariates=Covariates({}, {"id": SUBJECTS})), "too many"),
        (LABELS, Design(covariates=Covariates({"age": np.r_[1:40, np.nan]})), "'age'.*row 39"),
    ],
)
def test_invalid_design_raises_input_error(labels, design, message):
    with pytest.raises(InputError, match=message):
        plan_folds(BinaryOutcome(labels), design, ValidationOptions())
