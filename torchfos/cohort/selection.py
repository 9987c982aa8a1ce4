"""The subjects that the keys `exclude` and `accept` name."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from torchfos.base.errors import ErrorCollector, InputError
from torchfos.base.formatting import suggest_name


def parse_id_list(key: str, values: Any, ids: Sequence[str]) -> frozenset[str]:
    """Return one id or several as text. Each must be among `ids`."""
    items = [] if values is None else [values] if np.isscalar(values) else list(values)
    names, known = [str(item) for item in items], set(ids)
    ErrorCollector(
        f"{key}: there is no subject '{name}'{suggest_name(name, ids)}"
        for name in names
        if name not in known
    ).raise_if_any()
    return frozenset(names)


def find_included_rows(exclude: Any, ids: Sequence[str]) -> np.ndarray:
    """Return the indices of the `ids` that are not in `exclude`."""
    excluded = parse_id_list("exclude", exclude, ids)
    if len(excluded) == len(set(ids)) > 0:
        raise InputError("exclude: leaves no subject")
    return np.flatnonzero([subject_id not in excluded for subject_id in ids])
