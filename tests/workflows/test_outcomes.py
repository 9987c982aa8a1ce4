"""Several classes and continuous targets, from a study and from Python."""

import json

import numpy as np
import pandas as pd
import pytest
from helpers.cli import run_cli
from helpers.studies import get_input_error_message, make_cohort_arrays, write_study
from sklearn.metrics import roc_auc_score

import torchfos
from torchfos.results.metrics import format_metrics
from torchfos.store.results import read_fit_result
from torchfos.store.run_directory import RunDirectory
from torchfos.workflows.check import parse_study
from torchfos.workflows.prepare import plan_study
from torchfos.workflows.status import describe_run

VALIDATION = {"repeats": 2, "permutations": 39, "bootstraps": 5}
UNTESTED = {"repeats": 1, "permutations": 0, "bootstraps": 0}
CLASSES = ["CN", "MCI", "AD"]


def make_arrays(subject_count=30, *, has_shape=False):
    """Thickness falls with age near one vertex, and with the stage of disease near another."""
    arrays = make_cohort_arrays(subject_count, vertex_count=80, effect=0)
    mesh, stages = arrays["vertices"][0], np.arange(subject_count) % 3
    ages = np.random.default_rng(5).uniform(20, 80, subject_count).round(1)
    first, second = (np.exp(-np.square(mesh - mesh[i]).sum(1) / 100) for i in (10, 70))
    arrays["maps"]["thickness"] -= (
        np.outer(ages - 50, first) / 70 + np.outer(stages - 1, second) / 2
    )
    arrays["labels"] = np.array(CLASSES)[stages]
    arrays["covariates"] = {"age": ages, "sex": np.resize(["f", "m"], subject_count)}
    return arrays if has_shape else arrays | {"vertices": None, "template": mesh}


def build_cohort(arrays, **overrides):
    return torchfos.Cohort(**arrays | {"covariates": None} | overrides)


@pytest.fixture(scope="module")
def class_study(tmp_path_factory):
    label, directory = {"column": "group", "classes": CLASSES}, tmp_path_factory.mktemp("classes")
    arrays = make_arrays(18, has_shape=True)
    return write_study(directory, arrays, label=label, validation=VALIDATION)


@pytest.fixture(scope="module")
def class_model(class_study):
    return torchfos.fit(class_study)


@pytest.fixture(scope="module")
def target_study(tmp_path_factory):
    keys = {"label": None, "target": "age", "covariates": ["sex"], "validation": VALIDATION}
    path = write_study(tmp_path_factory.mktemp("target"), make_arrays(), **keys)
    assert run_cli("fit", path) == 0
    return path


def test_three_classes_are_fitted_stored_and_reported(class_study, class_model):
    run = class_study.parent / "run"
    metrics = json.loads((run / "metrics.json").read_text())
    assert metrics["classes"] == class_model.classes == CLASSES
    assert metrics["auc"] > 0.9
    assert metrics["p_value"] == 1 / 40
    assert np.sum(metrics["confusion_matrix"], 1) == pytest.approx([6, 6, 6])
    assert np.trace(metrics["confusion_matrix"]) / 18 == pytest.approx(metrics["accuracy"])
    assert [pair["classes"] for pair in metrics["pairs"]] == [
        CLASSES[:2],
        CLASSES[::2],
        CLASSES[1:],
    ]
    table = pd.read_csv(run / "subject_predictions.csv")
    assert table.filter(like="probability").sum(axis=1).tolist() == pytest.approx([1] * 18)
    blocks = read_fit_result(run / "findings.npz").blocks
    assert blocks["shape"].axes[1].endpoints.shape == (2, 80, 3)
    assert blocks["thickness"].class_differences[:, 70] == pytest.approx([-0.5, -1], abs=0.2)
    for name in ("direction_axis2", "direction_alone_axis1", "difference_class3"):
        assert (run / "directions" / f"thickness.{name}.shape.gii").exists()
    assert "After correction" in (run / "report.html").read_text()
    pairs = pd.read_csv(run / "tables" / "pairs.csv")
    assert pairs.p_value.tolist() == pytest.approx([pair["p_value"] for pair in metrics["pairs"]])


def test_report_names_the_classes_at_the_ends_of_an_axis(class_study, class_model):
    run = class_study.parent / "run"
    means = pd.read_csv(run / "tables" / "axes.csv", index_col="class")["axis1 (SD)"]
    # The three classes are equally spaced, which is ±√1.5 SD without noise.
    assert means[CLASSES].tolist() == pytest.approx([-1.2, 0, 1.2], abs=0.25)
    assert read_fit_result(run / "findings.npz").blocks["thickness"].pattern[0, 70] < 0
    assert "from CN towards AD" in (run / "figures" / "thickness.views.svg").read_text("utf-8")
    assert "<span>towards CN on axis 1</span>" in (run / "report.html").read_text("utf-8")


