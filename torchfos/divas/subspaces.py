"""Linear algebra on subspaces, each spanned by the columns of a matrix."""

import torch

# Singular values below this fraction of the largest are rounding error once they are squared.
RANK_TOLERANCE = 1e-7


def compute_left_svd(matrix: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the (a, k) left singular vectors and (k,) values of an (a, b) matrix of rank k.

    They are computed from the smaller Gram matrix, so the cost is linear in max(a, b).
    """
    is_wide = matrix.shape[0] <= matrix.shape[1]
    eigenvalues, vectors = torch.linalg.eigh(matrix @ matrix.T if is_wide else matrix.T @ matrix)
    is_nonzero = eigenvalues > RANK_TOLERANCE**2 * eigenvalues[-1:]
    values, vectors = eigenvalues[is_nonzero].flip(0).sqrt(), vectors[:, is_nonzero].flip(1)
    return (vectors if is_wide else matrix @ (vectors / values)), values


def compute_null_space(matrix: torch.Tensor) -> torch.Tensor:
    """Return an orthonormal (b, k) basis of the null space of an (a, b) matrix of cosines."""
    _, values, right_vectors = torch.linalg.svd(matrix)
    return right_vectors[int((values > RANK_TOLERANCE).sum()) :].T


def project_to_complement(vectors: torch.Tensor, basis: torch.Tensor) -> torch.Tensor:
    """Project the (n, a) `vectors` onto the orthogonal complement of the orthonormal `basis`."""
    return vectors - basis @ (basis.T @ vectors)


def compute_whitening(rows: torch.Tensor, ridge: float = 0) -> torch.Tensor:
    """Return the (..., r, r) triangular matrices that orthonormalize the (..., r, m) `rows`."""
    identity = torch.eye(rows.shape[-2], dtype=rows.dtype, device=rows.device)
    factor = torch.linalg.cholesky((rows @ rows.mT).add_(identity, alpha=ridge))
    return torch.linalg.solve_triangular(factor, identity, upper=False)


def compute_angle(squared_cosine: torch.Tensor) -> torch.Tensor:
    """Return the angle in radians; `squared_cosine` is clamped to [0, 1]."""
    return squared_cosine.clamp(0, 1).sqrt().acos()


def compute_principal_angles(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """Return the increasing principal angles, in radians, between two column spaces."""
    bases = (compute_left_svd(first)[0], compute_left_svd(second)[0])
    smaller, larger = sorted(bases, key=lambda basis: basis.shape[1])
    # Cosines are inaccurate for small angles, and sines for large ones.
    cosines = torch.linalg.svdvals(larger.T @ smaller)
    sines = torch.linalg.svdvals(project_to_complement(smaller, larger)).flip(0)
    return torch.atan2(sines, cosines)
