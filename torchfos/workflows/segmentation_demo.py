"""A simulated cohort of label volumes: a curved organ with a wide head, like a hippocampus.

Subjects vary in the organ's bend and the width of its head, and have their own pose and thick
slices. Patients have a narrower head.
"""

from pathlib import Path

import numpy as np
import pandas as pd
from scipy.spatial.transform import Rotation
lazy import nibabel

from torchfos.store.run_directory import RunDirectory

#: The columns of `subjects.csv` that hold the planted modes, by descending variance.
PLANTED_COLUMNS = ("bend", "head_width")

_SHAPE, _SPACING = (56, 40, 24), np.array([1.0, 1.0, 1.5])
_STUDY_TEXT = """\
# Copy this file beside your own data, and change the names.
subjects: subjects.csv
segmentations: seg/{id}.nii.gz
label: {column: group, positive: patient}  # `torchfos pca` needs no label.
keep_size: true
output: run
"""


def write_segmentation_demo(directory: Path, subject_count: int = 30) -> Path:
    """Write the volumes, a subject table and a study file; return the study file's path."""
    RunDirectory.create(directory, "demo")
    (directory / "seg").mkdir(exist_ok=True)
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"id": [f"sub-{i + 1:02}" for i in range(subject_count)]})
    table["group"] = np.resize(["control", "patient"], subject_count)
    table["head_width"] = rng.normal(0.45 - 0.2 * (table.group == "patient"), 0.06).round(3)
    bend = rng.normal(size=subject_count)
    # Principal scores are uncorrelated in the sample, so the planted ones must be too.
    bend -= np.polyval(np.polyfit(table.head_width, bend, 1), table.head_width)
    table["bend"] = (8 + 3 * bend / bend.std()).round(2)
    for subject in table.to_dict("records"):
        affine = np.diag([*_SPACING, 1])
        affine[:3, 3] = rng.random(3) - np.multiply(_SHAPE, _SPACING) / 2
        points = nibabel.affines.apply_affine(affine, np.moveaxis(np.indices(_SHAPE), 0, -1))
        x, y, z = np.moveaxis(
            points @ Rotation.from_rotvec(rng.normal(0, 0.1, 3)).as_matrix(), 3, 0
        )
        x, width = x / 21, 1 + subject["head_width"] * np.tanh(x / 8)
        y, z = y - subject["bend"] * (x**2 - 0.4), z - 3 * x**3
        mask = x**2 + (y / 7 / width) ** 2 + (z / 5 / width) ** 2 < 1
        affine[:3, 3] += rng.normal(0, 20, 3)
        image = nibabel.Nifti1Image(mask.astype(np.uint8), affine)
        image.to_filename(directory / "seg" / f"{subject['id']}.nii.gz")
    table.to_csv(directory / "subjects.csv", index=False)
    study_path = directory / "segmentations.yaml"
    if not study_path.exists():  # The user may have edited it.
        study_path.write_text(_STUDY_TEXT, "utf-8")
    return study_path


def compute_mode_correlations(directory: Path) -> dict[str, float]:
    """Return the absolute correlation of each planted column with its mode's scores."""
    table = pd.read_csv(directory / "subjects.csv").merge(
        pd.read_csv(directory / "run/pca/scores.csv")
    )
    return {
        name: abs(table[name].corr(table[f"shape_{number}"]))
        for number, name in enumerate(PLANTED_COLUMNS, 1)
    }
