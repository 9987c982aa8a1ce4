"""The signal of one block: its rank, its subspaces, and their perturbation bounds."""

import math
from dataclasses import dataclass, replace

import torch

from torchfos.divas.bootstrap import SpikedModel, run_bootstrap
from torchfos.divas.noise import (
    CONFIDENCE,
    MAX_SMOOTH_RANK_FRACTION,
    compute_marchenko_pastur_quantile,
    compute_random_direction_bound,
    estimate_equivalent_white_noise,
    estimate_noise_level,
    shrink_singular_values,
)
from torchfos.divas.subspaces import RANK_TOLERANCE, compute_angle, compute_left_svd

type Overlaps = tuple[torch.Tensor, torch.Tensor]  # of scores and loadings: (replicates, r, r)

SCREENING_COUNT = 32  # replicates from which the threshold of the screening is estimated


@dataclass(frozen=True)
class CenteredBlock:
    """A block, ready for signal extraction.

    Attributes
    ----------
    name : its name in messages
    data : (n, p) float64
    trait_count : the number of traits with noise, which excludes constant ones
    is_centered : whether the trait means, and whether the subject means, were subtracted
    noise : the standard deviation of an entry's noise, if it is known
    is_smooth : whether the noise is correlated between traits
    covariate_rank : the dimensions that covariates, other than the intercept, have removed
    """

    name: str
    data: torch.Tensor
    trait_count: int
    is_centered: tuple[bool, bool]
    noise: float | None = None
    is_smooth: bool = False
    covariate_rank: int = 0

    @property
    def effective_subject_count(self) -> int:
        return len(self.data) - self.covariate_rank

    @property
    def score_dimension(self) -> int:
        return self.effective_subject_count - self.is_centered[0]


@dataclass(frozen=True)
class Decomposition:
    """The singular value decomposition of a block, and the spiked model fitted to it.

    Attributes
    ----------
    vectors, values : the block's (n, k) left singular vectors and (k,) nonzero singular values
    sigma : the noise level on the scale of the singular values
    trait_count : the number of traits with independent noise
    """

    vectors: torch.Tensor
    values: torch.Tensor
    sigma: float
    model: SpikedModel
    trait_count: int

    @property
    def initial_rank(self) -> int:
        return min(len(self.model.signal), len(self.values))

    @property
    def is_noiseless(self) -> bool:
        """Whether most singular values are 0, so that `sigma` is only rounding error."""
        return self.sigma == RANK_TOLERANCE * float(self.values[0])


@dataclass(frozen=True)
class SignalSpace:
    """The estimated signal space of scores or of loadings; angles are in radians.

    Attributes
    ----------
    basis : (n or p, rank) orthonormal
    bound : the perturbation bound, phi for scores and psi for loadings
    random_bound : theta_0, which 95% of random directions exceed
    """

    basis: torch.Tensor
    bound: float
    random_bound: float


@dataclass(frozen=True)
class Signal:
    """The decomposition of a block into signal and noise.

    Attributes
    ----------
    vectors, values : the block's (n, k) left singular vectors and (k,) nonzero singular values
    noise : the standard deviation of an entry's noise, in the block's unit
    initial_rank : the number of singular values above the bulk edge of the noise
    scores, loadings : the spans of the leading vectors that are stable in the bootstrap
    redundancy : the number of traits per independent noise variable; 1 unless the noise is smooth
    """

    vectors: torch.Tensor
    values: torch.Tensor
    noise: float
    initial_rank: int
    scores: SignalSpace
    loadings: SignalSpace
    redundancy: float = 1.0

    @property
    def rank(self) -> int:
        """The filtered rank."""
        return self.scores.basis.shape[1]


def decompose_block(block: CenteredBlock) -> Decomposition:
    """Compute the singular value decomposition of `block`, and estimate its noise level."""
    vectors, values = compute_left_svd(block.data)
    white_block = _convert_to_white_noise(block, values) if block.is_smooth else block
    sigma, model = _fit_spiked_model(white_block, values)
    return Decomposition(vectors, values, sigma, model, white_block.trait_count)


def extract_signal(
    block: CenteredBlock,
    decomposition: Decomposition,
    xi: float,
    replicate_count: int,
    generator: torch.Generator,
) -> tuple[Signal, Overlaps]:
    """Return the signal of `block`, and the bootstrap overlaps of its retained components.

    A component is retained while the bound on its scores is below `xi` times the random bound.
    """
    vectors, values, model = decomposition.vectors, decomposition.values, decomposition.model
    n, p = block.effective_subject_count, decomposition.trait_count
    redundancy = block.trait_count / p
    initial_rank, rank = len(model.signal), 0
    overlaps = (values.new_empty(replicate_count, 0, 0),) * 2
    if initial_rank:
        max_angle = xi * compute_random_direction_bound(n, initial_rank)
        task = f"Bootstrapping {block.name}"
        overlaps = run_bootstrap(model, max_angle, replicate_count, generator, task)
        if block.score_dimension == model.long_dimension:
            overlaps = overlaps[1], overlaps[0]
        rank = _select_stable_rank(overlaps[0], max_angle)
    score_overlaps, loading_overlaps = (x[:, :rank, :rank].contiguous() for x in overlaps)
    if block.is_smooth and rank:
        score_overlaps, loading_overlaps = _inflate_bounds(loading_overlaps, values, max_angle)

    def build_space(basis: torch.Tensor, overlaps: torch.Tensor, dimension: int) -> SignalSpace:
        random_bound = compute_random_direction_bound(dimension, rank)
        return SignalSpace(basis, _compute_perturbation_bound(overlaps), random_bound)

    scores = vectors[:, :rank].contiguous()
    signal = Signal(
        vectors=vectors,
        values=values,
        noise=decomposition.sigma / math.sqrt(max(n, p) * redundancy),
        redundancy=redundancy,
        initial_rank=initial_rank,
        scores=build_space(scores, score_overlaps, n),
        loadings=build_space(block.data.T @ (scores / values[:rank]), loading_overlaps, p),
    )
    return signal, (score_overlaps, loading_overlaps)


