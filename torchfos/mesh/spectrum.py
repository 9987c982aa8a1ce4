"""The Laplace-Beltrami spectrum: S phi = mu M phi, with Neumann boundary conditions."""

import numpy as np
import scipy.linalg
import scipy.sparse.linalg
import torch

from torchfos.base.errors import InputError
from torchfos.mesh.fem import (
    build_mass_matrix,
    build_stiffness_matrix,
    extract_fem_submesh,
    to_scipy,
)
from torchfos.mesh.surface import Surface


def compute_spectrum(surface: Surface, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the lowest `count` eigenvalues and eigenfunctions; each component adds one zero.

    Returns
    -------
    values : (count,) float64 tensor
        Ascending, in units of 1 / area.
    functions : (count, s) float64 tensor
        Orthonormal under the mass matrix, and 0 at vertices on no face.
    """
    submesh, indices = extract_fem_submesh(surface)
    vertex_count = len(indices)
    if not 1 <= count <= vertex_count:
        raise InputError(f"a mesh of {vertex_count} vertices cannot give {count} eigenvalues")
    stiffness, mass = (
        to_scipy(build_stiffness_matrix(submesh)),
        to_scipy(build_mass_matrix(submesh)),
    )
    if vertex_count <= 8 * count:
        values, vectors = scipy.linalg.eigh(
            stiffness.toarray(), mass.toarray(), subset_by_index=(0, count - 1)
        )
    else:
        # A shift below 0 keeps the system definite; this one scales with the unit of length.
        start = np.random.default_rng(0).standard_normal(vertex_count)
        values, vectors = scipy.sparse.linalg.eigsh(
            stiffness, count, mass, sigma=-1 / mass.sum(), v0=start
        )
    order = values.argsort()
    functions = torch.zeros(count, len(surface.vertices), dtype=torch.float64)
    functions[:, indices.cpu()] = torch.from_numpy(vectors[:, order].T)
    device = surface.vertices.device
    return torch.from_numpy(values[order]).clamp_(min=0).to(device), functions.to(device)
