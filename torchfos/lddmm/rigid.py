"""Rigid and Procrustes alignment of users' meshes."""

from collections.abc import Sequence
from typing import Any

from torchfos.lddmm.alignment import RigidAligner, compute_size
from torchfos.lddmm.options import RegistrationOptions, StoppingCriteria
from torchfos.lddmm.registration import build_options, parse_surfaces
from torchfos.lddmm.template import build_shape_space
from torchfos.mesh.surface import Surface


def _build_options(surfaces: Sequence[Surface], data_term: str) -> RegistrationOptions:
    regularization, stopping = RegistrationOptions.regularization, StoppingCriteria()
    return build_options(surfaces, None, regularization, stopping, data_term, "cpu", "auto")


def align_rigid(surface: Any, reference: Any, *, scale: bool = False) -> Surface:
    """Return the mesh `surface`, translated and rotated onto `reference`; it never reflects.

    Meshes with the same faces are matched vertex by vertex, and others by their closest points.
    With `scale`, the result has the RMS radius of `reference`.
    """
    reference, surface = parse_surfaces([reference, surface])
    options = _build_options([reference, surface], "auto")
    size = compute_size(reference, options.has_correspondence) if scale else None
    aligned = RigidAligner(reference.with_vertices(reference.vertices.double()), size, options)(
        surface
    )
    return surface.with_vertices(aligned.vertices.to(surface.vertices))


def align_procrustes(
    surfaces: Sequence[Any], *, scale: bool = True
) -> tuple[list[Surface], Surface]:
    """Return meshes whose vertices correspond, aligned to their Procrustes mean, and that mean.

    With `scale`, all get their mean RMS radius.
    """
    meshes = parse_surfaces(surfaces)
    on_cpu = [mesh.with_vertices(mesh.vertices.cpu()) for mesh in meshes]
    space, _ = build_shape_space(on_cpu, _build_options(on_cpu, "landmarks"), keep_size=not scale)
    aligned = [
        mesh.with_vertices(space.aligner(mesh).vertices.to(mesh.vertices)) for mesh in meshes
    ]
    return aligned, meshes[0].with_vertices(space.template.vertices.to(meshes[0].vertices))