def compute_upper_percentile(values: torch.Tensor) -> torch.Tensor:
    """Return the 95th percentile over the first axis, as an order statistic."""
    return values.kthvalue(math.ceil(CONFIDENCE * len(values)), dim=0).values


def _convert_to_white_noise(block: CenteredBlock, values: torch.Tensor) -> CenteredBlock:
    """Model a smooth `block`, with singular `values`, as fewer traits with independent noise."""
    if len(values) <= max(1, MAX_SMOOTH_RANK_FRACTION * block.score_dimension):
        return block  # The rank is too low to estimate the smoothness.
    effective_count, variance = estimate_equivalent_white_noise(values, block.score_dimension)
    trait_count = min(math.ceil(effective_count) + block.is_centered[1], block.trait_count)
    noise = math.sqrt(variance * max(1, effective_count / trait_count))
    return replace(block, trait_count=trait_count, noise=noise)


def _inflate_bounds(
    loading_overlaps: torch.Tensor, values: torch.Tensor, max_angle: float
) -> Overlaps:
    """Return the overlaps of a smooth block, whose scores may be perturbed by up to `max_angle`.

    Smooth noise is strongest along smooth loadings, where it is indistinguishable from signal, so
    the bootstrap underestimates the angles. The loading bound is widened to admit these scores.
    """
    rank = loading_overlaps.shape[-1]
    ratio = float(values[rank : rank + 1].sum() / values[rank - 1])
    implied_bound = math.atan(math.tan(max_angle) * ratio)
    loading_bound = max(implied_bound, _compute_perturbation_bound(loading_overlaps))
    identity = torch.eye(rank).to(values)[None]
    return math.cos(max_angle) ** 2 * identity, math.cos(loading_bound) ** 2 * identity


def _fit_spiked_model(block: CenteredBlock, values: torch.Tensor) -> tuple[float, SpikedModel]:
    """Return the noise level sigma, and the singular `values` split into signal and noise."""
    n, p = block.effective_subject_count, block.trait_count
    beta = min(n, p) / max(n, p)
    spectrum = torch.nn.functional.pad(values, (0, min(n, p) - len(values)))
    sigma = block.noise * max(n, p) ** 0.5 if block.noise else estimate_noise_level(spectrum, beta)
    sigma = sigma or RANK_TOLERANCE * float(values[0])
    short_dimension, long_dimension = sorted((block.score_dimension, p - block.is_centered[1]))
    spectrum = spectrum[:short_dimension] / sigma
    signal = shrink_singular_values(spectrum, beta)
    # Impute the noise's singular values that the signal masks. Evenly spaced quantiles are used, as
    # one random sample for all replicates would make the bounds depend on the seed.
    probabilities = (torch.arange(len(signal)).to(values) + 0.5) / len(signal)
    spectrum[: len(signal)] = compute_marchenko_pastur_quantile(probabilities, beta).sqrt()
    return sigma, SpikedModel(signal, spectrum, long_dimension)


def _select_stable_rank(overlaps: torch.Tensor, max_angle: float) -> int:
    """Count the leading vectors that stay within `max_angle` radians in 95% of the replicates."""
    rank = overlaps.shape[-1]
    identity = torch.eye(rank, dtype=overlaps.dtype, device=overlaps.device)
    # The first j do so if and only if the leading j x j block of M'M - cos^2(max_angle) is positive
    # definite, and a Cholesky factorization reports the first j at which that fails.
    failure_order = torch.linalg.cholesky_ex(overlaps - math.cos(max_angle) ** 2 * identity).info
    unstable_counts = torch.where(failure_order > 0, rank + 1 - failure_order, 0)
    return rank - int(compute_upper_percentile(unstable_counts))


def _compute_perturbation_bound(overlaps: torch.Tensor) -> float:
    """Return the 95th percentile of the largest angle between the estimated and the true space."""
    if not overlaps.shape[-1]:
        return 0.0
    # A Cholesky factorization is several times cheaper than the eigenvalues. It identifies the
    # replicates whose angle exceeds a threshold, which is below the percentile if enough do.
    tail_count = len(overlaps) + 1 - math.ceil(CONFIDENCE * len(overlaps))
    threshold = torch.linalg.eigvalsh(overlaps[:SCREENING_COUNT])[:, 0].quantile(0.15)
    identity = torch.eye(overlaps.shape[-1]).to(overlaps)
    is_candidate = torch.linalg.cholesky_ex(overlaps - threshold * identity).info > 0
    candidates = overlaps[is_candidate] if is_candidate.sum() >= tail_count else overlaps
    squared_cosine = torch.linalg.eigvalsh(candidates)[:, 0].kthvalue(tail_count).values
    return float(compute_angle(squared_cosine.double()))
