"""Spikes, noise, misplaced parts, mirror images and rotations among meshes that differ."""

import itertools
from collections.abc import Sequence

import numpy as np
from scipy.spatial.distance import pdist

from torchfos.base.formatting import format_indices
from torchfos.base.parallel import parallel_map
from torchfos.cohort.plausibility.baselines import Baselines, Causes, add_causes, sample_indices
from torchfos.cohort.plausibility.corresponding import (
    MIN_CREASE_FRACTION,
    MIN_CREASE_RATIO,
    describe_rotation,
)
from torchfos.mesh.geometry import compute_area_moments, compute_area_radius
from torchfos.mesh.icp import AXIS_ROTATIONS, IcpPointCloud
from torchfos.mesh.roughness import measure_roughness
from torchfos.mesh.surface import Surface

_MIN_SPIKE, _MIN_SPIKE_RATIO = 2.0, 2.0
_CANDIDATE_COUNT, _REFERENCE_COUNT = 7, 4
# A mirror gain is the log of a subject's ICP residual over that of its mirror image. Its magnitude
# is below 0.1 between left ventricles, which are nearly symmetric, and about 0.3 between typical
# molars or whole hearts. An atypical heart fits both sides alike, with a gain of up to 0.05.
_MIN_CHIRALITY, _MIN_GAIN, _CLEAR_GAIN = 0.15, 0.09, 0.2
_MIN_TEMPLATE_GAIN = 0.12
_RARE_FRACTION = 0.2
_MIN_ROTATION_GAIN = 0.5
_MIN_RESIDUAL = 0.01
_MIN_PART_OFFSET = 0.3  # In RMS radii of the whole surface.


def check_independent_meshes(
    surfaces: Sequence[Surface],
    template: Surface | None,
    baselines: Baselines,
    *,
    reflect: bool,
    rotate: bool,
    is_prediction: bool,
) -> Causes:
    """Return why each subject's surface is implausible, against `template` and the others."""
    causes = _check_roughness(surfaces, baselines)
    # Parts are matched by position, so differing ones are merged, and reported at registration.
    if len({tuple(surface.parts) for surface in filter(None, [template, *surfaces])}) > 1:
        surfaces = [Surface(surface.vertices, surface.faces) for surface in surfaces]
        template = template and Surface(template.vertices, template.faces)
    causes = _check_part_positions(surfaces, baselines) | causes
    valid = [surface for row, surface in enumerate(surfaces) if row not in causes]
    if reflect or not valid:
        return causes
    sample = (
        [] if is_prediction else [valid[i] for i in sample_indices(len(valid), _CANDIDATE_COUNT)]
    )
    references = parallel_map(IcpPointCloud, list(filter(None, [template, *sample])))
    is_mirrored = _find_mirrored(surfaces, references, baselines, has_template=template is not None)
    add_causes(
        causes,
        is_mirrored,
        lambda row: (
            f"fits {'the template' if template else 'the other subjects'} better when mirrored; "
            "an axis is flipped, or it is the other side, which `registration.reflect: true` "
            "mirrors"
        ),
    )
    if not rotate:
        is_rotated = _find_rotated(surfaces, references[:1] if template else references)
        add_causes(causes, is_rotated, lambda row: describe_rotation())
    return causes


def _check_roughness(surfaces: Sequence[Surface], baselines: Baselines) -> Causes:
    def summarize_roughness(surface: Surface) -> tuple[float, float]:
        roughness = measure_roughness(surface)
        return roughness.spike_heights.max(), roughness.crease_fraction

    def describe_spike(row: int) -> str:
        heights = measure_roughness(surfaces[row]).spike_heights
        return f"has a spike at {format_indices(heights > min_height, 'vertex', 'vertices')}"

    peaks, creases = np.array(parallel_map(summarize_roughness, surfaces)).T
    crease = baselines.get_or_estimate("shape.creases", creases)
    min_height = _MIN_SPIKE_RATIO * baselines.get_or_estimate("shape.spike_height", peaks).center
    min_height = max(_MIN_SPIKE, min_height)
    causes: Causes = {}
    add_causes(
        causes,
        crease.find_high_outliers(
            creases, max(MIN_CREASE_FRACTION, MIN_CREASE_RATIO * crease.center)
        ),
        lambda row: (
            f"is noisy: it bends by over 90 degrees at {creases[row]:.0%} of its edges, against "
            f"a typical {crease.center:.0%}"
        ),
    )
    add_causes(causes, peaks > min_height, describe_spike)
    return causes


def _check_part_positions(surfaces: Sequence[Surface], baselines: Baselines) -> Causes:
    """Flag surfaces in which two parts lie at an atypical distance from each other."""

    def measure_distances(surface: Surface) -> np.ndarray:
        centers = [compute_area_moments(part)[0].numpy() for part in surface.part_views]
        return pdist(np.stack(centers)) / compute_area_radius(surface)

    causes: Causes = {}
    if not (pairs := list(itertools.combinations(surfaces[0].parts, 2))):
        return causes
    columns = np.transpose(parallel_map(measure_distances, surfaces))
    for (first, second), distances in zip(pairs, columns, strict=True):
        typical = baselines.get_or_estimate(f"shape.distance.{first}.{second}", distances)
        for row in np.flatnonzero(typical.find_outliers(distances, _MIN_PART_OFFSET)).tolist():
            causes.setdefault(
                row,
                f"has its parts {first} and {second} {distances[row]:.2f} RMS radii apart, against "
                f"a typical {typical.center:.2f}; its labels may be numbered differently, or a "
                "part may be in other coordinates",
            )
    return causes


