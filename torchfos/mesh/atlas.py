"""Masks and atlases."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch

from torchfos.base.errors import InputError

_MEDIAL_WALL = re.compile(r"medial.?wall", re.IGNORECASE)
_EXCLUDED_WALL = re.compile(
    r"(no|non|not|wo|without|excl[a-z]*|minus).?medial.?wall|medial.?wall.?(removed|excluded)",
    re.IGNORECASE,
)
_UNKNOWN_LABEL = re.compile(r"(.*\.)?unknown\.label", re.IGNORECASE)
_NO_REGION = re.compile(
    r"|none|clear label|"
    rf"(.*[ _.-])?(\?+|unknown|unassigned|unlabell?ed|background|{_MEDIAL_WALL.pattern})"
    r"([ _.-](l|r|lh|rh|left|right))?",
    re.IGNORECASE,
)


@dataclass(frozen=True, eq=False)
class Atlas:
    """Regions of a surface.

    Attributes
    ----------
    regions : (s,) int64 tensor
        Each vertex's index in `names`, or -1 for none.
    names : tuple of str
    """

    regions: torch.Tensor
    names: tuple[str, ...]


def as_atlas(codes: np.ndarray, names: Mapping[int, str] | None = None) -> Atlas:
    """Build an atlas from (s,) integers or names. Without `names`, 0 is no region."""
    if codes.dtype.kind in "biuf":
        codes = np.where(np.isfinite(codes), codes, -1)
        if (codes % 1 != 0).any():
            raise InputError("has fractions, so it is a map and not an atlas of region numbers")
        unique_codes, regions = np.unique(codes.astype(np.int64), return_inverse=True)
        region_names = [
            (names or {}).get(code, str(code) if code > 0 else "") for code in unique_codes.tolist()
        ]
    else:
        texts = [code if isinstance(code, str) else "" for code in codes.tolist()]
        unique_codes, regions = np.unique(texts, return_inverse=True)
        region_names = unique_codes.tolist()
    region_names = [name.strip() for name in region_names]
    unique_names = {name: None for name in region_names if not _NO_REGION.fullmatch(name)}
    indices = {name: index for index, name in enumerate(unique_names)}
    renumbered = np.array([indices.get(name, -1) for name in region_names], np.int64)
    return Atlas(torch.from_numpy(renumbered[regions]), tuple(unique_names))


def as_mask(values: np.ndarray, names: Mapping[int, str] | None = None) -> torch.Tensor:
    """Return the (s,) mask of vertices that are neither 0 nor NaN, or are in a named region.

    If the medial wall is the only named region, it is the mask of all other vertices. Among
    region numbers, -1 is no region, as in nibabel's annotations.
    """
    if names:
        if (atlas := as_atlas(values, names)).names:
            is_kept = atlas.regions >= 0
            is_binary = np.array_equal(np.unique(values), [0, 1])  # Its 0 may have any name.
            return torch.from_numpy(values != 0) if is_binary and is_kept.all() else is_kept
        wall_codes = [code for code, name in names.items() if mentions_medial_wall(name)]
        if (is_wall := np.isin(values, wall_codes)).any():
            return torch.from_numpy(np.isfinite(values) & ~is_wall)
    codes = np.unique(values[np.isfinite(values)])
    if len(codes) and codes[0] == -1 and codes[-1] > 1 and (codes % 1 == 0).all():
        return torch.from_numpy(np.isfinite(values) & (values > 0))
    return torch.from_numpy(np.isfinite(values) & (values != 0))


def mentions_medial_wall(name: str) -> bool:
    """Return whether a region's or a file's `name` is of the medial wall, not of its complement."""
    is_wall = _MEDIAL_WALL.search(name) or _UNKNOWN_LABEL.fullmatch(name)
    return bool(is_wall) and not _EXCLUDED_WALL.search(name)


def join_atlases(parts: Mapping[str, Atlas]) -> Atlas:
    """Concatenate atlases. With several parts, each region's name starts with its part's."""
    regions, names = [], list[str]()
    for part, atlas in parts.items():
        regions.append(torch.where(atlas.regions < 0, -1, atlas.regions + len(names)))
        names += [f"{part} {name}" if len(parts) > 1 else name for name in atlas.names]
    return Atlas(torch.cat(regions), tuple(names))
