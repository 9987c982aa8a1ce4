"""The findings of a DIVAS run, in sentences."""

import math
from itertools import combinations
from typing import Any

from torchfos.base.formatting import format_count, join_words
from torchfos.base.number_formatting import format_decimal, format_p_value
from torchfos.divas.permutation import SIGNIFICANCE_LEVEL
from torchfos.results.divas_result import DivasResult, parse_members


def describe_findings(result: DivasResult) -> list[str]:
    """Describe the shared collections, the correlated blocks, and the associated outcomes."""
    shared, at_chance, shared_pairs = [], [], set[tuple[str, ...]]()
    chance_collections, blocks = result.list_chance_collections(), result.fit.blocks
    for row in result.fit.ranks.itertuples():
        if len(members := parse_members(row.blocks)) == 1:
            continue
        evidence = f"permuted subjects give at most {row.chance_max}"
        if hasattr(row, "p_value"):
            evidence = f"permutation p = {format_p_value(row.p_value)}"
        if row.blocks in chance_collections:
            at_chance.append(
                f"The overlap of {join_words(members)}, of rank {row.rank}, is at "
                f"chance level ({evidence})."
            )
        else:
            shared.append(
                f"{join_words(members)} share {format_count(row.rank, 'direction')} ({evidence})."
            )
            shared_pairs.update(combinations(members, 2))
    pairs = list_block_pairs(result)
    correlated = [
        f"{join_words(members)} are correlated ({_format_correlation(pair)}), but have no "
        "direction in common to within their noise."
        for pair in pairs
        if pair.p_value <= SIGNIFICANCE_LEVEL
        and tuple(members := parse_members(pair.blocks)) not in shared_pairs
    ]
    sentences = shared + correlated or ["No blocks share any direction."]
    if pairs and not (shared or correlated):
        closest_pair = max(pairs, key=lambda pair: pair.correlation)
        names = join_words(parse_members(closest_pair.blocks))
        sentences.append(f"The closest are {names} ({_format_correlation(closest_pair)}).")
    sentences += at_chance + _describe_outcomes(result)
    return sentences + [
        f"{name} has no component above its noise level."
        for name in blocks["block"][blocks["filtered_rank"] == 0]
    ]


def list_block_pairs(result: DivasResult) -> list[Any]:
    """Return each pair's first row of `correlations`, with its `significant_count`."""
    if (table := result.correlations) is None:
        return []
    counts = (table["p_value"] <= SIGNIFICANCE_LEVEL).groupby(table["blocks"]).transform("sum")
    return list(table.assign(significant_count=counts)[table["number"] == 1].itertuples())


def format_effect(association: Any) -> str:
    """Return the effect size and p-value of a row of `associations`."""
    effect = f"r = {format_decimal(association.correlation)}"
    if math.isnan(association.correlation):
        effect = f"η² = {format_decimal(association.r_squared)}"
    return f"{effect}, corrected p = {format_p_value(association.p_value)}"


def format_angle(degrees: float) -> str:
    return f"{format_decimal(degrees, 1)}°"


def _format_correlation(pair: Any) -> str:
    return (
        f"canonical correlation {format_decimal(pair.correlation, 3)}, "
        f"angle {format_angle(pair.angle)}, permutation p = {format_p_value(pair.p_value)}"
    )


def _describe_outcomes(result: DivasResult) -> list[str]:
    sentences, associations = [], result.list_significant_associations()
    if (table := result.associations) is None:
        return []
    tested_names = set(table.dropna(subset="p_value")["outcome"])
    for name in table["outcome"].unique():
        if rows := [row for row in associations if row.outcome == name]:
            count_text = format_count(len(rows) - 1, "other direction")
            sentences.append(
                f"The score {rows[0].direction} is associated with {name} "
                f"({format_effect(rows[0])})"
                + (f", as {'is' if len(rows) == 2 else 'are'} {count_text}." if rows[1:] else ".")
            )
        elif name not in tested_names:
            sentences.append(
                f"The outcome {name} could not be tested: the covariates determine it, or too few "
                "subjects have it."
            )
        else:
            sentences.append(f"No score is significantly associated with {name}.")
    return sentences
