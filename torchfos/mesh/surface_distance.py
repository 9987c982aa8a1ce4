"""Distances between surfaces whose vertices do not correspond."""

import math
from dataclasses import dataclass

import torch

from torchfos.mesh.closest_points import ClosestPoints, find_closest_points, find_nearest_normals
from torchfos.mesh.geometry import compute_face_areas, compute_face_normals
from torchfos.mesh.surface import Surface


@dataclass(frozen=True, eq=False)
class SurfaceDistance:
    """Statistics of the distances in both directions, part to part and weighted by area.

    `closest_points` are on the second surface, to the vertices of the first.
    """

    mean: float
    rms: float
    percentile_95: float
    closest_points: ClosestPoints


def compute_surface_distance(first: Surface, second: Surface) -> SurfaceDistance:
    """Measure the distance between two surfaces with the same parts."""
    matches, corner_distances, corner_weights = [], [], []
    for source, target in ((first, second), (second, first)):
        part_vertices = source.vertices.split(list(source.parts.values()))
        part_matches = map(find_closest_points, target.part_views, part_vertices, strict=True)
        fields = zip(*(vars(match).values() for match in part_matches), strict=True)
        matches.append(ClosestPoints(*map(torch.cat, fields)))
        areas = compute_face_areas(source)
        corner_distances.append(matches[-1].distances[source.faces].flatten())
        corner_weights.append((areas / areas.sum() / 6).repeat_interleave(3))
    distances, order = torch.cat(corner_distances).sort()
    weights = torch.cat(corner_weights)[order]
    return SurfaceDistance(
        float(weights @ distances),
        math.sqrt(weights @ distances**2),
        float(distances[weights.cumsum(0) >= 0.95][0]),
        matches[0],
    )


def count_folded_faces(template: Surface, deformed: torch.Tensor, target: Surface) -> int:
    """Count the deformed faces that oppose both the template's and the target's nearest face."""
    folded_count = 0
    for part, target_part in zip(template.part_views, target.part_views, strict=True):
        normals = compute_face_normals(deformed, part.faces)
        is_flipped = (normals * compute_face_normals(part.vertices, part.faces)).sum(1) < 0
        nearest = find_nearest_normals(target_part, deformed[part.faces[is_flipped]].mean(1))
        folded_count += int(((normals[is_flipped] * nearest).sum(1) < 0).sum())
    return folded_count
