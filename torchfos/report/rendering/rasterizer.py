"""A z-buffer rasterizer for the CPU, as compute nodes have no OpenGL."""

from dataclasses import dataclass

import numpy as np

from torchfos.base.jit import jit_compile

_LIGHT_DIRECTION = np.array([-0.25, -0.35, 0.9])


@dataclass(frozen=True, eq=False)
class Raster:
    """The p pixels of the (height, width) `coverage_mask`, reusable for any field on the mesh.

    `corners` and `weights` are the (p, 3) vertex indices of the nearest face and the pixel's
    barycentric coordinates in it. The (p,) `brightness` is between 0 and 1.
    """

    coverage_mask: np.ndarray
    corners: np.ndarray
    weights: np.ndarray
    brightness: np.ndarray

    def sample_field(self, values: np.ndarray) -> np.ndarray:
        """Interpolate (s,) vertex `values` at the pixels."""
        return _interpolate_values(values, self.corners, self.weights)

    def find_boundary(self, mask: np.ndarray) -> np.ndarray:
        """Return the pixels of the (p,) `mask` that are near a covered pixel outside it."""
        complement = np.zeros_like(self.coverage_mask)
        complement[self.coverage_mask] = ~mask
        padded = np.pad(complement, 2)
        dilated = padded[4:, 2:-2] | padded[:-4, 2:-2] | padded[2:-2, 4:] | padded[2:-2, :-4]
        return mask & dilated[self.coverage_mask]

    def shade_pixels(self, colors: np.ndarray) -> np.ndarray:
        """Return the (height, width, 3) uint8 image of (p, 3) `colors` in 0 to 255, on white."""
        image = np.full((*self.coverage_mask.shape, 3), 255, np.uint8)
        image[self.coverage_mask] = colors * self.brightness[:, None]
        return image


def rasterize_mesh(
    points: np.ndarray, normals: np.ndarray, faces: np.ndarray, height: int, width: int
) -> Raster:
    """Rasterize (s, 3) `points` of (column, row, z), where a larger z is nearer to the camera.

    The unit `normals` are in the same coordinates. Back faces are darker.
    """
    nearest, weights = _find_nearest_faces(points.astype(float), faces, height, width)
    mask = nearest >= 0
    corners, weights = faces[nearest[mask]].astype(np.int32), weights[mask]
    diffuse = _interpolate_values(normals @ _LIGHT_DIRECTION, corners, weights)
    first, second, third = points[faces, :2].transpose(1, 2, 0)
    edge_a, edge_b = second - first, third - first
    is_back_face = (edge_a[0] * edge_b[1] > edge_a[1] * edge_b[0])[nearest[mask]]
    brightness = np.where(is_back_face, 0.5 + 0.35 * abs(diffuse), 0.6 + 0.4 * diffuse.clip(0, 1))
    return Raster(mask, corners, weights, brightness)


def _interpolate_values(values: np.ndarray, corners: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return np.einsum("pc,pc->p", values.astype(np.float32).take(corners), weights)


@jit_compile()
def _find_nearest_faces(
    points: np.ndarray, faces: np.ndarray, height: int, width: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return each pixel's nearest face, or -1, and its barycentric coordinates in that face."""
    nearest = np.full((height, width), -1, np.int32)
    z_buffer = np.full((height, width), -np.inf, np.float32)
    weights = np.empty((height, width, 3), np.float32)
    for face in range(len(faces)):
        a, b, c = points[faces[face, 0]], points[faces[face, 1]], points[faces[face, 2]]
        area = (b[0] - a[0]) * (c[1] - a[1]) - (b[1] - a[1]) * (c[0] - a[0])
        if area == 0:
            continue
        left, right = int(min(a[0], b[0], c[0])), int(max(a[0], b[0], c[0]))
        top, bottom = int(min(a[1], b[1], c[1])), int(max(a[1], b[1], c[1]))
        for y in range(max(top, 0), min(bottom + 1, height)):
            for x in range(max(left, 0), min(right + 1, width)):
                u = ((b[0] - x) * (c[1] - y) - (b[1] - y) * (c[0] - x)) / area
                v = ((c[0] - x) * (a[1] - y) - (c[1] - y) * (a[0] - x)) / area
                w = 1 - u - v
                z = u * a[2] + v * b[2] + w * c[2]
                if min(u, v, w) > -1e-9 and z > z_buffer[y, x]:
                    nearest[y, x], z_buffer[y, x] = face, z
                    weights[y, x, 0], weights[y, x, 1], weights[y, x, 2] = u, v, w
    return nearest, weights
