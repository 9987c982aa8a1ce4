"""Export of the DIVAS loadings on surfaces, for Workbench, Freeview and ParaView."""

from collections.abc import Mapping
from pathlib import Path

from torchfos.io.filenames import build_file_stems
from torchfos.io.writers import write_map, write_surface
from torchfos.results.divas_result import SurfaceLoadings
from torchfos.results.export import iterate_parts


def write_surface_loadings(
    output_directory: Path, blocks: Mapping[str, SurfaceLoadings], directions: list[str]
) -> None:
    """Write each block's fields and, for shape, the trajectory endpoints of `directions`."""
    direction_stems = build_file_stems(directions)
    for block_stem, block in zip(build_file_stems(blocks).values(), blocks.values(), strict=True):
        if not block.loadings:
            continue
        output_directory.mkdir(parents=True, exist_ok=True)
        for part, prefix, vertices, mesh in iterate_parts(block.surface.mesh):
            stem = f"{prefix}{block_stem}"
            loadings = {name: values[vertices] for name, values in block.loadings.items()}
            p_values = {f"{name} p": values[vertices] for name, values in block.p_values.items()}
            mean = {} if block.mean is None else {"mean": block.mean[vertices]}
            write_surface(output_directory / f"{stem}.surf.gii", mesh, part=part)
            write_surface(output_directory / f"{stem}.vtp", mesh, loadings | p_values | mean)
            write_map(output_directory / f"{stem}.loadings.func.gii", loadings, part)
            if p_values:
                write_map(output_directory / f"{stem}.p_values.func.gii", p_values, part)
            for name in direction_stems.keys() & loadings:
                if (endpoints := block.build_trajectory(name).endpoints) is None:
                    continue
                for position, points in zip(("low", "high"), endpoints, strict=True):
                    path = output_directory / f"{stem}.{direction_stems[name]}.{position}.surf.gii"
                    write_surface(path, mesh.with_vertices(points[vertices]), part=part)
