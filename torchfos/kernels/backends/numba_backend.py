"""Kernel sums on the CPU, through the compiled loops."""

import math
import threading
from typing import Any

import numpy as np
import torch
from threadpoolctl import threadpool_limits

from torchfos.base.chunking import iterate_chunks
from torchfos.base.parallel import get_thread_count, limit_torch_threads, parallel_map
from torchfos.kernels.backends import numba_loops as numba_loops
from torchfos.kernels.backends.numba_field import build_field_kernel
from torchfos.kernels.backends.numba_simd import LANE_COUNT
from torchfos.kernels.formulas import Formula
lazy from torchfos.kernels.backends.numba_spectral import plan_spectral_grid

_MAX_CHUNKS = 32
_TILES_PER_CHUNK = 64
_BLOCK_SIZE = 128
_MAX_RANGE_LENGTH = 8 * _BLOCK_SIZE
_MIN_GRID_POINT_COUNT = 4096


def _allocate_aligned(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Return zeros that start on a cache line. Pages that are never touched cost no memory."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + 64, np.uint8)
    start = -memory.ctypes.data % 64
    return memory[start : start + size].view(dtype).reshape(shape)


def _convert_term_table(terms: torch.Tensor, dtype: Any) -> np.ndarray:
    """Convert to base 2. A term of half the previous width costs two squarings instead."""
    table = terms.numpy().copy()
    rates = table[:, numba_loops.EXPONENT].tolist()
    table[:, numba_loops.EXPONENT] *= -1 / math.log(2)
    for term in range(1, len(rates)):
        # Never twice in a row, which would multiply the rounding error by sixteen.
        if table[term - 1, numba_loops.EXPONENT] and math.isclose(rates[term], 4 * rates[term - 1]):
            table[term, numba_loops.EXPONENT] = 0
    return table.astype(dtype)


class NumbaBackend:
    """The CPU default. Its results do not depend on the number of threads."""

    name = "numba"

    def __init__(self) -> None:
        self._local = threading.local()

    def _get_buffer(self, name: str, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        """Return memory that this thread reuses, as fresh pages cost more than small sums."""
        key = f"{name}{shape[1:]}{dtype}"
        buffers = vars(self._local)
        if key not in buffers or len(buffers[key]) < shape[0]:
            buffers[key] = _allocate_aligned(shape, dtype)
        return buffers[key][: shape[0]]

    def _pack_tiles(self, *arrays: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the packed points, the boxes of their tiles, and the boxes of groups of tiles."""
        batch_size, point_count, _ = arrays[0].shape
        dtype = arrays[0].dtype
        tile_count = -(-point_count // LANE_COUNT)
        groups = -(-tile_count // LANE_COUNT)
        component_count = sum(array.shape[2] for array in arrays)
        # Lanes past the last point stay zero, and so add nothing.
        packed = self._get_buffer(
            f"points{point_count}", (batch_size, tile_count, component_count, LANE_COUNT), dtype
        )
        boxes = self._get_buffer("boxes", (batch_size, groups, 6, LANE_COUNT), dtype)
        group_boxes = self._get_buffer(
            "groups", (batch_size, -(-groups // LANE_COUNT), 6, LANE_COUNT), dtype
        )
        first = 0
        for array in arrays:
            numba_loops.pack_rows(array, first, packed)
            first += array.shape[2]
        numba_loops.compute_bounding_boxes(packed, 0, point_count, boxes)
        numba_loops.compute_bounding_boxes(boxes, 3, tile_count, group_boxes)
        return packed, boxes, group_boxes

    def sum_pairs(self, formula: Formula, terms: torch.Tensor, *rows: torch.Tensor) -> torch.Tensor:
        packed, boxes, groups = self._pack_tiles(*(part.contiguous().numpy() for part in rows))
        batch_size, tile_count = packed.shape[:2]
        dtype = packed.dtype
        chunk_count = min(_MAX_CHUNKS, -(-tile_count // _TILES_PER_CHUNK))
        sums = self._get_buffer(
            "sums", (batch_size, chunk_count, tile_count, numba_loops.PAIR_SIZE), dtype
        )
        touched = np.zeros((batch_size, chunk_count, tile_count), bool)
        table = _convert_term_table(terms, dtype)
        run_kernel = numba_loops.build_pair_sum_kernel(formula)

        def run_jobs(jobs: tuple[int, int]) -> None:
            scratch = self._get_buffer("scratch", (numba_loops.SCRATCH_SIZE,), dtype)
            run_kernel(packed, boxes, groups, table, sums, touched, scratch, *jobs)

        if chunk_count > 1 and get_thread_count() > 1:
            parallel_map(run_jobs, [(job, job + 1) for job in range(batch_size * chunk_count)])
        else:
            run_jobs((0, batch_size * chunk_count))
        result = np.empty((batch_size, rows[0].shape[1], 6), dtype)
        numba_loops.reduce_chunks(sums, touched, result)
        return torch.from_numpy(result)

    def evaluate_field(
        self, terms: torch.Tensor, sources: torch.Tensor, points: torch.Tensor
    ) -> torch.Tensor:
        # The second packing may reuse the buffers of the first.
        source_tiles, source_boxes, _ = map(
            np.copy, self._pack_tiles(sources.contiguous().numpy()[None])
        )
        tiles, boxes, _ = self._pack_tiles(points.contiguous().numpy()[None])
        table, field = _convert_term_table(terms, tiles.dtype), tiles[0].copy()
        build_field_kernel()(field, boxes[0], source_tiles[0], source_boxes[0], table)
        return torch.from_numpy(field.transpose(0, 2, 1).reshape(-1, 3)[: len(points)])

    def apply_kernel(
        self, terms: torch.Tensor, points: torch.Tensor, values: torch.Tensor, *, half: bool
    ) -> torch.Tensor:
        coordinates, columns = points.contiguous().numpy(), values.contiguous().numpy()
        packed, boxes, _ = self._pack_tiles(coordinates[None])
        low, high = boxes[0].swapaxes(0, 1).reshape(2, 3, -1)[..., : packed.shape[1]]
        blocks, result = range(0, len(points), _BLOCK_SIZE), np.zeros_like(columns)

        def measure_tile_distances(block: int) -> np.ndarray:
            """Return each tile's squared distance from a block; with `half`, inf before it."""
            own = slice(block // LANE_COUNT, (block + _BLOCK_SIZE) // LANE_COUNT)
            gaps = np.maximum(low[:, own, None] - high[:, None], low[:, None] - high[:, own, None])
            distances = np.square(gaps.clip(0)).sum(0).min(0)
            distances[: own.start * half] = np.inf
            return distances

        def multiply_block(block: int) -> None:
            out = result[block : block + _BLOCK_SIZE]
            kernel = self._get_buffer("kernel", (_BLOCK_SIZE, _MAX_RANGE_LENGTH), packed.dtype)
            rows = block // LANE_COUNT, -(-(block + len(out)) // LANE_COUNT)
            cutoff_squared = table[0, numba_loops.CUTOFF_RADIUS_SQUARED]
            near_tiles = np.flatnonzero(measure_tile_distances(block) < cutoff_squared)
            for span in iterate_chunks(len(near_tiles), LANE_COUNT, _MAX_RANGE_LENGTH):
                tiles = near_tiles[span]
                numba_loops.build_matrix_kernel()(packed[0], boxes[0], table, rows, tiles, kernel)
                if half and not span.start:
                    kernel[:, :_BLOCK_SIZE] /= 2
                indices = (LANE_COUNT * tiles[:, None] + np.arange(LANE_COUNT)).ravel()
                indices = indices[indices < len(columns)]
                out += kernel[: len(out), : len(indices)] @ columns[indices]

        grid, narrow_terms = None, terms.numpy()
        if points.dtype == torch.float32 and len(points) > _MIN_GRID_POINT_COUNT:
            sample = np.array([measure_tile_distances(b) for b in blocks[:: len(blocks) // 16]])
            grid, narrow_terms = plan_spectral_grid(
                narrow_terms,
                np.ptp(coordinates, 0),
                len(points),
                lambda cutoff: (sample < cutoff).mean() * len(points) ** 2,
            )
        table = _convert_term_table(torch.from_numpy(narrow_terms), packed.dtype)
        # NumPy's BLAS, unlike torch's, uses the widest registers on every vendor's processors.
        with limit_torch_threads(), threadpool_limits(1, "blas"):
            if grid:
                grid.add_product(coordinates, columns, result)
                result /= 1 + half
            parallel_map(multiply_block, blocks if len(table) else ())
        return torch.from_numpy(result)
