"""Shapes, maps and a table with smooth noise and known scores, for DIVAS on surfaces."""

import numpy as np

from helpers.meshes import sphere

SEMI_AXES = np.array([20, 16, 12])
SHAPE_EFFECT, THICKNESS_EFFECT = 0.08, -0.25  # at the center of each bump, for a score of 1


def compute_bump(unit_vertices, axis):
    """Return a bump around the positive end of an axis, which is exactly 0 beyond 45 degrees."""
    return np.clip((unit_vertices[:, axis] - 0.5**0.5) / (1 - 0.5**0.5), 0, None)


def simulate_surface_blocks(scores, seed, vertex_count=300, width=0.25):
    """Return faces, (n, s, 3) ellipsoids, (n, s) thickness and (n, 12) cognition.

    The three rows of `scores` drive the shape at +x, the thickness at +y, and the first six traits.
    Shape and thickness have Gaussian noise whose correlation decays over `width` radii.
    """
    rng, mesh = np.random.default_rng(seed), sphere(vertex_count)
    unit_vertices = mesh.vertices.numpy()
    kernel = np.exp(-np.square(unit_vertices[:, None] - unit_vertices).sum(-1) / width**2)
    noise = rng.normal(size=(2, scores.shape[1], len(unit_vertices))) @ (
        kernel / np.linalg.norm(kernel, axis=0)
    )
    radii = 1 + SHAPE_EFFECT * np.outer(scores[0], compute_bump(unit_vertices, 0)) + 0.01 * noise[0]
    thickness = (
        2.5
        + THICKNESS_EFFECT * np.outer(scores[1], compute_bump(unit_vertices, 1))
        + 0.03 * noise[1]
    )
    cognition = 2 * np.outer(scores[2], np.arange(12) < 6) + rng.normal(size=(len(radii), 12))
    return mesh.faces.numpy(), radii[..., None] * unit_vertices * SEMI_AXES, thickness, cognition
