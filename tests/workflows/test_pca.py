import numpy as np
import pandas as pd
import pytest
import pyvista as pv
import torch
import yaml
from helpers.cli import run_cli
from helpers.meshes import sphere
from helpers.studies import randomize_poses, write_study
from scipy.spatial import procrustes
from sklearn.decomposition import PCA

import torchfos
from torchfos.mesh.geometry import compute_vertex_areas

SUBJECT_COUNT = 16


@pytest.fixture(scope="module")
def planted():
    """Cohort arguments with two modes of shape and one of thickness, and their scores."""
    rng, mesh = np.random.default_rng(0), sphere(100)
    unit = mesh.vertices.numpy()
    scores = np.linalg.qr(np.c_[np.ones(SUBJECT_COUNT), rng.normal(size=(SUBJECT_COUNT, 3))])[0]
    scores = scores[:, 1:].T * (SUBJECT_COUNT - 1) ** 0.5
    bulges = [np.exp(-np.square(unit - pole).sum(1) / 0.3) for pole in np.eye(3)]
    radii = 1 + 0.12 * np.outer(scores[0], bulges[0]) + 0.06 * np.outer(scores[1], bulges[1])
    radii += rng.normal(0, 0.001, radii.shape)
    thickness = 2 + 0.4 * np.outer(scores[2], bulges[2]) + rng.normal(0, 0.01, radii.shape)
    thickness[:, :4] = np.nan
    arrays = {
        "faces": mesh.faces,
        "vertices": randomize_poses(radii[..., None] * unit * [20, 16, 12], rng),
        "maps": {"thickness": thickness},
        "ids": [f"s{row}" for row in range(SUBJECT_COUNT)],
        "labels": np.where(scores[1] > 0, "<b>high", "low"),
        "covariates": {"age": 60 + 5 * scores[0]},
    }
    return arrays, scores


@pytest.fixture(scope="module")
def model(planted):
    return torchfos.fit_pca(torchfos.Cohort(**planted[0]), modes=2, keep_size=True)


@pytest.fixture(scope="module")
def study(planted, tmp_path_factory):
    path = write_study(tmp_path_factory.mktemp("pca"), planted[0], label=None, pca={"modes": 2})
    assert run_cli("pca", path, "--project", path) == 0
    return path


def test_planted_modes_are_recovered(planted, model):
    for name, expected in zip(("shape_1", "shape_2", "thickness_1"), planted[1], strict=True):
        assert abs(np.corrcoef(model.scores[name], expected)[0, 1]) > 0.98
    strongest = model.associations.sort_values("p_value").groupby("column").score.first()
    assert (strongest["age"], strongest["label"]) == ("shape_1", "shape_2")


def test_map_modes_match_area_weighted_pca(planted, model):
    weights = model.fields["thickness"].weights.numpy()
    areas = compute_vertex_areas(model.registered.template).numpy()
    assert weights[4:] == pytest.approx(areas[4:] / areas[4:].sum())
    expected = PCA(3).fit(planted[0]["maps"]["thickness"][:, 4:] * weights[4:] ** 0.5)
    assert model.blocks["thickness"].variances[:3] == pytest.approx(expected.explained_variance_)
    assert model.blocks["joint"].total_variance == pytest.approx(1)


def test_synthesis_from_scores_reconstructs_subject(planted, model):
    pca = model.blocks["joint"]
    surface, maps = model.synthesize(list(pca.scores[3] / pca.variances**0.5), "joint")
    subject = planted[0]["vertices"][3]
    mean_error = procrustes(subject, model.synthesize()[0].vertices.numpy())[2]
    assert procrustes(subject, surface.vertices.numpy())[2] < mean_error / 100
    expected = planted[0]["maps"]["thickness"][3]
    assert maps["thickness"].numpy() == pytest.approx(expected, abs=1e-4, nan_ok=True)


