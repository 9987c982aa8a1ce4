"""`Model.explain` and `predict --report`."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers.cli import run_cli
from helpers.meshes import sphere
from helpers.studies import get_input_error_message, write_study

import torchfos
from torchfos import Cohort
from torchfos.stats.covariates import Covariates

VALIDATION = {"repeats": 1, "permutations": 0, "bootstraps": 0}
MESH = sphere(80, radius=10)
PATCH = np.exp(-np.square(MESH.vertices.numpy() / 10 - [0, 1, 0]).sum(1) / 0.3)


def make_arrays(count, seed=0, labels=("C", "AD")):
    """Return two maps; `thickness` is lower at +y with each class, and everywhere with age."""
    rng = np.random.default_rng(seed)
    severity, age = np.arange(count) % len(labels), rng.uniform(50, 80, count)
    anatomy = np.random.default_rng(0).uniform(2, 3, 80)
    thickness = anatomy - 0.4 * severity[:, None] * PATCH - 0.002 * age[:, None]
    thickness += 0.1 * rng.normal(size=(count, 80))
    thickness[:, 0] = np.nan
    return {
        "template": MESH.vertices.numpy(),
        "faces": MESH.faces.numpy(),
        "maps": {"thickness": thickness, "depth": rng.normal(size=(count, 80))},
        "labels": np.array(labels)[severity],
        "ids": [f"s{seed}x{row}" for row in range(count)],
        "covariates": {"age": age, "sex": rng.choice(["F", "M"], count)},
    }


def fit_arrays(arrays, **keys):
    return torchfos.fit(Cohort(**arrays), validation=VALIDATION, **keys)


@pytest.fixture(scope="module")
def models():
    arrays = make_arrays(48)
    target = 10.0 * (arrays["labels"] == "AD") + arrays["covariates"]["age"] / 10
    return {
        "flda": fit_arrays(arrays, positive="AD"),
        "fqda": fit_arrays(arrays, positive="AD", model={"kind": "fqda"}),
        "classes": fit_arrays(make_arrays(48, labels=("C", "MCI", "AD"))),
        "target": fit_arrays(arrays | {"labels": None, "target": target}),
    }


@pytest.mark.parametrize("kind", ["flda", "fqda", "classes", "target"])
def test_parts_sum_to_scores_also_after_saving(models, kind, tmp_path):
    cohort = Cohort(**make_arrays(7, seed=1))
    models[kind].save(tmp_path)
    exact, saved = models[kind].explain(cohort), torchfos.load(tmp_path).explain(cohort)
    for explanation in exact, saved:
        total = explanation.intercept + sum(explanation.covariates.values())
        total = total + sum(parts.sum(1) for parts in explanation.vertices.values())
        assert total == pytest.approx(models[kind].decision_function(cohort), abs=1e-9)
    for name in "thickness", "depth":
        assert saved.blocks[name] == pytest.approx(exact.vertices[name].sum(1), abs=1e-9)
    pairs = [explanation.vertices["thickness"].ravel() for explanation in (exact, saved)]
    assert np.corrcoef(pairs)[0, 1] > 0.97


def test_linear_parts_are_changes_of_the_score(models):
    model, arrays = models["flda"], make_arrays(4, seed=1)
    explanation, vertex = model.explain(Cohort(**arrays)), PATCH.argmax()
    assert explanation.vertices["thickness"][1::2].mean(0).argmax() in PATCH.argsort()[-5:]
    arrays["maps"]["thickness"][:, vertex] = make_arrays(48)["maps"]["thickness"][:, vertex].mean()
    change = explanation.scores - model.decision_function(Cohort(**arrays))
    assert explanation.vertices["thickness"][:, vertex] == pytest.approx(change, abs=1e-6)


def test_quadratic_parts_are_shapley_values(models):
    """The players are the two maps and the covariates' effects; the scales stay the subject's."""
    function, arrays = models["fqda"].classifier, make_arrays(3, seed=1)
    explanation, columns = models["fqda"].explain(Cohort(**arrays)), arrays["covariates"]
    covariates = Covariates({"age": columns["age"]}, {"sex": columns["sex"]})

    def compute_scores(players):
        features = {
            name: torch.tensor(arrays["maps"][name])
            if name in players
            else block.mean.expand(3, -1)
            for name, block in function.blocks.items()
        }
        effects = function.effects.clone()
        effects[1:] *= "covariates" in players
        return replace(function, effects=effects).compute_scores(features, covariates).numpy()

    gains = [
        compute_scores(order[: order.index("thickness") + 1])
        - compute_scores(order[: order.index("thickness")])
        for order in itertools.permutations(["thickness", "depth", "covariates"])
    ]
    assert explanation.blocks["thickness"] == pytest.approx(np.mean(gains, 0), abs=1e-6)


def test_atypicality_is_uniform_in_new_subjects_and_detects_a_lesion(models):
    arrays = make_arrays(200, seed=2)
    arrays["maps"]["thickness"][0, 40:60] += 0.35
    percentiles = models["flda"].explain(Cohort(**arrays, accept=["s2x0"])).atypicality_percentiles
    assert percentiles[0] > 99
    assert 35 < np.median(percentiles) < 65
    assert (percentiles > 95).mean() < 0.12


def test_two_saved_models_do_not_disclose_the_subject_that_one_lacks(models, tmp_path):
    arrays = make_arrays(48)
    smaller = torchfos.fit(Cohort(**arrays).subset(slice(47)), positive="AD", validation=VALIDATION)
    exact_means, saved_means = [], []
    for index, model in enumerate([models["flda"], smaller]):
        model.save(tmp_path / str(index))
        exact_means.append(model.classifier.blocks["depth"].mean)
        saved_means.append(torchfos.load(tmp_path / str(index)).references["depth"].mean)
    deviation = arrays["maps"]["depth"][47] - exact_means[1].numpy()
    assert np.corrcoef(deviation, exact_means[0] - exact_means[1])[0, 1] > 0.999
    assert abs(np.corrcoef(deviation, saved_means[0] - saved_means[1])[0, 1]) < 0.5


def test_frame_needs_a_class_only_with_several_scores(models):
    cohort = Cohort(**make_arrays(3, seed=1))
    explanation = models["classes"].explain(cohort)
    expected = explanation.scores[:, models["classes"].classes.index("MCI")]
    assert explanation.to_frame("MCI").score.to_numpy() == pytest.approx(expected)
    assert "must be one of" in get_input_error_message(explanation.to_frame)
    assert "must be omitted" in get_input_error_message(
        models["flda"].explain(cohort).to_frame, "C"
    )


def test_prediction_report_counts_each_group_once_in_the_class_frequencies(tmp_path):
    arrays, rows = make_arrays(32), np.arange(32)
    groups = np.where(arrays["labels"] == "AD", 100 + rows // 4, rows)
    fit_arrays(arrays | {"groups": groups}, positive="AD").save(tmp_path / "model")
    study = write_study(tmp_path / "study", make_arrays(1, seed=1), label=None)
    assert run_cli("predict", tmp_path / "model", study, "--report", tmp_path / "page.html") == 0
    assert "(C 67%, AD 33%)" in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize("kind", ["flda", "classes", "target"])
def test_predict_reports_each_subject(models, kind, tmp_path, capsys):
    arrays, report = make_arrays(2, seed=1), tmp_path / "report.html"
    models[kind].save(tmp_path / "model")
    study = write_study(tmp_path / "study", arrays, label=None)
    assert run_cli("predict", tmp_path / "model", study, "--report", report) == 0
    assert len(capsys.readouterr().out.splitlines()) == 3  # Only the CSV's header and two rows.
    page, cohort = report.read_text(), Cohort(**arrays)
    assert page.count("data:image/svg+xml") == 2
    if kind == "target":
        assert f"Predicted target: {models[kind].predict(cohort)[1]:.3g}" in page
    else:
        predicted, probabilities = models[kind].predict(cohort), models[kind].predict_proba(cohort)
        assert f"redicted class: {predicted[1]}" in page
        most_probable = np.array(models[kind].classes)[probabilities.argmax(1)]
        assert page.count("is more probable") == (most_probable != predicted).sum()
    assert run_cli("predict", tmp_path / "model", study, "--report", report) != 0
