"""The search for the score directions that each collection of blocks shares.

Collections are visited in order of decreasing size. A direction of a collection lies within the
perturbation bound of each member's signal space, and outside that of every other block.
"""

import math
from collections.abc import Sequence
from itertools import combinations

import torch

from torchfos.divas.convex_concave import CONSTRAINT_TOLERANCE, Constraint, optimize_direction
from torchfos.divas.signal_extraction import Signal
from torchfos.divas.subspaces import compute_left_svd, compute_null_space, project_to_complement

type Collection = tuple[int, ...]  # increasing indices of blocks

MIN_SEPARATION = math.radians(45)  # from the directions of larger collections, except supersets
ROUNDING_TOLERANCE = 1e-12


def find_scores(signals: Sequence[Signal], min_size: int = 1) -> dict[Collection, torch.Tensor]:
    """Return the orthonormal (n, rank > 0) scores of collections of at least `min_size` blocks."""
    state = _SearchState(signals)
    block_indices = [index for index, signal in enumerate(signals) if signal.rank]
    for member_count in range(len(block_indices), min_size - 1, -1):
        for collection in combinations(block_indices, member_count):
            state.visit_collection(collection)
    return state.scores


class _SearchState:
    """The `scores` of the visited collections, and the constraints that they impose."""

    def __init__(self, signals: Sequence[Signal]) -> None:
        self.signals = signals
        self.cosines = [math.cos(signal.scores.bound) for signal in signals]
        self.scores: dict[Collection, torch.Tensor] = {}
        self._basis_cache: dict[tuple[int, tuple[Collection, ...]], torch.Tensor] = {}
        self._infeasibility_cache: dict[tuple[Collection, tuple[Collection, ...]], bool] = {}

    def visit_collection(self, collection: Collection) -> None:
        """Add directions to `collection`, one at a time, until no feasible one is found."""
        supersets = tuple(visited for visited in self.scores if set(collection) < set(visited))
        # Most collections of many blocks contain a pair that is infeasible by itself.
        if any(self._is_pair_infeasible(pair, supersets) for pair in combinations(collection, 2)):
            return
        bases = {block: self._get_reduced_basis(block, supersets) for block in collection}
        excluded = compute_left_svd(self._concatenate_scores(supersets))[0]
        exclusion_constraints = self._build_exclusion_constraints(collection, supersets)
        directions: list[torch.Tensor] = []
        while all(basis.shape[1] for basis in bases.values()):
            if len(collection) == 1:
                (block,) = collection
                axes, bases[block] = _split_principal_axes(
                    self.signals[block], bases[block], exclusion_constraints
                )
                directions += axes.T
                excluded = torch.cat([excluded, axes], 1)
                if not bases[block].shape[1]:
                    break
            direction = self._find_direction(bases, excluded, exclusion_constraints)
            if direction is None:
                break
            directions.append(direction)
            excluded = torch.cat([excluded, direction[:, None]], 1)
            bases = {block: _deflate_basis(basis, direction) for block, basis in bases.items()}
        if directions:
            self.scores[collection] = torch.stack(directions, 1)

    def _find_direction(
        self,
        bases: dict[int, torch.Tensor],
        excluded: torch.Tensor,
        exclusion_constraints: list[Constraint],
    ) -> torch.Tensor | None:
        """Return a direction near the members' reduced `bases` and orthogonal to `excluded`."""
        members = [self.signals[block] for block in bases]
        objective_factor = torch.cat([signal.scores.basis for signal in members], 1)
        if len(members) == 1:
            start = next(iter(bases.values()))[:, 0]
        else:
            start = compute_left_svd(project_to_complement(objective_factor, excluded))[0][:, 0]
        constraints = [
            *(Constraint(None, basis / self.cosines[block]) for block, basis in bases.items()),
            *exclusion_constraints,
            *(build_loading_constraint(s, start) for s in members if _can_loadings_bind(s)),
        ]
        if all(constraint.is_satisfied(start, ROUNDING_TOLERANCE) for constraint in constraints):
            return start  # the unconstrained optimum
        if self._is_infeasible(bases):
            return None
        return optimize_direction(objective_factor, constraints, start, excluded)

    def _build_exclusion_constraints(
        self, collection: Collection, supersets: tuple[Collection, ...]
    ) -> list[Constraint]:
        """Bound from below the angles to non-members, and to larger collections but supersets."""
        constraints = [
            Constraint(signal.scores.basis / self.cosines[block], None)
            for block, signal in enumerate(self.signals)
            if signal.rank and block not in collection
        ]
        if larger := [c for c in self.scores if len(c) > len(collection) and c not in supersets]:
            factor = self._concatenate_scores(larger) / math.cos(MIN_SEPARATION)
            constraints.append(Constraint(factor, None))
        return constraints

    def _concatenate_scores(self, collections: Sequence[Collection]) -> torch.Tensor:
        empty = self.signals[0].vectors[:, :0]
        return torch.cat([empty, *(self.scores[collection] for collection in collections)], 1)

    def _get_reduced_basis(self, block: int, supersets: tuple[Collection, ...]) -> torch.Tensor:
        """Return the subspace of a block's signal that is orthogonal to the supersets' scores."""
        if (block, supersets) not in self._basis_cache:
            basis = self.signals[block].scores.basis
            cosines = self._concatenate_scores(supersets).T @ basis
            self._basis_cache[block, supersets] = basis @ compute_null_space(cosines)
        return self._basis_cache[block, supersets]

    def _is_pair_infeasible(self, pair: Collection, supersets: tuple[Collection, ...]) -> bool:
        if (pair, supersets) not in self._infeasibility_cache:
            bases = {block: self._get_reduced_basis(block, supersets) for block in pair}
            self._infeasibility_cache[pair, supersets] = self._is_infeasible(bases)
        return self._infeasibility_cache[pair, supersets]

    def _is_infeasible(self, bases: dict[int, torch.Tensor]) -> bool:
        """Return whether even the sum of the members' angle constraints is infeasible."""
        if not all(basis.shape[1] for basis in bases.values()):
            return True
        factor = torch.cat(list(bases.values()), 1)
        threshold = (1 - CONSTRAINT_TOLERANCE) * sum(self.cosines[block] ** 2 for block in bases)
        return float(torch.linalg.eigvalsh(factor.T @ factor)[-1]) < threshold


