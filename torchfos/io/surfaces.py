"""Reading surfaces."""

import warnings

import numpy as np

from torchfos.base.errors import ErrorCollector, InputError
from torchfos.base.formatting import format_indices
from torchfos.io.files import FilePath
from torchfos.io.formats.mesh_data import MeshData, check_counts
from torchfos.io.formats.registry import read_mesh_data
from torchfos.mesh.surface import Surface
from torchfos.mesh.validation import find_degenerate_faces, find_unused_vertices


def read_surface(path: FilePath) -> Surface:
    """Read a mesh, preserving the file's vertex order and triangulating polygons.

    The formats are GIFTI, FreeSurfer, VTK, VTP, PLY, OBJ (Wavefront and MNI), OFF and STL, gzipped
    or not. Zero-area faces and unused vertices are kept, and reported in a warning. A file that
    states `SPACE=LPS`, as 3D Slicer's do, is converted to RAS.
    """
    surface = extract_surface(read_mesh_data(path))
    for mask, *nouns in (
        (find_degenerate_faces(surface), "zero-area face"),
        (
            find_unused_vertices(surface.faces, len(surface.vertices)),
            "unused vertex",
            "unused vertices",
        ),
    ):
        if mask.any():
            warnings.warn(f"{path}: has {format_indices(mask, *nouns)}", stacklevel=2)
    return surface


def swap_lps_and_ras(surface: Surface) -> Surface:
    """Negate x and y, which converts either coordinate system to the other."""
    return surface.with_vertices(surface.vertices * surface.vertices.new_tensor([-1, -1, 1]))


def extract_surface(mesh_data: MeshData) -> Surface:
    """Return the file's mesh, which must have faces and finite coordinates. LPS becomes RAS."""
    path, vertices, faces = mesh_data.path, mesh_data.vertices, mesh_data.faces
    if vertices is None:
        description = (
            "per-vertex values"
            if mesh_data.arrays or mesh_data.vertex_indices is not None
            else "no mesh"
        )
        raise InputError(f"{path}: is not a surface; it contains {description}")
    if faces is None or not len(faces):
        raise InputError(f"{path}: has no faces; it is a point cloud, or is truncated")
    check_counts(path, len(vertices), len(faces))
    errors = ErrorCollector()
    with errors.collect_errors(f"{path}: "):
        surface = Surface(vertices, faces)
        if not np.isfinite(vertices).all():
            indices_text = format_indices(~np.isfinite(vertices).all(1), "vertex", "vertices")
            raise InputError(f"has NaN or infinite coordinates at {indices_text}")
    errors.raise_if_any()
    return swap_lps_and_ras(surface) if mesh_data.coordinate_system == "LPS" else surface
