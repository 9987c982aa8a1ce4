"""Surfaces from label volumes."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral

import numpy as np

from torchfos.base.errors import InputError
from torchfos.io.files import FilePath
from torchfos.mesh.geometry import compute_face_areas
from torchfos.mesh.surface import DEFAULT_PART_NAME, Surface, join_parts
lazy from torchfos.io.formats.volume import LabelVolume, read_label_volume
lazy from torchfos.mesh.isosurface import mesh_mask

logger = logging.getLogger(__name__)

type Labels = int | Iterable[int] | None
type PartLabels = Mapping[str, tuple[int, ...] | None]
"""The labels of each part; None selects all nonzero voxels."""

_MIN_VOXEL_COUNT = 8
_MAX_LISTED_LABELS = 12
_MAX_ISLAND_FRACTION, _MAX_MISMATCH_FRACTION = 0.02, 0.2
# Of a part's area. The last slice of a tightly cropped organ is a cap too.
_MAX_CAP_FRACTION = 0.08


@dataclass(frozen=True, eq=False)
class MeshedSegmentation:
    """A segmentation's surface, `warnings` about it, and the labels of its named segments."""

    surface: Surface
    warnings: list[str]
    segment_labels: dict[str, int]


def read_segmentation(path: FilePath, labels: Labels | Mapping[str, Labels] = None) -> Surface:
    """Return a closed, smooth and even mesh of a NIfTI, MGZ or NRRD label map.

    It encloses the volume of the voxels, without islands and with small cavities filled.

    Parameters
    ----------
    path : str or Path
    labels : int, list of int, or dict of these, optional
        The labels whose union is meshed; by default all but 0. A dict gives named parts.

    Returns
    -------
    Surface
        In RAS world coordinates, in millimeters.

    Examples
    --------
    >>> heart = read_segmentation("heart.nii.gz", {"lv": 3, "epicardium": [2, 3]})
    """
    result = mesh_segmentation(path, normalize_part_labels(labels))
    for warning in result.warnings:
        logger.warning("%s: %s", path, warning)
    return result.surface


def normalize_part_labels(labels: Labels | Mapping[str, Labels]) -> PartLabels:
    """Return the sorted labels of each part."""
    parts: dict[str, tuple[int, ...] | None] = {}
    given = labels if isinstance(labels, Mapping) else {DEFAULT_PART_NAME: labels}
    for name, selection in given.items():
        values = list(selection) if isinstance(selection, Iterable) else [selection]
        if selection is None:
            parts[name] = None
        elif values and all(isinstance(value, Integral) and int(value) > 0 for value in values):
            parts[name] = tuple(sorted(set(map(int, values))))  # type: ignore[arg-type]
        else:
            raise InputError(f"labels: expected positive integers, not {selection!r}")
    if not parts:
        raise InputError("labels: expected at least one part")
    return parts


def mesh_segmentation(path: FilePath, parts: PartLabels) -> MeshedSegmentation:
    """Mesh each part of the label map at `path`."""
    volume = read_label_volume(path)
    surfaces, warnings = {}, list(volume.header.warnings)
    for name, labels in parts.items():
        subject = "the segmentation" if name == DEFAULT_PART_NAME else f"part '{name}'"
        mask = _select_voxels(volume.labels, labels, f"{path}: {subject}")
        mesh = mesh_mask(mask, volume.affine)
        surfaces[name] = mesh.surface
        if mesh.island_fraction > _MAX_ISLAND_FRACTION:
            warnings.append(
                f"{subject} has {mesh.island_fraction:.0%} of its voxels in islands, which were "
                "removed"
            )
        if mesh.mismatch_fraction > _MAX_MISMATCH_FRACTION:
            warnings.append(
                f"{subject} has {mesh.mismatch_fraction:.0%} of its voxels outside its smoothed "
                "surface; it is too thin for the voxel size, or its slices are misaligned"
            )
        area = float(compute_face_areas(mesh.surface).sum())
        if _compute_largest_cap_area(volume, mask) > _MAX_CAP_FRACTION * area:
            warnings.append(
                f"{subject} is cut by the image's border, so its shape and size depend on the "
                "field of view"
            )
    return MeshedSegmentation(join_parts(surfaces), warnings, volume.header.segment_labels)


def _compute_largest_cap_area(volume: LabelVolume, mask: np.ndarray) -> float:
    """Return the largest area that `mask` covers on one face of the image."""
    areas = [0.0]
    for axis, index in volume.borders:
        voxel_area = np.linalg.norm(np.cross(*np.delete(volume.affine[:3, :3].T, axis, 0)))
        areas.append(float(np.count_nonzero(np.moveaxis(mask, axis, 0)[index]) * voxel_area))
    return max(areas)


def _select_voxels(voxels: np.ndarray, labels: tuple[int, ...] | None, location: str) -> np.ndarray:
    mask = voxels != 0 if labels is None else voxels == labels[0]
    for index, label in enumerate(labels or ()):
        if not (selected := voxels == label if index else mask).any():
            present = np.unique(voxels[voxels != 0]).tolist()
            listed = ", ".join(map(str, present[:_MAX_LISTED_LABELS]))
            raise InputError(
                f"{location} needs label {label}, which is missing; the file has labels {listed}"
                + ", ..." * (len(present) > _MAX_LISTED_LABELS)
            )
        if index:
            mask |= selected
    if (voxel_count := np.count_nonzero(mask)) < _MIN_VOXEL_COUNT:
        raise InputError(
            f"{location} has {voxel_count} voxels; a surface needs at least {_MIN_VOXEL_COUNT}"
        )
    return mask
