"""A general linear model at every vertex, with resampling inference over a family of blocks.

Permutations hold where subjects' errors differ by a scale alone, however skewed they are. Sign
flips hold where the errors are symmetric, however their variances differ from vertex to vertex.
Each fails where the other holds, so a block starts with both, and continues with the stricter one.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import scipy.stats
import torch

from torchfos.base.errors import InputError
from torchfos.base.parallel import get_thread_count, parallel_map
from torchfos.mesh.surface import Surface
from torchfos.stats.glm_design import GlmDesign
from torchfos.stats.linear_model import (
    SAMPLE_SIZE,
    LinearModel,
    build_linear_model,
    estimate_correlation,
    varies_within_groups,
)
from torchfos.stats.options import InferenceOptions
from torchfos.stats.tfce import VertexGraph, compute_bin_indices, count_bins

_PILOT_COUNT = 128
_MAX_BATCH_SIZE = 128
_TAIL_QUANTILE = 0.9
_CORE_LEVEL = 0.05
# A draw that reproduces the observed design differs from it by rounding alone.
_TIE_TOLERANCE = 1e-3


@dataclass(frozen=True, eq=False)
class GlmBlock:
    """(n, s) or (n, s, 3) `values` to test under `design`, within the (s,) `mask`."""

    name: str
    values: torch.Tensor
    design: GlmDesign
    mask: torch.Tensor | None = None


@dataclass(frozen=True, eq=False)
class VertexTest:
    """The test of one block. Its arrays are NaN at vertices that were not tested.

    Attributes
    ----------
    coefficients, margins : (q, s) or (q, s, 3) arrays
        The tested columns' coefficients, and the half-widths of their robust 95% intervals.
    statistic : (s,) array
        The ordinary t, or F if q > 1. For vectors, the root of Hotelling's T².
    robust_statistic : (s,) array
        Its counterpart for unequal variances, on which all p-values rest.
    degrees_of_freedom : float
    resampling : str
        `permutation` or `sign flip`.
    p_value, q_value : (s,) arrays, or None without permutations
        The family-wise corrected p-value and the false discovery rate, over all blocks.
    """

    coefficients: np.ndarray
    margins: np.ndarray
    statistic: np.ndarray
    robust_statistic: np.ndarray
    degrees_of_freedom: float
    resampling: str = ""
    p_value: np.ndarray | None = None
    q_value: np.ndarray | None = None

    @property
    def is_signed(self) -> bool:
        """Whether there is one scalar coefficient, and so a t statistic."""
        return self.coefficients.shape[0] == 1 and self.coefficients.ndim == 2

    @property
    def effect(self) -> np.ndarray:
        """The (s,) coefficient if `is_signed`; otherwise the largest distance of two levels."""
        if self.is_signed:
            return self.coefficients[0]
        levels = self.coefficients.reshape(*self.coefficients.shape[:2], -1)
        pairs = itertools.combinations([np.zeros_like(levels[0]), *levels], 2)
        return np.max([np.linalg.norm(first - second, axis=1) for first, second in pairs], 0)


@dataclass(frozen=True, eq=False)
class _Evidence:
    """A block's (s,) enhanced statistic and uncorrected p-value, and its (b,) null maxima."""

    enhanced: np.ndarray
    uncorrected: np.ndarray
    null_maxima: np.ndarray


def fit_vertex_tests(
    blocks: Iterable[GlmBlock], surface: Surface | None, options: InferenceOptions
) -> dict[str, VertexTest]:
    """Test `blocks` as one family, on the devices of their designs.

    Without a `surface` the columns of the values have no neighbors, and the correction is `max`.
    """
    tests, evidence = {}, {}
    for block in blocks:
        tests[block.name], block_evidence = _test_block(block, surface, options)
        if block_evidence is not None:
            evidence[block.name] = block_evidence
    if not evidence:
        return tests
    # Each block's maxima are scaled by their own tail, so that no block dominates the family.
    scales = {name: _compute_tail(item.null_maxima) or 1 for name, item in evidence.items()}
    maxima = np.sort(np.max([evidence[name].null_maxima / scales[name] for name in evidence], 0))
    uncorrected = np.stack([item.uncorrected for item in evidence.values()])
    q_values, is_tested = uncorrected.copy(), np.isfinite(uncorrected)
    q_values[is_tested] = scipy.stats.false_discovery_control(uncorrected[is_tested])
    for (name, item), q_value in zip(evidence.items(), q_values, strict=True):
        below = maxima.searchsorted(item.enhanced / scales[name] * (1 - _TIE_TOLERANCE))
        # A large cluster would otherwise lend its significance to null vertices that touch it.
        p_value = np.maximum((1 + len(maxima) - below) / (1 + len(maxima)), item.uncorrected)
        tests[name] = dataclasses.replace(tests[name], p_value=p_value, q_value=q_value)
    return tests


