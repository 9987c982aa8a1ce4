"""The cohorts of the small runs that are kept for each format."""

import numpy as np

import torchfos
from helpers.studies import FAST_VALIDATION

CASES = {"landmarks": {}, "varifold": {"template_rounds": 1}}


def load_cohort(directory):
    data = dict(np.load(directory / "cohort.npz"))
    maps, covariates = {"thickness": data.pop("thickness")}, {"age": data.pop("age")}
    return torchfos.Cohort(**data, maps=maps, covariates=covariates)


def fit_run(directory, term, **overrides):
    settings = {"validation": FAST_VALIDATION, "registration": {"data_term": term} | CASES[term]}
    return torchfos.fit(
        load_cohort(directory), positive="AD", output=directory / term, **settings | overrides
    )
