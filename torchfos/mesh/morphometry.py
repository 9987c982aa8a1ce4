"""Local measures of shape, for surfaces whose vertices correspond."""

import torch

from torchfos.mesh.geometry import compute_vertex_areas
from torchfos.mesh.surface import Surface

_ITERATION_COUNT = 20
_SAMPLE_SIZE = 2048
_START_COUNT = 32
# A vertex is an inlier within this many standard errors of the fitted motion.
_INLIER_RADIUS = 3
_MIN_INLIER_FRACTION = 0.2
_MIN_SCALING_GAIN = 1.1


def estimate_rigid_component(
    points: torch.Tensor, field: torch.Tensor, standard_errors: torch.Tensor, *, with_scaling: bool
) -> torch.Tensor:
    """Return the (s, 3) small rigid motion that the (s, 3) `field` has where it is rigid.

    Procrustes alignment spreads a local difference over the whole surface, as such a motion. It is
    fitted with Tukey's biweight in units of the (s, 3) `standard_errors`, from many patches of
    the `points`. The fit with the most inliers wins, and the motion is 0 if they are too few.
    """
    points = points - points.mean(0)
    axes = torch.eye(3).to(points)[:, None].expand(-1, len(points), -1)
    # (7, s, 3) velocities of three translations, three rotations and scaling.
    motions = torch.cat([axes, torch.linalg.cross(axes, points.expand_as(axes)), points[None]])
    motions = torch.nn.functional.normalize(motions, dim=(1, 2))
    variances = standard_errors.square().sum(1)
    variances = variances.clamp(min=1e-3 * variances.mean())
    sample = torch.randperm(len(points), generator=torch.Generator().manual_seed(0))[:_SAMPLE_SIZE]
    deviations = variances[sample, None].sqrt()
    basis, targets = motions[:, sample] / deviations, field[sample] / deviations
    distances = torch.cdist(points[sample[:_START_COUNT]], points[sample])
    patches = distances <= distances.quantile(_MIN_INLIER_FRACTION, 1, keepdim=True)
    starts = torch.cat([torch.ones_like(distances[:1]), patches.to(distances)])
    poses, weights = _fit_biweight(basis[:6], targets, starts)
    best = weights.sum(1).argmax()
    pose, weights = poses[best], weights[best]
    # A change of size would pass for a translation. But on a part of the surface the two are hard
    # to separate, so scaling is fitted only if it explains clearly more.
    scaled_poses, scaled_weights = _fit_biweight(basis, targets, weights[None])
    if scaled_weights.sum() > _MIN_SCALING_GAIN * weights.sum():
        pose, weights = scaled_poses[0, : 7 if with_scaling else 6], scaled_weights[0]
    if (weights > 0).sum() < _MIN_INLIER_FRACTION * len(sample):
        return torch.zeros_like(field)
    return torch.tensordot(pose, motions[: len(pose)], 1)


def _fit_biweight(
    basis: torch.Tensor, targets: torch.Tensor, weights: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Fit (k, m, 3) `basis` to (m, 3) `targets` from (b, m) `weights`; return (b, k) and (b, m)."""
    products = torch.einsum("kmi,lmi->mkl", basis, basis)
    projections = torch.einsum("kmi,mi->mk", basis, targets)
    for _ in range(_ITERATION_COUNT):
        inverses = torch.linalg.pinv(torch.tensordot(weights, products, 1), hermitian=True)
        poses = (inverses @ (weights @ projections)[..., None])[..., 0]
        squares = (targets - torch.tensordot(poses, basis, 1)).square().sum(2)
        weights = (1 - squares / _INLIER_RADIUS**2).clamp(min=0).square()
    return poses, weights


def compute_log_area_ratios(template: Surface, shapes: torch.Tensor) -> torch.Tensor:
    """Return the (n, s) natural logarithm of each vertex's area over its area in `template`.

    It is NaN where the template has no area.
    """
    reference, ratios = compute_vertex_areas(template), shapes.new_empty(shapes.shape[:2])
    for row, vertices in enumerate(shapes):
        areas = compute_vertex_areas(template.with_vertices(vertices))
        ratios[row] = (areas / reference).clamp(1e-3, 1e3).log()
    return ratios.masked_fill_(reference <= 1e-10 * reference.mean(), torch.nan)
