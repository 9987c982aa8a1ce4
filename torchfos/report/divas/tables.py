"""The tables of a DIVAS report."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import pandas as pd

from torchfos.base.number_formatting import (
    format_decimal,
    format_integer,
    format_p_value,
    format_percentage,
)
from torchfos.base.units import get_unit
from torchfos.report.divas.directions import get_trait_loadings
from torchfos.report.divas.narrative import format_angle
from torchfos.report.tables import Column, ReportTable
from torchfos.results.divas_result import DivasResult

_MAX_ASSOCIATION_ROWS = _MAX_TRAIT_ROWS = 100


def build_rank_table(result: DivasResult) -> ReportTable:
    """Return each collection's rank, its test, and its fraction of each member's signal."""
    ranks, names = result.fit.ranks.copy(), result.fit.blocks["block"].tolist()
    for name in names:
        fractions = result.fit.variance_fractions.query("block == @name").set_index("blocks")
        ranks[f"share_{name}"] = ranks["blocks"].map(fractions["share"])
    if "p_value" in ranks:  # A block's own directions are not tested.
        ranks["p_value"] = ranks["p_value"].where(ranks["blocks"].str.contains("+", regex=False))
    has_validation = result.agreement is not None
    columns = [
        Column("blocks", "Collection", str),
        Column("rank", "Rank", format_integer),
        Column("chance_mean", "Mean by chance", partial(format_decimal, decimals=1)),
        Column("chance_max", "Maximum by chance", format_integer),
        *[Column("p_value", "p", format_p_value)] * ("p_value" in ranks),
        *[Column("validation_rank", "Rank in validation", format_integer)] * has_validation,
        *(Column(f"share_{name}", name, format_percentage) for name in names),
    ]
    is_chance = ranks["blocks"].isin(result.list_chance_collections()).to_numpy()
    return ReportTable("ranks", ranks, columns, muted_rows=is_chance)


def _build_frame(rows: Sequence[Any]) -> pd.DataFrame:
    """Return the frame of the named tuples from `itertuples`."""
    return pd.DataFrame(rows).drop(columns="Index")


def build_correlation_table(pairs: Sequence[Any]) -> ReportTable:
    columns = [
        Column("blocks", "Blocks", str),
        Column("correlation", "Largest correlation", partial(format_decimal, decimals=3)),
        Column("angle", "Least angle", format_angle),
        Column("p_value", "Corrected p", format_p_value),
        Column("significant_count", "Significant correlations", format_integer),
    ]
    return ReportTable("correlations", _build_frame(pairs), columns)


def build_association_table(associations: Sequence[Any]) -> ReportTable:
    columns = [
        Column("outcome", "Outcome", str),
        Column("direction", "Score", str),
        Column("subjects", "Subjects", format_integer),
        Column("r_squared", "R²", format_decimal),
        Column("correlation", "Correlation", format_decimal),
        Column("p_value", "Corrected p", format_p_value),
    ]
    rows = _build_frame(associations)
    return ReportTable("associations", rows, columns, max_row_count=_MAX_ASSOCIATION_ROWS)


def build_trait_table(result: DivasResult, block: str, direction: str) -> ReportTable:
    """Return the leading traits of `block` on `direction`, with Bonferroni-corrected p-values."""
    loadings = get_trait_loadings(result, block, direction)
    indices, p_values = loadings.rank_traits(_MAX_TRAIT_ROWS), result.p_values.get(block)
    rows = loadings.traits.filter(["trait", "group"]).assign(loading=loadings.values)
    unit = get_unit(result.config.units, block)
    if block in result.list_standardized_blocks():
        unit = "trait SD"
    columns = [
        Column("trait", block, str),
        *[Column("group", "Group", str)] * ("group" in rows),
        Column("loading", "Loading", unit=unit),
    ]
    if p_values is not None:
        rows["p_value"] = (len(p_values) * p_values[direction].to_numpy()).clip(max=1)
        columns.append(Column("p_value", "Corrected p", format_p_value))
    mask = loadings.is_significant
    is_muted = [mask is None or not mask[index] for index in indices]
    name = f"traits_{direction}_{block}"
    return ReportTable(name, rows.iloc[indices], columns, muted_rows=is_muted)


def build_agreement_table(agreement: pd.DataFrame) -> ReportTable:
    columns = [
        Column("blocks", "Collection", str),
        Column("block", "Loadings", str),
        Column("least_angle", "Least angle", format_angle),
        Column("threshold", "Threshold", format_angle),
        Column("angles", "Angles", format_integer),
        Column("below", "Below the threshold", format_percentage),
        Column("reproduced", "Reproduced", lambda is_reproduced: "yes" if is_reproduced else "no"),
    ]
    return ReportTable("agreement", agreement, columns)


def build_block_table(result: DivasResult) -> ReportTable:
    blocks = result.fit.blocks.copy()
    blocks.loc[blocks["filtered_rank"] == 0, ["score_bound", "loading_bound"]] = float("nan")
    columns = [
        Column("block", "Block", str),
        Column("traits", "Traits", format_integer),
        Column("noise", "Noise SD"),
        *(
            Column(f"{stage}_rank", f"{stage.title()} rank", format_integer)
            for stage in ("initial", "filtered", "final", "maximum")
        ),
        Column("score_bound", "Score bound", format_angle),
        Column("loading_bound", "Loading bound", format_angle),
    ]
    caption = "The noise is on the scale of the block as it was fitted, after any standardization."
    return ReportTable("blocks", blocks, columns, caption)
