"""Studies whose meshes differ, from PLY files to a report."""

import contextlib
import io

import numpy as np
import pandas as pd
import pytest
import pyvista
import torch
import yaml
from helpers.cli import run_cli
from helpers.meshes import (
    compute_bump,
    compute_mean_surface_distance,
    flip_random_faces,
    make_asymmetric_surface,
    make_rotated_sphere,
    randomize_pose,
)
from helpers.studies import FAST_VALIDATION, make_cohort_arrays

import torchfos
from torchfos import Cohort, InputError, Surface
from torchfos.config.settings import Settings
from torchfos.mesh.surface import join_parts
from torchfos.store.registrations import RegistrationStore
from torchfos.workflows.blocks import build_covariates
from torchfos.workflows.registered_cohort import build_registered_cohort
from torchfos.workflows.template import choose_space

LABELS = ["C", "AD"] * 5
THIN = (0.0, -1.0, 0.0)


def make_subject(index):
    """Return a surface and its map. Odd subjects have a bulge at +x and are thinner at -y."""
    count, is_patient, rng = 200 + 5 * index, index % 2, np.random.default_rng(index)
    surface = make_asymmetric_surface(count, index, 0.2 * is_patient + rng.normal(0, 0.02))
    thinning = (
        0.5 * is_patient * compute_bump(make_rotated_sphere(count, index).vertices, THIN).numpy()
    )
    return randomize_pose(flip_random_faces(surface), index), 2.5 - thinning + rng.normal(
        0, 0.02, count
    )


def make_cohort(indices, **keys):
    surfaces, maps = zip(*map(make_subject, indices), strict=True)
    return Cohort(surfaces=list(surfaces), maps={"thickness": list(maps)}, **keys)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    directory = tmp_path_factory.mktemp("unregistered")
    for index in range(10):
        surface, values = make_subject(index)
        mesh = pyvista.PolyData.from_regular_faces(surface.vertices.numpy(), surface.faces.numpy())
        mesh.save(directory / f"s{index}.ply")
        np.savetxt(directory / f"s{index}.txt", values)
    table = pd.DataFrame({"id": [f"s{index}" for index in range(10)], "group": LABELS})
    table.to_csv(directory / "subjects.csv", index=False)
    keys = {
        "subjects": "subjects.csv",
        "id": "id",
        "label": {"column": "group", "positive": "AD"},
        "surfaces": "{id}.ply",
        "maps": {"thickness": "{id}.txt"},
        "registration": {"template_rounds": 1},
        "validation": FAST_VALIDATION,
        "output": "run",
    }
    (directory / "study.yaml").write_text(yaml.safe_dump(keys))
    with contextlib.redirect_stderr(io.StringIO()) as stderr:
        assert not run_cli("fit", directory / "study.yaml")
    (directory / "stderr.txt").write_text(stderr.getvalue())
    return directory / "study.yaml"


@pytest.fixture(scope="module")
def model(study):
    return torchfos.load(study.parent / "run")


def test_independent_meshes_use_varifold(study, model):
    assert "without correspondence" in (study.parent / "stderr.txt").read_text()
    page = (study.parent / "run" / "report.html").read_text()
    assert "varifold" in page
    assert "remeshed, then moved to the cohort" in page
    table = pd.read_csv(study.parent / "run" / "registration.csv")
    assert set(table.status) == {"ok"}
    assert table.surface_distance.max() < 0.25
    assert model.metrics["auc"] > 0.95


def test_planted_effects_are_localized(model):
    truth = make_asymmetric_surface(1000, bulge=0.1)
    points = model.space.align_surface(truth).vertices
    unit = make_rotated_sphere(1000, 0).vertices[
        torch.cdist(model.template.vertices, points).argmin(1)
    ]
    (_, low), (_, high) = model.trajectory(maps=-1), model.trajectory(maps=1)
    assert unit[(high["thickness"] - low["thickness"]).argmin()] @ torch.tensor(THIN).double() > 0.8
    assert unit[model.directions()["shape"].norm(dim=1).argmax(), 0] > 0.8


