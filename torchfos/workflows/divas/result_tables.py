"""Conversion of a fitted `DIVAS` to the tables of a result. Directions are numbered from 1."""

import math
from collections.abc import Mapping
from dataclasses import asdict, astuple
from typing import Any

import numpy as np
lazy import pandas as pd

from torchfos.base.progress import track_progress
from torchfos.config.divas import DivasConfig
from torchfos.results.divas_result import (
    Annotations,
    DivasFit,
    DivasResult,
    SurfaceLoadings,
    format_direction,
)
from torchfos.workflows.divas.block_sources import BlockData
from torchfos.workflows.divas.loading import Sample, StudyData
lazy from torchfos.divas.estimator import DIVAS, Names

type Columns = dict[str, np.ndarray]


def build_result(
    config: DivasConfig, data: StudyData, divas: DIVAS, validation: DIVAS | None
) -> DivasResult:
    """Test the discovery fit `divas`, compare it with any `validation` fit, and tabulate both."""
    blocks, null_ranks = data.discovery.blocks, divas.chance_ranks(divas.n_permutations)
    # A principal component is itself a score of its block, so its test would be circular.
    tested_blocks = [name for name in blocks if name not in data.original_trait_counts]
    p_values = {
        name: _run_jackstraws(divas, name, config.alpha)
        for name in track_progress(tested_blocks, "Testing the traits", len(tested_blocks))
    }
    fit = _tabulate_fit(divas, data.discovery, p_values)
    fit.ranks["chance_mean"] = [null_ranks[names].mean() for names in divas.ranks_]
    fit.ranks["chance_max"] = [null_ranks[names].max() for names in divas.ranks_]
    rank_p_values = divas.compute_rank_p_values()
    fit.ranks["p_value"] = [rank_p_values.get(names, np.nan) for names in divas.ranks_]
    validation_fit = agreement = None
    if validation and data.validation:
        fit.ranks["validation_rank"] = [validation.ranks_.get(names, 0) for names in divas.ranks_]
        validation_fit = _tabulate_fit(validation, data.validation, {})
        agreement = _tabulate_agreement(divas, validation)
    return DivasResult(
        config=config,
        fit=fit,
        validation=validation_fit,
        p_values={
            name: _tabulate_traits(blocks[name], columns)
            for name, columns in p_values.items()
            if name not in fit.surfaces
        },
        correlations=_tabulate_correlations(divas),
        associations=_tabulate_associations(divas, data.outcomes) if data.outcomes else None,
        agreement=agreement,
        weights=pd.DataFrame({"id": data.discovery.ids, "weight": divas.weights_}),
        dropped=data.dropped,
        annotations=build_annotations(
            data, [*data.notes, *divas.notes_, *(validation.notes_ if validation else [])]
        ),
    )


def build_annotations(data: StudyData, notes: list[str]) -> Annotations:
    """Collect the groups, regions, labels and outcomes of the discovery sample in `data`."""
    blocks = data.discovery.blocks
    return Annotations(
        traits={
            name: block.traits.drop(columns="trait")
            for name, block in blocks.items()
            if {"group", "row"} & set(block.traits)
        },
        regions={name: x.regions for name, x in blocks.items() if x.regions is not None},
        labels=data.labels,
        outcomes=data.outcomes,
        notes=list(dict.fromkeys(notes)),
    )


def _tabulate_correlations(divas: DIVAS) -> pd.DataFrame:
    rows = [
        ("+".join(names), number, correlation, math.degrees(math.acos(correlation)), p_value)
        for names, test in divas.compute_correlations().items()
        for number, (correlation, p_value) in enumerate(zip(*astuple(test), strict=True), 1)
    ]
    return pd.DataFrame(rows, columns=["blocks", "number", "correlation", "angle", "p_value"])


def _tabulate_associations(divas: DIVAS, outcomes: dict[str, list[Any]]) -> pd.DataFrame:
    directions = list(_split_directions(divas.scores_))
    rows = [
        (direction, name, test.subject_count, *values)
        for name, test in divas.compute_associations(outcomes).items()
        for direction, *values in zip(
            directions, test.r_squared, test.correlations, test.p_values, strict=True
        )
    ]
    header = ["direction", "outcome", "subjects", "r_squared", "correlation", "p_value"]
    return pd.DataFrame(rows, columns=header)


def _run_jackstraws(divas: DIVAS, block: str, alpha: float) -> Columns:
    """Return the uncorrected p-values of `block`, by collection and by direction."""
    columns = {}
    for (names, index), test in divas.run_all_jackstraws(block, alpha).items():
        name = "+".join(names) if index is None else format_direction("+".join(names), index + 1)
        columns[name] = test.p_values
    return columns


