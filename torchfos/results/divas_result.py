"""The result of a DIVAS study. The tables have the columns that docs/divas.md describes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
lazy import pandas as pd

from torchfos.base.formatting import format_count, format_list
from torchfos.config.divas import DivasConfig
from torchfos.divas.permutation import SIGNIFICANCE_LEVEL
from torchfos.results.surface_maps import TRAJECTORY_EXTENT_SD, BlockTrajectory, OrientedSurface

MAX_PLOTTED_COLLECTIONS = 31  # all that five blocks can have
MAX_ASSOCIATED_DIRECTIONS = 12  # that are plotted in addition to the leading ones


@dataclass(frozen=True, eq=False)
class SurfaceLoadings:
    """The results of a run's shape, as (s, 3) vectors, or of one of its maps, as (s,) values.

    Attributes
    ----------
    surface : the run's mean surface
    mean : a map's mean, NaN at unused vertices; None for shape, or if it was not stored
    loadings : by direction, the change per standard deviation of the score, in the data's unit
    p_values : by collection and by direction, (s,), Bonferroni-corrected
    """

    surface: OrientedSurface
    mean: np.ndarray | None
    loadings: dict[str, np.ndarray]
    p_values: dict[str, np.ndarray]

    def build_trajectory(self, direction: str) -> BlockTrajectory:
        """Return the block's variation along the score named `direction`."""
        step = self.loadings[direction]
        if step.ndim == 1:
            return BlockTrajectory(direction=step, mean=self.mean)
        offsets = TRAJECTORY_EXTENT_SD * np.stack([-step, step])
        return BlockTrajectory(direction=step, endpoints=self.surface.vertices + offsets)


@dataclass(frozen=True)
class DivasFit:
    """The fit of one sample. Each block is in either `loadings` or `surfaces`."""

    ranks: pd.DataFrame
    blocks: pd.DataFrame
    variance_fractions: pd.DataFrame
    diagnostics: pd.DataFrame
    scores: pd.DataFrame
    loadings: dict[str, pd.DataFrame]
    surfaces: dict[str, SurfaceLoadings]

    def list_leading_directions(self, max_count: int) -> list[str]:
        """Return the names of the first `max_count` directions of each collection."""
        return [
            format_direction(row.blocks, number)
            for row in self.ranks.head(MAX_PLOTTED_COLLECTIONS).itertuples()
            for number in range(1, min(row.rank, max_count) + 1)
        ]


@dataclass(frozen=True)
class Annotations:
    """What the report shows besides the numerical results.

    Attributes
    ----------
    traits : by block that has them, each trait's `group`, or its `row` and `column` in `regions`
    regions : by connectivity block, each `region` and its `group`
    labels : each subject's value of `color_by`
    outcomes : each subject's value of each outcome: a float, text, or None if it is missing
    notes : a summary of the preprocessing
    """

    traits: dict[str, pd.DataFrame]
    regions: dict[str, pd.DataFrame]
    labels: list[str] | None
    outcomes: dict[str, list[Any]]
    notes: list[str]


@dataclass(frozen=True)
class DivasResult:
    """Everything that a DIVAS run stores or reports. A table that the run lacks is None.

    Attributes
    ----------
    fit : of the discovery sample; its `ranks` also have the permutation test
    validation : the fit of the relatives, if families were split; the report does not need it
    p_values : by tested block in `fit.loadings`, the jackstraw of each collection and direction
    correlations : the canonical correlations of each pair of blocks
    associations : of each direction with each outcome
    agreement : the principal angles between the two fits
    weights : each subject's weight in the fit
    dropped : the subjects and traits that were dropped
    """

    config: DivasConfig
    fit: DivasFit
    validation: DivasFit | None
    p_values: dict[str, pd.DataFrame]
    correlations: pd.DataFrame | None
    associations: pd.DataFrame | None
    agreement: pd.DataFrame | None
    weights: pd.DataFrame | None
    dropped: pd.DataFrame
    annotations: Annotations

    def list_standardized_blocks(self) -> list[str]:
        """Return the blocks that the fit scaled to unit variance; format 1 did not record them."""
        blocks = self.fit.blocks
        return blocks["block"][blocks["standardized"]].tolist() if "standardized" in blocks else []

    def list_chance_collections(self) -> list[str]:
        """Return the shared collections whose rank does not exceed that of permuted subjects."""
        ranks = self.fit.ranks
        is_chance = ranks["rank"] <= ranks["chance_max"]
        if "p_value" in ranks:
            is_chance = ranks["p_value"] > SIGNIFICANCE_LEVEL
        return [name for name in ranks["blocks"][is_chance] if len(parse_members(name)) > 1]

    def list_significant_associations(self) -> list[Any]:
        """Return the significant rows of `associations`, as named tuples, by decreasing R^2."""
        if self.associations is None:
            return []
        table = self.associations[self.associations["p_value"] <= SIGNIFICANCE_LEVEL]
        return list(table.sort_values("r_squared", ascending=False).itertuples())

    def list_plotted_directions(self) -> list[str]:
        """Return the leading directions and those most associated with an outcome, in order."""
        associated = dict.fromkeys(row.direction for row in self.list_significant_associations())
        names = self.fit.list_leading_directions(self.config.directions_shown)
        names += list(associated)[:MAX_ASSOCIATED_DIRECTIONS]
        return [name for name in self.fit.scores.columns[1:] if name in names]

    def find_significant_traits(self, block: str) -> pd.DataFrame | None:
        """Return whether each trait passes each test at the Bonferroni level; None if untested."""
        if block not in self.p_values:
            return None
        p_values = self.p_values[block].iloc[:, 1:]
        return p_values <= self.config.alpha / len(p_values)


def format_direction(collection: str, number: int) -> str:
    """Return the name of a direction, such as `FC+SC:1`; `number` counts from 1."""
    return f"{collection}:{number}"


def parse_members(name: str) -> list[str]:
    """Return the blocks in the `name` of a collection or of a direction."""
    return name.partition(":")[0].split("+")


def describe_dropped(dropped: pd.DataFrame) -> list[str]:
    """Return one note for each kind, block and reason in the table of `dropped` items."""
    groups = dropped.groupby(["kind", "block", "reason"], sort=False)["name"]
    return [
        f"{block}{': ' if block else ''}dropped {format_count(len(names), kind)} ({reason}): "
        + format_list(names, 5)
        for (kind, block, reason), names in groups
    ]
