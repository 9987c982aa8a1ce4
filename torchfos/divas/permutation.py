"""Permutation tests: of the ranks, of the canonical correlations, and of the outcomes.

Scores are orthogonal to the covariates, so every permuted basis is projected onto their complement
again. Family-wise errors are controlled by the maximum of the statistics over the family.

Permutations are exact for skewed scores, but not if some subjects vary more in every block; sign
flips of the subjects' rows are exact in that case. All tests use both, and take the larger
p-value.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations

import numpy as np
import torch

from torchfos.base.parallel import parallel_map
from torchfos.divas.signal_extraction import Signal
from torchfos.divas.subspaces import compute_whitening, project_to_complement

SIGNIFICANCE_LEVEL = 0.05
MIN_PERMUTATIONS = 19  # the fewest with which a p-value can reach that level
CORRELATION_DRAWS = 499
MIN_ASSOCIATION_DRAWS = 1999
BATCH_ENTRY_COUNT = 2**19
NULL_ROUNDING_ERROR = 1e-4  # of a correlation in single precision


@dataclass(frozen=True)
class CanonicalCorrelations:
    """The canonical correlations between the signal spaces of two blocks.

    Attributes
    ----------
    correlations : (min(r1, r2),) decreasing; the cosines of the principal angles
    p_values : the same shape, corrected over all correlations of all pairs of blocks
    """

    correlations: np.ndarray
    p_values: np.ndarray


def randomize_signal(
    signal: Signal, design: torch.Tensor, generator: torch.Generator, flip_signs: bool
) -> Signal:
    """Return `signal` with permuted or sign-flipped subjects, orthogonal to the (n, q) `design`."""
    vectors = _randomize_rows(signal.vectors, design, 1, generator, flip_signs)[0]
    vectors[:, : signal.rank] = _orthonormalize_columns(vectors[:, : signal.rank])
    scores = replace(signal.scores, basis=vectors[:, : signal.rank].contiguous())
    return replace(signal, vectors=vectors, scores=scores)


def compute_family_p_values(
    observed: Sequence[np.ndarray], null_maxima: Sequence[np.ndarray]
) -> list[np.ndarray]:
    """Return the corrected p-values of several groups of `observed` statistics.

    `null_maxima` has each group's largest statistic in each draw. The groups are standardized over
    the draws and the observation together, which keeps these exchangeable.
    """
    scores, null_scores = [], []
    for statistics, maxima in zip(observed, null_maxima, strict=True):
        pooled = np.append(maxima, statistics.max())
        scale = pooled.std() + 1e-9
        scores.append((statistics - pooled.mean()) / scale)
        null_scores.append((maxima - pooled.mean()) / scale)
    family_maxima = np.max(null_scores, axis=0) if scores else np.empty(0)
    return [_compute_p_values(values, family_maxima) for values in scores]


def compute_canonical_correlations(
    bases: Sequence[torch.Tensor], design: torch.Tensor, seed: int
) -> list[CanonicalCorrelations]:
    """Test every pair of the orthonormal (n, r) `bases`, in the order of `combinations`."""
    if len(bases) < 2:
        return []
    observed = [
        torch.linalg.svdvals(first.T @ second).clamp(max=1).numpy(force=True)
        for first, second in combinations(bases, 2)
    ]

    bases, design = [basis.float() for basis in bases], design.float()  # for speed

    def compute_p_values(flip_signs: bool) -> list[np.ndarray]:
        def compute_null_maxima(draws: range) -> torch.Tensor:
            generator = torch.Generator().manual_seed(seed + draws.start)
            # The first block is the reference, and need not be randomized.
            batches = [bases[0]] + [
                _orthonormalize_columns(
                    _randomize_rows(basis, design, len(draws), generator, flip_signs)
                )
                for basis in bases[1:]
            ]
            cosines = (first.mT @ second for first, second in combinations(batches, 2))
            grams = (x @ x.mT if x.shape[1] < x.shape[2] else x.mT @ x for x in cosines)
            return torch.stack([torch.linalg.eigvalsh(gram)[:, -1].sqrt() for gram in grams])

        batches = _split_draws(CORRELATION_DRAWS, sum(basis.numel() for basis in bases))
        maxima = torch.cat(parallel_map(compute_null_maxima, batches, "Testing correlations"), 1)
        return compute_family_p_values(
            observed, list(maxima.numpy(force=True) + NULL_ROUNDING_ERROR)
        )

    p_values = map(np.maximum, compute_p_values(False), compute_p_values(True), strict=True)
    return list(map(CanonicalCorrelations, observed, p_values, strict=True))


def compute_score_associations(
    scores: torch.Tensor, basis: torch.Tensor, design: torch.Tensor, draw_count: int, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the R^2 of each unit column of `scores` on the orthonormal `basis`, and its p-value.

    Both matrices are orthogonal to the orthonormal `design`. The p-values are corrected over the
    columns of `scores`. Permutations alone are too liberal if a small class varies more.
    """

    def compute_null_maxima(flip_signs: bool, draws: range) -> torch.Tensor:
        generator = torch.Generator().manual_seed(seed + draws.start)
        bases = _orthonormalize_columns(
            _randomize_rows(basis, design, len(draws), generator, flip_signs)
        )
        return (bases.mT @ scores).square().sum(1).amax(1)

    r_squared = (basis.T @ scores).square().sum(0).numpy(force=True)
    batches, p_values = _split_draws(draw_count, basis.numel()), []
    for flip_signs in (False, True):
        maxima = torch.cat(parallel_map(partial(compute_null_maxima, flip_signs), batches))
        p_values.append(_compute_p_values(r_squared, maxima.numpy(force=True)))
    return r_squared, np.max(p_values, 0)


def _compute_p_values(statistics: np.ndarray, null_statistics: np.ndarray) -> np.ndarray:
    exceedance_counts = (null_statistics >= statistics[:, None] - 1e-9).sum(1)
    return (1 + exceedance_counts) / (1 + len(null_statistics))


def _split_draws(draw_count: int, entries_per_draw: int) -> list[range]:
    batch_size = max(1, BATCH_ENTRY_COUNT // entries_per_draw)
    return [range(draw_count)[start:][:batch_size] for start in range(0, draw_count, batch_size)]


def _randomize_rows(
    matrix: torch.Tensor,
    design: torch.Tensor,
    draw_count: int,
    generator: torch.Generator,
    flip_signs: bool,
) -> torch.Tensor:
    """Return (draw_count, n, r) randomizations of `matrix`, projected off orthonormal `design`."""
    uniform = torch.rand(draw_count, len(matrix), generator=generator).to(matrix.device)
    signs = torch.where(uniform < 0.5, -1, 1)[..., None]
    return project_to_complement(
        matrix * signs if flip_signs else matrix[uniform.argsort()], design
    )


def _orthonormalize_columns(bases: torch.Tensor) -> torch.Tensor:
    """Apply Gram-Schmidt to (..., n, r) `bases`. A column that the projection removed stays 0."""
    return bases @ compute_whitening(bases.mT, ridge=10 * torch.finfo(bases.dtype).eps).mT
