"""The format-independent data that every parser returns."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from torchfos.base.errors import InputError
from torchfos.base.limits import MAX_FACES, MAX_VERTICES, check_limit


@dataclass(frozen=True)
class VertexArray:
    """(s,) `values`. For region codes, `regions` maps each code to its name.

    `is_index` marks a column of row numbers, which is not selected by default.
    """

    name: str
    values: np.ndarray
    regions: dict[int, str] | None = None
    is_index: bool = False


@dataclass(frozen=True)
class MeshData:
    """A mesh, arrays on its vertices, or both.

    Attributes
    ----------
    vertices, faces : (s, 3) and (f, 3) arrays, or None
    arrays : list of VertexArray
    structure : str
        The anatomical structure in the metadata, such as `CortexLeft`; empty if there is none.
    structures : dict of int
        For CIFTI, the vertex count of each structure, in the order in which `arrays` join them.
    vertex_indices : (m,) array or None
        For a FreeSurfer label, the indices of its vertices.
    has_vertex_order : bool
        False if the format has no vertex indices (STL).
    coordinate_system : str
        `RAS` or `LPS`, as the file or its format states; empty if neither does.
    is_sparse : bool
        Whether `arrays` omit the missing values after the last vertex that the file lists.
    optional_rows : list of int
        Rows of a text map that may be layout instead of values; the mesh's vertex count decides.
    ambiguity : str
        Why the `optional_rows` cannot be read without that count; empty if they can.
    """

    path: Path
    vertices: np.ndarray | None = None
    faces: np.ndarray | None = None
    arrays: list[VertexArray] = field(default_factory=list)
    structure: str = ""
    structures: dict[str, int] = field(default_factory=dict)
    vertex_indices: np.ndarray | None = None
    has_vertex_order: bool = True
    coordinate_system: str = ""
    is_sparse: bool = False
    optional_rows: list[int] = field(default_factory=list)
    ambiguity: str = ""


def check_counts(path: Path, vertex_count: int, face_count: int = 0) -> None:
    """Validate the counts in a file's header before memory is allocated for them."""
    if min(vertex_count, face_count) < 0:
        raise ValueError("negative count in the header")
    check_limit(vertex_count, MAX_VERTICES, "vertices", path)
    check_limit(face_count, MAX_FACES, "faces", path)


def split_columns(name: str, values: np.ndarray) -> list[VertexArray]:
    """Convert (s,) or (s, k) `values` to one VertexArray per column."""
    columns = values.reshape(len(values), -1).T
    if len(columns) == 1:
        return [VertexArray(name, columns[0])]
    return [
        VertexArray(f"{name} {position}".strip(), column)
        for position, column in enumerate(columns, 1)
    ]


def split_volume_frames(path: Path, volume: np.ndarray) -> list[VertexArray]:
    """Return the frames of an MGH or NIfTI array whose first three axes form one vertex axis."""
    width, height, depth = (*volume.shape, 1, 1)[:3]
    is_reshaped = height == 1 and width > depth  # FreeSurfer folds long maps: 27307 x 1 x 6.
    if sum(size > 1 for size in (width, height, depth)) > 1 and not is_reshaped:
        shape = " x ".join(map(str, volume.shape))
        raise InputError(
            f"{path}: is a volume of {shape} voxels, not a map on a surface; sample it onto the "
            "surface first (mri_vol2surf, or wb_command -volume-to-surface-mapping). To mesh a "
            "label map, list it under `segmentations`"
        )
    return split_columns("", np.asarray(volume).reshape(width * height * depth, -1, order="F"))
