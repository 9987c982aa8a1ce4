"""Spikes, noise, mirror images and rotated vertex orders among meshes that correspond."""

import math
from itertools import accumulate

import numpy as np
import torch

from torchfos.base.formatting import format_indices
from torchfos.base.parallel import parallel_map
from torchfos.cohort.geometry import CorrespondingMeshes
from torchfos.cohort.plausibility.baselines import (
    Baselines,
    Causes,
    add_causes,
    compute_log,
    sample_indices,
)
from torchfos.mesh.geometry import compute_rms_radius, compute_triangle_normals
from torchfos.mesh.procrustes import compute_optimal_rotation
from torchfos.mesh.roughness import compute_edge_changes, measure_roughness
from torchfos.mesh.surface import Surface
from torchfos.mesh.topology import find_edges
from torchfos.mesh.validation import (
    CorrespondenceDiagnostics,
    count_stretched_edges,
    diagnose_correspondence,
    sample_vertices,
)
lazy from torchfos.mesh.icp import AXIS_ROTATIONS, OrientedPoints, refine_poses

_SUBJECT_SAMPLE_SIZE, _EDGE_SAMPLE_SIZE = 15, 1000
_MOVING_FACE_COUNT, _FIXED_FACE_COUNT = 150, 4000
_COARSE_MOVING_FACE_COUNT, _COARSE_FIXED_FACE_COUNT = 50, 500
# A defect must reach these sizes, in edge lengths, and this multiple of a typical subject's.
_MIN_SPIKE, _MIN_STEP, _MIN_NOISE, _MIN_RATIO = 0.9, 4.0, 0.3, 2.0
MIN_CREASE_FRACTION, MIN_CREASE_RATIO, _MIN_CREASE_NOISE_RATIO = 0.025, 4.0, 1.7
#: A Procrustes distance. fsaverage's hemispheres are 0.48 apart, and real subjects at most 0.3.
MAX_SHAPE_DISTANCE = 0.4
_MAX_FRAME_ANGLE, _MIN_FRAME_GAIN = 80, 0.95
_MIN_ROTATED_DISTANCE_RATIO, _MIN_ROTATION_GAIN = 1.7, 1.7


class _AlignedShapes:
    """(n, s, 3) `shapes` in the pose and size of `reference`, centered, and computed on demand.

    Each pose is estimated once, from `sample_vertices`. `rotations` is (n, 3, 3).
    """

    def __init__(
        self, shapes: torch.Tensor, reference: torch.Tensor, is_reflected: np.ndarray
    ) -> None:
        indices = sample_vertices(len(reference))
        self.reference = reference - reference[indices].mean(0)
        self._shapes, target = shapes, self.reference[indices]
        samples = (shape[indices].double() for shape in shapes)
        moments = [(x.mean(0), x.T @ target, compute_rms_radius(x)) for x in samples]
        self._centers, crosses, radii = map(torch.stack, zip(*moments, strict=True))
        signs = torch.from_numpy(1.0 - 2 * is_reflected)[:, None, None]
        self.rotations = compute_optimal_rotation(signs * crosses)
        scales = compute_rms_radius(target) / radii.clamp(min=1e-30)
        self._matrices = signs * scales[:, None, None] * self.rotations

    def __len__(self) -> int:
        return len(self._shapes)

    def align_row(self, row: int, indices: torch.Tensor | slice = np.s_[:]) -> torch.Tensor:
        """Return the (..., 3) float64 aligned vertices at `indices` of one shape."""
        return (self._shapes[row][indices] - self._centers[row]) @ self._matrices[row]

    def compute_displacements(self, row: int, points: torch.Tensor, scale: float) -> torch.Tensor:
        """Return the (s, 3) `scale * align_row(row) - points`, up to a translation."""
        vertices = self._shapes[row].double()
        return torch.addmm(points, vertices, self._matrices[row], beta=-1, alpha=scale)


