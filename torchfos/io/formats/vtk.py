"""VTK, VTP and STL files, read by pyvista."""

import re
import threading
from typing import Any

import numpy as np
import pyvista as pv

from torchfos.base.limits import MAX_FACES, MAX_VERTICES, check_limit
from torchfos.io.files import InputFile
from torchfos.io.formats.mesh_data import MeshData, check_counts, split_columns
from torchfos.io.formats.obj_off import check_last_face_complete
from torchfos.mesh.converters import extract_triangles

# VTK reports errors through one window for the whole process.
_READER_LOCK = threading.Lock()

_KEYWORDS_WITH_COUNTS = (
    rb"POLYGONS|TRIANGLE_STRIPS|LINES|VERTICES|CELLS|CELL_TYPES|POINT_DATA|CELL_DATA|POINTS"
)


def parse_legacy_vtk(file: InputFile) -> MeshData:
    """Parse a legacy `.vtk` file."""
    if not re.search(rb"(?i)\sDATASET\s+(POLYDATA|UNSTRUCTURED_GRID)\s", file.data[:1024]):
        raise ValueError("the DATASET is neither POLYDATA nor UNSTRUCTURED_GRID")
    # VTK crashes on cells that are laid out for another version than the one declared.
    has_offsets_layout = bool(re.match(rb"# vtk DataFile Version [5-9]\.\d", file.data))
    if has_offsets_layout != (b"\nOFFSETS " in file.data):
        raise ValueError("the cell layout does not match the declared version")
    for key, count, size in re.findall(rb"\n(%b) +(\d+) *(\d*)" % _KEYWORDS_WITH_COUNTS, file.data):
        check_counts(file.path, int(count) if key == b"POINTS" else 0, int(count))
        if max(int(count), int(size or 0)) > len(file.data):
            raise ValueError(f"the {key.decode()} count exceeds the file size")
    is_ascii, data = re.search(rb"\sASCII\s", file.data[:1024]), None
    if is_ascii and b"\nCOLOR_SCALARS " in file.data:  # VTK would scale ITK's values to bytes.
        replacement = rb"\nSCALARS \1 float \2\nLOOKUP_TABLE default"
        data = re.sub(rb"\nCOLOR_SCALARS +(\S+) +(\d+)", replacement, file.data)
    mesh_data = _run_reader(file, pv.VTKDataSetReader, data)
    if not mesh_data.arrays and is_ascii:
        check_last_face_complete(file, mesh_data.faces)
    return mesh_data


def parse_vtp(file: InputFile) -> MeshData:
    """Parse a `.vtp` file."""
    if b"</VTKFile>" not in file.data[-200:]:
        raise ValueError("no closing </VTKFile> tag")
    for key, count in re.findall(rb"NumberOf(\w+)\s*=\s*[\"']\s*(\d+)", file.data):
        limit = MAX_VERTICES if key == b"Points" else MAX_FACES
        check_limit(int(count), limit, key.decode().lower(), file.path)
    return _run_reader(file, pv.XMLPolyDataReader)


def parse_stl(file: InputFile) -> MeshData:
    """Parse an STL file, which stores corner positions and no vertex indices."""
    count = int.from_bytes(file.data[80:84], "little")
    if len(file.data) != 84 + 50 * count:
        if not (
            file.data.lstrip()[:5].lower() == b"solid" and b"endsolid" in file.data[-512:].lower()
        ):
            raise ValueError("the size does not match the face count, and `endsolid` is missing")
        count = file.data.count(b"endfacet")
    check_counts(file.path, 0, count)
    mesh_data = _run_reader(file, pv.STLReader)
    return MeshData(file.path, mesh_data.vertices, mesh_data.faces, has_vertex_order=False)


def _run_reader(file: InputFile, reader: Any, data: bytes | None = None) -> MeshData:
    with (
        _READER_LOCK,
        file.use_uncompressed_path(data) as name,
        pv.vtk_verbosity("off"),
        pv.VtkErrorCatcher(send_to_logging=False) as error_catcher,
    ):
        algorithm = reader(name).reader  # pyvista's `read` would log each error as well.
        algorithm.Update()
    if error_catcher.events:  # VTK continues after an error, and returns partial data.
        raise ValueError(error_catcher.events[0].alert)
    mesh = pv.wrap(algorithm.GetOutputDataObject(0), validate=False)
    arrays = [
        column
        for name, values in mesh.point_data.items()
        if values.dtype.kind in "biuf"
        for column in split_columns(name, np.array(values))
    ]
    vertices, faces = np.array(mesh.points), extract_triangles(mesh)
    system = str(mesh.field_data["SPACE"][0]) if "SPACE" in mesh.field_data else ""
    system = system if system in ("RAS", "LPS") else ""
    return MeshData(file.path, vertices, faces, arrays, coordinate_system=system)
