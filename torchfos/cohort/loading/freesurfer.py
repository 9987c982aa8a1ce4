"""A FreeSurfer subjects directory, resampled through each `sphere.reg` to a common mesh."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from torchfos.base.errors import InputError
from torchfos.cohort.loading.file_reader import FileReader, LoadedSurface, build_label_mask
from torchfos.cohort.loading.source import Scan, ScanSource
from torchfos.config.study import ArraySource, FreeSurferSettings
from torchfos.io.formats.mesh_data import MeshData
from torchfos.io.formats.registry import read_mesh_data
from torchfos.io.fsaverage import FSAVERAGE5_VERTEX_COUNT, coarsen_icosphere, get_fsaverage5_path
from torchfos.io.path_patterns import PathPattern
from torchfos.io.surfaces import extract_surface
from torchfos.mesh.closest_points import find_closest_points_on_sphere, is_sphere
from torchfos.mesh.geometry import compute_rms_radius
from torchfos.mesh.procrustes import compute_mean_shape
from torchfos.mesh.resampling import SphereResampler
from torchfos.mesh.surface import Surface, join_parts
from torchfos.mesh.validation import have_same_mesh

_PREFIXES = {"left": "lh", "right": "rh"}
_CORTEX_LABEL = "../label/cortex"
_AMOUNTS = ("area", "volume")  # Also with a suffix, as in `area.pial`.


class FreeSurferSource(ScanSource):
    """The study key `freesurfer`. `spheres` has each hemisphere's resampling target."""

    def __init__(self, settings: FreeSurferSettings) -> None:
        self.settings, self.has_correspondence = settings, True
        self.spheres: dict[str, Surface] = {
            part: self._read_target_sphere(part) for part in settings.hemispheres
        }
        is_midthickness = settings.surface == "midthickness"
        self.layers = ("white", "pial") if is_midthickness else (settings.surface,)
        names = ("sphere.reg", *self.layers, *settings.maps)
        self.patterns = [self._get_pattern(part, name) for part in self.spheres for name in names]

    def read_into(self, scan: Scan, reader: FileReader) -> LoadedSurface:
        parts = {part: self._resample_hemisphere(part, reader) for part in self.spheres}
        surface = join_parts({part: mesh for part, (mesh, _, _) in parts.items()})
        scan.set_surface(surface, str(reader.locate(self.patterns[0]).parent))
        for name in self.settings.maps:
            scan.maps[name] = torch.cat([maps[name] for _, maps, _ in parts.values()])
            paths = (reader.locate(self._get_pattern(part, name)) for part in parts)
            scan.files[f"maps.{name}"] = ", ".join(map(str, paths))
        masks = [mask for _, _, mask in parts.values() if mask is not None]
        scan.mask = torch.cat(masks) if len(masks) == len(parts) else None
        return LoadedSurface(surface)

    def update_cohort_arguments(self, arguments: dict[str, Any], scans: list[Scan]) -> list[str]:
        if not self.settings.shape:
            shapes = arguments.pop("vertices")
            if arguments["template"] is None:
                sizes = [float(compute_rms_radius(shape.double())) for shape in shapes]
                arguments["template"] = compute_mean_shape(shapes, sum(sizes) / len(sizes))
        if "mask" in arguments:
            return []
        if not (masks := [scan.mask for scan in scans if scan.mask is not None]):
            return ["there is no label/?h.cortex.label; give a `mask` for the medial wall"]
        arguments["mask"] = 2 * sum(masks, torch.tensor(0)) > len(masks)
        return []

    def _resample_hemisphere(
        self, part: str, reader: FileReader
    ) -> tuple[Surface, dict[str, torch.Tensor], torch.Tensor | None]:
        """Return the surface, the maps and the cortex mask (None without a label file)."""
        native = reader.read_surface(
            {part: [self._get_pattern(part, name) for name in self.layers]}
        )
        sphere_file = reader.read_file(self._get_pattern(part, "sphere.reg"), part)
        sphere = _extract_sphere(sphere_file)
        if not have_same_mesh(sphere, native.surface):
            raise InputError(
                f"{sphere_file.path}: has another mesh than {native.format_paths()}; "
                "recon-all may have been rerun only in part"
            )
        arrays = {}
        for name in self.settings.maps:
            source = ArraySource.model_construct(file=self._get_pattern(part, name))
            arrays[name] = reader.read_arrays({part: source}, native)[0][part].values
        label_path = sphere_file.path.parents[1] / "label" / f"{_PREFIXES[part]}.cortex.label"
        if label_path.exists():
            arrays[_CORTEX_LABEL] = build_label_mask(
                read_mesh_data(label_path), len(sphere.vertices)
            )
        surface, maps = self._resample_arrays(native.surface, sphere, self.spheres[part], arrays)
        return surface, maps, maps.pop(_CORTEX_LABEL) > 0.5 if _CORTEX_LABEL in maps else None

    def _resample_arrays(
        self, native: Surface, sphere: Surface, target: Surface, arrays: dict[str, np.ndarray]
    ) -> tuple[Surface, dict[str, torch.Tensor]]:
        """Resample the `native` surface and its (s,) `arrays` from `sphere` to `target`."""
        if self.settings.resampling == "barycentric":
            interpolate = find_closest_points_on_sphere(sphere, target.vertices)
            return Surface(interpolate(native.vertices), target.faces), {
                name: interpolate(torch.from_numpy(values.astype(np.float32)))
                for name, values in arrays.items()
            }
        resampler = SphereResampler.from_spheres(native, sphere, target)
        return resampler.surface, {
            name: resampler.distribute_amounts(values)
            if name.partition(".")[0] in _AMOUNTS
            else resampler.average_values(values)
            for name, values in arrays.items()
        }

    def _get_pattern(self, part: str, name: str) -> str:
        return f"{self.settings.folder}/{self.settings.subject}/surf/{_PREFIXES[part]}.{name}"

    def _read_target_sphere(self, part: str) -> Surface:
        if self.settings.sphere:
            path = PathPattern(self.settings.sphere[part]).format_path()
            return _extract_sphere(read_mesh_data(path))
        vertex_count, path = self.settings.resolution, self._find_fsaverage_sphere(part)
        sphere = _extract_sphere(read_mesh_data(path))
        if len(sphere.vertices) < vertex_count:
            raise InputError(
                f"{path}: has {len(sphere.vertices):,} vertices, not fsaverage's 163,842"
            )
        return coarsen_icosphere(sphere, vertex_count)

    def _find_fsaverage_sphere(self, part: str) -> Path:
        if self.settings.resolution <= FSAVERAGE5_VERTEX_COUNT:
            return get_fsaverage5_path("sphere", part)
        pattern = f"{self.settings.folder}/fsaverage/surf/{_PREFIXES[part]}.sphere.reg"
        if not (path := PathPattern(pattern).format_path()).exists():
            raise InputError(
                f"freesurfer.resolution: {self.settings.resolution} needs {path}; link "
                "FreeSurfer's fsaverage into the subjects directory, or give `sphere`"
            )
        return path


def _extract_sphere(file: MeshData) -> Surface:
    if not is_sphere(surface := extract_surface(file)):
        raise InputError(f"{file.path}: is not a sphere")
    return surface
