"""Compile Triton's kernels for the oldest GPU that they serve, with no GPU, and launch nothing."""

from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from torchfos import GaussianKernel
from torchfos.kernels.backends.triton_backend import TritonBackend
from torchfos.kernels.formulas import GEODESIC_ADJOINT

triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", 80, 32),
    )
)
triton.JITFunction.__getitem__ = lambda kernel, grid: (
    lambda *arguments, **options: kernel.run(*arguments, grid=grid, warmup=True, **options)
)

terms, rows = GaussianKernel().build_mixture().build_term_table(1e-6), torch.zeros(2, 50, 12)
TritonBackend().sum_pairs(GEODESIC_ADJOINT, terms, rows)
TritonBackend().apply_kernel(terms, rows[0, :, :3], rows[0], half=True)
