"""Defects of one mesh, and evidence that the vertices of several do not correspond."""

from dataclasses import dataclass

import numpy as np
import torch

from torchfos.base.chunking import iterate_chunks
from torchfos.mesh.geometry import compute_rms_radius, gather_corners
from torchfos.mesh.surface import Surface

# A face is degenerate if the sine of its angle is below this, which is rounding error in float32.
_DEGENERATE_SINE = 1e-6
_FACE_CHUNK_SIZE = 16384  # The temporary arrays then stay in the CPU cache.
_SHAPE_SAMPLE_SIZE, _VERTEX_SAMPLE_SIZE = 15, 4096

# Distances are Procrustes distances: RMS residual as a fraction of the RMS radius. Cortices lie
# about 0.1 from one another, and shuffled vertices lie about 1.4 from anything.
UNRELATED_DISTANCE = 0.7
_MIRROR_GAIN = 2.0
# A nearly flat shape can resemble a mirror image by chance. Below this distance, the mismatch
# must be a multiple of the typical distance: the lower one if every shape has a clear side.
_MIRROR_FLOOR, _MIRROR_FACTOR, _CLEAR_MIRROR_FACTOR = 0.2, 5.0, 3.0
_ROUNDING_DISTANCE = 2e-3
_OUTLIER_DISTANCE, _OUTLIER_FACTOR = 0.25, 3.0
_STRETCH, _STRETCH_FLOOR = 5.0, 0.5


def find_degenerate_faces(surface: Surface) -> torch.Tensor:
    """Return the (f,) mask of faces without area."""
    # With coordinates as the first axis, each operation runs over contiguous faces.
    coordinates = surface.vertices.numpy(force=True).T.copy()
    faces = surface.faces.numpy(force=True)
    # Fourth powers must stay in range. Scaling by a power of two does not round.
    coordinates *= 2.0 ** -int(np.frexp(np.abs(coordinates).max(initial=0))[1].clip(-100, 100))
    is_degenerate = np.empty(len(faces), bool)
    for span in iterate_chunks(len(faces), 1, _FACE_CHUNK_SIZE):
        corners = coordinates.take(faces[span].T.copy(), 1, mode="wrap")
        edges = corners[:, 1:] - corners[:, :1]
        (ux, vx), (uy, vy), (uz, vz) = edges
        squares = (uy * vz - uz * vy) ** 2 + (uz * vx - ux * vz) ** 2 + (ux * vy - uy * vx) ** 2
        first, second = np.square(edges, out=edges).sum(0)
        is_degenerate[span] = squares <= _DEGENERATE_SINE**2 * first * second
    return torch.from_numpy(is_degenerate).to(surface.faces.device)


def find_unused_vertices(faces: torch.Tensor, vertex_count: int) -> torch.Tensor:
    """Return the (vertex_count,) mask of vertices that belong to no face."""
    return torch.bincount(faces.flatten(), minlength=vertex_count) == 0


