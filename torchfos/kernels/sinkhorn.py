"""The Sinkhorn divergence between weighted points, in linear memory.

For the cost |x - y|² / 2 and a temperature ε, the potential of a measure (y, b) with potential g is

    f(x) = -ε log Σ_j b_j exp((g_j - |x - y_j|² / 2) / ε).

The divergence is Σ a_i (f - f')(x_i) + Σ b_j (g - g')(y_j), where f' and g' transport each measure
to itself. Averaged updates, while ε falls to blur², find all four (Feydy et al. 2019).
"""

import math
from collections.abc import Sequence

import torch

from torchfos.kernels.autograd import define_operator

_ANNEALING_FACTOR = 0.8  # Of the blur, per update.
_TILE_SIZE = 2**18  # Pairs; a tile stays in a CPU's cache.
_GPU_TILE_SIZE = 2**26
# All updates of larger measures but the last two use one point per cell; its size is in blurs.
_MAX_UNMERGED_POINT_COUNT, _CELL_SIZE, _LAST_MERGED_EXPONENT = 2000, 1.0, 1


def _update_potential(
    points: torch.Tensor, measure: torch.Tensor, potential: torch.Tensor, temperature: float
) -> torch.Tensor:
    """Return (m, 4): the gradient and the value of f at `points`, for a (t, 4) `measure`."""
    sources, weights = measure[:, :3], measure[:, 3]
    offsets = weights.log() + (potential - sources.square().sum(1) / 2) / temperature
    columns = torch.nn.functional.pad(sources, (0, 1), value=1)
    tile_size = _TILE_SIZE if points.is_cpu else _GPU_TILE_SIZE
    results = []
    for tile in points.split(max(1, tile_size // len(sources))):
        logits = torch.addmm(offsets, tile, sources.T, alpha=1 / temperature)
        maxima = logits.amax(1, keepdim=True)
        # The lower bound avoids subnormal numbers, which are slow.
        sums = logits.sub_(maxima).clamp_(min=-50).exp_() @ columns
        logarithms = maxima + sums[:, 3:].log()
        values = tile.square().sum(1, keepdim=True) / 2 - temperature * logarithms
        results.append(torch.cat([tile - sums[:, :3] / sums[:, 3:], values], 1))
    return torch.cat(results)


def _merge_points(measure: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the (c, 4) measure with one point per occupied cell, and each point's cell."""
    points, weights = measure.split(3, 1)
    cells, indices = (points / _CELL_SIZE).floor().unique(dim=0, return_inverse=True)
    sums = measure.new_zeros(len(cells), 4)
    sums.index_add_(0, indices, torch.cat([points * weights, weights], 1))
    return torch.cat([sums[:, :3] / sums[:, 3:], sums[:, 3:]], 1), indices


def _update_potentials(
    at: Sequence[torch.Tensor],
    measures: Sequence[torch.Tensor],
    potentials: Sequence[torch.Tensor],
    exponent: int,
) -> list[torch.Tensor]:
    """Return f, g, f' and g' at the points of the two measures `at`."""
    temperature = _ANNEALING_FACTOR ** (-2 * exponent)
    return [
        _update_potential(at[index % 2][:, :3], measures[other % 2], potentials[other], temperature)
        for index, other in enumerate((1, 0, 2, 3))
    ]


def _solve_potentials(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """Return f - f' and g - g', with their gradients, for two centered measures and a blur of 1."""
    diameter = 2 * float(torch.cat([first, second])[:, :3].norm(dim=1).amax())
    if not math.isfinite(diameter):
        return first.new_full((len(first) + len(second), 4), math.nan)
    update_count = max(3, math.ceil(math.log(max(diameter, 1), 1 / _ANNEALING_FACTOR)))
    measures = fine = first, second
    if len(first) + len(second) > _MAX_UNMERGED_POINT_COUNT:
        measures, cells = zip(*map(_merge_points, fine), strict=True)
    potentials = [measure.new_zeros(len(measure)) for measure in 2 * measures]
    for exponent in (*range(update_count, -1, -1), 0):
        updates = _update_potentials(measures, measures, potentials, exponent)
        # Half of each update is undone; it is smooth enough to be constant within a cell.
        lags = [(old - new[:, 3]) / 2 for old, new in zip(potentials, updates, strict=True)]
        if measures is not fine and exponent == _LAST_MERGED_EXPONENT:
            updates, measures = _update_potentials(fine, measures, potentials, exponent), fine
            lags = [lag[indices] for lag, indices in zip(lags, 2 * cells, strict=True)]
        potentials = [new[:, 3] + lag for new, lag in zip(updates, lags, strict=True)]
    return torch.cat([updates[0] - updates[2], updates[1] - updates[3]])


def _solve_batch(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    with torch.autocast(first.device.type, enabled=False):
        return torch.stack(list(map(_solve_potentials, first, second, strict=True)))


sinkhorn_potentials = define_operator(
    "sinkhorn_potentials", "(Tensor first, Tensor second) -> Tensor", _solve_batch
)
torch.library.register_fake(
    sinkhorn_potentials,
    lambda first, second: first.new_empty(len(first), first.shape[1] + second.shape[1], 4),
)


def compute_sinkhorn_divergence(
    points: list[torch.Tensor], weights: list[torch.Tensor], blur: float
) -> torch.Tensor:
    """Return the (...) divergences of two sets of (..., m, 3) points, differentiable once.

    Their (..., m, 1) `weights` are positive and sum to 1. For this cost, the distance between the
    means adds its own term, so the iterations see centered measures.
    """
    means = [(x * w).sum(-2, keepdim=True) for x, w in zip(points, weights, strict=True)]
    measures = [
        torch.cat([(x - mean) / blur, w], -1)
        for x, w, mean in zip(points, weights, means, strict=True)
    ]
    rows = torch.cat(measures, -2)
    solution = sinkhorn_potentials(*(m.detach().reshape(-1, *m.shape[-2:]) for m in measures))
    solution, changes = solution.reshape(rows.shape), rows - rows.detach()
    potentials = solution[..., 3] + (solution * changes)[..., :3].sum(-1)
    translation_cost = (means[0] - means[1]).square().sum((-2, -1)) / 2
    return translation_cost + blur**2 * (rows[..., 3] * potentials).sum(-1)
