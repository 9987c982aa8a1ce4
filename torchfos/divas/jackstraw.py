"""The jackstraw test of each trait's loading on a direction, or on a collection's directions.

A trait is regressed on all S scores of its block, with and without the q tested ones:

    F = ((SSE_0 - SSE_1) / q) / (SSE_1 / (n - S)).

The null distribution pools the F of traits permuted over subjects. A permuted trait is independent
of the estimated scores, so the observed trait must be too: each is tested against the scores
re-estimated without it. Otherwise the test is anticonservative, especially in small blocks.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from torchfos.divas.signal_extraction import Signal
from torchfos.divas.subspaces import RANK_TOLERANCE, compute_left_svd, compute_null_space

CHUNK_SIZE = 4096  # traits
MIN_DRAWS = 15_000
TIE_FACTOR = 1 - 1e-4  # a null F this close to the observed one is a tie in single precision
BIN_COUNT = 48 * 1024  # of the null histogram: 1,024 per doubling of F, from 2^-24 to 2^24


@dataclass(frozen=True)
class JackstrawResult:
    """The tests of a block's p traits.

    Attributes
    ----------
    statistics : (p,) F
    p_values : (p,) uncorrected
    significant : (p,) whether p <= alpha / (number of traits), which bounds the family-wise error
    n_draws : the size of the null sample
    """

    statistics: np.ndarray
    p_values: np.ndarray
    significant: np.ndarray
    n_draws: int


class ScoreRegression:
    """The F statistics of several `tests`, each a list of columns of the (n, S) `scores`."""

    def __init__(self, scores: torch.Tensor, tests: Sequence[list[int]]) -> None:
        self.basis = compute_left_svd(scores)[0]
        coordinates = self.basis.T @ scores
        self.inverse = torch.linalg.pinv(coordinates, rtol=RANK_TOLERANCE)  # (S, rank)
        dependencies = compute_null_space(coordinates)
        # The tested space is the complement of the untested columns within the span. Its basis is
        # the tested rows of the inverse, without combinations that the untested columns also span.
        bases = [
            torch.linalg.qr(self.inverse[test].T @ compute_null_space(dependencies[test].T)).Q
            for test in tests
        ]
        self.contrasts = torch.cat(bases, 1).T  # (sum of q, rank)
        ranks = torch.tensor([basis.shape[1] for basis in bases], device=scores.device)
        self.test_indices = torch.arange(len(tests), device=scores.device).repeat_interleave(ranks)
        self.scale = (len(scores) - self.basis.shape[1]) / ranks.clamp(min=1).to(scores)[:, None]

    def compute_statistics(self, coefficients: torch.Tensor) -> torch.Tensor:
        """Return F, (tests, k), for k unit traits with (rank, k) `coefficients` on `basis`."""
        squares = (self.contrasts.to(coefficients) @ coefficients).square_()
        explained = coefficients.new_zeros(len(self.scale), coefficients.shape[1])
        explained.index_add_(0, self.test_indices, squares)
        residual = (1 - coefficients.square().sum(0)).clamp_(min=1e-14)
        return explained.mul_(self.scale.to(explained)).div_(residual)


def run_jackstraw(
    data: torch.Tensor,
    signal: Signal,
    scores: torch.Tensor,
    leverage: torch.Tensor,
    tests: Sequence[list[int]],
    alpha: float,
    generator: torch.Generator,
    covariate_rank: int = 0,
) -> list[JackstrawResult]:
    """Test the traits of the (n, p) `data` on lists of the columns of its (n, S) `scores`.

    `leverage`, (S,), is the block's weight in each score: one over the number of members. The null
    sample has twice the draws that the level alpha / p requires, and is common to all `tests`.
    """
    regression = ScoreRegression(scores, tests)
    chunks = []
    for traits in data.split(CHUNK_SIZE, 1):
        influence = leverage[:, None] * _compute_self_influence(traits, signal, scores)
        coefficients = regression.inverse.T @ (scores.T @ traits - influence)
        norms = traits.norm(dim=0).clamp_(min=1e-300)
        chunks.append(regression.compute_statistics(coefficients / norms))
    # Permuted traits keep the degrees of freedom that the covariates took from the observed ones.
    residual_dimension = max(1, len(data) - regression.basis.shape[1])
    statistics = torch.cat(chunks, 1) * (1 - covariate_rank / residual_dimension)

    histogram = torch.zeros(len(tests), BIN_COUNT, dtype=torch.long, device=data.device)
    one = histogram.new_ones(1, 1)
    min_draws = max(MIN_DRAWS, math.ceil(2 * data.shape[1] / alpha))
    for null_statistics in _sample_null_statistics(data, regression, min_draws, generator):
        histogram.scatter_add_(1, _compute_bins(null_statistics), one.expand_as(null_statistics))
    draw_count = int(histogram[0].sum())
    tail_counts = histogram.flip(1).cumsum(1).flip(1)
    exceedance_counts = tail_counts.gather(1, _compute_bins(TIE_FACTOR * statistics))
    p_values = (1 + exceedance_counts.double()) / (1 + draw_count)
    return [
        JackstrawResult(f, p, p <= alpha / len(p), draw_count)
        for f, p in zip(statistics.numpy(force=True), p_values.numpy(force=True), strict=True)
    ]


def _compute_bins(statistics: torch.Tensor) -> torch.Tensor:
    """Return each statistic's histogram bin, which is the leading bits of its float32 value.

    A null F in the bin of the observed one counts as larger, so p-values are conservative.
    """
    leading_bits = statistics.float().view(torch.int32) >> 13
    return leading_bits.sub_((127 - 24) * 1024).clamp_(0, BIN_COUNT - 1).long()


def _compute_self_influence(
    traits: torch.Tensor, signal: Signal, scores: torch.Tensor
) -> torch.Tensor:
    """Return the part of `scores.T @ traits`, (S, k), due to each trait's effect on the scores.

    Let a trait have coefficients c on the block's singular vectors. Without the trait, its
    coefficient on signal vector i would be c_i / (1 + g_i), where g_i sums c_l^2 / (s_i^2 - s_l^2)
    over the vectors l outside the signal. This holds to first order in c_i^2 / s_i^2, the trait's
    fraction of the component. With smooth noise, g_i is multiplied by `signal.redundancy`.
    """
    rank, squares = signal.rank, signal.values**2
    coefficients = signal.vectors.T @ traits
    gaps = (squares[:rank, None] - squares[rank:]).clamp_(min=float(squares[0]) * RANK_TOLERANCE**2)
    inflation = (signal.redundancy / gaps) @ coefficients[rank:].square()
    return (scores.T @ signal.scores.basis) @ (coefficients[:rank] * inflation / (1 + inflation))


def _sample_null_statistics(
    data: torch.Tensor, regression: ScoreRegression, min_draws: int, generator: torch.Generator
) -> Iterator[torch.Tensor]:
    """Yield batches of F, (tests, k), for at least `min_draws` permuted traits, in equal numbers.

    Each trait is permuted once, and the scores again for each batch. Any two draws then have
    independent permutations, at the cost of one matrix product.
    """
    n, device = len(data), data.device
    varying_traits = (data != data[0]).any(0).nonzero()[:, 0]
    indices = varying_traits.repeat(max(1, CHUNK_SIZE // 8 // len(varying_traits)))
    basis = regression.basis.float()
    shape = min(len(indices), CHUNK_SIZE), n
    permutations = torch.rand(shape, generator=generator, device=device).argsort(1)
    for chunk in indices.split(CHUNK_SIZE):
        traits = torch.nn.functional.normalize(data[:, chunk], dim=0, eps=1e-300).float()
        traits = traits.T.gather(1, permutations[: len(chunk)])
        for _ in range(math.ceil(min_draws / len(indices))):
            order = torch.randperm(n, generator=generator, device=device)
            yield regression.compute_statistics(basis[order].T @ traits.T)
