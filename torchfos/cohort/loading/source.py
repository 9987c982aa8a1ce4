"""The interface of a source of subjects' surfaces, and the sources that read plain files."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from torchfos.base.errors import InputError
from torchfos.cohort.loading.file_reader import FileReader, LoadedSurface
from torchfos.config.study import StudyConfig
from torchfos.mesh.surface import Surface


@dataclass
class Scan:
    """The data of one row of the subject table.

    Attributes
    ----------
    surface : Surface or None
        In float32; None for maps on a template.
    maps : dict of (s,) float32 tensors
    files : dict of str
        The paths from which `surfaces` and each `maps.NAME` were read.
    mask : (s,) bool tensor or None
        The subject's own mask, such as FreeSurfer's cortex label.
    coordinate_systems : dict of Path
        For each system that the surface's files state, one such file.
    """

    id: str
    surface: Surface | None = None
    maps: dict[str, torch.Tensor] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)
    mask: torch.Tensor | None = None
    coordinate_systems: dict[str, Path] = field(default_factory=dict)

    def set_surface(self, surface: Surface, paths: str) -> None:
        self.surface = surface.with_vertices(surface.vertices.float())
        self.files["surfaces"] = paths


class ScanSource(ABC):
    """One type of input.

    Attributes
    ----------
    patterns : list of str
        The files that every subject must have.
    has_correspondence : bool or None
        None if it is to be inferred from the meshes.
    """

    patterns: list[str]
    has_correspondence: bool | None

    @abstractmethod
    def read_into(self, scan: Scan, reader: FileReader) -> LoadedSurface:
        """Fill `scan` from one subject's files, and return the mesh for the study's `maps`."""

    def update_cohort_arguments(self, arguments: dict[str, Any], scans: list[Scan]) -> list[str]:
        """Modify the `arguments` of `Cohort` after all `scans` are read, and return notes."""
        return []


class SurfaceFileSource(ScanSource):
    """One mesh file per subject and part: the study key `surfaces`."""

    def __init__(self, config: StudyConfig) -> None:
        self.part_patterns = config.surfaces or {}
        self.patterns = [pattern for layers in self.part_patterns.values() for pattern in layers]
        data_term = config.settings.registration.data_term
        self.has_correspondence = None if data_term == "auto" else data_term == "landmarks"

    def read_into(self, scan: Scan, reader: FileReader) -> LoadedSurface:
        mesh = reader.read_surface(self.part_patterns)
        scan.set_surface(mesh.surface, mesh.format_paths())
        scan.coordinate_systems = mesh.coordinate_systems
        return mesh


class TemplateSource(ScanSource):
    """Maps alone. `template` is None if reading it failed, which the caller has reported."""

    def __init__(self, template: LoadedSurface | None) -> None:
        self.template, self.patterns, self.has_correspondence = template, [], True

    def read_into(self, scan: Scan, reader: FileReader) -> LoadedSurface:
        if self.template is None:
            raise InputError()
        return self.template
