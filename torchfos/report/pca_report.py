"""The report of `torchfos pca`."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
lazy from matplotlib.figure import Figure

from torchfos.base.number_formatting import (
    format_decimal,
    format_integer,
    format_number,
    format_p_value,
    format_percentage,
)
from torchfos.base.units import LENGTH, append_unit, get_unit
from torchfos.estimators.pca import GramPca
from torchfos.io.filenames import build_file_stems
from torchfos.report.figures import (
    MUTED_COLOR,
    PALETTE,
    create_figure,
    export_figure,
    use_report_style,
)
from torchfos.report.html import write_page
from torchfos.report.rendering.interactive_viewer import Scene, build_scene
from torchfos.report.rendering.overlays import build_trajectory_overlays, sample_colormap
from torchfos.report.rendering.subject_viewer import build_subject_scene
from torchfos.report.study_tables import build_demographics_table, describe_study_warnings
from torchfos.report.tables import Column, ReportTable
from torchfos.results.pca_result import JOINT, PcaResult
from torchfos.results.study_summary import StudySummary
from torchfos.results.surface_maps import SIGNIFICANCE_LEVEL
from torchfos.store.layout import FIGURES_DIRECTORY, REPORT_FILE

_MAX_PLOTTED_MODES, _MAX_TABLE_ROWS, _ATYPICAL_COUNT = 30, 20, 5
_COLOR_COUNT = 16  # The page holds a numeric column only as these colors, not its values.
_MEASURE_NAMES = {
    "spearman_rho": "Spearman's \N{GREEK SMALL LETTER RHO}",
    "rank_eta_squared": "η² of the ranks",
}


def write_pca_report(output_directory: Path, result: PcaResult, study: StudySummary) -> None:
    """Write the HTML page, its figures as PNG and SVG, and its tables into `output_directory`."""
    (figure_directory := output_directory / FIGURES_DIRECTORY).mkdir()
    units, stems = study.settings.units, build_file_stems(result.blocks)
    significant_count = int((result.associations.q_value < SIGNIFICANCE_LEVEL).sum())
    figure_uris = {
        name: export_figure(
            figure_directory, _plot_quality(pca, get_unit(units, name)), f"{stems[name]}.quality"
        )
        for name, pca in result.blocks.items()
    }
    write_page(
        output_directory / REPORT_FILE,
        "pca.html",
        result=result,
        study=study,
        joint=JOINT,
        warnings=list(describe_study_warnings(study, [x for x in result.blocks if x != JOINT])),
        demographics=build_demographics_table(study),
        scene=_build_mode_scene(result, study),
        subject_scene=build_subject_scene(result.surface, study.previews, get_unit(units, LENGTH)),
        scatter=_build_scatter_data(result, units),
        figure_uris=figure_uris,
        significant_count=significant_count,
        association_table=_build_association_table(result, significant_count),
        atypical_tables=dict(_iterate_atypical_tables(result, units)),
    )


def _build_association_table(result: PcaResult, significant_count: int) -> ReportTable:
    rows = result.associations.sort_values("p_value")
    columns = [
        Column("score", "Mode", str),
        Column("column", "Column", str),
        Column("measure", "Measure", str),
        Column("value", "Value", format_decimal),
        Column("is_adjusted", "Adjusted", lambda is_adjusted: "yes" if is_adjusted else "no"),
        Column("subject_count", "Subjects", format_integer),
        Column("q_value", "FDR q", format_p_value),
    ]
    rows = rows.assign(measure=rows.measure.map(_MEASURE_NAMES))
    return ReportTable("associations", rows, columns, "", min(significant_count, _MAX_TABLE_ROWS))


def _iterate_atypical_tables(
    result: PcaResult, units: Mapping[str, str]
) -> Iterator[tuple[str, ReportTable]]:
    distances = result.distances.sort_values("atypicality", ascending=False)
    for name in result.blocks:
        columns = [
            Column("id", "Subject", str),
            Column("atypicality", "Atypicality", format_decimal),
            Column("residual", "RMS residual", unit=get_unit(units, name)),
            Column("mahalanobis", "Mahalanobis distance", format_decimal),
        ]
        rows = distances[distances.block == name]
        yield name, ReportTable(f"atypical_{name}", rows, columns, "", _ATYPICAL_COUNT)


def _name_mode(result: PcaResult, block: str, index: int) -> str:
    percentage = format_percentage(result.blocks[block].variance_fractions[index])
    return f"{block} {index + 1} ({percentage})"


def _build_mode_scene(result: PcaResult, study: StudySummary) -> Scene:
    overlays, endpoints = {}, {}
    for block, modes in result.modes.items():
        for index, mode in enumerate(modes):
            key = _name_mode(result, block, index)
            overlays[key] = [
                replace(
                    overlay,
                    title=f"{overlay.title}, in {name}" if len(mode) > 1 else overlay.title,
                    atlas=study.atlas,
                )
                for name, trajectory in mode.items()
                for overlay in build_trajectory_overlays(
                    result.surface, trajectory, get_unit(study.settings.units, name)
                )
            ]
            endpoints[key] = next(iter(mode.values())).endpoints
    labels = "negative", "positive"
    return build_scene(result.surface, overlays, endpoints, labels, slider_per_block=True)


def _build_scatter_data(result: PcaResult, units: Mapping[str, str]) -> dict[str, Any]:
    """Return the JSON for `pca.js`: standardized scores, and each column as colors."""
    axes = [
        {
            "name": _name_mode(result, block, index),
            "values": (pca.scores[:, index] / pca.variances[index] ** 0.5).round(3).tolist(),
        }
        for block, pca in result.blocks.items()
        for index in range(len(result.modes[block]))
    ]
    columns = [
        {"name": append_unit(str(name), units.get(str(name), "")), **_encode_colors(column)}
        for name, column in result.columns.items()
        if column.nunique() > 1
    ]
    return {"ids": result.ids, "axes": axes, "columns": columns, "missingColor": MUTED_COLOR}


def _encode_colors(column: pd.Series) -> dict[str, Any]:
    """Return each subject's color index (-1 if missing), the colors, and the legend's entries."""
    if pd.api.types.is_float_dtype(column) and column.nunique() > 2:
        low, high = column.min(), column.max()
        codes = ((column - low) / (high - low) * (_COLOR_COUNT - 1)).round().fillna(-1).astype(int)
        table = sample_colormap("viridis")[np.linspace(0, 240, _COLOR_COUNT).astype(int)]
        colors = [f"#{color.tobytes().hex()}" for color in table]
        ticks = np.linspace(0, _COLOR_COUNT - 1, 4).astype(int).tolist()
        legend = list(zip(ticks, map(format_number, np.linspace(low, high, 4)), strict=True))
    else:
        codes, levels = pd.factorize(column, sort=True)
        colors = list(PALETTE)
        if len(levels) > len(colors):
            colors = [
                f"hsl({360 * i // len(levels)} 65% {35 + i % 2 * 25}%)" for i in range(len(levels))
            ]
        legend = [(i, x if isinstance(x, str) else format_number(x)) for i, x in enumerate(levels)]
    return {"codes": codes.tolist(), "colors": colors, "legend": legend}


@use_report_style()
def _plot_quality(pca: GramPca, unit: str) -> Figure:
    figure = create_figure(10, 2.6)
    scree, generalization, specificity = figure.subplots(1, 3)
    counts = np.arange(min(len(pca.variances), _MAX_PLOTTED_MODES) + 1)
    scree.bar(counts[1:], 100 * pca.variance_fractions[counts[:-1]], label="each mode")
    scree.plot(
        counts[1:], 100 * pca.compactness[counts[1:]], ".-", c=PALETTE[1], label="cumulative"
    )
    scree.set(title="Scree plot and compactness", ylabel="Variance (%)", ylim=(0, 102))
    scree.legend(loc="center right")
    generalization.plot(counts, pca.generalization[counts], ".-")
    generalization.set(title="Generalization", ylabel=append_unit("Left-out RMS error", unit))
    specificity.plot(counts[1:], pca.specificity[counts[1:]], ".-")
    specificity.set(title="Specificity", ylabel=append_unit("RMS distance", unit))
    for axes in figure.axes:
        axes.set_xlabel("Modes")
        axes.set_ylim(bottom=0)
        axes.locator_params("x", integer=True)
    return figure
