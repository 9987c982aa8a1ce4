"""The `pca` command and `torchfos.fit_pca`."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd

from torchfos.base.errors import ErrorCollector, InputError
from torchfos.base.formatting import format_list
from torchfos.cohort.cohort import Cohort
from torchfos.cohort.loading.subject_table import remove_excluded_subjects
from torchfos.config.loader import load_config
from torchfos.config.study import PcaSettings, StudyConfig
from torchfos.execution.resources import use_execution_context
from torchfos.io.files import FilePath
from torchfos.io.tables.table import read_table, write_table
from torchfos.results.pca_result import JOINT
from torchfos.store.layout import PCA_DIRECTORY, PCA_PROJECTED_FILE
from torchfos.workflows.check import CheckedStudy, check_study, parse_study
from torchfos.workflows.label_free import (
    CohortSource,
    check_source,
    commit_subdirectory,
    register_all_subjects,
)
from torchfos.workflows.pca_model import PcaModel, build_pca_model
from torchfos.workflows.repeats import group_repeats
from torchfos.workflows.study_summary import build_label_column, summarize_study
lazy from torchfos.report.pca_report import write_pca_report

_MIN_SUBJECT_COUNT = 3
# For the columns that are compared with the scores by default.
_MAX_CLASS_COUNT, _MAX_COLUMN_COUNT = 12, 50


def fit_pca(
    source: CohortSource,
    *,
    modes: int | None = None,
    output: FilePath | None = None,
    new_template: bool = False,
    local: bool = False,
    **settings: Any,
) -> PcaModel:
    """Find the principal modes of shape, of each map, and of all together. No labels are needed.

    Parameters
    ----------
    source : path, dict or Cohort
        The scores are compared with a study's columns, or a Cohort's labels and covariates.
    modes : int, optional
        How many modes of each block are drawn and tested; by default `pca.modes`, or 5.
    output, new_template, local, **settings
        As for `fit`. With a run directory, the results and the report are written to its `pca`.

    Examples
    --------
    >>> model = fit_pca("study.yaml")
    >>> surface, maps = model.synthesize([2, 0, -1])
    >>> model.transform(Cohort.from_study("new.yaml"))
    """
    with use_execution_context():
        mode_count = None if modes is None else load_config({"modes": modes}, PcaSettings).modes
        study = check_source(source, output, settings, local=local)
        return _fit_checked_study(study, mode_count, None, new_template)


def run_pca(config: StudyConfig, projected_study: Path | None, *, new_template: bool) -> PcaModel:
    """Fit a study's model, and project the subjects of another study on it."""
    with use_execution_context():
        study, new_subjects = check_study(config, "analyze"), None
        if projected_study:
            new_subjects = check_study(parse_study(projected_study, "predict"), "predict").cohort
        return _fit_checked_study(study, None, new_subjects, new_template)


def _fit_checked_study(
    study: CheckedStudy, mode_count: int | None, new_subjects: Cohort | None, new_template: bool
) -> PcaModel:
    if JOINT in study.cohort.maps:
        raise InputError(f"maps: '{JOINT}' stands for all blocks; give the map another name")
    _check_subject_count(len(study.cohort))
    settings = (study.config and study.config.pca) or PcaSettings()
    columns = _read_columns(study, settings)
    with register_all_subjects(study, new_template=new_template) as data:
        _check_subject_count(len(data.rows))
        columns = columns.iloc[data.rows].reset_index(drop=True)
        registered = group_repeats(data.registered, None, study.cohort.notes)
        model = build_pca_model(registered, study, columns, mode_count or settings.modes)
        if data.run:
            with commit_subdirectory(data.run, PCA_DIRECTORY) as output_directory:
                model.write_files(output_directory)
                if new_subjects:
                    table = model.transform(new_subjects)
                    write_table(output_directory / PCA_PROJECTED_FILE, table)
                summary = summarize_study(study, data.run, data.registered, data.rows)
                write_pca_report(output_directory, model, summary)
    return model


def _check_subject_count(subject_count: int) -> None:
    if subject_count < _MIN_SUBJECT_COUNT:
        raise InputError(f"PCA needs at least {_MIN_SUBJECT_COUNT} subjects, not {subject_count}")


def _read_columns(study: CheckedStudy, settings: PcaSettings) -> pd.DataFrame:
    """Return the float and categorical columns that the scores are compared with."""
    cohort, config = study.cohort, study.config
    columns: dict[Any, Any] = build_label_column(study)
    if cohort.target is not None:
        columns[cohort.metadata.target_name] = cohort.target
    if cohort.covariates is not None:
        columns |= dict(cohort.covariates.items())
    if config:
        table = remove_excluded_subjects(config, read_table(config.subjects, config.id))
        errors = ErrorCollector()
        for name in settings.columns or table.columns[:_MAX_COLUMN_COUNT]:
            with (
                errors.collect_errors("pca.columns: ") if settings.columns else suppress(InputError)
            ):
                text = table.get_text(name)
                class_count = len(set(text) - {None})
                if name in columns or (text == table.ids and not settings.columns):
                    continue
                if table.is_numeric(name):
                    columns[name] = table.parse_numbers(name)
                elif class_count <= min(_MAX_CLASS_COUNT, len(table) / 2):
                    columns[name] = text
                else:
                    examples = format_list(sorted(filter(None, set(text))))
                    raise InputError(f"'{name}' has too many classes: {examples}")
        errors.raise_if_any()
    return pd.DataFrame(columns, range(len(cohort)))
