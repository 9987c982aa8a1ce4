"""Conversion of `Cohort`'s array and mesh arguments to a geometry variant, a mask and an atlas."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from torchfos.base.arrays import as_floats
from torchfos.base.errors import InputError
from torchfos.base.formatting import format_list
from torchfos.base.limits import MAX_SUBJECTS, MAX_VERTICES, check_limit
from torchfos.cohort.geometry import CorrespondingMeshes, Geometry, IndependentMeshes, TemplateMaps
from torchfos.io.converters import as_surface, is_surface_image, unwrap_surface_image
from torchfos.mesh.atlas import Atlas, as_atlas, as_mask
from torchfos.mesh.converters import is_mesh
from torchfos.mesh.surface import Surface, join_parts
from torchfos.mesh.validation import have_same_faces, have_same_mesh


def parse_geometry(
    faces: Any, vertices: Any, template: Any, surfaces: Any, maps: Any, parts: Any
) -> Geometry:
    """Return the variant that these arguments of `Cohort` describe."""
    if maps is not None and not isinstance(maps, Mapping):
        raise InputError('maps: give a dict by name, such as {"thickness": values}')
    if surfaces is not None and vertices is not None:
        raise InputError("give `vertices` (which correspond) or `surfaces`, not both")
    maps = {str(name): values for name, values in (maps or {}).items()}
    has_template_mesh = is_mesh(template) or isinstance(template, str)
    if isinstance(vertices, Sequence) and vertices and is_mesh(vertices[0]):
        reference = _parse_surface(template) if has_template_mesh else None
        meshes = _parse_corresponding_meshes(vertices, reference, maps)
        faces, vertices = meshes[0].faces, [mesh.vertices for mesh in meshes]
        parts = meshes[0].parts if parts is None and not has_template_mesh else parts
    if has_template_mesh:
        template = _parse_surface(template)
        faces = template.faces if faces is None else faces
    elif faces is None and (template is not None or surfaces is None):
        raise InputError("give `faces` with `vertices` or a `template`; or give `surfaces`")
    elif template is not None:
        template = Surface(_parse_floats("template", template), faces)
    if vertices is not None:
        return _build_corresponding_meshes(vertices, faces, template, maps, parts)
    template = template and _assign_parts(template, parts)
    if surfaces is not None:
        return _build_independent_meshes(surfaces, template, maps, None if template else parts)
    if template is None:
        raise InputError("give `vertices`, or the `template` that the maps lie on")
    return TemplateMaps(template, _parse_map_matrices(maps, template.parts))


def find_image_mesh(maps: Any) -> Any:
    """Return the first nilearn image in `maps`, which has a mesh, or None."""
    for values in maps.values() if isinstance(maps, Mapping) else ():
        first = values[0] if isinstance(values, Sequence) and values else values
        if is_surface_image(first):
            return first
    return None


def count_subjects(geometry: Geometry) -> int:
    """Return the subject count, which the meshes and all maps must agree on."""
    counts = {}
    if isinstance(geometry, CorrespondingMeshes):
        counts["vertices"] = len(geometry.vertices)
    elif isinstance(geometry, IndependentMeshes):
        counts["surfaces"] = len(geometry.surfaces)
    counts |= {f"map '{name}'": len(values) for name, values in geometry.maps.items()}
    if len(set(counts.values())) > 1:
        counts_text = ", ".join(f"{count} in {key}" for key, count in counts.items())
        raise InputError(f"the numbers of subjects differ: {counts_text}")
    if not (subject_count := max(counts.values(), default=0)):
        raise InputError("there are no subjects; give `vertices`, `surfaces` or `maps`")
    check_limit(subject_count, MAX_SUBJECTS, "subjects", "the cohort")
    return subject_count


def parse_mask(mask: Any, geometry: Geometry) -> torch.Tensor:
    """Return the (s,) boolean mask on the common mesh or template."""
    mask = as_mask(_parse_floats("mask", _parse_vertex_values("mask", mask, geometry)).numpy())
    if not mask.any():
        raise InputError("mask: leaves no vertex")
    return mask


def parse_atlas(atlas: Any, geometry: Geometry) -> Atlas:
    """Return an Atlas from an Atlas, or from a region code or name per vertex."""
    if isinstance(atlas, Atlas):
        _parse_vertex_values("atlas", atlas.regions, geometry)
        return atlas
    return as_atlas(_parse_vertex_values("atlas", atlas, geometry))


def _parse_corresponding_meshes(
    meshes: Sequence[Any], template: Surface | None, maps: dict[str, Any]
) -> list[Surface]:
    """Return the surfaces, with their parts in the order of `template`, or else of the first."""
    surfaces = list(map(_parse_surface, meshes))
    names = list((template or surfaces[0]).parts)
    for row, surface in enumerate(surfaces):
        if list(surface.parts) != names and sorted(surface.parts) == sorted(names):
            if any(find_image_mesh({name: values}) is None for name, values in maps.items()):
                raise InputError(
                    f"vertices: row {row} lists its parts as {format_list(surface.parts)}, so the "
                    f"order of the maps' values is ambiguous; list them as {format_list(names)}"
                )
            parts = surface.split_parts()
            surfaces[row] = join_parts({name: parts[name] for name in names})
    faces = surfaces[0].faces
    if rows := [row for row, mesh in enumerate(surfaces) if not have_same_faces(mesh.faces, faces)]:
        raise InputError(
            f"vertices: the meshes in rows {format_list(rows)} have other faces than the "
            "first; give meshes without correspondence as `surfaces`"
        )
    return surfaces


def _build_corresponding_meshes(
    vertices: Any, faces: Any, template: Surface | None, maps: dict[str, Any], parts: Any
) -> CorrespondingMeshes:
    vertices = _parse_floats("vertices", vertices)
    if vertices.ndim != 3 or vertices.shape[2] != 3 or not len(vertices):
        raise InputError(
            f"vertices: must have shape (subjects, vertices, 3), not {tuple(vertices.shape)}"
        )
    mesh, vertex_count = Surface(vertices[0], faces), vertices.shape[1]
    if template and not have_same_mesh(template, mesh):
        raise InputError(
            f"template: its mesh of {len(template.vertices):,} vertices is not the subjects' mesh "
            f"of {vertex_count:,}; give a template with their faces, or give the subjects as "
            "`surfaces`"
        )
    mesh = _assign_parts(mesh, template.parts if template and parts is None else parts)
    template = template and Surface(template.vertices, template.faces, mesh.parts)
    maps = _parse_map_matrices(maps, mesh.parts)
    return CorrespondingMeshes(vertices, mesh.faces, mesh.parts, maps, template)


def _build_independent_meshes(
    meshes: Any, template: Surface | None, maps: dict[str, Any], first_parts: Any
) -> IndependentMeshes:
    if not isinstance(meshes, Sequence) or not meshes:
        raise InputError("surfaces: give a list with one mesh per subject")
    surfaces = list(map(_parse_surface, meshes))
    check_limit(max(len(mesh.vertices) for mesh in surfaces), MAX_VERTICES, "vertices", "the mesh")
    if first_parts is not None:
        surfaces[0] = _assign_parts(surfaces[0], first_parts)
    maps = {
        name: [
            _parse_floats(f"map '{name}'", row) for row in _unwrap_images(values, surfaces[0].parts)
        ]
        for name, values in maps.items()
    }
    return IndependentMeshes(surfaces, maps, template)


def _assign_parts(mesh: Surface, parts: Any) -> Surface:
    """Validate the vertex count and `parts` of `mesh`; None keeps its own parts."""
    check_limit(len(mesh.vertices), MAX_VERTICES, "vertices", "the mesh")
    if parts is None:
        return mesh
    if not isinstance(parts, Mapping) or not all(
        isinstance(size, int | np.integer) and size > 0 for size in parts.values()
    ):
        raise InputError('parts: give vertex counts in order, as {"left": 642, "right": 642}')
    sizes = {str(name): int(size) for name, size in parts.items()}
    mesh = Surface(mesh.vertices, mesh.faces, sizes)
    part_ends = torch.tensor(list(mesh.parts.values())).cumsum(0)
    corner_parts = torch.bucketize(mesh.faces.contiguous(), part_ends, right=True)
    if len(face_indices := (corner_parts != corner_parts[:, :1]).any(1).nonzero()):
        raise InputError(
            f"parts: face {int(face_indices[0])} joins two parts; check their sizes and order"
        )
    return mesh


def _unwrap_images(values: Any, parts: dict[str, int]) -> Any:
    if is_surface_image(values):
        return np.atleast_2d(unwrap_surface_image(values, parts))
    if isinstance(values, Sequence):
        return [unwrap_surface_image(row, parts) for row in values]
    return values


def _parse_map_matrices(maps: dict[str, Any], parts: dict[str, int]) -> dict[str, torch.Tensor]:
    vertex_count = sum(parts.values())
    matrices = {
        name: _parse_floats(f"map '{name}'", _unwrap_images(values, parts))
        for name, values in maps.items()
    }
    for name, matrix in matrices.items():
        if matrix.ndim != 2 or matrix.shape[1] != vertex_count:
            hint = "; subjects are rows" if matrix.shape[:1] == (vertex_count,) else ""
            raise InputError(
                f"map '{name}': must have shape (subjects, {vertex_count}) for a mesh of "
                f"{vertex_count:,} vertices, not {tuple(matrix.shape)}{hint}"
            )
    return matrices


def _parse_vertex_values(key: str, values: Any, geometry: Geometry) -> np.ndarray:
    if geometry.faces is None:
        raise InputError(f"{key}: needs a `template` to lie on, as the meshes differ")
    values, vertex_count = (
        unwrap_surface_image(values, geometry.parts),
        sum(geometry.parts.values()),
    )
    array = values.numpy(force=True) if isinstance(values, torch.Tensor) else np.asarray(values)
    if array.shape != (vertex_count,):
        raise InputError(
            f"{key}: must have one value for each of {vertex_count:,} vertices, not shape "
            f"{array.shape}"
        )
    return array


def _parse_surface(mesh: Any) -> Surface:
    surface = as_surface(mesh)
    return surface.with_vertices(surface.vertices.detach().cpu())


def _parse_floats(key: str, values: Any) -> torch.Tensor:
    """Convert an array, or a list with one array per subject, to a float tensor on the CPU."""
    if isinstance(values, Sequence) and values and hasattr(values[0], "shape") and values[0].shape:
        rows = [_parse_floats(key, row) for row in values]
        shapes = [tuple(row.shape) for row in rows]
        expected = Counter(shapes).most_common(1)[0][0]
        if mismatches := [
            f"{shape} in row {row}" for row, shape in enumerate(shapes) if shape != expected
        ]:
            raise InputError(
                f"{key}: most subjects have shape {expected}, but there is "
                + format_list(mismatches)
            )
        return torch.stack(rows)
    try:
        if isinstance(values, np.ma.MaskedArray):
            values = np.ma.filled(values.astype(float), np.nan)
        if not isinstance(values, torch.Tensor):
            values = np.asarray(values)
            values = values.astype(float) if values.dtype.kind not in "biuf" else values
        return as_floats(values).detach().cpu()
    except (TypeError, ValueError) as error:
        raise InputError(f"{key}: is not an array of numbers ({error})") from None
