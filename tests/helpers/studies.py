"""Synthetic cohorts, in memory and as study files."""

import numpy as np
import pandas as pd
import pytest
import yaml
from scipy.spatial.transform import Rotation

from helpers.meshes import sphere
from torchfos.base.errors import InputError
from torchfos.io.writers import write_map, write_surface
from torchfos.mesh.surface import Surface

FAST_VALIDATION = {"repeats": 2, "permutations": 19, "bootstraps": 10}


def make_cohort_arrays(subject_count=24, vertex_count=150, seed=0, effect=1.0):
    """Return Cohort arguments for ellipsoids; class AD bulges at +x and is thinner at +y."""
    rng = np.random.default_rng(seed)
    mesh = sphere(vertex_count)
    unit = mesh.vertices.numpy()
    labels = np.resize(["C", "AD"], subject_count)
    effect_sizes = effect * (labels == "AD")[:, None]
    bulge, patch = (np.exp(-np.square(unit - pole).sum(1) / 0.3) for pole in np.eye(3)[:2])
    centers = unit[:: max(5, vertex_count // 1000)]
    modes = np.exp(-np.square(unit[:, None] - centers).sum(-1) / 0.2)
    noise = rng.normal(size=(2, subject_count, modes.shape[1])) @ modes.T
    radii = 1 + 0.1 * effect_sizes * bulge + 0.012 * noise[0]
    shapes = radii[..., None] * unit * [20, 16, 12]
    return {
        "faces": mesh.faces.numpy(),
        "vertices": randomize_poses(shapes, rng).astype(np.float32),
        "maps": {
            "thickness": (2.5 - 0.5 * effect_sizes * patch + 0.06 * noise[1]).astype(np.float32)
        },
        "labels": labels,
        "ids": [f"s{index:02}" for index in range(subject_count)],
    }


def randomize_poses(shapes, rng):
    """Rotate and translate each of the (n, s, 3) `shapes` at random."""
    rotations = Rotation.random(len(shapes), rng=rng).as_matrix()
    return shapes @ rotations + rng.normal(0, 30, (len(shapes), 1, 3))


def make_subject_surface(vertex_count=120, seed=None):
    """Return a closed asymmetric mesh of diameter 30; `seed` applies a small affine distortion."""
    mesh = sphere(vertex_count)
    x, y, z = mesh.vertices.numpy().T
    vertices = np.stack([15 * x + 4 * y**2, 10 * y + 3 * z * x, 7 * z + 3 * x**2], 1)
    if seed is not None:
        vertices = vertices @ (np.eye(3) + 0.04 * np.random.default_rng(seed).normal(size=(3, 3)))
    return Surface(vertices.astype(np.float32), mesh.faces)


def make_thickness(seed, vertex_count=120):
    return np.random.default_rng(seed).uniform(2, 3, vertex_count).astype(np.float32)


def make_null_arrays(subject_count=6):
    """Return Cohort arguments without an effect; subject `s{row}` is generated with seed `row`."""
    rows = range(subject_count)
    return {
        "faces": make_subject_surface().faces,
        "vertices": [make_subject_surface(seed=row).vertices for row in rows],
        "maps": {"thickness": [make_thickness(row) for row in rows]},
        "labels": np.resize(["CN", "AD"], subject_count),
        "ids": [f"s{row}" for row in rows],
        "covariates": {"age": 60.5 + np.arange(subject_count)},
    }


def write_study(directory, arrays=None, **keys):
    """Write the Cohort arguments `arrays` as files with a `study.yaml`, and return its path.

    `arrays` defaults to `make_null_arrays()`. `keys` override the study's; None removes a key.
    """
    arrays = arrays or make_null_arrays()
    ids, faces = arrays["ids"], arrays["faces"]
    directory.mkdir(parents=True, exist_ok=True)
    table = pd.DataFrame({"id": ids, "group": arrays["labels"], **arrays.get("covariates", {})})
    table.to_csv(directory / "subjects.csv", index=False)
    study = {"subjects": "subjects.csv", "id": "id", "output": "run"}
    study["label"] = {"column": "group", "positive": "AD"}
    if arrays.get("template") is not None:
        write_surface(directory / "template.surf.gii", Surface(arrays["template"], faces))
        study["template"] = "template.surf.gii"
    if arrays.get("vertices") is not None:
        study["surfaces"] = "{id}.surf.gii"
        for subject_id, vertices in zip(ids, arrays["vertices"], strict=True):
            write_surface(directory / f"{subject_id}.surf.gii", Surface(vertices, faces))
    for name, rows in arrays.get("maps", {}).items():
        study.setdefault("maps", {})[name] = f"{{id}}.{name}.shape.gii"
        for subject_id, values in zip(ids, rows, strict=True):
            write_map(directory / f"{subject_id}.{name}.shape.gii", values)
    study = {key: value for key, value in (study | keys).items() if value is not None}
    (directory / "study.yaml").write_text(yaml.safe_dump(study, sort_keys=False))
    return directory / "study.yaml"


def get_registration_mtimes(directory):
    """Return the modification time of each registration of the study in `directory`."""
    paths = (directory / "run" / "registrations").glob("*.npz")
    return {path.name: path.stat().st_mtime_ns for path in paths}


def read_scores(directory):
    """Return the out-of-fold scores of the study in `directory`."""
    return pd.read_csv(directory / "run" / "predictions.csv").score.to_numpy()


def get_input_error_message(function, *arguments, **keywords):
    """Return the message of the InputError that `function` must raise."""
    with pytest.raises(InputError) as error_info:
        function(*arguments, **keywords)
    return str(error_info.value)
