"""Triton's kernels on small inputs: on the GPU if there is one, and else in its interpreter."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import reference_lddmm
from helpers.meshes import make_point_cloud
from helpers.reference_lddmm import compute_relative_error

from torchfos import GaussianKernel
from torchfos.base.devices import choose_device
from torchfos.kernels.backends import self_check
from torchfos.kernels.backends.registry import load_backend
from torchfos.kernels.backends.selection import find_failure
from torchfos.kernels.formulas import GEODESIC, GEODESIC_ADJOINT, VARIFOLD

pytest.importorskip("triton")

CPU, DEVICE = torch.device("cpu"), choose_device()
WIDTHS = (1, 0.5, 0.1)
TERMS = GaussianKernel(WIDTHS).build_mixture().build_term_table(1e-12)


@pytest.mark.parametrize(
    ("formula", "point_count", "dtype", "tolerance"),
    [
        (GEODESIC, 1, torch.float32, 1e-5),
        (GEODESIC, 45, torch.float64, 1e-8),
        (GEODESIC_ADJOINT, 35, torch.float32, 1e-5),
        (VARIFOLD, 33, torch.float32, 1e-5),
    ],
)
def test_traced_formulas_match_numba(formula, point_count, dtype, tolerance):
    subjects = [
        torch.cat(make_point_cloud(point_count, seed, side=2)[: formula.vector_count], 1)
        for seed in (0, 1)
    ]
    rows = torch.stack(subjects)
    expected = load_backend("numba").sum_pairs(formula, TERMS, rows)
    actual = load_backend("triton").sum_pairs(formula, TERMS, rows.to(DEVICE, dtype))
    assert compute_relative_error(actual.cpu(), expected) < tolerance


def test_product_matches_dense_across_groups():
    points, values, *_ = make_point_cloud(1100, 0, side=25)
    expected = reference_lddmm.build_kernel_matrix(points, points, WIDTHS) @ values
    arguments = TERMS, points.to(DEVICE, torch.float32), values.to(DEVICE, torch.float32)
    whole, half = (
        load_backend("triton").apply_kernel(*arguments, half=half).cpu().double()
        for half in (False, True)
    )
    assert compute_relative_error(whole, expected) < 1e-5
    assert compute_relative_error(values.T @ half + half.T @ values, values.T @ expected) < 1e-5


def test_kernels_compile_for_gpu(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    script = Path(__file__).parents[2] / "helpers" / "compile_for_gpu.py"
    subprocess.run([sys.executable, "-W", "error", script], env=environment, check=True)
    assert {path.stem for path in tmp_path.rglob("*.cubin")} == {
        "compute_bounding_boxes",
        "sum_pairs",
        "apply_kernel",
    }


def test_self_check_passes(monkeypatch):
    if DEVICE == CPU:  # The interpreter needs 50 s for all points. These still span far tiles.
        monkeypatch.setattr(self_check, "_POINT_COUNT", 101)
        monkeypatch.setattr(self_check, "_build_problem", self_check._build_problem.__wrapped__)
    assert find_failure("triton", DEVICE) == ""
