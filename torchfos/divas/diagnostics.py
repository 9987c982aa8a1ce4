"""Diagnostics of a fit: angle bounds, effective counts and block summaries, in degrees."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch

from torchfos.divas.reconstruction import JointComponent
from torchfos.divas.signal_extraction import (
    CenteredBlock,
    Overlaps,
    Signal,
    SignalSpace,
    compute_upper_percentile,
)
from torchfos.divas.subspaces import compute_angle, compute_left_svd


@dataclass(frozen=True)
class Angles:
    """The angles between r directions and a block's signal space, in degrees.

    Attributes
    ----------
    observed : (r,) to the estimated space
    lower, upper : (r,) bounds on the angle to the true space. A direction whose upper bound
        exceeds the random direction bound could be arbitrary for this block.
    """

    observed: np.ndarray
    lower: np.ndarray
    upper: np.ndarray


@dataclass(frozen=True)
class Diagnostics:
    """The diagnostics of a collection's r directions.

    Attributes
    ----------
    scores : the angles of the scores, for every block, member or not
    loadings : the angles of each member's loadings
    enc : (r,) effective number of cases, from 1 (one outlier) to n
    ect : (r,) effective contribution of traits for each member, in percent
    variance_fractions : (r,) of each member's total sum of squares, noise included
    """

    scores: dict[str, Angles]
    loadings: dict[str, Angles]
    enc: np.ndarray
    ect: dict[str, np.ndarray]
    variance_fractions: dict[str, np.ndarray]


@dataclass(frozen=True)
class BlockSummary:
    """A block's noise, ranks and bounds; angles are in degrees.

    Attributes
    ----------
    noise : the standard deviation of an entry's noise, in the block's unit
    initial_rank : the number of singular values above the noise
    filtered_rank : the number of those whose vectors are stable in the bootstrap
    final_rank : the dimension of all the scores that involve the block
    maximum_rank : the smaller of the numbers of subjects and traits
    score_bound, loading_bound : the perturbation bounds, phi and psi
    score_random_bound, loading_random_bound : the angles that 95% of random directions exceed
    """

    noise: float
    initial_rank: int
    filtered_rank: int
    final_rank: int
    maximum_rank: int
    score_bound: float
    loading_bound: float
    score_random_bound: float
    loading_random_bound: float


@dataclass(frozen=True)
class Agreement:
    """The principal `angles` between two fits' loadings, increasing, and their `threshold`.

    The threshold is the smaller of the fits' random direction bounds, in degrees. For a shared
    collection it is at most the 5th percentile of the least angle after permuting the subjects, and
    `p_value` is the permutation p-value of the least angle; otherwise that is NaN.
    """

    angles: np.ndarray
    threshold: float
    p_value: float = math.nan

    @property
    def fraction(self) -> float:
        """The fraction of `angles` below `threshold`."""
        return float((self.angles < self.threshold).mean())

    @property
    def reproduced(self) -> bool:
        """Whether `fraction` exceeds one half."""
        return self.fraction > 0.5


def summarize_block(block: CenteredBlock, signal: Signal, scores: torch.Tensor) -> BlockSummary:
    """Summarize `block`, given the (n, S) `scores` of all collections that contain it."""
    return BlockSummary(
        noise=signal.noise,
        initial_rank=signal.initial_rank,
        filtered_rank=signal.rank,
        final_rank=len(compute_left_svd(scores)[1]),
        maximum_rank=min(block.effective_subject_count, block.trait_count),
        score_bound=math.degrees(signal.scores.bound),
        loading_bound=math.degrees(signal.loadings.bound),
        score_random_bound=math.degrees(signal.scores.random_bound),
        loading_random_bound=math.degrees(signal.loadings.random_bound),
    )


def compute_diagnostics(
    component: JointComponent, blocks: Mapping[str, tuple[Signal, Overlaps]]
) -> Diagnostics:
    """Return the diagnostics of `component`, given all `blocks` in the order of the fit."""
    score_angles, loading_angles, ect, fractions = {}, {}, {}, {}
    for index, (name, (signal, overlaps)) in enumerate(blocks.items()):
        score_angles[name] = _compute_angle_bounds(component.scores, signal.scores, overlaps[0])
        if (loadings := component.loadings.get(index)) is not None:
            loading_angles[name] = _compute_angle_bounds(loadings, signal.loadings, overlaps[1])
            ect[name] = 100 * compute_effective_count(loadings) / len(loadings)
            fractions[name] = (loadings.square().sum(0) / signal.values.square().sum()).numpy(
                force=True
            )
    enc = compute_effective_count(component.scores)
    return Diagnostics(score_angles, loading_angles, enc, ect, fractions)


def compute_effective_count(directions: torch.Tensor) -> np.ndarray:
    """Return each column's effective number of entries: 1 / sum(v^4) for its unit vector v."""
    unit_vectors = torch.nn.functional.normalize(directions, dim=0, eps=1e-300)
    return unit_vectors.pow(4).sum(0).reciprocal().numpy(force=True)


def _compute_angle_bounds(
    directions: torch.Tensor, space: SignalSpace, overlaps: torch.Tensor
) -> Angles:
    """Return the angles of the columns of `directions` to `space`, given its bootstrap overlaps."""
    coordinates = space.basis.T @ torch.nn.functional.normalize(directions, dim=0, eps=1e-300)
    observed = compute_angle(coordinates.square().sum(0))
    unit_vectors = torch.nn.functional.normalize(coordinates, dim=0).to(overlaps.dtype)
    products = (overlaps.flatten(0, 1) @ unit_vectors).unflatten(0, overlaps.shape[:2])
    squared_cosines = products.mul_(unit_vectors).sum(1).double()
    perturbation = compute_upper_percentile(compute_angle(squared_cosines))
    angles = (observed, observed - space.bound, observed + perturbation)
    return Angles(*(angle.clamp(0, math.pi / 2).rad2deg().numpy(force=True) for angle in angles))
