"""Nested cross-validation and its permutation test, from Gram matrices alone."""

from dataclasses import dataclass

import numpy as np
import torch

from torchfos.base.chunking import iterate_chunks
from torchfos.base.progress import track_progress
from torchfos.estimators.classifier import DualClassifier, DualSolution
from torchfos.estimators.penalty_grid import PenaltyGrid
from torchfos.estimators.tuning import tune_penalties
from torchfos.stats.folds import Fold
from torchfos.stats.resampling import compute_p_values

MAX_DUAL_ELEMENTS = 2**25


@dataclass(frozen=True)
class Predictions:
    """Out-of-fold scores, with one row per tested subject and repeat. Indices count from 0.

    `score` is (rows,), or (rows, K) for K > 2 classes.
    """

    subject: np.ndarray
    repeat: np.ndarray
    fold: np.ndarray
    score: np.ndarray

    @property
    def test_set(self) -> np.ndarray:
        """The (rows,) indices of the test sets."""
        return self.repeat * (self.fold.max() + 1) + self.fold

    def average_repeats(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the tested subjects in order, and the mean of each one's scores."""
        subjects, indices, counts = np.unique(self.subject, return_inverse=True, return_counts=True)
        sums = np.zeros((len(subjects), *self.score.shape[1:]))
        np.add.at(sums, indices, self.score)
        return subjects, (sums.T / counts).T


@dataclass(frozen=True)
class PermutationTest:
    """The mean AUC or correlation of the tested folds, and its (permutations,) `null` values.

    With more than two classes, `pair_p_values` are corrected for the number of pairs.
    """

    p_value: float
    observed: float
    null: np.ndarray
    pair_p_values: tuple[float, ...] = ()


@dataclass(frozen=True)
class CrossValidationResult[Metrics]:
    """`solutions` and the (points,) `tuning_errors` have one entry per fold."""

    metrics: Metrics
    predictions: Predictions
    permutation_test: PermutationTest | None
    solutions: list[DualSolution]
    tuning_errors: list[torch.Tensor]


def cross_validate[Metrics](
    classifier: DualClassifier[Metrics],
    grid: PenaltyGrid,
    folds: list[Fold],
    groups: np.ndarray,
    permuted_values: np.ndarray | None = None,
) -> CrossValidationResult[Metrics]:
    """Tune and fit in each fold, and score its test set if it has one.

    The permutation test repeats this for each column of the (n, p) `permuted_values`. Sites
    are weighted by `Outcome.count_pairs`, and other test sets equally. Within a test set, its
    statistic weights the groups equally: they are what is permuted.
    """
    outcome, repeat_count = classifier.outcome, classifier.tested_repeat_count or len(folds)
    columns = outcome.values[:, None]
    if permuted_values is not None:
        columns = np.column_stack([columns, permuted_values])
    solutions, tuning_errors, statistics = [], [], []
    row_weights = 1 / np.bincount(groups)[groups, None]
    has_sites = any(fold.site for fold in folds)
    task = f"Validation: {', '.join(grid.blocks)}"
    tested = [fold for fold in folds if fold.test.any() and fold.repeat < repeat_count]
    untested = set(folds).difference(tested)
    column_size = len(tested) * outcome.encode_targets(outcome.values, folds[-1].train).numel()
    for batch in iterate_chunks(columns.shape[1], column_size, MAX_DUAL_ELEMENTS):
        values, fold_statistics, fold_weights = columns[:, batch], [], []
        targets = outcome.encode_targets(values, folds[-1].train).contiguous()
        batch_folds = tested if batch.start else folds
        tunings = tune_penalties(grid, batch_folds, groups, targets, task, untested)
        pairs = zip(batch_folds, tunings, strict=True)
        for fold, tuning in track_progress(pairs, f"{task}, scoring", len(batch_folds)):
            if batch.start == 0:
                solutions.append(classifier.solve_fold(grid, fold, tuning))
                tuning_errors.append(tuning.errors)
            if columns.shape[1] > 1 and fold not in untested:
                projections = classifier.project_columns(grid, fold, tuning, values)
                fold_statistics.append(
                    outcome.compute_statistics(
                        projections, values, fold.test, fold.residualizer, row_weights[fold.test]
                    )
                )
                fold_weights.append(outcome.count_pairs(values[fold.test]))
        if fold_statistics:
            # A permutation with no statistic in any fold gets the maximum, which is conservative.
            weights = np.array(fold_weights) if has_sites else None
            means = np.ma.average(np.ma.masked_invalid(fold_statistics), 0, weights)
            statistics.append(np.ma.filled(means, 1))

    scored_folds = [fold for fold in folds if fold.test.any()]
    test_sets = [
        (np.flatnonzero(fold.test), solution.scores[fold.test].numpy(force=True))
        for fold, solution in zip(folds, solutions, strict=True)
        if fold.test.any()
    ]
    sizes = [len(subjects) for subjects, _ in test_sets]
    predictions = Predictions(
        np.concatenate([subjects for subjects, _ in test_sets]),
        np.repeat([fold.repeat for fold in scored_folds], sizes),
        np.repeat([fold.index for fold in scored_folds], sizes),
        np.concatenate([scores for _, scores in test_sets]),
    )
    residualizers = [fold.residualizer for fold in scored_folds]
    metrics = outcome.compute_metrics(
        test_sets, groups, is_weighted=has_sites, residualizers=residualizers
    )
    test = _build_permutation_test(np.concatenate(statistics)) if statistics else None
    return CrossValidationResult(metrics, predictions, test, solutions, tuning_errors)


def _build_permutation_test(statistics: np.ndarray) -> PermutationTest:
    """Test the mean of (1 + p, c) `statistics`, and each column against the maximum of all c."""
    table, pair_p_values = torch.from_numpy(statistics), []
    observed, null = table.mean(1).tensor_split([1])
    if table.shape[1] > 1:  # Standardized, or the pair of the smallest classes sets the maximum.
        z_scores = (table - table.mean(0)) / table.std(0).clamp(min=1e-9)
        pair_p_values = compute_p_values(z_scores[0], z_scores[1:].amax(1)).tolist()
    p_value = float(compute_p_values(observed, null))
    return PermutationTest(p_value, float(observed), null.numpy(), tuple(pair_p_values))
