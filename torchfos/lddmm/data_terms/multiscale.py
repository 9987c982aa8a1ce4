"""Data terms from coarse to fine, for subjects whose meshes differ from the template's."""

import math

import torch

from torchfos.kernels.backends.registry import Backend
from torchfos.kernels.normalization import CoordinateNormalizer
from torchfos.lddmm.data_terms.crease_penalty import CreasePenalty
from torchfos.lddmm.data_terms.landmarks import Stage
from torchfos.lddmm.data_terms.measures import (
    KernelDistance,
    PatchDistance,
    SinkhornDistance,
    SurfaceDataTerm,
    build_patches,
    import_samples_loss,
)
from torchfos.lddmm.options import DataTermName
from torchfos.mesh.geometry import compute_area_radius, compute_mean_edge_length
from torchfos.mesh.remesh import subdivide
from torchfos.mesh.surface import Surface
from torchfos.mesh.topology import clean_and_orient_faces

# Sinkhorn's memory is quadratic, so the varifold replaces it at scales with more patches.
_MAX_SINKHORN_PATCHES = 600


def _clean_parts(surface: Surface, reference: Surface | None = None) -> Surface:
    references = reference.part_views if reference else [None] * len(surface.parts)
    parts = map(clean_and_orient_faces, surface.part_views, references, strict=True)
    return Surface(surface.vertices, torch.cat([part.faces for part in parts]), surface.parts)


class MultiscaleDataTermBuilder:
    """The template's patches at each scale.

    Widths double from the template's mean edge length, below which it can represent no detail.
    """

    def __init__(
        self,
        template: Surface,
        normalizer: CoordinateNormalizer,
        data_term: DataTermName,
        backend: Backend,
    ) -> None:
        self.template, self._normalizer = _clean_parts(template), normalizer
        self._data_term, self._backend = data_term, backend
        if data_term == "sinkhorn":
            import_samples_loss()  # Before any threads start.
        edge_length, radius = compute_mean_edge_length(template), compute_area_radius(template)
        scale_count = max(1, int(math.log2(radius / edge_length)) + 1)
        self.widths = [edge_length * 2**scale for scale in range(scale_count)]
        self.max_distance = max(edge_length / 2, radius / 50)
        self._max_edges_per_radius = 2 * radius / edge_length
        points, inverse = normalizer.normalize_points(template.vertices).float(), normalizer.inverse
        parts = [Surface(points, inverse[part.faces]) for part in self.template.part_views]
        self._penalty = CreasePenalty(Surface(points, inverse[self.template.faces]))
        self._patches = [
            [build_patches(part, width / normalizer.unit) for part in parts]
            for width in self.widths
        ]

    def prepare_target(self, target: Surface) -> Surface:
        """Return a subject in float64 on the template's device, oriented like the template."""
        target = target.with_vertices(target.vertices.to(self._normalizer.center))
        return _clean_parts(target, self.template)

    def build_stages(self, target: Surface, distance: float) -> list[Stage]:
        """Return the data terms of a prepared subject, from the width that covers `distance`."""
        center, unit = self._normalizer.center, self._normalizer.unit
        target = target.with_vertices(((target.vertices - center) / unit).float())
        # The second bound limits the memory where a subject is far too large, as in another unit.
        max_edge_length = max(
            1.6 * self.widths[0] / unit, compute_area_radius(target) / self._max_edges_per_radius
        )
        target_parts = [subdivide(part, max_edge_length) for part in target.part_views]
        stages = []
        for width, template_patches in zip(self.widths, self._patches, strict=True):
            parts = [
                (patches, self._build_distance(part, width / unit, patches.count), vertex_count)
                for part, patches, vertex_count in zip(
                    target_parts, template_patches, self.template.parts.values(), strict=True
                )
            ]
            stages.append(Stage(SurfaceDataTerm(parts, self._penalty), width / unit))
            if width >= 1.5 * distance:
                break
        return stages[::-1]

    def _build_distance(self, part: Surface, width: float, patch_count: int) -> PatchDistance:
        centroids, normals = build_patches(part, width)(part.vertices)
        if self._data_term == "sinkhorn" and patch_count <= _MAX_SINKHORN_PATCHES:
            return SinkhornDistance(centroids, normals, width)
        oriented = self._data_term == "currents"
        return KernelDistance(centroids, normals, width, self._backend, oriented=oriented)
