import pytest
import torch
from helpers.meshes import sphere
from helpers.reference_lddmm import compute_relative_error

from torchfos.kernels.backends.registry import load_backend
from torchfos.kernels.blur import GaussianBlur


def test_blur_equals_dense_definition():
    point_count = 300
    points = 40 * sphere(point_count).vertices.double() + 300
    width = float(points.std(0).norm()) / 4
    fields = torch.randn(2, point_count, 3, generator=torch.Generator().manual_seed(0))
    blur = GaussianBlur(points, width, load_backend("numba"))
    rows = (-(torch.cdist(points[::20], points) / width).square()).exp()
    expected = rows / rows.sum(1, keepdim=True) @ fields.double()
    blurred = blur.apply(fields)
    assert compute_relative_error(blurred[:, ::20], expected) < 1e-5
    adjoint_product = (fields * blur.apply_adjoint(blurred)).sum()
    assert float(adjoint_product) == pytest.approx(float(blurred.square().sum()), rel=1e-4)