def find_varying_vertices(values: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
    """Return the (s,) vertices in `mask` where (n, s, ...) `values` are finite and not constant."""
    spread = (values.amax(0) - values.amin(0)).reshape(values.shape[1], -1).sum(1).cpu()
    is_varying = spread.isfinite() & (spread > 0)
    return is_varying if mask is None else is_varying & mask


def _test_block(
    block: GlmBlock, surface: Surface | None, options: InferenceOptions
) -> tuple[VertexTest, _Evidence | None]:
    values = block.values.reshape(*block.values.shape[:2], -1)
    mask = find_varying_vertices(values, block.mask)
    if not mask.any():
        raise InputError(f"{block.name}: has the same values in all subjects, at every vertex")
    model = build_block_model(block.design, values, mask)
    residuals = model.compute_residuals(values, mask)
    # What the covariates explain in full leaves only rounding error, which must not be tested.
    scales = torch.maximum(residuals.amax((0, 1)), -residuals.amin((0, 1)))
    magnitudes = torch.maximum(values.amax(0), -values.amin(0)).amax(1).cpu()[mask].to(scales)
    divisors = scales.masked_fill(scales <= 1e-6 * magnitudes, math.inf)
    residuals /= divisors

    def expand(array: torch.Tensor | np.ndarray) -> np.ndarray:
        array = array.numpy(force=True) if isinstance(array, torch.Tensor) else array
        full = np.full((len(mask), *array.shape[1:]), np.nan)
        full[mask.numpy()] = array
        return full

    def expand_coefficients(array: torch.Tensor) -> np.ndarray:
        full = expand((array * scales[:, None]).movedim(1, 0)).swapaxes(0, 1)
        return full.reshape(-1, *block.values.shape[1:])

    rank = model.tested.shape[1]
    coefficients, standard_errors = model.estimate_coefficients(residuals)
    quantiles = scipy.stats.t.isf(0.025, model.compute_interval_degrees_of_freedom().cpu().numpy())
    ordinary, robust = (model.compute_statistics(residuals, robust=flag) for flag in (False, True))
    if (listed_groups := block.design.listed_groups) is not None:
        listed_design = dataclasses.replace(block.design, groups=listed_groups)
        listed_model = build_block_model(listed_design, values, mask)
        listed_residuals = listed_model.compute_residuals(values, mask).div_(divisors)
        coefficients, _ = listed_model.estimate_coefficients(listed_residuals)
        ordinary = listed_model.compute_statistics(listed_residuals, robust=False)
    is_f = rank > 1 and len(residuals) == 1
    test = VertexTest(
        expand_coefficients(coefficients),
        expand_coefficients(standard_errors * standard_errors.new_tensor(quantiles)[:, None, None]),
        expand(ordinary[0].square() / rank if is_f else ordinary[0]),
        expand(robust[0].square() / rank if is_f else robust[0]),
        model.degrees_of_freedom,
    )
    if not options.permutation_count:
        return test, None
    graph = None if surface is None or options.correction == "max" else VertexGraph(surface, mask)
    sampler = _NullSampler(model, residuals, graph, options)
    flip_signs, null_maxima, histogram = sampler.sample(f"Permutations of {block.name}")
    heights = sampler.compute_heights(robust)[0]
    # The robust statistic has about one null distribution, so all vertices' draws are pooled.
    exceedances = histogram[::-1].cumsum()[::-1][compute_bin_indices(robust[0].numpy(force=True))]
    uncorrected = (1 + exceedances) / (1 + histogram.sum())
    enhanced = np.abs(graph.compute_tfce(heights) if graph else heights)
    if graph and options.correction == "tfce":
        # Vertices that are significant alone lend no area to the others, which may be null.
        is_core = uncorrected * len(heights) < _CORE_LEVEL
        enhanced = np.where(is_core, enhanced, np.abs(graph.compute_tfce(heights, ~is_core)))
    return (
        dataclasses.replace(test, resampling="sign flip" if flip_signs else "permutation"),
        _Evidence(expand(enhanced), expand(uncorrected), null_maxima),
    )


def build_block_model(design: GlmDesign, values: torch.Tensor, mask: torch.Tensor) -> LinearModel:
    """Reduce `design` for the (n, s, d) `values`, whose correlation within groups it may need."""
    correlation = 0.0
    if varies_within_groups(design.tested, design.groups):
        indices = mask.nonzero()[:, 0]
        sample = values[:, indices[:: 1 + len(indices) // SAMPLE_SIZE]].flatten(1)
        columns = torch.cat([design.tested, design.nuisance], 1)
        correlation = estimate_correlation(sample.to(columns), columns, design.groups)
    return build_linear_model(design.tested, design.nuisance, design.groups, correlation)


def _compute_tail(null_maxima: np.ndarray) -> float:
    """Return the mean of the largest tenth of `null_maxima`."""
    return float(null_maxima[null_maxima >= np.quantile(null_maxima, _TAIL_QUANTILE)].mean())


@dataclass(frozen=True, eq=False)
class _NullSampler:
    """Draws one block's statistic under the null hypothesis."""

    model: LinearModel
    residuals: torch.Tensor
    graph: VertexGraph | None
    options: InferenceOptions

    def sample(self, task: str) -> tuple[bool, np.ndarray, np.ndarray]:
        """Return whether signs were flipped, the (b,) maxima, and the statistic's histogram."""
        # A group's keys depend on its number alone, so all blocks share their draws.
        shape = int(self.model.groups.max()) + 1, self.options.permutation_count
        keys = torch.from_numpy(np.random.default_rng(self.options.seed).random(shape)).T
        # Permutations do not change a mean, so they cannot test the intercept.
        has_mean = bool(self.model.tested.sum(0).norm() > 1e-6)
        schemes = [True] if self.model.is_within_groups or has_mean else [False, True]
        pilots = {scheme: self._draw(keys[:_PILOT_COUNT], scheme) for scheme in schemes}
        flip_signs = max(schemes, key=lambda scheme: _compute_tail(pilots[scheme][0]))
        maxima, histogram = pilots[flip_signs]
        if len(keys) > _PILOT_COUNT:
            rest = self._draw(keys[_PILOT_COUNT:], flip_signs, task)
            maxima, histogram = np.concatenate([maxima, rest[0]]), histogram + rest[1]
        return flip_signs, maxima, histogram

    def compute_heights(self, statistics: torch.Tensor) -> np.ndarray:
        """Return the (b, k) values whose TFCE is the enhanced statistic."""
        numerator_count = self.model.tested.shape[1] * len(self.residuals)
        if self.graph and self.options.correction == "cluster":
            quantile = scipy.stats.f.isf(
                self.options.cluster_threshold, numerator_count, self.model.degrees_of_freedom
            )
            # The TFCE of an indicator is proportional to the area of each cluster.
            statistics = statistics.sign() * (statistics.square() > numerator_count * quantile)
        elif self.graph and numerator_count > 1:
            # Fisher's normal score of a chi-square, so that half of the null vertices are at 0.
            statistics = (2**0.5 * statistics - (2 * numerator_count - 1) ** 0.5).clamp_(min=0)
        return statistics.numpy(force=True)

    def _draw(
        self, keys: torch.Tensor, flip_signs: bool, task: str = ""
    ) -> tuple[np.ndarray, np.ndarray]:
        model = self.model
        scales = None if flip_signs else model.estimate_error_scales(self.residuals)

        def draw_batch(batch: torch.Tensor) -> tuple[np.ndarray, np.ndarray]:
            draws = model.flip_signs(batch) if scales is None else model.permute_rows(batch, scales)
            statistics = model.compute_statistics(self.residuals, draws)
            heights = self.compute_heights(statistics)
            maxima = self.graph.compute_max_tfce(heights) if self.graph else np.abs(heights).max(1)
            return maxima, count_bins(statistics.numpy(force=True))

        batch_size = min(_MAX_BATCH_SIZE, math.ceil(len(keys) / get_thread_count()))
        batches = parallel_map(draw_batch, keys.split(batch_size), task)
        maxima, histograms = zip(*batches, strict=True)
        return np.concatenate(maxima), np.sum(histograms, 0)
