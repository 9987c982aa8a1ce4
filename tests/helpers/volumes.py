"""Voxelized ellipsoids."""

import numpy as np
from scipy.spatial.transform import Rotation


def voxelize_ellipsoid(radii, spacing=(1, 1, 1), seed=0):
    """Return the mask of an axis-aligned ellipsoid at the origin, and its oblique affine."""
    rng = np.random.default_rng(seed)
    shape = (2 * max(radii) / np.abs(spacing) + 4).astype(int)
    affine = np.eye(4)
    affine[:3, :3] = Rotation.random(rng=rng).as_matrix() * spacing
    affine[:3, 3] = -affine[:3, :3] @ (shape / 2 - rng.random(3))
    points = np.moveaxis(np.indices(shape), 0, -1) @ affine[:3, :3].T + affine[:3, 3]
    return np.linalg.norm(points / radii, axis=-1) < 1, affine


def compute_ellipsoid_distances(points, radii):
    """Return the distances of (m, 3) points from that ellipsoid, to first order."""
    points = np.asarray(points)
    levels = np.linalg.norm(points / radii, axis=1)
    return np.abs(levels - 1) * levels / np.linalg.norm(points / np.square(radii), axis=1)