def check_corresponding_meshes(
    geometry: CorrespondingMeshes,
    template: Surface | None,
    baselines: Baselines,
    *,
    reflect: bool,
    rotate: bool,
) -> Causes:
    """Return why each subject's surface is implausible, against `template` or the others."""
    shapes = geometry.vertices
    whole = diagnose_correspondence(shapes, geometry.faces, template.vertices if template else None)
    reference = (template.vertices if template else shapes[whole.reference_index]).double()
    is_reflected = (whole.mirror_distance < whole.distance).numpy()
    is_mirrored = whole.is_mirrored.numpy()
    # The minority is the other side, whichever side the medoid has.
    if not template and 2 * is_mirrored.sum() > len(shapes):
        reference, is_reflected = -reference, ~is_reflected
        is_mirrored = is_reflected & (whole.distance * 2 < whole.mirror_distance).numpy()
        is_mirrored[whole.reference_index] = True
    is_reflected &= reflect | is_mirrored
    aligned = _AlignedShapes(shapes, reference, is_reflected)

    def build_median_mesh(rows: np.ndarray) -> Surface:
        if template:
            return template.with_vertices(aligned.reference)
        rows = rows[sample_indices(len(rows), _SUBJECT_SAMPLE_SIZE)]
        vertices = np.median([aligned.align_row(row) for row in rows], axis=0)
        return Surface(vertices, geometry.faces, geometry.parts)

    mesh = build_median_mesh(np.arange(len(shapes)))
    causes = _check_roughness(mesh, aligned, baselines)
    if not reflect:
        add_causes(causes, is_mirrored, lambda row: _describe_mirror(whole, row, template))
    if len(geometry.parts) > 1:
        starts = accumulate(geometry.parts.values(), initial=0)
        for (name, count), start in zip(geometry.parts.items(), starts, strict=False):
            part = diagnose_correspondence(
                shapes.narrow(1, start, count),
                geometry.faces[:0],
                mesh.vertices.narrow(0, start, count),
                is_reflected=torch.from_numpy(is_reflected),
            )
            for row in np.flatnonzero(part.is_mirrored).tolist():
                causes.setdefault(row, f"its part {name} fits far better when mirrored on its own")
    if not rotate:
        angles = _compute_angles(
            _compute_frame_rotations(aligned, is_reflected, is_fixed=bool(template))
        )
        add_causes(causes, angles > _MAX_FRAME_ANGLE, lambda row: describe_rotation(angles[row]))
    rotations = _compute_frame_rotations(aligned, is_reflected, is_fixed=False)
    distances = whole.best_distance.numpy()
    # Up to half of the subjects may be rotated, so only the nearer half defines what is typical.
    near_rows = np.argsort(distances)[: max(2, (len(distances) + 1) // 2)]
    others = near_rows[near_rows != whole.reference_index] if len(shapes) > 1 else near_rows
    typical = baselines.get_or_estimate("shape.distance", compute_log(distances[others]))
    is_distant = distances > max(_MIN_ROTATED_DISTANCE_RATIO * math.exp(typical.center), 0.01)
    causes = (
        _check_vertex_rotation(build_median_mesh(near_rows), aligned, is_distant, rotations)
        | causes
    )
    add_causes(
        causes,
        typical.find_high_outliers(compute_log(distances), math.log(3), 3)
        & (distances > MAX_SHAPE_DISTANCE),
        lambda row: (
            f"differs from the {'template' if template else 'other subjects'} by "
            f"{distances[row]:.0%} of its size, against a typical {math.exp(typical.center):.0%}; "
            "it may be another structure, or the other side in a vertex order of its own"
        ),
    )
    return causes


def _describe_mirror(result: CorrespondenceDiagnostics, row: int, template: Surface | None) -> str:
    low, high = sorted([float(result.distance[row]), float(result.mirror_distance[row])])
    return (
        f"fits {'the template' if template else 'the other subjects'} far better when mirrored"
        + (f" (residual {low:.0%} of its size, against {high:.0%})" if low > 1e-3 else "")
        + "; an axis is flipped, its parts are swapped, its vertex order is reversed, or it is "
        "the other side, which `registration.reflect: true` mirrors"
    )


def _check_roughness(reference: Surface, aligned: _AlignedShapes, baselines: Baselines) -> Causes:
    """Flag displacements from `reference` that a vertex does not share with its neighbors."""
    points, endpoints = reference.vertices.double(), find_edges(reference.faces.numpy()).endpoints
    sample = torch.from_numpy(endpoints[sample_indices(len(endpoints), _EDGE_SAMPLE_SIZE)])

    def compute_lengths(pairs: torch.Tensor) -> torch.Tensor:
        return (pairs[:, 0] - pairs[:, 1]).norm(dim=1).clamp(min=1e-30)

    median_length = compute_lengths(points[sample]).median()
    units = (compute_lengths(points[endpoints]) / 2).clamp(min=median_length).numpy()

    def compute_offsets(row: int) -> tuple[np.ndarray, np.ndarray]:
        # A spike distorts the RMS radius, but not the median edge.
        scale = float(median_length / compute_lengths(aligned.align_row(row, sample)).median())
        displacements = aligned.compute_displacements(row, points, scale)
        return compute_edge_changes(displacements.numpy(), endpoints, units)

    def summarize_offsets(row: int) -> tuple[float, float, float]:
        least, changes = compute_offsets(row)
        return least.max(), math.sqrt(least @ least / len(least)), changes.max()

    def describe_spike(row: int) -> str:
        least, changes = compute_offsets(row)
        is_listed = least > least.max() / 2
        if least.max() < changes.max() / 3:
            is_listed = np.isin(np.arange(len(points)), endpoints[changes > changes.max() / 2])
        return (
            f"has {format_indices(is_listed, 'vertex', 'vertices')} up to {changes.max():,.1f} "
            "edge lengths out of line with the neighboring vertices; this is a spike, noise, or "
            "a wrong vertex index"
        )

    def find_defects(name: str, values: np.ndarray, minimum: float) -> np.ndarray:
        logs = compute_log(values)
        baseline = baselines.get_or_estimate(f"shape.{name}", logs)
        return (values > minimum) & baseline.find_high_outliers(logs, math.log(_MIN_RATIO), 4)

    spikes, noises, steps = np.array(parallel_map(summarize_offsets, range(len(aligned)))).T
    causes: Causes = {}
    is_spike = find_defects("spike", spikes, _MIN_SPIKE) | find_defects("step", steps, _MIN_STEP)
    # An edge that reaches across the shape is a defect even if most subjects have one.
    min_step = min(4, float(compute_rms_radius(points) / median_length) / 4)
    for row in np.flatnonzero(steps > min_step).tolist():
        is_spike[row] |= count_stretched_edges(aligned.align_row(row), points, reference.faces) > 0
    is_noisy = find_defects("noise", noises, _MIN_NOISE)
    # On a coarse mesh, noise no larger than a real shifted slice shows as creases.
    typical_noise = math.exp(baselines["shape.noise"].center)
    if len(rows := np.flatnonzero((noises > _MIN_CREASE_NOISE_RATIO * typical_noise) & ~is_noisy)):
        limit = (
            MIN_CREASE_FRACTION + MIN_CREASE_RATIO * measure_roughness(reference).crease_fraction
        )
        for row in rows.tolist():
            surface = reference.with_vertices(aligned.align_row(row))
            is_noisy[row] = measure_roughness(surface).crease_fraction > limit
    # One spike raises the RMS too, but then holds most of the sum of squares.
    is_diffuse = spikes**2 < len(points) * noises**2 / 5
    add_causes(
        causes,
        is_noisy & is_diffuse,
        lambda row: (
            f"is noisy: its vertices are {noises[row]:.2g} edge lengths (RMS) out of line with "
            f"their neighbors, against a typical {typical_noise:.2g}"
        ),
    )
    add_causes(causes, is_spike | is_noisy, describe_spike)
    return causes


def _check_vertex_rotation(
    reference: Surface,
    aligned: _AlignedShapes,
    is_distant: np.ndarray,
    frame_rotations: np.ndarray,
) -> Causes:
    """Flag surfaces that fit `reference` better in another pose than their vertices imply.

    `frame_rotations` (n, 3, 3) take each subject from the common frame, if any, to that pose.
    """
    frame_angles = _compute_angles(frame_rotations)
    is_rotated = frame_angles > _MAX_FRAME_ANGLE
    # In a common frame, the others are near it; in random poses, few are.
    is_rotated &= (frame_angles < 45).sum() >= max(3, 0.45 * len(is_distant))
    if not (is_distant | is_rotated).any():
        return {}
    center = reference.vertices.mean(0)
    axes = torch.linalg.eigh(torch.cov(reference.vertices.T)).eigenvectors
    scaled_axes = axes / compute_rms_radius(reference.vertices)
    faces = reference.faces[np.random.default_rng(0).permutation(len(reference.faces))]

    def build_cloud(corners: torch.Tensor) -> OrientedPoints:
        corners = (corners - center) @ scaled_axes
        normals = compute_triangle_normals(corners).numpy()
        return OrientedPoints(corners.mean(1).numpy(), normals, np.zeros(len(corners)))

    def describe_vertex_rotation(angle: float) -> str:
        return (
            f"its vertices imply a pose {angle:.0f} degrees from that of its surface; its "
            "parametrization is rotated, as by a SPHARM flip, which "
            "`registration.data_term: varifold` ignores"
        )

    causes, frame_gains = dict[int, str](), dict[int, float]()
    fixed, coarse_fixed = (
        build_cloud(reference.vertices[faces[:count]])
        for count in (_FIXED_FACE_COUNT, _COARSE_FIXED_FACE_COUNT)
    )

    def search_poses(cloud: OrientedPoints, fixed: OrientedPoints) -> tuple[float, float]:
        """Return the angle of the best pose, and the unrotated RMS distance over that pose's."""
        rotations, _, errors = refine_poses(cloud, fixed, AXIS_ROTATIONS)
        angles, errors = _compute_angles(rotations), errors.clip(1e-300)
        unrotated_error = errors[angles <= max(45, angles.min())].min()
        return angles[errors.argmin()], math.sqrt(unrotated_error / errors.min())

    def check_row(row: int) -> None:
        corners = aligned.align_row(row, faces[:_MOVING_FACE_COUNT])
        coarse_corners = corners[:_COARSE_MOVING_FACE_COUNT]
        if not compute_triangle_normals((coarse_corners - center) @ scaled_axes).any():
            return  # Faces without area have no pose; beside a vertex at 1e30, all round to that.
        # The coarse search costs a twentieth, and settles the subjects that fit best unrotated.
        cloud, coarse_cloud = build_cloud(corners), build_cloud(coarse_corners)
        if is_distant[row] and search_poses(coarse_cloud, coarse_fixed)[1] > 1:
            angle, gain = search_poses(cloud, fixed)
            if gain > _MIN_ROTATION_GAIN:
                causes[row] = describe_vertex_rotation(angle)
        if is_rotated[row]:
            file_pose = axes.numpy().T @ frame_rotations[row].T @ axes.numpy()
            rotations, _, errors = refine_poses(cloud, fixed, np.stack([np.eye(3), file_pose]))
            if _compute_angles(rotations[1] @ file_pose.T) < 45:
                frame_gains[row] = math.sqrt(errors[0] / errors[1])

    parallel_map(check_row, np.flatnonzero(is_distant | is_rotated).tolist())
    # A nearly symmetric surface fits both poses alike, so the files' common frame decides.
    if frame_gains and np.median(list(frame_gains.values())) > _MIN_FRAME_GAIN:
        for row, gain in frame_gains.items():
            if gain > 1 / _MIN_ROTATION_GAIN:
                causes.setdefault(row, describe_vertex_rotation(frame_angles[row]))
    return causes


def _compute_frame_rotations(
    aligned: _AlignedShapes, is_reflected: np.ndarray, *, is_fixed: bool
) -> np.ndarray:
    """Return the (n, 3, 3) rotations from the shapes' common frame to the pose of the reference.

    That frame is the reference's own if it `is_fixed`, and otherwise the most central shape's.
    """
    rotations = aligned.rotations.numpy().copy()
    if not is_fixed:
        sample = rotations[~is_reflected] if not is_reflected.all() else rotations
        sample = sample[sample_indices(len(sample), _SUBJECT_SAMPLE_SIZE)]
        rotations = (
            sample[_compute_angles(sample[:, None] @ sample.mT).sum(1).argmin()].T @ rotations
        )
    rotations[is_reflected] = np.nan  # The frame of a mirror image is unknown.
    return rotations


def describe_rotation(angle: float | None = None) -> str:
    amount = "" if angle is None else f" by {angle:.0f} degrees"
    return (
        f"is rotated{amount} from the common orientation, which `registration.rotate: false` "
        "assumes"
    )


def _compute_angles(rotations: np.ndarray) -> np.ndarray:
    """Return the angles of (..., 3, 3) `rotations`, in degrees."""
    return np.degrees(np.arccos(((np.linalg.trace(rotations) - 1) / 2).clip(-1, 1)))
