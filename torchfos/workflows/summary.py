"""The `check` command: validate a study of either type, and summarize it."""

from dataclasses import replace

from torchfos.base.errors import ErrorCollector
from torchfos.base.formatting import format_count, format_list
from torchfos.base.units import SLOPE_SUFFIX
from torchfos.cohort.labels import LabeledSubjects
from torchfos.cohort.people import People
from torchfos.config.loader import StudySource, load_any_config
from torchfos.config.study import StudyConfig
from torchfos.execution.resources import use_execution_context
from torchfos.workflows.check import check_study
from torchfos.workflows.resource_estimate import estimate_resources
from torchfos.workflows.run_inputs import find_output_errors, relocate_output
lazy from torchfos.workflows.divas.loading import describe_divas_study


def describe_study(source: StudySource) -> list[str]:
    """Return lines that say what was read and what a fit would need; raise on any error."""
    errors = ErrorCollector()
    with errors.collect_errors(), use_execution_context():
        config = load_any_config(source, errors)
        if isinstance(config, StudyConfig):
            lines = _describe_fit_study(relocate_output(source, config))
        else:
            errors += find_output_errors(config, config.output, "divas")
            lines = describe_divas_study(config)
    errors.raise_if_any()
    return lines


def _describe_outcome(labeled: LabeledSubjects) -> str:
    values, classes = labeled.values, labeled.definition.classes
    if name := labeled.definition.target:
        return f"target: {name} ({len(values):,} values, {values.min():g} to {values.max():g})"
    counts = [int((values == index).sum()) for index in range(len(classes))]
    if len(classes) == 2:
        return (
            f"classes: {classes[1]} ({counts[1]:,}, positive) against {classes[0]} ({counts[0]:,})"
        )
    return f"classes: {', '.join(f'{c} ({n:,})' for c, n in zip(classes, counts, strict=True))}"


def _describe_fit_study(config: StudyConfig) -> list[str]:
    study = check_study(config)
    cohort = study.cohort
    lines = [f"subjects: {len(cohort):,}"]
    if cohort.time is not None:
        lines = [f"scans: {len(cohort):,}", People.from_scans(cohort.metadata).describe_visits()]
    if labeled := study.labeled:
        if cohort.time is not None:  # Count people instead of scans.
            people = People.from_scans(cohort.metadata.select_subjects(labeled.rows))
            values = people.average_values(labeled.values.astype(float))
            labeled = replace(labeled, values=values)
        lines.append(_describe_outcome(labeled))
    sizes = [f"{name} {size:,}" for name, size in cohort.parts.items()]
    if cohort.surfaces:
        vertex_counts = [len(surface.vertices) for surface in cohort.surfaces]
        sizes = [f"{min(vertex_counts):,} to {max(vertex_counts):,}, without correspondence"]
    lines.append(f"vertices: {format_list(sizes)}")
    names = ["shape"] * cohort.has_shape + [*cohort.maps]
    names += [] if cohort.time is None else [name + SLOPE_SUFFIX for name in names]
    lines.append(f"predictors: {format_list(names)}")
    if cohort.mask is not None:
        lines.append(f"mask: {format_count(int(cohort.mask.sum()), 'vertex', 'vertices')}")
    if cohort.atlas:
        lines.append(f"atlas: {format_count(len(cohort.atlas.names), 'region')}")
    if cohort.covariates is not None:
        descriptions = [
            f"{name} ({f'{column.nunique()} levels' if column.dtype == 'category' else 'number'})"
            for name, column in cohort.covariates.items()
        ]
        lines.append(f"covariates: {format_list(descriptions, 20)}")
    if cohort.groups is not None:
        lines.append(f"groups: {len(set(cohort.groups)):,}")
    lines += [f"note: {note}" for note in cohort.notes]
    return [*lines, f"estimate: {estimate_resources(cohort, config.settings)}"]
