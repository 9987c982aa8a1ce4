"""Surfaces without correspondence, and template estimation.

    python benchmarks/no_correspondence.py ventricles   # from PLY files to a report
    python benchmarks/no_correspondence.py cortex       # a remeshed hemisphere, and dense KeOps
    python benchmarks/no_correspondence.py template     # a known mean shape, from two starts

The last two take their distances afresh, with VTK. Compilation is left out.
"""

import argparse
import json
import math
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyvista as pv
import torch
import yaml
from cortex_data import DATA, load_cortex_pair, split_faces
from scipy.spatial.transform import Rotation
from timing import compute_rms, format_peak_memory, time_call

from torchfos import Surface, estimate_template, read_surface, register, shoot
from torchfos.base.parallel import limit_torch_threads
from torchfos.kernels.backends.keops_cache import capture_compiler_output
from torchfos.kernels.backends.registry import load_backend
from torchfos.kernels.backends.selection import select_backend
from torchfos.kernels.operator import KernelOperator
from torchfos.lddmm.alignment import RigidAligner
from torchfos.lddmm.data_terms.measures import KernelDistance, build_patches
from torchfos.lddmm.options import RegistrationOptions
from torchfos.lddmm.solver import choose_kernel
from torchfos.mesh.geometry import compute_mean_edge_length

with capture_compiler_output():
    from pykeops.torch import LazyTensor

VENTRICLES = DATA / "cohorts" / "ventricles_unregistered"
CPU = torch.device("cpu")


def build_options(data_term):
    return RegistrationOptions(data_term, select_backend())


def to_vtk(surface):
    return pv.PolyData.from_regular_faces(surface.vertices.numpy(), surface.faces.numpy())


def decimate_surface(surface, fraction):
    """The surface on an uneven mesh with this fraction of its vertex count, by VTK's decimation."""
    mesh = to_vtk(split_faces(surface)).decimate(1 - fraction / 4)
    return Surface(np.array(mesh.points), np.array(mesh.regular_faces))


def measure_surface_distance(*pair):
    """The mean distance from each surface's vertices to the other surface."""
    one, other = map(to_vtk, pair)
    signed = (a.compute_implicit_distance(b) for a, b in ((one, other), (other, one)))
    return np.mean([np.abs(mesh["implicit_distance"]).mean() for mesh in signed])


def randomize_pose(surface, rng):
    rotation, shift = Rotation.random(rng=rng).as_matrix(), rng.normal(0, 50, 3)
    return Surface(surface.vertices.numpy() @ rotation + shift, surface.faces)


def warm_up(term):
    ball = pv.Icosphere(nsub=2)
    ball = Surface(ball.points, ball.regular_faces)
    register(ball, Surface(1.1 * ball.vertices, ball.faces), data_term=term)


def fit_ventricles(files, directory, options):
    """Run the command, print its figures, and return each subject's mean out-of-fold score."""
    study = {
        "subjects": str(VENTRICLES / "labels.csv"),
        "id": "id",
        "label": {"column": "group", "positive": "DCM"},
        "surfaces": str(files / "{id}.ply"),
        "keep_size": not options.without_size,
        "registration": {"data_term": options.data_term},
        "output": "run",
    }
    (directory / "study.yaml").write_text(yaml.safe_dump(study))
    command = [sys.executable, "-m", "torchfos", "fit", directory / "study.yaml"]
    _, seconds = time_call(lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL))
    table = pd.read_csv(directory / "run" / "registration.csv")
    auc = json.loads((directory / "run" / "metrics.json").read_text())["auc"]
    distances = table.surface_distance
    print(
        f"{directory.name}: {seconds:.0f} s; mean surface distance {distances.median():.2f} mm "
        f"in the median subject, {distances.max():.2f} in the worst; "
        f"{table.folded_faces.sum()} folded faces; AUC {auc:.3f}",
        flush=True,
    )
    return pd.read_csv(directory / "run" / "predictions.csv").groupby("id").score.mean()


def benchmark_ventricles(options):
    warm_up(options.data_term)
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as scratch:
        original, rotated = Path(scratch, "as given"), Path(scratch, "turned")
        original.mkdir()
        first = fit_ventricles(VENTRICLES, original, options)
        if not options.rotated:
            return
        rotated.mkdir()
        for path in sorted(VENTRICLES.glob("*.ply")):
            to_vtk(randomize_pose(read_surface(path), rng)).save(rotated / path.name)
        second = fit_ventricles(rotated, rotated, options)
    print(
        f"scores correlate at {first.corr(second):.5f}, and differ by at most "
        f"{(first - second).abs().max() / first.std():.3f} of their standard deviation"
    )


def compute_dense_varifold(centroids, normals, others, width):
    """Σ_ij exp(-|c_i - c_j|² / w²) (n_i·n_j)² / (|n_i| |n_j|) over all pairs."""
    rows, columns = (
        (c / width, n / n.norm(dim=1, keepdim=True).sqrt())
        for c, n in ((centroids, normals), others)
    )
    x, u = (LazyTensor(part[:, None]) for part in rows)
    y, v = (LazyTensor(part[None]) for part in columns)
    return ((-x.sqdist(y)).exp() * (u | v).square()).sum(1).sum()


