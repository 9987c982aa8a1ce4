"""A closed, smooth and even mesh of a binary mask, which encloses the mask's volume.

1. The mask is cropped and, if large, averaged over blocks. Islands and small cavities are removed.
2. Its signed distance, clipped near the slice thickness, is interpolated to an isotropic grid. This
   interpolates the outline between thick slices, where interpolating the mask leaves terraces.
3. The field is smoothed by about a voxel, or more where that removes handles, and contoured.
4. The contour is remeshed, and offset along its normals to the volume of the voxels.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from scipy import ndimage
from scipy.interpolate import CubicSpline
from scipy.sparse.csgraph import connected_components
lazy from vtkmodules.util.numpy_support import numpy_to_vtk, vtk_to_numpy
lazy from vtkmodules.vtkCommonDataModel import vtkImageData
lazy from vtkmodules.vtkFiltersCore import vtkFlyingEdges3D

from torchfos.mesh.closest_points import find_closest_points
from torchfos.mesh.geometry import compute_cone_volumes, compute_face_areas, compute_face_normals
from torchfos.mesh.remesh import remesh
from torchfos.mesh.surface import Surface
from torchfos.mesh.topology import build_adjacency_matrix, extract_submesh

#: Islands and cavities below this fraction of the largest component's volume are removed.
MIN_COMPONENT_FRACTION = 0.1

_MAX_GRID_SIZE = 2_500_000
_MIN_GRID_SIZE = 4_000  # Of the bounding box; a smaller one is interpolated to a finer grid.
_PADDING = 2
_SIGMAS = (0.8, 1.3, 2.0, 3.0)  # In voxels; all but the first serve only to remove handles.
_MAX_REPAIR_FRACTION = 0.1  # Of the volume: how much that removal may change.
_MIN_VERTICES, _MAX_SMOOTH_VERTICES, _MAX_VERTICES = 400, 2_500, 10_000


@dataclass(frozen=True, eq=False)
class MaskMesh:
    """The mesh of a mask, and how it departs from the mask.

    Attributes
    ----------
    surface : Surface
        In float64 world coordinates, with normals that point out of the mask.
    island_fraction : float
        The fraction of the mask's volume that was removed as islands.
    mismatch_fraction : float
        The fraction of the remaining voxels that smoothing left outside, such as thin sheets.
    """

    surface: Surface
    island_fraction: float
    mismatch_fraction: float


def mesh_mask(mask: np.ndarray, affine: np.ndarray) -> MaskMesh:
    """Mesh a nonempty 3D boolean `mask`; the (4, 4) `affine` maps indices to world coordinates."""
    occupancy, affine = _crop_and_downsample(mask, affine)
    original_sum = occupancy.sum(dtype=np.float64)
    occupancy, island_sum = _remove_small_components(occupancy)
    voxel_volume = abs(np.linalg.det(affine[:3, :3]))
    volume = occupancy.sum(dtype=np.float64) * voxel_volume
    spacing = np.linalg.norm(affine[:3, :3], axis=0)

    field, factors = _upsample_field(_compute_signed_distance(occupancy, spacing), spacing)
    grid_affine = affine @ np.diag([*1 / factors, 1])
    sigma = np.maximum(spacing, np.cbrt(voxel_volume)) * factors / spacing
    contour, is_inside = _contour_without_handles(
        field, sigma, volume / voxel_volume * factors.prod(), grid_affine
    )
    is_retained = is_inside[tuple(slice(None, None, factor) for factor in factors)]
    surface = remesh(contour, _choose_edge_length(contour, volume, np.cbrt(voxel_volume)))
    # Remeshing smooths at the scale of the edges, which may be many voxels.
    surface = surface.with_vertices(
        find_closest_points(contour, surface.vertices)(contour.vertices)
    )
    return MaskMesh(
        _offset_to_volume(surface, volume),
        float(island_sum / original_sum),
        float(1 - is_retained[occupancy >= occupancy.max() / 2].mean()),
    )


def find_bounding_box(values: np.ndarray) -> tuple[slice, ...]:
    """Return the slices that hold all nonzero entries of a 3D array, which must have some."""
    columns = values.any(2)
    profiles = map(np.flatnonzero, (columns.any(1), columns.any(0), values.any((0, 1))))
    return tuple(slice(indices[0], indices[-1] + 1) for indices in profiles)


def _crop_and_downsample(mask: np.ndarray, affine: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the occupied fraction of each block of voxels, padded with zeros, and its affine."""
    box = find_bounding_box(mask)
    counts, spacing = mask[box].view(np.uint8), np.linalg.norm(affine[:3, :3], axis=0)
    factors = np.ones(3, int)
    while np.prod(counts.shape / factors) > _MAX_GRID_SIZE:
        factors[(spacing * factors).argmin()] += 1
    for axis in np.argsort(counts.strides)[::-1]:
        source, factor = np.moveaxis(counts, axis, 0), factors[axis]
        sums = source[::factor].astype(np.min_scalar_type(factors.prod()))
        for offset in range(1, factor):
            sums[: len(source[offset::factor])] += source[offset::factor]
        counts = np.moveaxis(sums, 0, axis)
    block_to_voxel = np.diag([*factors, 1.0])
    block_to_voxel[:3, 3] = [s.start for s in box] + (factors - 1) / 2 - _PADDING * factors
    occupancy = np.ascontiguousarray(counts, np.float32) / int(factors.prod())
    return np.pad(occupancy, _PADDING), affine @ block_to_voxel


