"""Simulated people with several visits."""

import numpy as np

from helpers.meshes import sphere
from helpers.studies import randomize_poses


def make_visit_arrays(
    schedules, *, thinning=0.0, shrinking=0.0, has_shape=False, vertex_count=60, seed=0
):
    """Return Cohort arguments for people with the visit times in `schedules`; odd rows are AD.

    Per unit of time from each person's mean time, AD thins at +y by `thinning`, and shrinks
    uniformly by the fraction `shrinking`. So the classes' means do not differ.
    """
    rng, mesh = np.random.default_rng(seed), sphere(vertex_count)
    unit = mesh.vertices.numpy()
    people = np.arange(len(schedules)).repeat(list(map(len, schedules)))
    times = np.concatenate(schedules).astype(float)
    exposure = (people % 2) * np.concatenate([np.subtract(t, np.mean(t)) for t in schedules])
    modes = np.exp(-np.square(unit[:, None] - unit[::5]).sum(-1) / 0.2)
    anatomy = (rng.normal(size=(2, len(schedules), modes.shape[1])) @ modes.T)[:, people]
    noise = rng.normal(size=(2, len(people), modes.shape[1])) @ modes.T
    patch = np.exp(-np.square(unit - [0, 1, 0]).sum(1) / 0.3)
    thickness = 2.5 + 0.2 * anatomy[0] + 0.02 * noise[0] - thinning * exposure[:, None] * patch
    arrays = {
        "faces": mesh.faces.numpy(),
        "maps": {"thickness": thickness.astype(np.float32)},
        "labels": np.array(["C", "AD"])[people % 2],
        "ids": [f"p{person}" for person in people],
        "time": times,
    }
    if not has_shape:
        return arrays | {"template": unit * [20, 16, 12]}
    log_sizes = 0.05 * rng.normal(size=len(schedules))[people] - shrinking * exposure
    radii = np.exp(log_sizes)[:, None] * (1 + 0.02 * anatomy[1] + 0.002 * noise[1])
    vertices = randomize_poses(radii[..., None] * unit * [20, 16, 12], rng)
    return arrays | {"vertices": vertices.astype(np.float32)}
