"""Covariates, outcomes and data errors in study files, and the report that results."""

import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers.divas_cases import simulate_nuisance_blocks

from torchfos import InputError, run_divas
from torchfos.config.divas import DivasConfig
from torchfos.config.loader import load_config
from torchfos.report import figures
from torchfos.report.divas.directions import plot_combined_matrix
from torchfos.report.divas.narrative import describe_findings
from torchfos.store.divas import read_divas_result
from torchfos.workflows.divas import run
from torchfos.workflows.divas.loading import load_study_data
from torchfos.workflows.report import regenerate_report


@pytest.fixture
def run_without_report(monkeypatch):
    """A function that runs a study without rendering, and returns its stored result."""
    monkeypatch.setattr(run, "write_divas_report", lambda directory, result: None)

    def run_study(study):
        run_divas(study)
        return read_divas_result(study["output"])

    return run_study


def write_study(directory, blocks, columns=None, **keys):
    for name, values in (blocks | ({"subjects": columns} if columns else {})).items():
        pd.DataFrame(values).rename("s{}".format).to_csv(
            directory / f"{name}.csv", index_label="id"
        )
    study = {"blocks": {name: directory / f"{name}.csv" for name in blocks}}
    study |= {"subjects": directory / "subjects.csv"} if columns else {}
    return study | {"output": directory / "run", "bootstraps": 20, "permutations": 19} | keys


def write_matrices(directory, name, edges):
    for row, values in enumerate(edges):
        matrix = np.zeros((6, 6))
        matrix[np.triu_indices(6, 1)] = values
        np.save(directory / f"s{row}.{name}.npy", matrix + matrix.T)


def test_coded_site_is_removed_and_invalid_subjects_are_dropped(tmp_path, run_without_report):
    blocks, covariates = simulate_nuisance_blocks("site", 0, shared_rank=1)
    blocks["B"][:6, 2:], blocks["B"][6:18, :27], blocks["A"][100:112] = np.nan, np.nan, -999
    sites = covariates["site"].astype(float)
    sites[119] = np.nan
    result = run_without_report(write_study(tmp_path, blocks, {"site": sites}, covariates="site"))
    assert result.fit.ranks.set_index("blocks")["rank"]["A+B"] == 1
    assert result.dropped.groupby("reason")["name"].apply(list).to_dict() == {
        "every value is -999": [f"s{row}" for row in range(100, 112)],
        "has no site": ["s119"],
        "lacks over 50% of the traits": [f"s{row}" for row in range(6)],
    }


def test_freesurfer_tables_do_not_share_head_size(tmp_path, run_without_report):
    rng = np.random.default_rng(0)
    score, etiv = rng.normal(size=(500, 1)), rng.normal(1.5e6, 1.5e5, (500, 1))
    volumes = np.hstack([0.75 * etiv + rng.normal(0, 4e4, (500, 1)), etiv])
    blocks = {x: np.hstack([rng.normal(2.5 + 0.1 * score, 0.1, (500, 34)), volumes]) for x in "LR"}
    result = run_without_report(write_study(tmp_path, blocks))
    assert result.fit.ranks.set_index("blocks")["rank"]["L+R"] == 1
    assert list(result.dropped["reason"]) == ["also in L"] * 2
    assert abs(np.corrcoef(result.fit.scores["L+R:1"], score.T)[0, 1]) > 0.95


@pytest.mark.parametrize(
    ("correlation", "expected"),
    [(0.9, "A and B are correlated (canonical correlation 0."), (0, "The closest are A and B (")],
)
def test_findings_without_shared_direction(tmp_path, run_without_report, correlation, expected):
    rng = np.random.default_rng(0)
    scores = rng.multivariate_normal([0, 0], [[1, correlation], [correlation, 1]], 80).T
    blocks = {
        name: np.outer(score, rng.normal(size=100)) + rng.normal(size=(80, 100))
        for name, score in zip("AB", scores, strict=True)
    }
    findings = describe_findings(run_without_report(write_study(tmp_path, blocks)))
    assert findings[-1].startswith(expected)
    assert ("No blocks share any direction." in findings) == (not correlation)


def test_reversed_traits_are_negated(tmp_path):
    values = np.random.default_rng(0).normal(size=(12, 2))
    study = write_study(tmp_path, {"A": dict(zip("xy", values.T, strict=True))})
    study["blocks"]["A"] = {"table": tmp_path / "A.csv", "reverse": "y"}
    block = load_study_data(load_config(study, DivasConfig)).discovery.blocks["A"]
    assert list(block.traits["trait"]) == ["x", "y (reversed)"]
    assert np.allclose(block.values, values * [1, -1])


