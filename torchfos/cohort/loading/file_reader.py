"""Reading the files that a study names, as surfaces and as values on those surfaces."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

import numpy as np
import torch

from torchfos.base.errors import ErrorCollector, InputError
from torchfos.config.study import ArraySource
from torchfos.io.formats.mesh_data import MeshData, VertexArray
from torchfos.io.formats.registry import read_mesh_data
from torchfos.io.fsaverage import get_fsaverage5_path
from torchfos.io.maps import select_array
from torchfos.io.path_patterns import PathPattern
from torchfos.io.surfaces import extract_surface
from torchfos.mesh.structures import FSAVERAGE5, infer_hemisphere
from torchfos.mesh.surface import DEFAULT_PART_NAME, Surface, join_parts
from torchfos.mesh.validation import have_same_faces, have_same_mesh

_RESAMPLING_HINT = (
    "If one is in the subject's native space and the other on a template, resample both to one "
    "mesh (wb_command -surface-resample and -metric-resample, or the study key `freesurfer`)"
)


@dataclass(frozen=True)
class LoadedSurface:
    """A surface, and the parsed file of each part that was read directly from one."""

    surface: Surface
    part_files: dict[str, MeshData] = field(default_factory=dict)

    @property
    def coordinate_systems(self) -> dict[str, Path]:
        """For each system that the files state, one such file; the empty key is for none."""
        return {file.coordinate_system: file.path for file in self.part_files.values()}

    def format_paths(self) -> str:
        return ", ".join(str(file.path) for file in self.part_files.values())


class FileReader:
    """Reads each file at most once. `locate` resolves patterns; by default, for no subject.

    Without `convert_lps`, the coordinate system that a file states is ignored.
    """

    def __init__(
        self, locate: Callable[[str], Path] | None = None, convert_lps: bool = True
    ) -> None:
        self.locate = locate or (lambda pattern: PathPattern(pattern).format_path())
        self._read_cached = cache(read_mesh_data if convert_lps else _read_unconverted)

    def read_file(self, pattern: str, part: str) -> MeshData:
        """Read the file of a `part`; its metadata must not name the opposite hemisphere."""
        file = self._read_cached(self.locate(pattern))
        if {infer_hemisphere(part), infer_hemisphere(file.structure)} == {"Left", "Right"}:
            raise InputError(
                f"{file.path}: has the structure {file.structure}, but is given as the part "
                f"'{part}'; are the hemispheres swapped?"
            )
        return file

    def read_surface(self, patterns: Mapping[str, Sequence[str]]) -> LoadedSurface:
        """Read each part as the mean of the surfaces in its files."""
        parts, part_files, errors = {}, dict[str, MeshData](), ErrorCollector()
        all_files: list[MeshData] = []
        for part, layer_patterns in patterns.items():
            with errors.collect_errors():
                files = [self.read_file(pattern, part) for pattern in layer_patterns]
                if any(files[0] is file for file in part_files.values()):
                    raise InputError(f"{files[0].path}: is given for two parts")
                parts[part], part_files[part] = _average_surfaces(files), files[0]
                all_files += files
        errors.raise_if_any()
        check_coordinate_systems({file.coordinate_system: file.path for file in all_files})
        return LoadedSurface(join_parts(parts), part_files)

    def read_template(
        self, patterns: Mapping[str, Sequence[str]], parts: Sequence[str]
    ) -> LoadedSurface:
        """Read a study's `template`, with its parts in the order of `parts`."""
        return self.read_surface({part: _expand_template(part, patterns[part]) for part in parts})

    def read_arrays(
        self, sources: Mapping[str, ArraySource], mesh: LoadedSurface
    ) -> tuple[dict[str, VertexArray], str]:
        """Return the values on each part of `mesh`, or on all of it, and their files' paths."""
        all_parts = list(mesh.surface.parts)
        if DEFAULT_PART_NAME in sources and sources[DEFAULT_PART_NAME].file is None:
            sources = dict.fromkeys(all_parts, sources[DEFAULT_PART_NAME])
        arrays, used_arrays, errors = {}, [], ErrorCollector()
        for name in [DEFAULT_PART_NAME] if DEFAULT_PART_NAME in sources else all_parts:
            source = sources[name]
            with errors.collect_errors():
                file = self.read_file(source.file, name) if source.file else mesh.part_files[name]
                if (file.path, source.array) in used_arrays and not file.structures:
                    raise InputError(f"{file.path}: is given for two parts")
                used_arrays.append((file.path, source.array))
                parts = all_parts if name == DEFAULT_PART_NAME else [name]
                arrays[name] = _match_array(mesh, parts, file, source.array)
        errors.raise_if_any()
        return arrays, ", ".join(dict.fromkeys(str(path) for path, _ in used_arrays))


