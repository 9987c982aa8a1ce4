"""The vertex-wise linear model: `python benchmarks/glm.py published|errors|speed|memory`.

`published` and `speed` read ../shared/data; `speed` also needs `wb_command`, and times MNE's
cluster test if `mne` is installed.
"""

import importlib.util
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd
import pyvista
import torch

import torchfos
from torchfos.io.fsaverage import get_fsaverage5_path
from torchfos.io.writers import write_map, write_surface
from torchfos.mesh.smoothing import smooth_maps
from torchfos.mesh.surface import Surface, join_parts
from torchfos.mesh.topology import build_adjacency_matrix
from torchfos.stats.covariates import Covariates
from torchfos.stats.design import Design
from torchfos.stats.glm import GlmBlock, find_varying_vertices, fit_vertex_tests
from torchfos.stats.glm_design import Factor, build_factor, build_glm_design
from torchfos.stats.options import InferenceOptions
from torchfos.stats.tfce import VertexGraph

DATA = Path(__file__).parents[2] / "shared" / "data"
DESIGNS = (
    *("equal variances", "SD ratio 1.5", "SD ratio 3", "local SD ratio 3", "skewed, SD ratio 1.5"),
    *("confounder", "curved confounder", "numeric term", "three classes", "vectors"),
    *(
        "6 against 6",
        "repeated scans",
        "some converters",
        "paired",
        "four maps",
        "broad weak effect",
    ),
)


def load_aging():
    """Return site 1 of the aging cohort, on the midthickness of fsaverage5."""
    parts = {}
    for side in ("left", "right"):
        white, pial = (
            torchfos.read_surface(get_fsaverage5_path(name, side)) for name in ("white", "pial")
        )
        parts[side] = white.with_vertices((white.vertices + pial.vertices) / 2)
    template, table = join_parts(parts), pd.read_csv(DATA / "cohorts" / "aging.csv")
    thickness = np.load(DATA / "cohorts" / "aging.npz")["thickness_um"][table.site == 1]
    return torchfos.Cohort(
        template=template,
        maps={"thickness": thickness.astype(np.float32) / 1000},
        covariates=table.loc[table.site == 1, ["age", "sex"]],
    )


def reproduce_published():
    aging = load_aging()
    for fwhm in (0, 10):
        result = torchfos.fit_glm(aging, test="age", smoothing=fwhm, permutations=0)
        peaks = np.nanmin(result.blocks["thickness"].statistic.reshape(2, -1), 1)
        print(f"aging, FWHM {fwhm}: least t {peaks[0]:.2f} (left), {peaks[1]:.2f} (right)")
    arrays = np.load(DATA / "cohorts" / "running.npz")
    table = pd.read_csv(DATA / "cohorts" / "running.csv")
    side = Surface(arrays["template"], arrays["faces"])
    running = torchfos.Cohort(
        template=join_parts({"left": side, "right": side}),
        maps={"thickness": arrays["thickness_um"] / 1000},
        ids=table.id,
        covariates=table[["group"]],
        time=table.session,
    )
    result = torchfos.fit_glm(running, test="group:time", smoothing=5)
    print("running:", result.clusters.iloc[0][["part", "peak_vertex", "peak_statistic", "p_value"]])


def simulate_design(name, rng, draw_noise, is_local):
    """Return values, the tested factor and the design. Only the last design has an effect."""
    count = 12 if name == "6 against 6" else 100
    labels, groups, numeric = np.arange(count) < (6 if count == 12 else 20), None, {}
    values, doubled = draw_noise(count), 1 + labels[:, None]
    match name:
        case "SD ratio 1.5" | "SD ratio 3":
            values *= np.where(labels, float(name.split()[-1]), 1)[:, None]
        case "local SD ratio 3":
            values *= 1 + 2 * labels[:, None] * is_local
        case "skewed, SD ratio 1.5":
            values = (np.exp(0.3 * values) - np.exp(0.045)) * (1 + 0.5 * labels[:, None])
        case "confounder":
            numeric["age"] = rng.normal(size=count) + 1.5 * labels
            values = values * doubled + numeric["age"][:, None]
        case "curved confounder":
            numeric["age"] = rng.normal(65, np.where(labels, 6, 14))
            values -= 0.3 * np.logaddexp(0, (numeric["age"][:, None] - 55) / 4)
        case "numeric term":
            score = rng.exponential(size=count)
            return values * (1 + score[:, None]), Factor("score", score), Design()
        case "three classes":
            values, labels = values * doubled, labels + 2 * (np.arange(count) >= 60)
        case "vectors":
            values = np.stack([values, draw_noise(count), 0.3 * draw_noise(count)], 2)
            values *= doubled[..., None]
        case "repeated scans" | "some converters":
            groups = np.arange(count).repeat(rng.integers(1, 3, count) + 2 * labels)
            visits = np.arange(len(groups)) - groups.searchsorted(groups)
            numeric["age"] = (rng.normal(size=count) + labels)[groups] + 0.2 * visits
            values = (values * doubled)[groups] + 0.4 * draw_noise(len(groups))
            values += numeric["age"][:, None]
            labels = labels[groups] & ((name == "repeated scans") | (groups > 7) | (visits > 0))
        case "broad weak effect":
            labels = np.arange(count) < 50
            values += 0.2 * labels[:, None] * ~is_local
        case "paired":
            groups, labels = np.arange(30) // 2, np.arange(30) % 2
            values = values[groups] + 0.4 * draw_noise(30) * (1 + labels[:, None])
    factor = build_factor("class", labels, is_categorical=True)
    return values, factor, Design(groups, Covariates(numeric))


