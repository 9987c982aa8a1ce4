"""The interface of a back end, and the table of back ends."""

import functools
import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import torch

from torchfos.kernels.formulas import Formula

# Kernel terms below this fraction of the widest are skipped.
EXACT_CUTOFF = {torch.float32: 1e-6, torch.float64: 1e-12}


@dataclass(frozen=True)
class BackendSpec:
    """The capabilities of a back end; `auto` tries it on the device types in `default_for`."""

    device_types: tuple[str, ...]
    default_for: tuple[str, ...]
    is_thread_safe: bool = False
    supports_particle_mesh: bool = False
    vertices_per_batch: int = 2**20


#: In order of preference.
BACKENDS = {
    "triton": BackendSpec(("cuda",), default_for=("cuda",)),
    "keops": BackendSpec(("cuda", "cpu"), default_for=("cuda",)),
    "numba": BackendSpec(
        ("cpu",),
        default_for=("cpu",),
        is_thread_safe=True,
        supports_particle_mesh=True,
        vertices_per_batch=2**13,
    ),
}


class Backend(Protocol):
    """Kernel sums in linear memory. They are fast where points are in spatial order.

    `terms` is the table of `GaussianMixture.build_term_table`. Nothing here is differentiable.
    """

    name: str

    def sum_pairs(self, formula: Formula, terms: torch.Tensor, *rows: torch.Tensor) -> torch.Tensor:
        """Return the (batch, s, 6) sums of a formula over the pairs within each subject.

        Concatenated, the (batch, s, ...) `rows` are the vectors of each point.
        """

    def apply_kernel(
        self, terms: torch.Tensor, points: torch.Tensor, values: torch.Tensor, *, half: bool
    ) -> torch.Tensor:
        """Return K @ values, for (s, c) values and K = k(points, points).

        With `half`, any U with U + Uᵀ = K may stand for K, which halves a quadratic form's cost.
        """


@runtime_checkable
class FieldBackend(Backend, Protocol):
    """A back end that can skip the pairs of points that carry no momenta."""

    def evaluate_field(
        self, terms: torch.Tensor, sources: torch.Tensor, points: torch.Tensor
    ) -> torch.Tensor:
        """Return Σ_j k(x, q_j) p_j at (m, 3) `points`, for the (s, 6) `sources` (q, p)."""


#: From a formula and its rows to the sums of one table of terms.
type KernelSums = Callable[..., torch.Tensor]


def bind_terms(backend: Backend, terms: torch.Tensor) -> KernelSums:
    """Return `Backend.sum_pairs` for one table of terms."""
    return lambda formula, *rows: backend.sum_pairs(formula, terms, *rows)


@functools.cache
def load_backend(name: str) -> Backend:
    """Import and instantiate the back end called `name`, without checking it."""
    module = importlib.import_module(f"torchfos.kernels.backends.{name}_backend")
    return getattr(module, f"{name.title()}Backend")()
