"""The standard orthographic views of a surface."""

from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np

from torchfos.mesh.structures import infer_hemisphere
from torchfos.report.rendering.rasterizer import Raster, rasterize_mesh
from torchfos.results.surface_maps import OrientedSurface

_VIEW_GAP_PIXELS = 24
# The left and right parts give an orientation if their centroids are this fraction of their width
# apart, in a direction that has this cosine with a coordinate axis.
_MIN_SIDE_SEPARATION, _MIN_AXIS_COSINE = 0.5, 0.9
# The depth buffer of `_compute_visibility` has cells of this many vertex spacings.
_DEPTH_CELL_SPACINGS, _DEPTH_TOLERANCE_CELLS = 2, 2


@dataclass(frozen=True)
class Camera:
    """A view of one `component`, or of all, from the `sign` end of `axis`. Up is z, or else y."""

    name: str
    axis: int
    sign: int
    component: int | None = None

    @property
    def rotation(self) -> np.ndarray:
        """The (3, 3) matrix whose rows point right, up and towards the camera."""
        backward, up = self.sign * np.eye(3)[self.axis], np.eye(3)[1 if self.axis == 2 else 2]
        return np.array([np.cross(up, backward), up, backward])

    def select_vertices(self, surface: OrientedSurface) -> np.ndarray:
        """Return the (s,) mask of the vertices that this camera renders."""
        return (surface.components == self.component) | (self.component is None)


def find_right_direction(surface: OrientedSurface) -> np.ndarray | None:
    """Return the (3,) coordinate direction from the left parts to the right ones, if it is known.

    A mesh file does not state its axes, so the only evidence is where parts with a side in their
    names lie. Parts that overlap, as separately centered hemispheres do, give none.
    """
    sides = np.array([infer_hemisphere(name) or "" for name in surface.component_names])
    left, right = (surface.vertices[sides[surface.components] == x] for x in ("Left", "Right"))
    if not (len(left) and len(right)):
        return None
    offset = right.mean(0) - left.mean(0)
    axis = int(abs(offset).argmax())
    width = max(np.ptp(left[:, axis]), np.ptp(right[:, axis]))
    minimum = max(_MIN_SIDE_SEPARATION * width, _MIN_AXIS_COSINE * float(np.linalg.norm(offset)))
    return np.sign(offset[axis]) * np.eye(3)[axis] if abs(offset[axis]) > minimum else None


def build_axis_camera(
    surface: OrientedSurface, axis: int, sign: int, component: int | None = None
) -> Camera:
    """Return a camera that is named by its position, such as `from +x`."""
    prefix = "" if component is None else f"{surface.component_names[component]}\n"
    name = f"{prefix}from {'+' if sign > 0 else '\N{MINUS SIGN}'}{'xyz'[axis]}"
    return Camera(name, axis, sign, component)


def build_standard_cameras(surface: OrientedSurface) -> list[Camera]:
    """Return six cameras. Two components occlude each other, so each is also viewed separately.

    Views have anatomical names only if a left component is at lower x than a right one, as in RAS
    coordinates. Otherwise the orientation of the axes is unknown.
    """
    build_camera = partial(build_axis_camera, surface)
    if len(surface.component_names) != 2:
        return [build_camera(axis, sign) for axis in range(3) for sign in (-1, 1)]
    centroids = np.array([surface.vertices[surface.components == i].mean(0) for i in (0, 1)])
    axis = int(np.ptp(centroids, axis=0).argmax())
    low, high = centroids[:, axis].argsort().tolist()
    if (direction := find_right_direction(surface)) is not None and direction[0] > 0:
        return [
            Camera("left lateral", 0, -1, low),
            Camera("left medial", 0, 1, low),
            Camera("superior", 2, 1),
            Camera("inferior", 2, -1),
            Camera("right medial", 0, -1, high),
            Camera("right lateral", 0, 1, high),
        ]
    joint_views = [build_camera(1 if axis == 2 else 2, sign) for sign in (1, -1)]
    separate_views = [build_camera(axis, sign, i) for i in (low, high) for sign in (-1, 1)]
    return [*separate_views[:2], *joint_views, *separate_views[2:]]


