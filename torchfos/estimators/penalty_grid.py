"""The penalties and epsilons that tuning chooses among.

A grid point gives each block an inverse penalty 1 / (n lambda) and one of its Gram matrices; the
dual system is K + I, with K the sum of their products. Each Gram matrix's eigenvalues set its range
of penalties, so units do not matter. Along each row, or path, the penalties decrease in steps.
"""

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

import torch

from torchfos.base.errors import InputError
from torchfos.base.progress import track_progress
from torchfos.estimators.blocks.protocol import Block
from torchfos.stats.folds import Fold

STEP_COUNT = 9


@dataclass(frozen=True)
class GramMatrices:
    """A block's (n, n) float64 Gram matrices, one for each of its `epsilons`."""

    grams: tuple[torch.Tensor, ...]
    epsilons: tuple[float, ...]
    _ranges: dict[Fold, list[tuple[float, float]]] = field(default_factory=dict)

    @classmethod
    def from_block(cls, block: Block, name: str) -> Self:
        total = len(block.epsilons)
        candidates = track_progress(range(total), f"Gram matrices: {name}", total)
        return cls(tuple(map(block.compute_gram, candidates)), block.epsilons)

    def get_penalty_ranges(self, fold: Fold) -> list[tuple[float, float]]:
        """Return the largest and the smallest n lambda for each Gram matrix; they are cached."""
        if fold not in self._ranges:
            self._ranges[fold] = [_compute_penalty_range(gram, fold) for gram in self.grams]
        return self._ranges[fold]


def compute_gram_matrices(blocks: Mapping[str, Block], row_count: int) -> dict[str, GramMatrices]:
    """Return every block's Gram matrices, after checking that it has `row_count` subjects."""
    matrices = {}
    for name, block in blocks.items():
        if len(block.features) != row_count:
            raise InputError(f"{name} has {len(block.features)} subjects, for {row_count} labels")
        matrices[name] = GramMatrices.from_block(block, name)
        if not all(gram.isfinite().all() for gram in matrices[name].grams):
            raise InputError(f"{name} has values that are NaN, infinite or overflow when squared")
    if not any(block.grams[0].any() for block in matrices.values()):
        raise InputError(f"all subjects have the same {' and '.join(blocks)}; check the files")
    return matrices


@dataclass(frozen=True)
class PenaltyPath:
    """A row of the grid, on which every map uses its epsilon at `epsilon_index`.

    The penalties of all blocks but `favored_block` decrease at `relative_rate`: 1 if no block is
    favored, 0.5, or 0 to nearly exclude them.
    """

    epsilon_index: int
    favored_block: str | None = None
    relative_rate: float = 1.0


