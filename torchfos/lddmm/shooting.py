"""Geodesic shooting as a differentiable function."""

from numbers import Integral

import torch

from torchfos.base.arrays import Array, parse_points
from torchfos.base.errors import InputError
from torchfos.kernels.autograd import compute_derivatives, evaluate_at_points
from torchfos.kernels.gaussian import GaussianKernel, require_kernel
from torchfos.lddmm.integrator import FOURTH_ORDER, RALSTON, THIRD_ORDER, GeodesicIntegrator
from torchfos.mesh.converters import get_points

DEFAULT_STEP_COUNT = 20
_SCHEMES = {2: RALSTON, 3: THIRD_ORDER, 4: FOURTH_ORDER}


def shoot(
    vertices: Array,
    momenta: Array,
    kernel: GaussianKernel,
    steps: int = DEFAULT_STEP_COUNT,
    backend: str = "auto",
    *,
    order: int = 2,
) -> torch.Tensor:
    """Return the end points of the geodesic that starts at `vertices` with `momenta`.

    Parameters
    ----------
    vertices, momenta : (s, 3) or (b, s, 3) arrays
        The result is differentiable in both, once. It is float64 if either is. `vertices` may be
        a mesh.
    kernel : GaussianKernel
    steps : int
    backend : {"auto", "numba", "triton", "keops"}
    order : {2, 3, 4}
        Of the Runge-Kutta method, which takes as many kernel sums a step. 2 is Ralston's.

    Returns
    -------
    (s, 3) or (b, s, 3) tensor, on the device of `momenta`
    """
    vertices, momenta = parse_geodesic(vertices, momenta, kernel)
    return vertices + integrate_geodesic(vertices, momenta, kernel, steps, backend, order)[..., :3]


def parse_geodesic(
    vertices: Array, momenta: Array, kernel: GaussianKernel
) -> tuple[torch.Tensor, torch.Tensor]:
    """Validate the start of a geodesic, and return it in one dtype on the momenta's device."""
    require_kernel(kernel)
    vertices, momenta = parse_points(vertices=get_points(vertices), momenta=momenta)
    if vertices.shape[-2] != momenta.shape[-2]:
        raise InputError(
            "vertices and momenta must both have shape (s, 3) or (b, s, 3), not "
            f"{tuple(vertices.shape)} and {tuple(momenta.shape)}"
        )
    return vertices.to(momenta.device), momenta


def parse_count(name: str, value: object, minimum: int = 1) -> int:
    """Return the argument `name`, a Python or NumPy integer of at least `minimum`."""
    if not isinstance(value, Integral) or int(value) < minimum:
        raise InputError(f"{name} must be an integer of at least {minimum}, not {value!r}")
    return int(value)


def integrate_geodesic(
    vertices: torch.Tensor,
    momenta: torch.Tensor,
    kernel: GaussianKernel,
    steps: int = DEFAULT_STEP_COUNT,
    backend: str = "auto",
    order: int = 2,
    points: torch.Tensor | None = None,
) -> torch.Tensor:
    """Return the (..., m, 6) change of the positions and momenta of `points`, or of `vertices`."""
    steps = parse_count("steps", steps)
    if order not in _SCHEMES:
        raise InputError(f"order must be 2, 3 or 4, not {order}")
    integrator = GeodesicIntegrator(
        lambda _, state: compute_derivatives(state, kernel.widths, backend), _SCHEMES[order], steps
    )
    return evaluate_at_points(
        lambda state: integrator.integrate(state).end - state,
        vertices,
        momenta,
        max(kernel.widths),
        points,
    )
