"""The hashes by which stored registrations and templates are found. They are part of the format."""

from collections.abc import Callable

import numpy as np

from torchfos.base.hashing import hash_content
from torchfos.lddmm.options import RegistrationOptions
from torchfos.lddmm.shape_space import ShapeSpace
from torchfos.mesh.surface import Surface
from torchfos.mesh.validation import compute_face_keys


def hash_surface(surface: Surface, has_correspondence: bool) -> str:
    """Hash everything about a surface that its registration depends on."""
    vertices = surface.vertices.numpy(force=True)
    if has_correspondence:
        return hash_content(vertices)
    return hash_content(vertices, surface.faces.numpy(force=True), tuple(surface.parts.values()))


def _serialize_options(options: RegistrationOptions) -> str:
    """Return the options that a registration depends on, apart from the kernel and back end."""
    values = {
        "data_term": options.data_term,
        "max_iterations": options.stopping.max_iterations,
        "regularization": options.regularization,
        "rotate": options.rotate,
        "tolerance": options.stopping.tolerance,
    }
    if options.reflect:  # Keys that were stored before this option existed must not change.
        values["reflect"] = True
    return repr(sorted(values.items()))


def build_registration_hasher(space: ShapeSpace) -> Callable[[Surface], str]:
    """Return the function from a subject's surface to the key of its registration in `space`."""
    # The last digits of these lengths depend on the processor and on the number of threads.
    lengths = [f"{length:.9g}" for length in (space.size or 0, *space.kernel.widths)]
    space_hash = hash_content(
        hash_surface(space.template, space.has_correspondence),
        space.template.faces.numpy(),
        _serialize_options(space.options),
        repr((lengths, space.options.selection.requested_name)),
    )
    return lambda surface: hash_content(
        space_hash, hash_surface(space.match_parts(surface), space.has_correspondence)
    )


def hash_template_method(
    mesh: Surface,
    options: RegistrationOptions,
    *,
    is_initial_template: bool,
    keep_size: bool,
    iteration_count: int | None,
) -> str:
    """Hash all that an estimated template depends on, apart from the subjects' shapes.

    `mesh` is the user's initial template, or else any subject's surface.
    """
    inputs: list[str | np.ndarray] = [repr((keep_size, iteration_count or 0, len(mesh.parts)))]
    if iteration_count or not options.has_correspondence:
        widths = options.kernel and options.kernel.widths
        inputs += [_serialize_options(options), repr((widths, list(mesh.parts)))]
    elif options.reflect:
        inputs += ["reflect"]
    if is_initial_template:
        inputs += [mesh.vertices.numpy(force=True)]
    if is_initial_template or options.has_correspondence:
        inputs += [compute_face_keys(mesh.faces).numpy(force=True), repr(list(mesh.parts.values()))]
    return hash_content(*inputs)
