"""Scans of one person under different ids, detected from the ids or from the data."""

import math
import re
from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
lazy from scipy.sparse.csgraph import connected_components

MAX_REPEAT_COUNT = 10
MAX_DISTANCE_RATIO = 0.6
"""Repeats are closer than this fraction of the distance to unrelated neighbors."""

_MAX_FEATURE_COUNT = 4096
_FALSE_LINKS_PER_COHORT = 0.01
_BIDS_ID = re.compile(r"(sub-[a-z0-9]+)[_/](ses|run|acq|rec|hemi)-", re.IGNORECASE)
_VISIT_ID = re.compile(
    r"(.*\d)[-_. ]+((ses|session|visit|scan|run|time|timepoint|tp|t|v|mr|fu|wave|year|month"
    r"|week|day|mr_d|(?<=_s_\d{4}_)m)[-_ ]?\d+|(19|20)\d\d-?[01]\d-?[0-3]\d"
    r"|bl|baseline|follow-?up|test|retest|rescan|pre|post)([-_.].*)?$",
    re.IGNORECASE,
)
# These suffixes never number people, as `scan01` may.
_CERTAIN_VISIT = re.compile(
    r"[-_. ](ses|session|visit|timepoint|tp|fu|wave|month|week)[-_ ]?\d+$", re.IGNORECASE
)
_SIDE_SUFFIX = re.compile(r"(?<=\d)[-_. ]?(l|r|lh|rh|left|right)(?=$|[-_. ])", re.IGNORECASE)


def remove_side_suffix(text: str) -> str:
    """Return an id without its side, as in `s01_left`: one person's organs are not independent."""
    return _SIDE_SUFFIX.sub("", text)


def infer_person_ids(ids: Sequence[str]) -> list[str]:
    """Return `ids` without a session suffix, as in `sub-01_ses-2` or `OAS2_0001_MR2`."""
    prefixes = [(match := _VISIT_ID.match(text)) and match[1] for text in ids]
    counts = Counter(filter(None, prefixes))
    # In `site1_scan01` to `site3_scan40`, the suffix numbers the people.
    has_visits = max(counts.values(), default=0) <= len(counts)
    prefixes = [
        prefix if has_visits or _CERTAIN_VISIT.search(text) else None
        for text, prefix in zip(ids, prefixes, strict=True)
    ]
    return [
        match[1] if (match := _BIDS_ID.match(text)) else prefix or text
        for text, prefix in zip(ids, prefixes, strict=True)
    ]


def find_similar_pairs(features: torch.Tensor) -> np.ndarray:
    """Return (n, n) booleans: which rows of (n, ...) `features` are too close to be unrelated.

    The reference is the distance to the first neighbor that cannot be a repeat. Its ratio to that
    of a later one gives the intrinsic dimension, and so how close unrelated rows get by chance.
    """
    row_count, table = len(features), features.flatten(1)
    table = table[:, :: math.ceil(table.shape[1] / _MAX_FEATURE_COUNT)].double()
    # Empty maps, as of subjects without a lesion, are equal without being repeats.
    is_varying = (table.nan_to_num() != table[:, :1].nan_to_num()).any(1).numpy()
    table = (table - table.nanmedian(0).values).nan_to_num(0, 0, 0)
    distances = torch.cdist(table, table).fill_diagonal_(0).numpy()
    if (rank := min(MAX_REPEAT_COUNT + 1, row_count // 4 + 1)) < 2 or row_count < 5:
        return np.zeros(distances.shape, bool)
    near, far = np.partition(distances, (rank, 2 * rank), 1)[:, [rank, 2 * rank]].T
    if not np.median(near) > 1e-5 * float(features[0].nan_to_num().norm()):  # Only rounding error.
        return np.zeros(distances.shape, bool)
    dimension = math.log(2) / max(np.median(np.log(far[near > 0] / near[near > 0])), 1e-3)
    chance_ratio = (_FALSE_LINKS_PER_COHORT / (row_count * rank)) ** (1 / dimension)
    limits = min(chance_ratio, MAX_DISTANCE_RATIO) * near.clip(max=np.median(near))
    # Any number of identical rows are repeats. They differ by the rounding error of `cdist`.
    limits = limits.clip(min=1e-4 * np.median(near)) * is_varying
    return (distances < np.minimum.outer(limits, limits)) & ~np.eye(row_count, dtype=bool)


def merge_groups(groups: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """Return (n,) `groups` in which those that the (n, n) boolean `pairs` link have one name."""
    indices = np.unique(groups, return_inverse=True)[1]
    components = connected_components(pairs | (indices[:, None] == indices), directed=False)[1]
    return groups[np.unique(components, return_index=True)[1]][components]
