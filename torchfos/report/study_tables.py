"""The tables and warnings that the reports of `fit`, `glm` and `pca` share."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import pandas as pd

from torchfos.base.formatting import format_count, join_words
from torchfos.base.number_formatting import (
    MISSING_TEXT,
    format_decimal,
    format_integer,
    format_number,
    format_p_value,
    format_percentage,
)
from torchfos.base.units import LENGTH, SLOPE_SUFFIX, append_unit, get_unit
from torchfos.mesh.surface import DEFAULT_PART_NAME
from torchfos.report.tables import Column, ReportTable
from torchfos.results.study_summary import StudySummary, VariableSummary

_MAX_DEMOGRAPHIC_ROWS, _MAX_CLUSTER_ROWS, _MAX_REGION_NAMES = 30, 10, 3
_SHAPE_BLOCKS = ("shape", "shape_area", "shape_vector")


def describe_study_warnings(study: StudySummary, block_names: Iterable[str]) -> Iterator[str]:
    """Yield a warning for failed registrations, each note on the data, and maps without a unit."""
    if study.excluded_count:
        text = format_count(study.excluded_count - study.single_visit_count, "scan")
        if count := study.single_visit_count:
            text += f", and {count:,} more whose subject had no other visit left"
        yield (
            f"Excluded for a failed registration: {text}. "
            "If failures depend on the outcome, the result is biased."
        )
    yield from (f"Data check: {note}." for note in study.notes)
    if names := _list_maps_without_unit(list_map_names(block_names), study.settings.units):
        yield (
            f"No unit is known for {join_words(names)}, so amounts are in the files' own unit. "
            "The study key “units” sets it."
        )


def list_map_names(block_names: Iterable[str]) -> list[str]:
    """Return the blocks that are maps or their slopes, and not derived from shape."""
    return [name for name in block_names if name.removesuffix(SLOPE_SUFFIX) not in _SHAPE_BLOCKS]


def _list_maps_without_unit(map_names: Sequence[str], units: Collection[str]) -> list[str]:
    """Return those that `units` lacks. A slope is omitted if its map has a unit or is listed."""
    slope_names = {name + SLOPE_SUFFIX for name in (*map_names, *units)}
    return [name for name in map_names if name not in units and name not in slope_names]


def build_demographics_table(study: StudySummary) -> ReportTable | None:
    """Return the table of subjects by group; None for a run that did not store it."""
    variables: dict[tuple[str, str | None], list[VariableSummary]] = {}
    for cell in study.demographics:
        variables.setdefault((cell.variable, cell.level), []).append(cell)
    if not variables:
        return None
    headings = [cell.group or "All" for cell in variables["", None]]
    suffixes = ["", *(f"_{heading}" for heading in headings[1:])]
    rows = []
    for (variable, level), cells in variables.items():
        label = f"{append_unit(variable, get_unit(study.settings.units, variable))}, mean (SD)"
        label = label if level is None else f"{variable}: {level}, n (%)"
        if missing_count := variables["", None][0].count - cells[0].count:
            label += f"; {missing_count:,} missing"
        row: dict[str, Any] = {"variable": label if variable else "Subjects, n"}
        for suffix, cell in zip(suffixes, cells, strict=True):
            row[f"summary{suffix}"] = _format_summary(cell)
            row |= {key + suffix: getattr(cell, key) for key in ("count", "mean", "sd")}
        if len(cells) == 3:
            row["smd"] = _compute_standardized_difference(*cells[1:])
        rows.append(row)
    columns = [Column("variable", "Variable", str)] + [
        Column(f"summary{suffix}", heading, "{}".format)
        for suffix, heading in zip(suffixes, headings, strict=True)
    ]
    caption = "The analyzed subjects. One with several scans counts by its first in each column."
    if len(headings) == 3 and len(rows) > 1:
        columns.append(Column("smd", "SMD", format_decimal))
        caption += f" SMD is the standardized mean difference, {headings[2]} minus {headings[1]}."
    return ReportTable("demographics", rows, columns, caption, _MAX_DEMOGRAPHIC_ROWS)


def _format_summary(cell: VariableSummary) -> str:
    if not cell.variable:
        return format_integer(cell.count)
    if cell.mean is None:
        return MISSING_TEXT
    if cell.level is not None:
        return f"{format_integer(cell.mean * cell.count)} ({format_percentage(cell.mean)})"
    if not cell.sd:
        return f"{format_number(cell.mean)} ({MISSING_TEXT if cell.sd is None else 0})"
    decimals = max(0, 1 - math.floor(math.log10(cell.sd)), int(cell.sd < 100))
    return f"{format_decimal(cell.mean, decimals)} ({format_decimal(cell.sd, decimals)})"


def _compute_standardized_difference(first: VariableSummary, second: VariableSummary) -> float:
    if first.mean is None or second.mean is None or first.sd is None or second.sd is None:
        return math.nan
    return (second.mean - first.mean) / (math.sqrt((first.sd**2 + second.sd**2) / 2) or math.nan)


def build_cluster_report_table(
    name: str, clusters: pd.DataFrame, study: StudySummary, effect: Column, statistic: str
) -> ReportTable:
    """Return the table of one block's rows of `build_cluster_table`.

    `effect` is the column of `peak_effect`, and `statistic` names the peak's statistic.
    """
    has_parts = clusters.part.nunique() > 1 or DEFAULT_PART_NAME not in set(clusters.part)
    columns = [
        Column("cluster", "Cluster", format_integer),
        *[Column("part", "Part", str)] * has_parts,
        Column("area", "Area", unit=f"{get_unit(study.settings.units, LENGTH)}²"),
        Column("p_value", "Corrected p", format_p_value),
        Column("peak_vertex", "Peak vertex", "{}".format),
        Column("peak_statistic", f"Peak {statistic}", format_decimal),
        effect,
        *[Column("largest_regions", "Largest regions", str)] * bool(study.atlas),
    ]
    rows = clusters.assign(
        cluster=range(1, len(clusters) + 1),
        largest_regions=[_abbreviate_regions(text) for text in clusters.regions],
    )
    caption = (
        "Connected significant vertices, of one sign if the effect has one. "
        "Vertices are numbered from 0. A peak is "
        "selected for its large statistic, so its effect is overestimated."
    )
    return ReportTable(name, rows, columns, caption, _MAX_CLUSTER_ROWS)


def _abbreviate_regions(text: str) -> str:
    return "; ".join(text.split("; ")[:_MAX_REGION_NAMES])


def describe_peak(clusters: pd.DataFrame, unit: str, statistic: str, parts: Sequence[str]) -> str:
    """Return a sentence on the largest statistic among one block's `clusters`."""
    peak = clusters.iloc[int(clusters.peak_statistic.abs().argmax())]
    location = f"vertex {peak.peak_vertex}" + (f" of {peak.part}" if len(parts) > 1 else "")
    location += f", in region {peak.peak_region}" if peak.peak_region else ""
    effect = f"{format_number(peak.peak_effect)} {unit}".rstrip()
    return (
        f"Peak {statistic} = {format_decimal(peak.peak_statistic)} at {location} (effect {effect}, "
        f"cluster's corrected p = {format_p_value(peak.p_value)})."
    )