def test_status_reports_an_earlier_fit_only_if_another_is_planned(class_study, class_model):
    config, run = parse_study(class_study, "fit"), RunDirectory(class_study.parent / "run", "run")
    for purpose, expected in (("pca", "results: "), ("fit", "results of an earlier fit: ")):
        plan_study(config, purpose, run)
        assert list(describe_run(run.path))[-1].startswith(expected)


def test_saved_model_predicts_three_classes(class_study, class_model, tmp_path):
    class_model.save(tmp_path / "model")
    model, cohort = torchfos.load(tmp_path / "model"), torchfos.Cohort.from_study(class_study)
    probabilities = model.predict_proba(cohort.subset(range(3)))
    assert probabilities.argmax(1).tolist() == [0, 1, 2]
    assert model.directions(1)["thickness"] == pytest.approx(class_model.directions(1)["thickness"])
    assert not any(key.startswith("scores") for key in np.load(tmp_path / "model" / "model.npz"))
    assert (
        run_cli("predict", class_study.parent / "run", class_study, "--output", tmp_path / "a.csv")
        == 0
    )
    table = pd.read_csv(tmp_path / "a.csv")
    assert table.filter(like="probability").to_numpy()[:3] == pytest.approx(probabilities, abs=1e-3)


def test_target_is_fitted_beside_its_covariates(target_study, capsys):
    run = target_study.parent / "run"
    metrics = json.loads((run / "metrics.json").read_text())
    assert metrics["r2"] > 0.6 > 0.1 > metrics["covariates_alone"]["r2"]
    assert metrics["p_value"] == 1 / 40
    rows = pd.read_csv(run / "predictions.csv")
    assert (rows.predicted - rows.target).abs().mean() == pytest.approx(metrics["mae"])
    table = pd.read_csv(run / "subject_predictions.csv")
    assert table.residual.corr(table.target) < -0.1
    assert table.adjusted_residual.corr(table.target) == pytest.approx(0, abs=1e-6)
    assert table.adjusted_residual[::2].mean() == pytest.approx(0, abs=1e-4)  # One sex.
    assert f"MAE {metrics['mae']:.3g}" in (run / "report.html").read_text()
    assert run_cli("check", target_study) == 0
    assert "target: age (30 values" in capsys.readouterr().out


@pytest.mark.parametrize("kind", ["labels", "target"])
def test_sites_and_families_are_validated_and_reported(kind, tmp_path):
    """The third site has one class and one age, so it has no metrics."""
    arrays = make_arrays(36)
    sites = np.where(np.arange(36) < 18, "a", "b")
    sites[[30, 33]], arrays["covariates"]["age"][[30, 33]] = "c", 50
    outcome = {kind: arrays["labels"] if kind == "labels" else arrays["covariates"]["age"]}
    design = {
        "split": sites,
        "groups": np.arange(36) // 2,
        "covariates": {"sex": arrays["covariates"]["sex"]},
    }
    cohort = build_cohort(arrays, **{"labels": None} | outcome | design)
    model = torchfos.fit(cohort, validation=VALIDATION, output=tmp_path)
    assert model.metrics["p_value"] == 1 / 40
    metric = "auc" if kind == "labels" else "r2"
    assert (pd.read_csv(tmp_path / "tables" / "sites.csv")[metric] > 0.7).tolist() == [
        True,
        True,
        False,
    ]
    assert model.evaluate(cohort)[metric] == pytest.approx(model.metrics[metric])
    assert "<html" in model.plot().page


def test_trajectory_has_the_requested_prediction():
    arrays = make_arrays()
    cohort = build_cohort(arrays, labels=None, target=arrays["covariates"]["age"])
    model = torchfos.fit(cohort, validation=UNTESTED)
    maps = np.stack([model.trajectory(target=age)[1]["thickness"] for age in (40, 65)])
    assert model.classifier.compute_scores({"thickness": maps}).tolist() == pytest.approx([40, 65])
    assert "no probabilities" in get_input_error_message(model.predict_proba, cohort)


@pytest.mark.parametrize("leaves_sites_out", [False, True])
def test_adjusted_residuals_do_not_differ_between_sites_of_different_ages(leaves_sites_out):
    """Each site also has a scanner offset, and nobody's anatomy is older than its age."""
    rng, arrays = np.random.default_rng(0), make_arrays()

    def draw_cohort(count):
        sites = np.arange(count) % 3
        ages = 30 + 20 * sites + 7 * rng.normal(size=count)
        means = 3 - (ages + 7 * rng.normal(size=count)) / 100 + 0.1 * (sites == 1)
        return torchfos.Cohort(
            arrays["faces"],
            template=arrays["template"],
            maps={"thickness": means[:, None] + 0.05 * rng.normal(size=(count, 80))},
            target=ages,
            covariates={"site": sites},
            split=sites if leaves_sites_out else None,
        )

    model = torchfos.fit(draw_cohort(150), validation=UNTESTED)
    residuals = model.compute_adjusted_residuals(draw_cohort(300))
    assert residuals.reshape(-1, 3).mean(0) == pytest.approx([0, 0, 0], abs=2)


