"""From a checked study to a registered cohort: the run directory, the plan and registration."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import numpy as np

from torchfos.base.errors import InputError
from torchfos.cohort.labels import OutcomeDefinition
from torchfos.config.settings import Settings
from torchfos.config.study import StudyConfig
from torchfos.stats.outcome import Outcome
from torchfos.store.keys import build_registration_hasher
from torchfos.store.layout import PLAN_FILE
from torchfos.store.plan import Plan, hash_study, write_plan
from torchfos.store.registrations import RegistrationStore
from torchfos.store.run_directory import RunDirectory
from torchfos.workflows.check import CheckedStudy, Purpose, check_study
from torchfos.workflows.longitudinal import flag_single_visits, summarize_people
from torchfos.workflows.outcome import build_outcome
from torchfos.workflows.registered_cohort import (
    RegisteredCohort,
    build_registered_cohort,
    list_surfaces,
)
from torchfos.workflows.repeats import group_repeats
from torchfos.workflows.run_inputs import hash_inputs
from torchfos.workflows.template import choose_space
from torchfos.workflows.visits import summarize_outcome

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class AnalysisInput:
    """The subjects that have an outcome, without failed registrations.

    `settings` has the resolved data term. `run` is locked while `prepare_analysis` lasts.
    `rows` are the scans' indices in the study's cohort. With `time`, the subjects are people.
    """

    registered: RegisteredCohort
    outcome: Outcome
    definition: OutcomeDefinition
    settings: Settings
    run: RunDirectory | None
    rows: np.ndarray


@contextmanager
def prepare_analysis(study: CheckedStudy, *, new_template: bool = False) -> Iterator[AnalysisInput]:
    """Lock the run directory and register the subjects that have an outcome."""
    if not (labeled := study.labeled):
        raise InputError("label: this key is required to fit")
    with open_run(study) as run:
        registered = register_planned_subjects(study, run, new_template=new_template)
        registered = flag_single_visits(registered)
        handle_registration_failures(registered, study.settings)
        registered, rows = registered.exclude_failures()
        outcome = build_outcome(labeled.definition, labeled.values[rows], study.settings.model)
        registered = group_repeats(registered, outcome.value_indices, study.cohort.notes)
        if registered.metadata.time is not None:
            registered = summarize_people(registered)
            outcome = summarize_outcome(outcome, registered.people)
        yield AnalysisInput(
            registered,
            outcome,
            labeled.definition,
            _resolve_settings(study),
            run,
            labeled.rows[rows],
        )


@contextmanager
def open_run(study: CheckedStudy) -> Iterator[RunDirectory | None]:
    """Create and lock the study's run directory, if it has one."""
    output = study.output
    with RunDirectory.create(output, "run").acquire_lock() if output else nullcontext() as run:
        yield run


def register_planned_subjects(
    study: CheckedStudy, run: RunDirectory | None, *, new_template: bool = False
) -> RegisteredCohort:
    """Register the subjects that have the study's outcome or, without one, all subjects."""
    plan = make_plan(study, run, new_template=new_template)
    subjects = study.cohort.subset(study.labeled.rows) if study.labeled else study.cohort
    store = RegistrationStore(run.path) if run else None
    space = plan.space if plan else None
    return build_registered_cohort(subjects, space, store, with_previews=run is not None)


def make_plan(
    study: CheckedStudy, run: RunDirectory | None, *, new_template: bool = False
) -> Plan | None:
    """Choose the template, and store what is to be registered. Maps alone need no plan."""
    cohort = study.cohort
    for note in cohort.notes:
        logger.warning(note)
    if not cohort.has_shape:
        if run:
            run.input_hashes.update(hash_inputs(cohort, study.labeled, None))
            (run.path / PLAN_FILE).unlink(missing_ok=True)
        return None
    space = choose_space(cohort, _resolve_settings(study), run, new_template=new_template)
    rows = (study.labeled.rows if study.labeled else np.arange(len(cohort))).tolist()
    surfaces, hash_registration = list_surfaces(cohort), build_registration_hasher(space)
    plan = Plan(
        hash_study(study.config, "fit" if study.labeled else "register") if study.config else "",
        space,
        rows,
        [cohort.ids[row] for row in rows],
        [hash_registration(surfaces[row]) for row in rows],
        has_outcome=study.labeled is not None,
    )
    if run:
        run.input_hashes.update(hash_inputs(cohort, study.labeled, space))
        write_plan(run, plan)
        RegistrationStore(run.path).remove_partial_files()
    return plan


def plan_study(
    config: StudyConfig, purpose: Purpose, run: RunDirectory, *, new_template: bool = False
) -> Plan:
    """Check a study that has surfaces, and plan it in its locked run directory."""
    if not (plan := make_plan(check_study(config, purpose), run, new_template=new_template)):
        raise InputError("the study has maps alone, so there is nothing to register")
    return plan


def handle_registration_failures(registered: RegisteredCohort, settings: Settings) -> None:
    """Raise if a registration failed; with `on_failure: exclude`, log each failure instead."""
    failures = list(registered.shapes.failures.values()) if registered.shapes else []
    if failures and settings.registration.on_failure == "stop":
        raise InputError(
            *failures,
            "inspect these surfaces; to omit them, set `registration.on_failure: exclude`",
        )
    for failure in failures:
        logger.warning(f"{failure}; it is excluded")


def _resolve_settings(study: CheckedStudy) -> Settings:
    return study.settings.resolve_data_term(meshes_correspond=study.cohort.surfaces is None)
