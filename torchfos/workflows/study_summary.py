"""Collecting the `StudySummary` of a finished analysis."""

from contextlib import suppress

import numpy as np
import pandas as pd

from torchfos.base.errors import InputError
from torchfos.cohort.loading.subject_table import remove_excluded_subjects
from torchfos.cohort.metadata import SubjectMetadata
from torchfos.cohort.people import People
from torchfos.cohort.repeats import infer_person_ids, remove_side_suffix
from torchfos.config.settings import KernelSettings
from torchfos.io.tables.table import read_table
from torchfos.lddmm.shape_space import ShapeSpace
from torchfos.mesh.surface import Surface
from torchfos.results.fit_result import name_class
from torchfos.results.study_summary import StudySummary, TemplateSummary, summarize_variables
from torchfos.stats.glm_design import Factor
from torchfos.store.keys import hash_surface
from torchfos.store.run_directory import RunDirectory
from torchfos.store.template import read_template
from torchfos.workflows.check import CheckedStudy
from torchfos.workflows.registered_cohort import RegisteredCohort, list_surfaces

# The demographics include these columns even if they are not covariates.
_DEMOGRAPHIC_COLUMNS = ("age", "sex", "gender")
_MAX_LEVEL_COUNT = 4


def summarize_study(
    study: CheckedStudy,
    run: RunDirectory,
    registered: RegisteredCohort,
    rows: np.ndarray,
    factor: Factor | None = None,
) -> StudySummary:
    """Summarize the `registered` subjects, which are these (n,) `rows` of the study's cohort.

    The demographics have a column for each level of `factor`; by default, for each class.
    """
    cohort, settings, template, excluded_count = study.cohort, study.settings, None, 0
    if shapes := registered.shapes:
        settings = settings.with_data_term(shapes.space.options.data_term).model_copy(
            update={"kernel": KernelSettings(widths=shapes.space.kernel.widths)}
        )
        excluded_count = int((shapes.table.status != "ok").sum())
        if not cohort.template or settings.registration.template_rounds:
            template = _summarize_template(study, run, shapes.space)
    if not factor and (labeled := study.labeled) and labeled.definition.classes:
        names = tuple(map(name_class, labeled.definition.classes))
        factor = Factor("label", labeled.values[labeled.rows.searchsorted(rows)], names)
    if cohort.target is not None and "target" in (units := settings.units):
        units = {cohort.metadata.target_name: units["target"]} | dict(units)
        settings = settings.model_copy(update={"units": units})
    variables = _read_variables(study)
    for name, labels in () if factor else build_label_column(study).items():
        variables[name] = pd.Categorical(labels)
    demographics = summarize_variables(
        variables.iloc[rows],
        factor.values if factor else np.empty(0),
        factor.levels if factor else (),
        list_person_ids(cohort.metadata)[rows],
    )
    return StudySummary(
        settings=settings,
        has_shape=shapes is not None,
        has_user_template=cohort.template is not None,
        excluded_count=excluded_count,
        notes=cohort.notes,
        template=template,
        demographics=demographics,
        atlas=registered.atlas,
        previews=shapes.previews if shapes else None,
    )


def build_label_column(study: CheckedStudy) -> dict[str, list[str | None]]:
    """Return the cohort's labels as text, by their column's name; empty if it has none."""
    if (labels := study.cohort.labels) is None:
        return {}
    name = study.config.label.column if study.config and study.config.label else "label"
    return {name: [None if label is None else str(label) for label in labels.tolist()]}


def list_person_ids(metadata: SubjectMetadata) -> np.ndarray:
    """Return the (n,) person of each row, which is its id without a session or a side."""
    ids = metadata.ids
    if metadata.time is not None:
        people = People.from_scans(metadata)
        ids = [people.ids[index] for index in people.person_indices]
    return np.array(infer_person_ids(list(map(remove_side_suffix, ids))))


def _summarize_template(
    study: CheckedStudy, run: RunDirectory, space: ShapeSpace
) -> TemplateSummary | None:
    if not (stored := read_template(run, list(space.template.parts))):
        return None
    surfaces, sources = list_surfaces(study.cohort), stored.surface_hashes
    if len(space.template.parts) == 1:  # As in `choose_space`, the subjects' parts are merged.
        surfaces = [Surface(surface.vertices, surface.faces) for surface in surfaces]
    hashes = {hash_surface(surface, space.has_correspondence) for surface in surfaces}
    retained_count = sum(source in hashes for source in sources)
    return TemplateSummary(len(sources), len(stored.sample_hashes), retained_count, len(surfaces))


def _read_variables(study: CheckedStudy) -> pd.DataFrame:
    """Return the covariates and the demographic columns, for each row of the study's cohort."""
    cohort, config = study.cohort, study.config
    columns = {} if cohort.covariates is None else dict(cohort.covariates.items())
    if cohort.target is not None:
        columns = {
            (config and config.target) or cohort.metadata.target_name: cohort.target
        } | columns
    # The table is read again, and a defect in these columns must not fail a finished analysis.
    with suppress(InputError):
        table = config and remove_excluded_subjects(config, read_table(config.subjects, config.id))
        for name in table.columns if table and table.ids == cohort.ids else ():
            if not table or name in columns or name.casefold() not in _DEMOGRAPHIC_COLUMNS:
                continue
            if name.casefold() == "age" and table.is_numeric(name):
                columns[name] = table.parse_numbers(name)
            elif len(set(text := table.get_text(name))) <= _MAX_LEVEL_COUNT:
                columns[name] = pd.Categorical(text)
    return pd.DataFrame(columns, range(len(cohort)))
