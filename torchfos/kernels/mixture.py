"""Mixtures of Gaussians, k(r²) = Σ_a weight_a exp(-r² / variance_a)."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class GaussianMixture:
    """Weighted Gaussians; `variances` are squared widths."""

    variances: tuple[float, ...]
    weights: tuple[float, ...]

    def build_term_table(self, cutoff: float) -> torch.Tensor:
        """Return the back ends' (terms, 5) float64 table, by decreasing cutoff radius.

        With e = exp(-rate r²), the columns are: the rate; the factors of e in k, in -2k' and in
        4k'' (derivatives by r²); and the r² past which the term counts for less than `cutoff`
        of the widest. Terms that never count for more are left out.
        """
        rate = 1 / torch.tensor(self.variances, dtype=torch.float64)
        weight = torch.tensor(self.weights, dtype=torch.float64)
        first_derivative = 2 * rate * weight
        # Based on the derivative, as a narrow term's force is larger than its value suggests.
        cutoff_squared = (
            torch.log(first_derivative / first_derivative[rate.argmin()] / cutoff) / rate
        )
        table = torch.stack(
            [rate, weight, first_derivative, 2 * rate * first_derivative, cutoff_squared], 1
        )
        return table[cutoff_squared.argsort(descending=True)[: int((cutoff_squared > 0).sum())]]
