"""From an input block to one with homogeneous noise: covariates, trait scales and duplicates.

With subject weights W, covariates Z and trait scales S, the fitted block is W (X - Z B) / S, where
B is the weighted least-squares solution.
"""

from dataclasses import dataclass, replace

import torch

from torchfos.divas.signal_extraction import CenteredBlock, Decomposition
from torchfos.divas.subspaces import RANK_TOLERANCE

MAX_SCALE_RATIO = 10  # between the largest noise level of a trait and the lower quartile
MAX_RESOLVED_SCALE_RATIO = 1e3  # past this ratio, the noise of small traits may be unresolved
MIN_SCALE_DIMENSION = 9  # with fewer degrees of freedom, variances differ that much by chance
DUPLICATE_TOLERANCE = 1e-6  # on the distance between two traits, relative to their norm


@dataclass(frozen=True)
class BlockTransform:
    """The preprocessing of one block.

    Attributes
    ----------
    effects : (q, p) coefficients of the covariates, the intercept included
    scales : (p,) standard deviations of a standardized block, otherwise None
    copy_counts : (p,) how many traits of the block are equal to each one
    center_subjects : whether each subject's mean over the traits is subtracted
    """

    effects: torch.Tensor
    scales: torch.Tensor | None
    copy_counts: torch.Tensor
    center_subjects: bool

    def transform_block(self, values: torch.Tensor, design: torch.Tensor) -> torch.Tensor:
        """Preprocess the (m, p) `values` of new subjects, whose covariates are `design`."""
        data = values.to(self.effects) - design @ self.effects
        if self.scales is not None:
            data /= self.scales
        if self.center_subjects:
            data -= data.mean(1, keepdim=True)
        return data / self.copy_counts.sqrt()


def preprocess_block(
    block: CenteredBlock,
    design: torch.Tensor,
    weights: torch.Tensor,
    standardize: bool,
    count_copies: bool,
) -> tuple[CenteredBlock, BlockTransform]:
    """Preprocess the raw `block.data`, given the (n, q) `design` and the (n,) subject `weights`.

    With `count_copies`, duplicate traits count once. A `block.trait_count` of 0
    is replaced by the number of distinct, nonconstant traits.
    """
    data = block.data.detach().to(design, copy=True)
    # Subtracting a central row first makes a constant trait exactly zero.
    offset = data[weights.argmax()] * bool(design.shape[1])
    data.sub_(offset).mul_(weights[:, None])
    input_norms = data.norm(dim=0)
    weighted_design = weights[:, None] * design
    effects = torch.linalg.pinv(weighted_design, rtol=RANK_TOLERANCE) @ data
    data.addmm_(weighted_design, effects, alpha=-1)
    effects[:1] += offset
    norms = data.norm(dim=0)
    is_varying = norms > RANK_TOLERANCE * input_norms
    data[:, ~is_varying] = 0
    scales = None
    if standardize:
        scales = torch.where(is_varying, norms / max(1, block.score_dimension) ** 0.5, 1)
        data /= scales
    if block.is_centered[1]:
        data -= data.mean(1, keepdim=True)
        is_varying = data.any(0)
    copy_counts = (
        _count_copies(data) if count_copies and not block.is_smooth else torch.ones_like(norms)
    )
    if copy_counts.max() > 1:
        data /= copy_counts.sqrt()  # The Gram matrix is then that of the distinct traits.
    trait_count = block.trait_count or round(float((is_varying / copy_counts).sum()))
    transform = BlockTransform(effects, scales, copy_counts, block.is_centered[1])
    return replace(block, data=data, trait_count=trait_count), transform


def has_unlike_scales(block: CenteredBlock, decomposition: Decomposition) -> bool:
    """Return whether the traits' noise levels differ by more than `MAX_SCALE_RATIO`.

    Variances alone would also differ because of a strong signal in some of the traits.
    """
    norms = block.data.norm(dim=0)
    is_varying = norms > 0
    ratio = _compute_scale_ratio(norms[is_varying])
    if block.score_dimension < MIN_SCALE_DIMENSION or ratio <= MAX_SCALE_RATIO:
        return False
    if ratio > MAX_RESOLVED_SCALE_RATIO:
        return True
    rank = decomposition.initial_rank
    coordinates = decomposition.vectors[:, :rank].T @ block.data
    residuals = (norms**2 - coordinates.square().sum(0)).clamp(min=0).sqrt()
    leverages = (coordinates / decomposition.values[:rank, None]).square().sum(0)
    # A large trait forms a component of its own, so its leave-one-out residual is needed.
    noise_levels = residuals / (1 - leverages).clamp(min=RANK_TOLERANCE**2)
    is_noisy = rank < len(decomposition.values)
    return is_noisy and _compute_scale_ratio(noise_levels[is_varying]) > MAX_SCALE_RATIO


def _compute_scale_ratio(scales: torch.Tensor) -> float:
    """Return the maximum of `scales` over their lower quartile."""
    return float(scales.max() / scales.kthvalue(1 + len(scales) // 4).values)


def _count_copies(data: torch.Tensor) -> torch.Tensor:
    """Count, for each column of `data`, the nonzero columns that equal it up to sign."""
    generator = torch.Generator().manual_seed(0)
    probes = torch.randn(8, len(data), generator=generator, dtype=data.dtype).to(data.device)
    projections = probes @ data
    projections *= projections[0].sign()
    order = projections[0].argsort()
    projections = projections[:, order]
    tolerances = DUPLICATE_TOLERANCE * projections.norm(dim=0)[1:]
    is_distinct = projections.diff(dim=1).norm(dim=0) >= tolerances
    groups = torch.nn.functional.pad(is_distinct.cumsum(0), (1, 0))
    return groups.bincount()[groups][order.argsort()].to(data)
