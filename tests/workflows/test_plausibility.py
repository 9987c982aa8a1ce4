from pathlib import Path

import nilearn
import numpy as np
import pandas as pd
import pytest
import torch
from helpers.cli import run_cli
from helpers.meshes import make_asymmetric_surface, randomize_pose
from helpers.studies import get_input_error_message, make_null_arrays, write_study

import torchfos
from torchfos import Cohort
from torchfos.store.keys import build_registration_hasher

SETTINGS = {"validation": {"folds": 4, "repeats": 1, "permutations": 0, "bootstraps": 0}}


def make_arrays(subject_count=10):
    arrays = make_null_arrays(subject_count)
    arrays["vertices"] = np.stack(arrays["vertices"])
    return arrays | {"maps": {"thickness": np.stack(arrays["maps"]["thickness"])}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    torchfos.fit(Cohort(**make_arrays()), positive="AD", keep_size=True, **SETTINGS).save(directory)
    return torchfos.load(directory)


def test_check_names_subjects_until_excluded_or_accepted(tmp_path, capsys):
    arrays = make_arrays(14)
    arrays["vertices"][1] *= 1000
    arrays["maps"]["thickness"][2] = 0
    arrays["maps"]["thickness"][3, 5] = np.nan
    assert run_cli("check", write_study(tmp_path, arrays)) == 2
    errors = capsys.readouterr().err
    assert [row for row in range(14) if f"subject s{row}:" in errors] == [1, 2, 3]
    assert "`accept`" in errors

    study = write_study(tmp_path, arrays, exclude=["s2", "s3"], accept="s1", **SETTINGS)
    (tmp_path / "s2.surf.gii").unlink()
    assert run_cli("register", study, "--shard", "1/1") == 0
    registered = torchfos.register_cohort(study)
    assert registered.ids == [f"s{row}" for row in range(14) if row not in (2, 3)]
    sizes = np.linalg.norm(arrays["vertices"].std(1), axis=1)
    assert registered.shapes.space.size == pytest.approx(np.delete(sizes, [1, 2, 3]).mean())
    assert "did you mean 's2'" in get_input_error_message(torchfos.fit, study, exclude=["S2"])


def test_cohort_takes_exclude_and_accept():
    arrays = make_arrays(12)
    arrays |= {"template": arrays.pop("vertices")[0]}
    arrays["maps"]["thickness"][2] *= 10
    arrays["covariates"]["age"][5] = -9999
    message = get_input_error_message(torchfos.fit, Cohort(**arrays), positive="AD")
    assert [line.split(":")[0] for line in message.splitlines()] == [
        "subject s2",
        "subject s5",
    ]
    keys = {"exclude": ["s5"], "accept": ["s2"]}
    first = torchfos.fit(Cohort(**arrays), positive="AD", **keys, **SETTINGS)
    second = torchfos.fit(Cohort(**arrays, **keys), positive="AD", **SETTINGS)
    assert first.metrics == second.metrics
    assert len(first.predict(Cohort(**arrays, **keys))) == 11


@pytest.mark.parametrize(
    ("key", "factor", "cause"),
    [
        ("thickness", 1000, "another unit"),
        ("thickness", -1, "negated"),
        ("thickness", 0, "is 0 at 100%"),
        ("vertices", 0.1, "another unit"),
        ("vertices", -1, "mirrored"),
        ("age", 12, "another unit"),
        ("age", -999 / 60.5, "missing value"),
    ],
)
def test_single_new_subject_is_compared_with_training_cohort(model, key, factor, cause):
    arrays = make_arrays(1)
    (arrays | arrays["maps"] | arrays["covariates"])[key][:] *= factor
    message = get_input_error_message(model.predict, Cohort(**arrays))
    assert message.startswith("subject s0: ")
    assert cause in message


def test_model_without_baselines_checks_unit_against_its_mean(model, monkeypatch):
    monkeypatch.setitem(vars(model), "baselines", {})
    arrays = make_arrays(2)
    assert len(model.predict(Cohort(**arrays))) == 2
    arrays["maps"]["thickness"] *= 1000
    assert "another unit" in get_input_error_message(model.predict, Cohort(**arrays))


def test_left_model_rejects_right_hemispheres():
    directory = Path(nilearn.__file__).parent / "datasets/data/fsaverage5"
    left, inflated, right = (
        torchfos.read_surface(directory / f"{name}.gii.gz")
        for name in ("white_left", "infl_left", "white_right")
    )
    maps = {"a": np.random.default_rng(0).normal(size=(8, 10242))}
    cohort = Cohort(template={"left": left}, maps=maps, labels=np.arange(8) % 2)
    model = torchfos.fit(cohort, model={"epsilon": 1}, **SETTINGS)
    assert len(model.predict(Cohort(template=inflated, maps=maps))) == 8
    for template in ({"right": left}, right):
        cohort = Cohort(template=template, maps=maps)
        assert "other side" in get_input_error_message(model.predict, cohort)


def test_report_lists_most_atypical_subject(tmp_path):
    arrays = make_arrays()
    arrays["vertices"][6, :, 2] *= 1.4
    torchfos.fit(Cohort(**arrays), positive="AD", output=tmp_path, **SETTINGS)
    assert "s6" in pd.read_csv(tmp_path / "tables/worst_registrations.csv").id[:2].tolist()


def test_reflect_gives_scores_of_unmirrored_subjects(tmp_path):
    arrays, mirrored = make_arrays(), make_arrays()
    mirrored["vertices"][[0, 3, 4], :, 1] *= -1
    expected = torchfos.fit(Cohort(**arrays), positive="AD", **SETTINGS)
    settings = SETTINGS | {"registration": {"reflect": True}}
    actual = torchfos.fit(Cohort(**mirrored), positive="AD", **settings)
    scores = expected.decision_function(Cohort(**arrays))
    actual.save(tmp_path / "model")
    study = write_study(tmp_path, mirrored)
    assert run_cli("predict", tmp_path / "model", study, "--output", tmp_path / "scores.csv") == 0
    assert pd.read_csv(tmp_path / "scores.csv").score.to_numpy() == pytest.approx(
        scores, abs=0.05 * scores.std()
    )
    space = expected.space
    reflecting = type(space)(space.template, space.size, actual.space.options)
    assert len({build_registration_hasher(s)(space.template) for s in (space, reflecting)}) == 2


def test_reflect_without_correspondence_matches_anatomy():
    surfaces = [make_asymmetric_surface(200 + i, i) for i in range(3)]
    surfaces[0] = surfaces[0].with_vertices(-surfaces[0].vertices)
    heights = [(1 - 2 * (i == 0)) * mesh.vertices[:, 1] for i, mesh in enumerate(surfaces)]
    surfaces = [randomize_pose(surface, i) for i, surface in enumerate(surfaces)]
    registered = torchfos.register_cohort(
        Cohort(surfaces=surfaces, maps={"y": heights}),
        registration={"reflect": True, "template_rounds": 1},
    )
    assert torch.corrcoef(registered.maps["y"]).min() > 0.99
