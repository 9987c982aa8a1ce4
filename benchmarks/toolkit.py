"""The figures of the PyTorch toolkit, in CPU-seconds on one thread.

    python benchmarks/toolkit.py transport
    python benchmarks/toolkit.py deformetrica --python PYTHON

PYTHON is that of an environment with Python 3.8, `torch==1.6.0`, `numpy<1.24`, `vtk<9.3`, scipy,
nibabel and psutil; and, without their dependencies, `pykeops==1.4.1`, deformetrica and GPUtil.
"""

import argparse
import json
import os
import resource
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import pyvista
import torch
from timing import compute_rms

import torchfos
from torchfos.io.fsaverage import get_fsaverage5_path

CONDYLES = Path(__file__).resolve().parents[2] / "shared" / "data" / "cohorts" / "condyles.npz"


def measure_call(function, *arguments, **keywords):
    """Return the call's result and its CPU-seconds."""
    start = time.process_time()
    return function(*arguments, **keywords), time.process_time() - start


def load_condyles():
    data = np.load(CONDYLES)
    template, target = (torchfos.Surface(data["vertices"][row], data["faces"]) for row in (0, 1))
    return template, torchfos.align_rigid(target, template)


def load_cortices():
    """Return fsaverage5's left white and pial surfaces."""
    paths = (get_fsaverage5_path(name, "left") for name in ("white", "pial"))
    return tuple(map(torchfos.read_surface, paths))


def run_transport(options):
    """Transport points of a condyle's bounding box. The sizes rise, so each sets the peak."""
    deformation = torchfos.register(*load_condyles()).deformation
    low, high = deformation.points.aminmax(dim=0)
    generator, inverse = torch.Generator().manual_seed(0), deformation.invert()
    deformation.transform(deformation.points)
    baseline = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    for point_count in (10**4, 10**5, 10**6):
        points = low + (high - low) * torch.rand(point_count, 3, generator=generator)
        moved, seconds = measure_call(deformation.transform, points)
        megabytes = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - baseline) * 1024 / 1e6
        start, end = points[:2000], moved[:2000]
        error = compute_rms(inverse.transform(end) - start) / compute_rms(end - start)
        print(
            f"{point_count:,} points: {seconds:.1f} s, {megabytes:.0f} MB more; the inverse "
            f"returns them within {error:.1e} of their displacement",
            flush=True,
        )


def register_with_deformetrica(python, surfaces, width, control_points, time_limit):
    """Return the CPU-seconds and the RMS distance at each gradient."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        for name, surface in zip(("template", "target"), surfaces, strict=True):
            points, faces = surface.vertices.numpy(), surface.faces.numpy()
            pyvista.PolyData.from_regular_faces(points, faces).save(directory / f"{name}.vtk")
        worker = Path(__file__).resolve().with_name("deformetrica_worker.py")
        command = [python, worker, directory, str(width), control_points, str(time_limit)]
        subprocess.run(command, check=True, cwd=directory, env=os.environ | {"PYTHONPATH": ""})
        seconds, squared_distances = np.transpose(
            json.loads((directory / "history.json").read_text())
        )
    return seconds, np.sqrt(squared_distances / len(surfaces[0].vertices))


def run_deformetrica(options):
    """Time both to the distance that Deformetrica reaches within its limit, plus 5%.

    The margin omits a final plateau. With a control point at each of 10,242 vertices, its dense
    kernel would store about 40 GB.
    """
    condyles, cortices = load_condyles(), load_cortices()
    torchfos.register(*condyles), torchfos.register(*cortices, max_iterations=1)  # Compiles.
    for surfaces, width, control_points, time_limit in (
        (condyles, 3, "vertices", 60),
        (condyles, 3, "grid", 15),
        (cortices, 12, "grid", 115),
    ):
        seconds, distances = register_with_deformetrica(
            options.python, surfaces, width, control_points, time_limit * options.time_factor
        )
        index = np.argmax(distances <= 1.05 * distances.min())
        kernel = torchfos.GaussianKernel([width])
        result, own_seconds = measure_call(
            torchfos.register, *surfaces, kernel, tolerance=distances[index]
        )
        quality = result.quality
        print(
            f"{len(result.points):,} vertices, width {width}, from {distances[0]:.3f} mm\n"
            f"  Deformetrica, control points on the {control_points}: {distances[index]:.3f} mm "
            f"in {seconds[index]:.1f} s and {index + 1} of its {len(seconds)} gradients\n"
            f"  torchfos: {quality.distance:.3f} mm in {own_seconds:.2f} s and "
            f"{quality.iterations} gradients; {seconds[index] / own_seconds:.0f} times faster",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=["transport", "deformetrica"])
    parser.add_argument("--python", help="the interpreter that has Deformetrica")
    parser.add_argument("--time-factor", type=float, default=1, help="scales its time limits")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    globals()[f"run_{arguments.name}"](arguments)
