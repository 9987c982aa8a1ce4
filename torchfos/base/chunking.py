"""Products with features that may be too large to hold in float64, or in memory at all."""

import math
from collections.abc import Iterator

import numpy as np
import torch

type Features = torch.Tensor | np.ndarray
"""(n, ...) values, one row per subject; a memory-mapped array is read in chunks."""

CHUNK_ELEMENT_COUNT = 2**21


def iterate_chunks(
    item_count: int, item_size: int, max_element_count: int = CHUNK_ELEMENT_COUNT
) -> Iterator[slice]:
    """Yield slices of `item_count` items that each hold about `max_element_count` elements."""
    step = max(1, max_element_count // max(1, item_size))
    return (slice(start, min(start + step, item_count)) for start in range(0, item_count, step))


def to_float64(values: Features) -> torch.Tensor:
    """Return a float64 copy on the CPU."""
    if isinstance(values, torch.Tensor):
        return values.detach().to("cpu", torch.float64, copy=True)
    return torch.from_numpy(np.array(values, np.float64, order="C"))


def iterate_rows(features: Features) -> Iterator[tuple[slice, torch.Tensor]]:
    """Yield successive subjects as flat float64 rows."""
    for subjects in iterate_chunks(len(features), math.prod(features.shape[1:])):
        yield subjects, to_float64(features[subjects]).flatten(1)


def compute_weighted_sums(features: Features, weights: torch.Tensor) -> torch.Tensor:
    """Return (k, ...) sums of the subjects with (n, k) weights; NaN where a value is missing."""
    total = torch.zeros(weights.shape[1], math.prod(features.shape[1:]), dtype=torch.float64)
    for subjects, values in iterate_rows(features):
        total.addmm_(weights[subjects].T, values)
    return total.reshape(-1, *features.shape[1:])


def project_features(features: Features, coef: torch.Tensor) -> torch.Tensor:
    """Return (n, k) inner products with (k, ...) `coef`, ignoring features where it is 0."""
    coef = coef.flatten(1)
    unused = (coef == 0).all(0)
    # Small results between the chunks' allocations would keep the heap from reusing them.
    projections = coef.new_empty(len(features), len(coef))
    for subjects, values in iterate_rows(features):
        projections[subjects] = values.masked_fill_(unused, 0) @ coef.T
    return projections


def compute_inner_products(
    left: torch.Tensor, right: torch.Tensor, device: torch.device, *, center_right: bool = True
) -> torch.Tensor:
    """Return the (n, m) float64 products of (n, ...) `left` and (m, ...) `right`, on the CPU.

    They are computed on `device`, after centering `left` and, with `center_right`, `right`.
    """
    is_square, left, right = left is right, left.flatten(1), right.flatten(1)
    total = torch.zeros(len(left), len(right), dtype=torch.float64, device=device)

    def center_columns(columns: torch.Tensor) -> torch.Tensor:
        columns = columns.to(device)
        columns = columns - columns[0]  # Equal rows are then centered to exactly 0.
        return columns.sub_(columns.mean(0))

    # Short float32 sums, added up in float64, keep both speed and accuracy.
    for span in iterate_chunks(left.shape[1], 1, 4096):
        rows, columns = center_columns(left[:, span]), right[:, span]
        if center_right:
            columns = rows if is_square else center_columns(columns)
        total += rows @ columns.T
    return total.cpu()


def compute_centered_gram(
    features: torch.Tensor, transformed: torch.Tensor, device: torch.device
) -> torch.Tensor:
    """Return the (n, n) Gram matrix of `features`, given their images under a symmetric map."""
    products = compute_inner_products(features, transformed, device)
    return (products + products.T) / 2
