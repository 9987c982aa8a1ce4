"""The joint preparation of all blocks, which alternates preprocessing and outlier weighting."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from torchfos.base.errors import InputError
from torchfos.base.formatting import format_count, format_list
from torchfos.base.parallel import parallel_map
from torchfos.divas.outcomes import (
    Variables,
    convert_to_frame,
    find_coded_columns,
    split_covariates,
)
from torchfos.divas.outliers import compute_weight_factors
from torchfos.divas.preprocessing import BlockTransform, has_unlike_scales, preprocess_block
from torchfos.divas.signal_extraction import CenteredBlock, Decomposition, decompose_block
from torchfos.divas.subspaces import compute_left_svd
from torchfos.divas.validation import MIN_SUBJECTS
from torchfos.stats.covariates import CovariateEncoder

MAX_WEIGHTING_ITERATIONS = 8


@dataclass(frozen=True)
class PreparedBlocks:
    """Preprocessed blocks, each with its transform and its decomposition.

    Attributes
    ----------
    weights : (n,) subject weights in (0, 1]
    encoder : of the covariates, if there are any
    design : (n, q) the intercept and the covariates; q is 0 if neither is removed
    design_basis : (n, rank) an orthonormal basis of the weighted design
    """

    blocks: Sequence[CenteredBlock]
    transforms: Sequence[BlockTransform]
    decompositions: Sequence[Decomposition]
    weights: torch.Tensor
    encoder: CovariateEncoder | None
    design: torch.Tensor
    design_basis: torch.Tensor

    def restore_copies(self, index: int, values: torch.Tensor) -> torch.Tensor:
        """Undo, on (..., p) `values`, the down-scaling of the duplicate traits of block `index`."""
        copy_counts = self.transforms[index].copy_counts
        return values * copy_counts.sqrt() if copy_counts.max() > 1 else values

    def transform_blocks(
        self, blocks: Sequence[torch.Tensor], covariates: Variables | None
    ) -> list[torch.Tensor]:
        """Preprocess the (m, p) `blocks` of new subjects, who have the `covariates` of the fit."""
        subject_count = len(blocks[0])
        design = self.design.new_ones(subject_count, self.design.shape[1])
        if (self.encoder is None) != (covariates is None):
            raise InputError("covariates must be given if, and only if, they were given to `fit`")
        if self.encoder and covariates is not None:
            frame = convert_to_frame(covariates, "covariates", subject_count)
            columns = split_covariates(frame, dict(self.encoder.levels))
            design = self.encoder.build_matrix(columns, subject_count).to(design)
            for name, values in columns.categorical.items():
                levels = {level for column, level in self.encoder.levels if column == name}
                if levels and (unknown := set(np.asarray(values).tolist()) - levels):
                    raise InputError(f"covariate '{name}': the fit had no level '{min(unknown)}'")
        for fitted, block in zip(self.blocks, blocks, strict=True):
            if block.shape[1] != fitted.data.shape[1]:
                raise InputError(
                    f"block '{fitted.name}' has {block.shape[1]} traits, but the fit has "
                    f"{fitted.data.shape[1]}"
                )
        return [t.transform_block(x, design) for t, x in zip(self.transforms, blocks, strict=True)]

    def describe_changes(
        self, standardize: Sequence[bool | None], ids: Sequence[str] | None
    ) -> list[str]:
        """Describe what was changed by default, given the requested `standardize` of each block."""
        notes = []
        for block, transform, choice in zip(self.blocks, self.transforms, standardize, strict=True):
            if choice is None and transform.scales is not None:
                notes.append(
                    f"{block.name}: standardized, as the standard deviations of its traits range "
                    f"from {transform.scales.min():.3g} to {transform.scales.max():.3g}"
                )
            if copy_count := round(float((1 - 1 / transform.copy_counts).sum())):
                notes.append(
                    f"{block.name}: {format_count(copy_count, 'duplicate trait')} counted once"
                )
        if rows := self.weights.argsort()[: int((self.weights < 1).sum())].tolist():
            names = [
                f"{f'row {row}' if ids is None else ids[row]} ({self.weights[row]:.2g})"
                for row in rows
            ]
            notes.append(
                f"down-weighted {format_count(len(rows), 'outlying subject')}, who would "
                f"otherwise form a direction: {format_list(names)}"
            )
        return notes


def prepare_blocks(
    raw_blocks: Sequence[CenteredBlock],
    covariates: Variables | None,
    standardize: Sequence[bool | None],
    is_robust: bool,
    device: torch.device,
    continuous: Collection[str] = (),
) -> PreparedBlocks:
    """Remove `covariates` from `raw_blocks`, and scale their traits.

    A block whose entry of `standardize` is None is standardized if its scales are unlike. If
    `is_robust`, outlying subjects are down-weighted and duplicate traits count once. Covariates
    named in `continuous` are never treated as codes.
    """
    subject_count = len(raw_blocks[0].data)
    weights = torch.ones(subject_count, dtype=torch.float64, device=device)
    encoder, design = None, weights[:, None][:, : raw_blocks[0].is_centered[0]]
    if covariates is not None:
        frame = convert_to_frame(covariates, "covariates", subject_count)
        columns = split_covariates(frame, find_coded_columns(frame, continuous))
        encoder = CovariateEncoder.fit(columns, np.ones(subject_count, bool))
        design = encoder.build_matrix(columns, subject_count).to(weights)
        covariate_rank = len(compute_left_svd(design)[1]) - 1
        if subject_count - covariate_rank < MIN_SUBJECTS:
            raise InputError(
                f"covariates take {covariate_rank} degrees of freedom from {subject_count} "
                "subjects, which leaves too few; remove a covariate with many levels"
            )
        raw_blocks = [
            replace(block, covariate_rank=covariate_rank, is_centered=(True, block.is_centered[1]))
            for block in raw_blocks
        ]

    def prepare_block(index: int) -> tuple[CenteredBlock, BlockTransform, Decomposition]:
        return _prepare_block(raw_blocks[index], design, weights, standardize[index], is_robust)

    for iteration in range(MAX_WEIGHTING_ITERATIONS + 1):
        results = parallel_map(prepare_block, range(len(raw_blocks)))
        if not is_robust or iteration == MAX_WEIGHTING_ITERATIONS:
            break
        factors = torch.stack([compute_weight_factors(block, svd) for block, _, svd in results])
        if factors.min() == 1:
            break
        weights = weights * factors.amin(0)
        results.clear()  # Free the blocks before they are recomputed.
    blocks, transforms, decompositions = zip(*results, strict=True)
    design_basis = compute_left_svd(weights[:, None] * design)[0]
    return PreparedBlocks(
        blocks, transforms, decompositions, weights, encoder, design, design_basis
    )


def needs_standardization(values: torch.Tensor) -> bool:
    """Return whether a fit would standardize the (n, p) float64 block `values` by default."""
    block = CenteredBlock("", values, 0, (True, False))
    weights = values.new_ones(len(values))
    return _prepare_block(block, weights[:, None], weights, None, False)[1].scales is not None


def _prepare_block(
    raw_block: CenteredBlock,
    design: torch.Tensor,
    weights: torch.Tensor,
    standardize: bool | None,
    count_copies: bool,
) -> tuple[CenteredBlock, BlockTransform, Decomposition]:
    block, transform = preprocess_block(raw_block, design, weights, bool(standardize), count_copies)
    if not block.data.any():
        cause = "constant" + (" or explained by the covariates" if block.covariate_rank else "")
        raise InputError(f"block '{block.name}' has no variance: all of its traits are {cause}")
    decomposition = decompose_block(block)
    # Surfaces, principal components and blocks with a given noise level have a single unit.
    has_single_unit = block.is_smooth or block.noise or raw_block.trait_count
    is_automatic = standardize is None and block.is_centered[0] and not has_single_unit
    if is_automatic and has_unlike_scales(block, decomposition):
        return _prepare_block(raw_block, design, weights, True, count_copies)
    return block, transform, decomposition
