"""Simulated maps on a sphere, and Workbench as a reference."""

import shutil
import subprocess

import nibabel
import numpy as np
import pytest

from helpers.meshes import sphere
from torchfos.io.writers import write_map, write_surface

SPHERE = sphere(160, radius=50)
UNIT = SPHERE.vertices.numpy() / 50
PATCH = np.exp(-np.square(UNIT - UNIT[80]).sum(1) / 0.3)
_BLUR = np.exp(-np.square(UNIT[:, None] - UNIT).sum(2) / 0.1)
_BLUR /= np.linalg.norm(_BLUR, axis=0)

requires_workbench = pytest.mark.skipif(not shutil.which("wb_command"), reason="needs wb_command")


def draw_noise(rng, count):
    """Return (count, 160) partly smooth maps with unit variance at each vertex."""
    smooth, white = rng.normal(size=(2, count, len(UNIT)))
    return 0.8 * smooth @ _BLUR + 0.6 * white


def run_workbench(directory, command, surface, maps, mask, *arguments):
    """Return the result of a `wb_command -metric-*` operation on (n, s) `maps` within `mask`."""
    write_surface(directory / "mesh.surf.gii", surface)
    write_map(directory / "input.func.gii", {str(row): values for row, values in enumerate(maps)})
    write_map(directory / "mask.func.gii", np.asarray(mask, float))
    paths = ["mesh.surf.gii", "input.func.gii", *arguments, "-roi", "mask.func.gii"]
    subprocess.run(["wb_command", command, *paths], cwd=directory, check=True)
    return np.array([array.data for array in nibabel.load(directory / "output.func.gii").darrays])
