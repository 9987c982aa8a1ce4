"""Reading per-vertex values."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from torchfos.base.arrays import as_floats
from torchfos.base.errors import InputError
from torchfos.base.formatting import format_list, suggest_name
from torchfos.io.files import FilePath
from torchfos.io.formats.mesh_data import MeshData, VertexArray, check_counts
from torchfos.io.formats.registry import read_mesh_data
from torchfos.mesh.structures import match_structure
from torchfos.mesh.surface import DEFAULT_PART_NAME


def read_map(
    path: FilePath, array: str | int | None = None, part: str = DEFAULT_PART_NAME
) -> torch.Tensor:
    """Read (s,) float values, one per vertex.

    The formats are GIFTI, FreeSurfer curv and MGH/MGZ, CIFTI, text, npy, and the point arrays of
    VTK, VTP and PLY surfaces, gzipped or not.

    Parameters
    ----------
    array
        The map's name or 1-based position, if the file has several.
    part
        For CIFTI, a structure such as `left`. By default all its surfaces are joined, left before
        right. Vertices that the file omits, such as the medial wall, are NaN.
    """
    return as_floats(select_array(read_mesh_data(path), array, [part]).values)


def select_array(
    mesh_data: MeshData,
    array: str | int | None,
    parts: Sequence[str],
    vertex_count: int | None = None,
) -> VertexArray:
    """Select an array by name or 1-based position; for CIFTI, only the structures in `parts`.

    The mesh's `vertex_count` resolves the length of a sparse file, or of text with empty rows.
    """
    path, names = mesh_data.path, [entry.name for entry in mesh_data.arrays]
    if not names:
        if mesh_data.vertex_indices is not None:
            raise InputError(f"{path}: lists vertex indices, not values; use it as a `mask`")
        description = (
            "a surface without point arrays" if mesh_data.vertices is not None else "no values"
        )
        raise InputError(f"{path}: is not a map; it contains {description}")
    choices = format_list(
        [f"'{name}'" if name else position for position, name in enumerate(names, 1)]
    )
    positions = [index for index, entry in enumerate(mesh_data.arrays, 1) if not entry.is_index]
    if array is None and len(positions) > 1:
        raise InputError(f"{path}: contains {len(names)} maps ({choices}); select one with `array`")
    key = str(max(positions, default=1) if array is None else array)
    if array is not None and names.count(key) == 1:
        selected = mesh_data.arrays[names.index(key)]
    elif key.isdecimal() and 1 <= int(key) <= len(names):
        selected = mesh_data.arrays[int(key) - 1]
    elif key in names:
        raise InputError(f"{path}: several maps are named '{key}'; use a position as `array`")
    else:
        raise InputError(f"{path}: has no map '{key}'{suggest_name(key, names)}; it has {choices}")
    check_counts(path, len(selected.values))
    if not len(selected.values) or selected.values.dtype.kind not in "biuf":
        raise InputError(f"{path}: is not a map; it contains no real numbers")
    if mesh_data.structures and list(parts) != [DEFAULT_PART_NAME]:
        return replace(selected, values=_select_structures(mesh_data, selected.values, parts))
    return replace(selected, values=_resolve_length(mesh_data, selected.values, vertex_count))


def _select_structures(mesh_data: MeshData, values: np.ndarray, parts: Sequence[str]) -> np.ndarray:
    split_indices = np.cumsum(list(mesh_data.structures.values()))[:-1]
    structure_values = dict(zip(mesh_data.structures, np.split(values, split_indices), strict=True))
    selected = []
    for part in parts:
        if (structure := match_structure(part, structure_values)) is None:
            raise InputError(
                f"{mesh_data.path}: has no structure for the part '{part}'; name each part after "
                f"one of {format_list([name.lower() for name in structure_values])}"
            )
        selected.append(structure_values[structure])
    return np.concatenate(selected)


def _resolve_length(
    mesh_data: MeshData, values: np.ndarray, vertex_count: int | None
) -> np.ndarray:
    if vertex_count is None:
        if mesh_data.ambiguity:
            raise InputError(f"{mesh_data.path}: {mesh_data.ambiguity}")
    elif mesh_data.is_sparse and len(values) < vertex_count:
        return np.pad(values, (0, vertex_count - len(values)), constant_values=np.nan)
    elif mesh_data.optional_rows and len(values) - len(mesh_data.optional_rows) == vertex_count:
        return np.delete(values, mesh_data.optional_rows)
    return values
