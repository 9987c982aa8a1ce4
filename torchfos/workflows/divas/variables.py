"""The covariates and outcomes of a DIVAS study, from its table of subjects."""

from contextlib import suppress
from typing import Any

lazy import pandas as pd

from torchfos.base.errors import ErrorCollector, InputError
from torchfos.cohort.metadata import parse_covariates
from torchfos.config.divas import DivasConfig
from torchfos.io.tables.table import Table
from torchfos.stats.covariates import MAX_UNCONDITIONAL_CODE_COUNT, is_integer_coded


def find_incomplete_subjects(config: DivasConfig, table: Table) -> dict[str, str]:
    """Return, by id, the reason to drop each subject of `table` who lacks a covariate."""
    return {
        subject: f"has no {name}"
        for name in config.covariates
        for subject in _read_column(config, table, name).loc[pd.isna].index
    }


def read_covariates(config: DivasConfig, table: Table, ids: list[str]) -> pd.DataFrame | None:
    """Return the covariates of the subjects `ids`, or None if `config` lists none."""
    columns = {}
    for name in config.covariates:
        values = list(_read_column(config, table, name)[ids])
        columns[name] = pd.Categorical(values) if name in config.categorical else values
    return parse_covariates(columns, ids, str(table.path), config.continuous)


def read_outcomes(config: DivasConfig, table: Table, ids: list[str]) -> dict[str, list[Any]]:
    """Return each outcome of the subjects `ids` as floats or text, with None for missing values.

    `color_by` is included unless it is a covariate or cannot be tested.
    """
    outcomes, errors = {}, ErrorCollector()
    names = (
        [config.color_by] if config.color_by and config.color_by not in config.covariates else []
    )
    for name in dict.fromkeys([*config.outcomes, *names]):
        with errors.collect_errors() if name in config.outcomes else suppress(InputError):
            column = _read_column(config, table, name)[ids]
            value_count = column.nunique()
            if value_count < 2 or (column.dtype != float and 2 * value_count > column.count()):
                raise InputError(
                    f"{table.format_column(name)}: has {value_count} distinct values in "
                    f"{column.count()} subjects; an outcome must vary, with several per class"
                )
            outcomes[name] = [None if pd.isna(value) else value for value in column]
    errors.raise_if_any()
    return outcomes


def _read_column(config: DivasConfig, table: Table, name: str) -> pd.Series:
    """Return the column `name` by id: floats for a quantity, and otherwise text."""
    if name in config.categorical or not (name in config.continuous or table.is_numeric(name)):
        return pd.Series(table.get_text(name), table.ids, object)
    column = pd.Series(table.parse_numbers(name), table.ids)
    # An outcome with many integer values is a score, whose order a test of classes would ignore.
    is_score = name not in config.covariates and column.nunique() > MAX_UNCONDITIONAL_CODE_COUNT
    if name in config.continuous or is_score or not is_integer_coded(name, column.dropna().values):
        return column
    return column.map("{:.0f}".format, na_action="ignore").astype(object)
