"""Conversion of pyvista meshes and nilearn surface images.

Both are recognized by their attributes, so neither library has to be imported.
"""

from collections.abc import Collection
from typing import Any

import numpy as np

from torchfos.base.errors import InputError
from torchfos.mesh.converters import convert_mesh
from torchfos.mesh.structures import FSAVERAGE5, match_structure
from torchfos.mesh.surface import DEFAULT_PART_NAME, Surface
lazy from torchfos.io.fsaverage import read_fsaverage5_midthickness


def as_surface(mesh: Any) -> Surface:
    """Convert a pyvista or nilearn mesh, a (vertices, faces) pair, or a dict of named parts.

    `"fsaverage5"` is that template's midthickness surface, with the parts `left` and `right`.
    """
    if isinstance(mesh, str) and mesh == FSAVERAGE5:
        mesh = {side: read_fsaverage5_midthickness(side) for side in ("left", "right")}
    return convert_mesh(mesh)


def is_surface_image(value: Any) -> bool:
    """Return whether `value` is a nilearn SurfaceImage."""
    return hasattr(value, "mesh") and hasattr(value, "data")


def unwrap_surface_image(values: Any, parts: Collection[str]) -> Any:
    """Return a SurfaceImage's (s,) or (n, s) values in the order of `parts`; nothing else changes.

    A mesh without part names takes the image's own order.
    """
    if not is_surface_image(values):
        return values
    names = list(values.mesh.parts)
    if list(parts) != [DEFAULT_PART_NAME] and len(names) * len(parts) > 1:
        matches = [match_structure(part, names) for part in parts]
        if None in matches:
            raise InputError(
                f"the image has the parts {', '.join(names)}, but the mesh has {', '.join(parts)}; "
                "parts are matched by name"
            )
        names = list(filter(None, matches))
    arrays = [values.data.parts[name] for name in names]
    array = np.concatenate([array.reshape(len(array), -1) for array in arrays]).T
    return array[0] if len(array) == 1 else array  # nilearn's functions return (s, 1) images.