def rank_cameras(surface: OrientedSurface, cameras: list[Camera], values: np.ndarray) -> list[int]:
    """Return the indices of `cameras`, by decreasing visibility of the extreme (s,) `values`."""
    weights = np.square(np.square(np.nan_to_num(values.astype(float))))
    scores = [weights @ _compute_visibility(surface, camera) for camera in cameras]
    return sorted(range(len(cameras)), key=lambda index: -scores[index])


@lru_cache(maxsize=6)
def _compute_visibility(surface: OrientedSurface, camera: Camera) -> np.ndarray:
    """Return each vertex's (s,) projected area, which is 0 where a coarse depth buffer hides it."""
    areas, indices = surface.vertex_areas, np.flatnonzero(camera.select_vertices(surface))
    cell_size = _DEPTH_CELL_SPACINGS * float(areas.mean()) ** 0.5 or 1
    x, y, depths = (surface.vertices[indices] @ camera.rotation.T / cell_size).T
    _, cells = np.unique(np.floor(x) * (np.ptp(y) + 2) + np.floor(y), return_inverse=True)
    nearest_depths = np.full(len(indices), -np.inf)
    np.maximum.at(nearest_depths, cells, depths)
    indices = indices[depths > nearest_depths[cells] - _DEPTH_TOLERANCE_CELLS]
    visibility = np.zeros(len(areas))
    visibility[indices] = (surface.vertex_normals[indices] @ camera.rotation[2]).clip(min=0)
    return visibility * areas


@dataclass(frozen=True, eq=False)
class ViewRow:
    """Views side by side at one scale, with the name and the center column of each.

    `side_marks` has the columns of the letters L and R, in the views where they apply.
    """

    raster: Raster
    names: list[str]
    centers: np.ndarray
    side_marks: list[tuple[float, str]]


def rasterize_views(
    surface: OrientedSurface, cameras: list[Camera], width: int, max_height: int
) -> ViewRow:
    """Render `surface` in `width` pixels, at the largest scale that `max_height` allows."""
    points: list[np.ndarray] = []
    normals, faces, vertex_indices = [], [], []
    for camera in cameras:
        mask = camera.select_vertices(surface)
        transform = camera.rotation.T * [1, -1, 1]  # Row indices increase downward.
        projected = surface.vertices[mask] @ transform
        new_indices = mask.cumsum() - 1 + sum(map(len, points))
        faces.append(new_indices[surface.faces[mask[surface.faces[:, 0]]]])
        points.append(projected - (projected.min(0) + projected.max(0)) / 2)
        normals.append(surface.vertex_normals[mask] @ transform)
        vertex_indices.append(np.flatnonzero(mask))
    extents = np.array([np.ptp(view[:, :2], axis=0) for view in points])
    spans = extents[:, 0].clip(min=0.7 * extents.max())  # A narrow view still has a label.
    scale = min((width - _VIEW_GAP_PIXELS * len(spans)) / spans.sum(), max_height / extents.max())
    height = int(scale * extents[:, 1].max()) + 4
    column_widths = scale * spans + (width - scale * spans.sum()) / len(spans)
    centers = column_widths.cumsum() - column_widths / 2
    points = [scale * view + [x, height / 2, 0] for view, x in zip(points, centers, strict=True)]
    raster = rasterize_mesh(np.vstack(points), np.vstack(normals), np.vstack(faces), height, width)
    # Each view has a copy of the vertices; the raster must index the originals.
    raster.corners[:] = np.concatenate(vertex_indices)[raster.corners]
    side_marks, direction = [], find_right_direction(surface)
    for camera, center, span in zip(cameras, centers, scale * extents[:, 0], strict=True):
        if direction is not None and (sign := camera.rotation[0] @ direction):
            side_marks += [(center - 0.46 * sign * span, "L"), (center + 0.46 * sign * span, "R")]
    return ViewRow(raster, [camera.name for camera in cameras], centers, side_marks)
