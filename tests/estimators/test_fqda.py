import numpy as np
import torch
from helpers.reference_flda import SPHERE, simulate_maps

from torchfos.estimators import fqda
from torchfos.estimators.blocks.map_block import MapBlock
from torchfos.estimators.penalty_grid import PenaltyGrid, compute_gram_matrices
from torchfos.estimators.tuning import tune_penalties
from torchfos.stats.covariates import Covariates
from torchfos.stats.folds import Fold
from torchfos.stats.outcome import BinaryOutcome


def test_padded_classes_equal_ridge_regressions_on_repeated_rows(monkeypatch):
    monkeypatch.setattr(fqda, "MAX_SYSTEM_ELEMENTS", 400)
    rng = np.random.default_rng(0)
    features, counts = rng.normal(size=(2, 14, 5)), rng.integers(3, size=14)
    labels = rng.random((5, 14)) < np.linspace(0.3, 0.7, 5)[:, None]
    inverse_penalties = rng.random((5, 3, 2))
    grams = torch.from_numpy(features @ features.mT)
    duals = fqda.solve_classes(grams, torch.from_numpy(inverse_penalties), labels, counts).numpy()
    for column, step, label in np.ndindex(5, 3, 2):
        table = np.hstack(features * np.sqrt(inverse_penalties[column, step])[:, None, None])
        rows = table.repeat(counts * (labels[column] == label), 0)
        system = rows.T @ rows / len(rows) + np.eye(10) / counts.sum()
        expected = np.linalg.solve(system, (2 * label - 1) * rows.mean(0))
        np.testing.assert_allclose(duals[column, step, :, label] @ table, expected, atol=1e-10)


def test_batched_permutations_equal_single_fits():
    rng, (maps, labels) = np.random.default_rng(0), simulate_maps()
    rows = np.arange(len(labels))
    fold = Fold(rows % 5 > 0, rows % 5 == 0, Covariates({"age": rng.normal(labels)}))
    blocks = {"first": MapBlock(SPHERE, maps), "second": MapBlock(SPHERE, maps**2)}
    grid = PenaltyGrid(compute_gram_matrices(blocks, len(labels)), {}, fold)
    values = np.column_stack([labels, *(rng.permutation(labels) for _ in range(5))])
    classifier = fqda.DualFQDA(outcome := BinaryOutcome(labels), rows, seed=0)

    def project_labels(columns):
        (tuning,) = tune_penalties(
            grid, [fold], rows, outcome.encode_targets(columns, fold.train), ""
        )
        return tuning, classifier.project_columns(grid, fold, tuning, columns)[..., 0]

    tuning, scores = project_labels(values)
    assert len((tuning.points // grid.step_count).unique()) > 2
    expected = torch.cat([project_labels(column[:, None])[1] for column in values.T], 1)
    torch.testing.assert_close(scores, expected)
    calibrated = classifier.solve_fold(grid, fold, tuning).scores
    torch.testing.assert_close(calibrated / calibrated.norm(), scores[:, 0] / scores[:, 0].norm())
