"""An exact additive split of scores among features and covariates.

With a reference r, a subject's k projections are p = (sum_v coef_v (x_v - r_v) - z E + d) / scale,
where d is the reference's own projection. The score p'Qp + l.p + c equals c + (Qp + l).p, so the
weights w = (Qp + l) / scale give vertex v the part w.coef_v (x_v - r_v).

For FLDA Q = 0, and a part depends on its own feature alone. For FQDA the parts are the Shapley
values of the quadratic: each interaction is divided equally between its two features.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch

from torchfos.base.chunking import iterate_chunks, project_features, to_float64
from torchfos.estimators.covariate_adjustment import compute_scales
from torchfos.estimators.decision_function import DecisionFunction
from torchfos.stats.covariates import Covariates


@dataclass(frozen=True, eq=False)
class Attribution:
    """The parts of m subjects' `scores`. For K > 2 classes, each array ends in an axis of K.

    `scores` = `intercept` + the sum of `covariates` + the sum of `blocks`.

    Attributes
    ----------
    scores, intercept : (m,) arrays
        The intercept is the score of the mean subject at the covariates' means.
    covariates, blocks : dict of (m,) arrays
    vertices : dict of (m, s) arrays
        For each block on the surface, parts that sum to its entry in `blocks`.
    """

    scores: np.ndarray
    intercept: np.ndarray
    covariates: dict[str, np.ndarray]
    blocks: dict[str, np.ndarray]
    vertices: dict[str, np.ndarray]


def attribute_scores(
    function: DecisionFunction,
    features: Mapping[str, torch.Tensor],
    covariates: Covariates,
    references: Mapping[str, torch.Tensor],
) -> Attribution:
    """Split the scores of (m, ...) `features` by their difference from each block's reference."""
    projections, form = function.compute_projections(features, covariates), function.score_function
    scores, (subject_count, axis_count) = form(projections), projections.shape
    matrix = function.encoder.build_matrix(covariates, subject_count)
    weights = (projections @ form.quadratic + form.linear[..., None, :]).movedim(-2, 0)
    weights = weights.reshape(subject_count, -1, axis_count).mT  # (m, k, scores per subject)
    if function.log_scales is not None:
        weights = weights / compute_scales(matrix, function.log_scales)[..., None]

    def weight_projections(values: torch.Tensor) -> np.ndarray:
        """Convert (m, ..., k) parts of the projections to parts of the scores."""
        parts = values.reshape(subject_count, -1, axis_count) @ weights
        return parts.reshape(*values.shape[:-1], *scores.shape[1:]).numpy()

    blocks, vertices, offset = {}, {}, -function.effects[0]
    for name, block in function.blocks.items():
        coef, reference = block.coef.flatten(1), references[name].double()
        offset = offset + project_features(reference[None], block.coef)[0]
        parts = torch.empty(subject_count, len(reference), axis_count, dtype=torch.float64)
        for rows in iterate_chunks(subject_count, coef.numel()):
            differences = (to_float64(features[name][rows]) - reference).flatten(1)
            products = differences.masked_fill_((coef == 0).all(0), 0)[..., None] * coef.T
            parts[rows] = products.reshape(len(products), len(reference), -1, axis_count).sum(2)
        blocks[name] = weight_projections(parts.sum(1))
        if block.kind != "tabular":
            vertices[name] = weight_projections(parts)
    encoder, effects = function.encoder, -matrix[:, 1:, None] * function.effects[1:]
    names = [*encoder.numeric_names, *(name for name, _ in encoder.levels)]
    names += [name for name, knots in encoder.knots.items() for _ in knots[2:]]
    covariate_parts = {
        name: weight_projections(effects[:, [column == name for column in names]].sum(1))
        for name in dict.fromkeys(names)
    }
    intercept = form.constant.numpy() + weight_projections(offset.expand(subject_count, -1))
    return Attribution(scores.numpy(), intercept, covariate_parts, blocks, vertices)