def _tabulate_fit(divas: DIVAS, sample: Sample, p_values: Mapping[str, Columns]) -> DivasFit:
    """Tabulate the fit of `sample`. Only the blocks on surfaces retain their `p_values`."""
    tables, surfaces = {}, {}
    for name, block in sample.blocks.items():
        loadings = _split_directions({c: x[name] for c, x in divas.loadings_.items() if name in c})
        if block.surface:
            surfaces[name] = _map_to_vertices(block, loadings, p_values.get(name, {}))
        else:
            tables[name] = _tabulate_traits(block, loadings)
    ranks = [("+".join(names), rank) for names, rank in divas.ranks_.items()]
    return DivasFit(
        ranks=pd.DataFrame(ranks, columns=["blocks", "rank"]),
        blocks=pd.DataFrame(
            {
                "block": name,
                "traits": len(sample.blocks[name].traits),
                **asdict(summary),
                "standardized": divas.standardized_[name],
            }
            for name, summary in divas.blocks_.items()
        ),
        variance_fractions=_tabulate_variance_fractions(divas),
        diagnostics=_tabulate_diagnostics(divas),
        scores=pd.DataFrame({"id": sample.ids} | _split_directions(divas.scores_)),
        loadings=tables,
        surfaces=surfaces,
    )


def _map_to_vertices(block: BlockData, loadings: Columns, p_values: Columns) -> SurfaceLoadings:
    """Convert the (p,) `loadings` and uncorrected `p_values` to fields on the block's surface."""
    assert block.surface
    weights, is_shape = block.traits["weight"].to_numpy(), len(block.field_shape) == 2

    def build_field(values: np.ndarray, fill_value: float = np.nan) -> np.ndarray:
        field = np.full(block.field_shape, fill_value, values.dtype)
        field.flat[block.traits["index"].to_numpy()] = values
        return field

    # Scores have unit norm, and thus a standard deviation of 1 / sqrt(n - 1).
    scales = weights * math.sqrt(len(block.values) - 1)
    corrected = {name: build_field((p * len(p)).clip(max=1)) for name, p in p_values.items()}
    return SurfaceLoadings(
        block.surface,
        None if is_shape else build_field(block.values.mean(0) / weights),
        {
            name: build_field((values / scales).astype(np.float32), 0 if is_shape else np.nan)
            for name, values in loadings.items()
        },
        {name: np.fmin.reduce(p, 1) if is_shape else p for name, p in corrected.items()},
    )


def _tabulate_traits(block: BlockData, columns: Columns) -> pd.DataFrame:
    table = pd.DataFrame(columns, index=block.traits.index)
    table.insert(0, "trait", block.traits["trait"], allow_duplicates=True)
    return table


def _tabulate_agreement(discovery: DIVAS, validation: DIVAS) -> pd.DataFrame:
    rows = [
        (
            "+".join(names),
            block,
            a.angles[0],
            a.threshold,
            len(a.angles),
            a.fraction,
            a.reproduced,
            a.p_value,
        )
        for names, agreements in discovery.compare(validation).items()
        for block, a in agreements.items()
    ]
    header = [
        "blocks",
        "block",
        "least_angle",
        "threshold",
        "angles",
        "below",
        "reproduced",
        "p_value",
    ]
    return pd.DataFrame(rows, columns=header)


def _tabulate_variance_fractions(divas: DIVAS) -> pd.DataFrame:
    signal_fractions = divas.shares("signal")
    rows = [
        ("+".join(names), block, fraction, signal_fractions[block][names])
        for block, fractions in divas.shares().items()
        for names, fraction in fractions.items()
    ]
    return pd.DataFrame(rows, columns=["blocks", "block", "share", "share_of_signal"])


def _tabulate_diagnostics(divas: DIVAS) -> pd.DataFrame:
    """Return one row for each direction and block. The loading columns are NaN for non-members."""
    rows = []
    for names, diagnostics in divas.diagnostics_.items():
        for block in divas.blocks_:
            columns = [diagnostics.enc, *astuple(diagnostics.scores[block])]
            if block in names:
                columns += [diagnostics.ect[block], *astuple(diagnostics.loadings[block])]
                columns.append(diagnostics.variance_fractions[block])
            else:
                columns += [np.full_like(diagnostics.enc, np.nan)] * 5
            rows += [
                ("+".join(names), number, block, *values)
                for number, values in enumerate(zip(*columns, strict=True), 1)
            ]
    header = ["blocks", "direction", "block", "enc", "score_observed", "score_lower", "score_upper"]
    header += ["ect", "loading_observed", "loading_lower", "loading_upper", "variance_fraction"]
    return pd.DataFrame(rows, columns=header)


def _split_directions(matrices: Mapping[Names, np.ndarray]) -> Columns:
    """Return the columns of each collection's matrix, by the name of their direction."""
    return {
        format_direction("+".join(names), number): column
        for names, matrix in matrices.items()
        for number, column in enumerate(matrix.T, 1)
    }
