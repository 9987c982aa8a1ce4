"""A run's estimated template. Every registration depends on it, so it has a backup."""

from dataclasses import dataclass

from torchfos.mesh.surface import Surface
from torchfos.store import layout
from torchfos.store.atomic import CorruptFileError, read_arrays, write_arrays
from torchfos.store.run_directory import RunDirectory


@dataclass(frozen=True, eq=False)
class StoredTemplate:
    """The template, the subjects' mean size, and hashes of the method and of their surfaces.

    `sample_hashes` are those of the surfaces that its shape was estimated from.
    """

    surface: Surface
    size: float
    method_hash: str
    surface_hashes: list[str]
    sample_hashes: list[str]


def write_template(run: RunDirectory, template: StoredTemplate) -> None:
    arrays = {
        "vertices": template.surface.vertices.numpy(),
        "faces": template.surface.faces.numpy(),
        "parts": list(template.surface.parts.values()),
        "size": template.size,
        "method": template.method_hash,
        "shapes": template.surface_hashes,
        "sample": template.sample_hashes,
    }
    for filename in (layout.TEMPLATE_BACKUP_FILE, layout.TEMPLATE_FILE):
        write_arrays(run.path / filename, arrays)


def read_template(run: RunDirectory, part_names: list[str]) -> StoredTemplate | None:
    """Return the template, restored if corrupt; None if there is none with these parts."""
    try:
        try:
            arrays = read_arrays(run.path / layout.TEMPLATE_FILE)
        except CorruptFileError:
            arrays = read_arrays(run.path / layout.TEMPLATE_BACKUP_FILE)
            write_arrays(run.path / layout.TEMPLATE_FILE, arrays)
    except FileNotFoundError, CorruptFileError:
        return None
    if len(arrays["parts"]) != len(part_names):
        return None
    parts = dict(zip(part_names, arrays["parts"].tolist(), strict=True))
    surface = Surface(arrays["vertices"], arrays["faces"], parts)
    hashes = arrays["shapes"].tolist(), arrays.get("sample", arrays["shapes"]).tolist()
    return StoredTemplate(surface, float(arrays["size"]), arrays["method"].item(), *hashes)
