"""Dense float64 definitions of what the estimators compute, and small cohorts."""

import numpy as np

from helpers.meshes import sphere

SPHERE = sphere(60)
PATCH = np.exp(-np.square(SPHERE.vertices.numpy() - [1, 0, 0]).sum(1) / 0.4)


def simulate_maps(subject_count=40, effect=1.5, seed=0):
    """Return (n, 60) maps on SPHERE, raised on PATCH in the positive class, and their labels."""
    rng = np.random.default_rng(seed)
    labels = rng.permutation(subject_count) < 0.4 * subject_count
    smooth = rng.normal(size=(subject_count, 3)) @ SPHERE.vertices.numpy().T
    noise = 0.3 * smooth + rng.normal(size=smooth.shape)
    return 2 + noise + effect * np.outer(labels, PATCH), labels


def build_dense_matrices(surface, epsilon):
    """Return M and D, assembled face by face with the cotangent formula."""
    vertices = surface.vertices.double().numpy()
    mass, stiffness = np.zeros((2, len(vertices), len(vertices)))
    for face in surface.faces.numpy():
        for corner, i, j in (face, np.roll(face, 1), np.roll(face, 2)):
            u, v = vertices[i] - vertices[corner], vertices[j] - vertices[corner]
            area = np.linalg.norm(np.cross(u, v)) / 2
            stiffness[np.ix_([i, j], [i, j])] += u @ v / (4 * area) * np.array([[1, -1], [-1, 1]])
            mass[[i, j], [j, i]] += area / 12
            mass[corner, corner] += area / 6
    return mass, stiffness @ (stiffness / mass.sum(1)[:, None]) + epsilon * mass


def compute_fisher_targets(labels):
    return np.where(labels, len(labels) / labels.sum(), -len(labels) / (~labels).sum())


def solve_ridge(design, target, penalty):
    """Return the minimizer of |target - design c|^2 / n + c' penalty c."""
    row_count = len(design)
    return np.linalg.solve(design.T @ design / row_count + penalty, design.T @ target / row_count)


def compute_residuals(values, table, train):
    """Return `values` less the mean and the effects of `table`'s columns, fitted on `train`."""
    table = np.column_stack([np.ones(len(values)), table - table[train].mean(0)])
    return values - table @ np.linalg.lstsq(table[train], values[train], rcond=1e-10)[0]
