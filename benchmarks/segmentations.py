"""Meshing and PCA, for docs/performance.md: python benchmarks/segmentations.py NAME...

NAME is `meshing`, `large`, `scaling`, `condyles` or `hearts`. Times are CPU-seconds. With
`--output DIRECTORY`, the run directories are kept, and a second run reuses their registrations.
"""

import argparse
import resource
import tempfile
import time
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd
import pyvista as pv
import torch
from sklearn.decomposition import PCA

import torchfos
from torchfos.workflows.segmentation_demo import write_segmentation_demo

COHORTS = Path(__file__).resolve().parents[2] / "shared" / "data" / "cohorts"
PARTS = {"lv": [3], "epicardium": [2, 3], "rv": [1]}


def measure_call(function, *arguments, **keywords):
    """Return the call's result, and its CPU time and the process's peak memory as text."""
    start = time.process_time()
    result = function(*arguments, **keywords)
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    return result, f"{time.process_time() - start:.1f} s, {gigabytes:.2f} GB"


def run_meshing(directory):
    errors = []
    for path in sorted(COHORTS.glob("hearts/*_ED.nii.gz")):
        image = nibabel.load(path)
        for name, part in torchfos.read_segmentation(path, PARTS).split_parts().items():
            mesh = pv.PolyData.from_regular_faces(part.vertices.numpy(), part.faces.numpy())
            voxel_count = np.isin(image.dataobj, PARTS[name]).sum()
            errors.append(abs(mesh.volume / voxel_count / np.prod(image.header.get_zooms()) - 1))
    print(f"volume error: median {np.median(errors):.4%}, maximum {max(errors):.4%}")


def run_large(directory):
    torchfos.read_segmentation(COHORTS / "hearts" / "patient001_ED.nii.gz")  # Compiles.
    x, y = np.ogrid[-256:256, -256:256]
    levels = (x / 240) ** 2 + (y / 200) ** 2
    mask = np.array([levels < 1 - (z / 285) ** 2 for z in range(-300, 300)], np.uint8).T
    nibabel.Nifti1Image(mask, np.diag([0.8, 0.8, 1, 1])).to_filename(directory / "large.nii.gz")
    del mask
    print(
        "512 x 512 x 600:", measure_call(torchfos.read_segmentation, directory / "large.nii.gz")[1]
    )


def run_scaling(directory):
    for subject_count in (3, 40, 400):  # The first only compiles.
        study = write_segmentation_demo(directory / str(subject_count), subject_count)
        print(
            f"{subject_count} subjects, meshing:",
            measure_call(torchfos.Cohort.from_study, study)[1],
        )


def run_condyles(directory):
    """Compare the RMS vertex errors of left-out subjects, on the same aligned vertices."""
    data = np.load(COHORTS / "condyles.npz")
    cohort = torchfos.Cohort(data["faces"], data["vertices"])
    registered = torchfos.register_cohort(cohort, output=directory / "run")
    vertices, errors = registered.vertices.double().numpy(), []
    for row, expected in enumerate(vertices):
        train = np.delete(np.arange(len(cohort)), row)
        rest = torchfos.Cohort(data["faces"], data["vertices"][train])
        model = torchfos.fit_pca(rest, modes=1, output=directory / "run")
        scores = model.transform(cohort.subset([row])).filter(regex=r"shape_\d").to_numpy()[0]
        deviations = scores / model.blocks["shape"].variances ** 0.5
        for mode_count in (1, 3, 10, 30):
            linear = PCA(mode_count).fit(vertices[train].reshape(len(train), -1))
            reconstructions = {
                "momenta": model.synthesize(deviations[:mode_count].tolist())[0].vertices.numpy(),
                "linear": linear.inverse_transform(linear.transform(expected.reshape(1, -1))),
            }
            for method, points in reconstructions.items():
                error = np.linalg.norm(points.reshape(-1, 3) - expected) / len(expected) ** 0.5
                errors.append({"modes": mode_count, "method": method, "error": error})
    print(pd.DataFrame(errors).pivot_table("error", "method", "modes").round(3))


def run_hearts(directory):
    study = {
        "subjects": COHORTS / "hearts" / "subjects.csv",
        "segmentations": {"file": COHORTS / "hearts" / "{id}_ED.nii.gz", "parts": PARTS},
        "label": "diagnosis",
        "output": directory / "run",
    }
    print("pca:", measure_call(torchfos.fit_pca, study)[1])
    model, cost = measure_call(torchfos.fit, study)
    print(f"fit, after pca: {cost}; mean pairwise AUC {model.metrics['auc']:.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+")
    parser.add_argument("--output", type=Path)
    options = parser.parse_args()
    print(f"{torch.get_num_threads()} threads")
    with tempfile.TemporaryDirectory() as temporary_directory:
        for benchmark_name in options.names:
            output_directory = (options.output or Path(temporary_directory)) / benchmark_name
            output_directory.mkdir(parents=True, exist_ok=True)
            globals()[f"run_{benchmark_name}"](output_directory.resolve())
