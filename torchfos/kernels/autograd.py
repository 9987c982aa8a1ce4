"""The tiled sums as torch custom operators, for autograd, `torch.compile`, `vmap` and `jacrev`.

A state is (batch, s, 6): positions, then momenta. Lengths are in units of the widest width.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torchfos.base.arrays import compute_batch_shape
from torchfos.base.errors import InputError
from torchfos.base.parallel import limit_torch_threads
from torchfos.kernels.backends.registry import EXACT_CUTOFF
from torchfos.kernels.backends.selection import select_backend
from torchfos.kernels.formulas import GEODESIC, GEODESIC_ADJOINT
from torchfos.kernels.mixture import GaussianMixture
from torchfos.kernels.tiling import compute_spatial_order

_MIN_CHUNK_SIZE = 256
_POINTS_PER_BATCH = 2**18


@functools.lru_cache(64)
def _build_term_table(widths: tuple[float, ...], dtype: torch.dtype) -> torch.Tensor:
    variances = tuple((width / max(widths)) ** 2 for width in widths)
    return GaussianMixture(variances, (1.0,) * len(widths)).build_term_table(EXACT_CUTOFF[dtype])


def _sum_pairs(widths: Sequence[float], backend: str, *rows: torch.Tensor) -> torch.Tensor:
    formula = GEODESIC if len(rows) == 1 else GEODESIC_ADJOINT
    terms = _build_term_table(tuple(widths), rows[0].dtype)
    implementation = select_backend(backend, rows[0].device).backend
    with limit_torch_threads():
        return implementation.sum_pairs(formula, terms, *(row.detach() for row in rows))


def define_operator(name: str, schema: str, function: Callable[..., torch.Tensor]) -> Any:
    """Unlike `torch.library.custom_op`, this does not import the compiler, which takes seconds."""
    torch.library.define(f"torchfos::{name}", schema, tags=[torch.Tag.pt2_compliant_tag])
    torch.library.impl(f"torchfos::{name}", "default", function)
    operator = getattr(torch.ops.torchfos, name).default
    torch.library.register_vmap(operator, functools.partial(_fold_into_batch, operator))
    return operator


def _compute_orders(rows: torch.Tensor) -> torch.Tensor:
    """Return the (batch, s) order of rows that start with positions; they must be finite."""
    if not rows.isfinite().all():
        raise InputError("points, and the momenta or values on them, must be finite")
    points = rows[..., :3]
    if (points == points[:1]).all():
        return compute_spatial_order(points[0]).repeat(len(rows), 1)
    return torch.stack([compute_spatial_order(subject) for subject in points])


def _fold_into_batch(operator: Any, info: Any, dimensions: Any, *arguments: Any) -> Any:
    """Apply `operator` under `vmap`, with the mapped dimension as part of its batch."""

    def fold_argument(argument: Any, dimension: Any) -> Any:
        if not isinstance(argument, torch.Tensor):
            return argument
        if dimension is None:
            return argument.expand(info.batch_size, *argument.shape).flatten(0, 1)
        return argument.movedim(dimension, 0).flatten(0, 1)

    folded = [fold_argument(*pair) for pair in zip(arguments, dimensions, strict=True)]
    return operator(*folded).unflatten(0, (info.batch_size, -1)), 0


#: The time derivative of a state under Hamilton's equations.
geodesic_sum = define_operator(
    "geodesic_sum",
    "(Tensor state, float[] widths, str backend) -> Tensor",
    lambda state, *options: _sum_pairs(*options, state),
)
#: The cotangent of a state, given that of `geodesic_sum`.
geodesic_adjoint = define_operator(
    "geodesic_adjoint",
    "(Tensor state, Tensor cotangent, float[] widths, str backend) -> Tensor",
    lambda state, cotangent, *options: _sum_pairs(*options, state, cotangent),
)
spatial_order = define_operator("spatial_order", "(Tensor rows) -> Tensor", _compute_orders)


class _GeodesicSum(torch.autograd.Function):
    """`torch.func` needs this class; the operator's own registration serves plain autograd."""

    generate_vmap_rule = True

    @staticmethod
    def forward(state: torch.Tensor, widths: Sequence[float], backend: str) -> torch.Tensor:
        return geodesic_sum(state, widths, backend)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.save_for_backward(inputs[0])
        ctx.options = inputs[1:]

    @staticmethod
    def backward(ctx: Any, cotangent: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return _GeodesicAdjoint.apply(ctx.saved_tensors[0], cotangent, *ctx.options), None, None


class _GeodesicAdjoint(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(
        state: torch.Tensor, cotangent: torch.Tensor, widths: Sequence[float], backend: str
    ) -> torch.Tensor:
        return geodesic_adjoint(state, cotangent, widths, backend)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, cotangent: torch.Tensor) -> Any:
        raise NotImplementedError("torchfos' kernel sums have no second derivatives")


torch.library.register_autograd(
    geodesic_sum, _GeodesicSum.backward, setup_context=_GeodesicSum.setup_context
)
torch.library.register_fake(geodesic_sum, lambda state, *_: state.new_empty(state.shape))
torch.library.register_fake(geodesic_adjoint, lambda state, *_: state.new_empty(state.shape))
torch.library.register_fake(
    spatial_order, lambda rows: rows.new_empty(rows.shape[:2], dtype=torch.int64)
)

#: `geodesic_sum`, differentiable once by autograd and by `torch.func`.
compute_derivatives = _GeodesicSum.apply


def evaluate_at_points(
    function: Callable[[torch.Tensor], torch.Tensor],
    sources: torch.Tensor,
    momenta: torch.Tensor,
    unit: float,
    points: torch.Tensor | None = None,
) -> torch.Tensor:
    """Apply `function` to the normalized state of (..., s, 3) `sources` and `momenta`.

    Return the (..., m, 6) rows of its result for (..., m, 3) `points`, times `unit`; by default,
    those of the sources. Points join the state with zero momenta, so they affect nothing. They
    join in chunks of about s, which keeps time and memory linear in m.
    """
    arrays = [sources, momenta] if points is None else [sources, momenta, points]
    batch_shape = compute_batch_shape(*arrays)
    sources, momenta, *extra = (
        array.expand(*batch_shape, -1, -1).reshape(-1, *array.shape[-2:]) for array in arrays
    )
    center = sources.detach().mean(1, keepdim=True)
    state = torch.cat([sources - center, momenta], -1) / unit
    state, inverse = _sort_rows(state)
    if extra:
        rows = torch.nn.functional.pad((extra[0] - center).to(state.dtype) / unit, (0, 3))
        rows, inverse = _sort_rows(rows)
        result = _evaluate_chunks(function, state, rows)
    else:
        result = function(state)
    return (result.take_along_dim(inverse, 1) * unit).reshape(*batch_shape, -1, 6)


def _sort_rows(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return (batch, s, 6) rows in spatial order, and the (batch, s, 1) inverse permutation."""
    order = spatial_order(rows.detach())[..., None]
    return rows.take_along_dim(order, 1), order.argsort(1)


def _evaluate_chunks(
    function: Callable[[torch.Tensor], torch.Tensor], state: torch.Tensor, rows: torch.Tensor
) -> torch.Tensor:
    """Chunks are strided, so that each is as sparse as the sources and still in spatial order."""
    (batch_size, source_count, _), row_count = state.shape, rows.shape[1]
    chunk_count = -(-row_count // max(source_count, _MIN_CHUNK_SIZE))
    padded = torch.cat([rows, rows[:, -1:].expand(-1, -row_count % chunk_count, -1)], 1)
    chunks = padded.unflatten(1, (-1, chunk_count)).transpose(1, 2)
    results = []
    step = max(1, _POINTS_PER_BATCH // (batch_size * (source_count + chunks.shape[2])))
    for part in chunks.split(step, 1):
        joined = torch.cat([state[:, None].expand(-1, part.shape[1], -1, -1), part], 2)
        results.append(function(joined.flatten(0, 1))[:, source_count:].reshape(part.shape))
    return torch.cat(results, 1).transpose(1, 2).flatten(1, 2)[:, :row_count]
