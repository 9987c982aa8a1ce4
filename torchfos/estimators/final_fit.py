"""From a dual solution to a decision function."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch

from torchfos.base.chunking import compute_weighted_sums, project_features
from torchfos.base.errors import InputError
from torchfos.estimators.blocks.protocol import Block
from torchfos.estimators.classifier import DualClassifier, DualSolution
from torchfos.estimators.decision_function import DecisionFunction, FittedBlock
from torchfos.estimators.flda import DualFLDA
from torchfos.estimators.fqda import DualFQDA
from torchfos.estimators.objective import ConvergenceInfo
from torchfos.estimators.options import ClassifierKind
from torchfos.estimators.penalty_grid import PenaltyGrid
from torchfos.stats.calibration import Calibration
from torchfos.stats.folds import Fold
from torchfos.stats.outcome import BinaryOutcome, Outcome
from torchfos.stats.quadratic_form import QuadraticForm


@dataclass(frozen=True)
class FinalFit:
    """A decision function, and how it was fitted.

    `penalties` has a value per block for each of the k projections.
    `scores` are optimistic for the training subjects. FQDA has no `convergence`.
    `candidates` has the index of each block's chosen Gram matrix.
    """

    decision_function: DecisionFunction
    penalties: Mapping[str, tuple[float, ...]]
    epsilons: Mapping[str, float]
    scores: torch.Tensor
    convergence: ConvergenceInfo | None
    candidates: Mapping[str, int]


def build_classifier(
    kind: ClassifierKind, outcome: Outcome, groups: np.ndarray, seed: int
) -> DualClassifier:
    if kind == "flda":
        return DualFLDA(outcome, groups)
    if not isinstance(outcome, BinaryOutcome):
        raise InputError("model.kind: fqda needs exactly two classes; use flda")
    return DualFQDA(outcome, groups, seed)


def compute_axis_weights(score_function: QuadraticForm) -> torch.Tensor:
    """Return the (axes, k) combinations of the projections along which a model is drawn.

    With K > 2 classes, each projection is a discriminant axis. Otherwise the one axis is the
    score's gradient at the mean subject, which also combines the two directions of FQDA.
    """
    linear = score_function.linear
    return linear[None] if linear.ndim == 1 else torch.eye(linear.shape[1]).to(linear)


def fit_final_model(
    classifier: DualClassifier,
    blocks: Mapping[str, Block],
    grid: PenaltyGrid,
    fold: Fold,
    solution: DualSolution,
    calibration: Calibration | None = None,
) -> FinalFit:
    """Convert the `solution` of `fold` to directions on the features of `blocks`."""
    fields, convergence = classifier.compute_fields(blocks, grid, fold, solution)
    residualizer, mean_weights = fold.residualizer, torch.from_numpy(fold.train / fold.train.sum())
    fitted_blocks, projections = {}, []
    for name, block in blocks.items():
        projections.append(project_features(block.features, fields[name].coef))
        mean = compute_weighted_sums(block.features, mean_weights[:, None])[0]
        projection_std = residualizer(projections[-1])[fold.train].std(0)
        fitted_blocks[name] = FittedBlock(block.kind, mean, *fields[name], projection_std)
    total, score_function = torch.stack(projections).sum(0), solution.score_function
    effects = residualizer.fit_effects(total) - solution.shared_effects.cpu()
    function = DecisionFunction(
        fitted_blocks,
        residualizer.encoder,
        effects,
        score_function,
        solution.log_scales,
        calibration,
    )
    penalties = 1 / (grid.training_size * solution.inverse_penalties.T)  # (blocks, k)
    return FinalFit(
        function,
        dict(zip(blocks, map(tuple, penalties.tolist()), strict=True)),
        grid.get_epsilons(solution.path_index),
        score_function(function.adjust_projections(total, residualizer.matrix)),
        convergence,
        grid.get_candidates(solution.path_index),
    )
