"""Permutations and bootstrap resamples that respect groups and covariates."""

from collections import defaultdict

import numpy as np
import torch

from torchfos.base.arrays import Array
from torchfos.stats.design import Design, encode_categories, list_members_by_size, stratify_groups

MAX_CELLS_PER_GROUP = 0.2
"""Each cell costs a permutation test one degree of freedom; this limits the loss."""


def draw_permutations(
    strata: np.ndarray, design: Design, permutation_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return (n, p) indices: in permutation j, subject i takes the outcome of subject [i, j].

    Subjects stay in their cell of `_encode_cells`, and groups move whole. A group within one of the
    outcome's (n,) `strata` takes the outcome of another such group of any size, so an index can
    repeat. Other groups move among those of the same size.
    """
    groups = design.encode_groups(len(strata))
    cells = _encode_cells(design, groups)
    uniform_groups, mixed_groups = defaultdict(list), defaultdict(list)
    for members in list_members_by_size(groups):
        for group in members:
            sorted_group = group[cells[group].argsort(kind="stable")]
            if np.ptp(strata[group]):
                mixed_groups[tuple(cells[sorted_group])].append(sorted_group)
            else:
                uniform_groups[frozenset(cells[group])].append(sorted_group)
    permutations = np.empty((permutation_count, len(strata)), int)
    for exchangeable in uniform_groups.values():
        rows, sizes = np.concatenate(exchangeable), np.array(list(map(len, exchangeable)))
        starts = sizes.cumsum() - sizes
        sources = rng.random((permutation_count, len(sizes))).argsort(1).repeat(sizes, 1)
        offsets = np.arange(len(rows)) - starts.repeat(sizes)
        permutations[:, rows] = rows[starts[sources] + offsets % sizes[sources]]
    for members in map(np.array, mixed_groups.values()):
        group_orders = rng.random((permutation_count, len(members))).argsort(1)[:, :, None]
        permuted = _permute_within_groups(members, strata, cells, permutation_count, rng)
        permutations[:, members] = np.take_along_axis(permuted, group_orders, 1)
    return permutations.T


def _encode_cells(design: Design, groups: np.ndarray) -> np.ndarray:
    """Return (n,) indices of the combinations of site, fixed split and categorical covariates.

    A covariate that would exceed `MAX_CELLS_PER_GROUP` is left to `Outcome.permute_values`.
    """

    def cross_cells(cells: np.ndarray, column: Array) -> np.ndarray:
        return np.unique(cells * len(cells) + encode_categories(column), return_inverse=True)[1]

    cells = np.zeros(len(groups), int)
    for column in (design.sites, design.test):
        cells = cells if column is None else cross_cells(cells, column)
    for column in design.covariates.categorical.values():
        crossed = cross_cells(cells, column)
        # Crossing is free for the first covariate: regression spends as many degrees of freedom.
        is_affordable = not cells.any() or crossed.max() < MAX_CELLS_PER_GROUP * groups.max()
        # A covariate that varies within groups, such as the visit, would give each its own cells.
        pair_count = len(np.unique(groups * len(groups) + crossed))
        if is_affordable and pair_count == len(np.unique(groups * len(groups) + cells)):
            cells = crossed
    return cells


def is_testable(values: np.ndarray, permuted_values: np.ndarray) -> bool:
    """Return False if 5% of the (n, p) `permuted_values` reproduce or mirror the (n,) `values`.

    No effect could then be significant. One such column can be chance, and is ignored.
    """
    columns = np.column_stack([values, permuted_values]).astype(float)
    columns -= columns.mean(0)
    squares = np.square(columns).sum(0)
    tie_count = (np.square(columns[:, 0] @ columns) >= (1 - 1e-9) * squares[0] * squares).sum()
    return bool(tie_count <= 2 or tie_count < 0.05 * columns.shape[1])


def _permute_within_groups(
    members: np.ndarray,
    strata: np.ndarray,
    cells: np.ndarray,
    permutation_count: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return (p, groups, size) permutations of `members` within groups that span several strata.

    Matched sets all have the same outcomes, so moving them whole has no effect, but an unrestricted
    permutation would separate one person's repeat scans. So two strata of equal size are swapped,
    and members are permuted only if every group has the same pattern of strata.
    """
    permuted, patterns = np.tile(members, (permutation_count, 1, 1)), strata[members]
    is_matched = len(members) > 1 and (patterns == patterns[0]).all()
    for index in np.flatnonzero(np.ptp(patterns, axis=1)):
        group, pattern = members[index], patterns[index]
        is_upper = pattern == pattern.max()
        upper, lower = group[is_upper], group[~is_upper]
        if len(set(pattern)) == 2 and np.array_equal(cells[upper], cells[lower]):
            swapped = group.copy()
            swapped[is_upper], swapped[~is_upper] = lower, upper
            permuted[rng.random(permutation_count) < 0.5, index] = swapped
        elif is_matched:
            sort_keys = cells[group] + rng.random((permutation_count, len(group)))
            permuted[:, index] = group[sort_keys.argsort(1)]
    return permuted


def draw_bootstrap_counts(
    strata: np.ndarray, groups: np.ndarray, train: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return each subject's (n,) multiplicity in a stratified resample of the training groups."""
    counts = np.zeros(groups.max() + 1, int)
    for stratum in stratify_groups(strata, groups):
        candidates = np.intersect1d(stratum, groups[train])
        np.add.at(counts, rng.choice(candidates, len(candidates)), 1)
    return counts[groups]


def compute_p_values(observed: torch.Tensor, null: torch.Tensor) -> torch.Tensor:
    """Return (1 + the count of (p,) `null` statistics at or above `observed`) / (1 + p)."""
    # The tolerance counts a permutation that reproduces the outcome, up to rounding, as a tie.
    lower_count = torch.searchsorted(null.sort().values, observed - 1e-5 * observed.abs())
    return (1 + len(null) - lower_count).double() / (1 + len(null))
