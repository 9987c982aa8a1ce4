"""Export of surfaces and per-vertex fields for Workbench, Freeview and ParaView."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from torchfos.io.filenames import build_file_stems
from torchfos.io.writers import write_map, write_surface
from torchfos.mesh.surface import DEFAULT_PART_NAME, Surface
from torchfos.results.surface_maps import TRAJECTORY_EXTENT_SD, BlockMaps, OrientedSurface


def write_directions(
    output_directory: Path, surface: OrientedSurface, blocks: Mapping[str, BlockMaps]
) -> None:
    """Write the mean, both trajectory endpoints and every field, for each part of `surface`."""
    output_directory.mkdir()
    negative_vertices = positive_vertices = surface.vertices
    fields: dict[tuple[str, str], np.ndarray] = {}
    for name, block in blocks.items():
        if block.endpoints is not None:
            negative_vertices, positive_vertices = block.endpoints
        for key, values in block.collect_fields().items():
            fields[name, key] = values
            if values.ndim == 2:
                fields[name, f"{key}_outward"] = surface.project_on_normals(values)
    stems = build_file_stems(blocks)
    for part, prefix, vertex_slice, part_mesh in iterate_parts(surface.mesh):
        for (name, key), values in fields.items():
            extension = "func.gii" if values.ndim == 2 else "shape.gii"
            path = output_directory / f"{prefix}{stems[name]}.{key}.{extension}"
            write_map(path, {f"{name} {key}": values[vertex_slice]}, part)
        for position, steps, vertices in (
            ("mean", 0, surface.vertices),
            ("negative", -TRAJECTORY_EXTENT_SD, negative_vertices),
            ("positive", TRAJECTORY_EXTENT_SD, positive_vertices),
        ):
            arrays = {
                name: (block.mean + steps * block.direction)[vertex_slice]
                for name, block in blocks.items()
                if block.mean is not None
            }
            for name, values in arrays.items():
                path = output_directory / f"{prefix}{stems[name]}.{position}.shape.gii"
                write_map(path, {name: values}, part)
            arrays |= {
                f"{name} {key}": values[vertex_slice]
                for (name, key), values in fields.items()
                if position == "mean" or key == "direction"
            }
            mesh = part_mesh.with_vertices(vertices[vertex_slice])
            write_surface(output_directory / f"{prefix}{position}.surf.gii", mesh, part=part)
            write_surface(output_directory / f"{prefix}{position}.vtp", mesh, arrays)


def iterate_parts(surface: Surface) -> Iterator[tuple[str, str, slice, Surface]]:
    """Yield each part's name, file name prefix, slice of the vertices, and mesh."""
    stems, start = build_file_stems(surface.parts), 0
    for name, mesh in surface.split_parts().items():
        prefix = "" if list(stems) == [DEFAULT_PART_NAME] else f"{stems[name]}."
        yield name, prefix, slice(start, start := start + len(mesh.vertices)), mesh
