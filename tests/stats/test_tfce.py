import numpy as np
import pytest
import torch
from helpers.vertex_maps import SPHERE, UNIT, draw_noise, requires_workbench, run_workbench

from torchfos.mesh.surface import Surface
from torchfos.stats.tfce import VertexGraph

MASK = torch.from_numpy(UNIT[:, 0] > -0.7)


def integrate_tfce(graph, heights):
    """Sum the definition over the intervals between the distinct absolute `heights`."""
    total, previous = np.zeros(len(heights)), 0
    for level in np.unique(np.abs(heights)):
        labels = graph.label_clusters(np.sign(heights) * (np.abs(heights) >= level))
        extents = np.bincount(labels + 1, graph.areas)[labels + 1] * (labels >= 0)
        total, previous = total + extents * (level**3 - previous**3) / 3, level
    return np.sign(heights) * total


@pytest.mark.parametrize("seed", range(4))
def test_tfce_matches_definition(seed):
    rng = np.random.default_rng(seed)
    # Random faces add non-manifold edges and vertices of high degree.
    extra_faces = [[80, *rng.choice(80, 2, replace=False)] for _ in range(4 * seed)]
    mesh = Surface(SPHERE.vertices, [*SPHERE.faces.tolist(), *extra_faces])
    graph = VertexGraph(mesh, MASK)
    heights = (draw_noise(rng, 1)[0, MASK] * 16).round() / 16  # with ties and zeros
    expected = integrate_tfce(graph, heights)
    np.testing.assert_allclose(graph.compute_tfce(heights), expected, rtol=1e-6, atol=1e-6)
    np.testing.assert_allclose(graph.compute_max_tfce(heights[None]), np.abs(expected).max())


def test_tfce_of_zeros_is_zero():
    assert VertexGraph(SPHERE, MASK).compute_max_tfce(np.zeros((1, int(MASK.sum())))) == [0]


@requires_workbench
def test_tfce_matches_workbench(tmp_path):
    maps, graph = draw_noise(np.random.default_rng(0), 3), VertexGraph(SPHERE, MASK)
    expected = run_workbench(tmp_path, "-metric-tfce", SPHERE, maps, MASK, "output.func.gii")
    actual = [graph.compute_tfce(heights[MASK]) for heights in maps]
    np.testing.assert_allclose(actual, expected[:, MASK], atol=2e-3 * np.abs(expected).max())
