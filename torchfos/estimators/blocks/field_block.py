"""Fields on a template, under the inner product that averages over its area."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch

from torchfos.base.chunking import compute_weighted_sums, iterate_chunks, to_float64
from torchfos.mesh.geometry import compute_vertex_areas
from torchfos.mesh.surface import Surface


@dataclass(frozen=True, eq=False)
class FieldBlock:
    """(n, s) or (n, s, 3) `values`, with (s,) `weights` that sum to 1; a norm is then an RMS."""

    values: torch.Tensor
    weights: torch.Tensor

    @classmethod
    def on_surface(cls, surface: Surface, values: torch.Tensor, mask: torch.Tensor | None) -> Self:
        """Weight the vertices by their area, and those outside the (s,) `mask` by 0."""
        areas = compute_vertex_areas(surface).cpu() * (1 if mask is None else mask)
        return cls(values, areas / areas.sum())

    @cached_property
    def mean(self) -> torch.Tensor:
        weights = torch.ones(len(self.values), 1, dtype=torch.float64) / len(self.values)
        return compute_weighted_sums(self.values, weights)[0]

    def compute_gram(self, others: torch.Tensor | None = None) -> torch.Tensor:
        """Return the (m, n) products of m `others`, or of `values`, with `values`, less `mean`."""
        row_count = len(self.values if others is None else others)
        gram = torch.zeros(row_count, len(self.values), dtype=torch.float64)
        for span in iterate_chunks(len(self.weights), 3 * max(gram.shape)):
            columns = self._center_and_weight(self.values, span)
            rows = columns if others is None else self._center_and_weight(others, span)
            gram.addmm_(rows, columns.T)
        return gram

    def _center_and_weight(self, values: torch.Tensor, span: slice) -> torch.Tensor:
        is_used = self.weights[span] > 0
        centered = (to_float64(values[:, span]) - self.mean[span])[:, is_used]
        scales = self.weights[span][is_used].sqrt().view(-1, *[1] * (values.ndim - 2))
        return (centered * scales).flatten(1)

    def compute_squared_norms(self, others: torch.Tensor) -> torch.Tensor:
        """Return the (m,) mean squares of m `others`, less `mean`."""
        spans = iterate_chunks(len(self.weights), 3 * len(others))
        squares = [self._center_and_weight(others, span).square().sum(1) for span in spans]
        return torch.stack(squares).sum(0)
