"""Geodesic Gaussian smoothing by heat flow.

A Gaussian of full width at half maximum w is exp(-t L), with t = w² / (16 ln 2) and L = M⁻¹S for
the stiffness matrix S and the lumped mass matrix M. An implicit step U = (M + c t S)⁻¹ M has its
eigenvalues u in (0, 1] on any mesh, and exp(-t L) = exp((1 - 1/U) / c). A Chebyshev interpolant
of that function needs one factorization, and one solve per degree.
"""

import math

import numpy as np
import scipy.sparse
import torch

from torchfos.base.parallel import parallel_map
from torchfos.base.sparse_cholesky import PANEL_WIDTH, SparseCholesky
from torchfos.mesh.fem import build_stiffness_matrix, to_scipy
from torchfos.mesh.geometry import compute_face_areas, compute_vertex_areas
from torchfos.mesh.surface import Surface

# With these, the gain at every spatial frequency is within 0.002 of the Gaussian's.
_STEP_FRACTION = 0.2
_DEGREE = 6


def smooth_maps(
    surface: Surface, maps: torch.Tensor, fwhm: float, mask: torch.Tensor | None = None
) -> torch.Tensor:
    """Return (n, s, ...) `maps` smoothed along `surface`, with `fwhm` in its unit of length.

    No value crosses the boundary of the (s,) `mask`, and area-weighted means are preserved.
    A vertex keeps its values unless it is on a face that has an area and lies within the mask.
    """
    areas = compute_face_areas(surface)
    is_used = areas > 1e-10 * areas.mean()
    if mask is not None:
        is_used &= mask[surface.faces].all(1)
    if fwhm == 0 or not is_used.any():
        return maps
    indices, faces = surface.faces[is_used].unique(return_inverse=True)
    submesh = Surface(surface.vertices[indices], faces)
    masses = compute_vertex_areas(submesh).numpy(force=True)
    step_time = _STEP_FRACTION * fwhm**2 / (16 * math.log(2))
    factor = SparseCholesky(
        scipy.sparse.diags_array(masses) + step_time * to_scipy(build_stiffness_matrix(submesh))
    )
    coefficients, indices = _compute_coefficients(), indices.to(maps.device)
    smoothed = maps.clone()

    def smooth_panel(panel: torch.Tensor) -> None:
        values = panel[:, indices].movedim(1, 0)
        columns = values.flatten(1).double().contiguous().numpy(force=True)
        total = coefficients[-1] * columns
        for coefficient in coefficients[-2::-1]:
            total *= masses[:, None]
            total = factor.solve(total)
            total += coefficient * columns
        panel[:, indices] = torch.from_numpy(total).to(maps).view(values.shape).movedim(0, 1)

    parallel_map(smooth_panel, smoothed.split(max(1, PANEL_WIDTH // math.prod(maps.shape[2:]))))
    return smoothed


def _compute_coefficients() -> np.ndarray:
    """Return the interpolant's coefficients of u⁰, u¹, ... It is exact at u = 1, for constants."""
    nodes = (1 + np.polynomial.chebyshev.chebpts2(_DEGREE + 1)) / 2
    gains = np.exp((1 - 1 / nodes.clip(1e-9)) / _STEP_FRACTION)
    return np.polynomial.polynomial.polyfit(nodes, gains, _DEGREE)
