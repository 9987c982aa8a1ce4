import json
import re
import shutil

import nibabel
import numpy as np
import pandas as pd
import pytest
import pyvista
from helpers.cli import run_cli
from helpers.meshes import sphere
from helpers.studies import FAST_VALIDATION, make_cohort_arrays
from scipy.stats import ttest_ind

import torchfos
from torchfos import Cohort, InputError
from torchfos.results.metrics import format_metrics
from torchfos.store.results import read_fit_result
from torchfos.workflows import report
from torchfos.workflows.demo import write_demo

VALIDATION_SETTINGS = FAST_VALIDATION | {"permutations": 199}
UNIT_VERTICES = sphere(150).vertices.numpy()
REGIONS = np.where(
    UNIT_VERTICES[:, 0] > 0.7, "bulge", np.where(UNIT_VERTICES[:, 1] > 0.7, "patch", "rest")
)


def read_report_text(run_directory):
    """Return the visible text of `report.html`."""
    page = re.sub(r"(?s)<(script|style).*?</\1>", "", (run_directory / "report.html").read_text())
    return " ".join(re.sub("<[^>]*>", "", re.sub("</t[dh]>", " ", page)).split())


def read_exported_field(run_directory, name):
    return np.array(nibabel.load(run_directory / "directions" / f"{name}.gii").agg_data()).T


def fit_map_cohort(run_directory, effect=1.0, cohort=None, **settings):
    cohort_arrays = (
        make_cohort_arrays(effect=effect)
        | {"vertices": None, "template": 10 * UNIT_VERTICES}
        | (cohort or {})
    )
    settings = {"validation": VALIDATION_SETTINGS} | settings
    return torchfos.fit(Cohort(**cohort_arrays), positive="AD", output=run_directory, **settings)


@pytest.fixture(scope="module")
def cohort_arrays():
    cohort_arrays = make_cohort_arrays()
    # Inconsistent winding: most faces point inward, and some outward.
    cohort_arrays["faces"] = np.vstack(
        [cohort_arrays["faces"][:50], cohort_arrays["faces"][50:, ::-1]]
    )
    return cohort_arrays | {"atlas": REGIONS, "mask": UNIT_VERTICES[:, 2] < 0.8}


