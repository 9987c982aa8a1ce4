"""DIVAS on the shape and maps of a fitted run."""

import html
import json
import re
import shutil

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
import pyvista as pv
from helpers.divas_cases import compute_max_angle
from helpers.divas_surfaces import (
    SEMI_AXES,
    SHAPE_EFFECT,
    THICKNESS_EFFECT,
    compute_bump,
    simulate_surface_blocks,
)
from helpers.meshes import sphere
from helpers.studies import randomize_poses, write_study

import torchfos
from torchfos import InputError, run_divas
from torchfos.config.divas import DivasConfig
from torchfos.config.loader import load_config, load_study_config
from torchfos.store.keys import build_registration_hasher
from torchfos.store.registrations import RegistrationStore, StoredRegistration
from torchfos.workflows.divas.loading import load_study_data
from torchfos.workflows.divas.run import _fit_sample
from torchfos.workflows.register import register_study

MINIMAL_VALIDATION = {"folds": 2, "repeats": 1, "permutations": 0, "bootstraps": 0}
UNIT_VERTICES = sphere(300).vertices.numpy()


def fit_run(directory, scores, vertex_count=300, template=None, **keys):
    """Fit a run to 12 of the subjects, and return a DIVAS study of all of them."""
    faces, shapes, thickness, cognition = simulate_surface_blocks(scores, 1, vertex_count)
    ids = [f"s{number:02}" for number in range(len(shapes))]
    labels = ["AD", "C"] * 6 + ["MCI"] * (len(ids) - 12)
    shapes = randomize_poses(shapes, np.random.default_rng(0))
    arrays = {"faces": faces, "vertices": shapes, "maps": {"thickness": thickness}}
    arrays |= {"labels": labels, "ids": ids, "template": template}
    label = {"column": "group", "positive": "AD", "negative": "C"}
    study = write_study(directory, arrays, label=label, validation=MINIMAL_VALIDATION, **keys)
    torchfos.fit(study)
    pd.DataFrame(cognition, pd.Index(ids, name="id"))[::-1].to_csv(directory / "cognition.csv")
    blocks = {"shape": directory / "run", "thickness": directory / "run"}
    blocks["cognition"] = directory / "cognition.csv"
    return {"blocks": blocks, "output": directory / "divas", "permutations": 2, "bootstraps": 40}


def load_data(study, **blocks):
    return load_study_data(load_config(study | {"blocks": blocks or study["blocks"]}, DivasConfig))


@pytest.fixture(scope="module")
def score():
    values = np.random.default_rng(0).normal(size=60)
    return (values - values.mean()) / values.std(ddof=1)


@pytest.fixture(scope="module")
def study(tmp_path_factory, score):
    return fit_run(tmp_path_factory.mktemp("joined"), np.stack([score] * 3), keep_size=True)


@pytest.fixture
def directory(study):
    """The study's directory, which is restored after the test."""
    path = study["output"].parent
    shutil.copytree(path, saved := path.with_name("saved"))
    yield path
    shutil.rmtree(path)
    saved.rename(path)


def test_surface_outputs_match_simulated_effects(study, score):
    divas, names = run_divas(study), ("shape", "thickness", "cognition")
    assert [key for key in divas.ranks_ if len(key) > 1] == [names]
    assert compute_max_angle(divas.scores_[names], score[:, None]) < 12
    sign = np.sign(divas.scores_[names][:, 0] @ score)

    files, name = study["output"] / "surfaces", "shape+thickness+cognition:1"
    mesh = pv.read(files / "thickness.vtp")
    assert abs(sign * mesh[name] - THICKNESS_EFFECT * compute_bump(UNIT_VERTICES, 1)).max() < 0.02
    is_significant = mesh[f"{name} p"] <= 0.05
    assert is_significant[compute_bump(UNIT_VERTICES, 1) > 0.3].all()
    assert not is_significant[UNIT_VERTICES[:, 1] < 0.4].any()
    assert (nib.load(files / "thickness.loadings.func.gii").darrays[0].data == mesh[name]).all()
    # Lengths do not depend on the template's pose; alignment spreads a little of the bulge.
    displacements = pv.read(files / "shape.vtp")[name]
    expected = (
        SHAPE_EFFECT
        * compute_bump(UNIT_VERTICES, 0)
        * np.linalg.norm(UNIT_VERTICES * SEMI_AXES, axis=1)
    )
    assert abs(np.linalg.norm(displacements, axis=1) - expected).max() < 0.15 * expected.max()
    low, high = (
        torchfos.read_surface(files / f"shape.shape_thickness_cognition_1.{end}.surf.gii").vertices
        for end in ("low", "high")
    )
    assert np.allclose(high - low, 4 * displacements, atol=1e-4)
    growth = (high - high.mean(0)).norm(dim=1) - (low - low.mean(0)).norm(dim=1)
    assert sign * growth[UNIT_VERTICES[:, 0].argmax()] > 0

    page = (study["output"] / "report.html").read_text("utf-8")
    assert "shape, thickness and cognition share 1 direction" in page
    assert "Loadings of thickness on the surface" in page
    viewer = html.unescape(re.search('srcdoc="([^"]+)', page)[1])
    scene = json.loads(re.search('id="scene">(.+?)</script>', viewer)[1])
    assert scene["sliders"][0]["endpoints"]
    assert [block["name"] for block in scene["blocks"]] == list(names[:2])
    assert "classifier" not in json.dumps(scene)


