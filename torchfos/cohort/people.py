"""The people of a longitudinal cohort: their visits, and their metadata with one row each.

A person's mean depends on when the visits were, and a slope's noise on how far apart they were. So
the visit schedule enters as covariates, or groups with different schedules would seem to differ.
"""

import logging
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
lazy import pandas as pd

from torchfos.base.errors import ErrorCollector, InputError
from torchfos.base.formatting import format_count, format_list
from torchfos.base.units import SLOPE_SUFFIX
from torchfos.cohort.metadata import SubjectMetadata
from torchfos.cohort.repeats import infer_person_ids
from torchfos.stats.longitudinal import PersonContrasts

logger = logging.getLogger(__name__)

MEAN_TIME, TIME_SPREAD, VISIT_COUNT = "mean time", "log time spread", "visit count"
SCHEDULE_NAMES = MEAN_TIME, TIME_SPREAD, VISIT_COUNT
#: A categorical covariate, so that labels are permuted among people whose slopes are as noisy.
SPREAD_STRATUM = "time spread stratum"
_MAX_STRATUM_COUNT, _MIN_STRATUM_SIZE, _STRATUM_RATIO = 4, 4, 1.5
#: Factors by which a new person's follow-up may lie outside the fit's range.
FOLLOW_UP_WARNING_RATIO, FOLLOW_UP_ERROR_RATIO = 1.5, 4


@dataclass(frozen=True)
class VisitSchedule:
    """What a model records about the visits of its training people.

    Attributes
    ----------
    follow_up_range : pair of float
        The 5th and 95th percentiles of the time from the first to the last visit.
    covariate_ranges : dict of pairs of float
        The covariates that are derived from the visits, and the bounds that they are clipped to.
    stratum_edges : list of float
        The values of `TIME_SPREAD` between the levels of `SPREAD_STRATUM`, which needs one.
    column : str or None
        The study's `time` column.
    """

    follow_up_range: tuple[float, float]
    covariate_ranges: dict[str, tuple[float, float]]
    stratum_edges: list[float]
    column: str | None = None


