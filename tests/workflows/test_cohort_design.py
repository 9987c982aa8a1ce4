"""Covariates, repeats, size and saved models, as a user meets them."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers.cli import run_cli
from helpers.reference_flda import SPHERE, simulate_maps
from helpers.studies import make_cohort_arrays, make_subject_surface, write_study

import torchfos
from torchfos import Cohort, InputError
from torchfos.cohort.repeats import find_similar_pairs, infer_person_ids
from torchfos.config.settings import Settings
from torchfos.workflows.repeats import group_unregistered_repeats
from torchfos.workflows.summary import describe_study

VALIDATION = {"repeats": 1, "permutations": 0, "bootstraps": 0}
ROWS = np.arange(60)


def make_cohort(maps, labels=None, **keywords):
    return Cohort(template=SPHERE, maps={"thickness": maps}, labels=labels, **keywords)


def fit_cohort(cohort, **keywords):
    return torchfos.fit(cohort, **{"validation": VALIDATION} | keywords)


@pytest.fixture(scope="module")
def data():
    maps, labels = simulate_maps(60)
    return maps + (ROWS % 2)[:, None], labels


@pytest.fixture(scope="module")
def model(data):
    covariates = {"sex": np.array(["F", "M"])[ROWS % 2], "site": ROWS % 3 + 1, "years": ROWS % 5}
    covariates["rater"] = np.where(ROWS < 30, "Jane Doe", "other")
    return fit_cohort(make_cohort(*data, covariates=covariates, continuous=["years"]))


def test_few_repeated_integers_are_categorical(data, tmp_path):
    columns = {"a": ROWS % 4 + 1, "b": np.array([11.0, 23, 41])[ROWS % 3], "c": ROWS % 4 + 8}
    columns |= {"age": 60 + ROWS % 10, "score": ROWS // 2, "dose": ROWS % 3 / 2}
    cohort = make_cohort(*data, covariates=columns, continuous="c")
    assert list(cohort.covariates.select_dtypes("category")) == ["a", "b"]
    arrays = {"ids": ROWS, "faces": SPHERE.faces, "template": SPHERE.vertices, "labels": data[1]}
    arrays |= {"maps": {"thickness": data[0]}, "covariates": columns}
    study = write_study(tmp_path, arrays, covariates=list(columns), continuous="c")
    pd.testing.assert_frame_equal(Cohort.from_study(study).covariates, cohort.covariates)
    with pytest.raises(InputError, match="continuous: d is not among"):
        make_cohort(*data, covariates=columns, continuous="d")


@pytest.mark.parametrize("is_saved", [False, True])
def test_levels_match_across_spellings(data, model, is_saved, tmp_path):
    def compute_scores(model, sex, site, **keywords):
        covariates = {"sex": sex, "site": site, "years": [7] * 3 + [8] * 3, "rater": ["other"] * 6}
        return model.decision_function(make_cohort(data[0][:6], covariates=covariates, **keywords))

    expected = compute_scores(model, ["M", "F"] * 3, [1, 2] * 3)
    if is_saved:
        model.save(tmp_path)
        model = torchfos.load(tmp_path)
    for sex, site in ((["m", "f"], [1.0, 2.0]), (["male", "Female"], ["1.0", "2"])):
        np.testing.assert_allclose(compute_scores(model, sex * 3, site * 3), expected)
    with pytest.raises(InputError, match=r"'site' has '9'.*new_levels: \[site\]"):
        compute_scores(model, ["M", "F"] * 3, [1, 9] * 3)
    scores = compute_scores(model, ["M", "F"] * 3, [1, 9] * 3, new_levels=["site"])
    np.testing.assert_allclose(scores[::2], expected[::2])


def test_saved_model_has_no_mean_map_or_level_name(model, tmp_path):
    model.save(tmp_path)
    assert torchfos.load(tmp_path).trajectory()[1]["thickness"].std() < 1e-12
    text = " ".join(str(array.tolist()) for array in np.load(tmp_path / "model.npz").values())
    assert "rater" in text
    assert not any(secret in text for secret in ("Jane", "jane", *model.training_hashes))


def test_fitted_subjects_are_excluded_from_accuracy(data, tmp_path):
    maps, labels = data
    model = fit_cohort(make_cohort(maps[:40], labels[:40]))
    expected = model.evaluate(make_cohort(maps[40:], labels[40:]))
    assert model.evaluate(make_cohort(maps, labels)) == expected | {"fitted": 40}
    model.save(tmp_path)
    actual = torchfos.load(tmp_path).evaluate(make_cohort(maps[:40], labels[:40]))
    assert (actual["auc"], actual["fitted"]) == (model.metrics["auc"], 40)


@pytest.mark.parametrize(
    ("ids", "person_count"),
    [
        (["sub-01_ses-1", "sub-01_ses-pre_run-2", "sub-02_ses-1"], 2),
        (["OAS2_0001_MR1", "OAS2_0001_MR2", "OAS2_0002_MR1"], 2),
        (["002_S_0295_bl", "002_S_0295_m06", "002_S_0413_m12", "site1_m01", "site1_m02"], 4),
        (["OAS30001_MR_d0129", "OAS30001_MR_d0757", "OAS30002_MR_d0371"], 2),
        (["p1_20190304", "p1_2021-05-06", "p2_month6", "p2_wave2", "p3_10000001"], 3),
        (["p1_visit1", "p1_visit2", "p1_visit3"], 1),
        (["AD_scan1", "AD_scan2", "CN_scan1"], 3),
        (["site1_scan1", "site1_scan2", "site1_scan3", "site2_scan1"], 4),
    ],
)
def test_session_suffix_identifies_person(ids, person_count):
    assert len(set(infer_person_ids(ids))) == person_count


def test_both_sides_of_a_person_share_a_group(data):
    ids = ["s1_L", "s1_R", "s2_left_v1", "s2_right_v2", "s3L", "s3R", "s4_rest", "s5_v1"]
    groups = make_cohort(data[0][:8], ids=ids).groups
    assert pd.factorize(groups)[0].tolist() == [0, 0, 1, 1, 2, 2, 3, 4]


def test_any_number_of_copies_are_repeats_but_empty_maps_are_not():
    features = torch.from_numpy(np.random.default_rng(0).normal(size=(60, 100)))
    features[:15], features[15:19] = features[0].clone(), 0
    assert np.flatnonzero(find_similar_pairs(features).any(1)).tolist() == list(range(15))


@pytest.mark.parametrize("has_maps", [False, True])
def test_check_finds_repeats_before_registration(tmp_path, has_maps):
    arrays = make_cohort_arrays(16, 60)
    arrays["maps"] = arrays["maps"] if has_maps else {}
    same, other = (
        np.flatnonzero((arrays["labels"] == arrays["labels"][0]) == is_equal)[-1]
        for is_equal in (True, False)
    )

    def describe_copy(row):
        for values in (arrays["vertices"], *arrays["maps"].values()):
            values[row] = values[0]
        arrays["vertices"][row] += 5
        (directory := tmp_path / str(row)).mkdir()
        return describe_study(write_study(directory, arrays))

    lines = describe_copy(same)
    assert "groups: 15" in lines
    assert any(line.startswith("note: nearly equal data") for line in lines)
    with pytest.raises(InputError, match="have identical data but different labels"):
        describe_copy(other)


def test_copies_among_meshes_without_correspondence_are_grouped_before_registration():
    surfaces = [make_subject_surface(100 + row % 11, row % 11) for row in range(12)]
    grouped = group_unregistered_repeats(Cohort(surfaces=surfaces), None, Settings())
    assert grouped.groups.tolist() == [str(row % 11) for row in range(12)]


def test_repeats_are_grouped_without_being_declared():
    maps, labels = simulate_maps(30, effect=0)
    maps, labels = maps[ROWS // 2], labels[ROWS // 2]
    rescans = maps + np.random.default_rng(1).normal(0, 0.25, maps.shape)
    ids = [f"sub-{row // 2}_ses-{row % 2}" for row in ROWS]
    assert len(set(make_cohort(rescans, labels, ids=ids).groups)) == 30
    cohort = make_cohort(rescans, labels)
    assert fit_cohort(cohort).metrics["auc"] < 0.7
    assert "0 and 1, 2 and 3" in cohort.notes[-1]
    with pytest.raises(InputError, match="subjects 0 and 1 have identical data"):
        fit_cohort(make_cohort(maps, labels ^ (ROWS == 0)))


@pytest.mark.parametrize("dimension", [1, 3, 10, 200])
def test_unrelated_subjects_are_not_grouped(dimension):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(60, dimension)) @ rng.normal(size=(dimension, 200))
    features[:4] += 10 * features.std()  # A small site.
    assert not find_similar_pairs(torch.from_numpy(features)).any()


def test_chance_size_difference_does_not_hide_local_effect(tmp_path):
    arrays = make_cohort_arrays(16, 60, effect=2) | {"maps": {}}
    scales = np.repeat(np.random.default_rng(0).normal(1, 0.1, 8), 2)
    scales[1] *= 0.8
    cohort = Cohort(**arrays | {"vertices": arrays["vertices"] * scales[:, None, None]})
    model = fit_cohort(cohort, positive="AD", output=tmp_path, validation=VALIDATION)
    for field in ("pattern", "direction"):
        outward = torchfos.read_map(tmp_path / "directions" / f"shape.{field}_outward.shape.gii")
        assert outward.max() > 2 * -outward.min()
    assert not model.steps["log size"].any()


def test_size_is_a_predictor_unless_keep_size_is_false(tmp_path):
    arrays = make_cohort_arrays(16, 60, effect=0) | {"maps": {}}
    scales = np.random.default_rng(0).normal(1, 0.01, 16) - 0.07 * (arrays["labels"] == "AD")
    cohort = Cohort(**arrays | {"vertices": arrays["vertices"] * scales[:, None, None]})
    validation = VALIDATION | {"bootstraps": 10}
    model = fit_cohort(cohort, positive="AD", output=tmp_path / "run", validation=validation)
    assert model.metrics["auc"] > 0.95
    for field in ("pattern", "direction"):
        path = tmp_path / "run" / "directions" / f"shape.{field}_outward.shape.gii"
        assert (torchfos.read_map(path) < 0).all()
    assert (
        model.trajectory(1)[0].vertices.std(0).norm() < 0.98 * model.template.vertices.std(0).norm()
    )
    model.save(tmp_path / "model")
    assert list(torchfos.load(tmp_path / "model").predict(cohort)) == list(arrays["labels"])
    with pytest.raises(InputError, match="unit"):
        model.predict(Cohort(**arrays | {"vertices": arrays["vertices"] / 10}))

    settings = {"keep_size": False, "model": {"shape_metric": "paper"}}
    paper = fit_cohort(cohort, positive="AD", **settings)
    assert (list(paper.classifier.blocks), paper.metrics["shape_metric"]) == (["shape"], "paper")
    expected = paper.decision_function(Cohort(**arrays))
    np.testing.assert_allclose(paper.decision_function(cohort), expected, atol=1e-3)


def test_model_with_a_subject_as_template_is_not_saved(tmp_path):
    arrays = make_cohort_arrays(8, 60)
    model = fit_cohort(Cohort(**arrays, template=arrays["vertices"][3]), positive="AD")
    with pytest.raises(InputError, match="one subject's surface"):
        model.save(tmp_path / "model")
    assert not (tmp_path / "model").exists()


def test_cli_marks_untestable_design_and_fitted_subjects(tmp_path, capsys):
    arrays = make_cohort_arrays(8, 60) | {"covariates": {"pair": np.arange(8) // 2}}
    arrays |= {"template": SPHERE.vertices, "faces": SPHERE.faces, "vertices": None}
    study = write_study(
        tmp_path, arrays, groups="pair", validation=VALIDATION | {"permutations": 99}
    )
    assert run_cli("fit", study) == 0
    assert "not testable" in capsys.readouterr().out
    assert "not testable" in (tmp_path / "run" / "report.html").read_text("utf-8")
    assert run_cli("predict", tmp_path / "run", study, "--output", tmp_path / "scores.csv") == 0
    assert pd.read_csv(tmp_path / "scores.csv").fitted.all()
    assert "AUC" not in "".join(capsys.readouterr())
