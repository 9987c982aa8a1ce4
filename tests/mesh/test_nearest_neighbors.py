import numpy as np
import pytest
from scipy.spatial.distance import cdist

from torchfos.mesh.nearest_neighbors import PointTiles


@pytest.mark.parametrize("part_sizes", [(1, 32), (37, 53), (33, 700)])
def test_indices_match_dense_search_within_parts(part_sizes):
    rng = np.random.default_rng(0)
    points, queries = rng.normal(size=(sum(part_sizes), 3)), rng.normal(size=(2, 200, 3))
    parts, query_parts = np.repeat([0, 1], part_sizes), rng.integers(0, 3, 200)
    penalties = 100 * (query_parts[:, None] != parts)
    expected = [(cdist(batch, points) + penalties).argmin(1) for batch in queries]
    indices = PointTiles.from_points(points, parts).find_nearest(queries, query_parts)
    assert np.array_equal(indices, expected)


def test_equidistant_points_resolve_to_lowest_index():
    rng = np.random.default_rng(0)
    points, queries = rng.integers(0, 5, (300, 3)) * 1.0, rng.integers(0, 9, (1, 200, 3)) / 2
    indices = PointTiles.from_points(points, np.zeros(300)).find_nearest(queries, np.zeros(200))
    assert np.array_equal(indices[0], cdist(queries[0], points).argmin(1))
