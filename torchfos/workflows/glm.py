"""The `glm` command: a general linear model at each vertex, without a classifier."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from torchfos.base.devices import choose_working_device
from torchfos.base.errors import InputError
from torchfos.base.number_formatting import format_decimal, format_p_value
from torchfos.base.units import SLOPE_SUFFIX
from torchfos.cohort.cohort import Cohort
from torchfos.config.loader import StudySource
from torchfos.config.settings import Settings
from torchfos.config.study import StudyConfig
from torchfos.execution.resources import use_execution_context
from torchfos.io.files import FilePath
from torchfos.io.tables.table import write_table
from torchfos.mesh.atlas import Atlas
from torchfos.mesh.morphometry import compute_log_area_ratios
from torchfos.report.rendering.figure_options import (
    ColorLimits,
    check_figure_options,
    use_figure_options,
)
from torchfos.results.glm_result import GlmResult, write_glm_maps
from torchfos.results.glm_tables import build_cluster_table, list_region_rows
from torchfos.results.regions import average_regions
from torchfos.results.study_summary import StudySummary
from torchfos.results.surface_maps import OrientedSurface
from torchfos.stats.glm import GlmBlock, find_varying_vertices, fit_vertex_tests
from torchfos.stats.options import InferenceOptions
from torchfos.store import layout
from torchfos.store.registrations import RegistrationStore
from torchfos.store.run_directory import RunDirectory
from torchfos.workflows.blocks import SHAPE
from torchfos.workflows.glm_term import ScanSummary, Term, check_glm_source
from torchfos.workflows.label_free import commit_subdirectory
from torchfos.workflows.longitudinal import align_visits
from torchfos.workflows.prepare import handle_registration_failures, make_plan, open_run
from torchfos.workflows.registered_cohort import (
    RegisteredCohort,
    build_registered_cohort,
    get_template,
)
from torchfos.workflows.repeats import group_repeats
from torchfos.workflows.study_summary import summarize_study
from torchfos.workflows.vertex_tests import (
    SHAPE_AREA,
    SHAPE_VECTOR,
    build_displacement_blocks,
    restore_sizes,
    smooth_block,
)
lazy from torchfos.report.glm_report import write_glm_report

logger = logging.getLogger(__name__)


def fit_glm(
    source: StudySource | StudyConfig | Cohort,
    *,
    test: str | None = None,
    smoothing: float | None = None,
    correction: str | None = None,
    permutations: int | None = None,
    output: FilePath | None = None,
    views: Sequence[str] = (),
    color_limits: Mapping[str, ColorLimits] | None = None,
    **settings: Any,
) -> GlmResult:
    """Test one term at each vertex of the maps and shapes, adjusted for the covariates.

    Parameters
    ----------
    source : path, dict or Cohort
        A study file, its content, or subjects in memory.
    test : str, optional
        A column, or the interaction `a:b`; by default the study's outcome. The columns of a Cohort
        are its covariates, `label`, `target` and `time`.
    smoothing : float, optional
        The full width at half maximum of the smoothing, in the surfaces' unit.
    correction : {"tfce", "max", "cluster"}, optional
    permutations : int, optional
    output : path, optional
        The run directory, which receives `glm/`. Without one, no file is written.
    views, color_limits
        Of the surface figures, as in `regenerate_report`.
    **settings
        A study file's settings, such as `seed=1`. All arguments override what a study says.

    Raises
    ------
    InputError
        For invalid input or an untestable design, before registration.
    """
    keys = {
        "test": test,
        "smoothing": smoothing,
        "correction": correction,
        "permutations": permutations,
    }
    section = dict(settings.get("glm") or {})
    section |= {key: value for key, value in keys.items() if value is not None}
    with use_execution_context(), use_figure_options(views, color_limits):
        study, term, rows = check_glm_source(source, output, settings | {"glm": section})
        if (views or color_limits) and not study.output:
            raise InputError("views and color_limits apply to figures, which need an `output`")
        with open_run(study) as run:
            plan = make_plan(study, run)
            space = plan.space if plan else None
            if views or color_limits:
                surface = OrientedSurface.from_surface(get_template(study.cohort, space))
                check_figure_options(surface, _list_block_names(study.cohort))
            subjects = study.cohort if len(rows) == len(study.cohort) else study.cohort.subset(rows)
            store = RegistrationStore(run.path) if run else None
            registered = build_registered_cohort(subjects, space, store)
            handle_registration_failures(registered, study.settings)
            registered, valid_rows = registered.exclude_failures()
            term = term.select_subjects(valid_rows)
            result = _test_term(registered, term, study.settings, study.cohort.notes)
            if run:
                factor = next((factor for factor in term.factors if factor.levels), None)
                summary = summarize_study(study, run, registered, rows[valid_rows], factor)
                _write_results(run, result, summary)
    return result


def describe_glm(result: GlmResult) -> Iterator[str]:
    """Yield a line for each block: its peak and its significant clusters."""
    for name, test in result.blocks.items():
        peak = test.statistic[np.nanargmax(np.abs(test.statistic))]
        line = f"{name}: peak statistic of {result.settings.test} {format_decimal(peak)}"
        if contrast := result.get_contrast_name(name):
            line += f" ({contrast})"
        if test.p_value is not None:
            count = (result.clusters.block == name).sum()
            line += (
                f", least corrected p {format_p_value(np.nanmin(test.p_value))}, clusters: {count}"
            )
        yield line


def _list_block_names(cohort: Cohort) -> list[str]:
    """Return every block that a test of `cohort` can have."""
    names = [*[SHAPE, SHAPE_VECTOR, SHAPE_AREA] * cohort.has_shape, *cohort.maps]
    return names + [name + SLOPE_SUFFIX for name in names if cohort.time is not None]


def _test_term(
    registered: RegisteredCohort, term: Term, settings: Settings, notes: list[str]
) -> GlmResult:
    """Test `term` in every block, and append any note on repeated subjects to `notes`."""
    surface = OrientedSurface.from_surface(registered.template)
    summaries = _plan_summaries(registered, term, choose_working_device(settings.device), notes)
    options = settings.build_inference_options()
    regional = _RegionalTests(registered.atlas or _build_part_atlas(surface), surface, [])
    coefficient_names = {}

    def iterate_smoothed_blocks() -> Iterator[GlmBlock]:
        for block, summary in _iterate_blocks(registered, surface, summaries, settings):
            coefficient_names[block.name] = block.design.coefficient_names
            regional.add_block(block, summary)
            yield smooth_block(block, registered.template, settings.glm.smoothing)

    tests = fit_vertex_tests(iterate_smoothed_blocks(), registered.template, options)
    return GlmResult(
        blocks=tests,
        clusters=build_cluster_table(tests, registered.template, registered.atlas),
        regions=regional.build_table(options),
        coefficient_names=coefficient_names,
        numeric_factor_names=[factor.name for factor in summaries[0].factors if not factor.levels],
        surface=surface,
        settings=settings.glm.model_copy(update={"test": term.name}),
        covariate_names=term.list_covariates(registered.metadata),
        scan_count=len(registered.metadata),
        group_count=len(summaries[0].design.groups.unique()),
    )


def _plan_summaries(
    registered: RegisteredCohort, term: Term, device: torch.device, notes: list[str]
) -> list[ScanSummary]:
    """Return the designs, in which subjects with nearly equal data count as one group."""
    listed = term.plan_summaries(registered.metadata, device)
    if (grouped := group_repeats(registered, None, notes)) is registered:
        return listed
    return [
        replace(summary, design=replace(summary.design, listed_groups=original.design.groups))
        for summary, original in zip(
            term.plan_summaries(grouped.metadata, device), listed, strict=True
        )
    ]


def _iterate_blocks(
    registered: RegisteredCohort,
    surface: OrientedSurface,
    summaries: Sequence[ScanSummary],
    settings: Settings,
) -> Iterator[tuple[GlmBlock, ScanSummary]]:
    """Yield the blocks one at a time, so that few of them are in memory together."""
    if shapes := registered.shapes:
        has_visits = registered.metadata.time is not None
        aligned = align_visits(registered) if has_visits else shapes.compute_aligned_vertices()
        restore_sizes(shapes, aligned, settings)
        areas = compute_log_area_ratios(registered.template, aligned)
        aligned -= surface.mesh.vertices
        for summary in summaries:
            values, design, suffix = summary.apply(aligned), summary.design, summary.suffix
            for block in build_displacement_blocks(values, surface, design, settings, suffix):
                yield block, summary
            yield GlmBlock(SHAPE_AREA + suffix, summary.apply(areas), design), summary
    for name, maps in registered.maps.items():
        mask = find_varying_vertices(maps, registered.mask)
        for summary in summaries:
            values = summary.apply(maps)
            yield GlmBlock(name + summary.suffix, values, summary.design, mask), summary


def _build_part_atlas(surface: OrientedSurface) -> Atlas:
    return Atlas(torch.from_numpy(surface.components).long(), surface.component_names)


@dataclass(frozen=True, eq=False)
class _RegionalTests:
    """Collects the regional means of the scalar blocks, and tests them as one family."""

    atlas: Atlas
    surface: OrientedSurface
    blocks: list[tuple[GlmBlock, ScanSummary]]

    def add_block(self, block: GlmBlock, summary: ScanSummary) -> None:
        if block.values.ndim == 2:
            mask = find_varying_vertices(block.values, block.mask)
            areas = self.surface.vertex_areas * mask.numpy()
            means = torch.from_numpy(average_regions(block.values, self.atlas, areas))
            if find_varying_vertices(means).any():
                self.blocks.append((replace(block, values=means, mask=None), summary))

    def build_table(self, options: InferenceOptions) -> pd.DataFrame:
        tests = fit_vertex_tests([block for block, _ in self.blocks], None, options)
        rows = [
            row
            for block, summary in self.blocks
            for row in list_region_rows(block, tests[block.name], self.atlas, summary.factors)
        ]
        return pd.DataFrame(rows, columns=None if rows else ["block", "p_value", "q_value"])


def _write_results(run: RunDirectory, result: GlmResult, study: StudySummary) -> None:
    """Replace `glm/` atomically, and keep the run's other results."""
    with commit_subdirectory(run, layout.GLM_DIRECTORY) as directory:
        write_glm_maps(directory, result)
        write_table(directory / layout.GLM_CLUSTERS_FILE, result.clusters)
        write_table(directory / layout.REGIONS_FILE, result.regions)
        write_glm_report(directory, result, study)
    logger.info(f"report: {run.path / layout.GLM_DIRECTORY / layout.REPORT_FILE}")
