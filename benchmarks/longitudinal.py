"""False positives and power of fits with `time`, on simulated people and on `running.npz`.

    python benchmarks/longitudinal.py [COHORT_COUNT]

In the null cohorts all people thin alike, at a rate that slows down, and the scans are noisy.
"""

import logging
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd

import torchfos

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "tests"))
from helpers.longitudinal import make_visit_arrays  # noqa: E402

VALIDATION = {"repeats": 1, "permutations": 99, "bootstraps": 0}
LONG, SHORT = (0, 1, 2, 3), (0, 0.5)


def draw_null_cohort(seed, patient_count, short_fractions):
    """Return 60 people; `short_fractions` of the controls and the patients have `SHORT` visits."""
    rng = np.random.default_rng(seed)
    is_patient = np.arange(60) < patient_count
    is_short = rng.random(60) < np.take(short_fractions, is_patient)
    schedules = [np.multiply(SHORT if x else LONG, rng.uniform(0.6, 1.6)) for x in is_short]
    arrays = make_visit_arrays(schedules, seed=seed)
    arrays["labels"] = is_patient.repeat(list(map(len, schedules)))
    arrays["maps"]["thickness"] -= 0.2 * np.sqrt(arrays["time"][:, None]).astype(np.float32)
    return torchfos.Cohort(**arrays)


def measure_null_rates(cohort_count):
    for title, patient_count, fractions, count in (
        ("15 patients, shorter follow-up", 15, (0.15, 0.75), cohort_count),
        ("equal schedules", 30, (0.4, 0.4), cohort_count // 2),
    ):
        cohorts = (draw_null_cohort(seed, patient_count, fractions) for seed in range(count))
        results = [torchfos.fit(cohort, validation=VALIDATION).metrics for cohort in cohorts]
        positives = sum((result["p_value"] or 1) < 0.05 for result in results)
        auc = np.mean([result["auc"] for result in results])
        print(f"{title}: p < 0.05 in {positives} of {count}, mean AUC {auc:.3f}", flush=True)


def print_block_aucs(title, cohort, **keys):
    start = time.process_time()
    metrics = torchfos.fit(cohort, **keys).metrics
    aucs = {name: round(block["auc"], 2) for name, block in metrics["alone"].items()}
    print(f"{title}: AUC {metrics['auc']:.2f}, p {metrics['p_value']:.3f}, alone {aucs}", end="")
    print(f", {time.process_time() - start:.0f} CPU-s", flush=True)


def load_running_cohort(directory):
    data, table = np.load(directory / "running.npz"), pd.read_csv(directory / "running.csv")
    side = torchfos.Surface(data["template"], data["faces"])
    other_side = side.with_vertices(side.vertices * side.vertices.new_tensor([-1, 1, 1]) + 100)
    return torchfos.Cohort(
        template={"left": side, "right": other_side},
        maps={"thickness": data["thickness_um"].astype(np.float32) / 1000},
        ids=table.id,
        labels=table.group,
        time=table.session,
        covariates=table[["age", "sex"]],
    )


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    for effect in ({"thinning": 0.04, "seed": 1}, {"shrinking": 0.005, "seed": 2}):
        visits = make_visit_arrays([(0, 1, 2)] * 40 + [(0, 2)] * 40, has_shape=True, **effect)
        print_block_aucs(effect, torchfos.Cohort(**visits), positive="AD", validation=VALIDATION)
    if (data_directory := ROOT.parent / "shared/data/cohorts").exists():
        print_block_aucs("running", load_running_cohort(data_directory), positive=2)
    measure_null_rates(int(sys.argv[1]) if len(sys.argv) > 1 else 200)
