"""Conversion of other libraries' meshes, which are recognized by their attributes."""

from collections.abc import Mapping
from typing import Any

import numpy as np
lazy import pyvista as pv

from torchfos.base.errors import InputError
from torchfos.mesh.polygons import triangulate_polygons, triangulate_strips
from torchfos.mesh.surface import Surface, join_parts


def is_mesh(value: Any) -> bool:
    """Return whether `value` is a mesh object with its own faces, or a (vertices, faces) pair."""
    if isinstance(value, tuple) and len(value) == 2:
        return not is_mesh(value[0]) and _is_index_matrix(value[1])
    return isinstance(value, Surface | Mapping) or any(
        hasattr(value, name) for name in ("point_data", "coordinates", "parts", "mesh")
    )


def _is_index_matrix(value: Any) -> bool:
    if isinstance(value, list) and value and isinstance(value[0], list | tuple):
        return all(isinstance(index, int) for index in value[0])
    return getattr(value, "ndim", 0) == 2 and "int" in str(value.dtype)


def get_points(value: Any) -> Any:
    """Return the vertices of a mesh, and any other value unchanged."""
    return convert_mesh(value).vertices if is_mesh(value) else value


def convert_mesh(mesh: Any) -> Surface:
    """Convert a pyvista or nilearn mesh, a (vertices, faces) pair, or a dict of named parts."""
    mesh = getattr(mesh, "mesh", mesh)
    if isinstance(mesh, Surface):
        return mesh
    if isinstance(parts := getattr(mesh, "parts", mesh), Mapping):
        return join_parts({name: convert_mesh(part) for name, part in parts.items()})
    if hasattr(mesh, "point_data"):
        return Surface(mesh.points, extract_triangles(mesh))
    if hasattr(mesh, "coordinates"):
        return Surface(mesh.coordinates, mesh.faces)
    if isinstance(mesh, tuple) and len(mesh) == 2:
        return Surface(*mesh)
    raise InputError(
        f"a {type(mesh).__name__} is not a mesh; pass a Surface, a pair of vertices and faces, "
        "or a pyvista or nilearn mesh"
    )


def extract_triangles(mesh: Any) -> np.ndarray:
    """Return the (f, 3) triangles of a pyvista mesh's polygons and strips."""
    if isinstance(mesh, pv.PolyData):
        strips = triangulate_strips(*_get_cell_arrays(mesh.GetStrips()))
        return np.concatenate([triangulate_polygons(*_get_cell_arrays(mesh.GetPolys())), strips])
    # VTK filters crash on the invalid vertex indices of a corrupt file, so none is used.
    grid = mesh if isinstance(mesh, pv.UnstructuredGrid) else mesh.cast_to_unstructured_grid()
    polygon_types = [pv.CellType.TRIANGLE, pv.CellType.POLYGON, pv.CellType.QUAD]
    if not np.isin(grid.celltypes, polygon_types).all():
        raise InputError("its cells are not all polygons; extract its surface first")
    return triangulate_polygons(*_get_cell_arrays(grid.GetCells()))


def _get_cell_arrays(cells: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the sizes and the concatenated corners of a vtkCellArray."""
    offsets, corners = (
        np.array(pv.convert_array(array), np.int64)
        for array in (cells.GetOffsetsArray(), cells.GetConnectivityArray())
    )
    if len(corners) and (offsets[-1] != len(corners) or (np.diff(offsets) < 0).any()):
        raise ValueError("the cell offsets are inconsistent")
    return np.diff(offsets), corners
