import json
import subprocess
import sys

import nibabel
import numpy as np
import pandas as pd
import pytest
import pyvista
import torch
from helpers.cli import run_cli
from helpers.studies import (
    FAST_VALIDATION,
    get_registration_mtimes,
    make_cohort_arrays,
    randomize_poses,
    write_study,
)

import torchfos
from torchfos import Cohort, InputError
from torchfos.io.writers import write_map, write_surface
from torchfos.store.keys import build_registration_hasher


@pytest.fixture(scope="module")
def data():
    return make_cohort_arrays()


@pytest.fixture(scope="module")
def study(data, tmp_path_factory):
    return write_study(tmp_path_factory.mktemp("study"), data, validation=FAST_VALIDATION)


@pytest.fixture(scope="module")
def model(study):
    return torchfos.fit(study)


def test_run_directory_contains_results(data, study, model):
    directory = study.parent / "run"
    assert (
        json.loads((directory / "metrics.json").read_text())["auc"] == model.metrics["auc"] > 0.95
    )
    table = pd.read_csv(directory / "predictions.csv")
    assert list(table) == ["id", "label", "repeat", "fold", "score", "predicted"]
    assert list(table.query("repeat == 1").sort_values("id").label) == list(data["labels"])
    assert list(pd.read_csv(directory / "registration.csv").status) == ["ok"] * 24
    surface, maps = model.trajectory(2, 2)
    points = nibabel.load(directory / "directions" / "positive.surf.gii").agg_data("pointset")
    assert np.allclose(points, surface.vertices, atol=1e-4)
    assert np.allclose(
        pyvista.read(directory / "directions" / "positive.vtp")["thickness"], maps["thickness"]
    )


def test_study_matches_cohort_in_memory(data, model):
    reference = torchfos.fit(Cohort(**data), positive="AD", validation=FAST_VALIDATION)
    assert reference.metrics["auc"] == model.metrics["auc"]
    assert torch.allclose(reference.steps["shape"], model.steps["shape"], atol=1e-4)


def test_new_subjects_are_classified(model):
    new = make_cohort_arrays(10, seed=1)
    labels = new.pop("labels")
    assert list(model.predict(Cohort(**new))) == list(labels)


def test_score_depends_only_on_subject(data, study, model):
    cohort = Cohort(**data)
    scores = model.decision_function(cohort)
    stored = {
        key.stem: np.load(key)["momenta"]
        for key in (study.parent / "run" / "registrations").iterdir()
    }
    keys = map(build_registration_hasher(model.space), cohort.geometry.surfaces)
    momenta = np.stack([stored[key] for key in keys])
    log_sizes = np.log(data["vertices"].astype(float).var(1).sum(1, keepdims=True)) / 2
    features = cohort.maps | {"shape": momenta, "log size": log_sizes}
    assert np.allclose(scores, model.classifier.compute_scores(features), atol=1e-4)
    assert np.allclose(model.decision_function(cohort.subset([7])), scores[7], atol=1e-4)
    moved = Cohort(
        **data | {"vertices": randomize_poses(data["vertices"], np.random.default_rng(5))}
    )
    assert np.allclose(model.decision_function(moved), scores, atol=1e-3)


def test_saved_model_round_trips_without_subject_data(data, study, model, tmp_path):
    cohort = Cohort(**data).subset(slice(3))
    model.save(tmp_path / "model")
    for path in (tmp_path / "model", study.parent / "run"):
        assert np.array_equal(
            torchfos.load(path).decision_function(cohort), model.decision_function(cohort)
        )
    arrays = np.load(tmp_path / "model" / "model.npz")
    assert not any(len(data["ids"]) in array.shape for array in arrays.values())
    assert data["ids"][0] not in arrays["about"].item()
    assert str(study.parent) not in arrays["about"].item()


@pytest.mark.parametrize("kind", ["shape", "maps"])
def test_trajectory_step_is_one_standard_deviation(data, kind):
    template = data["vertices"][0]
    given = {"shape": {"maps": None}, "maps": {"vertices": None, "template": template}}[kind]
    cohort = Cohort(**data | given)
    model = torchfos.fit(cohort, positive="AD", validation=FAST_VALIDATION)
    scores = model.decision_function(cohort)
    surfaces, maps = zip(*(model.trajectory(**{kind: step}) for step in (-1, 0, 1)), strict=True)
    if kind == "shape":
        along = Cohort(vertices=list(surfaces))
    else:
        along = Cohort(
            data["faces"], template=template, maps={"thickness": [m["thickness"] for m in maps]}
        )
    steps = (model.decision_function(along) - scores.mean()) / scores.std(ddof=1)
    assert steps == pytest.approx([-1, 0, 1], abs=0.05)


