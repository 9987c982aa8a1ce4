"""Exact nearest neighbors among about a thousand points, where one level of tiles beats a tree."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numba.extending import register_jitable

from torchfos.base.jit import jit_compile

_TILE_SIZE = 32
_INDEX_MASK = 2**20 - 1


@dataclass(frozen=True, eq=False)
class PointTiles:
    """Points in t compact tiles, each within one part. A short tile repeats its points."""

    coordinates: np.ndarray  # (t, 3, 32)
    indices: np.ndarray  # (t, 32)
    boxes: np.ndarray  # (6, t): the low corners, then the high ones.
    parts: np.ndarray  # (t,), sorted

    @classmethod
    def from_points(cls, points: np.ndarray, parts: np.ndarray) -> Self:
        """Divide (p, 3) `points` with (p,) `parts` into tiles."""
        members = [np.flatnonzero(parts == part) for part in np.unique(parts)]
        indices = np.stack([tile for each in members for tile in _split_into_tiles(points, each)])
        coordinates = np.ascontiguousarray(points[indices].mT)
        boxes = np.hstack([coordinates.min(2), coordinates.max(2)]).T
        return cls(coordinates, indices, np.ascontiguousarray(boxes), parts[indices[:, 0]])

    def find_nearest(self, queries: np.ndarray, query_parts: np.ndarray) -> np.ndarray:
        """Return the (b, m) indices of the points nearest to (b, m, 3) `queries`.

        The search is within the part in (m,) `query_parts`, or over all points if it has none.
        """
        starts = self.parts.searchsorted(query_parts, "left")
        stops = self.parts.searchsorted(query_parts, "right")
        ranges = np.where(starts < stops, [starts, stops], [[0], [len(self.parts)]])
        queries = np.ascontiguousarray(queries)
        return _search_tiles(self.coordinates, self.indices, self.boxes, queries, ranges)


def _split_into_tiles(points: np.ndarray, indices: np.ndarray) -> Iterator[np.ndarray]:
    """Halve `indices` along the longest axis of their points, until each half fits a tile."""
    if len(indices) <= _TILE_SIZE:
        yield np.resize(indices, _TILE_SIZE)
        return
    members = points[indices]
    indices = indices[members[:, np.ptp(members, axis=0).argmax()].argsort()]
    middle = (len(indices) + _TILE_SIZE) // (2 * _TILE_SIZE) * _TILE_SIZE
    yield from _split_into_tiles(points, indices[:middle])
    yield from _split_into_tiles(points, indices[middle:])


@register_jitable(forceinline=True)
def _compute_key(dx: float, dy: float, dz: float) -> Any:
    """Return the bits of a squared length, with the lowest ones cleared for an index.

    Positive floats order like their bits, and an integer minimum is vectorized.
    """
    return np.float64(dx * dx + dy * dy + dz * dz).view(np.int64) & ~_INDEX_MASK


@jit_compile()
def _search_tiles(
    coordinates: np.ndarray,
    indices: np.ndarray,
    boxes: np.ndarray,
    queries: np.ndarray,
    ranges: np.ndarray,
) -> np.ndarray:
    """Scan the nearest box's tile, then each other one that can hold a nearer point."""
    nearest, box_keys = np.empty(queries.shape[:2], np.int64), np.empty(len(indices), np.int64)
    for column in range(queries.shape[1]):
        start, stop = ranges[0, column], ranges[1, column]
        low_x, low_y, low_z = boxes[0, start:stop], boxes[1, start:stop], boxes[2, start:stop]
        high_x, high_y, high_z = boxes[3, start:stop], boxes[4, start:stop], boxes[5, start:stop]
        for row in range(len(queries)):
            x, y, z = queries[row, column, 0], queries[row, column, 1], queries[row, column, 2]
            best: Any = 2**63 - 1
            least_box_key = best
            for box in range(stop - start):
                box_keys[box] = _compute_key(
                    max(low_x[box] - x, x - high_x[box], 0.0),
                    max(low_y[box] - y, y - high_y[box], 0.0),
                    max(low_z[box] - z, z - high_z[box], 0.0),
                )
                least_box_key = min(least_box_key, box_keys[box] | box)
            box = least_box_key & _INDEX_MASK
            for _ in range(stop - start):
                if box_keys[box] <= best:
                    tile = np.uint64(start + box)
                    for lane in range(_TILE_SIZE):
                        key = _compute_key(
                            coordinates[tile, 0, lane] - x,
                            coordinates[tile, 1, lane] - y,
                            coordinates[tile, 2, lane] - z,
                        )
                        best = min(best, key | indices[tile, lane])
                box = box + 1 if box + 1 < stop - start else 0
            nearest[row, column] = best & _INDEX_MASK
    return nearest
