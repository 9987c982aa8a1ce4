"""Null distributions: the singular values of noise, and the angle of a random direction.

The squared singular values of a noise matrix with aspect ratio beta <= 1, in units of
sigma^2 = (entry variance) x (larger dimension), follow the Marchenko-Pastur law on
[(1 - sqrt(beta))^2, (1 + sqrt(beta))^2].
"""

import math

import torch
from scipy.special import betaincinv

from torchfos.divas.subspaces import RANK_TOLERANCE

CONFIDENCE = 0.95  # of every angle bound

# The spectrum of smooth noise may decay with no gap to the signal. Subspaces larger than this
# fraction of the score dimension would intersect by chance, so the remainder counts as noise.
MAX_SMOOTH_RANK_FRACTION = 0.1


def compute_marchenko_pastur_quantile(probability: torch.Tensor, beta: float) -> torch.Tensor:
    """Return the Marchenko-Pastur quantiles at `probability`, for the aspect ratio `beta`."""
    root = math.sqrt(beta)
    # Bisect the closed form of the CDF in t, where x = 1 + beta - 2 sqrt(beta) cos t.
    t = torch.full_like(probability, math.pi / 2)
    for iteration in range(2, 52):
        arc = torch.atan2((1 + root) * torch.sin(t / 2), (1 - root) * torch.cos(t / 2))
        cdf = (2 * root * t.sin() + (1 + beta) * t - 2 * (1 - beta) * arc) / (2 * math.pi * beta)
        t = t + torch.sign(probability - cdf) * (math.pi / 2**iteration)
    return 1 + beta - 2 * root * t.cos()


def estimate_noise_level(singular_values: torch.Tensor, beta: float) -> float:
    """Estimate sigma from the median of all (m,) `singular_values`, in their unit."""
    median = compute_marchenko_pastur_quantile(singular_values.new_tensor(0.5), beta)
    return float(singular_values.quantile(0.5) / median.sqrt())


def estimate_equivalent_white_noise(
    singular_values: torch.Tensor, dimension: int
) -> tuple[float, float]:
    """Return the trait count and the entry variance of white noise that matches smooth noise.

    The block has the nonzero `singular_values`, and its scores have `dimension` N. For N x p white
    noise of variance v, the squared singular values sum to N p v, and their squares to
    N p (N + p + 1) v^2. These moments are matched to the spectrum without its leading values, of
    which as many are excluded as exceed the bulk edge of the remainder.
    """
    squares = (singular_values / singular_values[0]) ** 2
    max_rank = min(max(1, int(MAX_SMOOTH_RANK_FRACTION * dimension)), len(squares) // 2)
    first_moments, second_moments = (
        powers.flip(0).cumsum(0).flip(0)[: max_rank + 1] for powers in (squares, squares**2)
    )
    dimensions = dimension - torch.arange(max_rank + 1).to(squares)
    dispersions = dimensions * second_moments / first_moments**2 - 1
    trait_counts = (dimensions + 1) / dispersions.clamp(min=RANK_TOLERANCE)
    variances = first_moments / (dimensions * trait_counts)
    bulk_edges = variances * (dimensions.sqrt() + trait_counts.sqrt()) ** 2
    rank = max((squares[:max_rank] > bulk_edges[1:]).nonzero()[:, 0].tolist(), default=-1) + 1
    return rank + float(trait_counts[rank]), float(variances[rank] * singular_values[0] ** 2)


def shrink_singular_values(singular_values: torch.Tensor, beta: float) -> torch.Tensor:
    """Estimate the signal's singular values from those above the bulk edge, in units of sigma."""
    excess = singular_values[singular_values > 1 + math.sqrt(beta)] ** 2 - beta - 1
    return ((excess + (excess**2 - 4 * beta).clamp(min=0).sqrt()) / 2).sqrt()


def compute_random_direction_bound(dimension: int, rank: int) -> float:
    """Return the angle to a subspace, in radians, that 95% of uniform random directions exceed."""
    if rank == 0:
        return math.pi / 2
    if rank >= dimension:
        return 0.0
    return math.acos(math.sqrt(betaincinv(rank / 2, (dimension - rank) / 2, CONFIDENCE)))
