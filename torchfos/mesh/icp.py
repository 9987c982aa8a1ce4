"""Rigid alignment of surfaces whose vertices do not correspond.

Both are centered, scaled and rotated to their principal axes, so that the result does not depend
on the pose. Iterative closest point starts from sixty rotations; the best few are refined.
For the mirror image, the starts include a reflection, which the steps preserve.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy.spatial.transform import Rotation

from torchfos.mesh.geometry import compute_area_moments, compute_face_areas
from torchfos.mesh.nearest_neighbors import PointTiles
from torchfos.mesh.patches import Patches
from torchfos.mesh.remesh import subdivide
from torchfos.mesh.surface import Surface
from torchfos.mesh.topology import clean_and_orient_faces

# For each stage: the approximate point count, the number of starts, and the number of steps.
_STAGES = ((120, 60, 10), (1000, 4, 30))
_COARSE_STEP_COUNT = 7
#: The 24 rotations that permute the axes of a principal frame.
AXIS_ROTATIONS = Rotation.create_group("O").as_matrix()


@dataclass(frozen=True, eq=False)
class SimilarityTransform:
    """The map x -> (x - center) @ rotation * scale + target. `rotation` may include a reflection.

    `residual` is the RMS distance that remains between the surfaces, in RMS radii.
    """

    center: torch.Tensor
    rotation: torch.Tensor
    scale: float
    target: torch.Tensor
    residual: float

    def __call__(self, vertices: torch.Tensor) -> torch.Tensor:
        return (vertices.cpu().double() - self.center) @ self.rotation * self.scale + self.target


class OrientedPoints:
    """(m, 3) points of a surface, with their unit normals, parts and area fractions."""

    def __init__(self, points: np.ndarray, normals: np.ndarray, parts: np.ndarray) -> None:
        areas = np.linalg.norm(normals, axis=1)
        self.points, self.parts, self.weights = points, parts, areas / areas.sum()
        self.normals = normals / areas.clip(1e-300)[:, None]

    @cached_property
    def _tiles(self) -> PointTiles:
        return PointTiles.from_points(self.points, self.parts)

    def find_nearest(self, points: np.ndarray, parts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the nearest point of the same part, and its normal, for (starts, m, 3) points."""
        indices = self._tiles.find_nearest(points, parts)
        return self.points[indices], self.normals[indices]


class IcpPointCloud:
    """A surface's principal frame, and its sample points at each stage's resolution."""

    def __init__(self, surface: Surface) -> None:
        vertices = surface.vertices.cpu().double()
        self.center, covariance = compute_area_moments(surface.with_vertices(vertices))
        self.radius = math.sqrt(covariance.trace())
        axes = torch.linalg.eigh(covariance).eigenvectors
        # The signs are arbitrary, but the starts include each half turn about an axis.
        self.axes = axes * torch.linalg.det(axes)
        normalized = surface.with_vertices((vertices - self.center) @ self.axes / self.radius)
        area = float(compute_face_areas(normalized).sum())
        radii = [math.sqrt(area / point_count / 1.5) for point_count, _, _ in _STAGES]
        part_surfaces = [
            subdivide(clean_and_orient_faces(part_surface), 3 * radii[-1])
            for part_surface in normalized.part_views
        ]
        self.clouds = []
        for radius in radii:
            points, normals = zip(
                *(
                    Patches.from_surface(part_surface, radius)(part_surface.vertices)
                    for part_surface in part_surfaces
                ),
                strict=True,
            )
            parts = np.repeat(np.arange(len(part_surfaces)), [len(part) for part in points])
            self.clouds.append(
                OrientedPoints(np.concatenate(points), np.concatenate(normals), parts)
            )

    def estimate_transform(
        self, reference: IcpPointCloud, size: float | None, *, reflect: bool = False
    ) -> SimilarityTransform:
        """Return the transform that fits `reference`, with RMS radius `size` unless None.

        With `reflect`, it is the better of the best rotation and the best reflection.
        """
        rotations = Rotation.create_group("I").as_matrix()
        transforms = [
            self._refine_transform(reference, size, sign * rotations)
            for sign in ((1, -1) if reflect else (1,))
        ]
        return min(transforms, key=lambda transform: transform.residual)

    def estimate_residual(self, reference: IcpPointCloud, rotations: np.ndarray) -> float:
        """Return a coarse estimate of the least `residual` from (starts, 3, 3) `rotations`."""
        rotations, translations, forward = refine_poses(
            self.clouds[0], reference.clouds[-1], rotations
        )
        points = (reference.clouds[0].points - translations) @ rotations.mT
        backward = _compute_mean_squared_distances(points, reference.clouds[0], self.clouds[-1])
        return math.sqrt((forward + backward).min() / 2)

    def _refine_transform(
        self, reference: IcpPointCloud, size: float | None, rotations: np.ndarray
    ) -> SimilarityTransform:
        """Return the best transform from (starts, 3, 3) `rotations` between principal frames."""
        translations, fixed = np.zeros((len(rotations), 1, 3)), reference.clouds[-1]
        for cloud, reference_cloud, (_, start_count, steps) in zip(
            self.clouds, reference.clouds, _STAGES, strict=True
        ):
            rotations, translations = rotations[:start_count], translations[:start_count]
            for _ in range(steps):
                rotations, translations = _take_gauss_newton_step(
                    cloud, fixed, rotations, translations
                )
            squared_distances = _compute_mean_squared_distances(
                cloud.points @ rotations + translations, cloud, fixed
            )
            squared_distances += _compute_mean_squared_distances(
                (reference_cloud.points - translations) @ rotations.mT,
                reference_cloud,
                self.clouds[-1],
            )
            order = _rank_distinct_starts(rotations, squared_distances)
            rotations, translations = rotations[order], translations[order]
        scale = size / self.radius if size else 1.0
        translation = (
            torch.from_numpy(translations[0, 0]) @ reference.axes.T * (self.radius * scale)
        )
        rotation = self.axes @ torch.from_numpy(rotations[0]) @ reference.axes.T
        residual = math.sqrt(squared_distances.min() / 2)
        return SimilarityTransform(
            self.center, rotation, scale, reference.center + translation, residual
        )


