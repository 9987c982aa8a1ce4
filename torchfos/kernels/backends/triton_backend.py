"""Kernel sums on CUDA, through the Triton kernels."""

import functools
import math
import os
from pathlib import Path

import torch

from torchfos.base.cache import acquire_cache_directory
from torchfos.kernels.backends import triton_kernels as triton_kernels
from torchfos.kernels.backends.triton_tracing import trace_formula
from torchfos.kernels.formulas import Formula

ROWS = {2: 8, 3: 8, 4: 4}
OPTIONS = {"num_warps": 1, "num_stages": 1, "enable_fp_fusion": True}
PRODUCT = {"rows": 64, "columns": 128, "num_warps": 4, "num_stages": 1, "enable_fp_fusion": True}


@functools.lru_cache(64)
def _upload_term_table(terms: bytes, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Convert the table to base 2. It is cached, as a copy to the device synchronizes."""
    table = torch.frombuffer(bytearray(terms), dtype=torch.float64).view(
        -1, triton_kernels.COLUMNS.value
    )
    table[:, triton_kernels.EXPONENT.value] *= -1 / math.log(2)
    return table.to(device, dtype)


def _pack_inputs(terms: torch.Tensor, *rows: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Return the packed points, their boxes, and the table of terms."""
    points = torch.cat([part.mT for part in rows], 1).contiguous()
    batch, components, point_count = points.shape
    groups = -(-point_count // triton_kernels.GROUP.value)
    boxes = points.new_empty(batch, groups, 6, triton_kernels.BOXES.value)
    triton_kernels.compute_bounding_boxes[batch * groups,](
        points, boxes, point_count, components, enable_fp_fusion=True
    )
    return points, boxes, _upload_term_table(terms.numpy().tobytes(), points.dtype, points.device)


class TritonBackend:
    """The CUDA default."""

    name = "triton"

    def __init__(self) -> None:
        if not os.access(Path.home(), os.W_OK):  # Triton's own cache is in the home directory.
            os.environ.setdefault("TRITON_CACHE_DIR", str(acquire_cache_directory("triton")))

    def sum_pairs(self, formula: Formula, terms: torch.Tensor, *rows: torch.Tensor) -> torch.Tensor:
        batch, point_count, _ = rows[0].shape
        out, vectors_i = rows[0].new_empty(batch, point_count, 6), ROWS[formula.vector_count]
        with torch.cuda.device_of(out):
            triton_kernels.sum_pairs[batch * -(-point_count // vectors_i),](
                *_pack_inputs(terms, *rows),
                out,
                point_count,
                len(terms),
                trace_formula(formula),
                3 * formula.vector_count,
                vectors_i,
                **OPTIONS,
            )
        return out

    def apply_kernel(
        self, terms: torch.Tensor, points: torch.Tensor, values: torch.Tensor, *, half: bool
    ) -> torch.Tensor:
        point_count, width = values.shape
        out = values.new_empty(point_count, width)
        with torch.cuda.device_of(out):
            triton_kernels.apply_kernel[
                -(-point_count // PRODUCT["rows"]), -(-width // PRODUCT["columns"])
            ](
                *_pack_inputs(terms, points[None]),
                values.contiguous(),
                out,
                point_count,
                len(terms),
                width,
                int(half),
                **PRODUCT,
            )
        return out
