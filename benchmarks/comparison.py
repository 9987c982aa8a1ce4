"""The comparisons of docs/performance.md: `python benchmarks/comparison.py [JOB ...]`.

The real cohorts go from files through `torchfos compare`. The job `null` compares on cohorts
without an effect, and `cortex` times one split of 484 simulated subjects on 64,984 vertices.
"""

import argparse
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from cohorts import STUDIES, load_arrays
from cortex_data import load_cortex_pair
from helpers.studies import make_cohort_arrays, write_study
from maps_alone import simulate_cortex_maps
from timing import format_peak_memory, time_call

import torchfos
from torchfos.evaluation.baselines import METHODS
from torchfos.evaluation.comparison import compute_test_scores
from torchfos.evaluation.representations import build_predictor
from torchfos.evaluation.spectra import compute_spectra
from torchfos.evaluation.splits import plan_splits
from torchfos.stats.design import Design
from torchfos.stats.outcome import BinaryOutcome
from torchfos.store.layout import COMPARISON_FIGURE_FILE, COMPARISON_FILE

REAL_COHORTS = ["hcm", "dcm", "thalamus", "condyles"]


def compare_real_cohort(job, output_directory):
    name, keys = STUDIES[job]
    with tempfile.TemporaryDirectory() as directory:
        study = write_study(Path(directory), load_arrays(name), **keys)
        command = [sys.executable, "-m", "torchfos", "compare", study]
        _, seconds = time_call(lambda: subprocess.run(command, check=True))
        peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20
        print(f"{job}: {seconds:.0f} s, peak so far {peak:.1f} GB", flush=True)
        for file in (COMPARISON_FILE, COMPARISON_FIGURE_FILE) if output_directory else ():
            shutil.copy(study.parent / "run" / file, output_directory / f"{job}-{file}")


def compare_null_cohorts(cohort_count=40):
    """Labels belong to pairs of near-identical scans, and follow a site that shifts the maps."""
    tables = []
    for seed in range(cohort_count):
        data, rng = make_cohort_arrays(40, seed=seed, effect=0), np.random.default_rng(seed)
        site = np.arange(40) % 2
        labels = rng.random(40) < 0.35 + 0.3 * site
        maps = np.repeat(data["maps"]["thickness"] + 0.3 * site[:, None], 2, 0)
        cohort = torchfos.Cohort(
            data["faces"],
            template=data["vertices"][0],
            maps={"map": maps + rng.normal(0, 0.01, maps.shape)},
            labels=np.repeat(labels, 2),
            groups=np.repeat(np.arange(40), 2),
            covariates={"site": np.repeat(site, 2).astype(str)},
        )
        tables.append(torchfos.compare(cohort, splits=3, representations="maps", seed=seed))
    table = pd.concat(tables)
    table["covered"] = (table.auc_low <= 0.5) & (table.auc_high >= 0.5)
    table["gain covered"] = (table.gain_low <= 0) & (table.gain_high >= 0)
    by_method = table.groupby("method", sort=False)
    summary = by_method[["auc", "covered", "gain covered"]].mean()
    print(summary.assign(standard_error=by_method.auc.sem()).round(3))


def time_cortex_split(subject_count=484):
    """Random fields replace momenta, under their Euclidean Gram matrix. Nothing is registered."""
    surface, _ = load_cortex_pair()
    maps, labels = simulate_cortex_maps(surface, subject_count)
    values = (torch.from_numpy(maps), torch.randn(*maps.shape, 3))
    start = time.process_time()
    predictors = [build_predictor(values[0]), build_predictor(values[1], is_shape=True)]
    print(f"Euclidean Gram matrices: {time.process_time() - start:.1f} CPU-seconds")
    outcome = BinaryOutcome(labels)
    splits = plan_splits(outcome, Design(), 1, 0)
    for title, selected in (("maps", predictors[:1]), ("maps + momenta", predictors)):
        start = time.process_time()
        compute_test_scores(selected, outcome, Design(), splits, list(METHODS), 0, title)
        print(f"{title}: {time.process_time() - start:.1f} CPU-seconds a split")
    start = time.process_time()
    compute_spectra(surface.vertices[None], surface.faces, ["cortex"], None)
    print(f"spectrum: {time.process_time() - start:.1f} CPU-seconds a subject")
    print(f"peak {format_peak_memory(torch.device('cpu'))}")


def main():
    simulated_jobs = {"null": compare_null_cohorts, "cortex": time_cortex_split}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", choices=[*STUDIES, *simulated_jobs])
    parser.add_argument("--keep", type=Path, help="a directory for the tables and figures")
    options = parser.parse_args()
    for job in options.jobs or REAL_COHORTS:
        simulated_jobs[job]() if job in simulated_jobs else compare_real_cohort(job, options.keep)


if __name__ == "__main__":
    main()
