"""Format detection. A format's libraries are imported only when such a file is read."""

import io
import re
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from torchfos.io.files import FilePath, InputFile, read_file
from torchfos.io.formats.mesh_data import MeshData, split_columns
lazy from torchfos.io.formats.freesurfer import (
    is_quad_surface,
    parse_annot,
    parse_curv,
    parse_label,
    parse_mgh,
    parse_quad_surface,
    parse_surface,
)
lazy from torchfos.io.formats.gifti import parse_gifti
lazy from torchfos.io.formats.nifti import parse_nifti
lazy from torchfos.io.formats.obj_off import parse_asc, parse_obj, parse_off
lazy from torchfos.io.formats.ply import parse_ply
lazy from torchfos.io.formats.text_map import parse_text_map
lazy from torchfos.io.formats.vtk import parse_legacy_vtk, parse_stl, parse_vtp

_RAS_FORMATS = ("GIFTI", "a FreeSurfer surface", "FreeSurfer ASCII")


def read_mesh_data(path: FilePath) -> MeshData:
    """Read a surface, map, mask or atlas file."""
    file = read_file(path)
    format_name, parse = _detect_format(file)
    with file.wrap_parse_errors(format_name):
        mesh_data = parse(file)
    if format_name in _RAS_FORMATS:
        return replace(mesh_data, coordinate_system="RAS")
    # 3D Slicer and Mimics state it in the header comment of VTK, PLY, OBJ and STL files.
    if match := re.search(rb"\bSPACE=(RAS|LPS)", file.data[:1024]):
        return replace(mesh_data, coordinate_system=match[1].decode())
    return mesh_data


def _detect_format(file: InputFile) -> tuple[str, Callable[[InputFile], MeshData]]:
    """Return the format's name for error messages, and its parser."""
    # FreeSurfer's files are identified by their magic bytes, regardless of file name.
    match file.data[:3], file.suffix:
        case b"\xff\xff\xfe", _:
            return "a FreeSurfer surface", parse_surface
        case b"\xff\xff\xfd", _:
            return "a FreeSurfer surface", parse_quad_surface
        case b"\xff\xff\xff", _ if is_quad_surface(file.data):
            return "a FreeSurfer surface", parse_quad_surface
        case b"\xff\xff\xff", _:
            return "a FreeSurfer curv map", parse_curv
        case _, ".gii":
            return "GIFTI", parse_gifti
        case _, ".nii":
            return "CIFTI or NIfTI", parse_nifti
        case _, ".mgh" | ".mgz":
            return "MGH", parse_mgh
        case _, ".annot":
            return "a FreeSurfer annotation", parse_annot
        case _, ".label":
            return "a FreeSurfer label", parse_label
        case _, ".asc" if file.data.startswith(b"#!ascii"):
            return "FreeSurfer ASCII", parse_asc
        case _, ".vtk":
            return "VTK", parse_legacy_vtk
        case _, ".vtp":
            return "VTP", parse_vtp
        case _, ".stl":
            return "STL", parse_stl
        case _, ".ply":
            return "PLY", parse_ply
        case _, ".obj":
            return "OBJ", parse_obj
        case _, ".off":
            return "OFF", parse_off
        case _, ".npy":
            return "a NumPy array", _parse_npy
        case _, ".txt" | ".csv" | ".tsv" | ".dat" | ".1d" | ".asc":
            return "a list of numbers", parse_text_map
    return "a surface or a map", _reject_unknown_format


def _parse_npy(file: InputFile) -> MeshData:
    values = np.lib.format.read_array(io.BytesIO(file.data), allow_pickle=False)
    if values.dtype.kind not in "biuf" or values.squeeze().ndim not in (1, 2):
        raise ValueError(f"it contains {values.dtype} of shape {values.shape}")
    return MeshData(file.path, arrays=split_columns("", values.squeeze()))


def _reject_unknown_format(file: InputFile) -> MeshData:
    raise ValueError(
        "it has no FreeSurfer magic bytes, and its extension is not one of gii, nii, mgh, "
        "mgz, annot, label, asc, vtk, vtp, stl, ply, obj, off, npy, txt or csv"
    )
