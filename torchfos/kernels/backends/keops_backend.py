"""Kernel sums as KeOps LazyTensors with block-sparse ranges, on CUDA or the CPU."""

import functools
from collections.abc import Hashable
from contextlib import nullcontext
from typing import Any

import torch

from torchfos.base.errors import InputError
from torchfos.kernels.backends.keops_cache import capture_compiler_output
from torchfos.kernels.formulas import Formula
from torchfos.kernels.tiling import compute_tile_distances, find_true_ranges

with capture_compiler_output():
    import pykeops
    from pykeops.torch import Pm, Vi, Vj

_TILE_SIZE = 128
# Sums are linear in the kernel, so terms go in passes of a fixed number. Narrow ones then meet
# near tiles only, and one compiled formula serves every kernel.
_TERMS_PER_PASS, _TERMS_PER_PRODUCT = 2, 6
_MIN_COLUMNS, _MAX_COLUMNS = 12, 48


def _build_ranges(near: torch.Tensor, point_count: int) -> tuple[torch.Tensor, ...]:
    """Convert a (batch, tiles, tiles) mask of near tiles to KeOps' block-sparse ranges."""
    batch_size, tile_count, _ = near.shape
    rows = torch.arange(batch_size * tile_count, device=near.device)

    def to_point_ranges(row: torch.Tensor, tile_ranges: torch.Tensor) -> torch.Tensor:
        return (row // tile_count * point_count)[:, None] + (tile_ranges * _TILE_SIZE).clamp(
            max=point_count
        )

    near_ranges = find_true_ranges(near.flatten(0, 1))
    row_ranges = to_point_ranges(rows, torch.stack([rows % tile_count, rows % tile_count + 1], 1))
    row_stops = torch.searchsorted(near_ranges[:, 0].contiguous(), rows, right=True)
    # The pattern is symmetric, so it also describes its transpose.
    return (
        row_ranges.int(),
        row_stops.int(),
        to_point_ranges(near_ranges[:, 0], near_ranges[:, 1:]).int(),
    ) * 2


def _split_terms(terms: torch.Tensor, size: int) -> tuple[torch.Tensor, ...]:
    """Split the table of terms into passes of `size` rows, padded with zero weights."""
    return torch.nn.functional.pad(terms, (0, 0, 0, -len(terms) % size)).split(size)


def _evaluate_profile(d: Any, first: int, terms: int) -> tuple[Any, ...]:
    """Return k, -2k' and 4k''; the arguments from `first` on are the term table's columns."""
    rate, *factors = (Pm(first + column, terms) for column in range(4))
    gaussians = (-(d | d) * rate).exp()
    return tuple((gaussians * factor).sum(-1) for factor in factors)


class _Reduction:
    """A sum over j whose arguments are given at each call. The first call compiles it."""

    def __init__(self, summand: Any) -> None:
        # Without factorizing, each use of a shared expression evaluates it anew.
        self._sum = summand.auto_factorize().sum(1)
        self._compiled = False

    def __call__(
        self, near: torch.Tensor, point_count: int, *arguments: torch.Tensor
    ) -> torch.Tensor:
        if near.is_cuda and not pykeops.config.gpu_available:
            raise InputError(
                "backend: KeOps found no CUDA toolkit. Set CUDA_PATH to one that has cuda.h, "
                "nvrtc.h and libnvrtc.so, or set `device: cpu`."
            )
        backend = "GPU_1D" if near.is_cuda else "CPU"
        with nullcontext() if self._compiled else capture_compiler_output():
            total = self._sum(*arguments, ranges=_build_ranges(near, point_count), backend=backend)
        self._compiled = True
        return total


# A reduction keeps the type of its first arguments, so there is one for each type and device.
@functools.cache
def _build_pair_reduction(formula: Formula, _: Hashable) -> _Reduction:
    """Its arguments are point i's vectors, point j's, and the columns of a pass's terms."""
    vectors_i = [Vi(index, 3) for index in range(formula.vector_count)]
    vectors_j = [Vj(formula.vector_count + index, 3) for index in range(formula.vector_count)]
    d = vectors_i[0] - vectors_j[0]
    profile = _evaluate_profile(d, 2 * formula.vector_count, _TERMS_PER_PASS)
    (first, second), _ = formula.evaluate_pair(d, profile, vectors_i, vectors_j)
    return _Reduction(first.concat(second))


@functools.cache
def _build_product_reduction(columns: int, _: Hashable) -> _Reduction:
    """Its arguments are the points, twice, the values, and the terms' rates and weights."""
    k = _evaluate_profile(Vi(0, 3) - Vj(1, 3), 3, _TERMS_PER_PRODUCT)[0]
    return _Reduction(k * Vj(2, columns))


class KeopsBackend:
    """The fallback on CUDA. It visits each pair twice, so no two threads write to one sum."""

    name = "keops"

    def sum_pairs(self, formula: Formula, terms: torch.Tensor, *rows: torch.Tensor) -> torch.Tensor:
        batch_size, point_count, _ = rows[0].shape
        vectors = [part.contiguous() for row in rows for part in row.flatten(0, 1).split(3, 1)]
        box_distances = compute_tile_distances(rows[0][..., :3], _TILE_SIZE)
        reduction = _build_pair_reduction(formula, (box_distances.dtype, box_distances.device))
        total = box_distances.new_zeros(batch_size * point_count, 6)
        for part in _split_terms(terms, _TERMS_PER_PASS):
            columns = part.T[: formula.derivative_count + 2].contiguous().to(total)
            total += reduction(
                box_distances < float(part[0, -1]), point_count, *vectors, *vectors, *columns
            )
        return total.view(batch_size, point_count, 6)

    def apply_kernel(
        self, terms: torch.Tensor, points: torch.Tensor, values: torch.Tensor, *, half: bool
    ) -> torch.Tensor:
        column_count = _MIN_COLUMNS if values.shape[1] <= _MAX_COLUMNS // 2 else _MAX_COLUMNS
        reduction = _build_product_reduction(column_count, (points.dtype, points.device))
        points, box_distances = (
            points.contiguous(),
            compute_tile_distances(points[None], _TILE_SIZE),
        )
        passes = [
            (box_distances < float(part[0, -1]), part.T[:2].contiguous().to(points))
            for part in _split_terms(terms, _TERMS_PER_PRODUCT)
        ]
        result = torch.zeros_like(values)
        for first in range(0, values.shape[1], column_count):
            part = values[:, first : first + column_count]
            width = part.shape[1]
            padded = torch.nn.functional.pad(part, (0, column_count - width)).contiguous()
            for near, columns in passes:
                total = reduction(near, len(points), points, points, padded, *columns)
                result[:, first : first + width] += total[:, :width]
        return result / 2 if half else result
