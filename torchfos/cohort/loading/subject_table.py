"""The columns that a study uses from its subject table."""

import dataclasses
import re
from typing import Any

import numpy as np
lazy import pandas as pd

from torchfos.base.errors import ErrorCollector, InputError
from torchfos.cohort import metadata
from torchfos.cohort.labels import LabeledSubjects, choose_classes, choose_target
from torchfos.cohort.selection import find_included_rows, parse_id_list
from torchfos.config.study import StudyConfig
from torchfos.io.tables.table import Table

_INTEGER = re.compile(r"(0|-?[1-9]\d{0,14})([.,]0+)?")


def remove_excluded_subjects(config: StudyConfig, table: Table) -> Table:
    """Return `table` without the rows that `config.exclude` names."""
    parse_id_list("accept", config.accept, table.ids)
    rows = find_included_rows(config.exclude, table.ids)
    return dataclasses.replace(
        table,
        ids=[table.ids[row] for row in rows],
        line_numbers=[table.line_numbers[row] for row in rows],
        rows=[table.rows[row] for row in rows],
    )


def read_columns(config: StudyConfig, table: Table, errors: ErrorCollector) -> dict[str, Any]:
    """Return those of Cohort's `labels`, `groups`, `split` and `covariates` that are valid."""
    columns: dict[str, Any] = {}
    if config.label:
        with errors.collect_errors():
            columns["labels"] = read_labels(table, config.label.column)
    if config.target:
        with errors.collect_errors():
            columns["target"] = pd.Series(_read_target(table, config.target), name=config.target)
    for key, name, parse in (
        ("groups", config.groups, metadata.parse_groups),
        ("split", config.settings.validation.split, metadata.parse_split),
    ):
        if name:
            with errors.collect_errors():
                columns[key] = parse(table.get_text(name), table.ids, table.format_column(name))
    if config.time:
        with errors.collect_errors():
            times = _read_numbers(table, config.time, f"time: {metadata.TIME_REMEDY}")
            location = table.format_column(config.time)
            columns["time"] = metadata.parse_time(times, table.ids, location)
    covariates: dict[str, Any] = {}
    for name in config.covariates:
        with errors.collect_errors():
            is_numeric = name not in config.categorical and table.is_numeric(name)
            covariates[name] = table.parse_numbers(name) if is_numeric else table.get_text(name)
            if name in config.categorical:
                covariates[name] = pd.Categorical(covariates[name])
    if covariates:
        with errors.collect_errors():
            columns["covariates"] = metadata.parse_covariates(
                covariates, table.ids, str(table.path), config.continuous
            )
            columns["continuous"] = [name for name in config.continuous if name in covariates]
            columns["new_levels"] = config.new_levels
    for name in config.continuous:
        with errors.collect_errors("continuous: "):
            table.parse_numbers(name)
    return columns


def read_labels(table: Table, column: str) -> np.ndarray | None:
    """Return labels as ints if all are integers without leading zeros, and otherwise as text."""
    labels: list[Any] = table.get_text(column)
    if all(_INTEGER.fullmatch(label) for label in labels if label is not None):
        labels = [label and int(re.split("[.,]", label)[0]) for label in labels]
    return metadata.parse_labels(labels, table.ids, table.format_column(column))


def _read_target(table: Table, column: str) -> np.ndarray:
    return _read_numbers(table, column, "target: must be numbers; give classes as `label`")


def _read_numbers(table: Table, column: str, remedy: str) -> np.ndarray:
    try:
        return np.asarray(table.parse_numbers(column), np.float64)
    except InputError as error:
        table.get_text(column)  # An unknown column needs no advice.
        raise InputError(*error.problems, remedy) from None


def read_labeled_subjects(table: Table, config: StudyConfig) -> LabeledSubjects | None:
    """Select the target or the classes of a fit, each of which needs at least two subjects."""
    if name := config.target:
        return choose_target(_read_target(table, name), name, table.format_column(name))
    if not (label := config.label):
        return None
    labels, location = read_labels(table, label.column), table.format_column(label.column)
    labeled = choose_classes(labels, label.positive, label.negative, label.classes, location)
    for index, class_label in enumerate(labeled.definition.classes):
        if len(rows := labeled.rows[labeled.values == index]) < 2:
            raise InputError(
                f"{location}: the class '{class_label}' has only one subject, {table.ids[rows[0]]}"
            )
    return labeled
