"""The `DIVAS` estimator."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, combinations
from typing import Any, Literal, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from torchfos.base.arrays import Array
from torchfos.base.devices import choose_working_device
from torchfos.base.errors import InputError
from torchfos.base.parallel import parallel_map
from torchfos.divas.diagnostics import Agreement, compute_diagnostics, summarize_block
from torchfos.divas.jackstraw import JackstrawResult, run_jackstraw
from torchfos.divas.null_fits import NullFit, compute_agreement, fit_randomized_blocks
from torchfos.divas.outcomes import Associations, Variables, compute_associations, convert_to_frame
from torchfos.divas.permutation import (
    MIN_PERMUTATIONS,
    SIGNIFICANCE_LEVEL,
    CanonicalCorrelations,
    compute_canonical_correlations,
    compute_family_p_values,
)
from torchfos.divas.preparation import prepare_blocks
from torchfos.divas.reconstruction import estimate_scores, reconstruct_components
from torchfos.divas.search import Collection, find_scores
from torchfos.divas.signal_extraction import CenteredBlock, extract_signal
from torchfos.divas.validation import DEFAULT_XI, MIN_BOOTSTRAP, check_row_labels, validate_blocks

logger = logging.getLogger(__name__)

type Names = tuple[str, ...]  # a collection: its blocks, in the order given to `fit`
type TestKey = tuple[Names, int | None]  # a collection, and one of its directions or None for all


@dataclass(eq=False, repr=False, kw_only=True)
class DIVAS(BaseEstimator):
    """Decompose blocks of data on the same subjects into shared and individual variation.

    Block k is modeled as the sum, over the collections c that contain it, of
    `scores_[c] @ loadings_[c][k].T`, plus noise of constant variance.

    Parameters
    ----------
    center : remove each trait's mean; otherwise the means count as variation
    center_subjects : remove each subject's mean over the traits of a block
    xi : in (0, 0.5]; a component is retained while its perturbation bound is below this fraction
        of the random direction bound
    n_bootstrap : replicates of the rotational bootstrap
    n_permutations : permutations, and sign flips, for the p-values of the ranks; at least 19
    standardize : scale each trait to unit variance, in all blocks or by block; by default, in the
        blocks whose traits have clearly different scales
    robust : down-weight the subjects who would form a component by themselves, and count
        duplicate traits once
    noise : by block, the standard deviation of an entry's noise; the others are estimated
    smooth : the blocks whose noise is correlated between traits, as that of maps on a surface is
    random_state : the seed; None selects a random one
    device : `auto`, `cpu` or `cuda`

    Attributes
    ----------
    ranks_ : by collection, a tuple of block names in the order given; rank 0 is omitted
    scores_ : by collection, (n, r) orthonormal columns
    loadings_ : by collection and then by block, (p, r) in the block's unit
    diagnostics_ : by collection, its `Diagnostics`
    blocks_ : by block, its `BlockSummary`
    weights_ : (n,) 1, or less for an outlier; a subject's scores are multiplied by its weight
    standardized_ : by block, whether it was standardized; the loadings are then in that unit
    notes_ : what the preprocessing changed, and any degenerate block; these are also logged

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> shared = rng.normal(size=(100, 1))
    >>> blocks = {name: shared * rng.normal(size=80) + rng.normal(size=(100, 80)) for name in "AB"}
    >>> DIVAS().fit(blocks).ranks_
    {('A', 'B'): 1}
    """

    center: bool = True
    center_subjects: bool = False
    xi: float = DEFAULT_XI
    n_bootstrap: int = 400
    n_permutations: int = 99
    standardize: bool | Mapping[str, bool] | None = None
    robust: bool = True
    noise: Mapping[str, float] | None = None
    smooth: Sequence[str] = ()
    random_state: int | None = 0
    device: str | torch.device = "auto"

    def fit(
        self,
        blocks: Mapping[str, Array],
        rotated_from: Mapping[str, int] = {},
        *,
        covariates: Variables | None = None,
        continuous: Sequence[str] = (),
        ids: Sequence[str] | None = None,
    ) -> Self:
        """Fit the named (n, p) `blocks`, whose rows are the same subjects.

        `covariates` are named columns that are regressed out of every block. Text is categorical,
        and so are few, repeated integers unless their column is in `continuous`. `ids` name the
        subjects in messages. For a block that consists of all principal components of a wider one,
        `rotated_from` gives the original number of traits, on which the noise distribution depends.
        """
        tensors = validate_blocks(blocks)
        self._validate_parameters(list(tensors))
        frames: dict[str, Any] = {name: x for name, x in blocks.items() if hasattr(x, "columns")}
        self._columns = {name: list(frame.columns) for name, frame in frames.items()}
        self._row_labels = {
            f"block '{name}'": x.iloc[:, :0] for name, x in frames.items() if hasattr(x, "iloc")
        }
        check_row_labels(self._row_labels | {"covariates": covariates})
        self._device = choose_working_device(self.device)
        self._seed = int(np.random.default_rng(self.random_state).integers(2**63))
        self._names, self._rotated_names = tuple(tensors), set(rotated_from)
        raw_blocks = [
            CenteredBlock(
                name=name,
                data=tensor,
                trait_count=rotated_from.get(name, 0),
                is_centered=(self.center, self.center_subjects),
                noise=(self.noise or {}).get(name),
                is_smooth=name in self.smooth,
            )
            for name, tensor in tensors.items()
        ]
        standardize = [
            self.standardize.get(name)
            if isinstance(self.standardize, Mapping)
            else self.standardize
            for name in tensors
        ]
        self._data = prepare_blocks(
            raw_blocks, covariates, standardize, self.robust, self._device, continuous
        )
        self._blocks, self._null_fits = self._data.blocks, dict[bool, list[NullFit]]()
        self.weights_ = self._data.weights.numpy(force=True)
        self.standardized_ = {
            name: transform.scales is not None
            for name, transform in zip(tensors, self._data.transforms, strict=True)
        }
        if ids is None and self._row_labels:
            ids = list(next(iter(self._row_labels.values())).index)

        # Every block gets the same seed, so that its signal does not depend on the block order.
        extractions = {
            block.name: extract_signal(
                block, decomposition, self.xi, self.n_bootstrap, self._make_generator()
            )
            for block, decomposition in zip(self._blocks, self._data.decompositions, strict=True)
        }
        self._signals = [signal for signal, _ in extractions.values()]
        self._components = reconstruct_components(self._blocks, find_scores(self._signals))

        self.ranks_, self.scores_, self.loadings_, self.diagnostics_ = {}, {}, {}, {}
        for collection, component in self._components.items():
            names = self._get_block_names(collection)
            self.ranks_[names] = component.scores.shape[1]
            self.scores_[names] = component.scores.numpy(force=True)
            self.loadings_[names] = {
                self._names[index]: self._data.restore_copies(index, loadings.T).T.numpy(force=True)
                for index, loadings in component.loadings.items()
            }
            self.diagnostics_[names] = compute_diagnostics(component, extractions)
        self.blocks_ = {
            block.name: summarize_block(block, self._signals[index], self._get_block_scores(index))
            for index, block in enumerate(self._blocks)
        }
        self.notes_ = [*self._data.describe_changes(standardize, ids), *self._describe_degeneracy()]
        for note in self.notes_:
            logger.warning("%s", note)
        return self

    def transform(
        self, blocks: Mapping[str, Array], covariates: Variables | None = None
    ) -> dict[Names, np.ndarray]:
        """Return the (m, r) scores of new subjects, by collection, on the scale of `scores_`.

        `blocks` and `covariates` need the columns of the fit. The scores are the least-squares
        coefficients on the loadings, with each block weighted by its inverse noise variance.
        """
        check_is_fitted(self)
        tensors = validate_blocks(blocks, min_subjects=1)
        if set(tensors) != set(self._names):
            raise InputError(f"blocks has {tuple(tensors)}, but the fit has {self._names}")
        check_row_labels({**blocks, "covariates": covariates})
        for name, columns in self._columns.items():
            if list(getattr(blocks[name], "columns", columns)) != columns:
                raise InputError(f"block '{name}' needs the columns of the fit, in the same order")
        data = self._data.transform_blocks([tensors[name] for name in self._names], covariates)
        scores = estimate_scores(data, [signal.noise for signal in self._signals], self._components)
        return {self._get_block_names(c): matrix.numpy(force=True) for c, matrix in scores.items()}

    def jackstraw(
        self,
        collection: Sequence[str],
        block: str,
        direction: int | None = None,
        alpha: float = 0.05,
    ) -> JackstrawResult:
        """Test which traits of `block` load on `collection`, or on one `direction` of it.

        Directions are indexed from 0. `alpha` is the family-wise error over the block's traits.
        For a shared collection whose rank is at chance level, every p-value is 1.
        """
        names = self._get_block_names(self._get_indices(collection))
        if block not in names:
            raise InputError(f"block '{block}' is not in the collection {names}")
        if names not in self.ranks_:
            raise InputError(f"the collection {names} has rank 0, so it cannot be tested")
        if direction is not None and not 0 <= direction < self.ranks_[names]:
            raise InputError(
                f"direction is {direction}; for {names} it must be from 0 to "
                f"{self.ranks_[names] - 1}"
            )
        return self._test_traits(block, [(names, direction)], alpha)[0]

    def run_all_jackstraws(self, block: str, alpha: float = 0.05) -> dict[TestKey, JackstrawResult]:
        """Run `jackstraw` for every collection and direction of `block`, on one null sample."""
        self._get_indices(block)
        keys = [
            (names, direction)
            for names, rank in self.ranks_.items()
            if block in names
            for direction in (None, *range(rank))
        ]
        return dict(zip(keys, self._test_traits(block, keys, alpha), strict=True)) if keys else {}

    def shares(self, of: Literal["parts", "signal"] = "parts") -> dict[str, dict[Names, float]]:
        """Return, by block and collection, the component's fraction of a sum of squares.

        Fractions of the `parts`, the components' sums of squares, add to one. Fractions of the
        `signal`, the sum of the components, do so only if the components are orthogonal.
        """
        if of not in ("parts", "signal"):
            raise InputError(f"of is '{of}'; it must be 'parts' or 'signal'")
        fractions = {}
        for index, name in enumerate(self._names):
            loadings = {c: x.loadings[index] for c, x in self._components.items() if index in c}
            squares = {self._get_block_names(c): float(x.norm()) ** 2 for c, x in loadings.items()}
            total = sum(squares.values())
            if of == "signal" and loadings:
                scores, matrix = self._get_block_scores(index), torch.cat([*loadings.values()], 1)
                total = float(((scores.T @ scores) * (matrix.T @ matrix)).sum())
            fractions[name] = {names: square / total for names, square in squares.items()}
        return fractions

    def chance_ranks(self, n_permutations: int = 20) -> dict[Names, np.ndarray]:
        """Return the (n_permutations,) ranks after permuting each block's subjects independently.

        Large signal spaces intersect by chance, so a shared rank is evidence only if it exceeds
        these. The keys are the collections with a nonzero rank in the fit or in any permutation.
        """
        return self._compute_null_ranks(n_permutations, flip_signs=False)

    def compute_rank_p_values(self) -> dict[Names, float]:
        """Return the p-value of each shared rank, corrected over all collections.

        It is the larger of those from `n_permutations` permutations and as many sign flips.
        """
        p_values = {names: 0.0 for names in self.ranks_ if len(names) > 1}
        for flip_signs in (False, True) if p_values else ():
            null_ranks = self._compute_null_ranks(self.n_permutations, flip_signs)
            collections = [names for names in null_ranks if len(names) > 1]
            results = compute_family_p_values(
                [np.array([self.ranks_.get(names, 0)]) for names in collections],
                [null_ranks[names] for names in collections],
            )
            for names, p_value in p_values.items():
                p_values[names] = max(p_value, float(results[collections.index(names)][0]))
        return p_values

    def compute_correlations(self) -> dict[Names, CanonicalCorrelations]:
        """Return the canonical correlations of each pair of blocks that both have a signal.

        Blocks share a direction only if their signals agree to within the noise. These
        correlations also measure weaker relations.
        """
        bases = {
            n: x.scores.basis for n, x in zip(self._names, self._signals, strict=True) if x.rank
        }
        results = compute_canonical_correlations(
            [*bases.values()], self._data.design_basis, self._seed
        )
        return dict(zip(combinations(bases, 2), results, strict=True))

    def compute_associations(self, outcomes: Variables) -> dict[str, Associations]:
        """Test every score, in the order of `scores_`, against each named column of `outcomes`.

        A column that is not numeric is categorical. Subjects with a missing value are omitted.
        """
        frame = convert_to_frame(outcomes, "outcomes", len(self.weights_))
        check_row_labels(self._row_labels | {"outcomes": outcomes})
        if not self._components:
            return {}
        scores = torch.cat([component.scores for component in self._components.values()], 1)
        design, weights = self._data.design, self._data.weights
        return {
            name: compute_associations(
                scores, frame[name], design, weights, frame.shape[1], self._seed
            )
            for name in frame
        }

    def compare(self, other: Self) -> dict[Names, dict[str, Agreement]]:
        """Return, by collection and block, the agreement of the loadings with the fit `other`.

        Both fits need the same traits in the same order. A collection that only one fit has is
        omitted, as is a block of principal components listed in `rotated_from`.
        """
        if set(self._names) != set(other._names):
            raise InputError(f"the fits have different blocks: {self._names} and {other._names}")
        agreements: dict[Names, dict[str, Agreement]] = {}
        for collection, component in self._components.items():
            names = self._get_block_names(collection)
            other_collection = other._get_indices(names)
            if other_collection not in other._components:
                continue
            null_fits = [
                other._get_null_fits(other.n_permutations, flip_signs)
                for flip_signs in (False, True)
                if len(names) > 1
            ]
            for name, loadings in zip(names, component.loadings.values(), strict=True):
                if name in self._rotated_names | other._rotated_names:
                    continue
                index = other._names.index(name)
                other_loadings = other._components[other_collection].loadings[index]
                if len(other_loadings) != len(loadings):
                    raise InputError(
                        f"block '{name}' has {len(loadings)} traits in one fit and "
                        f"{len(other_loadings)} in the other; both need the same traits"
                    )
                if self.standardized_[name] != other.standardized_[name]:
                    raise InputError(
                        f"block '{name}' is standardized in one fit only; set `standardize`"
                    )
                agreements.setdefault(names, {})[name] = compute_agreement(
                    loadings.to(other_loadings),
                    other_loadings,
                    min(fit.blocks_[name].loading_random_bound for fit in (self, other)),
                    other._blocks[index].data,
                    other._signals[index],
                    [
                        [fit.loadings.get((other_collection, index)) for fit in fits]
                        for fits in null_fits
                    ],
                )
        return agreements

    def _describe_degeneracy(self) -> Iterator[str]:
        """Yield a note for each block without noise, and each whose loadings are not unique."""
        for index, (name, summary) in enumerate(self.blocks_.items()):
            if (decomposition := self._data.decompositions[index]).is_noiseless:
                yield (
                    f"{name}: has rank {len(decomposition.values)} of a possible "
                    f"{summary.maximum_rank}, so it is treated as free of noise; remove any traits "
                    "or subjects that others determine"
                )
            if summary.final_rank < self._get_block_scores(index).shape[1]:
                yield (
                    f"{name}: its scores are linearly dependent, so its loadings are not unique; "
                    "those of minimum norm are used"
                )

    def _get_null_fits(self, count: int, flip_signs: bool) -> list[NullFit]:
        """Return the fits of the first `count` permutations or sign flips, which are cached."""
        fits = self._null_fits.setdefault(flip_signs, [])
        if seeds := range(self._seed + len(fits), self._seed + count):
            fit = partial(fit_randomized_blocks, self._signals, self._data.design_basis, flip_signs)
            fits += parallel_map(
                fit, seeds, "Flipping signs" if flip_signs else "Permuting subjects"
            )
        return fits[:count]

    def _compute_null_ranks(self, count: int, flip_signs: bool) -> dict[Names, np.ndarray]:
        ranks = [fit.ranks for fit in self._get_null_fits(count, flip_signs)]
        return {
            self._get_block_names(collection): np.array([x.get(collection, 0) for x in ranks], int)
            for collection in dict.fromkeys(chain(self._components, *ranks))
        }

    def _validate_parameters(self, names: list[str]) -> None:
        if not 0 < self.xi <= 0.5:
            raise InputError(f"xi is {self.xi}; it must be above 0 and at most 0.5")
        if self.n_bootstrap < MIN_BOOTSTRAP:
            raise InputError(f"n_bootstrap is {self.n_bootstrap}; the minimum is {MIN_BOOTSTRAP}")
        if self.n_permutations < MIN_PERMUTATIONS:
            raise InputError(
                f"n_permutations is {self.n_permutations}; the minimum is {MIN_PERMUTATIONS}"
            )
        if isinstance(self.standardize, Mapping) and (unknown := self.standardize.keys() - names):
            raise InputError(f"standardize: '{min(unknown)}' must be one of the blocks {names}")
        for name, level in (self.noise or {}).items():
            if name not in names or not 0 < level < math.inf:
                raise InputError(
                    f"noise: '{name}: {level}' must give one of the blocks {names} a level above 0"
                )
        for name in self.smooth:
            if name not in names or name in (self.noise or {}):
                raise InputError(
                    f"smooth: '{name}' must be one of the blocks {names}, with no `noise` given"
                )

    def _make_generator(self, device: str | torch.device = "cpu") -> torch.Generator:
        return torch.Generator(device).manual_seed(self._seed)

    def _get_block_names(self, collection: Collection) -> Names:
        return tuple(self._names[index] for index in collection)

    def _get_indices(self, names: Sequence[str]) -> Collection:
        names = [names] if isinstance(names, str) else names
        if unknown_names := [name for name in names if name not in self._names]:
            raise InputError(f"there is no block '{unknown_names[0]}' among {self._names}")
        return tuple(index for index, name in enumerate(self._names) if name in names)

    def _get_block_scores(self, index: int) -> torch.Tensor:
        """Return the (n, S) scores of all collections that contain block `index`."""
        scores = (component.scores for c, component in self._components.items() if index in c)
        return torch.cat([self._signals[index].vectors[:, :0], *scores], 1)

    def _test_traits(
        self, block: str, keys: Sequence[TestKey], alpha: float
    ) -> list[JackstrawResult]:
        if not 1e-4 <= alpha < 1:
            raise InputError(f"alpha is {alpha}; it must be at least 0.0001 and below 1")
        index = self._names.index(block)
        columns = [
            (names, direction)
            for names, rank in self.ranks_.items()
            if block in names
            for direction in range(rank)
        ]
        tests = [
            [j for j, column in enumerate(columns) if key in (column, (column[0], None))]
            for key in keys
        ]
        scores = self._get_block_scores(index)
        leverage = scores.new_tensor([1 / len(names) for names, _ in columns])
        data = self._data.restore_copies(index, self._blocks[index].data)
        signal, generator = self._signals[index], self._make_generator(self._device)
        covariate_rank = self._blocks[index].covariate_rank
        results = run_jackstraw(
            data, signal, scores, leverage, tests, alpha, generator, covariate_rank
        )
        p_values = self.compute_rank_p_values() if any(len(names) > 1 for names, _ in keys) else {}
        return [
            replace(
                result, p_values=np.ones(data.shape[1]), significant=np.zeros(data.shape[1], bool)
            )
            if p_values.get(names, 0) > SIGNIFICANCE_LEVEL
            else result
            for (names, _), result in zip(keys, results, strict=True)
        ]
