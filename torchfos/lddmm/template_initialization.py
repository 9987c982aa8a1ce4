"""The initial template for surfaces whose meshes differ."""

import itertools
import math
import statistics
from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from scipy.sparse.csgraph import connected_components

from torchfos.mesh.geometry import compute_area_moments, compute_face_areas
from torchfos.mesh.icp import IcpPointCloud
from torchfos.mesh.procrustes import compute_optimal_rotation
from torchfos.mesh.remesh import remesh
from torchfos.mesh.surface import Surface, join_parts
from torchfos.mesh.topology import build_adjacency_matrix, clean_and_orient_faces, find_edges

_MIN_VERTICES, _MAX_VERTICES_PER_PART = 200, 32_000
_POSE_SAMPLE_SIZE = 9
# A component's area is a fraction of the largest one's, and its offset is in RMS radii.
_MIN_LARGE_AREA_FRACTION, _MAX_AREA_RATIO, _MAX_OFFSET = 0.1, 4, 0.3


def build_initial_template(
    surfaces: Sequence[Surface], size: float, *, reflect: bool = False
) -> Surface:
    """Remesh the most central surface, with RMS radius `size` and the median vertex count.

    It lies where the surfaces lie on average if they share a frame. It has no component that
    most surfaces lack. With `reflect`, it has the side of the majority.
    """
    sample = surfaces[:: math.ceil(len(surfaces) / _POSE_SAMPLE_SIZE)]
    source = _remove_islands(surfaces[_select_central_surface(surfaces)], sample, reflect)
    vertex_count = statistics.median(len(surface.vertices) for surface in surfaces)
    vertex_count = min(max(vertex_count, _MIN_VERTICES), _MAX_VERTICES_PER_PART * len(source.parts))
    edge_length = math.sqrt(compute_face_areas(source).sum() / vertex_count * 2 / math.sqrt(3))
    parts = [remesh(clean_and_orient_faces(part), edge_length) for part in source.part_views]
    template = join_parts(dict(zip(source.parts, parts, strict=True)))

    point_cloud = IcpPointCloud(template)
    poses = [
        IcpPointCloud(s).estimate_transform(point_cloud, None, reflect=reflect) for s in sample
    ]
    sign = 1 if sum(pose.rotation.det().sign() for pose in poses) >= 0 else -1
    poses = [pose for pose in poses if sign * pose.rotation.det() > 0]
    mean_rotation = torch.stack([pose.rotation.T for pose in poses]).mean(0)
    rotation = sign * compute_optimal_rotation(sign * mean_rotation)
    center = torch.stack([pose.center for pose in poses]).mean(0)
    centered = (template.vertices - point_cloud.center) * (size / point_cloud.radius)
    faces = template.faces if sign > 0 else template.faces.flip(1)
    return Surface(centered @ rotation + center, faces, template.parts)


def _split_components(part: Surface) -> list[Surface]:
    """Return the connected components, on the vertices of `part`, by decreasing area."""
    part = clean_and_orient_faces(part)
    faces = part.faces.numpy(force=True)
    adjacency = build_adjacency_matrix(find_edges(faces).endpoints, len(part.vertices))
    labels = connected_components(adjacency, directed=False)[1][faces[:, 0]]
    components = [Surface(part.vertices, faces[labels == label]) for label in np.unique(labels)]
    return sorted(components, key=_compute_area, reverse=True)


def _compute_area(surface: Surface) -> float:
    return float(compute_face_areas(surface).sum())


def _remove_islands(source: Surface, sample: Sequence[Surface], reflect: bool) -> Surface:
    """Return `source` without the components that most of the other surfaces in `sample` lack.

    A large component needs a counterpart of similar area; a small one, also of similar position.
    """
    components = [_split_components(part) for part in source.part_views]
    others = [surface for surface in sample if surface is not source]
    if not others or all(len(part) == 1 for part in components):
        return source
    point_cloud = IcpPointCloud(source)
    votes = [np.zeros(len(part) - 1) for part in components]
    for surface in others:
        pose = IcpPointCloud(surface).estimate_transform(
            point_cloud, point_cloud.radius, reflect=reflect
        )
        aligned = surface.with_vertices(pose(surface.vertices))
        for part, other_part, part_votes in zip(components, aligned.part_views, votes, strict=True):
            candidates = _split_components(other_part)[1:]
            centers = [compute_area_moments(candidate)[0] for candidate in candidates]
            areas = list(map(_compute_area, candidates))
            for index, component in enumerate(part[1:]):
                area, center = _compute_area(component), compute_area_moments(component)[0]
                is_large = area > _MIN_LARGE_AREA_FRACTION * _compute_area(part[0])
                part_votes[index] += any(
                    area / _MAX_AREA_RATIO < other_area < area * _MAX_AREA_RATIO
                    and (
                        is_large
                        or (other_center - center).norm() < _MAX_OFFSET * point_cloud.radius
                    )
                    for other_area, other_center in zip(areas, centers, strict=True)
                )
    kept = [
        component.faces
        for part, part_votes in zip(components, votes, strict=True)
        for component in (part[0], *itertools.compress(part[1:], 2 * part_votes > len(others)))
    ]
    return Surface(source.vertices, torch.cat(kept), source.parts)


def _select_central_surface(surfaces: Sequence[Surface]) -> int:
    """Return the index of the surface with the commonest topology and most central proportions."""
    topologies = [
        tuple(_compute_euler_characteristic(part) for part in surface.part_views)
        for surface in surfaces
    ]
    counts = Counter(topologies)
    # Among equally common topologies, the one with the fewest holes and handles.
    common_topology = max(
        counts, key=lambda topology: (counts[topology], -sum(abs(2 - euler) for euler in topology))
    )
    proportions = np.array([_compute_proportions(surface) for surface in surfaces])
    offsets = np.abs(proportions - np.median(proportions, 0)).sum(1)
    return int(
        np.where([topology == common_topology for topology in topologies], offsets, np.inf).argmin()
    )


def _compute_euler_characteristic(part: Surface) -> int:
    """Return that of the large components, so that stray islands do not count."""
    components = _split_components(part)
    min_area = _MIN_LARGE_AREA_FRACTION * _compute_area(components[0])
    faces = torch.cat([c.faces for c in components if _compute_area(c) >= min_area]).numpy(
        force=True
    )
    return len(np.unique(faces)) - len(find_edges(faces).endpoints) + len(faces)


def _compute_proportions(surface: Surface) -> list[float]:
    """Return the principal standard deviations, and the area, for an RMS radius of 1."""
    variances = torch.linalg.eigvalsh(compute_area_moments(surface)[1]).clamp(min=0)
    area = compute_face_areas(surface).sum()[None] / (4 * math.pi)
    return (torch.cat([variances, area]) / variances.sum()).sqrt().tolist()
