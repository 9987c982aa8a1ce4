"""The interface of a data term, and the data term for corresponding vertices."""

from dataclasses import dataclass
from typing import Protocol

import torch


class DataTerm(Protocol):
    """A distance on the scale of the sum, over the vertices, of squared distances."""

    def __call__(self, vertices: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the float64 value at (s, 3) deformed vertices, and its (s, 3) gradient."""


@dataclass(frozen=True, eq=False)
class LandmarkDistance:
    """Squared distances to the (..., s, 3) corresponding vertices."""

    target: torch.Tensor

    def __call__(self, vertices: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        offsets = vertices - self.target
        return offsets.square().flatten(-2).sum(-1, dtype=torch.float64), 2 * offsets


@dataclass(frozen=True, eq=False)
class Stage:
    """A data term that is insensitive to detail below `width`."""

    data_term: DataTerm
    width: float
