"""Per-subject metadata: ids, labels, covariates, groups and split."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
lazy import pandas as pd

from torchfos.base.errors import ErrorCollector, InputError
from torchfos.base.formatting import format_count, format_list
from torchfos.cohort.labels import find_inconsistent_spellings
from torchfos.cohort.repeats import infer_person_ids, remove_side_suffix
from torchfos.stats.covariates import is_integer_coded

_QUANTITY = re.compile(r"[-+]?\d+(?:[.,]\d+)?\s*(\D{1,12}\d?)")
_DATE = re.compile(r"\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}\b")
_COMPACT_DATE = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])([0-3]\d)?(\.0)?")
_MIN_QUANTITY_VALUE_COUNT = 8
TIME_REMEDY = "give the time as a number, such as the years since the first visit"

type CovariateTable = pd.DataFrame  # A dataclass evaluates annotations, which would import pandas.


@dataclass(frozen=True, eq=False)
class SubjectMetadata:
    """The per-subject data other than geometry and maps. `Cohort` documents the attributes."""

    ids: list[str]
    labels: np.ndarray | None = None
    covariates: CovariateTable | None = None
    groups: np.ndarray | None = None
    split: np.ndarray | None = None
    files: dict[str, list[str]] = field(default_factory=dict)
    new_levels: tuple[str, ...] = ()
    time: np.ndarray | None = None
    target: np.ndarray | None = None
    target_name: str = "target"

    def __len__(self) -> int:
        return len(self.ids)

    def select_subjects(self, rows: np.ndarray) -> SubjectMetadata:
        """Return the metadata of the subjects at the indices `rows`."""
        covariates = self.covariates
        return SubjectMetadata(
            [self.ids[row] for row in rows],
            None if self.labels is None else self.labels[rows],
            None if covariates is None else covariates.iloc[rows].reset_index(drop=True),
            None if self.groups is None else self.groups[rows],
            None if self.split is None else self.split[rows],
            {key: [paths[row] for row in rows] for key, paths in self.files.items()},
            self.new_levels,
            None if self.time is None else self.time[rows],
            None if self.target is None else self.target[rows],
            self.target_name,
        )

    def format_subject(self, row: int, key: str = "surfaces") -> str:
        """Return a subject's id for messages, with its files for `surfaces` or `maps.NAME`."""
        files = f": {self.files[key][row]}" if key in self.files else ""
        return f"subject {self.ids[row]}{files}"


def parse_ids(ids: Any, subject_count: int) -> list[str]:
    """Convert `ids` to text; the default is the row indices."""
    if ids is None:
        return [str(row) for row in range(subject_count)]
    values = _parse_column("ids", ids, subject_count)
    if None in values:
        raise InputError(f"ids: row {values.index(None)} has no id")
    return [str(value) for value in values]


def check_row_order(key: str, values: Any, ids: list[str]) -> None:
    """Raise if the index of `values`, or of a column of it, has the `ids` in another order."""
    for column in values.values() if isinstance(values, dict) else [values]:
        # An unnamed integer index holds row numbers, which sorting a table permutes.
        if hasattr(column, "iloc") and (column.index.name or column.index.dtype.kind != "i"):
            index = list(map(str, column.index))
            if index != ids and sorted(index) == sorted(ids):
                raise InputError(
                    f"{key}: its index has the `ids` in another order, but rows pair by position; "
                    "align it first, with .loc[ids]"
                )


def parse_labels(labels: Any, ids: list[str], location: str = "labels") -> np.ndarray | None:
    """Return (n,) labels in their own dtype, or as objects if some are missing."""
    if labels is None:
        return None
    values = _parse_column(location, labels, len(ids))
    ErrorCollector(find_inconsistent_spellings(values, ids, location)).raise_if_any()
    return np.array(values, None if len(set(map(type, values))) == 1 else object)


def parse_target(target: Any, ids: list[str], location: str = "target") -> np.ndarray | None:
    """Return the (n,) float64 values of a target, with NaN where one is missing."""
    if target is None:
        return None
    values = _parse_column(location, target, len(ids))
    if invalid := [
        f"{subject} ({value!r})"
        for subject, value in zip(ids, values, strict=True)
        if not (value is None or (isinstance(value, int | float) and np.isfinite(value)))
    ]:
        raise InputError(
            f"{location}: is not a number for {format_list(invalid)}; give classes as `labels`"
        )
    return np.array(values, np.float64)


def parse_time(time: Any, ids: list[str], location: str = "time") -> np.ndarray | None:
    """Return the scans' (n,) float64 times."""
    if time is None:
        return None
    values = _parse_column(location, time, len(ids))
    # NumPy converts its dates to integers, and 20191231 is not 8,870 days before 20200101.
    if np.asarray(_convert_tensors(time)).dtype.kind in "mM" or all(
        _COMPACT_DATE.fullmatch(str(value)) for value in values
    ):
        raise InputError(f"{location}: has dates or durations; {TIME_REMEDY}")
    if invalid_ids := [
        subject
        for subject, value in zip(ids, values, strict=True)
        if not (isinstance(value, int | float) and np.isfinite(value))
    ]:
        subjects = format_list(list(dict.fromkeys(invalid_ids)))
        raise InputError(f"{location}: is not a number for {subjects}; {TIME_REMEDY}")
    return np.array(values, np.float64)


