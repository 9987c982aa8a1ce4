"""Per-vertex results, and the surface that they lie on."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
from scipy.sparse.csgraph import connected_components

from torchfos.mesh.geometry import compute_face_normals, compute_vertex_areas
from torchfos.mesh.surface import Surface
from torchfos.mesh.topology import build_adjacency_matrix, clean_and_orient_faces

#: A p-value below this is significant.
SIGNIFICANCE_LEVEL = 0.05
#: The endpoints of a trajectory are this many standard deviations from the mean.
TRAJECTORY_EXTENT_SD = 2.0
#: The names of the connected components of a one-part surface that has exactly two.
UNNAMED_COMPONENTS = ("piece 1", "piece 2")


@dataclass(frozen=True, eq=False)
class OrientedSurface:
    """A `mesh` on the CPU with outward faces, and its components, which can be viewed separately.

    `components` has each vertex's index in `component_names`.
    """

    mesh: Surface
    components: np.ndarray
    component_names: tuple[str, ...]

    @classmethod
    def from_surface(cls, surface: Surface) -> Self:
        """Orient `surface`. The components are its parts, or a pair such as both thalami."""
        vertices, parts = surface.vertices.detach().cpu().float(), surface.parts
        faces = torch.cat([clean_and_orient_faces(part).faces for part in surface.part_views])
        mesh = Surface(vertices, faces, parts)
        edges = surface.faces.numpy(force=True)[:, [0, 1, 1, 2]].reshape(-1, 2)
        count, labels = connected_components(build_adjacency_matrix(edges, len(vertices)))
        if len(parts) == 1 and count == 2:
            return cls(mesh, labels, UNNAMED_COMPONENTS)
        return cls(mesh, np.arange(len(parts)).repeat(list(parts.values())), tuple(parts))

    @property
    def vertices(self) -> np.ndarray:
        return self.mesh.vertices.numpy()

    @property
    def faces(self) -> np.ndarray:
        return self.mesh.faces.numpy()

    @cached_property
    def vertex_areas(self) -> np.ndarray:
        return compute_vertex_areas(self.mesh).numpy()

    @cached_property
    def vertex_normals(self) -> np.ndarray:
        """The (s, 3) outward unit normals; 0 for a vertex that is in no face."""
        face_normals = compute_face_normals(self.mesh.vertices.double(), self.mesh.faces).numpy()
        sums = np.zeros(self.vertices.shape)
        np.add.at(sums, self.faces, face_normals[:, None])
        return sums / np.linalg.norm(sums, axis=1, keepdims=True).clip(min=1e-300)

    def project_on_normals(self, field: np.ndarray) -> np.ndarray:
        """Return the (s,) outward components of an (s, 3) `field`; an (s,) field is unchanged."""
        return field if field.ndim == 1 else (field * self.vertex_normals).sum(1)


@dataclass(frozen=True, eq=False, kw_only=True)
class BlockTrajectory:
    """A block's variation along one direction, in the data's unit; NaN at unused vertices.

    `direction` is the change per standard deviation: (s,) for a map, (s, 3) for shape. A map has
    an (s,) `mean`. Shape has `endpoints`: the (2, s, 3) vertices at -/+ `TRAJECTORY_EXTENT_SD`.
    """

    direction: np.ndarray
    mean: np.ndarray | None = None
    endpoints: np.ndarray | None = None

    @property
    def is_shape(self) -> bool:
        return self.direction.ndim == 2

    @property
    def used_mask(self) -> np.ndarray:
        return np.isfinite(self.direction.reshape(len(self.direction), -1)[:, 0])


@dataclass(frozen=True, eq=False, kw_only=True)
class BlockMaps(BlockTrajectory):
    """A block's trajectory towards the positive class, and its vertex-wise statistics.

    Attributes
    ----------
    difference : (s,) or (s, 3) array
        Adjusted for covariates: positive minus negative class, or the change per unit of a target.
        For K > 2 classes it is (s,), the largest distance between two class means.
    statistic, p_value : (s,) arrays
        The p-values are family-wise corrected, and None without permutations.
    pattern : (k, s) or (k, s, 3) array
        The change per standard deviation of each projection; k is K - 1 for FLDA, and 2 for FQDA.
    direction_stability, pattern_stability : (k, s) arrays, or None without bootstrap resamples
    axes : list of BlockTrajectory
        For K > 2 classes, along each discriminant axis. The first is the block's own trajectory.
    class_differences : (K - 1, s) or (K - 1, s, 3) array, or None
        For K > 2 classes, each later class minus the first.
    single_block_directions : (axes, s) or (axes, s, 3) array, or None
        Of a model of this block alone, scaled to the RMS of the joint model's direction.
    """

    difference: np.ndarray
    statistic: np.ndarray
    p_value: np.ndarray | None
    pattern: np.ndarray
    direction_stability: np.ndarray | None
    pattern_stability: np.ndarray | None
    axes: Sequence[BlockTrajectory] = ()
    class_differences: np.ndarray | None = None
    single_block_directions: np.ndarray | None = None

    @property
    def significant_mask(self) -> np.ndarray | None:
        return None if self.p_value is None else self.p_value < SIGNIFICANCE_LEVEL

    @property
    def has_significant_vertices(self) -> bool:
        return self.significant_mask is not None and bool(self.significant_mask.any())

    def collect_fields(self) -> dict[str, np.ndarray]:
        """Return each available (s,) or (s, 3) field, by its name in exported files and tables."""
        fields = {"difference": self.difference, "statistic": self.statistic}
        fields |= {} if self.p_value is None else {"p_value": self.p_value}
        fields["direction"] = self.direction
        suffixes = [""] if len(self.pattern) == 1 else ["_negative", "_positive"]
        if self.axes:
            suffixes = [f"_axis{index + 1}" for index in range(len(self.axes))]
            for suffix, axis in zip(suffixes, self.axes, strict=True):
                fields[f"direction{suffix}"] = axis.direction
        if self.class_differences is not None:
            for index, values in enumerate(self.class_differences, 2):
                fields[f"difference_class{index}"] = values
        for name, stack in (
            ("direction_stability", self.direction_stability),
            ("pattern", self.pattern),
            ("pattern_stability", self.pattern_stability),
        ):
            if stack is not None:
                fields |= {name + suffix: stack[index] for index, suffix in enumerate(suffixes)}
        if self.single_block_directions is not None:
            for index, values in enumerate(self.single_block_directions):
                fields[f"direction_alone{suffixes[index] if self.axes else ''}"] = values
        return fields
