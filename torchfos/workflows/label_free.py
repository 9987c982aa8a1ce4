"""Registration without labels, from which `pca` and `export` start."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from torchfos.cohort.cohort import Cohort
from torchfos.config.loader import StudySource
from torchfos.config.study import StudyConfig
from torchfos.execution.resources import use_execution_context
from torchfos.io.files import FilePath
from torchfos.store.run_directory import RunDirectory
from torchfos.workflows.blocks import check_map_blocks
from torchfos.workflows.check import CheckedStudy, check_study, check_unlabeled_cohort, parse_study
from torchfos.workflows.prepare import (
    handle_registration_failures,
    open_run,
    register_planned_subjects,
)
from torchfos.workflows.registered_cohort import RegisteredCohort
lazy from torchfos.workflows.submit import run_study

type CohortSource = StudySource | StudyConfig | Cohort


@dataclass(frozen=True, eq=False)
class RegisteredStudy:
    """The subjects with a valid registration, which are these `rows` of the study's cohort."""

    registered: RegisteredCohort
    rows: np.ndarray
    run: RunDirectory | None


def register_cohort(
    source: CohortSource,
    *,
    output: FilePath | None = None,
    new_template: bool = False,
    local: bool = False,
    **settings: Any,
) -> RegisteredCohort:
    """Bring all subjects of a study or a Cohort onto one template. No labels are needed.

    The parameters are those of `fit`. With a run directory, stored registrations are reused.

    Examples
    --------
    >>> registered = register_cohort("study.yaml")
    >>> registered.vertices.shape, registered.compute_gram("shape").shape
    """
    with use_execution_context():
        study = check_source(source, output, settings, local=local)
        with register_all_subjects(study, new_template=new_template) as data:
            return data.registered


def check_source(
    source: CohortSource, output: FilePath | None, settings: Mapping[str, Any], *, local: bool
) -> CheckedStudy:
    """Read and check a study or a cohort; `output` and `settings` override a study's."""
    if isinstance(source, Cohort):
        study = check_unlabeled_cohort(source, output, settings)
    else:
        config = parse_study(source, "analyze", {**settings, "output": output}, local=local)
        study = check_study(config, "analyze")
    check_map_blocks(study.cohort)
    return study


@contextmanager
def register_all_subjects(study: CheckedStudy, *, new_template: bool) -> Iterator[RegisteredStudy]:
    """Register here, or on the study's cluster, and keep the run directory locked."""
    if study.config and study.config.cluster and study.cohort.has_shape:
        run_study(study.config, "register", new_template=new_template, wait=True)
        new_template = False
    with open_run(study) as run:
        registered = register_planned_subjects(study, run, new_template=new_template)
        handle_registration_failures(registered, study.settings)
        yield RegisteredStudy(*registered.exclude_failures(), run)


@contextmanager
def commit_subdirectory(run: RunDirectory, name: str) -> Iterator[Path]:
    """Yield a directory for the results of the command `name`, which become its subdirectory."""
    with run.commit_results(name) as staging_directory:
        (staging_directory / name).mkdir()
        yield staging_directory / name