def _compute_log_residuals(
    cloud: IcpPointCloud, reference: IcpPointCloud, *starts: np.ndarray
) -> np.ndarray:
    """Return the log of the ICP residual from each of the (k, 3, 3) rotations `starts`."""
    return np.log([max(cloud.estimate_residual(reference, x), _MIN_RESIDUAL) for x in starts])


def _compute_mirror_gain(cloud: IcpPointCloud, reference: IcpPointCloud) -> float:
    direct, mirrored = _compute_log_residuals(cloud, reference, AXIS_ROTATIONS, -AXIS_ROTATIONS)
    return direct - mirrored


def _select_references(
    candidates: Sequence[IcpPointCloud], *, has_template: bool
) -> tuple[list[IcpPointCloud], np.ndarray]:
    """Return the k most typical `candidates`, after any template, and their (k, k) mirror gains.

    An atypical reference fits either side poorly, and so would hide the others' chirality.
    """
    pairs = list(itertools.combinations(range(len(candidates)), 2))
    residuals = np.zeros((len(candidates), len(candidates), 2))
    residuals[*np.transpose(pairs)] = parallel_map(
        lambda pair: _compute_log_residuals(
            candidates[pair[0]], candidates[pair[1]], AXIS_ROTATIONS, -AXIS_ROTATIONS
        ),
        pairs,
    )
    residuals = residuals + residuals.swapaxes(0, 1)
    atypicalities = residuals.min(2).sum(1)
    if has_template:
        atypicalities[0] = -np.inf
    indices = atypicalities.argsort()[:_REFERENCE_COUNT]
    gains = residuals[..., 0] - residuals[..., 1]
    return [candidates[index] for index in indices], gains[np.ix_(indices, indices)]


def _find_mirrored(
    surfaces: Sequence[Surface],
    references: Sequence[IcpPointCloud],
    baselines: Baselines,
    *,
    has_template: bool,
) -> np.ndarray:
    """Return which surfaces are of the other side than the template, or else than the majority.

    The `references` may be of either side. A template is the first.
    """
    if len(references) == 1:
        gains = parallel_map(
            lambda surface: _compute_mirror_gain(IcpPointCloud(surface), references[0]), surfaces
        )
        chirality = baselines.get("shape.chirality")
        is_chiral = chirality and chirality.center > _MIN_CHIRALITY
        return np.array(gains) > (_MIN_TEMPLATE_GAIN if is_chiral else 2 * _CLEAR_GAIN)

    references, pair_gains = _select_references(references, has_template=has_template)
    agreement = -pair_gains.clip(-0.5, 0.5)
    # The leading eigenvector assigns the sides that agree best with all pairs.
    weights = np.linalg.eigh(agreement).eigenvectors[:, -1]
    weights *= -1 if weights[0] < 0 else 1
    sides = np.sign(weights)
    consistent_gains = (agreement * sides * sides[:, None])[np.triu_indices(len(sides), 1)]
    chirality = baselines.get_or_estimate("shape.chirality", consistent_gains.mean(keepdims=True))
    if chirality.center < _MIN_CHIRALITY:
        return np.zeros(len(surfaces), bool)

    def compute_mean_gain(surface: Surface) -> float:
        cloud, gains = IcpPointCloud(surface), []
        for index in np.argsort(-np.abs(weights)):
            gains.append(sides[index] * _compute_mirror_gain(cloud, references[index]))
            if abs(sum(gains)) > 2 * _CLEAR_GAIN:
                break
        return float(np.mean(gains))

    mean_gains = np.array(parallel_map(compute_mean_gain, surfaces))
    if not has_template and np.sign(mean_gains[np.abs(mean_gains) > _MIN_GAIN]).sum() > 0:
        mean_gains *= -1
    is_distinct = chirality.center > _CLEAR_GAIN and len(references) == _REFERENCE_COUNT
    if not (is_distinct or mean_gains.max() > _CLEAR_GAIN):
        return np.zeros(len(surfaces), bool)
    # A small gain is evidence only where the other side is common.
    is_common = (mean_gains > _MIN_GAIN).mean() > _RARE_FRACTION
    return mean_gains > (0 if is_common else _MIN_GAIN)


def _find_rotated(surfaces: Sequence[Surface], references: Sequence[IcpPointCloud]) -> np.ndarray:
    """Return which surfaces fit the most typical reference far worse in their files' pose."""

    def get_file_pose(cloud: IcpPointCloud, reference: IcpPointCloud) -> np.ndarray:
        return (cloud.axes.T @ reference.axes).numpy()[None]

    reference = min(
        references,
        key=lambda fixed: sum(
            cloud.estimate_residual(fixed, get_file_pose(cloud, fixed)) for cloud in references
        ),
    )

    def compute_gain(surface: Surface) -> float:
        cloud = IcpPointCloud(surface)
        starts = get_file_pose(cloud, reference), AXIS_ROTATIONS
        in_file_pose, in_best_pose = _compute_log_residuals(cloud, reference, *starts)
        return in_file_pose - in_best_pose

    return np.array(parallel_map(compute_gain, surfaces)) > _MIN_ROTATION_GAIN
