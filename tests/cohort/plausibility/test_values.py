import numpy as np
import pandas as pd
import pytest
from helpers.meshes import sphere
from helpers.plausibility import find_causes

from torchfos import Cohort
from torchfos.cohort.plausibility.baselines import Baselines, estimate_baseline
from torchfos.cohort.plausibility.covariates import check_column

MESH = sphere(200)
X, Y, Z = MESH.vertices.numpy().T


def make_maps(subject_count=30, seed=0, mean=2.5):
    noise = np.random.default_rng(seed).normal(0, 0.1, (subject_count, 200))
    return mean + 0.3 * np.sin(3 * X + 2 * Y) + noise


def check_maps(maps):
    return find_causes(Cohort(template=MESH, maps={"thickness": maps}))


def test_baseline_describes_one_of_two_clusters():
    values = np.random.default_rng(0).normal(5, 2, 2000)
    assert estimate_baseline(values) == pytest.approx((5, 2), abs=0.4)
    center, spread = estimate_baseline(values + 1000 * (np.arange(2000) % 2))
    assert center % 1000 == pytest.approx(5, abs=0.4)
    assert spread < 5


@pytest.mark.parametrize(
    ("mean", "corrupt", "cause"),
    [
        (2.5, lambda values: 0 * values, "is 0 at 100%"),
        (2.5, lambda values: values * (X > 0), "is 0 at 50%"),
        (2.5, lambda values: values * (np.quantile(X, 0.15) < X), "is 0 at 15%"),
        (2.5, lambda values: -values, "negated"),
        (0, lambda values: -values, "negated"),
        (2.5, lambda values: 1000 * values, "another unit"),
        (0, lambda values: values / 10, "another unit"),
        (2.5, lambda values: np.where(np.arange(200) == 7, -9999, values), "from 0: 7)"),
        (2.5, lambda values: np.where(np.arange(200) == 7, -1, values), "is -1, which"),
        (2.5, lambda values: np.where(np.arange(200) == 7, 3e38, values), "3e+38|another unit"),
        (2.5, lambda values: np.random.default_rng(0).permutation(values), "vertex order"),
        (2.5, lambda values: values + 3, "times as far"),
    ],
)
def test_corrupt_map_is_named(mean, corrupt, cause):
    maps = make_maps(mean=mean)
    maps[4] = corrupt(maps[4])
    causes = check_maps(maps)
    assert list(causes) == ["4"]
    assert any(text in causes["4"] for text in cause.split("|"))


def test_swapped_or_rescaled_hemispheres_are_named_despite_the_medial_wall():
    rng = np.random.default_rng(0)
    maps = rng.normal(2.5, 0.4, 200) + rng.normal(0, 0.4, (30, 200))
    maps[:, 20:28] = maps[:, 160:168] = 0
    maps[4], maps[5, :100] = np.roll(maps[4], 100), maps[5, :100] / 1000
    assert list(check_maps(maps)) == ["4", "5"]


def test_half_of_cohort_in_another_unit_is_rejected():
    maps = make_maps()
    maps[::2] *= 10
    assert len(check_maps(maps)) == 15


def test_maps_without_correspondence_are_checked():
    surfaces = [sphere(count) for count in range(100, 106)]
    maps = [make_maps(1, seed)[0, : 100 + seed] for seed in range(6)]
    maps[1], maps[2][5] = maps[1] * 1000, -999
    causes = find_causes(Cohort(surfaces=surfaces, maps={"a": maps}), reflect=True)
    assert list(causes) == ["1", "2"]


@pytest.mark.parametrize("subject_count", [6, 20, 150])
def test_effects_sites_and_sparse_maps_are_plausible(subject_count):
    rng, is_rare = np.random.default_rng(1), np.arange(subject_count)[:, None] < 3
    for seed in range(5):
        noise = rng.normal(0, 0.1, (subject_count, 200))
        for maps in (
            make_maps(subject_count, seed) + 2 * is_rare,
            make_maps(subject_count, seed) - 1.5 * is_rare * (Z > 0.5),
            noise * (1 + 2 * is_rare),
            noise + rng.normal(size=(subject_count, 1)),
            noise + np.where(is_rare, 1, -1) * (Z > 0.5),
            (noise > 0.15) * ~is_rare,
        ):
            assert check_maps(maps) == {}


@pytest.mark.parametrize("value", [-9999, -1, 0, 999, 9999, 71_000, 0.07])
def test_implausible_covariate_is_named(value):
    ages = np.random.default_rng(0).normal(70, 8, 30).round(1)
    ages[3] = value
    cohort = Cohort(template=MESH, maps={"a": make_maps()}, covariates={"age": ages})
    assert {key: text[:8] for key, text in find_causes(cohort).items()} == {"3": "'age' is"}


@pytest.mark.parametrize(
    "values",
    [
        [60, 65, 70, 72, 77, 81, 85, 88, 90, 99],
        [-1, 0, 0, 1, 1, 2, 2, 3, 4, 5],
        [-1, 1] * 5,
        [0] * 5 + [100, 110, 120, 130, 140, 150],
        [0.1, 0.3, 0.5, 1, 2, 2.5, 4, 9, 30, 250],
    ],
)
def test_ordinary_covariates_are_plausible(values):
    assert check_column("a", np.array(values, float), Baselines()) == {}


@pytest.mark.parametrize("minimum", [-np.inf, 0])
def test_columns_with_half_of_the_values_at_or_below_zero_are_plausible(minimum):
    for values in np.random.default_rng(0).normal(size=(200, 50)).clip(minimum):
        assert check_column("a", values, Baselines()) == {}


@pytest.mark.parametrize("value", [-5555, 1e20])
def test_unlisted_code_among_z_scores_is_named(value):
    values = np.random.default_rng(0).normal(size=30)
    values[3] = value
    assert list(check_column("a", values, Baselines())) == [3]


@pytest.mark.parametrize("scale", [1, 9])
def test_raw_covariate_is_rejected_by_a_model_of_centered_values(scale):
    values, baselines = np.random.default_rng(0).normal(0, scale, 60), Baselines()
    assert check_column("age", values, baselines) == {}
    causes = check_column("age", np.array([3.5 * scale, 70, -3.5 * scale]), baselines)
    assert list(causes) == [1]
    assert "far outside the values of the fit" in causes[1]


def test_real_maps_and_covariates_are_plausible(shared_data):
    data = np.load(shared_data / "cohorts/thalamus.npz")
    maps = {name: data[name] for name in ("maps", "curvature")}
    assert find_causes(Cohort(data["faces"], template=data["template"], maps=maps)) == {}
    for filename in ("aging.csv", "running.csv", "hearts/subjects.csv"):
        table = pd.read_csv(shared_data / "cohorts" / filename).select_dtypes("number")
        for name, column in table.items():
            assert check_column(name, column.dropna().to_numpy(float), Baselines()) == {}