def build_loading_constraint(signal: Signal, start: torch.Tensor) -> Constraint:
    """Constrain the loadings X'v to psi of the block's loading space; `start` sets the scale."""
    factor = signal.vectors * signal.values
    factor /= (start @ factor).norm()
    return Constraint(factor, factor[:, : signal.rank] / math.cos(signal.loadings.bound))


def _split_principal_axes(
    signal: Signal, basis: torch.Tensor, constraints: Sequence[Constraint]
) -> tuple[torch.Tensor, torch.Tensor]:
    """Rotate `basis` to the block's principal axes, and split it before the first infeasible one.

    The leading axes that satisfy `constraints` are the block's next individual directions.
    """
    coordinates = (basis.T @ signal.scores.basis) * signal.values[: signal.rank]
    axes = basis @ torch.linalg.eigh(coordinates @ coordinates.T).eigenvectors.flip(1)
    is_feasible = axes.new_ones(axes.shape[1], dtype=torch.bool)
    for constraint in constraints:
        is_feasible &= constraint.is_satisfied(axes.T, ROUNDING_TOLERANCE)
    feasible_count = int(is_feasible.cumprod(0).sum())
    return axes[:, :feasible_count], axes[:, feasible_count:]


def _can_loadings_bind(signal: Signal) -> bool:
    """Return whether the loading constraint can exclude scores that lie within phi.

    Their loadings have tan(angle) <= tan(phi) s_(rank + 1) / s_rank.
    """
    if signal.rank == len(signal.values):
        return False
    ratio = float(signal.values[signal.rank] / signal.values[signal.rank - 1])
    return ratio * math.tan(signal.scores.bound) > math.tan(signal.loadings.bound)


def _deflate_basis(basis: torch.Tensor, direction: torch.Tensor) -> torch.Tensor:
    """Return the subspace of `basis` orthogonal to `direction`, by a Householder reflection."""
    reflector = direction @ basis
    reflector[0] += reflector.norm().copysign(reflector[0])
    reflector /= reflector.norm()
    return torch.addr(basis, basis @ reflector, reflector, alpha=-2)[:, 1:]
