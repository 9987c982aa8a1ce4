"""Real cohorts, from files, through the command line: `python benchmarks/cohorts.py [JOB ...]`.

The job `shuffles` fits 50 shuffles of the ventricles' labels. The job `stopping` compares the
scores of the default stopping rule with those of ten times as many gradients. The job `widths`
scales the default kernel.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from cortex_data import DATA
from timing import time_call

import torchfos

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from helpers.studies import write_study

BARE = {"permutations": 0, "bootstraps": 0}


def build_label(positive, negative=None):
    return {"label": {"column": "group", "positive": positive, "negative": negative}}


STUDIES = {
    "hcm": ("ventricles", build_label("HCM", "NOR")),
    "dcm": ("ventricles", build_label("DCM", "NOR")),
    "dcm-no-size": ("ventricles", build_label("DCM", "NOR") | {"keep_size": False}),
    "all-ventricles": ("ventricles", build_label("ill")),
    "thalamus": ("thalamus", build_label(1)),
    "condyles": ("condyles", build_label(1)),
}


def load_arrays(name):
    file = np.load(DATA / "cohorts" / f"{name}.npz")
    data = {
        key: file[key] for key in ("faces", "vertices", "template", "labels", "ids") if key in file
    }
    return data | {"maps": {"map": file["maps"]} if "maps" in file else {}}


def fit_from_files(job, directory):
    name, keys = STUDIES[job]
    data = load_arrays(name)
    if job == "all-ventricles":
        data["labels"] = np.where(data["labels"] == "NOR", "well", "ill")
    command = [sys.executable, "-m", "torchfos", "fit", write_study(directory, data, **keys)]
    _, seconds = time_call(lambda: subprocess.run(command, check=True, capture_output=True))
    metrics = json.loads((directory / "run" / "metrics.json").read_text())
    print(f"{job}: {seconds:.1f} s, AUC {metrics['auc']:.3f}, p = {metrics['p_value']:.3f}")


def fit_permuted_labels(directory):
    data, rng = load_arrays("ventricles"), np.random.default_rng(0)
    labels = data.pop("labels") == "NOR"
    aucs = [
        torchfos.fit(
            torchfos.Cohort(**data, labels=rng.permutation(labels)),
            validation=BARE | {"repeats": 1},
        ).metrics["auc"]
        for _ in range(50)
    ]
    print(f"shuffles: mean AUC {np.mean(aucs):.3f}, standard deviation {np.std(aucs):.3f}")


def compare_stopping_rules(directory):
    for name, classes in (("ventricles", ("DCM", "NOR")), ("condyles", (1, 0))):
        cohort = torchfos.Cohort(**load_arrays(name) | {"maps": None})
        for kind, kernel in (("default", {}), ("wide", {"widths": compute_wide_widths(cohort)})):
            scores, iteration_counts, registration = [], [], {}
            for attempt in range(2):
                output = directory / f"{name}-{kind}-{attempt}"
                torchfos.fit(
                    cohort,
                    positive=classes[0],
                    negative=classes[1],
                    output=output,
                    kernel=kernel,
                    registration=registration,
                    validation=BARE,
                )
                scores.append(pd.read_csv(output / "predictions.csv").score)
                iteration_counts.append(pd.read_csv(output / "registration.csv").iterations.mean())
                registration = {"tolerance": 0, "max_iterations": round(10 * iteration_counts[0])}
            print(
                f"stopping, {name}, {kind} kernel: {iteration_counts[0]:.0f} against "
                f"{iteration_counts[1]:.0f} "
                f"gradients, scores correlate at {scores[0].corr(scores[1]):.4f}"
            )


def compare_kernel_widths(directory):
    cohort, reference = torchfos.Cohort(**load_arrays("condyles")), None
    widths = torchfos.GaussianKernel.for_template((cohort.vertices[0], cohort.faces)).widths
    for factor in (1, 0.25, 0.5, 2):
        output = directory / str(factor)
        kernel = {"widths": [factor * width for width in widths]}
        model = torchfos.fit(cohort, output=output, kernel=kernel, validation=BARE)
        table = pd.read_csv(output / "registration.csv")
        scores = pd.read_csv(output / "subject_predictions.csv").score
        reference = scores if reference is None else reference
        print(
            f"widths x {factor} (widest {kernel['widths'][0]:.2f}): {table.iterations.mean():.0f} "
            f"gradients, distance {table.distance.median():.3f}, {table.folded_faces.sum()} folded "
            f"faces, AUC {model.metrics['auc']:.2f}, scores correlate at "
            f"{scores.corr(reference):.3f}"
        )


def compute_wide_widths(cohort):
    """The widths of Lila et al. 2024, with as many edges to the widest as on the cortex."""
    first = cohort.vertices[0]
    edge = float((first[cohort.faces[:, 0]] - first[cohort.faces[:, 1]]).norm(dim=1).mean())
    return [width * edge / 2 for width in torchfos.GaussianKernel().widths]


def main():
    others = {
        "shuffles": fit_permuted_labels,
        "stopping": compare_stopping_rules,
        "widths": compare_kernel_widths,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", choices=[*STUDIES, *others])
    for job in parser.parse_args().jobs or STUDIES:
        with tempfile.TemporaryDirectory() as directory:
            others[job](Path(directory)) if job in others else fit_from_files(job, Path(directory))


if __name__ == "__main__":
    main()
