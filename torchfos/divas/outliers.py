"""Subject weights that prevent a few subjects from forming a component.

A corrupt or noisy subject i is a signal direction in every block, and so appears to be shared. Its
direction is column i of the projector H onto a block's signal space. Its outlyingness is the entry
H_ii relative to the root mean square of that column without its few largest entries, so that a few
similar outliers do not mask each other. All blocks get the same weights, which preserves the
model: W X = (W V) L'.
"""

import torch
from scipy.special import betainccinv

from torchfos.divas.signal_extraction import CenteredBlock, Decomposition

MAX_GROUP_SIZE = 10  # larger groups of similar subjects, or over a tenth of all, are signal
FALSE_POSITIVE_RATE = 1e-3  # per block of normal scores; defines the unit of outlyingness
MAX_OUTLYINGNESS = 2.5  # skewed real data reaches about 2
TARGET_OUTLYINGNESS = 1.5
CHUNK_SIZE = 256  # subjects


def compute_weight_factors(block: CenteredBlock, decomposition: Decomposition) -> torch.Tensor:
    """Return (n,) factors in (0, 1] by which to multiply the weights of the subjects of `block`."""
    n, rank = len(block.data), decomposition.initial_rank
    factors = block.data.new_ones(n)
    if not 0 < rank < block.score_dimension - 1:
        return factors
    basis, values = decomposition.vectors[:, :rank], decomposition.values[:rank]
    group_size = min(MAX_GROUP_SIZE, max(1, n // 10))
    # The leverage of a subject with normal scores has a beta distribution.
    residual_dimension = block.score_dimension - rank
    max_leverage = betainccinv(rank / 2, residual_dimension / 2, FALSE_POSITIVE_RATE / n)
    unit = float(residual_dimension * max_leverage / max(1 - max_leverage, 1e-12)) ** 0.5
    leverages = basis.square().sum(1)
    for subjects in (leverages > 0.25 / group_size).nonzero()[:, 0].split(CHUNK_SIZE):
        columns = basis[subjects] @ basis.T
        deviations = (columns - columns.median(1, keepdim=True).values).square()
        inliers = deviations.topk(n - group_size, largest=False, sorted=False).values
        diagonal = deviations.gather(1, subjects[:, None])[:, 0]
        outlyingness = (diagonal / inliers.mean(1)).sqrt() / unit
        # A subject is not reduced below the weight at which its direction is as weak as noise.
        inverse_squares = (basis[subjects] / values).square().sum(1) / leverages[subjects]
        min_factors = decomposition.sigma * inverse_squares.sqrt()
        reduced = torch.maximum(TARGET_OUTLYINGNESS / outlyingness, min_factors)
        factors[subjects] = torch.where(outlyingness > MAX_OUTLYINGNESS, reduced, 1)
    return factors.clamp(max=1)
