"""Options of a registration, and their defaults."""

from dataclasses import dataclass
from typing import Literal

lazy from torchfos.kernels.backends.selection import BackendSelection
lazy from torchfos.kernels.gaussian import GaussianKernel

type DataTermName = Literal["landmarks", "currents", "varifold", "sinkhorn"]


@dataclass(frozen=True)
class StoppingCriteria:
    """An RMS `tolerance` (None for the default rule), and a limit of gradient evaluations."""

    tolerance: float | None = None
    max_iterations: int = 300


@dataclass(frozen=True)
class RegistrationOptions:
    """How to register from any template. With no `kernel`, it is derived from the template."""

    data_term: DataTermName
    selection: BackendSelection
    kernel: GaussianKernel | None = None
    regularization: float = 0.1
    stopping: StoppingCriteria = StoppingCriteria()
    rotate: bool = True
    reflect: bool = False

    @property
    def has_correspondence(self) -> bool:
        """Whether subjects are compared with the template vertex by vertex."""
        return self.data_term == "landmarks"