@dataclass(frozen=True, eq=False)
class People:
    """The p people of n `scans`, in the order of their first rows."""

    scans: SubjectMetadata
    ids: list[str]
    times: np.ndarray
    contrasts: PersonContrasts

    @classmethod
    def from_scans(cls, scans: SubjectMetadata) -> Self:
        """Group by id; if no id has two times, by id without a suffix such as `_ses-2`."""
        if (times := scans.time) is None:
            raise InputError(
                "time: the model uses each person's mean and slope, so give each scan's `time`"
            )
        ids = scans.ids
        if len(set(zip(ids, times.tolist(), strict=True))) == len(set(ids)):
            ids = [infer_person_ids([scan_id])[0] for scan_id in ids]
        contrasts = PersonContrasts.from_scans(ids, times)
        contrasts = contrasts.select_people(contrasts.first_rows.argsort())
        return cls(scans, [ids[row] for row in contrasts.first_rows], times, contrasts)

    def __len__(self) -> int:
        return len(self.ids)

    @cached_property
    def person_indices(self) -> np.ndarray:
        """The (n,) index of each scan's person."""
        return self.contrasts.means.argmax(0)

    @cached_property
    def scan_rows(self) -> list[np.ndarray]:
        """The rows of each person's scans, by increasing time."""
        rows = map(np.flatnonzero, self.contrasts.means)
        return [own[self.times[own].argsort(kind="stable")] for own in rows]

    @cached_property
    def follow_ups(self) -> np.ndarray:
        """The (p,) times from the first to the last visit."""
        return np.array([np.ptp(self.times[rows]) for rows in self.scan_rows])

    def format_people(self, mask: np.ndarray) -> str:
        """Return the count and the ids of the people in the (p,) boolean `mask`."""
        ids = [self.ids[index] for index in np.flatnonzero(mask)]
        return f"{format_count(len(ids), 'person', 'people')} ({format_list(ids)})"

    def average_values(self, values: np.ndarray) -> np.ndarray:
        """Return the (p,) means of (n,) `values`; NaN for a person who lacks one."""
        return self.contrasts.summarize_values(torch.tensor(values))[0].numpy()

    def describe_visits(self) -> str:
        """Return a line with the count of people, and the ranges of their scans and follow-ups."""
        counts, follow_ups = np.bincount(self.person_indices), self.follow_ups
        return (
            f"people: {len(self):,}, with {counts.min()} to {counts.max()} scans over "
            f"{follow_ups.min():.3g} to {follow_ups.max():.3g} units of time"
        )

    def check_visits(self) -> None:
        """Raise `InputError` unless each person has two times and one value of `split`."""
        errors = ErrorCollector()
        if (is_single := self.follow_ups == 0).all():
            errors.append(
                f"time: there is only one visit of {self.format_people(is_single)}, and a slope "
                "needs scans at two times; give the scans of a person the same id"
            )
        elif is_single.any():
            errors.append(
                f"time: there is only one visit of {self.format_people(is_single)}, and a slope "
                "needs scans at two times; list these ids under `exclude`, or omit `time`"
            )
        split = self.scans.split
        if split is not None and (is_changed := self.contrasts.find_changes(split)).any():
            errors.append(
                f"validation.split: changes between the visits of {self.format_people(is_changed)}"
                "; give each person one value, and list a changing scanner under `covariates`"
            )
        errors.raise_if_any()

    def build_schedule(self) -> VisitSchedule:
        """Select the derived covariates that vary, and that earlier ones do not determine."""
        frame, ranges = self.scans.covariates, {}
        listed = [] if frame is None else [x for _, x in frame.items() if x.dtype == float]
        basis = [np.ones(len(self)), *(self.contrasts.means @ x.to_numpy() for x in listed)]
        columns = self.derive_covariates()
        edges = _choose_stratum_edges(columns[TIME_SPREAD])
        basis += [columns[TIME_SPREAD] > edge for edge in edges]
        for name, values in columns.items():
            centered, matrix = values - values.mean(), np.column_stack(basis)
            residuals = centered - matrix @ np.linalg.lstsq(matrix, centered)[0]
            if residuals.std() <= max(1e-4 * values.std(), 1e-9 * max(1, np.abs(values).max())):
                continue
            if frame is not None and name in frame:
                raise InputError(f"covariates: '{name}' is derived from `time`; rename the column")
            basis.append(centered)
            # Whole standard deviations, as the extreme values would be single people's.
            radius = np.ceil(np.abs(centered).max() / values.std()) * values.std()
            ranges[name] = float(values.mean() - radius), float(values.mean() + radius)
        low, high = (float(f"{x:.2g}") for x in np.percentile(self.follow_ups, (5, 95)))
        return VisitSchedule((low, high), ranges, edges)

    def derive_covariates(self) -> dict[str, np.ndarray]:
        """Return (p,) columns: the visit schedule, and the slope of each numeric covariate.

        The spread is sqrt(sum (t - mean)^2), the reciprocal of the slope's relative standard error.
        """
        means, slopes = self.contrasts.means, self.contrasts.slopes
        columns = {
            MEAN_TIME: means @ self.times,
            TIME_SPREAD: -np.log(np.linalg.norm(slopes, axis=1)),
            VISIT_COUNT: np.bincount(self.person_indices).astype(float),
        }
        for name, column in () if self.scans.covariates is None else self.scans.covariates.items():
            if column.dtype == float:
                _, rates = self.contrasts.summarize_values(torch.tensor(column.to_numpy()))
                columns[f"{name}{SLOPE_SUFFIX}"] = rates.numpy()
        return columns

    def summarize_metadata(self, schedule: VisitSchedule) -> SubjectMetadata:
        """Return one row per person, with the derived covariates of `schedule`.

        A number becomes its mean. A level that changes becomes the sequence of levels,
        and a label that changes is missing.
        """
        first, columns = self.scans.select_subjects(self.contrasts.first_rows), {}
        for name, column in () if self.scans.covariates is None else self.scans.covariates.items():
            values = column.to_numpy()
            if column.dtype == float:
                columns[name] = self.average_values(values)
            else:
                sequences = [values[rows].tolist() for rows in self.scan_rows]
                levels = [" > ".join(x) if len(set(x)) > 1 else x[0] for x in sequences]
                columns[name] = pd.Categorical(levels)
        for name, values in self.derive_covariates().items():
            if name in schedule.covariate_ranges:
                columns[name] = values.clip(*schedule.covariate_ranges[name])
            if name == TIME_SPREAD and schedule.stratum_edges:
                strata = np.searchsorted(schedule.stratum_edges, values)
                columns[SPREAD_STRATUM] = pd.Categorical(strata.astype(str))
                # The training set of a fixed split may lack a stratum.
                first = replace(first, new_levels=(*first.new_levels, SPREAD_STRATUM))
        labels = self.scans.labels
        if labels is not None and (is_changed := self.contrasts.find_changes(labels)).any():
            labels = labels[self.contrasts.first_rows].astype(object)
            labels[is_changed] = None
            first = replace(first, labels=labels)
        has_groups = first.groups is not None and len(set(first.groups)) < len(self)
        return replace(
            first,
            ids=self.ids,
            covariates=pd.DataFrame(columns) if columns else None,
            groups=first.groups if has_groups else None,
            time=None,
            target=None if (target := self.scans.target) is None else self.average_values(target),
        )

    def check_follow_ups(self, schedule: VisitSchedule, accepted_ids: Collection[str]) -> None:
        """Reject follow-ups that suggest another unit of time than the fit's; warn of others."""
        (low, high), follow_ups = schedule.follow_up_range, self.follow_ups
        ratios = np.maximum(low / follow_ups, follow_ups / high)
        is_accepted = self.contrasts.means @ np.isin(self.scans.ids, list(accepted_ids)) > 0

        def describe_mismatch(mask: np.ndarray) -> str:
            return (
                f"time: the follow-up of {self.format_people(mask)} is "
                f"{format_list([f'{x:.3g}' for x in follow_ups[mask]])}, against {low:g} to "
                f"{high:g} in the fit"
            )

        if (is_rejected := (ratios > FOLLOW_UP_ERROR_RATIO) & ~is_accepted).any():
            raise InputError(
                f"{describe_mismatch(is_rejected)}; convert `time` to the fit's unit or, if it is "
                "in that unit, list the ids under `accept`"
            )
        if (is_unusual := ratios > FOLLOW_UP_WARNING_RATIO).any():
            logger.warning(f"{describe_mismatch(is_unusual)}, so the fit's accuracy may not hold")
        if bounds := schedule.covariate_ranges.get(MEAN_TIME):
            means = self.contrasts.means @ self.times
            if (is_outside := means != means.clip(*bounds)).any():
                logger.warning(
                    f"time: the mean of {self.format_people(is_outside)} is outside the fit's "
                    f"range, {bounds[0]:.4g} to {bounds[1]:.4g}; check that it has the same origin"
                )


def _choose_stratum_edges(log_spreads: np.ndarray) -> list[float]:
    """Divide the central 95% of (p,) `log_spreads` evenly, and merge strata that are too small."""
    low, high = np.percentile(log_spreads, (2.5, 97.5))
    count = min(_MAX_STRATUM_COUNT, int(np.ceil((high - low) / np.log(_STRATUM_RATIO))))
    edges = [-np.inf]
    for edge in np.linspace(low, high, count + 1)[1:-1].tolist():
        is_above = log_spreads > edge
        if min((~is_above & (log_spreads > edges[-1])).sum(), is_above.sum()) >= _MIN_STRATUM_SIZE:
            edges.append(edge)
    return edges[1:]
