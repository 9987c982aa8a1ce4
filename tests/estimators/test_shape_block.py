import numpy as np
import pytest
import torch
from helpers.meshes import sphere

from torchfos.estimators.blocks.shape_block import ShapeBlock
from torchfos.estimators.options import SHAPE_METRICS
from torchfos.kernels.backends.selection import select_backend
from torchfos.kernels.gaussian import GaussianKernel
from torchfos.kernels.operator import KernelOperator


@pytest.mark.parametrize("metric", SHAPE_METRICS[1:])
def test_metric_equals_dense_definition(metric):
    points = sphere(200).vertices.double()
    points = 10 * (points - points.mean(0))
    momenta = torch.from_numpy(np.random.default_rng(0).normal(size=(5, 200, 3))).float()
    operator = KernelOperator(points, GaussianKernel([4, 2]), select_backend("auto", "cpu").backend)
    block = ShapeBlock(momenta, points, operator, [metric])

    squares, identity = torch.cdist(points, points).square(), torch.eye(200).double()
    kernel = (-squares / 16).exp() + (-squares / 4).exp()
    blur = (-squares / (points.square().sum(1).mean() / 16)).exp()
    high_pass = identity - blur / blur.sum(1, keepdim=True)
    filtered = high_pass.T @ high_pass @ kernel
    coef, direction = {
        "kernel": (kernel, kernel),
        "momenta": (identity, kernel),
        "high_pass": (kernel @ filtered, filtered),
    }[metric]
    centered = (momenta - momenta.mean(0)).double()
    for actual, expected in (
        (block.compute_gram(0), centered.flatten(1) @ (coef @ centered).flatten(1).T),
        (block.compute_coef(centered, 0), coef @ centered),
        (block.compute_direction(centered, 0), direction @ centered),
    ):
        assert (actual - expected).norm() < 1e-4 * expected.norm()