def test_transform_reproduces_scores_in_any_pose(planted, model):
    arrays = planted[0]
    vertices = randomize_poses(arrays["vertices"][:2], np.random.default_rng(1))
    maps = {"thickness": arrays["maps"]["thickness"][:2]}
    table = model.transform(torchfos.Cohort(arrays["faces"], vertices, maps=maps))
    names = ["shape_1", "shape_2", "thickness_1", "joint_1"]
    assert table[names].to_numpy() == pytest.approx(model.scores[names][:2].to_numpy(), abs=2e-3)
    with pytest.raises(torchfos.InputError, match="needs thickness"):
        model.transform(torchfos.Cohort(arrays["faces"], vertices))


def test_transform_rejects_other_units(planted, model):
    arrays = planted[0]
    vertices, thickness = arrays["vertices"][:1], arrays["maps"]["thickness"][:1]
    for new_vertices, values in ((vertices, 1000 * thickness), (vertices / 10, thickness)):
        cohort = torchfos.Cohort(arrays["faces"], new_vertices, maps={"thickness": values})
        with pytest.raises(torchfos.InputError, match="unit"):
            model.transform(cohort)


def test_maps_alone_need_no_registration(planted):
    arrays = planted[0]
    cohort = torchfos.Cohort(template=sphere(100), maps=arrays["maps"])
    assert list(torchfos.fit_pca(cohort).blocks) == ["thickness"]
    with pytest.raises(torchfos.InputError, match="at least 3 subjects, not 2"):
        torchfos.fit_pca(cohort.subset([0, 1]))


def test_copy_of_a_subject_is_left_out_with_it():
    maps = np.random.default_rng(0).normal(size=(20, 100))
    maps[1] = maps[0]
    model = torchfos.fit_pca(torchfos.Cohort(template=sphere(100), maps={"a": maps}))
    residuals = model.distances.filter(like="residual").to_numpy()[:, 0]
    assert residuals[0] > 0.8 * np.median(residuals)


def test_command_writes_tables_modes_and_report(study):
    output_directory = study.parent / "run" / "pca"
    variance = pd.read_csv(output_directory / "variance.csv")
    totals = variance.groupby("block").variance_fraction.sum()
    assert totals.to_dict() == pytest.approx({"shape": 1, "thickness": 1, "joint": 1})
    scores, projected = (
        pd.read_csv(output_directory / f"{n}.csv") for n in ("scores", "projected")
    )
    assert projected.shape_1.to_numpy() == pytest.approx(scores.shape_1.to_numpy(), abs=1e-3)
    negative, positive = (
        pv.read(output_directory / f"shape.1.{side}.vtp") for side in ("negative", "positive")
    )
    displacement = positive.points - negative.points
    assert np.linalg.norm(displacement - 4 * positive["shape direction"]) < 0.1 * np.linalg.norm(
        displacement
    )
    assert set(pd.read_csv(output_directory / "associations.csv").column) == {"group", "age"}
    page = (output_directory / "report.html").read_text()
    assert page.count('type="range"') >= 6
    assert "<b>high" not in page


def test_unknown_column_is_rejected(study, capsys):
    other = study.with_name("other.yaml")
    other.write_text(yaml.safe_dump(yaml.safe_load(study.read_text()) | {"pca": {"columns": "x"}}))
    assert run_cli("pca", other) == 2
    assert "pca.columns" in capsys.readouterr().err


def test_registered_momenta_shoot_to_vertices(study):
    registered = torchfos.register_cohort(study)
    template = registered.template.vertices.float()
    deformed = torchfos.shoot(template, registered.momenta[0], registered.kernel)
    assert (deformed - registered.vertices[0]).norm() < (
        template - registered.vertices[0]
    ).norm() / 5
    mixture = registered.kernel.build_mixture(3)
    squares = torch.cdist(template.double(), template.double()).square()
    kernel = sum(
        w * torch.exp(-squares / v) for v, w in zip(mixture.variances, mixture.weights, strict=True)
    )
    momenta = registered.momenta.double() - registered.momenta.mean(0)
    expected = torch.einsum("iak,ab,jbk->ij", momenta, kernel, momenta)
    assert (registered.compute_gram("shape") - expected).norm() < 1e-3 * expected.norm()
