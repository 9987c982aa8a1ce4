"""Content hashes. Stored registrations and templates are found by them, so they never change."""

import hashlib

import numpy as np
from numpy.typing import ArrayLike


def hash_content(*inputs: str | ArrayLike) -> str:
    """Return 32 hexadecimal digits that change whenever any of the strings or arrays does."""
    digest = hashlib.sha256()
    for item in inputs:
        array = np.ascontiguousarray(item)
        digest.update(f"{array.dtype.str}{array.shape}".encode())
        digest.update(array.data)
    return digest.hexdigest()[:32]
