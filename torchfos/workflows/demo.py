"""A simulated cohort on a real cortex (fsaverage, which nilearn ships), as ordinary files.

Each subject differs from the template by a smooth random deformation and thickness, a pose and a
size. Patients also have a thinner left temporal lobe and a bulge in the right parietal lobe.

Shape is tested with its size, so intracranial volume (`icv`) is a covariate. Without it, the
groups' mean sizes differ by about 2% by chance, which displaces the whole cortex by over 1 mm.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.spatial.distance import cdist
from scipy.spatial.transform import Rotation

from torchfos.io.fsaverage import coarsen_icosphere, get_fsaverage5_path
from torchfos.io.maps import read_map
from torchfos.io.surfaces import read_surface
from torchfos.io.writers import write_map, write_surface
from torchfos.mesh.surface import Surface
from torchfos.store.layout import FIT_RESULT_FILE
from torchfos.store.results import read_fit_result
from torchfos.store.run_directory import RunDirectory
from torchfos.workflows.blocks import SHAPE

_SUBJECT_COUNT = 80
_VERTEX_COUNT = 2562  # fsaverage5's first vertices are a coarser icosahedral mesh.
_HEMISPHERE_LETTERS = {"left": "L", "right": "R"}

_STUDY_TEXT = """\
# Copy this file beside your own data, and change the names.
subjects: participants.tsv
id: participant_id
label: {column: group, positive: patient}
surfaces:
  left: surf/{id}.L.midthickness.surf.gii
  right: surf/{id}.R.midthickness.surf.gii
maps:
  thickness:
    left: surf/{id}.L.thickness.shape.gii
    right: surf/{id}.R.thickness.shape.gii
mask:
  left: surf/L.cortex.shape.gii
  right: surf/R.cortex.shape.gii
covariates: [age, icv]          # With intracranial volume, shapes are compared at one head size.
units: {thickness: mm, age: years, icv: mL}
registration: {tolerance: 0.2}  # In mm. The default is more exact, and slower.
output: run
"""


@dataclass(frozen=True, eq=False)
class _Cortex:
    """Both hemispheres, in mm: (s, 3) vertices, each hemisphere's faces, and (s,) thickness."""

    vertices: np.ndarray
    faces: list[np.ndarray]
    thickness: np.ndarray

    @classmethod
    def from_fsaverage(cls) -> Self:
        vertices, faces, thickness = [], [], []
        for side in _HEMISPHERE_LETTERS:
            white, pial, sphere = (
                read_surface(get_fsaverage5_path(name, side))
                for name in ("white", "pial", "sphere")
            )
            faces.append(coarsen_icosphere(sphere, _VERTEX_COUNT).faces.numpy())
            vertices.append(((white.vertices + pial.vertices) / 2)[:_VERTEX_COUNT].numpy())
            thickness.append(read_map(get_fsaverage5_path("thick", side))[:_VERTEX_COUNT].numpy())
        return cls(np.vstack(vertices), faces, np.hstack(thickness))

    @property
    def mask(self) -> np.ndarray:
        """(s,) bool, False on the medial wall."""
        return self.thickness > 1

    def evaluate_gaussians(self, centers: ArrayLike, width: float) -> np.ndarray:
        """Return the (s, m) values at the vertices of Gaussians around (m, 3) `centers`."""
        return np.exp(-cdist(self.vertices, centers, "sqeuclidean") / width**2)

    def compute_planted_effects(self) -> dict[str, np.ndarray]:
        """Return patients minus controls: the (s, 3) displacement and the (s,) thickness."""
        thinning = -0.5 * self.evaluate_gaussians([[-55, -20, -15]], 20)[:, 0] * self.mask
        bulge = 5 * self.evaluate_gaussians([[42, -55, 45]], 22) * np.array([0.6, -0.48, 0.64])
        return {SHAPE: bulge, "thickness": thinning}


def write_demo(directory: Path) -> Path:
    """Write the cohort, the planted effects and a study file; return the study file's path."""
    RunDirectory.create(directory, "demo")
    (directory / "surf").mkdir(exist_ok=True)
    cortex, rng = _Cortex.from_fsaverage(), np.random.default_rng(0)
    effects = cortex.compute_planted_effects()
    table = pd.DataFrame({"participant_id": [f"sub-{i + 1:02}" for i in range(_SUBJECT_COUNT)]})
    table["group"] = np.resize(["control", "patient"], _SUBJECT_COUNT)
    table["age"] = rng.integers(55, 85, _SUBJECT_COUNT)
    modes = cortex.evaluate_gaussians(rng.choice(cortex.vertices, 1500), 8)
    modes /= np.sqrt(np.square(modes).sum(1).mean())  # Unit variance, averaged over vertices.
    scales = []
    for subject_id, group, age in table.itertuples(index=False):
        severity = (group == "patient") * rng.normal(1, 0.25)
        noise = modes @ rng.normal(size=(modes.shape[1], 4))
        vertices = cortex.vertices + 0.5 * noise[:, :3] + severity * effects[SHAPE]
        rotation = Rotation.from_rotvec(rng.normal(0, 0.05, 3))
        scales.append(rng.normal(1, 0.05))
        vertices = rotation.apply(vertices) * scales[-1] + rng.normal(0, 5, 3)
        thickness = cortex.thickness + severity * effects["thickness"] - 0.004 * (age - 70)
        thickness += 0.07 * noise[:, 3] + rng.normal(0, 0.1, len(vertices))
        for index, (side, letter) in enumerate(_HEMISPHERE_LETTERS.items()):
            stem = f"{directory}/surf/{subject_id}.{letter}"
            surface = Surface(np.split(vertices, 2)[index], cortex.faces[index])
            values = np.split(thickness * cortex.mask, 2)[index]
            write_surface(f"{stem}.midthickness.surf.gii", surface, part=side)
            write_map(f"{stem}.thickness.shape.gii", {"thickness": values}, side)
    for index, (side, letter) in enumerate(_HEMISPHERE_LETTERS.items()):
        mask = np.split(cortex.mask * 1.0, 2)[index]
        write_map(directory / "surf" / f"{letter}.cortex.shape.gii", mask, side)
        maps = {name: np.split(values, 2)[index] for name, values in effects.items()}
        write_map(directory / f"{side}.planted.func.gii", maps, side)
    table["icv"] = (np.power(scales, 3) * rng.normal(1500, 30, _SUBJECT_COUNT)).astype(int)
    table.to_csv(directory / "participants.tsv", sep="\t", index=False)
    study_path = directory / "study.yaml"
    if not study_path.exists():  # The user may have edited it.
        study_path.write_text(_STUDY_TEXT, "utf-8")
    return study_path


def compute_effect_correlations(directory: Path) -> dict[str, tuple[float, ...]]:
    """Return the correlations of each block's direction and pattern with its planted effect."""
    effects = _Cortex.from_fsaverage().compute_planted_effects()
    return {
        name: tuple(
            float(np.corrcoef(effects[name].ravel(), np.nan_to_num(field).ravel())[0, 1])
            for field in (maps.direction, maps.pattern)
        )
        for name, maps in read_fit_result(directory / "run" / FIT_RESULT_FILE).blocks.items()
    }
