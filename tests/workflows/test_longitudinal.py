"""Fits with `time`: each person's mean and slope as blocks."""

import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from helpers.cli import run_cli
from helpers.longitudinal import make_visit_arrays
from helpers.studies import get_input_error_message, write_study

import torchfos
from torchfos import Cohort
from torchfos.report.narrative import describe_evidence
from torchfos.store.results import read_fit_result
from torchfos.workflows import prepare
from torchfos.workflows.longitudinal import flag_single_visits, summarize_people
from torchfos.workflows.summary import describe_study

VALIDATION = {"repeats": 1, "permutations": 39, "bootstraps": 0}
UNEVEN = [(0, 1, 2), (0, 1, 2), (0, 2), (0, 2), (0, 0.8, 3), (0, 0.8, 3)]


def fit_arrays(arrays, **keys):
    return torchfos.fit(Cohort(**arrays), positive="AD", validation=VALIDATION, **keys)


@pytest.fixture(scope="module")
def thinning_model():
    return fit_arrays(make_visit_arrays(UNEVEN * 6, thinning=0.08))


@pytest.fixture(scope="module")
def shrinking_arrays():
    return make_visit_arrays([(0, 2)] * 16, shrinking=0.02, has_shape=True)


@pytest.fixture(scope="module")
def shrinking_study(tmp_path_factory, shrinking_arrays):
    arrays = dict(shrinking_arrays, covariates={"year": shrinking_arrays["time"]})
    arrays["ids"] = [f"{i}_v{t:.0f}" for i, t in zip(arrays["ids"], arrays["time"], strict=True)]
    path = write_study(
        tmp_path_factory.mktemp("visits"), arrays, time="year", validation=VALIDATION
    )
    return path, torchfos.fit(path)


@pytest.fixture(scope="module")
def registered_scans(shrinking_study):
    return torchfos.register_cohort(shrinking_study[0])


def test_slope_detects_thinning_and_mean_does_not(thinning_model):
    metrics = thinning_model.metrics
    assert metrics["alone"]["thickness_slope"]["auc"] > 0.95
    assert metrics["alone"]["thickness"]["auc"] < 0.72
    assert metrics["p_value"] < 0.05
    lowest = thinning_model.directions()["thickness_slope"].argmin()
    assert thinning_model.template.vertices[lowest, 1] > 12


def test_person_scores_are_independent_of_row_order_and_of_others(thinning_model, tmp_path):
    cohort = Cohort(**make_visit_arrays(UNEVEN * 2, thinning=0.08, seed=1))
    scores = thinning_model.decision_function(cohort)
    assert thinning_model.list_subject_ids(cohort) == [f"p{index}" for index in range(12)]
    assert thinning_model.evaluate(cohort, scores)["auc"] > 0.9
    thinning_model.save(tmp_path / "model")
    saved = torchfos.load(tmp_path / "model")
    assert saved.decision_function(cohort.subset(np.s_[::-1])) == pytest.approx(scores[::-1])
    assert saved.decision_function(cohort.subset([6, 7])) == pytest.approx(scores[2:3])


def test_scoring_rejects_missing_time_and_another_unit(thinning_model):
    arrays = make_visit_arrays(UNEVEN, seed=1)
    for time, expected in ((None, "give each scan's `time`"), (12 * arrays["time"], "fit's unit")):
        cohort = Cohort(**arrays | {"time": time})
        assert expected in get_input_error_message(thinning_model.decision_function, cohort)


def test_shape_slope_keeps_uniform_atrophy(shrinking_study, registered_scans):
    _, model = shrinking_study
    assert model.metrics["alone"]["shape_slope"]["auc"] > 0.95
    assert model.metrics["alone"]["shape"]["auc"] < 0.8
    people = summarize_people(registered_scans)
    radial = (people.template.vertices - people.template.vertices.mean(0)).float()
    velocities = people.shapes.space.operator.apply(people.shape_slopes.momenta)
    for fields in velocities, people.compute_vertex_slopes():
        rates = (fields * radial).sum((1, 2)) / radial.square().sum()
        assert rates.numpy() == pytest.approx(np.resize([0, -0.02], 16), abs=0.003)


