"""Checks of a longitudinal fit that need no registration."""

from dataclasses import replace

import numpy as np
lazy import scipy.stats

from torchfos.base.errors import InputError
from torchfos.base.formatting import format_list
from torchfos.cohort.cohort import Cohort
from torchfos.cohort.metadata import SubjectMetadata
from torchfos.cohort.people import SCHEDULE_NAMES, People
from torchfos.estimators.options import ClassifierKind
from torchfos.stats.outcome import ContinuousOutcome, Outcome

#: Above this R^2 of the outcome on the visit schedule, too little of it is left to learn from.
MAX_SCHEDULE_R2 = 0.9
#: A follow-up below this fraction of the median gives a slope that is mostly noise.
MIN_FOLLOW_UP_FRACTION = 0.1
_ASSOCIATION_LEVEL = 0.01


def summarize_outcome[T: Outcome](outcome: T, people: People) -> T:
    """Return each person's class, or the mean of a continuous target."""
    if isinstance(outcome, ContinuousOutcome):
        return replace(outcome, values=people.average_values(outcome.values))
    return outcome.select_subjects(people.contrasts.first_rows)


def check_people(
    cohort: Cohort, rows: np.ndarray, outcome: Outcome, kind: ClassifierKind
) -> tuple[SubjectMetadata, Outcome]:
    """Return the metadata and the outcome of the people to fit, and append to `cohort.notes`.

    `outcome` has a value for each scan in `rows`. Without `time`, each scan is a subject.
    """
    scans = cohort.metadata.select_subjects(rows)
    if cohort.time is None:
        return scans, outcome
    is_continuous = isinstance(outcome, ContinuousOutcome)
    everyone, classes = People.from_scans(cohort.metadata), np.full(len(cohort), -1)
    classes[rows] = 0 if is_continuous else outcome.strata
    if (is_changed := everyone.contrasts.find_changes(classes)).any():
        problem = (
            "target: is missing in some of"
            if is_continuous
            else "label: changes or is missing between"
        )
        raise InputError(
            f"{problem} the visits of {everyone.format_people(is_changed)}. With `time`, a person "
            "has one outcome: repeat it in every row, such as that of the last visit, or list the "
            "ids under `exclude`"
        )
    people = People.from_scans(scans)
    people.check_visits()
    metadata = people.summarize_metadata(people.build_schedule())
    notes = []
    if not people.contrasts.is_constant(outcome.values):
        notes.append("target: changes between visits, so each person's mean is predicted")
    outcome = summarize_outcome(outcome, people)
    notes += _check_schedule(people, outcome, kind)
    median = np.median(people.follow_ups)
    if (is_short := people.follow_ups < MIN_FOLLOW_UP_FRACTION * median).any():
        notes.append(
            f"time: the follow-up of {people.format_people(is_short)} is under "
            f"{MIN_FOLLOW_UP_FRACTION:.0%} of the median, {median:.3g}; their slopes are mostly "
            "noise and weaken the fit, so consider listing them under `exclude`"
        )
    cohort.notes = list(dict.fromkeys([*cohort.notes, *notes]))
    return metadata, outcome


def _check_schedule(people: People, outcome: Outcome, kind: ClassifierKind) -> list[str]:
    """Raise if the visit schedule nearly determines the outcome; return a note if it is related.

    FQDA is rejected then, because covariates do not remove all of the slopes' unequal variance.
    """
    columns = people.derive_covariates()
    names = [name for name in SCHEDULE_NAMES if np.ptp(columns[name]) > 1e-9]
    if not names or not np.ptp(outcome.values.astype(float)):
        return []
    matrix = np.column_stack([scipy.stats.zscore(columns[name]) for name in names])
    targets = outcome.encode_targets(outcome.values, np.ones(len(outcome), bool)).numpy()
    targets = targets - targets.mean(0)
    coefficients, _, rank, _ = np.linalg.lstsq(matrix, targets, rcond=1e-7)
    r2 = float(np.square(matrix @ coefficients).sum() / np.square(targets).sum())
    if (residual_count := len(outcome) - rank - 1) < rank:
        return []
    description = f"the visit schedule ({format_list(names)}) explains {r2:.0%} of the outcome"
    if r2 > MAX_SCHEDULE_R2:
        raise InputError(
            f"time: {description}, so a difference in means or slopes could come from the schedule "
            "alone; list only the visits that all people have, or omit `time`"
        )
    shape = targets.shape[1] * np.array([rank, residual_count]) / 2
    if scipy.stats.beta.sf(r2, *shape) >= _ASSOCIATION_LEVEL:
        return []
    if kind == "fqda":
        raise InputError(
            f"time: {description}, and `model.kind: fqda` would detect the noisier slopes of a "
            "shorter follow-up; use flda, or list only the visits that all people have"
        )
    return [f"time: {description}; the fit is adjusted for it, which costs some power"]
