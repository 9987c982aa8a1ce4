"""Linear finite elements on a triangle mesh, with natural (Neumann) boundary conditions.

With hat functions psi_i, the mass matrix is M_ij = int psi_i psi_j, and the stiffness matrix is
S_ij = int grad psi_i . grad psi_j.
"""

import scipy.sparse
import torch

from torchfos.base.errors import InputError
from torchfos.mesh.geometry import compute_face_areas
from torchfos.mesh.surface import Surface
from torchfos.mesh.topology import extract_submesh

# A face this flat, as area over squared longest edge, is a rounding error away from a line.
_MIN_RELATIVE_AREA = 1e-5


def extract_fem_submesh(
    surface: Surface, mask: torch.Tensor | None = None
) -> tuple[Surface, torch.Tensor]:
    """Return `extract_submesh` without the zero-area faces, whose stiffness is infinite."""
    areas, corners = compute_face_areas(surface), surface.vertices.double()[surface.faces]
    squared_lengths = (corners - corners.roll(1, 1)).square().sum(2).amax(1)
    min_areas = (_MIN_RELATIVE_AREA * squared_lengths).clamp_min(1e-10 * areas.nanmean())
    faces = surface.faces[~(areas <= min_areas)]
    return extract_submesh(Surface(surface.vertices, faces), mask)


def build_mass_matrix(surface: Surface) -> torch.Tensor:
    """Return the consistent mass matrix: sparse (s, s) float64, in units of area."""
    areas = _compute_nonzero_areas(surface)
    element_matrices = (1 + torch.eye(3, dtype=areas.dtype, device=areas.device)) / 12
    return _assemble_matrix(surface, areas[:, None, None] * element_matrices)


def build_stiffness_matrix(surface: Surface) -> torch.Tensor:
    """Return the cotangent matrix: sparse (s, s) float64, positive semidefinite, dimensionless."""
    corners = surface.vertices.double()[surface.faces]
    opposite = corners.roll(1, 1) - corners.roll(-1, 1)  # (f, 3, 3): the edge facing each corner
    return _assemble_matrix(
        surface, opposite @ opposite.mT / (4 * _compute_nonzero_areas(surface)[:, None, None])
    )


def to_scipy(matrix: torch.Tensor) -> scipy.sparse.csr_array:
    """Convert one of this module's matrices for SciPy's sparse solvers."""
    matrix = matrix.detach().cpu()
    return scipy.sparse.csr_array(
        (matrix.values().numpy(), tuple(matrix.indices().numpy())), shape=matrix.shape
    )


def _compute_nonzero_areas(surface: Surface) -> torch.Tensor:
    areas = compute_face_areas(surface)
    is_degenerate = ~(areas > 1e-14 * areas.nanmean())
    if is_degenerate.any():
        position = ", ".join(
            f"{x:.4g}" for x in surface.vertices[surface.faces[is_degenerate][0, 0]].tolist()
        )
        raise InputError(
            f"{int(is_degenerate.sum())} faces have no area, the first at ({position}); "
            "repair the mesh or mask them out"
        )
    return areas


def _assemble_matrix(surface: Surface, element_matrices: torch.Tensor) -> torch.Tensor:
    """Sum (f, 3, 3) matrices, one for each face."""
    pairs = torch.stack([surface.faces.repeat_interleave(3, 1), surface.faces.repeat(1, 3)])
    vertex_count = len(surface.vertices)
    return torch.sparse_coo_tensor(
        pairs.flatten(1),
        element_matrices.flatten(),
        (vertex_count, vertex_count),
        check_invariants=False,
    ).coalesce()
