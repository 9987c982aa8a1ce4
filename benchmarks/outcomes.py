"""Error rates, real cohorts and cost of each kind of outcome: `python benchmarks/outcomes.py JOB`.

`null` counts p < 0.05 on cohorts without an effect. `planted` compares each interval with the final
model's metric on new subjects, and regresses their outcome on its calibrated prediction. In a
confounded cohort, a covariate drives both the outcome and the maps. `real` fits age and three
classes of ventricles. `cost` times five classes against two.
"""

import argparse
import itertools
import tempfile
import time

import numpy as np
import pandas as pd
from cortex_data import DATA
from glm import load_aging
from scipy.spatial import ConvexHull

import torchfos
from torchfos.estimators.analysis import analyze_blocks
from torchfos.estimators.blocks.map_block import MapBlock
from torchfos.stats.calibration import fit_prediction_bias, fit_probability_calibration
from torchfos.stats.covariates import Covariates
from torchfos.stats.design import Design
from torchfos.stats.options import ValidationOptions
from torchfos.stats.outcome import BinaryOutcome, ContinuousOutcome, MulticlassOutcome

POINTS = np.random.default_rng(0).normal(size=(60, 3))
POINTS /= np.linalg.norm(POINTS, axis=1, keepdims=True)
SPHERE = torchfos.Surface(POINTS, ConvexHull(POINTS).simplices)
PATCHES = np.exp(-np.square(POINTS - POINTS[:5, None]).sum(2) / 0.3)
NEW_SUBJECT_COUNT = 2000
# The cumulative fractions of the unequal classes.
KINDS = {"two classes": [0.6], "three classes": [0.45, 0.75], "target": []}


def simulate_cohort(kind, subject_count, effect, is_confounded, rng):
    """Return maps, their outcome and covariates. The target has skewed errors."""
    confounder = rng.normal(size=subject_count) * is_confounded
    values = confounder + rng.gamma(4, 0.5, subject_count)
    signal, outcome = values[:, None] / 2, ContinuousOutcome(values)
    if fractions := KINDS[kind]:
        labels = np.digitize(values, np.quantile(values, fractions))
        signal = np.eye(len(fractions) + 1)[labels, 1:]
        outcome = (
            MulticlassOutcome(labels, tuple("abc")) if fractions[1:] else BinaryOutcome(labels)
        )
    maps = rng.normal(size=(subject_count, 60)) + rng.normal(0, 0.3, (subject_count, 3)) @ POINTS.T
    maps += effect * signal @ PATCHES[: signal.shape[1]] + 2 * np.outer(confounder, PATCHES[0])
    return maps, outcome, Covariates({"age": confounder} if is_confounded else {})


def analyze_cohort(maps, outcome, covariates, repeat_count, permutation_count):
    validation = ValidationOptions(5, repeat_count, permutation_count, 0)
    blocks = {"map": MapBlock(SPHERE, maps)}
    return analyze_blocks(blocks, outcome, Design(covariates=covariates), validation=validation)


def measure_null_rates(cohort_count):
    for kind, is_confounded in itertools.product(KINDS, (False, True)):
        rows = []
        for rng in np.random.default_rng(1).spawn(cohort_count):
            result = analyze_cohort(*simulate_cohort(kind, 50, 0, is_confounded, rng), 1, 99)
            test = result.permutation_test
            row = {"p < 0.05": test.p_value < 0.05, "interval": result.metrics.exceeds_chance}
            rows.append(row | {"any pair": min(test.pair_p_values, default=1) < 0.05})
        print(kind, f"confounded={is_confounded}", pd.DataFrame(rows).mean().to_dict(), flush=True)


def measure_coverage(cohort_count):
    new_rows = np.arange(NEW_SUBJECT_COUNT)
    for kind in KINDS:
        rows = []
        for index, rng in enumerate(np.random.default_rng(2).spawn(cohort_count)):
            training, (maps, outcome, covariates) = (
                simulate_cohort(kind, count, 1.0, index % 2, rng) for count in (90, len(new_rows))
            )
            result = analyze_cohort(*training, 3, 0)
            function = result.fit.decision_function
            scores = function.compute_scores({"map": maps}, covariates).numpy()
            truth = outcome.compute_metrics([(new_rows, scores)], new_rows)
            if KINDS[kind]:
                logits = np.log(function.calibration.compute_probabilities(scores))
                slope = fit_probability_calibration(
                    logits, outcome.strata, new_rows, fit_intercepts=True
                ).slope
            else:
                slope = fit_prediction_bias(outcome.values, scores).slope
            row = {"confounded": index % 2, "slope": slope}
            for name in ("auc",) if KINDS[kind] else ("mae", "r2"):
                low, high = getattr(result.metrics, f"{name}_interval")
                row |= {
                    name: getattr(truth, name),
                    f"{name} covered": low <= getattr(truth, name) <= high,
                }
            rows.append(row)
        table = pd.DataFrame(rows).groupby("confounded")
        quartiles = table.slope.quantile([0.25, 0.5, 0.75]).unstack().add_prefix("slope ")
        print(
            kind,
            table.mean().drop(columns="slope").join(quartiles).round(3).to_string(),
            sep="\n",
            flush=True,
        )


def time_fit(cohort, **keywords):
    """Return the model, and its wall and CPU seconds as text."""
    wall, cpu = time.perf_counter(), time.process_time()
    model = torchfos.fit(cohort, **keywords)
    return model, f"{time.perf_counter() - wall:.1f} s, {time.process_time() - cpu:.1f} CPU-s"


def fit_real_cohorts(output):
    thickness = np.load(DATA / "cohorts" / "aging.npz")["thickness_um"].astype(np.float32) / 1000
    ages = pd.read_csv(DATA / "cohorts" / "aging.csv")["age"]
    cohort = torchfos.Cohort(
        template=load_aging().template, maps={"thickness": thickness}, target=ages
    )
    units = {"target": "years", "thickness": "mm"}
    model, cost = time_fit(cohort, output=f"{output}/aging", units=units)
    print(
        model, f"R² {model.metrics['r2']:.3f}, p = {model.metrics['p_value']:.3f}", cost, flush=True
    )
    data = np.load(DATA / "cohorts" / "ventricles.npz")
    cohort = torchfos.Cohort(
        data["faces"], data["vertices"], maps={"thickness": data["maps"]}, labels=data["labels"]
    )
    model, cost = time_fit(cohort, classes=["NOR", "HCM", "DCM"], output=f"{output}/ventricles")
    print(model, f"accuracy {model.metrics['accuracy']:.3f}", cost)


def compare_class_counts():
    rng = np.random.default_rng(0)
    maps = rng.normal(size=(200, 60))
    for class_count in (2, 2, 5):  # The first fit also imports modules.
        labels = np.arange(200) % class_count
        cohort = torchfos.Cohort(
            template=SPHERE, maps={"map": maps + PATCHES[labels]}, labels=labels
        )
        print(f"{class_count} classes:", time_fit(cohort)[1])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="+", choices=["null", "planted", "real", "cost"])
    parser.add_argument("--cohorts", type=int, default=200)
    parser.add_argument("--output", help="a directory that keeps the runs of `real`")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        jobs = {
            "null": lambda: measure_null_rates(options.cohorts),
            "planted": lambda: measure_coverage(options.cohorts),
            "real": lambda: fit_real_cohorts(options.output or directory),
            "cost": compare_class_counts,
        }
        for job in options.jobs:
            jobs[job]()
