"""`compare`, from a cohort or a study to its table and files."""

import numpy as np
import pandas as pd
import pytest
from helpers.cli import run_cli
from helpers.meshes import sphere
from helpers.studies import FAST_VALIDATION, make_cohort_arrays, write_study

import torchfos
from torchfos import Cohort, InputError
from torchfos.evaluation import baselines

FAST_METHODS = ["FLDA", "ridge"]


@pytest.fixture(autouse=True)
def use_small_forests(monkeypatch):
    monkeypatch.setattr(baselines, "TREE_COUNT", 10)


def make_map_cohort(maps, **columns):
    return Cohort(template=sphere(maps.shape[1]), maps={"thickness": maps}, **columns)


def test_null_cohort_scores_at_chance_only_with_full_design():
    """Each person has four scans, and a site that correlates with the label shifts the maps."""
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(120), 4)
    labels, maps = (groups % 2 == 1), rng.normal(size=(120, 200))[groups]
    site = labels ^ (rng.random(120) < 0.2)[groups]
    maps += 2 * site[:, None]
    design = {"groups": groups, "covariates": {"site": site.astype(str)}}
    table = torchfos.compare(make_map_cohort(maps, labels=labels, **design), splits=3)
    assert list(table.method) == list(baselines.METHODS)
    assert ((table.auc_low < 0.5) & (table.auc_high > 0.5)).all()
    assert abs(table.auc - 0.5).max() < 0.15
    cohort = make_map_cohort(maps, labels=labels, groups=groups)
    assert torchfos.compare(cohort, splits=3, methods="FLDA").auc[0] > 0.7
    # Repeated scans are grouped by their data, even if `groups` is not given.
    cohort = make_map_cohort(maps, labels=labels, covariates=design["covariates"])
    assert abs(torchfos.compare(cohort, splits=3, methods="FLDA").auc[0] - 0.5) < 0.15


def test_comparison_coexists_with_fit(tmp_path, capsys):
    arrays, run_path = make_cohort_arrays(20, 60, effect=2), tmp_path / "run"
    study_path = write_study(tmp_path, arrays, validation=FAST_VALIDATION)
    assert run_cli("compare", study_path, "--splits", 1) == 0
    table = pd.read_csv(run_path / "comparison.csv")
    titles = ["maps", "maps + coordinates", "maps + spectrum", "maps + momenta"]
    assert list(table.representation) == np.repeat(titles, 8).tolist()
    assert table.auc.min() > 0.65
    assert table.auc.mean() > 0.9
    output = capsys.readouterr().out
    assert "AD against C" in output
    assert "maps + momenta" in output
    assert (run_path / "comparison.png").read_bytes().startswith(b"\x89PNG")

    def snapshot_other_files():
        return {
            path: (path.read_bytes(), path.parent != run_path and path.stat().st_mtime_ns)
            for path in run_path.rglob("[!.]*.*")
            if not path.name.startswith("comparison") and "archive" not in path.parts
        }

    torchfos.fit(study_path)
    assert pd.read_csv(run_path / "comparison.csv").equals(table)
    snapshot = snapshot_other_files()
    table = torchfos.compare(study_path, splits=2, methods=FAST_METHODS)
    assert snapshot_other_files() == snapshot
    split_table = pd.read_csv(run_path / "comparison_splits.csv")
    means = split_table.groupby(["representation", "method"], sort=False).auc.mean()
    np.testing.assert_allclose(means, table.auc)
    np.testing.assert_allclose(table.gain[1::2], np.diff(table.auc)[::2], atol=1e-12)


def test_shape_representations_detect_effect_in_random_poses(caplog):
    cohort = Cohort(**make_cohort_arrays(24, 60, effect=2) | {"maps": None})
    table = torchfos.compare(cohort, positive="AD", splits=2, methods=FAST_METHODS)
    assert list(table.representation[::2]) == ["coordinates", "spectrum", "momenta"]
    assert table.auc.min() > 0.8
    assert "have no maps, so the comparison omits: maps" in caplog.text


def test_three_classes_are_compared_pair_by_pair():
    """Two of the classes are equal, so the best mean AUC is (0.5 + 1 + 1) / 3."""
    labels = np.arange(90) % 3
    maps = np.random.default_rng(0).normal(size=(90, 40)) + 2 * (labels == 2)[:, None]
    table = torchfos.compare(make_map_cohort(maps, labels=labels), splits=2, methods=FAST_METHODS)
    assert table.auc.tolist() == pytest.approx([2.5 / 3] * 2, abs=0.06)


def test_regressors_reach_the_noise_level_of_a_target(tmp_path):
    rng = np.random.default_rng(0)
    signal, sex = rng.normal(size=160), np.arange(160) % 2
    maps = rng.normal(size=(160, 40)) + signal[:, None]
    target = 100 + 10 * signal + 20 * sex + rng.normal(0, 5, 160)
    cohort = make_map_cohort(maps, target=target, covariates={"sex": sex})
    table = torchfos.compare(cohort, splits=1, output=tmp_path)
    assert list(table.method) == [name for name in baselines.METHODS if name != "FQDA"]
    assert table.r2.between(0.75, 0.95).all()
    assert table.mae.between(3.5, 7).all()  # The noise gives 4, and the covariate alone 9.
    assert (tmp_path / "comparison.png").exists()


def test_map_explained_by_covariate_scores_at_chance():
    labels = np.arange(30) % 2 == 1
    age = np.random.default_rng(0).normal(size=30) + labels
    maps = np.outer(age + 10, np.arange(1, 41))
    maps[:, 0] = np.nan
    cohort = make_map_cohort(maps, labels=labels, covariates={"age": age})
    assert (torchfos.compare(cohort, splits=1).auc == 0.5).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"splits": 0}, "splits: must be an integer"),
        ({"methods": ["flda", "boosting"]}, "there is no boosting; choose from FLDA"),
        ({"representations": []}, "representations: none is given"),
        ({"representations": "spectrum"}, "no individual surfaces"),
    ],
)
def test_invalid_option_is_rejected(options, message):
    maps = np.random.default_rng(0).normal(size=(20, 30))
    with pytest.raises(InputError, match=message):
        torchfos.compare(make_map_cohort(maps, labels=np.arange(20) % 2), **options)


def test_saved_fqda_model_reproduces_scores(tmp_path):
    cohort = Cohort(**make_cohort_arrays(24, 60, effect=2))
    validation = {"repeats": 1, "permutations": 0, "bootstraps": 0}
    model = torchfos.fit(cohort, positive="AD", model={"kind": "fqda"}, validation=validation)
    assert {len(block.coef) for block in model.classifier.blocks.values()} == {2}
    model.save(tmp_path / "model")
    arrays = make_cohort_arrays(12, 60, seed=1, effect=2)
    loaded_model, new_cohort = torchfos.load(tmp_path / "model"), Cohort(**arrays)
    scores = model.decision_function(new_cohort)
    np.testing.assert_allclose(loaded_model.decision_function(new_cohort), scores, rtol=1e-6)
    assert (loaded_model.predict(new_cohort) == arrays["labels"]).mean() > 0.9
    study_path, output_path = write_study(tmp_path / "new", arrays), tmp_path / "scores.csv"
    assert run_cli("predict", tmp_path / "model", study_path, "--output", output_path) == 0
    np.testing.assert_allclose(pd.read_csv(output_path).score, scores, rtol=1e-4)