def test_map_step_is_invariant_to_unit(data):
    noisy = data["maps"]["thickness"] + np.random.default_rng(0).normal(0, 0.1, (24, 150))
    steps = []
    for unit in (1, 1000):
        given = {"vertices": None, "template": data["vertices"][0]}
        cohort = Cohort(**data | given | {"maps": data["maps"] | {"noisy": noisy * unit}})
        steps.append(
            torchfos.fit(cohort, positive="AD", validation=FAST_VALIDATION).steps["noisy"] / unit
        )
    assert torch.allclose(*steps, atol=1e-6)
    assert steps[0].abs().max() > 0.01


def test_keops_matches_default_backend(tmp_path):
    study = write_study(
        tmp_path, make_cohort_arrays(10, vertex_count=80, effect=0.4), validation=FAST_VALIDATION
    )
    scores = []
    for backend in ("auto", "keops"):
        torchfos.fit(study, backend=backend)
        scores.append(pd.read_csv(tmp_path / "run" / "predictions.csv").score)
    assert set(pd.read_csv(tmp_path / "run" / "registration.csv").backend) == {"keops"}
    assert np.allclose(*scores, atol=0.02)


def test_fit_selects_two_classes_on_masked_parts(data):
    def repeat_columns(values):
        return np.concatenate([values, values], 1)

    thickness = repeat_columns(data["maps"]["thickness"])
    thickness[:, :5] = np.nan
    noise = np.random.default_rng(0).normal(size=thickness.shape)
    labels = np.where(np.arange(24) < 4, "other", data["labels"])
    shapes = data["vertices"] - data["vertices"].mean(1, keepdims=True)
    cohort = Cohort(
        np.vstack([data["faces"], data["faces"] + 150]),
        np.concatenate([shapes, shapes + 3 * shapes[:, :1]], 1),
        maps={"thickness": thickness, "noise": noise},
        labels=labels,
        mask=np.arange(300) < 280,
        parts={"left": 150, "right": 150},
    )
    model = torchfos.fit(cohort, positive="C", negative="AD", validation=FAST_VALIDATION)
    assert (model.metrics["positives"], model.metrics["negatives"]) == (10, 10)
    assert model.metrics["auc"] > 0.9
    direction = model.directions()["thickness"]
    assert not direction[:5].any()
    assert not direction[280:].any()
    assert direction.max() > -direction.min()  # Controls are thicker.


def test_predict_prints_scores(data, study, model, capsys):
    assert run_cli("predict", study.parent / "run", study) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == "id,label,score,predicted,probability,fitted"
    scores = [float(line.split(",")[2]) for line in lines[1:]]
    assert np.allclose(scores, model.decision_function(Cohort(**data)))