class PenaltyGrid:
    """The grid for `blocks`; its size is linear in their number.

    Blocks in `penalties` are not tuned. The range of the others comes from the features of the
    training subjects of `final_fold`, never from the outcome.

    `inverse_penalties` is (paths, steps, blocks), and `candidates` (paths, blocks) indexes the
    Gram matrices. The grid is searched on `tuning_device`; all else stays with the Gram matrices.
    """

    def __init__(
        self,
        blocks: Mapping[str, GramMatrices],
        penalties: Mapping[str, float],
        final_fold: Fold,
        tuning_device: torch.device | None = None,
    ) -> None:
        self.blocks, self.training_size = blocks, int(final_fold.train.sum())
        for name, penalty in penalties.items():
            if not 0 < penalty < math.inf:
                raise InputError(f"the penalty of {name} must be above 0, not {penalty:g}")
        tuned_names = [name for name in blocks if name not in penalties]
        self.step_count = STEP_COUNT if tuned_names else 1
        self.paths = _list_paths(blocks, tuned_names)
        self.device = next(iter(blocks.values())).grams[0].device
        self.tuning_device = tuning_device or self.device
        fractions = torch.linspace(0, 1, self.step_count, dtype=torch.float64, device=self.device)

        def compute_penalties(path: PenaltyPath, name: str, candidate: int) -> torch.Tensor:
            if name in penalties:
                return torch.full_like(fractions, self.training_size * penalties[name])
            largest, smallest = blocks[name].get_penalty_ranges(final_fold)[candidate]
            rate = 1 if name == path.favored_block else path.relative_rate
            # An excluded block keeps a small direction, so that it can still be drawn.
            return (1 if rate else 10) * largest * (smallest / largest) ** (rate * fractions)

        candidates = [
            [min(path.epsilon_index, len(block.grams) - 1) for block in blocks.values()]
            for path in self.paths
        ]
        rows = [
            torch.stack([compute_penalties(path, *pair) for pair in zip(blocks, row, strict=True)])
            for path, row in zip(self.paths, candidates, strict=True)
        ]
        self.candidates = torch.tensor(candidates, device=self.device)
        self.inverse_penalties = 1 / torch.stack(rows).mT

    def to(self, device: torch.device) -> Self:
        """Return a copy whose Gram matrices and penalties are on `device`."""
        grid = copy.copy(self)
        grid.blocks = {
            name: GramMatrices(tuple(gram.to(device) for gram in block.grams), block.epsilons)
            for name, block in self.blocks.items()
        }
        grid.device, grid.inverse_penalties = device, self.inverse_penalties.to(device)
        return grid

    def get_candidates(self, path_index: int) -> dict[str, int]:
        """Return the index of each block's Gram matrix on a path."""
        return dict(zip(self.blocks, self.candidates[path_index].tolist(), strict=True))

    def get_grams(self, path_index: int) -> list[torch.Tensor]:
        """Return each block's Gram matrix on a path."""
        return [self.blocks[name].grams[i] for name, i in self.get_candidates(path_index).items()]

    def get_epsilons(self, path_index: int) -> dict[str, float]:
        """Return each map's epsilon on a path."""
        candidates = self.get_candidates(path_index).items()
        epsilons = {name: self.blocks[name].epsilons[index] for name, index in candidates}
        return {name: epsilon for name, epsilon in epsilons.items() if not math.isnan(epsilon)}

    def build_kernels(self, path_index: int, inverse_penalties: torch.Tensor) -> torch.Tensor:
        """Return (k, n, n) sums of a path's Gram matrices with (k, blocks) `inverse_penalties`."""
        first_gram, *other_grams = self.get_grams(path_index)
        kernels = inverse_penalties[:, 0, None, None] * first_gram
        for index, gram in enumerate(other_grams, 1):
            kernels.addcmul_(inverse_penalties[:, index, None, None], gram)
        return kernels


def _compute_penalty_range(gram: torch.Tensor, fold: Fold) -> tuple[float, float]:
    """Return n lambda from above the top eigenvalue, where the direction is the smoothed mean
    difference, to below the median one, where the fit nearly interpolates."""
    values = torch.linalg.eigvalsh(fold.residualizer.center_grams(gram)[fold.train][:, fold.train])
    # Covariates and a low rank leave rounding error, which must not be amplified into a signal.
    noise = 1e-7 * float(gram.diagonal()[fold.train].sum()) or 1.0
    values = values[values > noise]
    return (3 * float(values[-1]), float(values.median()) / 10) if len(values) else (noise, noise)


def _list_paths(blocks: Mapping[str, GramMatrices], tuned_names: list[str]) -> list[PenaltyPath]:
    count = max(len(block.grams) for block in blocks.values())
    paths = [PenaltyPath(index) for index in range(count)]
    for name in tuned_names if len(tuned_names) > 1 else ():
        paths += [PenaltyPath(index, name, 0.5) for index in range(count > 1, count, 2)]
        indices = range(count) if len(blocks[name].grams) > 1 else [(count - 1) // 2]
        paths += [PenaltyPath(index, name, 0.0) for index in indices]
    return paths
