"""Categorical covariates: which level a value denotes."""

from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np

from torchfos.base.errors import InputError
from torchfos.base.formatting import format_list
from torchfos.base.hashing import hash_content
from torchfos.cohort.labels import normalize_label
from torchfos.stats.covariates import CovariateEncoder, Covariates

_HASH_PREFIX = "sha256:"
_SYNONYMS = {
    synonym: key
    for key, synonyms in {
        "m": ("male", "man"),
        "f": ("female", "woman"),
        "l": ("left",),
        "r": ("right",),
        "1": ("yes", "y"),
        "0": ("no", "n"),
    }.items()
    for synonym in synonyms
}


def hash_levels(levels: Sequence[tuple[str, str]]) -> tuple[tuple[str, str], ...]:
    """Return (name, level) pairs whose text is hashed; `match_covariates` still matches them."""
    counts = Counter((name, _normalize_level(level)) for name, level in levels)
    return tuple(
        (name, level)
        if level.startswith(_HASH_PREFIX)
        else (
            name,
            _hash_level(key if counts[name, key := _normalize_level(level)] == 1 else level),
        )
        for name, level in levels
    )


def match_covariates(
    covariates: Covariates, encoder: CovariateEncoder, new_levels: Collection[str] = ()
) -> Covariates:
    """Return `covariates` with the types and spellings of `encoder`.

    A level that it lacks raises `InputError`, unless its covariate is among `new_levels`.
    """
    columns = {**covariates.numeric, **covariates.categorical}
    numeric, categorical = {}, {}
    for name in columns.keys() & set(encoder.numeric_names):
        try:
            numeric[name] = np.asarray(columns[name]).astype(float)
        except ValueError:
            raise InputError(f"covariate '{name}' was numeric in the fit, but has text") from None
    for name in columns.keys() & dict(encoder.levels).keys():
        levels = [level for column, level in encoder.levels if column == name]
        values = np.asarray(columns[name]).astype(str).tolist()
        matches = {value: _find_level(value, levels) for value in dict.fromkeys(values)}
        if name not in new_levels and (unknown := [repr(v) for v in matches if not matches[v]]):
            known = "" if levels[0].startswith(_HASH_PREFIX) else f" ({format_list(levels)})"
            raise InputError(
                f"covariate '{name}' has {format_list(unknown)}, which is not among the levels of "
                f"the fit{known}. Correct the spelling. If it is new, such as another site, set "
                f"`new_levels: [{name}]` to score it with the average effect"
            )
        categorical[name] = np.array([matches[value] or value for value in values])
    return Covariates(numeric, categorical)


def _find_level(value: str, levels: list[str]) -> str | None:
    key = _normalize_level(value)
    for candidate in (value, _hash_level(value), _hash_level(key)):
        if candidate in levels:
            return candidate
    matches = [level for level in levels if _normalize_level(level) == key]
    return matches[0] if len(matches) == 1 else None


def _normalize_level(level: str) -> str:
    return _SYNONYMS.get(key := normalize_label(level), key)


def _hash_level(level: str) -> str:
    return _HASH_PREFIX + hash_content(level)