def compare_gradients(template, target, fraction):
    """The gradient by the template's patches at the finest width; dense on a fraction of them."""
    width = compute_mean_edge_length(template)
    template_patches, target_patches = (
        build_patches(mesh, width)(mesh.vertices) for mesh in (template, target)
    )
    term = KernelDistance(*target_patches, width, load_backend("numba"), oriented=False)

    def compute_tiled_gradient():
        leaves = [part.clone().requires_grad_() for part in template_patches]
        with limit_torch_threads():
            return torch.cat(torch.autograd.grad(term(*leaves)[1], leaves), 1)

    def compute_dense_gradient(rows):
        leaves = [part[rows].requires_grad_() for part in template_patches]
        value = compute_dense_varifold(*leaves, template_patches, width) - compute_dense_varifold(
            *leaves, target_patches, width
        )
        return torch.cat(torch.autograd.grad(value / (math.pi * area), leaves), 1)

    area, count = target_patches[1].norm(dim=1).sum(), len(template_patches[0])
    with capture_compiler_output():
        compute_dense_gradient(torch.arange(4))
    rows = torch.randperm(count, generator=torch.Generator().manual_seed(0))[
        : int(fraction * count)
    ]
    actual, fast = min(
        (time_call(compute_tiled_gradient) for _ in range(5)), key=lambda trial: trial[1]
    )
    expected, slow = time_call(lambda: compute_dense_gradient(rows))
    slow *= count / len(rows)
    print(
        f"one varifold gradient, {count:,} against {len(target_patches[0]):,} patches: {fast:.3f} "
        f"s; dense "
        f"KeOps {slow:.1f} s, scaled from {len(rows):,} rows; {slow / fast:.0f} times faster; they "
        f"differ by {(actual[rows] - expected).norm() / expected.norm():.0e}"
    )


def benchmark_hemisphere(options):
    template, atlas = (
        Surface(mesh.vertices[:32492], mesh.faces[mesh.faces[:, 0] < 32492])
        for mesh in load_cortex_pair()
    )
    target = decimate_surface(atlas, 1.2)
    warm_up(options.data_term)
    result, seconds = time_call(lambda: register(template, target, data_term=options.data_term))
    memory, quality = format_peak_memory(CPU), result.quality
    again = shoot(
        template.vertices, result.momenta, choose_kernel(template, build_options(options.data_term))
    )
    print(
        f"{len(template.vertices):,} onto {len(target.vertices):,} vertices: {seconds:.0f} s, "
        f"{quality.iterations} gradients, peak {memory}, {quality.status}; mean surface distance "
        f"{measure_surface_distance(template, target):.2f} to "
        f"{measure_surface_distance(Surface(again, template.faces), target):.3f} mm; "
        f"{quality.folded_faces} of {len(template.faces):,} faces folded; RMS distance to the "
        f"atlas' own correspondence {compute_rms(template.vertices - atlas.vertices):.1f} to "
        f"{compute_rms(again - atlas.vertices):.1f} mm",
        flush=True,
    )
    if options.data_term == "varifold":
        compare_gradients(template, target, options.fraction)


def benchmark_template(options):
    """Subjects are shot from a brainstem in opposite pairs, so that it is their mean shape."""
    mean, rng = read_surface(DATA / "cortex" / "stem_smooth.vtk"), np.random.default_rng(0)
    mean = Surface(mean.vertices.double(), mean.faces)
    kernel = choose_kernel(mean, build_options(options.data_term))
    smooth = KernelOperator(mean.vertices, kernel, load_backend("numba")).apply
    momenta = smooth(torch.from_numpy(rng.normal(size=(10, *mean.vertices.shape))))
    momenta *= max(kernel.widths) / 4 / compute_rms(smooth(momenta))
    shapes = [Surface(shoot(mean.vertices, p, kernel), mean.faces) for p in (*momenta, *-momenta)]
    center = mean.vertices.mean(0)
    squashed = (mean.vertices - center) * torch.tensor([1.25, 1, 0.8]) + center
    starts = {"a subject": shapes[0], "a squashed mean": Surface(squashed, mean.faces)}

    for term in ("landmarks", options.data_term):
        align = RigidAligner(mean, None, build_options(term))

        def measure_error(surface, align=align):
            return measure_surface_distance(align(surface), mean)

        subjects = [
            randomize_pose(
                shape if term == "landmarks" else decimate_surface(shape, rng.uniform(1, 2)), rng
            )
            for shape in shapes
        ]
        print(
            f"{term}: subjects lie {np.mean(list(map(measure_error, subjects))):.3f} from the mean "
            f"shape"
        )
        for name, start in starts.items():
            estimate = estimate_template(subjects, start, keep_size=True, data_term=term)
            first, *_, last = estimate.mean_velocities
            print(
                f"  from {name}: {measure_error(start):.3f} to "
                f"{measure_error(estimate.template):.3f} away; the mean "
                f"velocity falls from {first:.3f} to {last:.4f}, {first / last:.0f} times",
                flush=True,
            )


def main():
    jobs = {
        "ventricles": benchmark_ventricles,
        "cortex": benchmark_hemisphere,
        "template": benchmark_template,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=jobs)
    parser.add_argument(
        "--data-term", choices=["varifold", "currents", "sinkhorn"], default="varifold"
    )
    parser.add_argument("--rotated", action="store_true", help="the ventricles again, in new poses")
    parser.add_argument("--without-size", action="store_true", help="for the ventricles")
    parser.add_argument("--fraction", type=float, default=0.1, help="of the rows, for dense KeOps")
    options = parser.parse_args()
    jobs[options.job](options)


if __name__ == "__main__":
    main()
