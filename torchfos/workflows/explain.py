"""Explanations of scores, and the reference subject that a model stores for them."""

from collections.abc import Mapping

import numpy as np
import torch
lazy from scipy.special import erf, ndtri

from torchfos.base.chunking import compute_weighted_sums, iterate_rows, project_features
from torchfos.base.errors import InputError
from torchfos.base.hashing import hash_content
from torchfos.estimators.attribution import attribute_scores
from torchfos.estimators.blocks.protocol import Block
from torchfos.estimators.decision_function import DecisionFunction, FittedBlock
from torchfos.mesh.geometry import compute_vertex_areas
from torchfos.results.explanation import Explanation
from torchfos.store.model import BlockReference, ModelParameters
from torchfos.workflows.blocks import SHAPE
from torchfos.workflows.features import SubjectFeatures
from torchfos.workflows.longitudinal import RegisteredPeople, get_scans
from torchfos.workflows.registered_cohort import RegisteredCohort

_MAX_Z_SCORE = 8.0


def explain_subjects(model: ModelParameters, subjects: SubjectFeatures) -> Explanation:
    """Split the subjects' scores, against the exact means if the model has them."""
    blocks = model.classifier.blocks
    means = {name: block.mean for name, block in blocks.items()}
    if not any(len(mean[mean.isfinite()].unique()) > 1 for mean in means.values()):
        if not model.references:
            raise InputError(
                "this model of format 1 was saved again, which removed the means that an "
                "explanation needs; load the original model or its run directory"
            )
        means = {name: reference.mean for name, reference in model.references.items()}
    attribution = attribute_scores(model.classifier, subjects.features, subjects.covariates, means)
    atypicality = {}
    for name, reference in model.references.items():
        values = _measure_deviations(
            name, blocks[name], subjects.features[name], subjects.registered, reference.mean
        )
        z_scores = (values - reference.center) / reference.spread
        if blocks[name].kind == "tabular":  # The z-score of the same percentile of |z|.
            z_scores = ndtri(erf(np.abs(z_scores) / np.sqrt(2)))
        atypicality[name] = z_scores.clip(-_MAX_Z_SCORE, _MAX_Z_SCORE)
    ids = subjects.registered.ids
    return Explanation(**vars(attribution), ids=ids, atypicality=atypicality, classes=model.classes)


def build_references(
    function: DecisionFunction,
    blocks: Mapping[str, Block],
    registered: RegisteredCohort,
    is_training: np.ndarray,
) -> dict[str, BlockReference]:
    """Return each block's resampled mean, and the distribution of the deviations from it."""
    references = {}
    for name, fitted in function.blocks.items():
        features = torch.as_tensor(blocks[name].features)
        weights = _draw_mean_weights(fitted, features, is_training)
        mean = compute_weighted_sums(features, weights[:, None])[0]
        values = _measure_deviations(name, fitted, features, registered, mean)[is_training]
        if fitted.kind == "map":  # A new subject's variance is (n + 1) / (n - 1) of a member's.
            values = values + np.log((len(values) + 1) / (len(values) - 1)) / 2
        references[name] = BlockReference(
            mean, float(values.mean()), float(values.std(ddof=1)) or 1
        )
    return references


def _draw_mean_weights(
    block: FittedBlock, features: torch.Tensor, is_training: np.ndarray
) -> torch.Tensor:
    """Return (n,) weights (1 + e) / n of a mean that has the exact mean's projections.

    The standard normal e add as much error as sampling does, in every spatial frequency, so that
    the difference of two such means does not give the subject that only one includes. The seed is
    the exact mean, which a saved model lacks.
    """
    rng = np.random.default_rng(int(hash_content(block.mean.numpy()), 16))
    noise = torch.from_numpy(rng.standard_normal(count := int(is_training.sum())))
    projections = project_features(features, block.coef)[is_training]
    left, values, _ = torch.linalg.svd(projections - projections.mean(0), full_matrices=False)
    basis = left[:, values > 1e-9 * values[0]]
    noise = noise - noise.mean() - basis @ (basis.T @ noise)
    weights = torch.zeros(len(features), dtype=torch.float64)
    weights[is_training] = (1 + noise) / count
    return weights


def _measure_deviations(
    name: str,
    block: FittedBlock,
    features: torch.Tensor,
    registered: RegisteredCohort,
    mean: torch.Tensor,
) -> np.ndarray:
    """Return (m,) nearly normal statistics: a tabular value, or the log of an RMS distance.

    A map is compared with `mean`, a surface with the template, and its slope with no change.
    """
    if block.kind == "tabular":
        return features[:, 0].numpy()
    if name == SHAPE:
        table = get_scans(registered).require_shapes().table
        distances = table.initial_distance[table.status == "ok"].to_numpy(float)
        if isinstance(registered, RegisteredPeople):
            distances = registered.people.average_values(distances)
        return np.log(distances.clip(min=1e-30))
    weights = compute_vertex_areas(registered.template).double()
    if block.kind == "shape" and isinstance(registered, RegisteredPeople):
        squares = registered.compute_vertex_slopes().square().sum(2).double() @ weights
    else:
        is_used = (block.coef != 0).any(0)
        weights = weights[is_used]
        chunks = [
            (rows - mean)[:, is_used].square() @ weights for _, rows in iterate_rows(features)
        ]
        squares = torch.cat(chunks)
    return (squares / weights.sum()).nan_to_num().clamp(min=1e-60).log().numpy() / 2
