"""Searches on randomized subjects, and the agreement of two fits relative to them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from torchfos.divas.diagnostics import Agreement
from torchfos.divas.permutation import SIGNIFICANCE_LEVEL, randomize_signal
from torchfos.divas.search import Collection, find_scores
from torchfos.divas.signal_extraction import Signal
from torchfos.divas.subspaces import RANK_TOLERANCE, compute_left_svd, compute_principal_angles


@dataclass(frozen=True)
class NullFit:
    """The result of the search after each block's subjects were randomized independently.

    Attributes
    ----------
    ranks : by collection
    loadings : by shared collection and member, (k, r) on the block's right singular vectors
    """

    ranks: dict[Collection, int]
    loadings: dict[tuple[Collection, int], torch.Tensor]


def fit_randomized_blocks(
    signals: Sequence[Signal], design: torch.Tensor, flip_signs: bool, seed: int
) -> NullFit:
    """Randomize `signals` in the complement of `design`, and repeat the search.

    With `flip_signs`, only the shared collections are searched.
    """
    generator = torch.Generator().manual_seed(seed)
    signals = [randomize_signal(signal, design, generator, flip_signs) for signal in signals]
    scores = find_scores(signals, min_size=2 if flip_signs else 1)
    ranks = {collection: matrix.shape[1] for collection, matrix in scores.items()}
    loadings: dict[tuple[Collection, int], torch.Tensor] = {}
    for index, signal in enumerate(signals):
        # Individual scores are orthogonal to shared ones, so the regression can omit them.
        if collections := [c for c in scores if index in c and len(c) > 1]:
            inverse = torch.linalg.pinv(
                torch.cat([scores[c] for c in collections], 1), rtol=RANK_TOLERANCE
            )
            matrices = (inverse @ signal.vectors * signal.values).split(
                [ranks[c] for c in collections]
            )
            loadings |= {(c, index): x.T for c, x in zip(collections, matrices, strict=True)}
    return NullFit(ranks, loadings)


def compute_agreement(
    loadings: torch.Tensor,
    other_loadings: torch.Tensor,
    random_bound: float,
    other_data: torch.Tensor,
    other_signal: Signal,
    null_loadings: Sequence[Sequence[torch.Tensor | None]],
) -> Agreement:
    """Compare one block's (p, r) `loadings` with those of another fit, and of its null fits.

    Loadings of a chance overlap lie in the block's signal space, which does reproduce, so they pass
    the `random_bound` (degrees). `null_loadings` has a sequence for each null distribution, with
    None where the rank was 0.
    """
    angles = compute_principal_angles(loadings, other_loadings).rad2deg().numpy(force=True)
    if not null_loadings:
        return Agreement(angles, random_bound)
    products = (other_data @ compute_left_svd(loadings)[0]).T
    cosines = products @ other_signal.vectors / other_signal.values
    threshold, p_value = random_bound, 0.0
    for matrices in null_loadings:
        null_cosines = [
            0 if x is None else float(torch.linalg.matrix_norm(cosines @ compute_left_svd(x)[0], 2))
            for x in matrices
        ]
        null_angles = np.sort(np.degrees(np.arccos(np.clip(null_cosines, 0, 1))))
        critical_angle = null_angles[math.floor(SIGNIFICANCE_LEVEL * (len(null_angles) + 1)) - 1]
        threshold = min(threshold, float(critical_angle))
        p_value = max(p_value, float(1 + (null_angles <= angles[0]).sum()) / (1 + len(matrices)))
    return Agreement(angles, threshold, p_value)
