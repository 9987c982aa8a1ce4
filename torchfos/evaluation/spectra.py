"""Each subject's shape as the lowest Laplace-Beltrami eigenvalues of its surface."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from scipy.sparse.csgraph import connected_components
from threadpoolctl import threadpool_limits

from torchfos.base.errors import InputError
from torchfos.base.hashing import hash_content
from torchfos.base.parallel import parallel_map
from torchfos.base.sparse_cholesky import SparseCholesky
from torchfos.mesh.fem import (
    build_mass_matrix,
    build_stiffness_matrix,
    extract_fem_submesh,
    to_scipy,
)
from torchfos.mesh.spectrum import compute_spectrum
from torchfos.mesh.surface import Surface
from torchfos.mesh.topology import build_adjacency_matrix
from torchfos.store.atomic import CorruptFileError, read_arrays, write_arrays

EIGENVALUE_COUNT = 200
_BLOCK_SIZE, _TOLERANCE = 16, 1e-7


def compute_spectra(
    vertices: torch.Tensor, faces: torch.Tensor, ids: Sequence[str], cache_directory: Path | None
) -> np.ndarray:
    """Return (n, k) eigenvalues of the meshes with (n, s, 3) `vertices`; errors name their `ids`.

    Connected components divide k in proportion to their vertex counts, and their zeros are omitted.
    The j-th eigenvalue grows like j, so it is divided by j; otherwise the highest would dominate.
    """
    edges = np.vstack([faces[:, :2], faces[:, 1:]])
    _, components = connected_components(build_adjacency_matrix(edges, vertices.shape[1]))
    sizes = np.bincount(components)
    counts = np.minimum(np.rint(EIGENVALUE_COUNT * sizes / sizes.sum()), sizes - 1).astype(int)

    def compute_eigenvalues(row: int) -> np.ndarray:
        surface, spectra = Surface(vertices[row], faces), [np.empty(0)]
        for index in np.flatnonzero(counts):
            component, _ = extract_fem_submesh(surface, torch.from_numpy(components == index))
            try:
                values = solve_block_lanczos(component, counts[index] + 1)
            except InputError as error:
                raise InputError(f"{ids[row]}: has no spectrum: {error}") from None
            spectra.append(values[1:] / np.arange(1, len(values)))
        return np.concatenate(spectra)

    def load_eigenvalues(row: int) -> np.ndarray:
        if cache_directory is None:
            return compute_eigenvalues(row)
        path = cache_directory / f"{hash_content(vertices[row], faces, counts)}.npz"
        with suppress(FileNotFoundError, CorruptFileError, KeyError):
            return read_arrays(path)["values"]
        cache_directory.mkdir(exist_ok=True)
        write_arrays(path, {"values": (values := compute_eigenvalues(row))})
        return values

    with threadpool_limits(1):
        return np.stack(parallel_map(load_eigenvalues, range(len(vertices)), "Shape spectra"))


def solve_block_lanczos(surface: Surface, count: int) -> np.ndarray:
    """Return the eigenvalues of `compute_spectrum`, for a connected mesh without unused vertices.

    Block Lanczos on (S + shift M)^-1 M uses matrix products, and is over twice as fast as ARPACK,
    which is the fallback for a small mesh or without convergence.
    """
    vertex_count, max_rank = len(surface.vertices), _BLOCK_SIZE * (20 + 5 * count // _BLOCK_SIZE)
    if vertex_count > 2 * max_rank:
        mass, rng = to_scipy(build_mass_matrix(surface)), np.random.default_rng(0)
        shift = np.pi * count / mass.sum()  # About a quarter of the last eigenvalue.
        factor = SparseCholesky(to_scipy(build_stiffness_matrix(surface)) + shift * mass)
        basis, projected = np.empty((max_rank, vertex_count)), np.zeros((max_rank, max_rank))
        block, previous = rng.normal(size=(vertex_count, _BLOCK_SIZE)), np.zeros(count)
        for stop in range(_BLOCK_SIZE, max_rank + 1, _BLOCK_SIZE):
            right_sides = mass @ block
            whitening = np.linalg.inv(np.linalg.cholesky(block.T @ right_sides))
            np.matmul(whitening, block.T, out=basis[stop - _BLOCK_SIZE : stop])
            block = factor.solve(right_sides @ whitening.T)
            # The last two blocks suffice in exact arithmetic; the second pass reorthogonalizes.
            for span in (slice(max(0, stop - 2 * _BLOCK_SIZE), stop), slice(stop)):
                coefficients = basis[span] @ (mass @ block)
                projected[span, stop - _BLOCK_SIZE : stop] += coefficients
                block -= (coefficients.T @ basis[span]).T
            if stop > 2 * count:
                ritz_values = np.linalg.eigvalsh(projected[:stop, :stop], "U")[::-1][:count]
                if abs(previous / ritz_values - 1).max() < _TOLERANCE:
                    return 1 / ritz_values - shift
                previous = ritz_values
    return compute_spectrum(surface, count)[0].numpy()