def _remove_small_components(occupancy: np.ndarray) -> tuple[np.ndarray, float]:
    """Return `occupancy` without islands and small cavities, and the sum over the islands."""
    components = ndimage.label(occupancy > 0, np.ones((3, 3, 3)))[0]
    sizes = np.bincount(components.ravel(), occupancy.ravel())
    min_size = MIN_COMPONENT_FRACTION * sizes.max()
    occupancy = np.where((sizes < min_size)[components], 0, occupancy)
    components = ndimage.label(occupancy < 1)[0]
    is_cavity = np.bincount(components.ravel(), 1 - occupancy.ravel()) < min_size
    is_cavity[components[0, 0, 0]] = False
    return np.where(is_cavity[components], 1, occupancy), sizes[sizes < min_size].sum()


def _compute_signed_distance(occupancy: np.ndarray, spacing: np.ndarray) -> np.ndarray:
    """Return the distance to the boundary, positive inside, up to about a slice thickness."""
    step = spacing.min()
    distance = (occupancy - 0.5) * step
    if spacing.max() > 1.5 * step:
        is_inside = occupancy >= 0.5
        for sign, region in ((1, is_inside), (-1, ~is_inside)):
            depth = ndimage.distance_transform_edt(region, spacing)
            distance += sign * (depth.clip(step, 0.7 * spacing.max()) - step)
    return distance.astype(np.float32)


