import numpy as np
import pandas as pd
import pytest
import scipy.stats
from helpers.cli import run_cli
from helpers.studies import get_input_error_message, make_cohort_arrays, write_study
from helpers.vertex_maps import PATCH, SPHERE, UNIT, draw_noise

import torchfos
from torchfos.io.fsaverage import get_fsaverage5_path
from torchfos.mesh.geometry import compute_vertex_areas
from torchfos.results.study_summary import summarize_variables
from torchfos.stats.splines import build_curvature_terms, choose_knots
from torchfos.workflows import glm, publish

FAST_VALIDATION = {"repeats": 1, "permutations": 99, "bootstraps": 0}


def make_map_cohort(values, **arguments):
    return torchfos.Cohort(template=SPHERE, maps={"thickness": values}, **arguments)


def test_command_writes_maps_tables_and_report(tmp_path, capsys):
    arrays = make_cohort_arrays(16, 80, effect=2)
    arrays |= {"template": arrays["vertices"][0], "vertices": None}
    study = write_study(tmp_path, arrays, glm={"permutations": 99, "smoothing": 2})
    assert run_cli("glm", study) == 0
    directory = tmp_path / "run" / "glm"
    for key in ("statistic", "effect", "p_value", "q_value"):
        assert torchfos.read_map(directory / f"thickness.{key}.shape.gii").shape == (80,)
    clusters = pd.read_csv(directory / "clusters.csv").groupby("block").first()
    assert clusters.sign["thickness"] == "negative"
    assert clusters.peak_effect_high["thickness"] < 0
    assert {"mean_AD", "sd_AD", "q_value"} <= set(pd.read_csv(directory / "regions.csv"))
    assert "threshold-free cluster enhancement" in (directory / "report.html").read_text()
    assert "thickness: peak statistic" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"views": ["front"]}, "'front' is not one of"),
        ({"color_limits": {"depth": 1}}, "'depth' is not one of 'thickness'"),
        ({"views": ["+x"], "output": None}, "need an `output`"),
    ],
)
def test_figure_options_are_checked_before_registration(options, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(glm, "build_registered_cohort", lambda *_: pytest.fail("registered"))
    cohort = make_map_cohort(draw_noise(np.random.default_rng(0), 12), labels=np.arange(12) % 2)
    with pytest.raises(torchfos.InputError, match=expected):
        torchfos.fit_glm(cohort, **{"output": tmp_path} | options)


def test_demographics_count_people_and_name_the_target(tmp_path):
    rng, people = np.random.default_rng(0), np.arange(24) // 2
    ids = [f"sub-{row // 2}_ses-{row % 2}" for row in range(24)]
    ages = pd.Series(50.0 + people, name="age")
    cohort = make_map_cohort(draw_noise(rng, 24), ids=ids, target=ages)
    torchfos.fit_glm(cohort, permutations=0, output=tmp_path, units={"target": "years"})
    table = pd.read_csv(tmp_path / "glm" / "tables" / "demographics.csv")
    assert table.variable.tolist() == ["Subjects, n", "age (years), mean (SD)"]
    assert table.summary.tolist() == ["12", "55.5 (3.6)"]


def test_person_with_scans_in_both_classes_counts_in_each():
    ages, classes = pd.DataFrame({"age": [50.0, 52, 54, 60]}), np.array([0, 1, 1, 0])
    cells = summarize_variables(ages, classes, ["before", "after"], np.array(list("aaab")))
    assert [(cell.count, cell.mean) for cell in cells[3:]] == [(2, 55), (2, 55), (1, 52)]


def test_study_tests_any_column_of_its_table(tmp_path):
    rng, people, visits = np.random.default_rng(0), np.arange(24) // 2, np.arange(24) % 2
    doses, values = rng.uniform(size=12), 2.5 + 0.2 * draw_noise(rng, 24)
    arrays = {
        "template": SPHERE.vertices,
        "faces": SPHERE.faces,
        "maps": {"thickness": values},
        "ids": [f"sub-{row // 2}_ses-{row % 2}" for row in range(24)],
        "labels": people % 2,
        "covariates": {"dose": doses[people], "visit": visits},
    }
    study = write_study(tmp_path, arrays, label=None, output=None, time="visit")
    result = torchfos.fit_glm(study, test="dose:visit", permutations=0)
    expected = np.polyfit(doses, values[1::2] - values[::2], 1)[0]
    np.testing.assert_allclose(result.blocks["thickness_slope"].effect, expected, atol=1e-5)


def test_tables_describe_the_planted_region():
    labels, regions = np.arange(40) < 20, np.where(PATCH > 0.3, "target", "rest")
    values = 2.5 + 0.1 * draw_noise(np.random.default_rng(0), 40)
    values -= 0.4 * labels[:, None] * (regions == "target")
    cohort = make_map_cohort(values, labels=labels.astype(int), atlas=regions)
    result = torchfos.fit_glm(cohort, permutations=99, correction="max")
    areas = compute_vertex_areas(SPHERE).numpy()[regions == "target"]
    cluster, row = result.clusters.iloc[0], result.regions.set_index("region").loc["target"]
    assert (cluster.regions, cluster.area) == ("target (100%)", pytest.approx(areas.sum()))
    means = values[:, regions == "target"] @ areas / areas.sum()
    assert (row.mean_1, row.sd_0) == pytest.approx((means[:20].mean(), means[20:].std(ddof=1)))
    assert row.statistic == pytest.approx(scipy.stats.ttest_ind(means[:20], means[20:])[0], 1e-4)
    assert (result.regions.p_value < 0.05).tolist() == (result.regions.region == "target").tolist()


def test_unlisted_repeats_count_once_in_the_inference():
    values, labels = draw_noise(np.random.default_rng(0), 30), np.arange(30) < 15
    once = torchfos.fit_glm(make_map_cohort(values, labels=labels), permutations=0)
    values, labels = values.repeat(2, 0), labels.repeat(2)
    twice = torchfos.fit_glm(make_map_cohort(values, labels=labels), permutations=0)
    actual, expected = twice.blocks["thickness"], once.blocks["thickness"]
    np.testing.assert_allclose(actual.robust_statistic, expected.robust_statistic, atol=1e-4)
    ordinary = scipy.stats.ttest_ind(values[labels], values[~labels]).statistic
    np.testing.assert_allclose(actual.statistic, ordinary, atol=1e-4)


def test_subjects_without_label_are_omitted():
    values, labels = draw_noise(np.random.default_rng(0), 20), ["a", "b", "c", None] * 5
    result = torchfos.fit_glm(make_map_cohort(values, labels=labels), permutations=0)
    expected = scipy.stats.f_oneway(*(values[start::4] for start in range(3))).statistic
    np.testing.assert_allclose(result.blocks["thickness"].statistic, expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(
    ("term", "expected"),
    [
        ("Age", "did you mean 'age'"),
        ("np.log(age)", "has no column"),
        ("age:age", "neither a column"),
        ("age", "'age' is determined by 'months'"),
        (None, "name the column"),
    ],
)
def test_invalid_term_is_rejected(term, expected):
    age = np.linspace(20.5, 80, 20)
    values = draw_noise(np.random.default_rng(0), 20)
    cohort = make_map_cohort(values, covariates={"age": age, "months": 12 * age})
    assert expected in get_input_error_message(torchfos.fit_glm, cohort, test=term)


def test_fit_maps_exclude_site_offsets(tmp_path, monkeypatch):
    monkeypatch.setattr(publish, "commit_report", lambda run: None)
    rng, sites = np.random.default_rng(0), np.arange(90) % 3
    labels = rng.random(90) < 0.2 + 0.3 * sites
    values = 2.5 + 0.05 * draw_noise(rng, 90) - 0.15 * labels[:, None] * PATCH
    cohort = make_map_cohort(values + 0.15 * sites[:, None], labels=labels, split=sites)
    torchfos.fit(cohort, output=tmp_path, validation=FAST_VALIDATION)
    difference = torchfos.read_map(tmp_path / "directions" / "thickness.difference.shape.gii")
    np.testing.assert_allclose(difference, -0.15 * PATCH, atol=0.05)


def test_unchanged_region_stays_null_when_most_of_a_shape_shrinks():
    rng, labels = np.random.default_rng(0), np.arange(30) < 15
    depth = 1.5 * (UNIT[:, 0] > -0.3)
    radii = 20 + 0.2 * draw_noise(rng, 30) - labels[:, None] * depth
    vertices = radii[..., None] * UNIT * [1.3, 1, 0.8] + rng.normal(0, 0.1, (30, 160, 3))
    cohort = torchfos.Cohort(SPHERE.faces, vertices, labels=labels)
    result = torchfos.fit_glm(cohort, permutations=99)
    outward = result.blocks["shape"]
    assert (outward.p_value[depth > 0] < 0.05).all()
    assert abs(outward.effect[depth == 0].mean()) < 0.1  # Procrustes alone gives 0.28
    for name in ("shape", "shape_vector"):
        assert (result.blocks[name].p_value[depth == 0] < 0.05).mean() < 0.1
    area_effect = result.blocks["shape_area"].effect[UNIT[:, 0] > 0.2].mean()
    assert area_effect == pytest.approx(2 * np.log(18.5 / 20), abs=0.02)


def test_aging_statistics_match_published_peaks(shared_data):
    table = pd.read_csv(shared_data / "cohorts" / "aging.csv")
    thickness = np.load(shared_data / "cohorts" / "aging.npz")["thickness_um"][table.site == 1]
    white, pial = (
        torchfos.read_surface(get_fsaverage5_path(name, "left")) for name in ("white", "pial")
    )
    cohort = torchfos.Cohort(
        template=white.with_vertices((white.vertices + pial.vertices) / 2),
        maps={"thickness": thickness[:, :10242] / 1000},
        covariates=table.loc[table.site == 1, ["age", "sex"]],
    )
    result = torchfos.fit_glm(cohort, test="age", smoothing=10, permutations=0)
    assert np.nanmin(result.blocks["thickness"].statistic) == pytest.approx(-14.23, abs=1.5)


def test_time_tests_each_persons_mean_and_slope():
    rng, people = np.random.default_rng(0), np.r_[np.arange(24).repeat(3), 24]
    times, is_patient = np.r_[[0.0, 1.0, 4.0] * 24, 0] + people % 3, people % 2 == 1
    values = 5 * draw_noise(rng, 25)[people] + 0.2 * draw_noise(rng, len(people))
    values -= (times * is_patient)[:, None] * PATCH
    cohort = make_map_cohort(values, ids=people, labels=is_patient, time=times)
    scans = [people == person for person in range(25)]
    means = np.array([values[rows].mean(0) for rows in scans])
    slopes = np.array([np.polyfit(times[rows], values[rows], 1)[0] for rows in scans[:24]])
    blocks = torchfos.fit_glm(cohort, permutations=99).blocks
    mean_times = np.array([times[rows].mean() for rows in scans])
    curvature = build_curvature_terms(mean_times, choose_knots({"time": mean_times})["time"])
    design = np.c_[np.arange(25) % 2, np.ones(25), mean_times, curvature]
    expected = np.linalg.lstsq(design, means)[0][0]
    np.testing.assert_allclose(blocks["thickness"].effect, expected, atol=1e-3)
    expected = scipy.stats.ttest_ind(slopes[1::2], slopes[::2]).statistic
    np.testing.assert_allclose(blocks["thickness_slope"].statistic, expected, atol=1e-3)
    assert blocks["thickness_slope"].p_value[80] < 0.05 < blocks["thickness"].p_value.min()
    assert list(torchfos.fit_glm(cohort, test="label:time", permutations=0).blocks) == [
        "thickness_slope"
    ]
    change = torchfos.fit_glm(cohort, test="time", permutations=0).blocks["thickness_slope"]
    np.testing.assert_allclose(change.effect, slopes.mean(0), atol=1e-5)
