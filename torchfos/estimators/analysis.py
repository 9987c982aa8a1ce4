"""The whole statistical analysis of a cohort, from its blocks."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from torchfos.base.arrays import Array, as_tensor
from torchfos.base.chunking import Features, compute_weighted_sums
from torchfos.estimators.blocks.protocol import Block
from torchfos.estimators.blocks.tabular_block import TabularBlock
from torchfos.estimators.bootstrap import (
    BootstrapWeights,
    bootstrap_solution,
    compute_sign_stability,
)
from torchfos.estimators.classifier import DualSolution
from torchfos.estimators.cross_validation import PermutationTest, Predictions, cross_validate
from torchfos.estimators.final_fit import (
    FinalFit,
    build_classifier,
    compute_axis_weights,
    fit_final_model,
)
from torchfos.estimators.flda import DualFLDA
from torchfos.estimators.options import ClassifierOptions
from torchfos.estimators.penalty_grid import (
    GramMatrices,
    PenaltyGrid,
    PenaltyPath,
    compute_gram_matrices,
)
from torchfos.stats.covariates import Covariates
from torchfos.stats.design import Design
from torchfos.stats.folds import Fold, build_training_fold, draw_inner_folds, plan_folds
from torchfos.stats.options import ValidationOptions
from torchfos.stats.outcome import Outcome
from torchfos.stats.resampling import draw_permutations, is_testable

BASELINE_PENALTY = 0.01
"""For size alone and covariates alone: so few standardized features need no tuning."""


@dataclass(frozen=True)
class TuningSummary:
    """FLDA's leave-group-out error on the grid, for the final fit.

    `errors` and each block's `penalties` are (paths, steps) arrays. Errors are relative to the
    targets' variance, so 1 is chance. `epsilons` is per path, and `best_point` is (path, step).
    """

    errors: np.ndarray
    penalties: dict[str, np.ndarray]
    paths: list[PenaltyPath]
    epsilons: list[dict[str, float]]
    best_point: tuple[int, int]


@dataclass(frozen=True)
class VertexMaps:
    """Where features vary with the outcome, for a decision function of k projections.

    `pattern` is the (k, s) or (k, s, 3) change per standard deviation of each projection, and NaN
    outside the mask. `pattern_stability` is the (k, s) fraction of resamples that keep its sign.
    """

    pattern: torch.Tensor
    pattern_stability: torch.Tensor | None


@dataclass(frozen=True)
class Analysis[Metrics]:
    """The result of `analyze_blocks`. Only `fit.decision_function` has no single subject's data.

    `metrics` are the full model's, under nested validation. `fit` uses all subjects, or the
    training set of a fixed split. `direction_stability` is each block's (k, s) fraction of
    resamples in which the direction keeps its sign, or None without resamples. `is_testable` is
    False if the design leaves too few distinct permutations for a test.
    `training_predictions` are out-of-fold scores of the subjects of `fit`, which calibrate it.
    If there are several blocks, `single_block_directions` has the (axes, s, ...) direction of each
    one that lies on the surface, fitted alone, at an arbitrary scale.
    """

    metrics: Metrics
    predictions: Predictions
    folds: list[Fold]
    permutation_test: PermutationTest | None
    is_testable: bool
    single_block_metrics: Mapping[str, Metrics]
    size_metrics: Metrics | None
    covariate_metrics: Metrics | None
    fit: FinalFit
    tuning: TuningSummary
    direction_stability: Mapping[str, torch.Tensor | None]
    outcome: Outcome[Metrics]
    design: Design
    validation: ValidationOptions
    bootstrap_weights: BootstrapWeights
    training_predictions: Predictions
    single_block_directions: Mapping[str, torch.Tensor]

    def compute_vertex_maps(self, features: Features, mask: Array | None = None) -> VertexMaps:
        """Describe any (n, s) or (n, s, 3) `features` of these subjects, within an (s,) `mask`.

        For shape, pass the aligned vertices or their displacements instead of the momenta.
        """
        is_used = as_tensor(np.ones(features.shape[1]) if mask is None else mask).cpu() != 0
        weights = self.bootstrap_weights.patterns
        pattern = compute_weighted_sums(features, weights[:, 0])
        pattern[:, ~is_used] = torch.nan
        stability = compute_sign_stability(features, weights[:, 1:], pattern)
        return VertexMaps(pattern, stability)


def analyze_blocks[Metrics](
    blocks: Mapping[str, Block],
    outcome: Outcome[Metrics],
    design: Design | None = None,
    options: ClassifierOptions | None = None,
    validation: ValidationOptions | None = None,
    sizes: Array | None = None,
    device: torch.device | None = None,
) -> Analysis[Metrics]:
    """Validate, test and fit a model, tuning on `device`. The (n,) `sizes` are a baseline."""
    design, options = design or Design(), options or ClassifierOptions()
    validation = validation or ValidationOptions()
    folds, covariates = plan_folds(outcome, design, validation), design.covariates
    groups = design.encode_groups(len(outcome))
    train = folds[0].train if design.test is not None else np.ones(len(outcome), bool)
    final_fold = build_training_fold(train, covariates)

    grams = compute_gram_matrices(blocks, len(outcome))
    grid = PenaltyGrid(grams, options.penalties, final_fold, device)
    classifier = build_classifier(options.kind, outcome, groups, validation.seed)
    default_count = classifier.default_permutation_count
    permutations = _draw_seeded_permutations(outcome, design, validation, default_count)
    permuted_values = outcome.permute_values(permutations, covariates)
    is_tested = np.any([fold.test for fold in folds], 0)
    if not (can_test := is_testable(outcome.values[is_tested], permuted_values[is_tested])):
        permuted_values = permuted_values[:, :0]
    result = cross_validate(classifier, grid, [*folds, final_fold], groups, permuted_values)

    solution, single_block_metrics = result.solutions[-1], dict.fromkeys(blocks, result.metrics)
    single_block_directions = {}
    for name, block in blocks.items() if len(blocks) > 1 else ():
        block_grid = PenaltyGrid({name: grams[name]}, options.penalties, final_fold, device)
        block_result = cross_validate(classifier, block_grid, [*folds, final_fold], groups)
        single_block_metrics[name], alone = block_result.metrics, block_result.solutions[-1]
        if block.kind != "tabular":
            candidate = block_grid.get_candidates(alone.path_index)[name]
            single_block_directions[name] = _compute_direction(block, candidate, alone, solution)

    def validate_baseline(name: str, values: Array, nuisance: Covariates) -> Metrics:
        matrices = {name: GramMatrices.from_block(TabularBlock(values), name)}
        baseline_grid = PenaltyGrid(matrices, {name: BASELINE_PENALTY}, final_fold)
        baseline_folds = [replace(fold, covariates=nuisance) for fold in folds]
        return cross_validate(
            DualFLDA(outcome, groups), baseline_grid, baseline_folds, groups
        ).metrics

    size_metrics = None if sizes is None else validate_baseline("size", sizes, covariates)
    table = final_fold.residualizer.encoder.build_matrix(covariates, len(outcome))
    covariate_metrics = validate_baseline("covariates", table, Covariates()) if covariates else None

    training = result.predictions
    if design.test is not None:  # The test set must not calibrate the model.
        inner = draw_inner_folds(
            outcome, groups, final_fold, validation.fold_count, validation.seed
        )
        training = cross_validate(classifier, grid, inner, groups).predictions
    # Each repeat's models have fewer subjects than the final one, and their mean is more like it.
    matrix = final_fold.residualizer.matrix.numpy()
    calibration = outcome.fit_calibration(*training.average_repeats(), groups, matrix)
    fit = fit_final_model(classifier, blocks, grid, final_fold, solution, calibration)
    rngs = np.random.default_rng([validation.seed, 1]).spawn(validation.bootstrap_count)
    bootstrap_weights = bootstrap_solution(classifier, grid, final_fold, solution, groups, rngs)
    direction_stability = {
        name: compute_sign_stability(
            blocks[name].features,
            bootstrap_weights.duals[:, 1:],
            fit.decision_function.blocks[name].direction,
            partial(blocks[name].compute_direction, candidate=candidate),
        )
        for name, candidate in grid.get_candidates(solution.path_index).items()
    }
    variance = outcome.encode_targets(outcome.values, train)[train].var(0, correction=0).sum()
    return Analysis(
        metrics=result.metrics,
        predictions=result.predictions,
        folds=folds,
        permutation_test=result.permutation_test,
        is_testable=can_test,
        single_block_metrics=single_block_metrics,
        size_metrics=size_metrics,
        covariate_metrics=covariate_metrics,
        fit=fit,
        tuning=_summarize_tuning(grid, result.tuning_errors[-1], float(variance)),
        direction_stability=direction_stability,
        outcome=outcome,
        design=design,
        validation=validation,
        bootstrap_weights=bootstrap_weights,
        training_predictions=training,
        single_block_directions=single_block_directions,
    )


def _compute_direction(
    block: Block, candidate: int, alone: DualSolution, joint: DualSolution
) -> torch.Tensor:
    """Return the (axes, s, ...) direction of `block` fitted `alone`, on the axes of `joint`."""
    duals = alone.duals * alone.inverse_penalties[:, 0]
    if alone.axes is not None:
        duals = joint.rotate_to_axes(duals @ alone.axes.T)
    weights = duals @ compute_axis_weights(alone.score_function).T
    combinations = compute_weighted_sums(block.features, (weights - weights.mean(0)).cpu())
    return block.compute_direction(combinations, candidate)


def _draw_seeded_permutations(
    outcome: Outcome, design: Design, validation: ValidationOptions, default_count: int
) -> np.ndarray:
    count = default_count if validation.permutation_count is None else validation.permutation_count
    rng = np.random.default_rng([validation.seed, 0])
    return draw_permutations(outcome.value_indices, design, count, rng)


def _summarize_tuning(grid: PenaltyGrid, errors: torch.Tensor, variance: float) -> TuningSummary:
    penalties = 1 / (grid.training_size * grid.inverse_penalties.permute(2, 0, 1).numpy(force=True))
    return TuningSummary(
        errors.reshape(-1, grid.step_count).numpy(force=True) / variance,
        dict(zip(grid.blocks, penalties, strict=True)),
        grid.paths,
        [grid.get_epsilons(index) for index in range(len(grid.paths))],
        divmod(int(errors.nan_to_num(torch.inf).argmin()), grid.step_count),
    )