def parse_split(split: Any, ids: list[str], location: str = "split") -> np.ndarray | None:
    """Return (n,) fold names as text, with None for missing values."""
    labels = parse_labels(split, ids, location)
    if labels is None:
        return None
    return np.array([None if value is None else str(value) for value in labels.tolist()], object)


def parse_groups(groups: Any, ids: list[str], location: str = "groups") -> np.ndarray | None:
    """Return (n,) names that are equal for rows linked by group or person; None without links."""
    person_ids = infer_person_ids(list(map(remove_side_suffix, ids)))
    if groups is None:
        return np.array(person_ids, object) if len(set(person_ids)) < len(ids) else None
    group_names = _parse_column(location, groups, len(ids))
    ErrorCollector(find_inconsistent_spellings(group_names, ids, location)).raise_if_any()
    parents: dict[str, str] = {}

    def find_root(name: str) -> str:
        while parents.get(name, name) != name:
            name = parents[name]
        return name

    # A subject without a group forms a group of one.
    singleton_names = [f"subject {subject}" for subject in person_ids]
    for group, subject in zip(group_names, singleton_names, strict=True):
        if group is not None:
            parents[find_root(subject)] = find_root(str(group))
    return np.array([find_root(subject) for subject in singleton_names], object)


def parse_covariates(
    covariates: Any, ids: list[str], location: str = "covariates", continuous: Collection[str] = ()
) -> pd.DataFrame | None:
    """Return a frame of float64 and categorical columns without missing values.

    Integer codes are categorical, unless their column is among `continuous`.
    """
    if covariates is None:
        return None
    try:
        frame = pd.DataFrame(_convert_tensors(covariates))
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{location}: give a DataFrame, a dict of columns or an array ({error})"
        ) from None
    if frame.columns.empty:
        return None
    names = [str(name) for name in frame.columns]
    if duplicates := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"{location}: {format_list(duplicates)} is given twice")
    errors, columns = ErrorCollector(), dict[str, Any]()
    for name, (_, column) in zip(names, frame.items(), strict=True):
        key = f"{location}: column '{name}'"
        values = _parse_column(key, column, len(ids))
        missing_ids = [
            subject
            for subject, value in zip(ids, values, strict=True)
            if value in (None, np.inf, -np.inf)
        ]
        if missing_ids:
            errors.append(
                f"{key}: is missing for {format_count(len(missing_ids), 'subject')} "
                f"({format_list(missing_ids)}); fill it in, or omit those subjects or the column"
            )
        elif column.dtype != "category" and all(isinstance(value, int | float) for value in values):
            columns[name] = numbers = np.array(values, np.float64)
            if name not in continuous and is_integer_coded(name, numbers):
                columns[name] = pd.Categorical([f"{number:.0f}" for number in numbers + 0.0])
        elif column.dtype != "category" and len({isinstance(value, str) for value in values}) > 1:
            errors.append(f"{key}: mixes numbers and text; make it one or the other")
        elif column.dtype != "category" and _is_quantity_as_text(values):
            errors.append(
                f"{key}: has quantities or dates as text, such as '{values[0]}'; write plain "
                "numbers, or list it under `categorical` (in Python, give it that dtype)"
            )
        else:
            errors += find_inconsistent_spellings(values, ids, key)
            columns[name] = pd.Categorical([str(value) for value in values])
    errors.raise_if_any()
    return pd.DataFrame(columns)


def _is_quantity_as_text(values: list[Any]) -> bool:
    """Return whether `values` are many dates, or many numbers with one unit, as in `72 y`."""
    texts = set(map(str, values))
    if len(texts) < _MIN_QUANTITY_VALUE_COUNT:
        return False
    units = {match and match[1] for match in map(_QUANTITY.fullmatch, texts)}
    return all(map(_DATE.match, texts)) or (len(units) == 1 and None not in units)


def parse_covariate_names(key: str, names: Any, covariates: pd.DataFrame | None) -> tuple[str, ...]:
    """Return `names`, one or several, after checking that they are columns of `covariates`."""
    names = (names,) if isinstance(names, str) else tuple(map(str, names))
    if unknown := [name for name in names if covariates is None or name not in covariates]:
        raise InputError(f"{key}: {format_list(unknown)} is not among `covariates`")
    return names


def _convert_tensors(values: Any) -> Any:
    if isinstance(values, dict):
        return {name: _convert_tensors(column) for name, column in values.items()}
    return values.numpy(force=True) if isinstance(values, torch.Tensor) else values


def _parse_column(key: str, values: Any, subject_count: int) -> list[Any]:
    """Return `subject_count` Python scalars, with None for every type of missing value."""
    array = np.asarray(_convert_tensors(values), object)
    if array.shape not in ((subject_count,), (subject_count, 1)):
        raise InputError(
            f"{key}: must have one value for each of {subject_count:,} subjects, not shape "
            f"{array.shape}"
        )
    return [_convert_scalar(value) for value in array.ravel()]


def _convert_scalar(value: Any) -> Any:
    if isinstance(value, np.generic | torch.Tensor):
        value = value.item()
    if isinstance(value, bytes):
        value = value.decode()
    if isinstance(value, str):
        return value or None
    return None if not isinstance(value, int) and pd.isna(value) else value
