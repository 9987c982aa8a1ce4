import numpy as np
import pytest

from torchfos import Surface
from torchfos.mesh.validation import find_degenerate_faces


@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
def test_degenerate_faces_are_found_in_any_unit(scale):
    rng = np.random.default_rng(0)
    vertices = rng.integers(-3, 4, (60, 3)) * 2.0 ** round(np.log2(scale))
    faces = rng.integers(0, 60, (20_000, 3))
    first, second, third = vertices[faces.T]
    expected = ~np.cross(second - first, third - first).any(1)
    actual = find_degenerate_faces(Surface(vertices.astype(np.float32), faces))
    assert np.array_equal(actual, expected)
