"""Predictor blocks: the interface between a kind of data and the estimators.

A block holds features z_i and two linear maps, T and R. With dual weights w that sum to zero,

    Gram matrix  G_ij = <z_i - mean, T (z_j - mean)>
    combination  b = sum_i w_i z_i
    direction    R b, the estimate as it is drawn on the anatomy
    coef         T b, so that any subject's projection is <z - mean, T b>.

For a map T = M D^-1 M and R = D^-1 M; for momenta T = K3 and R = K2.
"""

import math
from typing import ClassVar, Literal, NamedTuple, Protocol

import torch

from torchfos.base.chunking import Features, compute_weighted_sums
from torchfos.estimators.objective import GramTerm, ObjectiveTerm

type BlockKind = Literal["shape", "map", "tabular"]


class BlockFields(NamedTuple):
    """The (k, ...) float64 directions R b and coefs T b."""

    direction: torch.Tensor
    coef: torch.Tensor


class Block(Protocol):
    """One predictor, measured on n subjects. Subclass it to inherit the defaults.

    The (n, ...) `features` are not centered, and may be NaN where every coef is 0. Tuning chooses
    among candidates for T: `epsilons` has an entry for each, which is NaN if there is no choice.
    """

    kind: ClassVar[BlockKind]
    features: Features
    epsilons: tuple[float, ...] = (math.nan,)

    def compute_gram(self, candidate: int) -> torch.Tensor:
        """Return the (n, n) float64 Gram matrix of the centered features."""

    def compute_direction(self, combinations: torch.Tensor, candidate: int) -> torch.Tensor:
        """Return R b for (k, ...) float64 `combinations` b on the CPU."""

    def compute_coef(self, combinations: torch.Tensor, candidate: int) -> torch.Tensor:
        """Return T b for (k, ...) float64 `combinations` b on the CPU."""

    def build_term(self, gram: torch.Tensor, candidate: int) -> ObjectiveTerm:
        """Return the block's term of the objective; by default its variables are dual weights."""
        return GramTerm(gram)

    def compute_primal_fields(self, variables: torch.Tensor, candidate: int) -> BlockFields:
        """Return the fields for k solutions of the objective, given as columns of `variables`."""
        return self.compute_dual_fields(variables, candidate)

    def compute_dual_fields(self, weights: torch.Tensor, candidate: int) -> BlockFields:
        """Return the fields for (n, k) dual `weights`."""
        combinations = compute_weighted_sums(self.features, (weights - weights.mean(0)).cpu())
        direction = self.compute_direction(combinations, candidate)
        return BlockFields(direction, self.compute_coef(combinations, candidate))
