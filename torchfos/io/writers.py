"""Writing surfaces and maps as GIFTI (for Workbench and Freeview) and VTP (for ParaView)."""

import html
from collections.abc import Mapping
from pathlib import Path

import numpy as np
lazy import pyvista as pv
lazy from nibabel import gifti
lazy from vtkmodules.vtkIOXML import vtkXMLPolyDataWriter

from torchfos.base.arrays import Array, as_tensor
from torchfos.base.errors import InputError
from torchfos.base.formatting import replace_control_characters
from torchfos.io.files import FilePath
from torchfos.io.surfaces import swap_lps_and_ras
from torchfos.mesh.structures import infer_structure
from torchfos.mesh.surface import DEFAULT_PART_NAME, Surface


def write_surface(
    path: FilePath,
    surface: Surface,
    arrays: Mapping[str, Array] | None = None,
    part: str = DEFAULT_PART_NAME,
    coordinate_system: str = "",
) -> None:
    """Write a surface as `.surf.gii`, or as `.vtp` with (s,) or (s, k) point `arrays`.

    GIFTI gets the anatomical structure that the name `part`, such as `left`, denotes. A VTP
    file states a `coordinate_system` as 3D Slicer does; for `LPS`, it is converted from RAS.
    """
    path = Path(path)
    vertices, faces = _to_32_bit(surface.vertices), _to_32_bit(surface.faces)
    if path.suffix == ".vtp":
        mesh = pv.PolyData.from_regular_faces(vertices, faces)
        if coordinate_system == "LPS":
            mesh.points = _to_32_bit(swap_lps_and_ras(surface).vertices)
        if coordinate_system:
            mesh.field_data["SPACE"] = [coordinate_system]
        for name, values in (arrays or {}).items():  # VTK does not escape XML.
            mesh.point_data[html.escape(replace_control_characters(name))] = _to_32_bit(values)
        # VTK crashes if the disk fills while it writes, so it writes to memory.
        writer = vtkXMLPolyDataWriter(
            input_data=mesh, write_to_output_string=True, data_mode=vtkXMLPolyDataWriter.Binary
        )
        writer.Write()
        path.write_text(writer.GetOutputString(), "utf-8")
    elif path.suffix == ".gii" and not arrays:
        metadata = _build_structure_metadata(part) | {"GeometricType": "Anatomical"}
        points = gifti.GiftiDataArray(vertices, "NIFTI_INTENT_POINTSET", meta=metadata)
        _save_gifti(path, [points, gifti.GiftiDataArray(faces, "NIFTI_INTENT_TRIANGLE")], part)
    else:
        raise InputError(f"{path}: a surface is written as .gii, or with point arrays as .vtp")


def write_map(
    path: FilePath, maps: Array | Mapping[str, Array], part: str = DEFAULT_PART_NAME
) -> None:
    """Write (s,) values, or several by name, as `.shape.gii` or `.func.gii`.

    An (s, 3) field becomes three maps, whose names end in x, y and z.
    """
    path = Path(path)
    if path.suffix != ".gii":
        raise InputError(f"{path}: a map is written as .shape.gii or .func.gii")
    named_maps = maps if isinstance(maps, Mapping) else {path.name.partition(".")[0]: maps}
    intent = "NIFTI_INTENT_NONE" if path.name.endswith(".func.gii") else "NIFTI_INTENT_SHAPE"
    arrays = []
    for name, map_values in named_maps.items():
        values = _to_32_bit(map_values).astype(np.float32)
        names = [name] if values.ndim == 1 else [f"{name} {axis}" for axis in "xyz"]
        for column_name, column in zip(names, values.reshape(len(values), -1).T, strict=True):
            metadata = {"Name": replace_control_characters(column_name)}
            arrays.append(gifti.GiftiDataArray(column, intent, meta=metadata))
    _save_gifti(path, arrays, part)


def _to_32_bit(values: Array) -> np.ndarray:
    """Convert to float32 or int32, as other programs cannot read 64-bit GIFTI."""
    array = as_tensor(values).numpy(force=True)
    return np.ascontiguousarray(array, np.float32 if array.dtype.kind == "f" else np.int32)


def _build_structure_metadata(part: str) -> dict[str, str]:
    return {"AnatomicalStructurePrimary": infer_structure(part)}


def _save_gifti(path: Path, arrays: list[gifti.GiftiDataArray], part: str) -> None:
    image = gifti.GiftiImage(
        meta=gifti.GiftiMetaData(_build_structure_metadata(part)), darrays=arrays
    )
    path.write_bytes(image.to_bytes())
