"""nilearn's copy of fsaverage5, and the coarser meshes that its first vertices form."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
lazy from scipy.spatial import ConvexHull

from torchfos.io.formats.registry import read_mesh_data
from torchfos.io.surfaces import extract_surface
from torchfos.mesh.surface import Surface

FSAVERAGE5_VERTEX_COUNT = 10242


def get_fsaverage5_path(name: str, hemisphere: str) -> Path:
    """Return the file of `name` (`sphere`, `white`, `pial`, `thick`) for `left` or `right`."""
    # Importing nilearn would take seconds.
    package = Path(find_spec("nilearn").origin).parent  # type: ignore[union-attr, arg-type]
    return package / "datasets" / "data" / "fsaverage5" / f"{name}_{hemisphere}.gii.gz"


def read_fsaverage5_midthickness(hemisphere: str) -> Surface:
    """Return the mean of the white and pial surfaces of `left` or `right`."""
    white, pial = (
        extract_surface(read_mesh_data(get_fsaverage5_path(name, hemisphere)))
        for name in ("white", "pial")
    )
    return white.with_vertices((white.vertices + pial.vertices) / 2)


def coarsen_icosphere(sphere: Surface, vertex_count: int) -> Surface:
    """Triangulate the first `vertex_count` vertices of `sphere`, with outward faces."""
    if len(sphere.vertices) == vertex_count:
        return sphere
    vertices = sphere.vertices[:vertex_count]
    points = torch.nn.functional.normalize(vertices.double(), dim=1).numpy()
    faces = np.sort(ConvexHull(points).simplices)
    faces = faces[np.lexsort(faces.T)]  # The order then does not depend on Qhull's version.
    is_inward = np.linalg.det(points[faces]) < 0
    faces[is_inward] = faces[is_inward, ::-1]
    return Surface(vertices, faces)
