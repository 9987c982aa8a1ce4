"""Filtering of a block's subjects and traits, imputation, and rotation to principal components."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
lazy import pandas as pd
lazy import torch

from torchfos.base.errors import InputError
from torchfos.base.formatting import format_list
from torchfos.config.divas import BlockSettings
from torchfos.workflows.divas.block_sources import BlockData
lazy from torchfos.divas.imputation import impute_missing_values
lazy from torchfos.divas.preparation import needs_standardization
lazy from torchfos.divas.subspaces import compute_left_svd

MIN_CODED_TRAITS = 5  # fewer traits can be equal by chance


def find_invalid_subjects(block: BlockData, settings: BlockSettings) -> np.ndarray:
    """Return why each row of `block` cannot be used; empty for a valid row."""
    values, reasons = block.values, np.full(len(block.values), "", object)
    if block.surface or settings.plink:  # These have their own quality control.
        return reasons
    is_missing = np.isnan(values)
    is_usable = is_missing.mean(0) <= settings.max_missing
    is_sparse = is_missing[:, is_usable].sum(1) > settings.max_subject_missing * is_usable.sum()
    # A constant row is a code for missing data if it is outside the range of the other rows.
    row_minima = np.fmin.reduce(values, 1)
    is_constant = row_minima == np.fmax.reduce(values, 1)
    if (
        is_constant.any()
        and 2 * is_constant.sum() < len(values)
        and values.shape[1] >= MIN_CODED_TRAITS
    ):
        minima, maxima = np.fmin.reduce(values[~is_constant]), np.fmax.reduce(values[~is_constant])
        for row in np.flatnonzero(is_constant):
            if ((row_minima[row] < minima) | (row_minima[row] > maxima)).mean() > 0.5:
                reasons[row] = f"every value is {row_minima[row]:g}"
    reasons[is_sparse] = f"lacks over {settings.max_subject_missing:.0%} of the traits"
    return reasons


def find_repeated_traits(blocks: dict[str, BlockData]) -> dict[str, dict[int, str]]:
    """Return, by block and column, the earlier block that has a trait of the same name and values.

    Such a trait, as eTIV in each FreeSurfer table, would be shared by construction. A block that
    mostly repeats others is taken to be intended, and is not filtered.
    """
    originals: dict[tuple[str, bytes], str] = {}
    repeats = {}
    for name, block in blocks.items():
        keys = list(
            zip(block.traits["trait"], map(np.ndarray.tobytes, block.values.T), strict=True)
        )
        sources = {index: originals[key] for index, key in enumerate(keys) if key in originals}
        repeats[name] = sources if 2 * len(sources) < len(keys) else {}
        originals = dict.fromkeys(keys, name) | originals
    return repeats


def drop_traits(
    block: BlockData,
    sample_rows: list[slice],
    settings: BlockSettings,
    path: Path,
    repeats: dict[int, str],
) -> BlockData:
    """Drop the traits that are mostly missing or nearly constant in any of `sample_rows`.

    So are the columns in `repeats`, which maps each to the block that it repeats.
    All samples retain the same traits, so that their loadings can be compared.
    """
    reasons = np.full(block.values.shape[1], "", object)
    reasons[list(repeats)] = [f"also in {name}" for name in repeats.values()]
    for rows in reversed(sample_rows):
        values = block.values[rows]
        is_missing = np.isnan(values)
        if settings.min_variance:
            variance = np.ma.masked_array(values, is_missing).var(0, ddof=1).filled(0)
            reasons[variance < settings.min_variance] = f"variance below {settings.min_variance:g}"
        minimum, maximum = np.fmin.reduce(values), np.fmax.reduce(values)
        # Standardizing would amplify a range that is only rounding error.
        reasons[~(maximum - minimum > 1e-12 * abs(maximum))] = "constant"
        is_sparse = is_missing.mean(0) > settings.max_missing
        reasons[is_sparse] = f"missing in over {settings.max_missing:.0%} of subjects"
    is_kept = reasons == ""
    dropped = [
        *block.dropped,
        *zip(block.traits["trait"][~is_kept], reasons[~is_kept], strict=True),
    ]
    if not is_kept.any():
        counts = Counter(reason for _, reason in dropped)
        causes = format_list([f"{reason} ({count:,})" for reason, count in counts.items()])
        raise InputError(f"{path}: the block is empty, as all traits are dropped: {causes}")
    values = block.values if is_kept.all() else block.values[:, is_kept]
    traits = block.traits[is_kept].reset_index(drop=True)
    return replace(block, values=values, traits=traits, dropped=dropped)


def preprocess_sample(block: BlockData, rows: slice, settings: BlockSettings) -> BlockData:
    """Impute the `rows` of `block` on their own, then weight or rotate their traits."""
    values = block.values[rows].astype(np.float64)
    is_missing = np.isnan(values)
    if settings.plink:
        np.copyto(values, values.mean(0, where=~is_missing), where=is_missing)
    elif is_missing.any():
        values = impute_missing_values(torch.from_numpy(values)).numpy()
    if block.surface:
        values *= block.traits["weight"].to_numpy()
    if settings.standardize or settings.pca:
        values -= values.mean(0)
    if not settings.pca:
        return replace(block, values=values)
    # The fit standardizes all other blocks.
    is_automatic = settings.standardize is None and not settings.noise
    if settings.standardize or (is_automatic and needs_standardization(torch.from_numpy(values))):
        values /= np.sqrt(np.einsum("ij,ij->j", values, values) / (len(values) - 1))
    vectors, singular_values = compute_left_svd(torch.from_numpy(values))
    names = [f"PC{index + 1}" for index in range(len(singular_values))]
    return BlockData((vectors * singular_values).numpy(), pd.DataFrame({"trait": names}))
