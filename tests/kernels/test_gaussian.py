import numpy as np
import pytest
import torch
from helpers.meshes import sphere

from torchfos import GaussianKernel, Surface, register, shoot
from torchfos.mesh.procrustes import align_vertices


@pytest.mark.parametrize(
    ("vertex_count", "expected"),
    [(200, 10 / 2), (4000, 5 * 10 * (8 * np.pi / 4000 / 3**0.5) ** 0.5), (40_000, 10 / 8)],
)
def test_default_widths_follow_the_mesh(vertex_count, expected):
    widths = np.array(GaussianKernel.for_template(sphere(vertex_count, radius=10)).widths)
    assert widths == pytest.approx(expected * np.array([8, 4, 2, 1, 0.5, 0.1]) / 8, rel=0.02)


def test_default_widths_without_faces_follow_the_vertices():
    points = Surface(sphere(radius=8).vertices, np.empty((0, 3), int))
    assert GaussianKernel.for_template(points).widths[0] == pytest.approx(1, rel=1e-3)


def test_default_kernel_transports_faces_of_coarse_mesh(shared_data):
    data = np.load(shared_data / "cohorts/ventricles.npz")
    normal, dilated = (data["vertices"][data["labels"] == label][0] for label in ("NOR", "DCM"))
    template = Surface(normal.astype(float), data["faces"])
    aligned = align_vertices(torch.tensor(dilated), template.vertices, None)
    result = register(template, template.with_vertices(aligned))
    # Points without momenta are carried by the flow, and do not affect it.
    centers = template.vertices[template.faces].mean(1)
    points = torch.cat([template.vertices, centers])
    momenta = torch.cat([result.momenta, torch.zeros_like(centers)])
    moved = shoot(points, momenta, GaussianKernel.for_template(template))
    expected = moved[template.faces].mean(1)
    error = (moved[len(normal) :] - expected).norm() / (expected - centers).norm()
    assert error < 0.08
