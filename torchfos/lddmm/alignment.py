"""Alignment of subjects to a template, with or without correspondence."""

import statistics
from collections.abc import Callable, Sequence

import torch

from torchfos.base.errors import InputError
from torchfos.lddmm.options import RegistrationOptions
from torchfos.mesh.geometry import compute_area_moments, compute_area_radius, compute_rms_radius
from torchfos.mesh.icp import IcpPointCloud
from torchfos.mesh.procrustes import align_vertices, select_typical_sizes
from torchfos.mesh.surface import Surface

_MAX_SIZE_RATIO = 5


def compute_size(surface: Surface, has_correspondence: bool) -> float:
    """Return the RMS radius: of the vertices with correspondence, and otherwise of the area."""
    if has_correspondence:
        return float(compute_rms_radius(surface.vertices.double()))
    return compute_area_radius(surface)


def compute_typical_size(sizes: Sequence[float]) -> float:
    """Return the mean of the `sizes` near their median, which one subject cannot distort."""
    return statistics.fmean(sizes[index] for index in select_typical_sizes(sizes))


def check_sizes(
    sizes: Sequence[float], reference_size: float, format_subject: Callable[[int], str]
) -> None:
    """Reject subjects that are to keep a size that suggests another unit of length."""
    if messages := [
        f"{format_subject(index)}: has an RMS radius of {size:.3g}, against {reference_size:.3g} "
        "for the template; convert it to the same unit, or fit with `keep_size: false`"
        for index, size in enumerate(sizes)
        if not reference_size / _MAX_SIZE_RATIO < size < reference_size * _MAX_SIZE_RATIO
    ]:
        raise InputError(*messages)


class RigidAligner:
    """Translates subjects to a float64 template, rotates them, and scales them to `size`.

    With `options.reflect`, a subject is mirrored if it then fits the template better.
    """

    def __init__(self, template: Surface, size: float | None, options: RegistrationOptions) -> None:
        self._template = template.with_vertices(template.vertices.cpu())
        self._size, self._options = size, options
        uses_icp = options.rotate and not options.has_correspondence
        self._point_cloud = IcpPointCloud(template) if uses_icp else None

    def __call__(self, surface: Surface) -> Surface:
        vertices = surface.vertices.cpu().double()
        reflect = self._options.reflect
        if self._point_cloud:
            transform = IcpPointCloud(surface).estimate_transform(
                self._point_cloud, self._size, reflect=reflect
            )
            return surface.with_vertices(transform(vertices))
        if self._options.rotate:
            aligned = align_vertices(vertices, self._template.vertices, self._size, reflect=reflect)
            return surface.with_vertices(aligned)
        surface = surface.with_vertices(vertices)
        size = compute_size(surface, self._options.has_correspondence)
        scaled = (vertices - self._compute_center(surface)) * (
            self._size / size if self._size else 1
        )
        return surface.with_vertices(scaled + self._compute_center(self._template))

    def _compute_center(self, surface: Surface) -> torch.Tensor:
        if self._options.has_correspondence:
            return surface.vertices.mean(0)
        return compute_area_moments(surface)[0]
