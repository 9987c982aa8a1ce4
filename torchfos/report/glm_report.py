"""The report of a vertex-wise general linear model."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from torchfos.base.formatting import format_count
from torchfos.base.number_formatting import (
    format_decimal,
    format_p_value,
    format_percentage,
)
from torchfos.base.progress import track_progress
from torchfos.base.units import SLOPE_SUFFIX, divide_units, get_unit
from torchfos.io.filenames import build_file_stems
from torchfos.report.figures import export_figure
from torchfos.report.fit_overlays import build_p_value_overlay
from torchfos.report.html import write_page
from torchfos.report.rendering.interactive_viewer import build_scene
from torchfos.report.rendering.overlays import (
    SurfaceOverlay,
    build_signed_overlay,
    compute_color_limit,
)
from torchfos.report.rendering.static_views import SurfacePlotter
from torchfos.report.study_tables import (
    build_cluster_report_table,
    build_demographics_table,
    describe_peak,
    describe_study_warnings,
    list_map_names,
)
from torchfos.report.tables import Column, ReportTable
from torchfos.results.glm_result import GlmResult
from torchfos.results.study_summary import StudySummary
from torchfos.results.surface_maps import SIGNIFICANCE_LEVEL
from torchfos.store.layout import FIGURES_DIRECTORY, REPORT_FILE

_MAX_REGION_ROWS = 10


@dataclass(frozen=True)
class _BlockSection:
    finding: str
    figure_uri: str
    tables: list[ReportTable]
    tested_count: int


def write_glm_report(output_directory: Path, result: GlmResult, study: StudySummary) -> None:
    """Write the HTML page, its figures as PNG and SVG, and its tables into `output_directory`."""
    (figure_directory := output_directory / FIGURES_DIRECTORY).mkdir()
    plotter, stems = SurfacePlotter(result.surface), build_file_stems(result.blocks)
    overlays, sections = {}, {}
    for name, test in track_progress(result.blocks.items(), "Rendering", len(stems)):
        unit = _get_effect_unit(result, study, name)
        overlays[name] = _build_overlays(result, study, name, unit)
        figure = plotter.plot_overlays(name, overlays[name][:1])
        sections[name] = _BlockSection(
            " ".join(_describe_block(result, name, unit)),
            export_figure(figure_directory, figure, f"{stems[name]}.views"),
            list(_iterate_tables(result, study, name, unit)),
            int(np.isfinite(test.statistic).sum()),
        )
    p_values = [test.p_value for test in result.blocks.values() if test.p_value is not None]
    write_page(
        output_directory / REPORT_FILE,
        "glm.html",
        result=result,
        study=study,
        significance_level=SIGNIFICANCE_LEVEL,
        min_p_value=np.nanmin(p_values) if p_values else None,
        sections=sections,
        map_names=list_map_names(result.blocks),
        warnings=list(describe_study_warnings(study, result.blocks)),
        demographics=build_demographics_table(study),
        scene=build_scene(result.surface, overlays),
    )


def _get_effect_unit(result: GlmResult, study: StudySummary, block: str) -> str:
    """Return the block's unit, per unit of each numeric variable of the tested term."""
    units = study.settings.units
    unit = get_unit(units, block)
    for name in result.numeric_factor_names:
        unit = divide_units(unit, units.get(name) or f"unit of {name}")
    return unit


def _get_statistic_name(result: GlmResult, block: str) -> str:
    test = result.blocks[block]
    return "t" if test.is_signed else "F" if test.coefficients.ndim == 2 else "Hotelling's T"


def _describe_block(result: GlmResult, block: str, unit: str) -> Iterator[str]:
    test, statistic = result.blocks[block], _get_statistic_name(result, block)
    clusters, areas = result.clusters[result.clusters.block == block], result.surface.vertex_areas
    if test.p_value is not None and len(clusters):
        area = areas[test.p_value < SIGNIFICANCE_LEVEL].sum()
        percentage = format_percentage(area / areas[np.isfinite(test.p_value)].sum())
        yield f"{format_count(len(clusters), 'cluster')}, on {percentage} of the tested area."
        yield describe_peak(clusters, unit, statistic, list(result.surface.mesh.parts))
        return
    peak = test.statistic[np.nanargmax(np.abs(test.statistic))]
    text = f"peak {statistic} = {format_decimal(peak)}"
    if test.p_value is None:
        yield f"Not tested ({text})."
    else:
        p_value = format_p_value(np.nanmin(test.p_value))
        yield f"No significant vertex ({text}, least corrected p = {p_value})."


def _iterate_tables(
    result: GlmResult, study: StudySummary, block: str, unit: str
) -> Iterator[ReportTable]:
    statistic, is_signed = _get_statistic_name(result, block), result.blocks[block].is_signed
    if len(clusters := result.clusters[result.clusters.block == block]):
        effect = Column("peak_effect", "Effect at the peak", unit=unit, has_interval=is_signed)
        yield build_cluster_report_table(f"clusters_{block}", clusters, study, effect, statistic)
    if len(regions := result.regions[result.regions.block == block]):
        regions = regions.sort_values(["p_value", "q_value"], kind="stable")
        block_unit = get_unit(study.settings.units, block)
        columns = [
            Column("region", "Region", str),
            Column("mean", "Mean", unit=block_unit),
            Column("sd", "SD", unit=block_unit),
            Column("effect", "Effect", unit=unit, has_interval=is_signed),
            Column("statistic", statistic, format_decimal),
            Column("p_value", "Corrected p", format_p_value),
            Column("q_value", "FDR q", format_p_value),
        ]
        caption = (
            "Regional means of the unsmoothed values, which are a family of tests of their own. "
            "The intervals are not corrected."
        )
        is_significant = (regions.p_value < SIGNIFICANCE_LEVEL).to_numpy()
        yield ReportTable(
            f"regions_{block}", regions, columns, caption, _MAX_REGION_ROWS, is_significant
        )


def _build_overlays(
    result: GlmResult, study: StudySummary, block: str, effect_unit: str
) -> list[SurfaceOverlay]:
    test, names = result.blocks[block], result.coefficient_names[block]
    mask = None if test.p_value is None else test.p_value < SIGNIFICANCE_LEVEL
    suffix = "not tested" if mask is None else f"faded unless corrected p < {SIGNIFICANCE_LEVEL}"

    def build_overlay(title: str, caption: str, values: np.ndarray, unit: str) -> SurfaceOverlay:
        caption = f"{caption}; {suffix}"
        if test.is_signed:
            overlay = build_signed_overlay(result.surface, title, caption, values)
            if study.has_shape and block.removesuffix(SLOPE_SUFFIX) == "shape":
                overlay = replace(overlay, limit_labels=("inward", "outward"))
        else:
            overlay = SurfaceOverlay(title, caption, values, (0, compute_color_limit(values)))
        overlay = replace(overlay, unit=unit, p_values=test.p_value, atlas=study.atlas)
        return replace(overlay, highlight_mask=mask, has_outline=True)

    if len(names) > 1:
        effect_caption = "the largest difference between two levels"
    else:
        effect_caption = f"{'coefficient' if test.is_signed else 'length'} of {names[0]}"
    overlays = [
        build_overlay("Effect", effect_caption, test.effect, effect_unit),
        build_overlay("Statistic", _get_statistic_name(result, block), test.statistic, ""),
    ]
    if test.p_value is not None and test.q_value is not None:
        overlays.append(build_p_value_overlay("Corrected p", test.p_value))
        overlays.append(build_p_value_overlay("False discovery rate", test.q_value, "q"))
    return overlays