def _upsample_field(field: np.ndarray, spacing: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the cubic interpolant on a nearly isotropic grid, and each axis's integer factor."""
    box_volume = np.prod((np.array(field.shape) - 2 * _PADDING) * spacing)
    step = min(np.cbrt(spacing.prod()) / 1.2, np.cbrt(box_volume / _MIN_GRID_SIZE))
    factors = (spacing / step).round().clip(1).astype(int)
    for axis in np.flatnonzero(factors > 1):
        length = field.shape[axis]
        positions = np.arange((length - 1) * factors[axis] + 1) / factors[axis]
        weights = CubicSpline(np.arange(length), np.eye(length), bc_type="clamped")(positions)
        field = np.moveaxis(np.tensordot(weights.astype(np.float32), field, (1, axis)), 0, axis)
    return field, factors


def _contour_without_handles(
    field: np.ndarray, sigma: np.ndarray, cell_count: float, affine: np.ndarray
) -> tuple[Surface, np.ndarray]:
    """Return the least smoothed contour with the simplest topology, and the mask of its inside.

    The level encloses `cell_count` grid points, so smoothing does not shrink the contour.
    """
    candidates: list[tuple[int, Surface, np.ndarray]] = []
    rank = field.size - max(1, round(cell_count))
    for multiple in _SIGMAS:
        smoothed = _smooth_field(field, multiple * sigma)
        level = np.partition(smoothed.ravel(), rank)[rank]
        is_inside = smoothed >= level
        if candidates and (is_inside ^ candidates[0][2]).sum() > _MAX_REPAIR_FRACTION * cell_count:
            break
        contour, component_count = _remove_fragments(_extract_contour(smoothed - level, affine))
        euler_characteristic = len(contour.vertices) - len(contour.faces) // 2
        handle_count = component_count - euler_characteristic // 2
        candidates.append((component_count + handle_count, contour, is_inside))
        if component_count + handle_count == 1:
            break
    return min(candidates, key=lambda candidate: candidate[0])[1:]


def _smooth_field(field: np.ndarray, sigma: np.ndarray) -> np.ndarray:
    """Apply 2G - G² for a Gaussian filter G; unlike G, it preserves quadratics, so curvature."""
    blurred = ndimage.gaussian_filter(field, sigma, mode="nearest", truncate=3)
    return 2 * blurred - ndimage.gaussian_filter(blurred, sigma, mode="nearest", truncate=3)


def _extract_contour(field: np.ndarray, affine: np.ndarray) -> Surface:
    """Return the closed zero level set, with normals toward negative values."""
    # A value of zero at a grid point would give faces without area.
    margin = np.float32(1e-3 * np.abs(field).max())
    field = np.pad(np.copysign(np.abs(field).clip(margin), field), 1, constant_values=-margin)
    image = vtkImageData(dimensions=field.shape[::-1], origin=(-1, -1, -1))
    image.GetPointData().SetScalars(numpy_to_vtk(field.ravel()))
    contouring = vtkFlyingEdges3D(compute_normals=False, compute_scalars=False)
    contouring.SetValue(0, 0.0)
    contouring.SetInputData(image)
    contouring.Update()
    output = contouring.GetOutput()
    indices = vtk_to_numpy(output.GetPoints().GetData())[:, ::-1].astype(np.float64)
    faces = vtk_to_numpy(output.GetPolys().GetConnectivityArray()).reshape(-1, 3).copy()
    surface = Surface(indices @ affine[:3, :3].T + affine[:3, 3], faces)
    is_inverted = compute_cone_volumes(surface).sum() < 0
    return Surface(surface.vertices, surface.faces.flip(1)) if is_inverted else surface


def _remove_fragments(surface: Surface) -> tuple[Surface, int]:
    """Return the surface without the components that smoothing split off, and how many remain."""
    faces = surface.faces.numpy()
    graph = build_adjacency_matrix(faces[:, [0, 1, 1, 2]].reshape(-1, 2), len(surface.vertices))
    components = connected_components(graph, directed=False)[1]
    volumes = np.abs(np.bincount(components[faces[:, 0]], compute_cone_volumes(surface).numpy()))
    is_kept = volumes >= MIN_COMPONENT_FRACTION / 2 * volumes.max()
    if not is_kept.all():
        surface = extract_submesh(surface, torch.from_numpy(is_kept[components]))[0]
    return surface, int(is_kept.sum())


def _choose_edge_length(contour: Surface, volume: float, voxel_size: float) -> float:
    """Return 2.5 voxels, within limits on the vertex count; thin shapes get shorter edges."""
    area = float(compute_face_areas(contour).sum())

    def compute_length(vertex_count: int) -> float:
        return math.sqrt(area / vertex_count * 2 / math.sqrt(3))

    length = max(2.5 * voxel_size, compute_length(_MAX_SMOOTH_VERTICES))
    length = min(length, 1.5 * volume / area, compute_length(_MIN_VERTICES))
    return max(length, compute_length(_MAX_VERTICES))


def _offset_to_volume(surface: Surface, volume: float) -> Surface:
    """Move all vertices equally far along their normals, until the surface encloses `volume`."""
    for _ in range(3):
        gradient = torch.zeros_like(surface.vertices).index_add_(
            0,
            surface.faces.flatten(),
            compute_face_normals(surface.vertices, surface.faces).repeat_interleave(3, 0) / 3,
        )
        offset = (volume - compute_cone_volumes(surface).sum()) / gradient.norm(dim=1).sum()
        normals = torch.nn.functional.normalize(gradient, dim=1, eps=1e-300)
        surface = surface.with_vertices(surface.vertices + offset * normals)
    return surface
