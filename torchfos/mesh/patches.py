"""Clusters of connected faces, each approximated by one centroid and one normal."""

from dataclasses import dataclass

import numpy as np
import torch

from torchfos.base.jit import jit_compile
from torchfos.mesh.geometry import compute_triangle_normals, gather_corners
from torchfos.mesh.surface import Surface
from torchfos.mesh.topology import build_adjacency_matrix, find_edges


@dataclass(frozen=True, eq=False)
class Patches:
    """Which of `count` patches each of (f, 3) consistently oriented faces belongs to."""

    faces: torch.Tensor
    patch_indices: torch.Tensor
    count: int

    @classmethod
    def from_surface(cls, surface: Surface, radius: float) -> Patches:
        """Build Voronoi cells whose seeds are `radius` apart, independently of the pose.

        Cells grow from face to face, so that they never join the two sides of a fold.
        """
        faces = surface.faces.numpy(force=True)
        centroids = surface.vertices.double().numpy(force=True)[faces].mean(1)
        neighbors = build_adjacency_matrix(find_edges(faces).half_edge_pairs // 3, len(faces))
        cells = _grow_cells(
            centroids, neighbors.indptr.astype(int), neighbors.indices.astype(int), radius
        )
        seeds, patch_indices = (
            torch.from_numpy(cells).to(surface.faces.device).unique(return_inverse=True)
        )
        return cls(surface.faces, patch_indices, len(seeds))

    def __call__(self, vertices: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return (count, 3) centroids and area-weighted normals, differentiable in `vertices`."""
        corners = gather_corners(vertices, self.faces)
        normals = compute_triangle_normals(corners)
        areas = normals.norm(dim=1, keepdim=True) + 1e-18
        terms = torch.cat([corners.sum(1) * (areas / 3), normals, areas], 1)
        sums = terms.new_zeros(self.count, 7).index_add(0, self.patch_indices, terms)
        return sums[:, :3] / sums[:, 6:], sums[:, 3:6]


@jit_compile()
def _grow_cells(
    centroids: np.ndarray, row_starts: np.ndarray, neighbors: np.ndarray, radius: float
) -> np.ndarray:
    """Return each face's seed. An unassigned face becomes a seed, and claims nearer faces."""
    cells, squared_distances = np.full(len(centroids), -1), np.full(len(centroids), radius**2)
    stack = np.empty(len(centroids), np.int64)
    for seed in range(len(centroids)):
        if cells[seed] >= 0:
            continue
        cells[seed], squared_distances[seed], stack[0], stack_size = seed, 0, seed, 1
        while stack_size:
            stack_size -= 1
            for index in range(row_starts[stack[stack_size]], row_starts[stack[stack_size] + 1]):
                face, squared_distance = neighbors[index], 0.0
                for axis in range(3):
                    squared_distance += (centroids[face, axis] - centroids[seed, axis]) ** 2
                # Meshes from voxels are full of ties, which rounding must not decide.
                if squared_distance < 0.999 * squared_distances[face]:
                    cells[face], squared_distances[face], stack[stack_size] = (
                        seed,
                        squared_distance,
                        face,
                    )
                    stack_size += 1
    return cells
