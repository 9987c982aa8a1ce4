"""The cluster and region tables of a vertex-wise general linear model."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
lazy import pandas as pd

from torchfos.mesh.atlas import Atlas
from torchfos.mesh.surface import Surface
from torchfos.results.surface_maps import SIGNIFICANCE_LEVEL
from torchfos.stats.glm import GlmBlock, VertexTest
from torchfos.stats.glm_design import Factor
from torchfos.stats.tfce import VertexGraph

_CLUSTER_COLUMNS = (
    *("block", "part", "sign", "vertices", "area", "p_value", "peak_vertex"),
    *("peak_x", "peak_y", "peak_z", "peak_statistic", "peak_effect", "peak_effect_low"),
    *("peak_effect_high", "peak_region", "regions"),
)


def build_cluster_table(
    tests: Mapping[str, VertexTest], surface: Surface, atlas: Atlas | None
) -> pd.DataFrame:
    """Return a row for each connected set of significant vertices of one sign, by p and area."""
    graph = VertexGraph(surface, torch.ones(len(surface.vertices), dtype=torch.bool))
    starts, rows = np.cumsum([0, *surface.parts.values()]), []
    for name, test in tests.items():
        if test.p_value is None:
            continue
        signs = np.where(test.p_value < SIGNIFICANCE_LEVEL, np.sign(test.robust_statistic), 0)
        labels = graph.label_clusters(signs)
        for label in np.unique(labels[labels >= 0]):
            indices = np.flatnonzero(labels == label)
            peak = indices[np.abs(test.statistic[indices]).argmax()]
            part = starts.searchsorted(peak, "right") - 1
            row: dict[str, Any] = {
                "block": name,
                "part": list(surface.parts)[part],
                "sign": ("positive" if signs[peak] > 0 else "negative") if test.is_signed else "",
                "vertices": len(indices),
                "area": graph.areas[indices].sum(),
                "p_value": test.p_value[indices].min(),
                "peak_vertex": peak - starts[part],
                "peak_region": "",
                "regions": "",
            }
            row |= zip(("peak_x", "peak_y", "peak_z"), surface.vertices[peak].tolist(), strict=True)
            row |= {f"peak_{key}": value for key, value in _describe_vertex(test, peak).items()}
            if atlas:
                regions = atlas.regions.numpy()
                row["peak_region"] = (*atlas.names, "")[regions[peak]]
                row["regions"] = _format_regions(atlas, regions[indices], graph.areas[indices])
            rows.append(row)
    table = pd.DataFrame(rows, columns=list(_CLUSTER_COLUMNS))
    return table.sort_values(["p_value", "area"], ascending=[True, False], ignore_index=True)


def _describe_vertex(test: VertexTest, index: int) -> dict[str, float]:
    """Return the statistic and the effect with its interval, which only a signed effect has."""
    effect = test.effect[index]
    margin = test.margins[0, index] if test.is_signed else np.nan
    bounds = {"effect_low": effect - margin, "effect_high": effect + margin}
    return {"statistic": test.statistic[index], "effect": effect} | bounds


def _format_regions(atlas: Atlas, regions: np.ndarray, areas: np.ndarray) -> str:
    """Return text such as `insula (60%); precentral (40%)`, in fractions of a cluster's area."""
    totals = np.bincount(regions + 1, areas)[1:] / (areas.sum() or 1)
    return "; ".join(
        f"{atlas.names[region]} ({totals[region]:.0%})"
        for region in np.argsort(-totals)
        if totals[region] >= 0.005
    )


def list_region_rows(
    block: GlmBlock, test: VertexTest, atlas: Atlas, factors: Sequence[Factor]
) -> list[dict[str, Any]]:
    """Return the rows of `regions.csv` for a `block` of (n, regions) means."""
    means, coefficient_names = block.values.numpy(), block.design.coefficient_names
    subsets = {"": np.ones(len(means), bool)} | {
        f"_{level}" if len(factors) == 1 else f"_{factor.name}_{level}": factor.values == index
        for factor in factors
        for index, level in enumerate(factor.levels)
    }
    rows = []
    for region in np.flatnonzero(np.isfinite(test.statistic)).tolist():
        row: dict[str, Any] = {"block": block.name, "region": atlas.names[region]}
        for suffix, is_member in subsets.items():
            values = pd.Series(means[is_member, region])
            row |= {f"mean{suffix}": values.mean(), f"sd{suffix}": values.std()}
        row |= _describe_vertex(test, region)
        row["robust_statistic"] = test.robust_statistic[region]
        for key, p_values in (("p_value", test.p_value), ("q_value", test.q_value)):
            row[key] = np.nan if p_values is None else p_values[region]
        for index, name in enumerate(() if test.is_signed else coefficient_names):
            estimate, margin = test.coefficients[index, region], test.margins[index, region]
            row[f"effect ({name})"] = estimate
            row[f"effect_low ({name})"] = estimate - margin
            row[f"effect_high ({name})"] = estimate + margin
        rows.append(row)
    return rows