def have_same_faces(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Return whether two (f, 3) arrays hold the same triangles, in any order and orientation."""
    if first.shape != second.shape:
        return False
    return torch.equal(first, second) or torch.equal(
        compute_face_keys(first), compute_face_keys(second)
    )


def have_same_mesh(first: Surface, second: Surface) -> bool:
    """Return whether two surfaces have the same vertex count and faces."""
    is_same_size = len(first.vertices) == len(second.vertices)
    return is_same_size and have_same_faces(first.faces, second.faces)


def compute_face_keys(faces: torch.Tensor) -> torch.Tensor:
    """Return (f,) sorted integers, one per triangle, independent of its corners' order."""
    low, high = faces.aminmax(dim=1)
    return (low << 42 | (faces.sum(1) - low - high) << 21 | high).sort().values


@dataclass(frozen=True)
class CorrespondenceDiagnostics:
    """How each of n shapes fits a reference shape. The tensors are (n,).

    Attributes
    ----------
    reference_index : int
        The shape that the others are compared with; -1 if the reference was given.
    distance, mirror_distance : float64 tensor
        Procrustes distance to it of each shape, and of that shape's mirror image.
    """

    reference_index: int
    distance: torch.Tensor
    mirror_distance: torch.Tensor

    @property
    def best_distance(self) -> torch.Tensor:
        """The distance of each shape or of its mirror image, whichever is less."""
        return torch.minimum(self.distance, self.mirror_distance)

    @property
    def is_mirrored(self) -> torch.Tensor:
        """Which shapes fit far better mirrored."""
        fits_better = self.distance > _MIRROR_GAIN * self.mirror_distance
        is_clear = fits_better | (self.mirror_distance > _MIRROR_GAIN * self.distance)
        factor = _CLEAR_MIRROR_FACTOR if is_clear.double().mean() > 0.9 else _MIRROR_FACTOR
        typical = float(self.best_distance.quantile(0.5))
        floor = min(max(factor * typical, _ROUNDING_DISTANCE), _MIRROR_FLOOR)
        return fits_better & (self.distance > floor)

    @property
    def is_outlier(self) -> torch.Tensor:
        """Which shapes fit much worse than the rest, though their order may be right."""
        return self.best_distance > max(
            _OUTLIER_DISTANCE, _OUTLIER_FACTOR * float(self.best_distance.quantile(0.5))
        )


def diagnose_correspondence(
    shapes: torch.Tensor,
    faces: torch.Tensor,
    reference: torch.Tensor | None = None,
    is_reflected: torch.Tensor | None = None,
) -> CorrespondenceDiagnostics:
    """Compare (n, s, 3) shapes, one at a time, with the (s, 3) `reference` or a medoid.

    The distances are those of `sample_vertices`. The `faces` only break ties between medoids.
    Where the (n,) `is_reflected` is set, a shape's mirror image takes its place.
    """
    vertex_indices, reference_index = sample_vertices(shapes.shape[1]), -1
    if reference is None:
        reference_index = _find_medoid(shapes, faces, vertex_indices)
        reference = shapes[reference_index]
    reference = _standardize_shape(reference[vertex_indices]).to(shapes)
    crosses = torch.stack(
        [_standardize_shape(shape[vertex_indices]) @ reference.T for shape in shapes]
    )
    if is_reflected is not None:
        crosses[is_reflected] *= -1
    distances = _compute_procrustes_distances(crosses / reference.shape[1])
    return CorrespondenceDiagnostics(reference_index, *distances)


def sample_vertices(vertex_count: int) -> torch.Tensor | slice:
    """Return an index of enough vertices to determine a pose: all, or a fixed random sample."""
    if vertex_count <= _VERTEX_SAMPLE_SIZE:
        return slice(None)
    indices = np.random.default_rng(0).choice(vertex_count, _VERTEX_SAMPLE_SIZE, replace=False)
    return torch.from_numpy(np.sort(indices))


def _find_medoid(
    shapes: torch.Tensor, faces: torch.Tensor, vertex_indices: torch.Tensor | slice
) -> int:
    rows = torch.linspace(0, len(shapes) - 1, min(len(shapes), _SHAPE_SAMPLE_SIZE)).long().tolist()
    flat = torch.cat([_standardize_shape(shapes[row, vertex_indices]) for row in rows])
    crosses = (flat @ flat.T).view(len(rows), 3, -1, 3).transpose(1, 2) / flat.shape[1]
    # Among equals, and above all between two shapes, shuffled vertices show in long edges.
    lengths = torch.stack(
        [_compute_relative_lengths(shapes[row], faces).square().mean().sqrt() for row in rows]
    )
    distances = _compute_procrustes_distances(crosses)[0].mean(1)
    return rows[int((distances + lengths.nan_to_num()).argmin())]


def count_stretched_edges(shape: torch.Tensor, reference: torch.Tensor, faces: torch.Tensor) -> int:
    """Return how many edges reach across the (s, 3) `shape`, but are short in `reference`."""
    expected = _compute_relative_lengths(reference, faces)
    limits = torch.maximum(_STRETCH * expected, expected + _STRETCH_FLOOR)
    return int((_compute_relative_lengths(shape, faces) > limits).sum())


def _compute_relative_lengths(shape: torch.Tensor, faces: torch.Tensor) -> torch.Tensor:
    """Return the (f,) lengths of one edge of each face, in RMS radii."""
    edges = shape.index_select(0, faces[:, 0]) - shape.index_select(0, faces[:, 1])
    return edges.norm(dim=1) / compute_rms_radius(shape)


def has_local_defect(shape: torch.Tensor, reference: Surface) -> bool:
    """Return whether a few edges of the (s, 3) `shape` are stretched, and the others are not.

    Sizes are medians, which a distant vertex does not distort.
    """

    def compute_lengths(points: torch.Tensor) -> torch.Tensor:
        corners = gather_corners(points.double(), reference.faces)
        radius = (points - points.median(0).values).norm(dim=1).median()
        return (corners - corners.roll(1, 1)).norm(dim=2) / radius

    lengths, expected = compute_lengths(shape), compute_lengths(reference.vertices)
    stretched_count = int((lengths > 4 * expected).sum())
    is_shuffled = lengths.median() > 2 * expected.median()
    return not is_shuffled and 0 < stretched_count <= max(40, lengths.numel() / 20)


def _standardize_shape(shape: torch.Tensor) -> torch.Tensor:
    """Return the (3, s) coordinates of an (s, 3) shape, centered and with an RMS radius of 1."""
    centered = shape.T.clone(memory_format=torch.contiguous_format)
    centered -= centered.mean(1, keepdim=True)
    return centered.div_(
        centered.square().mean().mul(3).sqrt().clamp_min(torch.finfo(shape.dtype).tiny)
    )


def _compute_procrustes_distances(cross: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the distances without and with a reflection, from (..., 3, 3) products XᵀY / s."""
    values = torch.linalg.svdvals(cross.double())
    common, last = values[..., :2].sum(-1), values[..., 2] * torch.linalg.det(cross.double()).sign()
    rotated, mirrored = ((2 - 2 * (common + third)).clamp_min(0).sqrt() for third in (last, -last))
    return rotated, mirrored
