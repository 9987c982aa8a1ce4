"""A triangle mesh: two arrays, and the names of its parts."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import torch

from torchfos.base.arrays import Array, as_floats, as_tensor
from torchfos.base.errors import InputError

#: The name of the only part of a surface that is not given in parts.
DEFAULT_PART_NAME = "surface"


@dataclass(frozen=True, init=False, eq=False)
class Surface:
    """A triangle mesh, open or closed, of one component or several.

    Attributes
    ----------
    vertices : (s, 3) float32 or float64 tensor
        Positions, in the surface's own unit of length.
    faces : (f, 3) int64 tensor
        Vertex indices from 0.
    parts : dict of int
        The vertex count of each named part, such as a hemisphere, in the order of `vertices`.
        By default there is one part, `surface`.
    """

    vertices: torch.Tensor
    faces: torch.Tensor
    parts: dict[str, int]

    def __init__(
        self, vertices: Array, faces: Array, parts: Mapping[str, int] | None = None
    ) -> None:
        vertices, faces = as_floats(vertices), as_tensor(faces)
        for name, array in (("vertices", vertices), ("faces", faces)):
            if array.ndim != 2 or array.shape[1] != 3:
                raise InputError(f"{name} must have three columns, not shape {tuple(array.shape)}")
        if faces.is_floating_point() and not torch.equal(faces, faces.round()):
            raise InputError("faces must be whole vertex numbers")
        faces = faces.to(vertices.device, torch.int64)
        if len(faces) and (faces.min() < 0 or faces.max() >= len(vertices)):
            raise InputError(
                f"faces number vertices from {int(faces.min())} to {int(faces.max())}, "
                f"but there are {len(vertices)} vertices, numbered from 0"
            )
        parts = dict(parts or {DEFAULT_PART_NAME: len(vertices)})
        if sum(parts.values()) != len(vertices):
            raise InputError(
                f"parts: the vertex counts sum to {sum(parts.values()):,}, but there are "
                f"{len(vertices):,} vertices"
            )
        vars(self).update(vertices=vertices, faces=faces, parts=parts)

    def with_vertices(self, vertices: Array) -> Surface:
        """Return the same mesh and parts on other (s, 3) vertices."""
        vertices = as_floats(vertices)
        if vertices.shape != self.vertices.shape or vertices.device != self.faces.device:
            return Surface(vertices, self.faces, self.parts)
        surface = object.__new__(Surface)  # The faces and parts are already validated.
        vars(surface).update(vertices=vertices, faces=self.faces, parts=dict(self.parts))
        return surface

    def split_parts(self) -> dict[str, Surface]:
        """Return each part as a surface of its own, with vertices numbered from 0."""
        return {
            name: Surface(self.vertices[start:stop], faces - start)
            for name, (start, stop, faces) in zip(self.parts, self._iterate_parts(), strict=True)
        }

    @cached_property
    def part_views(self) -> list[Surface]:
        """Each part's faces, on the vertices of the whole surface."""
        return [Surface(self.vertices, faces) for _, _, faces in self._iterate_parts()]

    def _iterate_parts(self) -> Iterator[tuple[int, int, torch.Tensor]]:
        for start, stop in itertools.pairwise(itertools.accumulate(self.parts.values(), initial=0)):
            yield start, stop, self.faces[(self.faces[:, 0] >= start) & (self.faces[:, 0] < stop)]


def join_parts(parts: Mapping[str, Surface]) -> Surface:
    """Return one surface with these named parts, in order. It inverts `Surface.split_parts`."""
    sizes = {name: len(part.vertices) for name, part in parts.items()}
    if len(parts) == 1:
        (part,) = parts.values()
        return Surface(part.vertices, part.faces, sizes)
    starts = itertools.accumulate(sizes.values(), initial=0)
    faces = [part.faces + start for part, start in zip(parts.values(), starts, strict=False)]
    return Surface(torch.cat([part.vertices for part in parts.values()]), torch.cat(faces), sizes)
