"""Arrays with a row per subject. Large ones are memory-mapped from a temporary file."""

import math
import os
import sys
import tempfile
from collections.abc import Sequence

import numpy as np
import torch

from torchfos.base.errors import InputError

MAX_BYTES_IN_MEMORY = 2**29


def allocate_rows(row_count: int, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Return an uninitialized (row_count, *shape) tensor."""
    byte_count = row_count * math.prod(shape) * dtype.itemsize
    if byte_count <= MAX_BYTES_IN_MEMORY:
        return torch.empty(row_count, *shape, dtype=dtype)
    with tempfile.TemporaryFile() as file:
        try:
            if sys.platform == "linux":  # Otherwise a full disk causes SIGBUS at a later write.
                os.posix_fallocate(file.fileno(), 0, byte_count)
            memory = np.memmap(file, np.uint8, "w+", shape=byte_count)
        except OSError as error:
            raise InputError(
                f"{row_count:,} subjects need another {byte_count / 1e9:,.1f} GB in "
                f"{tempfile.gettempdir()} ({error.strerror}); set TMPDIR to a larger directory"
            ) from None
    return torch.from_numpy(memory).view(dtype).view(row_count, *shape)


def take_rows(values: torch.Tensor, rows: np.ndarray) -> torch.Tensor:
    """Return `values[rows]`: a view if the rows are consecutive, and otherwise a copy."""
    if len(rows) and (np.diff(rows) == 1).all():
        return values[rows[0] : rows[-1] + 1]
    result = allocate_rows(len(rows), values.shape[1:], values.dtype)
    return torch.index_select(values, 0, torch.from_numpy(rows.copy()), out=result)