def test_run_has_a_row_per_person_and_predict_recognizes_them(shrinking_study, tmp_path):
    path, _ = shrinking_study
    run = path.parent / "run"
    assert sorted(pd.read_csv(run / "predictions.csv").id) == sorted(f"p{i}" for i in range(16))
    assert len(pd.read_csv(run / "registration.csv")) == 32
    assert (run / "directions" / "shape_slope.difference_outward.shape.gii").exists()
    assert "had 32 scans in all" in (run / "report.html").read_text()
    assert pd.read_csv(run / "tables" / "demographics.csv")["count"][0] == 16
    assert run_cli("predict", run, path, "--output", tmp_path / "scores.csv") == 0
    table = pd.read_csv(tmp_path / "scores.csv")
    assert len(table) == 16
    assert table.fitted.all()
    assert (table.predicted == table.label).all()


def test_report_does_not_credit_size_slope_with_accuracy_of_size(shrinking_study, monkeypatch):
    result = read_fit_result(shrinking_study[0].parent / "run/findings.npz")
    assert "log size_slope" in result.predictor_names
    monkeypatch.setattr(type(result), "is_block_active", lambda *_: True)
    metrics = replace(result.metrics, size_metrics=result.metrics.full_model, p_value=0.025)
    sentence = next(describe_evidence(replace(result, metrics=metrics)))
    assert "mainly by log size and shape_slope" in sentence


def test_slopes_explain_the_score_of_atrophy(shrinking_study):
    path, model = shrinking_study
    explanation = model.explain(Cohort.from_study(path).subset(slice(4)))
    table = explanation.to_frame()
    assert list(table.index) == ["p0", "p1"]
    assert table.drop(columns="score").sum(axis=1).to_numpy() == pytest.approx(explanation.scores)
    slopes = explanation.vertices["shape_slope"].sum(1) + explanation.blocks["log size_slope"]
    assert np.diff(slopes) > 0.8 * np.diff(explanation.scores) > 0
    assert (explanation.atypicality_percentiles < 99.9).all()


def test_check_counts_people(shrinking_study):
    text = "\n".join(describe_study(shrinking_study[0]))
    assert "people: 16, with 2 to 2 scans" in text
    assert "AD (8, positive) against C (8)" in text


def test_compare_uses_slopes(shrinking_study):
    keys = {"splits": 2, "methods": "ridge", "representations": ["maps", "coordinates", "momenta"]}
    aucs = torchfos.compare(shrinking_study[0], **keys).set_index("representation").auc
    assert aucs["maps + coordinates"] > 0.85
    assert aucs["maps + momenta"] > 0.85


def test_failed_registration_excludes_the_only_other_visit(registered_scans):
    shapes = replace(registered_scans.shapes, failures={2: "failed"})
    scans, rows = flag_single_visits(replace(registered_scans, shapes=shapes)).exclude_failures()
    assert rows.tolist() == [0, 1, *range(4, 32)]
    assert "p1" not in summarize_people(scans).ids


def test_report_states_why_the_only_other_visit_is_excluded(shrinking_study, tmp_path, monkeypatch):
    def fail_third_scan(scans):
        scans.shapes.table.loc[2, "status"] = "folded"
        scans.shapes.failures[2] = "failed"
        return flag_single_visits(scans)

    monkeypatch.setattr(prepare, "flag_single_visits", fail_third_scan)
    run = shutil.copytree(shrinking_study[0].parent / "run", tmp_path / "run")
    validation = VALIDATION | {"permutations": 0}
    keys = {"registration": {"on_failure": "exclude"}, "validation": validation}
    torchfos.fit(shrinking_study[0], output=run, **keys)
    page = (run / "report.html").read_text("utf-8")
    assert page.count("other visits failed") == 2  # The worst subjects, and all subjects.
    assert "1 scan, and 1 more whose subject had no other visit left" in page
    assert pd.read_csv(run / "tables" / "demographics.csv")["count"][0] == 15