def refine_poses(
    cloud: OrientedPoints, fixed: OrientedPoints, rotations: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each start's rotation, translation and mean squared distance, after a few steps."""
    translations = np.zeros((len(rotations), 1, 3))
    for _ in range(_COARSE_STEP_COUNT):
        rotations, translations = _take_gauss_newton_step(cloud, fixed, rotations, translations)
    points = cloud.points @ rotations + translations
    return rotations, translations, _compute_mean_squared_distances(points, cloud, fixed)


def _take_gauss_newton_step(
    cloud: OrientedPoints, fixed: OrientedPoints, rotations: np.ndarray, translations: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Take one damped Gauss-Newton step from each start, on the point-to-plane distances."""
    points = cloud.points @ rotations + translations
    nearest, normals = fixed.find_nearest(points, cloud.parts)
    jacobian = np.concatenate([np.cross(points, normals), normals], 2)
    weighted = jacobian.mT * cloud.weights
    residuals = np.vecdot(nearest - points, normals)[..., None]
    # With less, rotating about an axis of near symmetry overshoots, and rounding decides the end.
    damping = 1e-4 + np.sqrt(cloud.weights @ residuals**2)[..., None] / 3
    steps = np.linalg.solve(weighted @ jacobian + damping * np.eye(6), weighted @ residuals)[..., 0]
    rotation = Rotation.from_rotvec(steps[:, :3]).as_matrix().mT
    return rotations @ rotation, translations @ rotation + steps[:, None, 3:]


def _compute_mean_squared_distances(
    points: np.ndarray, cloud: OrientedPoints, fixed: OrientedPoints
) -> np.ndarray:
    """Return each start's error. Tangential distance mostly reflects sampling, so weighs less."""
    nearest, normals = fixed.find_nearest(points, cloud.parts)
    residuals = nearest - points
    return (
        0.9 * np.vecdot(residuals, normals) ** 2 + 0.1 * np.vecdot(residuals, residuals)
    ) @ cloud.weights


def _rank_distinct_starts(rotations: np.ndarray, squared_distances: np.ndarray) -> np.ndarray:
    """Order the starts by error; those within about 15 degrees of a better one go last."""
    order = squared_distances.argsort()
    flat = rotations[order].reshape(-1, 9)
    repeated = np.tril(flat @ flat.T > 2.93, -1).any(1)
    return order[repeated.argsort(stable=True)]
