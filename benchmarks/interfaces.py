"""Time all that a user can call: `python benchmarks/interfaces.py [SIZE ...] [--skip REGEX]`.

Cohorts are simulated ellipsoids with one map, as GIFTI files. A command's time is that of a whole
process. With --cold, only a first fit is timed, which compiles into an empty cache.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import yaml
from timing import time_call

import torchfos

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from helpers.studies import make_cohort_arrays, write_study

SIZES = {
    "small": (24, 642),
    "usual": (100, 5000),
    "many": (1000, 642),
    "dense": (24, 50_000),
    "large": (1000, 5000),
}


def run_python(*arguments):
    subprocess.run([sys.executable, *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)


def write_divas_study(directory, ids):
    """Return a study of the run's shape and thickness, and of a table of noise."""
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(len(ids), 20)), index=ids)
    table.add_prefix("test_").to_csv(directory / "tests.csv", index_label="id")
    blocks = {"shape": "run", "thickness": "run", "tests": "tests.csv"}
    study = {"blocks": blocks, "id": "id", "output": "divas"}
    (directory / "divas.yaml").write_text(yaml.safe_dump(study))
    return directory / "divas.yaml"


def iterate_commands(directory, study, new, divas_study):
    run = directory / "run"
    for name, *arguments in (
        ("check", study),
        ("register", study),
        ("fit, once registered", study),
        ("status", run),
        ("report", run),
        ("predict, one new subject", run, new),
        ("predict, with --report", run, new, "--report", directory / "patient.html"),
        ("glm", study),
        ("pca", study),
        ("export", study),
        ("divas", divas_study),
        ("compare, one split of momenta", study, "--splits", 1, "--representation", "momenta"),
    ):
        command = name.partition(",")[0]
        yield f"torchfos {name}", partial(run_python, "-m", "torchfos", command, *arguments)


def iterate_study_calls(directory, study, new, divas_study):
    subject, model = torchfos.Cohort.from_study(new), torchfos.load(directory / "run")
    model.decision_function(subject)  # The libraries are loaded from here on.
    yield "Cohort.from_study", lambda: torchfos.Cohort.from_study(study)
    yield "register_cohort, once registered", lambda: torchfos.register_cohort(study)
    yield "fit, once registered", lambda: torchfos.fit(study)
    yield "fit_glm", lambda: torchfos.fit_glm(study)
    yield "fit_pca", lambda: torchfos.fit_pca(study)
    yield "run_divas", lambda: torchfos.run_divas(divas_study)
    yield "compare", lambda: torchfos.compare(study, splits=1, representations="momenta")
    yield "regenerate_report", lambda: torchfos.regenerate_report(directory / "run")
    yield "load", lambda: torchfos.load(directory / "run")
    yield "predict_proba, one subject", lambda: model.predict_proba(subject)
    yield "explain, one subject", lambda: model.explain(subject)
    yield "trajectory", lambda: model.trajectory(1, 1)
    yield "plot", model.plot
    yield "to_pyvista", model.to_pyvista
    yield "save", lambda: model.save(directory / "model")


def iterate_toolkit_calls(directory, arrays):
    meshes = [torchfos.Surface(vertices, arrays["faces"]) for vertices in arrays["vertices"]]
    template, maps, labels = meshes[0], arrays["maps"]["thickness"], arrays["labels"]
    target = torchfos.align_rigid(meshes[1], template)
    result = torchfos.register(template, target)
    points, momenta, kernel = template.vertices, result.momenta, result.kernel

    def differentiate(module, values, *arguments):
        module(values.clone().requires_grad_(), *arguments).sum().backward()

    yield "read_surface", lambda: torchfos.read_surface(directory / "s00.surf.gii")
    yield "read_map", lambda: torchfos.read_map(directory / "s00.thickness.shape.gii")
    yield "align_rigid", lambda: torchfos.align_rigid(meshes[1], template)
    yield "align_procrustes", lambda: torchfos.align_procrustes(meshes)
    yield "register", lambda: torchfos.register(template, target)
    yield "estimate_template, 3 subjects", lambda: torchfos.estimate_template(meshes[:3], rounds=1)
    yield "GaussianKernel", lambda: kernel(points, points, momenta)
    yield "shoot", lambda: torchfos.shoot(points, momenta, kernel)
    yield "Deformation.transform", lambda: result.deformation.transform(target.vertices)
    shooting = torchfos.nn.GeodesicShooting(template, kernel)
    yield "nn.GeodesicShooting, with gradient", partial(differentiate, shooting, momenta)
    for loss in (torchfos.nn.CurrentsLoss, torchfos.nn.VarifoldLoss, torchfos.nn.SinkhornLoss):
        call = partial(differentiate, loss(template), points, target)
        yield f"nn.{loss.__name__}, with gradient", call
    for estimator in (torchfos.FLDA, torchfos.FQDA, torchfos.FunctionalRegressor):
        outcome = maps[:, 0] if estimator is torchfos.FunctionalRegressor else labels
        yield f"{estimator.__name__}.fit", partial(estimator(template).fit, maps, outcome)


def print_timings(calls, skipped):
    for name, function in calls:
        if not re.search(skipped, name):
            start = sum(os.times()[:4])
            _, seconds = time_call(function)
            cpu_seconds = sum(os.times()[:4]) - start
            print(f"  {name:<44}{seconds:8.2f} s {cpu_seconds:8.2f} CPU-seconds", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", choices=SIZES)
    parser.add_argument("--skip", default="^$", help="omit the calls whose names match")
    parser.add_argument("--cold", action="store_true")
    options = parser.parse_args()
    print(f"{torch.get_num_threads()} threads")
    start_calls = {
        "import torchfos": partial(run_python, "-c", "import torchfos"),
        "import torch": partial(run_python, "-c", "import torch"),
        "torchfos --help": partial(run_python, "-m", "torchfos", "--help"),
    }
    print_timings(start_calls.items(), options.skip)
    for size in options.sizes or SIZES:
        subject_count, vertex_count = SIZES[size]
        print(f"{size}: {subject_count:,} subjects of {vertex_count:,} vertices")
        with tempfile.TemporaryDirectory() as scratch:
            directory = Path(scratch)
            arrays = make_cohort_arrays(subject_count, vertex_count, effect=0.3)
            study = write_study(directory, arrays)
            if options.cold:
                os.environ["XDG_CACHE_HOME"] = str(directory / "cache")
                fit = partial(run_python, "-m", "torchfos", "fit", study)
                print_timings([("torchfos fit, compiling", fit)], options.skip)
                continue
            new = write_study(directory / "new", make_cohort_arrays(1, vertex_count, seed=1))
            paths = directory, study, new, write_divas_study(directory, arrays["ids"])
            print_timings(iterate_commands(*paths), options.skip)
            print_timings(iterate_study_calls(*paths), options.skip)
            print_timings(iterate_toolkit_calls(directory, arrays), options.skip)


if __name__ == "__main__":
    main()
