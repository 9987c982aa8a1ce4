"""A sparse approximation U Uᵀ of (K + damping I)⁻¹, built once per template.

The points are put in a random order, and column i of U is the last column of the inverse
Cholesky factor of K on point i and its nearest earlier points (a Vecchia approximation). Early
points have distant neighbors, so the factor spans all scales.
"""

import warnings

import numpy as np
import torch
from scipy.spatial import KDTree

from torchfos.kernels.mixture import GaussianMixture

_NEIGHBOR_COUNT = 20
_BATCH_SIZE = 1024


def _find_earlier_neighbors(points: np.ndarray) -> np.ndarray:
    """Return (s, neighbors + 1): the nearest earlier points, padded with -1, then the point."""
    neighbors = np.full((len(points), _NEIGHBOR_COUNT + 1), -1)
    neighbors[:, -1] = np.arange(len(points))
    start = 1
    while start < len(points):
        stop = min(len(points), start + 1 + start // 4)
        count = min(stop, 3 * _NEIGHBOR_COUNT // 2)
        _, candidates = KDTree(points[:stop]).query(points[start:stop], count)
        candidates[candidates >= neighbors[start:stop, -1:]] = -1
        best = np.argsort(candidates < 0, 1, stable=True)[:, :_NEIGHBOR_COUNT]
        neighbors[start:stop, : best.shape[1]] = np.take_along_axis(candidates, best, 1)
        start = stop
    return neighbors


def _compute_factor_columns(
    points: torch.Tensor, is_present: torch.Tensor, mixture: GaussianMixture
) -> torch.Tensor:
    """Return the entries of U for (m, neighbors + 1, 3) neighborhoods."""
    squared_distances = torch.cdist(
        points, points, compute_mode="donot_use_mm_for_euclid_dist"
    ).square_()
    matrix = torch.zeros_like(squared_distances)
    for variance, weight in zip(mixture.variances, mixture.weights, strict=True):
        matrix.add_((squared_distances / -variance).clamp_(min=-20).exp_(), alpha=weight)
    matrix *= is_present[:, :, None] & is_present[:, None]
    # Undamped, the inverse gives rough momenta, whose integration diverges.
    matrix.diagonal(0, 1, 2).add_(sum(mixture.weights) / 2)
    last = torch.zeros_like(matrix[..., :1])
    last[:, -1] = 1
    return torch.linalg.solve_triangular(torch.linalg.cholesky(matrix).mT, last, upper=True)[..., 0]


class Preconditioner:
    """Call it on (..., s, 3) float32 fields at the points."""

    def __init__(self, points: torch.Tensor, mixture: GaussianMixture) -> None:
        count = len(points)
        order = torch.from_numpy(np.random.default_rng(0).permutation(count))
        earlier = torch.from_numpy(_find_earlier_neighbors(points.cpu()[order].numpy()))
        is_present, members = (earlier >= 0).to(points.device), order[earlier].to(points.device)
        batches = zip(members.split(_BATCH_SIZE), is_present.split(_BATCH_SIZE), strict=True)
        entries = torch.cat(
            [_compute_factor_columns(points[rows], used, mixture) for rows, used in batches]
        )
        indices = torch.stack([members[is_present], members[:, -1:].expand_as(members)[is_present]])
        factor = torch.sparse_coo_tensor(
            indices, entries[is_present], (count, count), check_invariants=False
        )
        with warnings.catch_warnings(action="ignore"):  # torch calls CSR tensors a beta feature.
            self._factor, self._transpose = factor.to_sparse_csr(), factor.T.to_sparse_csr()

    def __call__(self, field: torch.Tensor) -> torch.Tensor:
        columns = field.movedim(-2, 0)
        result = self._factor @ (self._transpose @ columns.flatten(1))
        return result.view(columns.shape).movedim(0, -2).contiguous()
