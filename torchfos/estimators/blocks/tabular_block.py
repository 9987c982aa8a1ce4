"""A few numbers per subject as a predictor block."""

import torch

from torchfos.base.arrays import Array, as_tensor
from torchfos.base.chunking import to_float64
from torchfos.estimators.blocks.protocol import Block


class TabularBlock(Block):
    """(n,) or (n, p) `values`, standardized, under a ridge penalty."""

    kind = "tabular"

    def __init__(self, values: Array) -> None:
        table = to_float64(as_tensor(values))
        self.features = table = table.reshape(len(table), -1)
        variance = table.var(0)
        # Sizes that Procrustes alignment has made equal still differ by rounding error.
        self._precision = torch.where(variance > 1e-13 * table.square().mean(0), 1 / variance, 0)
        self._centered = table - table.mean(0)

    def compute_gram(self, candidate: int) -> torch.Tensor:
        return self._centered * self._precision @ self._centered.T

    def compute_direction(self, combinations: torch.Tensor, candidate: int) -> torch.Tensor:
        return self.compute_coef(combinations, candidate)

    def compute_coef(self, combinations: torch.Tensor, candidate: int) -> torch.Tensor:
        return combinations * self._precision
