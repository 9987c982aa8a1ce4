"""Triangulation of polygons and strips."""

import numpy as np


def triangulate_polygons(sizes: np.ndarray, corners: np.ndarray) -> np.ndarray:
    """Return the (f, 3) fan triangulation of polygons with `sizes` and concatenated `corners`.

    Each fan starts at the polygon's first corner, regardless of geometry, so subjects with equal
    polygons get equal triangles.
    """
    if (sizes < 3).any() or sizes.sum() != len(corners):
        raise ValueError("a face has too few corners")
    if (sizes == 3).all():
        return corners.reshape(-1, 3)
    cell_starts, ranks = _index_triangles(sizes)
    return corners[np.stack([cell_starts, cell_starts + ranks + 1, cell_starts + ranks + 2], 1)]


def triangulate_strips(sizes: np.ndarray, corners: np.ndarray) -> np.ndarray:
    """Return the (f, 3) triangles of strips with `sizes` and concatenated `corners`."""
    cell_starts, ranks = _index_triangles(sizes)
    is_odd = ranks % 2  # Every other triangle of a strip is flipped.
    offsets = np.stack([is_odd, 1 - is_odd, np.full_like(ranks, 2)], 1)
    faces = corners[(cell_starts + ranks)[:, None] + offsets]
    return faces[(faces != np.roll(faces, 1, 1)).all(1)]  # A repeated vertex only joins strips.


def _index_triangles(sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each triangle's cell offset and its rank in that cell, for cells of `sizes`."""
    triangle_counts = np.maximum(sizes - 2, 0)
    cell_starts = np.repeat(np.cumsum(sizes) - sizes, triangle_counts)
    return cell_starts, np.arange(len(cell_starts)) - np.repeat(
        np.cumsum(triangle_counts) - triangle_counts, triangle_counts
    )
