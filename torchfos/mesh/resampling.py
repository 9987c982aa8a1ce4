"""Area-weighted resampling between registered spheres, as Workbench's ADAP_BARY_AREA.

A target vertex takes the barycentric weights of its source face. Where the source is finer, it
instead takes the weight that it has for each source vertex in its own faces. Each source vertex's
area is then divided among its targets, in proportion to weight times target area.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy.sparse
import torch

from torchfos.mesh.closest_points import ClosestPoints, find_closest_points_on_sphere
from torchfos.mesh.geometry import compute_vertex_areas
from torchfos.mesh.surface import Surface

_MIN_WEIGHT = 1e-6  # Smaller weights are rounding errors at coincident vertices.


@dataclass(frozen=True)
class SphereResampler:
    """Resamples the maps of one anatomical surface from s source to t target vertices.

    Attributes
    ----------
    surface : Surface
        The anatomy on the target mesh, by barycentric interpolation, which does not shrink it.
    fractions : sparse (t, s) array
        The fraction of each source vertex that each target vertex receives; columns sum to 1.
    source_areas : (s,) array
    """

    surface: Surface
    fractions: scipy.sparse.csr_array
    source_areas: np.ndarray

    @classmethod
    def from_spheres(cls, anatomy: Surface, source_sphere: Surface, target_sphere: Surface) -> Self:
        """`anatomy` has the mesh of `source_sphere`, which is in register with `target_sphere`."""
        on_source = find_closest_points_on_sphere(source_sphere, target_sphere.vertices)
        on_target = find_closest_points_on_sphere(target_sphere, source_sphere.vertices)
        surface = Surface(on_source(anatomy.vertices), target_sphere.faces)
        forward = _build_weight_matrix(on_source, len(source_sphere.vertices))
        reverse = _build_weight_matrix(on_target, len(target_sphere.vertices)).T.tocsr()
        is_source_finer = ((reverse > 0) > (forward > 0)).count_nonzero(axis=1) > 0
        target_areas = _compute_positive_areas(surface)
        weights = (
            scipy.sparse.diags_array(target_areas * is_source_finer) @ reverse
            + scipy.sparse.diags_array(target_areas * ~is_source_finer) @ forward
        ).tocsr()
        weights.eliminate_zeros()
        weights.data /= weights.sum(axis=0)[weights.indices]
        return cls(surface, weights, _compute_positive_areas(anatomy))

    def average_values(self, values: np.ndarray) -> torch.Tensor:
        """Return the (t,) float32 area-weighted means of (s,) `values`, such as thickness."""
        totals = self.fractions @ (self.source_areas * values)
        return torch.from_numpy(totals / (self.fractions @ self.source_areas)).float()

    def distribute_amounts(self, amounts: np.ndarray) -> torch.Tensor:
        """Return (t,) float32 values with the sum of (s,) `amounts`, such as area or volume."""
        return torch.from_numpy(self.fractions @ amounts.astype(np.float64)).float()


def _build_weight_matrix(points: ClosestPoints, vertex_count: int) -> scipy.sparse.csr_array:
    """Return the (m, vertex_count) barycentric weights of m `points`."""
    rows, corners = np.nonzero(points.weights.numpy() > _MIN_WEIGHT)
    return scipy.sparse.csr_array(
        (points.weights.numpy()[rows, corners], (rows, points.corners.numpy()[rows, corners])),
        shape=(len(points.weights), vertex_count),
    )


def _compute_positive_areas(surface: Surface) -> np.ndarray:
    areas = compute_vertex_areas(surface).numpy()
    return np.maximum(areas, 1e-12 * areas.mean())
