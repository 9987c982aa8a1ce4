"""Procrustes alignment of shapes whose vertices correspond."""

import statistics
from collections.abc import Sequence

import torch

from torchfos.mesh.geometry import compute_rms_radius

_MAX_ITERATIONS = 20
_TOLERANCE = 1e-7
_ROBUST_ITERATION_COUNT = 10
_ROBUST_SAMPLE_SIZE = 2048


def compute_optimal_rotation(cross_covariance: torch.Tensor) -> torch.Tensor:
    """Return the (..., 3, 3) rotation R that minimizes |X R - Y|, given XᵀY."""
    left, _, right = torch.linalg.svd(cross_covariance)
    left[..., 2] *= torch.linalg.det(left @ right).sign()[..., None]
    return left @ right


def align_vertices(
    vertices: torch.Tensor, reference: torch.Tensor, size: float | None, *, reflect: bool = False
) -> torch.Tensor:
    """Translate and rotate (s, 3) `vertices` onto `reference`, in float64.

    They are scaled to the RMS radius `size`, unless that is None. With `reflect`, they are
    mirrored if that fits better.
    """
    vertices, reference = vertices.double(), reference.double()
    centered = vertices - vertices.mean(0)
    if size is not None:
        centered *= size / compute_rms_radius(centered)
    if reflect and torch.linalg.det(centered.T @ reference) < 0:
        centered *= -1
    return centered @ compute_optimal_rotation(centered.T @ reference) + reference.mean(0)


def compute_mean_shape(
    shapes: Sequence[torch.Tensor], size: float | None, *, reflect: bool = False
) -> torch.Tensor:
    """Return the (s, 3) generalized Procrustes mean of (s, 3) shapes, each scaled to `size`.

    It lies where the shapes lie on average if they share a frame, so that anatomical axes keep
    their meaning. With `reflect`, it has the side of the majority, and the others are mirrored.
    """
    mean = shapes[0].double()
    for _ in range(_MAX_ITERATIONS):
        previous = mean
        mean = torch.zeros_like(previous)
        for shape in shapes:
            mean += align_vertices(shape, previous, size, reflect=reflect) / len(shapes)
        if compute_rms_radius(mean - previous) < _TOLERANCE * compute_rms_radius(mean):
            break
    if reflect:
        sides: tuple[list[torch.Tensor], list[torch.Tensor]] = [], []
        for shape in shapes:
            sides[int(torch.linalg.det(shape.double().T @ (mean - mean.mean(0))) < 0)].append(shape)
        shapes = max(sides, key=len)
        mean = mean if shapes is sides[0] else -mean
    # A shape in another unit must not move the mean.
    radii = torch.stack([compute_rms_radius(shape.double()) for shape in shapes])
    shapes = [shapes[index] for index in select_typical_sizes(radii.tolist())]
    return align_vertices(mean, sum(shapes[1:], shapes[0].double()) / len(shapes), None)


def select_typical_sizes(sizes: Sequence[float]) -> list[int]:
    """Return the indices of the `sizes` within a factor of two of their median."""
    median = statistics.median_low(sizes)
    return [index for index, size in enumerate(sizes) if median / 2 <= size <= 2 * median]


def align_robustly(vertices: torch.Tensor, reference: torch.Tensor, *, scale: bool) -> torch.Tensor:
    """Refine the alignment of (s, 3) `vertices` to `reference`, discounting local differences.

    Least squares spreads a local difference over the whole surface. Here a vertex at squared
    distance d has weight 1 / (d + c)², with c the median of d (the Geman-McClure loss).
    """
    sample = torch.randperm(len(vertices), generator=torch.Generator().manual_seed(0))[
        :_ROBUST_SAMPLE_SIZE
    ]
    source, target = vertices[sample].double(), reference[sample].double()
    linear, shift = torch.eye(3).double(), torch.zeros(3).double()
    for _ in range(_ROBUST_ITERATION_COUNT):
        squared_distances = (source @ linear + shift - target).square().sum(1)
        if not (median := squared_distances.median()) > 0:
            break
        weights = (squared_distances / median + 1) ** -2
        weights /= weights.sum()
        source_center, target_center = weights @ source, weights @ target
        centered_source, centered_target = source - source_center, target - target_center
        linear = compute_optimal_rotation((centered_source.T * weights) @ centered_target)
        if scale:
            linear *= (
                (weights @ centered_target.square()).sum()
                / (weights @ centered_source.square()).sum()
            ).sqrt()
        shift = target_center - source_center @ linear
    return vertices.double() @ linear + shift