def test_means_and_slopes_match_polyfit_and_covariates_follow():
    arrays = make_visit_arrays(UNEVEN * 2)
    motion = np.random.default_rng(0).normal(size=len(arrays["ids"]))
    scanners = ["old", "old", "new", *["old"] * (len(motion) - 3)]
    cohort = Cohort(**arrays, covariates={"motion": motion, "scanner": scanners})
    people = summarize_people(torchfos.register_cohort(cohort))
    rows, covariates = np.s_[10:13], people.metadata.covariates
    values = torch.from_numpy(arrays["maps"]["thickness"][rows])
    expected = np.polyfit(UNEVEN[4], values.double(), 1)[0]
    assert people.maps["thickness_slope"][4].numpy() == pytest.approx(expected, abs=1e-6)
    assert people.maps["thickness"][4].numpy() == pytest.approx(values.mean(0).numpy())
    assert covariates.motion_slope[4] == pytest.approx(np.polyfit(UNEVEN[4], motion[rows], 1)[0])
    assert covariates.motion[4] == pytest.approx(motion[rows].mean())
    assert covariates.scanner[:2].tolist() == ["old > old > new", "old"]


def test_change_that_all_people_share_is_not_a_class_difference():
    """AD drops out more often, so its mean time is lower, and all people thin at one rate."""
    schedules = [(0, 1, 2, 3, 4), (0, 1)] * 16 + [(0, 1), (0, 1, 2, 3, 4)] * 4
    arrays = make_visit_arrays(schedules)
    arrays["maps"]["thickness"] -= 0.15 * arrays["time"][:, None].astype(np.float32)
    model = fit_arrays(arrays)
    assert set(dict(model.classifier.encoder.levels)) == {"time spread stratum"}
    metrics = model.metrics
    assert metrics["covariates_alone"]["auc"] > 0.7
    assert metrics["auc"] < 0.7
    assert metrics["p_value"] > 0.05


def test_three_classes_and_a_target_are_fitted_to_people():
    arrays = make_visit_arrays([(0, 1, 2)] * 24, thinning=0.08)
    people, is_patient = np.arange(24).repeat(3), arrays["labels"] == "AD"
    labels = np.where(is_patient, "AD", np.where(people % 4, "C", "D"))
    cohort = Cohort(**arrays | {"labels": labels})
    model = torchfos.fit(cohort, validation=VALIDATION)
    assert model.predict_proba(cohort).shape == (24, 3)
    assert ((model.predict(cohort) == "AD") == is_patient[::3]).all()
    assert model.evaluate(cohort)["auc"] == pytest.approx(model.metrics["auc"])
    cohort = Cohort(
        **arrays | {"labels": None, "target": 5.0 * is_patient + 0.01 * people + arrays["time"]}
    )
    model = torchfos.fit(cohort, validation=VALIDATION)
    assert model.metrics["r2"] > 0.8
    assert model.predict(cohort) == pytest.approx(cohort.target[1::3], abs=1.5)


@pytest.mark.parametrize(
    ("schedules", "changes", "expected"),
    [
        ([(0, 1)] * 11 + [(0,)], {}, "only one visit of 1 person (p11)"),
        ([(0, 1)] * 11 + [(1, 1)], {}, "only one visit of 1 person (p11)"),
        ([(0, 1)] * 12, {"labels": "AD"}, "between the visits of 1 person (p0)"),
        ([(0, 1)] * 12, {"labels": "X"}, "between the visits of 1 person (p0)"),
        ([(0, 1), (0, 3)] * 6, {}, "explains 100% of the outcome"),
        ([(0, 1)] * 12, {"time": -999}, "p0: 'time' is -999, which looks like a code"),
        ([(20191231, 20200601)] * 12, {}, "time: has dates"),
    ],
)
def test_invalid_visits_name_the_cause(schedules, changes, expected):
    arrays = make_visit_arrays(schedules)
    for key, value in changes.items():
        arrays[key][0] = value
    assert expected in get_input_error_message(fit_arrays, arrays, negative="C")


def test_numpy_dates_are_rejected_as_time():
    arrays = make_visit_arrays([(0, 1)] * 12)
    arrays["time"] = arrays["time"].astype("datetime64[ns]")
    assert "time: has dates" in get_input_error_message(fit_arrays, arrays)


def test_fqda_is_rejected_if_the_classes_have_unequal_follow_ups():
    arrays = make_visit_arrays([(0, 3), (0, 1)] * 12 + [(0, 1), (0, 3)] * 3)
    message = get_input_error_message(lambda: fit_arrays(arrays, model={"kind": "fqda"}))
    assert "`model.kind: fqda` would detect the noisier slopes" in message
