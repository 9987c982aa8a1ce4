"""Time `torchfos check` on a large cohort of cortices, against plain nibabel on its files.

    python benchmarks/check.py [--subjects 484] [--maps gifti|cifti] [--directory PATH]

Each subject has two GIFTI surfaces of 32,492 vertices and a thickness map. The cortex comes from
../shared/data. Writing a file takes longer than reading it, so subjects repeat eight sets of files.
"""

import argparse
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import nibabel as nib
import numpy as np
import yaml

import torchfos
from torchfos.io.writers import write_map, write_surface

CORTEX = Path(__file__).parents[2] / "shared" / "data" / "cortex"
DISTINCT_SUBJECT_COUNT = 8
SIDES = {"left": "lh", "right": "rh"}


def write_subject(directory, seed):
    """Write a stretched copy of the template with vertex noise, and a noisy thickness map."""
    directory.mkdir()
    rng = np.random.default_rng(seed)
    thickness = torchfos.read_map(CORTEX / "conte69_32k_thickness.csv").numpy()
    thickness = (thickness + 0.2 * rng.normal(size=len(thickness))).astype(np.float32)
    stretch, models = np.eye(3) + 0.04 * rng.normal(size=(3, 3)), []
    for (part, side), values in zip(SIDES.items(), np.split(thickness, 2), strict=True):
        mesh = torchfos.read_surface(CORTEX / f"conte69_32k_{side}.gii")
        vertices = mesh.vertices.numpy() @ stretch + 0.1 * rng.normal(size=mesh.vertices.shape)
        write_surface(
            directory / f"{part}.surf.gii", torchfos.Surface(vertices, mesh.faces), part=part
        )
        write_map(directory / f"{part}.shape.gii", values, part=part)
        models.append(nib.cifti2.BrainModelAxis.from_mask(np.isfinite(values), f"cortex_{part}"))
    axes = (nib.cifti2.ScalarAxis(["thickness"]), models[0] + models[1])
    image = nib.Cifti2Image(thickness[None, np.isfinite(thickness)], axes)
    nib.save(image, directory / "thickness.dscalar.nii")


def write_study(directory, subject_count, map_format):
    for row in range(subject_count):
        if (subject := directory / f"s{row}").exists():
            continue
        if row < DISTINCT_SUBJECT_COUNT:
            write_subject(subject, row)
        else:
            shutil.copytree(directory / f"s{row % DISTINCT_SUBJECT_COUNT}", subject)
    rows = "".join(f"s{row},{row % 2}\n" for row in range(subject_count))
    (directory / "subjects.csv").write_text(f"id,group\n{rows}")
    map_patterns = {part: f"{{id}}/{part}.shape.gii" for part in SIDES}
    study = {
        "subjects": "subjects.csv",
        "label": "group",
        "surfaces": {part: f"{{id}}/{part}.surf.gii" for part in SIDES},
        "maps": {
            "thickness": map_patterns if map_format == "gifti" else "{id}/thickness.dscalar.nii"
        },
    }
    (directory / "study.yaml").write_text(yaml.safe_dump(study))


def time_command(*arguments):
    start = time.perf_counter()
    subprocess.run(
        [sys.executable, "-m", "torchfos", *arguments], check=True, stdout=subprocess.DEVNULL
    )
    return time.perf_counter() - start


def time_nibabel(directory, subject_count, map_format):
    """Return the seconds to load the files, extrapolated from a tenth of the subjects."""
    start, sample_size = time.perf_counter(), max(1, subject_count // 10)
    for row in range(sample_size):
        for path in (directory / f"s{row}").glob(
            "*.gii" if map_format == "gifti" else "*.surf.gii"
        ):
            nib.load(path).agg_data()
        if map_format == "cifti":
            image = nib.load(directory / f"s{row}" / "thickness.dscalar.nii")
            image.get_fdata(), image.header.get_axis(1)
    return (time.perf_counter() - start) * subject_count / sample_size


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--subjects", type=int, default=484)
    parser.add_argument("--maps", choices=("gifti", "cifti"), default="gifti")
    parser.add_argument("--directory", type=Path, help="keep the files here, and reuse them")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = options.directory or Path(temporary_directory)
        directory.mkdir(exist_ok=True)
        write_study(directory, options.subjects, options.maps)
        print(f"torchfos --help: {time_command('--help'):.2f} s")
        seconds = time_command("check", str(directory / "study.yaml"))
        peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e6
        print(f"torchfos check, {options.subjects} subjects: {seconds:.1f} s, {peak:.2f} GB")
        nibabel_seconds = time_nibabel(directory, options.subjects, options.maps)
        ratio = nibabel_seconds / seconds
        print(f"nibabel, loading only: {nibabel_seconds:.1f} s ({ratio:.1f} times as long)")


if __name__ == "__main__":
    main()