def _read_unconverted(path: Path) -> MeshData:
    return replace(read_mesh_data(path), coordinate_system="")


def _expand_template(part: str, patterns: Sequence[str]) -> Sequence[str]:
    """Return `patterns`, or the white and pial surface of `part` if they name fsaverage5."""
    if list(patterns) != [FSAVERAGE5]:
        return patterns
    if not (hemisphere := infer_hemisphere(part)):
        raise InputError(f"{FSAVERAGE5} has the parts left and right, not '{part}'")
    paths = (get_fsaverage5_path(name, hemisphere.lower()) for name in ("white", "pial"))
    return [PathPattern.from_id_path(path).text for path in paths]


def check_coordinate_systems(path_by_system: Mapping[str, Path]) -> None:
    """Reject LPS files beside files that state no system, if their poses must agree."""
    if {"LPS", ""} <= path_by_system.keys():
        raise InputError(
            f"{path_by_system['LPS']}: states SPACE=LPS and is converted to RAS, but "
            f"{path_by_system['']} states no coordinate system; save both from 3D Slicer, or set "
            "`convert_lps: false` if all files are in LPS"
        )


def _average_surfaces(files: Sequence[MeshData]) -> Surface:
    """Return the vertex-wise mean of surfaces with equal faces, such as white and pial."""
    first, *others = map(extract_surface, files)
    for file, surface in zip(files[1:], others, strict=True):
        if not have_same_mesh(surface, first):
            raise InputError(
                f"{file.path}: has another mesh than {files[0].path}, so they cannot be averaged"
            )
    if not others:
        return first
    return first.with_vertices(torch.stack([mesh.vertices for mesh in (first, *others)]).mean(0))


def _match_array(
    mesh: LoadedSurface, parts: list[str], file: MeshData, array: str | None
) -> VertexArray:
    """Select an `array` of `file`, and check that it lies on these `parts` of `mesh`."""
    vertex_count = sum(mesh.surface.parts[part] for part in parts)
    surface_files = [mesh.part_files[part] for part in parts if part in mesh.part_files]
    surface_name = f"the surface {', '.join(str(each.path) for each in surface_files)}".strip()
    if not all(surface_file.has_vertex_order for surface_file in surface_files):
        raise InputError(
            f"{file.path}: cannot be matched to {surface_name}, as STL does not keep the order of "
            "vertices; use the surface in another format, such as PLY, VTK or GIFTI"
        )
    if file.vertex_indices is not None:
        if len(parts) > 1:
            raise InputError(f"{file.path}: is the label of one part; give one for each part")
        return VertexArray("", build_label_mask(file, vertex_count))
    selected = select_array(file, array, parts, vertex_count)
    if len(selected.values) != vertex_count:
        raise InputError(
            f"{file.path}: has {len(selected.values):,} values, but {surface_name} has "
            f"{vertex_count:,} vertices. {_RESAMPLING_HINT}"
        )
    is_separate = all(file is not surface_file for surface_file in surface_files)
    if is_separate and len(parts) == 1 and file.faces is not None and len(file.faces):
        expected_faces = mesh.surface.split_parts()[parts[0]].faces
        if not have_same_faces(extract_surface(file).faces, expected_faces):
            raise InputError(
                f"{file.path}: has other faces than {surface_name}. {_RESAMPLING_HINT}"
            )
    return selected


def build_label_mask(label: MeshData, vertex_count: int) -> np.ndarray:
    """Return the (vertex_count,) mask of the vertices that a FreeSurfer `label` lists."""
    if (indices := label.vertex_indices) is None:
        raise InputError(f"{label.path}: is not a FreeSurfer label")
    if not 0 <= indices.min() <= indices.max() < vertex_count:
        raise InputError(
            f"{label.path}: lists vertices {indices.min():,} to {indices.max():,}, but the surface "
            f"has {vertex_count:,}; it is a label of another mesh"
        )
    return np.bincount(indices, minlength=vertex_count) > 0
