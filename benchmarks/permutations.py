"""Time the permutation test from Gram matrices: `python benchmarks/permutations.py`.

The grid is that of shape and one map. The baseline, in the same run, refits one fold of one
permutation at every point of the grid, and is scaled up to all of them.
"""

import argparse
import resource
import time

import numpy as np
import torch

from torchfos.estimators.cross_validation import cross_validate
from torchfos.estimators.flda import DualFLDA
from torchfos.estimators.penalty_grid import GramMatrices, PenaltyGrid
from torchfos.stats.covariates import Covariates
from torchfos.stats.design import Design
from torchfos.stats.folds import build_training_fold, plan_folds
from torchfos.stats.options import ValidationOptions
from torchfos.stats.outcome import BinaryOutcome
from torchfos.stats.resampling import draw_permutations


def compute_gram(features: torch.Tensor, decay: float) -> torch.Tensor:
    scaled = (features - features.mean(0)) * torch.arange(1.0, 1 + features.shape[1]) ** -decay
    return scaled @ scaled.T


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--subjects", type=int, default=484)
    parser.add_argument("--permutations", type=int, default=1000)
    parser.add_argument("--families", action="store_true", help="with groups and covariates")
    options = parser.parse_args()
    subject_count, rng = options.subjects, np.random.default_rng(0)
    labels = np.arange(subject_count) % 2 == 1
    shape, thickness = torch.from_numpy(rng.normal(size=(2, subject_count, 2000)))
    thickness[labels, :20] += 0.2
    blocks = {
        "shape": GramMatrices((compute_gram(shape, 0.5),), (np.nan,)),
        "map": GramMatrices(
            tuple(compute_gram(thickness, d) for d in (2, 1, 0.5, 0)), (1, 2, 3, 4)
        ),
    }
    design = Design()
    if options.families:
        covariates = Covariates(
            {"age": rng.normal(size=subject_count)}, {"sex": rng.random(subject_count) < 0.5}
        )
        design = Design(rng.integers(subject_count // 2, size=subject_count), covariates)

    start = time.perf_counter()
    outcome, groups = BinaryOutcome(labels), design.encode_groups(subject_count)
    folds = plan_folds(outcome, design, ValidationOptions())
    grid = PenaltyGrid(
        blocks, {}, build_training_fold(np.ones(subject_count, bool), design.covariates)
    )
    permutations = draw_permutations(outcome.strata, design, options.permutations, rng)
    permuted_values = outcome.permute_values(permutations, design.covariates)
    result = cross_validate(DualFLDA(outcome), grid, folds, groups, permuted_values)
    seconds = time.perf_counter() - start
    point_count = grid.inverse_penalties.shape[:2].numel()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"{len(folds)} folds x {point_count} points x {options.permutations} permutations")
    print(f"{seconds:.1f} s, peak {peak:.1f} GB; AUC {result.metrics.auc:.3f}")

    train = folds[0].train
    system = grid.build_kernels(0, grid.inverse_penalties[0, :1])[0, train][:, train] + torch.eye(
        train.sum()
    )
    start = time.perf_counter()
    for _ in range(5):
        torch.cholesky_inverse(torch.linalg.cholesky(system))
    refit_seconds = (time.perf_counter() - start) / 5
    print(
        f"refitting each: {refit_seconds * point_count * len(folds) * options.permutations:,.0f} s"
    )


if __name__ == "__main__":
    main()
