"""Validation of the input blocks."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from torchfos.base.arrays import Array, as_tensor
from torchfos.base.errors import InputError

MAX_BLOCKS = 12  # the search visits 2^K collections
MAX_SHORT_DIMENSION = 20_000  # a block's cost is cubic in min(subjects, traits)
MIN_SUBJECTS = 3
MIN_BOOTSTRAP = 20  # fewer replicates have no 95th percentile
DEFAULT_XI = (3 - 5**0.5) / 2


def validate_blocks(
    blocks: Mapping[str, Array], min_subjects: int = MIN_SUBJECTS
) -> dict[str, torch.Tensor]:
    """Return each block as a finite (n, p) tensor; raise unless all have the same subjects."""
    if not isinstance(blocks, Mapping) or not blocks:
        raise InputError("DIVAS takes named blocks, such as {'FC': fc, 'SC': sc}")
    if len(blocks) > MAX_BLOCKS:
        raise InputError(f"there are {len(blocks)} blocks; DIVAS takes at most {MAX_BLOCKS}")
    tensors = {name: _validate_block(name, values, min_subjects) for name, values in blocks.items()}
    first_name, first_block = next(iter(tensors.items()))
    for name, block in tensors.items():
        if len(block) != len(first_block):
            raise InputError(
                f"block '{first_name}' has shape {tuple(first_block.shape)} and '{name}' has "
                f"{tuple(block.shape)}, but all need the same subjects as rows"
                + ("; is one transposed?" if set(first_block.shape) & set(block.shape) else "")
            )
    check_row_labels({f"block '{name}'": block for name, block in blocks.items()})
    return tensors


def check_row_labels(inputs: Mapping[str, Any]) -> None:
    """Raise if two data frames among `inputs` have different indexes, as rows pair by position.

    Each series in a mapping of columns is checked too.
    """
    columns = {
        f"{name} '{key}'": column
        for name, values in inputs.items()
        if isinstance(values, Mapping)
        for key, column in values.items()
    }
    indexes = {
        name: list(x.index) for name, x in {**inputs, **columns}.items() if hasattr(x, "iloc")
    }
    for name, next_name in pairwise(indexes):
        if indexes[name] != indexes[next_name]:
            raise InputError(
                f"the rows of {name} and {next_name} have different ids or a different order; "
                "align them first, with .loc"
            )


def _validate_block(name: str, values: Array, min_subjects: int) -> torch.Tensor:
    try:
        block = as_tensor(values if isinstance(values, torch.Tensor) else _to_float_array(values))
    except (TypeError, ValueError) as error:
        raise InputError(f"block '{name}' has non-numeric values: {error}") from None
    if not block.numel():
        raise InputError(f"block '{name}' is empty: its shape is {tuple(block.shape)}")
    if block.ndim != 2 or len(block) < min_subjects:
        raise InputError(
            f"block '{name}' has shape {tuple(block.shape)}; it needs subjects as rows, at least "
            f"{min_subjects}, and traits as columns"
        )
    if min(block.shape) > MAX_SHORT_DIMENSION:
        raise InputError(
            f"block '{name}' has shape {tuple(block.shape)}; the smaller dimension may be at most "
            f"{MAX_SHORT_DIMENSION:,}"
        )
    if not all(extreme.isfinite() for extreme in block.aminmax()):
        indices = (~block.isfinite()).nonzero()
        raise InputError(
            f"block '{name}' has {len(indices)} missing or infinite values, the first in row "
            f"{int(indices[0, 0])}, column {int(indices[0, 1])}; impute them or drop those traits"
        )
    return block


def _to_float_array(values: Array) -> np.ndarray:
    array = np.asarray(values)
    return array if array.dtype == np.float32 else array.astype(np.float64, copy=False)
