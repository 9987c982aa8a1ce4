"""The dependence between subjects: groups, covariates, sites and a fixed split."""

from dataclasses import dataclass, field

import numpy as np

from torchfos.base.arrays import Array
from torchfos.stats.covariates import Covariates


@dataclass(frozen=True)
class Design:
    """What is known about n subjects apart from the outcome. Set `test` or `sites`, not both.

    Each is an (n,) column. Subjects with equal `groups` are relatives or repeat scans, and share a
    fold. The boolean `test` is the test set of a fixed split. Each of `sites` is left out in turn.
    """

    groups: Array | None = None
    covariates: Covariates = field(default_factory=Covariates)
    test: Array | None = None
    sites: Array | None = None

    def encode_groups(self, subject_count: int) -> np.ndarray:
        """Return (n,) group indices from 0."""
        return np.arange(subject_count) if self.groups is None else encode_categories(self.groups)


def encode_categories(values: Array) -> np.ndarray:
    """Return indices from 0 for the distinct `values` of a column."""
    return np.unique(np.asarray(values).astype(str), return_inverse=True)[1]


def list_members_by_size(groups: np.ndarray) -> list[np.ndarray]:
    """Return a (groups, size) array of subject indices for each group size."""
    order = groups.argsort(kind="stable")
    sizes = np.bincount(groups)[groups[order]]
    return [order[sizes == size].reshape(-1, size) for size in np.unique(sizes)]


def stratify_groups(strata: np.ndarray, groups: np.ndarray) -> list[np.ndarray]:
    """Partition the group indices by the lowest and highest of their members' (n,) `strata`."""
    lowest, highest = np.full(groups.max() + 1, strata.max()), np.zeros(groups.max() + 1, int)
    np.minimum.at(lowest, groups, strata)
    np.maximum.at(highest, groups, strata)
    keys = lowest * (strata.max() + 1) + highest
    return [np.flatnonzero(keys == key) for key in np.unique(keys)]
