"""Runs that earlier versions stored open whole."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import stored_runs
from helpers.cli import run_cli

import torchfos
from torchfos.store.run_directory import FORMAT_VERSION

for_each_format = pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))


@pytest.fixture
def version():
    return 1


@pytest.fixture
def directory(tmp_path, version):
    shutil.unpack_archive(Path(__file__).with_name(f"format-{version}.zip"), tmp_path)
    return tmp_path


def list_key_paths(value, prefix=""):
    """Return the paths of all keys in nested JSON objects."""
    if isinstance(value, list):
        return {prefix}.union(*(list_key_paths(item, f"{prefix}[]") for item in value))
    if not isinstance(value, dict):
        return {prefix}
    return {path for key, item in value.items() for path in list_key_paths(item, f"{prefix}/{key}")}


def read_schema(run_directory):
    """Return every array name and dtype, JSON key and CSV column that a run stores."""
    schema = set()
    for path in run_directory.rglob("*"):
        name = path.relative_to(run_directory).as_posix()
        if path.suffix == ".npz":
            for key, array in np.load(path).items():
                schema.add(f"{name}:{key}:{array.dtype.kind}{array.ndim}")
                if key == "about":
                    schema |= list_key_paths(json.loads(array.item()), name)
        elif path.suffix == ".json":
            schema |= list_key_paths(json.loads(path.read_bytes()), name)
        elif path.suffix == ".csv":
            schema |= {f"{name}:{column}" for column in pd.read_csv(path)}
    return schema


def read_table_rows(path):
    """Return the text of each cell of each table row of an HTML page."""
    return [
        [re.sub("<.*?>", "", cell).strip() for cell in re.findall("<t[dh].*?</t[dh]>", row, re.S)]
        for row in re.findall("<tr.*?</tr>", path.read_text("utf-8"), re.S)
    ]


@for_each_format
@pytest.mark.parametrize("term", stored_runs.CASES)
def test_stored_model_reproduces_scores(directory, term):
    scores = torchfos.load(directory / term).decision_function(stored_runs.load_cohort(directory))
    expected = np.load(directory / f"{term}.npy")
    assert scores == pytest.approx(expected, abs=0.05 * expected.std())


def test_stored_model_explains_scores(directory):
    cohort = stored_runs.load_cohort(directory).subset(slice(2))
    explanation = torchfos.load(directory / "landmarks").explain(cohort)
    vertex_sums = sum(parts.sum(1) for parts in explanation.vertices.values())
    total = explanation.intercept + explanation.covariates["age"] + vertex_sums
    expected = np.load(directory / "landmarks.npy")
    assert total == pytest.approx(explanation.scores, abs=1e-9)
    assert total == pytest.approx(expected[:2], abs=0.05 * expected.std())
    assert np.isnan(explanation.atypicality_percentiles).all()


@for_each_format
@pytest.mark.parametrize("term", stored_runs.CASES)
def test_report_of_stored_run_shows_its_content(directory, term):
    assert run_cli("report", directory / term) == 0
    rows = read_table_rows(directory / term / "report.html")
    metrics = json.loads((directory / term / "metrics.json").read_bytes())
    (covariate_row,) = (row for row in rows if "(age)" in row[0])
    assert f"{metrics['covariates_alone']['auc']:.2f}" in covariate_row[1]
    registrations = pd.read_csv(directory / term / "registration.csv")
    worst = registrations.loc[registrations.distance.idxmax()]
    subject_row = next(row for row in rows if row[0] == worst.id)
    assert f"{worst.distance:.3g}" in subject_row
    figures = {path.name for path in (directory / term / "figures").glob("*.png")}
    assert {"performance.png", "shape.views.png", "thickness.views.png"} <= figures


@pytest.mark.parametrize("term", stored_runs.CASES)
def test_refit_of_stored_run_keeps_registrations_and_keys(directory, term, capsys):
    assert run_cli("status", directory / term) == 0
    assert "10 done" in capsys.readouterr().out
    registrations = directory / term / "registrations"
    mtimes = {path: path.stat().st_mtime_ns for path in registrations.iterdir()}
    schema = read_schema(directory / term)
    # With correspondence, the default widths differ from those that these runs stored.
    kernel = {"widths": torchfos.load(directory / term).space.kernel.widths}
    stored_runs.fit_run(directory, term, **{"kernel": kernel} if term == "landmarks" else {})
    assert {path: path.stat().st_mtime_ns for path in registrations.iterdir()} == mtimes
    assert schema - read_schema(directory / term) == set()
    assert json.loads((directory / term / "torchfos.json").read_text())["format"] == FORMAT_VERSION


def test_refit_with_other_widths_keeps_stored_files(directory):
    run = directory / "landmarks"
    paths = [run / "template.npz", *(run / "registrations").iterdir()]
    contents = [path.read_bytes() for path in paths]
    stored_widths = torchfos.load(run).space.kernel.widths
    assert stored_runs.fit_run(directory, "landmarks").space.kernel.widths[0] > stored_widths[0]
    assert [path.read_bytes() for path in paths] == contents


def test_predict_reads_files_as_the_stored_model_did(directory, monkeypatch):
    configs = []

    def record_config(config, purpose):
        configs.append(config)
        raise torchfos.InputError("stop before reading")

    monkeypatch.setattr("torchfos.workflows.predict.check_study", record_config)
    (study_path := directory / "new.yaml").write_text("subjects: a.csv\nfreesurfer: subjects\n")
    torchfos.load(directory / "landmarks").save(directory / "copy")
    assert run_cli("predict", directory / "copy", study_path) == 2
    assert (configs[0].convert_lps, configs[0].freesurfer.resampling) == (False, "barycentric")


def test_model_of_format_1_is_migrated(directory):
    model, cohort = torchfos.load(directory / "landmarks"), stored_runs.load_cohort(directory)
    probabilities = model.predict_proba(cohort)
    assert model.classes == [model.metrics["negative"], "AD"]
    assert np.diff(probabilities[model.decision_function(cohort).argsort(), 1]).min() >= 0
    assert (
        np.array(model.classes)[probabilities.argmax(1)].tolist() == model.predict(cohort).tolist()
    )
    model.save(directory / "copy")
    assert json.loads((directory / "copy" / "torchfos.json").read_text())["format"] == 2
    assert torchfos.load(directory / "copy").predict_proba(cohort) == pytest.approx(probabilities)


def test_migrated_calibration_has_the_training_frequencies(directory):
    model, labels = (
        torchfos.load(directory / "landmarks"),
        np.load(directory / "cohort.npz")["labels"],
    )
    expected = [np.mean(labels == label) for label in model.classes]
    assert model.classifier.calibration.class_frequencies == pytest.approx(expected)


@pytest.mark.parametrize("version", [2])
def test_fitted_intercepts_are_not_taken_for_class_frequencies(directory):
    assert torchfos.load(directory / "landmarks").classifier.calibration.class_frequencies is None


def test_newer_format_is_rejected_unmodified(directory):
    marker = directory / "landmarks" / "torchfos.json"
    marker.write_text(text := json.dumps({"format": FORMAT_VERSION + 1, "kind": "run"}))
    with pytest.raises(torchfos.InputError, match="by a newer torchfos"):
        torchfos.load(marker.parent)
    with pytest.raises(torchfos.InputError, match="Upgrade torchfos"):
        stored_runs.fit_run(directory, "landmarks")
    assert marker.read_text() == text