def test_prediction_reproduces_stored_registration(study, model):
    cohort = Cohort.from_study(study).subset([0, 3])
    store = RegistrationStore(study.parent / "run")
    before = sorted((study.parent / "run" / "registrations").iterdir())
    stored = build_registered_cohort(cohort, model.space, store)
    assert sorted((study.parent / "run" / "registrations").iterdir()) == before
    features = stored.maps | {"shape": stored.shapes.momenta}
    features["log size"] = stored.shapes.sizes.log()[:, None]
    fitted = model.classifier.compute_scores(features, build_covariates(cohort.metadata)).numpy()
    assert model.decision_function(cohort) == pytest.approx(fitted, abs=1e-6)
    assert model.decision_function(make_cohort([0, 3])) == pytest.approx(fitted, abs=0.02)


def test_new_subjects_are_classified(model):
    assert list(model.predict(make_cohort([10, 11]))) == ["C", "AD"]


def make_two_parts(index):
    """Only the small part differs between the classes."""
    large, small = (
        make_asymmetric_surface(150 + index, index),
        make_asymmetric_surface(90 + index, index, 0.4 * (index % 2)),
    )
    small = Surface(small.vertices * 0.7 + torch.tensor([0, 0, -22]), small.faces)
    return {"large": randomize_pose(large, index), "small": randomize_pose(small, index)}


def test_parts_in_meters_are_matched_by_name():
    def convert_to_meters(parts):
        return {name: Surface(mesh.vertices / 1000, mesh.faces) for name, mesh in parts.items()}

    template = convert_to_meters(make_two_parts(20))
    surfaces = [convert_to_meters(make_two_parts(index)) for index in range(10)]
    cohort = Cohort(surfaces=surfaces, template=template, labels=LABELS)
    settings = {
        "registration": {"data_term": "currents"},
        "validation": FAST_VALIDATION,
        "keep_size": True,
    }
    model = torchfos.fit(cohort, positive="AD", **settings)
    assert torch.equal(model.template.vertices, join_parts(template).vertices)
    assert model.metrics["auc"] > 0.95
    assert model.directions()["shape"].norm(dim=1).argmax() >= 170
    with pytest.raises(InputError, match="parts are matched by name"):
        model.predict(Cohort(surfaces=[dict(reversed(surfaces[0].items()))]))


def test_template_iterations_converge_to_mean():
    data = make_cohort_arrays(10, effect=0)
    data.pop("maps")
    settings = {"positive": "AD", "validation": FAST_VALIDATION, "keep_size": True}
    mean = torchfos.fit(Cohort(**data), **settings).template
    start = Surface(mean.vertices.mean(0).lerp(mean.vertices, 1.15), mean.faces)
    rounds = {"template_rounds": 3}
    actual = torchfos.fit(Cohort(**data, template=start), registration=rounds, **settings).template
    assert (
        compute_mean_surface_distance(actual, mean)
        < compute_mean_surface_distance(start, mean) / 20
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"accept": []}, "subject 3.*another unit"),
        ({"keep_size": True}, "subject 3.*same unit"),
        ({"registration": {"template_rounds": 0}}, "one subject's surface"),
        ({"registration": {"data_term": "landmarks"}}, "need meshes that correspond"),
    ],
)
def test_invalid_settings_raise(settings, message):
    surfaces = [make_subject(index)[0] for index in range(10)]
    surfaces[3] = Surface(surfaces[3].vertices / 1000, surfaces[3].faces)
    cohort = Cohort(surfaces=surfaces, labels=LABELS)
    with pytest.raises(InputError, match=message):
        torchfos.fit(cohort, positive="AD", **{"accept": ["3"]} | settings)


@pytest.mark.parametrize("term", ["landmarks", "varifold"])
def test_rotate_false_keeps_orientation(term):
    template = make_asymmetric_surface()
    center = template.vertices.mean(0)
    rotated = (template.vertices - center) @ torch.tensor(
        [[0, 1.0, 0], [-1, 0, 0], [0, 0, 1]]
    ).double()
    cohort = Cohort(template.faces, 3 * rotated[None] + 50, template=template)
    space = choose_space(cohort, Settings(registration={"data_term": term, "rotate": False}), None)
    aligned = space.align_surface(template.with_vertices(cohort.vertices[0]))
    vertices = aligned.vertices
    assert torch.allclose(vertices - vertices.mean(0), rotated)
    assert (vertices.mean(0) - center).norm() < 3
