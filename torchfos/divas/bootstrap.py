"""The rotational bootstrap, which estimates how far noise perturbs a block's singular vectors.

A replicate combines the signal's singular values D with uniform random frames, adds the noise, and
compares the leading singular vectors of the sum with those frames. By rotation invariance the
noise may be diag(e), its singular values. With C the frame in the smaller dimension m, and G the
first m rows of the frame in the larger dimension, the replicate's Gram matrix is

    diag(e)^2 + Z C' + C Z',    Z = diag(e) G diag(D) + C diag(D)^2 / 2,

so that no cost depends on the larger dimension. Singular values are in units of the noise level.
"""

import math
from dataclasses import dataclass

import torch

from torchfos.base.parallel import parallel_map
from torchfos.divas.subspaces import compute_whitening

BATCH_ENTRY_COUNT = 2**19  # of the largest array of a batch, which should fit the cache
MAX_SINGULAR_VALUE = 1e3  # larger ones are clamped; they are perturbed by under 0.06 degrees
EIGENVECTOR_TOLERANCE = 1e-3  # relative to the eigenvector's angle from the frame


@dataclass(frozen=True)
class SpikedModel:
    """A block as low-rank signal plus noise.

    Attributes
    ----------
    signal : (r,) singular values of the signal, decreasing
    noise : (m,) singular values of the noise; m is the block's smaller dimension
    long_dimension : the block's larger dimension
    """

    signal: torch.Tensor
    noise: torch.Tensor
    long_dimension: int