def test_predict_uses_model_covariates(data, tmp_path, capsys):
    study = write_study(tmp_path, data, validation=FAST_VALIDATION, covariates=["Site"])
    table = pd.read_csv(tmp_path / "subjects.csv").assign(site=np.arange(24) // 8 + 1)
    table.loc[:1, "group"] = None
    table.to_csv(tmp_path / "subjects.csv", index=False)
    assert run_cli("check", study) == 0
    assert "Site (3 levels)" in capsys.readouterr().out
    model = torchfos.fit(study, categorical=["Site"])
    expected = model.decision_function(Cohort(**data, covariates={"Site": table.site.astype(str)}))
    study.write_text(study.read_text().replace("covariates:\n- Site\n", ""))
    assert run_cli("predict", tmp_path / "run", study, "--output", tmp_path / "scores.csv") == 0
    assert "22 of these subjects were in the model's training set" in capsys.readouterr().err
    assert np.allclose(pd.read_csv(tmp_path / "scores.csv").score, expected, atol=1e-4)


def test_wrong_argument_type_raises(study, tmp_path, capsys):
    assert run_cli("status", study) == 2
    assert "it is a file" in capsys.readouterr().err
    with pytest.raises(InputError, match="for `torchfos divas`"):
        torchfos.fit({"blocks": {"A": "a.csv"}})
    with pytest.raises(InputError, match="not a mesh"):
        torchfos.FLDA(np.eye(4)).fit(np.eye(4), [0, 0, 1, 1])


def test_predict_does_not_modify_run(study, model, tmp_path, capsys):
    before = get_registration_mtimes(study.parent)
    assert (
        run_cli(
            "predict", study.parent / "run", write_study(tmp_path, make_cohort_arrays(2, seed=1))
        )
        == 0
    )
    assert get_registration_mtimes(study.parent) == before
    assert "AD against C, 2 of 2 subjects: AUC" in capsys.readouterr().err


def test_incompatible_subjects_raise(data, model):
    with pytest.raises(InputError, match="needs the map thickness"):
        model.predict(Cohort(**data | {"maps": None}))
    with pytest.raises(InputError, match="100 vertices"):
        model.predict(Cohort(**make_cohort_arrays(2, vertex_count=100)))
    one = Cohort(**data).subset([3])
    one.maps["thickness"] = one.maps["thickness"].index_fill(1, torch.tensor(9), torch.nan)
    with pytest.raises(InputError, match="s03: thickness is NaN at 1 vertex"):
        model.predict(one)
    mirrored = Cohort(
        data["faces"],
        data["vertices"][:1] * [-1, 1, 1],
        maps={"thickness": data["maps"]["thickness"][:1]},
    )
    with pytest.raises(InputError, match="subject 0"):
        model.predict(mirrored)


def test_failed_registration_follows_on_failure(data, caplog):
    vertices = data["vertices"].copy()
    vertices[5] += np.random.default_rng(0).normal(0, 0.6, (150, 3))
    cohort = Cohort(**data | {"vertices": vertices}, template=vertices[0])
    settings = {
        "positive": "AD",
        "validation": FAST_VALIDATION,
        "kernel": {"widths": [10]},
    }
    with pytest.raises(InputError, match="s05: the registration failed"):
        torchfos.fit(cohort, **settings, registration={"max_iterations": 30})
    model = torchfos.fit(
        cohort, **settings, registration={"max_iterations": 30, "on_failure": "exclude"}
    )
    assert model.metrics["excluded"] == 1
    assert "s05" in caplog.text


def corrupt_map(directory, data):
    values = data["maps"]["thickness"][2].copy()
    values[4] = np.nan
    write_map(directory / "s02.thickness.shape.gii", values)


def corrupt_vertex_count(directory, data):
    other = make_cohort_arrays(1, vertex_count=100)
    surface = torchfos.Surface(other["vertices"][0], other["faces"])
    write_surface(directory / "s02.surf.gii", surface)


def corrupt_classes(directory, data):
    table = directory / "subjects.csv"
    table.write_text(table.read_text().replace(",C", ",AD"))


def corrupt_key(directory, data):
    with (directory / "study.yaml").open("a") as file:
        file.write("keepsize: true\n")


@pytest.mark.parametrize(
    ("corrupt", "words"),
    [
        (
            lambda directory, _: (directory / "s02.surf.gii").unlink(),
            ["s02.surf.gii", "subject s02"],
        ),
        (corrupt_vertex_count, ["s02.surf.gii", "subject s02", "100"]),
        (corrupt_map, ["s02.thickness.shape.gii", "subject s02", "NaN"]),
        (corrupt_classes, ["subjects.csv", "one class"]),
        (corrupt_key, ["study.yaml", "keepsize", "keep_size"]),
    ],
)
def test_invalid_input_exits_with_2_before_registration(data, tmp_path, capsys, corrupt, words):
    study = write_study(tmp_path, data)
    corrupt(tmp_path, data)
    assert run_cli("fit", study) == 2
    message = capsys.readouterr().err
    assert all(word in message for word in words), message
    assert not (tmp_path / "run").exists()


def test_status_needs_no_torch(study, model):
    code = f"""
import sys
from torchfos.workflows.status import describe_run
print(*describe_run({str(study.parent / "run")!r}))
sys.exit("torch" in sys.modules)"""
    assert b"24 done" in subprocess.check_output([sys.executable, "-c", code])


def test_cli_import_loads_no_heavy_library():
    heavy = {"torch", "pykeops", "vtkmodules", "numba"}
    code = f"import sys, torchfos.cli; sys.exit(bool({heavy} & sys.modules.keys()))"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True)
    assert done.stdout + done.stderr == b""
