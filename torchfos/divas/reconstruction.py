"""The regressions of the blocks on scores, for the loadings, and on loadings, for new scores."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from torchfos.divas.search import Collection
from torchfos.divas.signal_extraction import CenteredBlock
from torchfos.divas.subspaces import RANK_TOLERANCE


@dataclass(frozen=True)
class JointComponent:
    """The variation of one collection; in block k it is `scores @ loadings[k].T`.

    Attributes
    ----------
    scores : (n, r) orthonormal, in order of decreasing variance
    loadings : (p, r) for each member, in the block's unit
    """

    scores: torch.Tensor
    loadings: dict[int, torch.Tensor]


def reconstruct_components(
    blocks: Sequence[CenteredBlock], scores_by_collection: dict[Collection, torch.Tensor]
) -> dict[Collection, JointComponent]:
    """Order each collection's directions, and regress each block on all of its scores jointly.

    A direction's sign makes its largest loading in the first member positive. Linearly dependent
    scores get the loadings of minimum norm.
    """
    components = {}
    for collection, scores in scores_by_collection.items():
        products = (blocks[block].data.T @ scores for block in collection)
        scatter = torch.stack([product.T @ product for product in products]).sum(0)
        rotation = torch.linalg.eigh(scatter).eigenvectors.flip(1)
        components[collection] = JointComponent(scores @ rotation, {})

    for index, block in enumerate(blocks):
        block_components = [components[c] for c in components if index in c]
        if not block_components:
            continue
        scores = torch.cat([component.scores for component in block_components], 1)
        loadings = block.data.T @ torch.linalg.pinv(scores, rtol=RANK_TOLERANCE).T
        ranks = [component.scores.shape[1] for component in block_components]
        for component, columns in zip(block_components, loadings.split(ranks, 1), strict=True):
            component.loadings[index] = columns

    for collection, component in components.items():
        loadings = component.loadings[collection[0]]
        signs = torch.where(loadings.amax(0) < -loadings.amin(0), -1, 1)
        for matrix in (component.scores, *component.loadings.values()):
            matrix *= signs
    return components


def estimate_scores(
    blocks: Sequence[torch.Tensor],
    noise_levels: Sequence[float],
    components: dict[Collection, JointComponent],
) -> dict[Collection, torch.Tensor]:
    """Regress the (m, p) preprocessed `blocks` of new subjects on the loadings of `components`."""
    ranks = [component.scores.shape[1] for component in components.values()]
    columns = dict(zip(components, torch.arange(sum(ranks)).split(ranks), strict=True))
    gram = blocks[0].new_zeros(sum(ranks), sum(ranks))
    products = blocks[0].new_zeros(len(blocks[0]), sum(ranks))
    for index, (block, noise) in enumerate(zip(blocks, noise_levels, strict=True)):
        if collections := [collection for collection in components if index in collection]:
            loadings = torch.cat([components[c].loadings[index] for c in collections], 1) / noise
            indices = torch.cat([columns[collection] for collection in collections])
            gram[indices[:, None], indices] += loadings.T @ loadings
            products[:, indices] += block @ loadings / noise
    scales = gram.diagonal().rsqrt()
    inverse = torch.linalg.pinv(scales[:, None] * gram * scales, hermitian=True)
    scores = (products * scales) @ inverse * scales
    return {collection: scores[:, indices] for collection, indices in columns.items()}
