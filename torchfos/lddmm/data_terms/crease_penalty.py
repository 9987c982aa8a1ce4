"""A penalty on creases, which a distance between measures rewards as a way to gain area.

With u a face's normal, as long as its area over its area in the template, two neighbors have

    evenness = 2 u_i·u_j / (|u_i|² + |u_j|²).

It is the cosine of their angle if both are stretched alike, and falls to 0 as either collapses.
The penalty is its squared shortfall from a minimum, and so zero on most edges.
"""

import torch

from torchfos.mesh.geometry import compute_face_normals
from torchfos.mesh.surface import Surface
from torchfos.mesh.topology import find_edges

_MIN_EVENNESS = 0.3
# An edge that is sharp in the template may lose this much.
_SLACK = 0.3


class CreasePenalty:
    """The penalty, in squared lengths, for a consistently oriented template."""

    def __init__(self, template: Surface) -> None:
        self._faces = faces = template.faces
        face_pairs = find_edges(faces.numpy(force=True)).half_edge_pairs // 3
        self._pairs = torch.from_numpy(face_pairs.T.copy()).to(faces.device)
        normals = compute_face_normals(template.vertices, faces)
        areas = normals.norm(dim=1, keepdim=True)
        self._areas, self._weight = areas + areas.mean() / 100, float(areas.mean())
        self._min_evenness = (self._compute_edge_evenness(normals) - _SLACK).clamp(
            max=_MIN_EVENNESS
        )

    def __call__(self, vertices: torch.Tensor) -> torch.Tensor:
        """Return the value at (s, 3) vertices, differentiable in them."""
        with torch.no_grad():
            is_creased = (
                self._compute_edge_evenness(compute_face_normals(vertices, self._faces))
                < self._min_evenness
            )
        if not is_creased.any():
            return vertices.new_zeros(())
        pairs = self._pairs[:, is_creased]
        normals = compute_face_normals(vertices, self._faces[pairs]) / self._areas[pairs]
        return (
            self._weight
            * (self._min_evenness[is_creased] - _compute_evenness(*normals)).square().sum()
        )

    def _compute_edge_evenness(self, normals: torch.Tensor) -> torch.Tensor:
        normals = normals / self._areas
        return _compute_evenness(*(normals.index_select(0, side) for side in self._pairs))


def _compute_evenness(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    return 2 * (first * second).sum(1) / ((first.square() + second.square()).sum(1) + 1e-12)
