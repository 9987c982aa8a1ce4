"""Compare a back end's sum, adjoint and product with dense float64 references on the CPU."""

import functools

import torch

from torchfos.kernels.backends.registry import EXACT_CUTOFF, Backend
from torchfos.kernels.formulas import GEODESIC, GEODESIC_ADJOINT
from torchfos.kernels.mixture import GaussianMixture
from torchfos.kernels.tiling import compute_spatial_order

MAX_RELATIVE_ERROR = 1e-4

_WIDTHS = (1.0, 0.5, 0.2)
# Not a multiple of any tile size. The cloud is long enough for far tiles to be skipped.
_POINT_COUNT = 301
_EXTENT = (24.0, 2.0, 2.0)


@functools.cache
def _build_problem() -> tuple[torch.Tensor, torch.Tensor, dict[str, torch.Tensor]]:
    """Return (2, s, 6) float32 states and cotangents, and each operation's expected result."""
    rng = torch.Generator().manual_seed(0)
    state, cotangent = torch.randn(2, 2, _POINT_COUNT, 6, generator=rng, dtype=torch.float32)
    for subject in state:
        points = torch.rand(_POINT_COUNT, 3, generator=rng) * torch.tensor(_EXTENT)
        subject[:, :3] = points[compute_spatial_order(points)]
    with torch.inference_mode(False), torch.enable_grad():
        reference_state = state.double().requires_grad_()
        points, momenta = reference_state.split(3, -1)
        squared_distances = (points[:, :, None] - points[:, None]).square().sum(-1)
        matrix = sum(torch.exp(-squared_distances / width**2) for width in _WIDTHS)
        hamiltonian = (momenta * (matrix @ momenta)).sum() / 2
        (gradient,) = torch.autograd.grad(hamiltonian, reference_state, create_graph=True)
        derivative = torch.cat([gradient[..., 3:], -gradient[..., :3]], -1)
        (adjoint,) = torch.autograd.grad(derivative, reference_state, cotangent.double())
    derivative = derivative.detach()
    return (
        state,
        cotangent,
        {"sum": derivative, "adjoint": adjoint, "product": derivative[0, :, :3]},
    )


def measure_errors(backend: Backend, device: torch.device) -> dict[str, float]:
    """Return the relative error of each of the back end's operations in float32 on `device`."""
    state, cotangent, expected = _build_problem()
    state, cotangent = state.to(device), cotangent.to(device)
    mixture = GaussianMixture(tuple(width**2 for width in _WIDTHS), (1.0,) * len(_WIDTHS))
    terms = mixture.build_term_table(EXACT_CUTOFF[torch.float32])
    actual = {
        "sum": backend.sum_pairs(GEODESIC, terms, state),
        "adjoint": backend.sum_pairs(GEODESIC_ADJOINT, terms, state, cotangent),
        "product": backend.apply_kernel(terms, state[0, :, :3], state[0, :, 3:], half=False),
    }
    return {
        name: float((actual[name].cpu() - reference).norm() / reference.norm())
        for name, reference in expected.items()
    }