@pytest.fixture(scope="module")
def run_directory(cohort_arrays, tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("results") / "run"
    torchfos.fit(
        Cohort(**cohort_arrays), positive="AD", output=run_directory, validation=VALIDATION_SETTINGS
    )
    return run_directory


def test_metrics_include_single_block_models(run_directory):
    metrics = json.loads((run_directory / "metrics.json").read_text())
    assert metrics["p_value"] == 1 / 200
    assert metrics["covariates_alone"] is None
    for block_metrics in metrics["alone"].values():
        assert block_metrics["auc_interval"][0] > 0.5
        assert block_metrics["auc_interval"][0] < block_metrics["auc"]
    assert metrics["size_alone"]["auc"] < metrics["auc"]


def test_exported_maps_match_two_sample_t_test(cohort_arrays, run_directory):
    values, is_patient, mask = (
        cohort_arrays["maps"]["thickness"],
        cohort_arrays["labels"] == "AD",
        cohort_arrays["mask"],
    )
    expected = ttest_ind(values[is_patient], values[~is_patient]).statistic
    assert np.allclose(
        read_exported_field(run_directory, "thickness.statistic.shape")[mask],
        expected[mask],
        atol=1e-3,
    )
    difference = values[is_patient].mean(0) - values[~is_patient].mean(0)
    assert np.allclose(
        read_exported_field(run_directory, "thickness.difference.shape")[mask],
        difference[mask],
        atol=1e-5,
    )


def test_p_value_files_locate_planted_patch(cohort_arrays, run_directory):
    p_values, mask = (
        read_exported_field(run_directory, "thickness.p_value.shape"),
        cohort_arrays["mask"],
    )
    assert (p_values[UNIT_VERTICES[:, 1] > 0.93] < 0.05).all()
    assert (p_values[mask & (UNIT_VERTICES[:, 1] < 0)] > 0.05).all()
    assert np.isnan(p_values[~mask]).all()
    mesh = pyvista.read(run_directory / "directions" / "mean.vtp")
    assert np.array_equal(mesh["thickness p_value"], p_values, equal_nan=True)
    assert mesh["shape pattern"].shape == (150, 3)


def test_bulge_is_outward_despite_inconsistent_winding(run_directory):
    bulge_mask = UNIT_VERTICES[:, 0] > 0.93
    assert (read_exported_field(run_directory, "shape.p_value.shape")[bulge_mask] < 0.05).all()
    # Least-squares alignment would make most other vertices significant too.
    assert (
        read_exported_field(run_directory, "shape.p_value.shape")[UNIT_VERTICES[:, 0] < 0] < 0.05
    ).mean() < 0.05
    for name in ("difference", "pattern", "direction"):
        assert (
            read_exported_field(run_directory, f"shape.{name}_outward.shape")[bulge_mask] > 0.2
        ).all()
    assert (
        read_exported_field(run_directory, "shape.pattern_stability.shape")[bulge_mask] == 1
    ).all()


def test_region_table_locates_planted_effects(cohort_arrays, run_directory):
    table = pd.read_csv(run_directory / "regions.csv").set_index(["block", "region"])
    patch, region_mask = table.loc["thickness", "patch"], REGIONS == "patch"
    assert patch.vertices == region_mask.sum()
    mean = read_exported_field(run_directory, "thickness.difference.shape")[region_mask].mean()
    assert patch.difference == pytest.approx(mean, rel=0.1)
    assert table.loc["thickness"].significant.idxmax() == "patch"
    assert table.loc["shape"].difference.idxmax() == "bulge"
    assert table.loc["thickness"].vertices.sum() == cohort_arrays["mask"].sum()


def test_report_summarizes_planted_effects(run_directory):
    text = read_report_text(run_directory)
    metrics = json.loads((run_directory / "metrics.json").read_text())
    statistic = format_metrics(metrics).partition(";")[0]
    assert re.fullmatch(r"AUC \S+ \(95% CI \S+ to \S+\), permutation p = 0.005", statistic)
    assert f"{statistic} The model discriminates AD from C" in text
    assert "In the AD group, it is lower, by 0." in text
    assert re.search(r"In the AD group, \S+( of that area)? is further outward, by \S+ mm", text)
    assert (
        "the Procrustes mean. It was estimated, without labels, from the 24 surfaces that" in text
    )
    assert (
        f"thickness entered as a function on {(UNIT_VERTICES[:, 2] < 0.8).sum()} vertices" in text
    )
    assert "No unit is known for thickness" in text
    assert "vertex to vertex" in text
    assert "closest point" not in text
    assert "Most affected regions: patch" in text


def test_cluster_table_has_peak_of_exported_statistic(run_directory):
    statistic = read_exported_field(run_directory, "thickness.statistic.shape")
    clusters = pd.read_csv(run_directory / "tables" / "clusters_thickness.csv")
    assert clusters.peak_vertex[0] == (peak := np.nanargmax(np.abs(statistic)))
    assert f"at vertex {peak}, in region patch" in read_report_text(run_directory)


def test_tuning_table_starts_with_final_penalties(run_directory):
    penalties = json.loads((run_directory / "metrics.json").read_text())["penalties"]
    table = pd.read_csv(run_directory / "tables" / "tuning.csv")
    assert table.selected.tolist() == [True] + [False] * (len(table) - 1)
    for name, (penalty,) in penalties.items():
        assert table[f"penalty_{name}"][0] == pytest.approx(penalty)


def test_report_names_worst_registration(run_directory):
    table = pd.read_csv(run_directory / "registration.csv")
    worst = table.loc[table.distance.idxmax()]
    registration = read_fit_result(run_directory / "findings.npz").registration
    rms_distance = np.sqrt(np.mean(registration.residual_distances[0] ** 2))
    assert f"Status {worst.id}" in read_report_text(run_directory)
    assert registration.residual_ids[0] == worst.id
    assert rms_distance == pytest.approx(worst.distance, rel=0.05)


def test_figures_are_exported_in_both_formats(run_directory):
    stems = ("summary", "performance", "tuning", "shape.views", "thickness.views")
    figures = {f"{stem}.{extension}" for stem in stems for extension in ("png", "svg")}
    assert {path.name for path in (run_directory / "figures").iterdir()} == figures


def test_report_command_reproduces_page_from_stored_result(run_directory, tmp_path):
    for name in ("torchfos.json", "findings.npz"):
        shutil.copy(run_directory / name, tmp_path)
    assert run_cli("report", tmp_path) == 0
    assert (tmp_path / "report.html").read_bytes() == (run_directory / "report.html").read_bytes()


def test_report_command_requires_stored_result(run_directory, tmp_path):
    shutil.copy(run_directory / "torchfos.json", tmp_path)
    with pytest.raises(InputError, match="run `torchfos fit`"):
        report.regenerate_report(tmp_path)


def test_saved_model_contains_no_subject_id(cohort_arrays, run_directory, tmp_path):
    torchfos.load(run_directory).save(tmp_path)
    content = b"".join(path.read_bytes() for path in tmp_path.iterdir())
    assert not [
        subject_id
        for subject_id in cohort_arrays["ids"]
        if subject_id.encode("utf-32-le") in content
    ]


def test_stored_model_matches_exported_endpoint(cohort_arrays, run_directory):
    model = torchfos.load(run_directory)
    mesh, exported_mesh = (
        model.to_pyvista(2, 2),
        pyvista.read(run_directory / "directions" / "positive.vtp"),
    )
    assert np.allclose(mesh.points, exported_mesh.points, atol=1e-4)
    assert np.allclose(mesh["shape direction"], exported_mesh["shape direction"], atol=1e-4)
    assert np.allclose(
        mesh["thickness"][cohort_arrays["mask"]], exported_mesh["thickness"][cohort_arrays["mask"]]
    )


def test_rendering_error_commits_results_without_stale_report(tmp_path, caplog):
    fit_map_cohort(tmp_path)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(report, "write_fit_report", lambda *_: 1 / 0)
        model = fit_map_cohort(tmp_path, effect=0)
    assert "ZeroDivisionError" in caplog.text
    assert torchfos.load(tmp_path).metrics["auc"] == model.metrics["auc"]
    assert not (tmp_path / "report.html").exists()
    report.regenerate_report(tmp_path)
    text = read_report_text(tmp_path)
    assert "no significant evidence that the model discriminates AD from C by thickness" in text
    assert "does not prove the groups alike" in text
    assert "are not drawn" in text
    assert "Discriminant weights" not in (tmp_path / "report.html").read_text()
    assert "Discriminant weights" not in (tmp_path / "figures/thickness.views.svg").read_text()
    assert not (tmp_path / "figures" / "summary.png").exists()


def test_fqda_with_fixed_split_exports_pattern_per_class(tmp_path):
    split = ["train"] * 16 + ["test"] * 8
    fit_map_cohort(
        tmp_path, cohort={"split": split}, model={"kind": "fqda"}, validation=FAST_VALIDATION
    )
    text = read_report_text(tmp_path)
    assert "tested on 8 other subjects" in text
    assert "only 4 subjects in the test set" in text
    # With 19 permutations no p is below 0.05, which must not be reported as a null result.
    assert "With 19 permutations no p can be significant" in text
    assert "The model discriminates AD from C" in text
    assert "Vertices were not tested" in text
    for class_name in ("negative", "positive"):
        assert (
            read_exported_field(tmp_path, f"thickness.pattern_{class_name}.shape")[
                UNIT_VERTICES[:, 1].argmax()
            ]
            < -0.1
        )


def test_multisite_report_renders_without_resampling(tmp_path):
    sites = ["a"] * 10 + ["b"] * 13 + ["c"]
    age = np.resize([60.0, 68.0], 24) + np.random.default_rng(0).normal(0, 3, 24)
    cohort = {"split": sites, "covariates": {"age": age}, "atlas": REGIONS}
    fit_map_cohort(tmp_path, cohort=cohort, validation={"permutations": 0, "bootstraps": 0})
    text = read_report_text(tmp_path)
    assert "no permutation test" in text
    assert "The groups also differ in the covariates (age)" in text
    site = pd.read_csv(tmp_path / "tables" / "sites.csv").iloc[2]
    assert (site.site, site.positives, site.negatives, np.isnan(site.auc)) == ("c", 1, 0, True)
    demographics = pd.read_csv(tmp_path / "tables" / "demographics.csv")
    patients = age[make_cohort_arrays()["labels"] == "AD"]
    assert demographics.summary_AD.tolist() == [
        "12",
        f"{patients.mean():.1f} ({patients.std(ddof=1):.1f})",
    ]
    assert not list(tmp_path.glob("directions/*p_value*"))
    assert pd.read_csv(tmp_path / "regions.csv").p_value.isna().all()


def test_report_explains_failed_registration(tmp_path):
    cohort_arrays = make_cohort_arrays(subject_count=12)
    cohort_arrays["vertices"][5] += np.random.default_rng(0).normal(0, 0.6, (150, 3))
    torchfos.fit(
        Cohort(**cohort_arrays, template=cohort_arrays["vertices"][0]),
        positive="AD",
        output=tmp_path,
        kernel={"widths": [10]},
        registration={"max_iterations": 30, "on_failure": "exclude"},
        validation={"repeats": 1, "permutations": 0, "bootstraps": 0},
    )
    text = read_report_text(tmp_path)
    assert "Excluded for a failed registration: 1 scan" in text
    assert re.search(r"Status s05[\d. ]+excluded: not converged", text)


def test_report_of_repeat_scans_collapses_noise_map(tmp_path):
    noise = np.random.default_rng(0).normal(size=(24, 150))
    cohort = {"ids": [f"s{row % 20}" for row in range(24)]}
    cohort["maps"] = {"noise": noise} | make_cohort_arrays()["maps"]
    fit_map_cohort(tmp_path, cohort=cohort)
    text = read_report_text(tmp_path)
    assert re.search(r"24 scans \(AD: 12; \w+: 12\) of 20 subjects", text)
    assert "mainly by thickness" in text
    assert re.search("Results for thickness.*Results for noise.*Maps without evidence", text)


def test_corrected_p_values_locate_demo_patch(tmp_path):
    demo = Cohort.from_study(write_demo(tmp_path))
    attributes = {
        key: getattr(demo, key) for key in ("maps", "labels", "mask", "covariates", "parts")
    }
    cohort = Cohort(demo.faces, template=demo.vertices[0], **attributes)
    torchfos.fit(
        cohort, positive="patient", output=tmp_path / "run", validation=VALIDATION_SETTINGS
    )
    thinning = -torchfos.read_map(tmp_path / "left.planted.func.gii", "thickness").numpy()
    is_significant = read_exported_field(tmp_path / "run", "left.thickness.p_value.shape") < 0.05
    assert is_significant[thinning > thinning.max() / 2].mean() > 0.9
    assert not is_significant[thinning < thinning.max() / 100].any()
    assert "all on the left" in read_report_text(tmp_path / "run")