def measure_error_rates(*names, cohort_count=200):
    surface = torchfos.as_surface(pyvista.Icosphere(nsub=3))
    points = surface.vertices.numpy()
    blur = np.exp(-np.square(points[:, None] - points).sum(2) / 0.04)
    blur /= np.linalg.norm(blur, axis=0)
    for name in names or DESIGNS:
        rng, rows = np.random.default_rng(DESIGNS.index(name)), []

        def draw_noise(count, rng=rng):
            smooth, white = rng.standard_normal((2, count, len(points)), np.float32)
            return 0.8 * smooth @ blur + 0.6 * white

        for seed in range(cohort_count):
            values, factor, design = simulate_design(name, rng, draw_noise, points[:, 0] > 0.5)
            glm_design = build_glm_design([factor], design, len(values))
            maps = [values, *(draw_noise(100) for _ in range(3 if name == "four maps" else 0))]
            blocks = [GlmBlock(str(i), torch.from_numpy(x), glm_design) for i, x in enumerate(maps)]
            tfce, maximum = (
                fit_vertex_tests(blocks, surface, InferenceOptions(kind, 99, seed=100 + seed))
                for kind in ("tfce", "max")
            )
            minima = np.min(
                [[tfce[key].p_value, maximum[key].p_value, tfce[key].q_value] for key in tfce],
                (0, 2),
            )
            coverage = (np.abs(tfce["0"].coefficients) < tfce["0"].margins).mean()
            rows.append([*(minima <= 0.05), coverage])
        summary = "TFCE {:.1%}, maximum {:.1%}, FDR {:.1%}; the intervals contain 0 in {:.1%}"
        print(f"{name}: {summary.format(*np.mean(rows, 0))}", flush=True)


def run_workbench(command, surface, maps, mask, *arguments):
    """Return a `wb_command -metric-*` operation's result, and its CPU-seconds on one thread."""
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        write_surface(directory / "mesh.surf.gii", surface)
        write_map(directory / "input.func.gii", {str(row): x for row, x in enumerate(maps)})
        write_map(directory / "mask.func.gii", mask.float())
        start = resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime
        paths = ["mesh.surf.gii", "input.func.gii", *arguments, "-roi", "mask.func.gii"]
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        subprocess.run(["wb_command", command, *paths], cwd=name, env=environment, check=True)
        seconds = resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime - start
        return np.array([x.data for x in nibabel.load(directory / "out.func.gii").darrays]), seconds


def time_glm(cohort, **keywords):
    """Return the CPU-seconds and the seconds of a test of age."""
    torchfos.fit_glm(cohort, test="age", permutations=1)  # loads the compiled loops
    cpu_start, start = time.process_time(), time.perf_counter()
    torchfos.fit_glm(cohort, test="age", **keywords)
    return time.process_time() - cpu_start, time.perf_counter() - start


def compare_speed():
    aging = load_aging()
    cpu_seconds, seconds = time_glm(aging, smoothing=10)
    print(f"torchfos: {seconds:.1f} s, {cpu_seconds / 5:.2f} CPU-ms per permutation, all included")
    surface, maps = aging.template, aging.maps["thickness"]
    mask = find_varying_vertices(maps)
    smoothed = smooth_maps(surface, maps, 10, mask).numpy()
    arguments = maps[:4], mask, "10", "out.func.gii", "-fwhm"
    expected, _ = run_workbench("-metric-smoothing", surface, *arguments)
    error, change = ((x[:4] - expected)[:, mask].std() for x in (smoothed, maps.numpy()))
    print(f"smoothing: {error:.3f} mm RMS from Workbench's, which changes maps by {change:.3f}")
    residuals = smoothed - smoothed.mean(0)
    draws = np.random.default_rng(0).normal(size=(100, len(maps))) @ residuals
    draws /= np.linalg.norm(residuals, axis=0).clip(1e-9)
    expected, seconds = run_workbench("-metric-tfce", surface, draws, mask, "out.func.gii")
    graph = VertexGraph(surface, mask)
    errors = [graph.compute_tfce(row[mask]) for row in draws] - expected[:, mask]
    error = (np.abs(errors).max(1) / np.abs(expected).max(1)).max()
    print(
        f"Workbench's TFCE alone: {seconds * 10:.1f} CPU-ms; ours is within {error:.2%} of its peak"
    )
    if importlib.util.find_spec("mne"):
        import mne

        adjacency = build_adjacency_matrix(graph.edges, len(graph.areas)).tocoo()
        samples = [smoothed[:119, mask], smoothed[119:, mask]]
        for name, threshold in (("cluster extent", None), ("TFCE", {"start": 0, "step": 0.2})):
            count, start = 10 if threshold else 100, time.process_time()
            mne.stats.permutation_cluster_test(
                samples, threshold, count, adjacency=adjacency, verbose="error"
            )
            print(f"MNE, {name}: {(time.process_time() - start) / count * 1000:.0f} CPU-ms")


def measure_scaling():
    rng = np.random.default_rng(0)
    sides = {
        side: torchfos.read_surface(DATA / "cortex" / f"conte69_32k_{side}.gii")
        for side in ("lh", "rh")
    }
    for template in (sides["lh"], join_parts(sides)):
        maps = {"thickness": rng.standard_normal((484, len(template.vertices)), np.float32)}
        covariates = {"age": rng.uniform(20, 90, 484)}
        cohort = torchfos.Cohort(template=template, maps=maps, covariates=covariates)
        cpu_seconds, _ = time_glm(cohort, smoothing=10, permutations=500)
        memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        print(f"484 x {len(template.vertices):,}: {cpu_seconds:.1f} CPU-s, {memory:.2f} GiB")


if __name__ == "__main__":
    {
        "published": reproduce_published,
        "errors": measure_error_rates,
        "speed": compare_speed,
        "memory": measure_scaling,
    }[sys.argv[1]](*sys.argv[2:])