def run_bootstrap(
    model: SpikedModel,
    max_angle: float,
    replicate_count: int,
    generator: torch.Generator,
    task: str,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the overlaps M'M in the smaller and the larger dimension, each (replicates, r, r).

    M holds the cosines between the true frame (rows) and the estimated vectors (columns), so
    w'M'Mw is the squared cosine between the estimated direction w and the true signal space.
    Vectors perturbed by much more than `max_angle` radians are not iterated to convergence.
    """
    rank, dimension = len(model.signal), len(model.noise)
    signal = model.signal.clamp(max=MAX_SINGULAR_VALUE)
    # Single precision is twice as fast, and suffices while it resolves the noise spectrum.
    bulk_width = math.sqrt(dimension / model.long_dimension)
    dtype = torch.float32 if float(signal[0]) ** 2 < 1e4 * bulk_width else torch.float64
    model = SpikedModel(signal.to(dtype), model.noise.to(dtype), model.long_dimension)
    step_count = count_chebyshev_steps(model, max_angle)
    # A step costs m r^2 and a full decomposition m^3; the factor is measured.
    is_iterative = 2 * max(step_count, 2) * rank**2 < dimension**2
    batch_size = max(
        1, BATCH_ENTRY_COUNT // (dimension * (2 * rank if is_iterative else dimension))
    )
    offsets = range(0, replicate_count, batch_size)
    # One seed per batch makes the result independent of the thread count.
    seeds = torch.randint(2**62, (len(offsets),), generator=generator).tolist()
    overlaps = model.signal.new_empty(2, replicate_count, rank, rank)

    def run_batch(batch: int) -> None:
        output = overlaps[:, offsets[batch] : offsets[batch] + batch_size]
        batch_generator = torch.Generator(signal.device).manual_seed(seeds[batch])
        short_frames, long_frames = (
            sample_frames(output.shape[1], dimension, length, model.signal, batch_generator)
            for length in (dimension, model.long_dimension)
        )
        steps = step_count if is_iterative else None
        for index, cosines in enumerate(compute_cosines(model, short_frames, long_frames, steps)):
            output[index] = cosines @ cosines.mT

    parallel_map(run_batch, range(len(offsets)), task)
    return overlaps[0], overlaps[1]


def sample_frames(
    frame_count: int, entry_count: int, length: int, like: torch.Tensor, generator: torch.Generator
) -> torch.Tensor:
    """Sample the first `entry_count` entries of r uniform orthonormal vectors of `length`.

    The result is (frame_count, r, entry_count). `like`, (r,), supplies the dtype and the device.
    """
    rank, omitted_count = len(like), length - entry_count
    shape = (frame_count, rank, entry_count + min(omitted_count, rank))
    rows = torch.randn(shape, generator=generator, device=like.device).to(like.dtype)
    if omitted_count > rank:
        # Bartlett: the omitted entries have the Gram matrix of a triangle with a chi diagonal.
        degrees_of_freedom = omitted_count - torch.arange(rank).to(like)
        gamma = torch._standard_gamma(degrees_of_freedom.expand(frame_count, rank) / 2, generator)
        triangle = rows[..., entry_count:].tril_(-1)
        triangle.diagonal(dim1=-2, dim2=-1).copy_((2 * gamma).sqrt())
    if 2 * rank > shape[-1]:
        # Nearly square Gaussian matrices are too ill-conditioned for a Cholesky factorization.
        frames, triangle = torch.linalg.qr(rows.mT)
        return (frames * triangle.diagonal(dim1=-2, dim2=-1).sign()[:, None]).mT[..., :entry_count]
    return compute_whitening(rows) @ rows[..., :entry_count]


def compute_cosines(
    model: SpikedModel,
    short_frames: torch.Tensor,
    long_frames: torch.Tensor,
    step_count: int | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return M' in the smaller and the larger dimension, each (b, r, r), for (b, r, m) frames.

    The eigenvectors come from `step_count` iterations or, if it is None, a full decomposition.
    """
    signal, noise = model.signal, model.noise
    update = (long_frames * noise).addcmul_(signal[:, None] / 2, short_frames).mul_(signal[:, None])
    factors = torch.cat([update, short_frames], 1)
    if step_count is None:
        product = update.mT @ short_frames
        values, columns = torch.linalg.eigh(product + product.mT + torch.diag(noise**2))
        values, products = values[:, -len(signal) :], columns.mT[:, -len(signal) :] @ factors.mT
    else:
        values, products = _compute_leading_eigenpairs(noise**2, factors, step_count)
    update_products, cosines = products.flip(1).chunk(2, -1)
    return cosines, (cosines * signal / 2 + update_products / signal) * values.flip(1)[
        ..., None
    ].rsqrt()


def count_chebyshev_steps(model: SpikedModel, max_angle: float) -> int:
    """Return the step count at which every component within `max_angle` has converged."""
    bulk_min, bulk_max = (float(edge) ** 2 for edge in model.noise.aminmax())
    # The smallest eigenvalue is about D^2 + mean(e^2); the factor allows for sampling variation.
    eigenvalue = 0.8 * float(model.signal[-1]) ** 2 + float((model.noise**2).mean())
    position = (2 * eigenvalue - bulk_max - bulk_min) / max(bulk_max - bulk_min, 1e-6)
    # A component that converges by a factor rho per step is perturbed, in either dimension, by
    # sin^2 >= (1 - r/m) / rho^2. Components that converge much more slowly exceed `max_angle`.
    noise_fraction = 1 - len(model.signal) / len(model.noise)
    min_factor = 0.9 * math.sqrt(noise_fraction) / max(math.sin(max_angle), 0.1)
    rate = max(math.acosh(max(position, 1)), math.log(max(min_factor, 1.1)))
    return math.ceil(-math.log(EIGENVECTOR_TOLERANCE) / rate)


def _compute_leading_eigenpairs(
    bulk: torch.Tensor, factors: torch.Tensor, step_count: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the top r eigenpairs of diag(bulk) + ZC' + CZ', for the (b, 2r, m) `factors` [Z C]'.

    The (b, r) eigenvalues are increasing; each eigenvector y is returned as y'[Z C], (b, r, 2r).
    The Chebyshev recurrence damps the interval of `bulk`, which contains all other eigenvalues.
    """
    bulk_min, bulk_max = bulk.aminmax()
    shift, momentum = (bulk_max + bulk_min) / 2, ((bulk_max - bulk_min) / 4) ** 2
    bulk, (update, frames) = bulk - shift, factors.chunk(2, 1)
    # The first step starts from the orthonormal C, which halves its cost.
    previous, iterate = frames, update.addcmul(frames, bulk).baddbmm_(frames @ update.mT, frames)
    for step in range(1, step_count + 1):
        whitening = compute_whitening(iterate)
        current = whitening @ iterate
        products = current @ factors.mT
        if step < step_count:
            # Both terms change basis together, which preserves the recurrence and its conditioning.
            iterate = (current * bulk).baddbmm_(products.roll(update.shape[1], -1), factors)
            iterate.baddbmm_(whitening * momentum, previous, alpha=-1)
            previous = current
    cross_term = products[..., : update.shape[1]] @ products[..., update.shape[1] :].mT
    projected = (cross_term + cross_term.mT).baddbmm_(current * bulk, current.mT)
    values, rotation = torch.linalg.eigh(projected)
    return values + shift, rotation.mT @ products