def test_scanner_offsets_give_no_partial_r2():
    rng, arrays, sites = np.random.default_rng(0), make_arrays(60), np.arange(60) % 4
    maps = {"thickness": 2.5 + 0.05 * sites[:, None] + 0.1 * rng.normal(size=(60, 80))}
    ages = 40 + 10 * sites + 5 * rng.normal(size=60)
    cohort = build_cohort(arrays, maps=maps, labels=None, target=ages, split=sites)
    metrics = torchfos.fit(cohort, validation=UNTESTED).metrics
    assert metrics["r2"] > 0.5 > 0.1 > metrics["partial_r2"]
    assert "within sites: partial R²" in format_metrics(metrics)


def test_missing_code_in_the_target_of_new_subjects_is_rejected(target_study):
    arrays = make_arrays()
    target = np.append(arrays["covariates"].pop("age")[:-1], -999)
    cohort = torchfos.Cohort(**arrays | {"labels": None, "target": target})
    model = torchfos.load(target_study.parent / "run")
    assert "s29: 'target' is -999" in get_input_error_message(model.predict, cohort)


def test_numeric_classes_are_pooled_and_other_labels_are_counted(caplog):
    arrays = make_arrays()
    cohort = build_cohort(arrays, labels=[0, 1, 2] * 9 + [0, 11, 11])
    model = torchfos.fit(cohort, positive=[1, 2], negative=0, validation=UNTESTED)
    assert "in no class, and so omitted: 11 (2)" in caplog.text
    assert model.predict(cohort.subset([0, 2])).tolist() == model.classes == [0, "1+2"]


def test_evaluate_uses_the_out_of_fold_scores_of_the_given_subjects(tmp_path):
    arrays = make_arrays(40)
    cohort = build_cohort(arrays, labels=np.arange(40) % 2)
    model = torchfos.fit(cohort, validation=UNTESTED, output=tmp_path)
    assert model.evaluate(cohort)["auc"] == pytest.approx(model.metrics["auc"])
    table = pd.read_csv(tmp_path / "predictions.csv")
    folds = [
        rows for _, rows in table[table.id < "s24"].groupby("fold") if rows.label.nunique() > 1
    ]
    expected = np.mean([roc_auc_score(rows.label, rows.score) for rows in folds])
    metrics = torchfos.load(tmp_path).evaluate(cohort.subset(range(24)))
    assert (metrics["auc"], metrics["fitted"]) == (pytest.approx(expected), 24)
    assert metrics["auc"] != pytest.approx(model.metrics["auc"])


def test_pooled_classes_come_from_a_study(tmp_path):
    label = {"column": "group", "positive": ["MCI", "AD"], "negative": "CN"}
    model = torchfos.fit(write_study(tmp_path, make_arrays(), label=label, validation=UNTESTED))
    assert (model.classes, model.metrics["class_counts"]) == (["CN", "MCI+AD"], [10, 20])


@pytest.mark.parametrize(
    ("columns", "keys", "cause"),
    [
        ({"target": ["old"] * 30}, {}, "is not a number for s00 ('old')"),
        ({"target": [3.5] * 30}, {}, "is 3.5 for all subjects"),
        ({"target": [0, 1] * 15}, {}, "which are two classes"),
        ({"target": [1, 2, 3] + [None] * 27}, {}, "3 subjects have a target"),
        ({"target": [*range(50, 79), -999]}, {}, "code for a missing value"),
        ({"target": range(30), "covariates": {"x": np.arange(30) / 7}}, {}, "determine the target"),
        ({"target": range(30)}, {"model": {"sensitivity": 0.9}}, "needs exactly two classes"),
        ({"labels": ["a", "b"] * 14 + ["c"] * 2}, {}, "the class 'c' has 2 subjects"),
        (
            {"labels": CLASSES * 10, "covariates": {"x": ["u", "u", "v"] * 10}},
            {},
            "one of its classes",
        ),
        ({"labels": CLASSES * 10}, {"model": {"kind": "fqda"}}, "needs exactly two classes"),
    ],
)
def test_invalid_outcome_is_rejected(columns, keys, cause):
    def fit_cohort():
        torchfos.fit(build_cohort(make_arrays(), **{"labels": None} | columns), **keys)

    assert cause in get_input_error_message(fit_cohort)


def test_text_target_of_a_study_is_rejected(tmp_path):
    path = write_study(tmp_path, make_arrays(9), label=None, target="group")
    assert "give classes as `label`" in get_input_error_message(torchfos.fit, path)
