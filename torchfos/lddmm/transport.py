"""Transport of points that carry no momenta along a geodesic."""

import torch

from torchfos.base.arrays import compute_batch_shape
from torchfos.base.errors import InputError
from torchfos.base.parallel import limit_torch_threads, parallel_map
from torchfos.base.torch_modes import is_tracing
from torchfos.kernels.backends.registry import EXACT_CUTOFF, FieldBackend, bind_terms
from torchfos.kernels.backends.selection import select_backend
from torchfos.kernels.gaussian import GaussianKernel
from torchfos.kernels.normalization import CoordinateNormalizer
from torchfos.kernels.tiling import compute_spatial_order
from torchfos.lddmm.integrator import RALSTON, GeodesicIntegrator
from torchfos.lddmm.shooting import integrate_geodesic

_CHUNK_SIZE = 4096


def transport_points(
    controls: torch.Tensor,
    momenta: torch.Tensor,
    kernel: GaussianKernel,
    steps: int,
    points: torch.Tensor,
) -> torch.Tensor:
    """Return (..., m, 3) `points` at time 1 of the geodesic of (..., s, 3) `controls`.

    On a CPU and without gradients, the geodesic is integrated once, and the points only evaluate
    its velocity field. Otherwise they join its state.
    """
    arrays = controls, momenta, points
    needs_gradient = torch.is_grad_enabled() and any(array.requires_grad for array in arrays)
    if points.is_cpu and not (needs_gradient or is_tracing()):
        backend = select_backend("auto", points.device).backend
        if isinstance(backend, FieldBackend):
            if not all(array.isfinite().all() for array in arrays):
                raise InputError("points, and the momenta or values on them, must be finite")
            batch_shape = compute_batch_shape(*arrays)
            batches = (x.detach().expand(*batch_shape, -1, -1)[None].flatten(0, -3) for x in arrays)
            with limit_torch_threads():
                results = [
                    _follow_field(backend, kernel, steps, *subject)
                    for subject in zip(*batches, strict=True)
                ]
            return torch.stack(results).reshape(*batch_shape, -1, 3)
    return points + integrate_geodesic(controls, momenta, kernel, steps, points=points)[..., :3]


def _follow_field(
    backend: FieldBackend,
    kernel: GaussianKernel,
    steps: int,
    controls: torch.Tensor,
    momenta: torch.Tensor,
    points: torch.Tensor,
) -> torch.Tensor:
    normalizer = CoordinateNormalizer(controls, kernel)
    terms = kernel.build_mixture(1, normalizer.unit).build_term_table(EXACT_CUTOFF[points.dtype])
    state = torch.cat(
        [normalizer.normalize_points(controls), normalizer.normalize_vectors(momenta)], 1
    )
    integrator = GeodesicIntegrator(bind_terms(backend, terms), RALSTON, steps)
    stages = integrator.integrate(state[None], keep_stages=True).stages

    def transport_chunk(rows: torch.Tensor) -> torch.Tensor:
        start, sources = (points[rows] - normalizer.center) / normalizer.unit, iter(stages)
        follower = GeodesicIntegrator(
            lambda _, x: backend.evaluate_field(terms, next(sources)[0], x), RALSTON, steps
        )
        return (follower.integrate(start).end - start) * normalizer.unit

    order = compute_spatial_order(points)
    displacements = torch.cat(parallel_map(transport_chunk, order.split(_CHUNK_SIZE)))
    return points.index_add(0, order, displacements)
