"""The time and size of a large report: `python benchmarks/report.py [--output DIRECTORY]`.

The result is synthetic: shape and thickness on conte69 (64,984 vertices), with 484 subjects to
inspect. It replaces the maps and registrations of a small fit, whose scores remain.
"""

import argparse
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from cortex_data import DATA, load_cortex_pair
from scipy.stats import norm

import torchfos
from torchfos.lddmm.result import Quality
from torchfos.mesh.atlas import as_atlas
from torchfos.mesh.sampling import select_sample_indices
from torchfos.results.surface_maps import BlockMaps, OrientedSurface
from torchfos.store import layout
from torchfos.store.registrations import StoredRegistration, serialize_quality
from torchfos.store.results import read_fit_result, write_fit_result
from torchfos.workflows.registration_previews import PreviewCollector

SUBJECT_COUNT, HEMISPHERE_VERTEX_COUNT = 484, 32492
rng = np.random.default_rng(0)


def fit_small_cohort(run_path):
    stem = torchfos.read_surface(DATA / "cortex" / "stem_smooth.vtk")
    points, labels = stem.vertices.numpy(), np.arange(16) % 2
    vertices = points @ (np.eye(3) + 0.02 * rng.normal(size=(16, 3, 3)))
    maps = {"thickness": 2.5 + 0.1 * rng.normal(size=vertices.shape[:2]) - 0.1 * labels[:, None]}
    cohort = torchfos.Cohort(stem.faces, vertices, maps=maps, labels=labels, template=stem)
    validation = {"repeats": 1, "permutations": 39, "bootstraps": 10}
    torchfos.fit(cohort, output=run_path, validation=validation, units={"thickness": "mm"})
    return read_fit_result(run_path / layout.FIT_RESULT_FILE)


def simulate_block(surface, waves, peak, mean=None):
    """Return smooth noise plus a patch around the vertex `peak`; shape if there is no `mean`."""
    points = surface.vertices
    patch = np.exp(-np.square(points - points[peak]).sum(1) / 15**2)
    statistics = rng.normal(size=(3, len(waves))) @ waves - 7 * patch
    if mean is None:
        fields = 0.1 * statistics[..., None] * surface.vertex_normals
    else:
        statistics += 0 * mean  # NaN on the medial wall.
        fields = 0.03 * statistics
    stabilities = norm.cdf(abs(statistics[1:, None])).round(2).astype(np.float32)
    return BlockMaps(
        direction=fields[2],
        mean=mean,
        endpoints=points + np.stack([-2 * fields[2], 2 * fields[2]]) if mean is None else None,
        difference=fields[0],
        statistic=statistics[0],
        p_value=(2000 * norm.sf(abs(statistics[0]))).clip(0.001, 1).round(3),
        pattern=fields[1:2],
        pattern_stability=stabilities[0],
        direction_stability=stabilities[1],
    )


def simulate_previews(template, person, waves):
    """Each subject is a mix of the template and a real person, and has a smooth residual."""
    collector, records = PreviewCollector(template, SUBJECT_COUNT, True), []
    samples, waves = select_sample_indices(len(person.vertices)), torch.tensor(waves[:30]).float()
    for row in range(SUBJECT_COUNT):
        subject = template.vertices.float().lerp(person.vertices, rng.uniform(0.5, 1))
        residuals = (rng.lognormal(-0.5, 0.3) * torch.randn(3, len(waves)) @ waves).T
        distances = residuals.norm(dim=1)
        quality = Quality(
            "ok", rng.normal(5, 0.5), float(distances.square().mean().sqrt()), 0, 1, 1
        )
        points = (subject + residuals)[samples], subject[samples]
        registration = StoredRegistration(subject, distances, quality, "", None, None, "", *points)
        collector.add_registration(row, registration)
        records.append({"id": f"sub-{row:03}", **serialize_quality(quality)})
    return collector.build_previews(pd.DataFrame(records))


def write_large_result(run_path):
    result, (template, person) = fit_small_cohort(run_path), load_cortex_pair()
    parts = dict.fromkeys(("left", "right"), HEMISPHERE_VERTEX_COUNT)
    surface = OrientedSurface.from_surface(
        torchfos.Surface(template.vertices, template.faces, parts)
    )
    phases = rng.normal(size=(100, 3)) @ surface.vertices.T / 8 + 7 * rng.random((100, 1))
    waves = np.cos(phases) / 50**0.5
    thickness = np.loadtxt(DATA / "cortex" / "conte69_32k_thickness.csv")
    blocks = {
        "shape": simulate_block(surface, waves, 9000),
        "thickness": simulate_block(surface, waves, 45000, thickness),
    }
    registration = replace(
        result.registration,
        residual_vertices=np.stack([person.vertices.numpy()] * 2),
        residual_distances=abs(waves[:2]),
        previews=simulate_previews(template, person, waves),
    )
    metrics = replace(result.metrics, p_value=0.001)  # A model at chance has fewer maps.
    atlas = as_atlas(np.loadtxt(DATA / "cortex" / "aparc_conte69.csv"))
    result = replace(result, surface=surface, blocks=blocks, atlas=atlas)
    result = replace(result, registration=registration, metrics=metrics)
    write_fit_result(run_path / layout.FIT_RESULT_FILE, result)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, help="keep the run in this directory")
    with tempfile.TemporaryDirectory() as directory:
        run_path = parser.parse_args().output or Path(directory) / "run"
        write_large_result(run_path)
        start, cpu_start = time.perf_counter(), time.process_time()
        page = torchfos.regenerate_report(run_path)
        seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
        megabytes = page.stat().st_size / 1e6
        print(f"{seconds:.1f} s, {cpu_seconds:.1f} core-seconds, {megabytes:.1f} MB")
