"""Natural cubic splines, which let a numeric covariate have a curved effect."""

from collections.abc import Mapping

import numpy as np

ROWS_PER_CURVATURE_TERM = 20
LARGE_ROW_COUNT = 200
"""From this row count, a spline has up to three curvature terms instead of two."""


def choose_knots(columns: Mapping[str, np.ndarray]) -> dict[str, tuple[float, ...]]:
    """Return knots, at quantiles, for those (n,) `columns` that get a spline.

    k knots add k - 2 curvature terms. The columns share n / `ROWS_PER_CURVATURE_TERM` terms, and
    earlier columns get the remainder.
    """
    distinct = {name: x for name in columns if len(x := np.unique(columns[name])) > 2}
    knots = {}
    for index, name in enumerate(distinct):
        row_count = len(columns[name])
        quotient, remainder = divmod(row_count // ROWS_PER_CURVATURE_TERM, len(distinct))
        max_count = min(2 + (row_count >= LARGE_ROW_COUNT), len(distinct[name]) - 2)
        if term_count := min(quotient + (index < remainder), max_count):
            levels = np.linspace(0.05, 0.95, term_count + 2)
            quantiles = np.quantile(columns[name], levels)
            # Ties, as in a dose that is mostly 0 or in a few voxel sizes, would merge knots.
            if not np.diff(quantiles).all():
                quantiles = np.quantile(distinct[name], levels)
            knots[name] = tuple(quantiles.tolist())
    return knots


def build_curvature_terms(values: np.ndarray, knots: tuple[float, ...]) -> np.ndarray:
    """Return (n, k - 2) terms that, with 1 and `values`, span the natural splines on k `knots`."""
    positions = (np.array(knots) - knots[0]) / (knots[-1] - knots[0])
    scaled = (values[:, None] - knots[0]) / (knots[-1] - knots[0])
    cubes = (scaled - positions).clip(min=0) ** 3
    differences = (cubes[:, :-1] - cubes[:, -1:]) / (1 - positions[:-1])
    return differences[:, :-1] - differences[:, -1:]
