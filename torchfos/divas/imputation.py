"""Low-rank imputation of missing values.

Trait means would shrink an incomplete subject's scores in one block only, and so rotate a shared
direction out of the perturbation bounds.
"""

import torch

from torchfos.divas.signal_extraction import CenteredBlock, decompose_block

MAX_ITERATIONS = 12
TOLERANCE = 0.02  # on the largest change of an imputed value, in standard deviations of its trait


def impute_missing_values(values: torch.Tensor) -> torch.Tensor:
    """Return the (n, p) `values` with each NaN replaced by its prediction from the block's signal.

    Every trait must vary. The signal is the singular value decomposition, with each value s above
    the noise's bulk edge e shrunk to s - e^2 / s, so that artifacts of earlier iterations decay.
    """
    is_missing, means = values.isnan(), values.nanmean(0)
    scales = (values - means).square().nanmean(0).sqrt()
    data = ((values - means) / scales).nan_to_num()
    edge_factor = 1 + (min(data.shape) / max(data.shape)) ** 0.5
    for _ in range(MAX_ITERATIONS):
        centered = data - data.mean(0)
        svd = decompose_block(CenteredBlock("", centered, data.shape[1], (True, False)))
        basis = svd.vectors[:, : svd.initial_rank]
        shrinkage = 1 - (edge_factor * svd.sigma / svd.values[: svd.initial_rank]) ** 2
        changes = (basis * shrinkage @ (basis.T @ centered) - centered)[is_missing]
        data[is_missing] += changes
        if changes.abs().max() < TOLERANCE:
            break
    return torch.where(is_missing, data * scales + means, values)