def test_trait_weights_approximate_surface_integral(study):
    data = load_data(study, t={"run": study["blocks"]["shape"], "field": "thickness"})
    directory = study["output"].parent
    mesh = pv.read(directory / "run/directions/mean.vtp")
    mesh["square"] = torchfos.read_map(directory / "s59.thickness.shape.gii").numpy() ** 2
    mean_square = mesh.integrate_data()["square"][0] / mesh.area
    assert np.mean(data.discovery.blocks["t"].values[59] ** 2) == pytest.approx(mean_square, 1e-5)


def test_surface_with_unequal_scales_keeps_its_unit(study):
    blocks = {"thickness": {"run": study["blocks"]["shape"], "smooth": False}}
    data = load_study_data(config := load_config(study | {"blocks": blocks}, DivasConfig))
    data.discovery.blocks["thickness"].values[:, 0] *= 1e4
    assert _fit_sample(config, data, data.discovery).standardized_ == {"thickness": False}


def test_unknown_field_is_rejected(study):
    with pytest.raises(InputError, match=r"no 'thicknes' \(did you mean 'thickness'"):
        load_data(study, thicknes=study["blocks"]["shape"])
    with pytest.raises(InputError, match="not a fitted run"):
        load_data(study, shape=study["output"].parent)


def test_moved_or_remeshed_files_are_rejected(study, directory):
    (directory / "s03.surf.gii").rename(directory / "elsewhere.gii")
    with pytest.raises(InputError, match=r"(?s)s03\.surf\.gii.*If they have moved"):
        load_data(study)
    faces, shapes, thickness, _ = simulate_surface_blocks(np.zeros((3, 12)), 0, 100)
    ids = [f"s{number:02}" for number in range(12)]
    arrays = {"vertices": shapes, "maps": {"thickness": thickness}}
    write_study(directory, arrays | {"faces": faces, "labels": ["AD", "C"] * 6, "ids": ids})
    with pytest.raises(InputError, match="no longer have the mesh"):
        load_data(study)


def test_later_scans_and_failed_registrations_are_dropped(study, directory):
    expected = load_data(study).discovery.blocks["thickness"].values
    table, file = pd.read_csv(directory / "subjects.csv"), directory / "run/study.yaml"
    table.assign(scan=table.id, id=table.id.replace("s59", "s58")).to_csv(
        directory / "subjects.csv"
    )
    file.write_text(file.read_text().replace("{id}", "{scan}"))
    space = torchfos.load(directory / "run").space
    key = build_registration_hasher(space)(torchfos.read_surface(directory / "s00.surf.gii"))
    RegistrationStore(directory / "run").write(key, StoredRegistration.from_error("no", "numba"))
    data = load_data(study)
    assert (data.discovery.blocks["thickness"].values == expected[1:-1]).all()
    assert "registration failed): s00" in data.notes[0]
    assert "1 later scan" in data.notes[-1]


def test_run_fitted_in_memory_is_rejected(tmp_path):
    faces, shapes, thickness, _ = simulate_surface_blocks(np.zeros((3, 12)), 0, 60)
    cohort = torchfos.Cohort(faces, template=shapes[0], maps={"t": thickness}, labels=[0, 1] * 6)
    torchfos.fit(cohort, output=tmp_path, validation=MINIMAL_VALIDATION)
    with pytest.raises(InputError, match="Cohort in memory"):
        load_data({"output": "divas"}, t=tmp_path)


def test_run_without_correspondence_requires_stored_registrations(tmp_path, score):
    scores, template = np.stack([score[:14]] * 3), sphere(60).vertices.numpy() * SEMI_AXES
    registration = {"data_term": "varifold", "tolerance": 0.05}
    study = fit_run(tmp_path, scores, 60, registration=registration, template=template)
    with pytest.raises(InputError, match="no registration of 2 subjects: s12, s13"):
        load_data(study)
    register_study(load_study_config(tmp_path / "study.yaml"))
    blocks = load_data(study).discovery.blocks
    assert blocks["shape"].values.shape == (14, 180)
    assert np.corrcoef(blocks["thickness"].values.mean(1), scores[1])[0, 1] < -0.7