def test_runs_are_averaged_as_fisher_z(tmp_path):
    runs = np.random.default_rng(0).uniform(-0.95, 0.95, (2, 10, 15))
    write_matrices(tmp_path, "run1", runs[0])
    write_matrices(tmp_path, "run2", runs[1, :9])
    config = load_config(
        {"blocks": {"F": tmp_path / "{id}.run{run}.npy"}, "output": "x"}, DivasConfig
    )
    expected = np.vstack([np.tanh(np.arctanh(runs[:, :9]).mean(0)), runs[0, 9]])
    assert np.allclose(load_study_data(config).discovery.blocks["F"].values, expected)
    write_matrices(tmp_path, "run3", 5 * runs[0, :1])
    with pytest.raises(InputError, match=r"s0\.run3\.npy.*fisher_z: false"):
        load_study_data(config)


def test_combined_matrix_has_one_block_per_triangle(tmp_path, run_without_report):
    rng = np.random.default_rng(0)
    score = rng.normal(size=(40, 1))
    for name in "FS":
        write_matrices(
            tmp_path, name, score * rng.normal(size=15) + 0.3 * rng.normal(size=(40, 15))
        )
    study = write_study(tmp_path, {})
    study["blocks"] = {name: tmp_path / f"{{id}}.{name}.npy" for name in "FS"}
    result = run_without_report(study)
    image = plot_combined_matrix(result, "F+S:1").axes[0].images[0].get_array()
    for name, matrix in (("F", image), ("S", image.T)):
        loadings = result.fit.loadings[name]["F+S:1"]
        assert np.allclose(matrix[np.triu_indices(6, 1)], loadings / abs(loadings).max())


def test_breast_cancer_subtypes_are_reported(shared_data, tmp_path, run_without_report):
    directory = shared_data / "multiblock" / "breast_tcga"
    blocks = {name: directory / f"{name}.csv" for name in ("mirna", "mrna", "protein")}
    keys = {"blocks": blocks, "subjects": directory / "labels.csv", "color_by": "subtype"}
    result = run_without_report(write_study(tmp_path, {}) | keys)
    expected = "mirna+mrna+protein:1 is associated with subtype (η² = 0.8"
    assert expected in describe_findings(result)[-1]


def test_regenerated_report_is_identical_and_plots_associated_direction(tmp_path):
    rng = np.random.default_rng(0)
    scores = rng.normal(size=(60, 2))
    blocks = {"A": scores * [3, 1] @ rng.normal(size=(2, 8)) + 0.2 * rng.normal(size=(60, 8))}
    blocks["A"] = pd.DataFrame(blocks["A"], columns=["=x", "007", *"abcdef"])
    study = write_study(tmp_path, blocks, {"memory": scores[:, 1]}, outcomes="memory")
    run_divas(study)
    expected = (path := tmp_path / "run/report.html").read_text("utf-8")
    assert "The score A:2 is associated with memory (r = " in expected
    assert {"A_2.png", "outcomes.svg", "ranks.png"} <= {
        x.name for x in tmp_path.glob("run/figures/*")
    }
    for removed_path in (path, tmp_path / "A.csv"):
        removed_path.unlink()
    assert regenerate_report(tmp_path / "run").read_text("utf-8") == expected


def test_format_1_run_gets_report_of_its_content(tmp_path, monkeypatch):
    monkeypatch.setattr(figures, "encode_figure", lambda figure, file_format: b"")
    with zipfile.ZipFile(Path(__file__).with_name("format-1-divas.zip")) as archive:
        archive.extractall(tmp_path)
    report = regenerate_report(tmp_path).read_text("utf-8")
    assert "A and B share 1 direction (permuted subjects give at most 0)." in report
    assert "dropped 1 trait (constant): flat" in report
    assert "down-weighted" not in report


def test_continuous_covariate_and_confounded_outcome(tmp_path, run_without_report):
    blocks, covariates = simulate_nuisance_blocks("site", 0, shared_rank=1)
    sites = covariates["site"]
    columns = {
        "site": sites,
        "education": 8 + np.arange(120) % 9,
        "patient": 1 * (sites == sites[0]),
    }
    keys = {"covariates": ["site", "education"], "continuous": "education", "outcomes": "patient"}
    study = write_study(tmp_path, blocks, columns, **keys)
    sample = load_study_data(load_config(study, DivasConfig)).discovery
    assert sample.covariates["education"].dtype == float
    assert "patient could not be tested" in describe_findings(run_without_report(study))[-1]
