"""The three variants of a cohort's meshes, each with the maps that lie on them."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch

from torchfos.base.row_storage import take_rows
from torchfos.mesh.surface import Surface


@dataclass(frozen=True, eq=False)
class CorrespondingMeshes:
    """(n, s, 3) `vertices` on common (f, 3) `faces`, with (n, s) `maps`."""

    vertices: torch.Tensor
    faces: torch.Tensor
    parts: dict[str, int]
    maps: dict[str, torch.Tensor]
    template: Surface | None = None

    @property
    def surfaces(self) -> list[Surface]:
        """Each subject's surface, as a view of `vertices`."""
        mesh = Surface(self.vertices.new_empty(self.vertices.shape[1:]), self.faces, self.parts)
        return list(map(mesh.with_vertices, self.vertices))

    def select_subjects(self, rows: np.ndarray) -> Self:
        maps = {name: take_rows(values, rows) for name, values in self.maps.items()}
        return replace(self, vertices=take_rows(self.vertices, rows), maps=maps)


@dataclass(frozen=True, eq=False)
class TemplateMaps:
    """(n, s) `maps` on one `template`, without the subjects' shapes."""

    template: Surface
    maps: dict[str, torch.Tensor]

    @property
    def faces(self) -> torch.Tensor:
        return self.template.faces

    @property
    def parts(self) -> dict[str, int]:
        return self.template.parts

    def select_subjects(self, rows: np.ndarray) -> Self:
        maps = {name: take_rows(values, rows) for name, values in self.maps.items()}
        return replace(self, maps=maps)


@dataclass(frozen=True, eq=False)
class IndependentMeshes:
    """`surfaces` without correspondence. Each map has one tensor per surface."""

    surfaces: list[Surface]
    maps: dict[str, list[torch.Tensor]]
    template: Surface | None = None

    @property
    def faces(self) -> torch.Tensor | None:
        """The template's faces, if there is a template."""
        return self.template.faces if self.template else None

    @property
    def parts(self) -> dict[str, int]:
        """The parts of the template, or else of the first subject."""
        return next((mesh.parts for mesh in (self.template, *self.surfaces) if mesh), {})

    def select_subjects(self, rows: np.ndarray) -> Self:
        maps = {name: [values[row] for row in rows] for name, values in self.maps.items()}
        return replace(self, surfaces=[self.surfaces[row] for row in rows], maps=maps)


type Geometry = CorrespondingMeshes | TemplateMaps | IndependentMeshes
