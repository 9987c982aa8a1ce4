"""The simulations of Appendix B of Lila et al. 2024, on any mesh.

A map is a sum of Laplace-Beltrami eigenfunctions v_j with independent normal scores of standard
deviation sigma_j, plus strength x mu in the positive class. With unequal covariances, the negative
class has the sigma_j in reverse order.
"""

import itertools
from collections.abc import Iterator
from typing import Annotated, Literal, NamedTuple

import numpy as np
import pandas as pd
import torch
from pydantic import Field
from scipy.sparse.csgraph import connected_components

from torchfos.base.progress import track_progress
from torchfos.base.sparse_cholesky import SparseCholesky
from torchfos.config.schema import NonNegative, Positive, Section, StudyPath
from torchfos.estimators.blocks.map_block import MapBlock
from torchfos.evaluation.baselines import LINEAR_METHODS, METHODS, select_best_candidate
from torchfos.evaluation.split_features import Predictor, SplitFeatures
from torchfos.evaluation.splits import Split
from torchfos.mesh.fem import build_mass_matrix, extract_fem_submesh, to_scipy
from torchfos.mesh.spectrum import compute_spectrum
from torchfos.mesh.surface import Surface
from torchfos.stats.design import Design
from torchfos.stats.metrics import compute_aucs
from torchfos.stats.outcome import BinaryOutcome

BAYES = "Bayes"

type CovarianceMode = Literal["equal", "unequal"]
type TrainingSize = Annotated[int, Field(ge=8, le=10_000)]  # The dual solvers hold n x n matrices.
type RepeatCount = Annotated[int, Field(ge=0, le=10_000)]


class SimulationConfig(Section):
    """The keys of `configs/appendix-b.yaml`, which explains them."""

    mesh: StudyPath
    output: StudyPath
    sizes: Annotated[tuple[TrainingSize, ...], Field(min_length=1)] = (128, 256, 512, 1024)
    strengths: Annotated[tuple[Positive, ...], Field(min_length=1)] = (0.2, 0.4, 0.6)
    covariances: Annotated[tuple[CovarianceMode, ...], Field(min_length=1)] = ("equal", "unequal")
    test_size: Annotated[int, Field(ge=8, le=100_000)] = 20_000
    repeats: Annotated[RepeatCount, Field(ge=1)] = 50
    fewer_repeats: dict[Literal[*METHODS], RepeatCount] = Field(default_factory=dict)  # type: ignore[valid-type]
    modes: Annotated[int, Field(ge=1, le=1000)] = 40
    spread_decay: NonNegative = 0.5
    mean_decay: NonNegative = 1.5
    separation: Positive = 2.5
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0


class MethodResult(NamedTuple):
    """A test AUC, and the estimation error of a linear method under equal covariances."""

    method: str
    auc: float
    error: float = np.nan


class MapSimulator:
    """Simulates maps on a mesh.

    `eigenfunctions` are the lowest (modes, s) that are not constant. `deviations` are the (modes,)
    sigma_j, and `mean` is mu in that basis.
    """

    def __init__(self, surface: Surface, config: SimulationConfig) -> None:
        surface = extract_fem_submesh(surface)[0]
        self.config, self._mass = config, to_scipy(build_mass_matrix(surface))
        component_count = connected_components(self._mass)[0]
        functions = compute_spectrum(surface, component_count + config.modes)[1][component_count:]
        self.eigenfunctions = functions.numpy()
        indices = np.arange(1.0, config.modes + 1)
        self.deviations, mean = indices**-config.spread_decay, indices**-config.mean_decay
        self.mean = mean * config.separation / np.linalg.norm(mean / self.deviations)
        # For each inner product T, the (s, modes) map from vertex values to factor coordinates.
        block = MapBlock(surface, functions)
        coefs = (block.compute_coef(functions, index) for index in range(len(block.epsilons)))
        self._embeddings = [
            torch.linalg.solve(torch.linalg.cholesky(coef @ functions.T), coef).T.numpy()
            for coef in (functions, *coefs)
        ]
        self._mass_factor = SparseCholesky(self._mass)

    def run_repeat(
        self, covariances: CovarianceMode, strength: float, size: int, repeat: int
    ) -> Iterator[MethodResult]:
        """Yield the result of the Bayes classifier and of each method, on `size` training rows."""
        config = self.config
        # The settings share their random numbers, so that their differences are paired.
        rng = np.random.default_rng([config.seed, repeat])
        row_count = config.test_size + 2 * size
        test, validation, train = np.split(np.arange(row_count), [-2 * size, -size])
        probes = np.arange(row_count, row_count + 1 + self.eigenfunctions.shape[1])
        classes = np.arange(probes[-1] + 1) % 2
        labels = classes == 1
        means = np.stack([0 * self.mean, strength * self.mean])
        stds = np.stack([self.deviations[:: 1 if covariances == "equal" else -1], self.deviations])
        scores = rng.standard_normal((row_count, config.modes))
        scores = scores * stds[classes[:row_count]] + means[classes[:row_count]]

        distances = np.square((scores[test, None] - means) / stds).sum(2)
        bayes_auc = compute_aucs(distances[:, 0] - distances[:, 1], labels[test])
        yield MethodResult(BAYES, float(bayes_auc))
        predictors, split = [self._build_predictor(scores)], Split(train, validation, test)
        features = SplitFeatures(predictors, BinaryOutcome(labels), Design(), split, repeat)
        for method in METHODS:
            if repeat < config.fewer_repeats.get(method, config.repeats):
                scorer = select_best_candidate(method, features, validation, labels[validation])
                error = np.nan
                if method in LINEAR_METHODS and covariances == "equal":
                    responses = scorer(probes)
                    error = self.compute_error(method, responses[1:] - responses[0])
                yield MethodResult(method, float(compute_aucs(scorer(test), labels[test])), error)

    def compute_error(self, method: str, coef: np.ndarray) -> float:
        """Return |beta - beta0|^2 in L2, both of unit norm, for the scores x @ `coef`."""
        # The functional methods score the integral of x beta. The paper takes the others' weights
        # as the vertex values of beta.
        is_functional = method not in ("lasso", "ridge")
        estimate = self._mass_factor.solve(coef[:, None])[:, 0] if is_functional else coef
        directions = np.stack([estimate, self.mean / self.deviations**2 @ self.eigenfunctions])
        products = directions @ self._mass @ directions.T
        return 2 - 2 * products[0, 1] / np.sqrt(products[0, 0] * products[1, 1])

    def _build_predictor(self, scores: np.ndarray) -> Predictor:
        """Append probe rows that identify a linear scorer: 0, and an impulse at each vertex."""
        row_count, vertex_count = len(scores), self.eigenfunctions.shape[1]
        padded = np.pad(scores, [(0, 1 + vertex_count), (0, 0)])

        def read_values(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
            impulses = rows[:, None] == row_count + 1 + columns
            return padded[rows] @ self.eigenfunctions[:, columns] + impulses

        euclidean, *smooth = (
            np.vstack([padded[: row_count + 1] @ (self.eigenfunctions @ embedding), embedding])
            for embedding in self._embeddings
        )
        return Predictor(read_values, vertex_count, euclidean, tuple(smooth))


def simulate_repeats(surface: Surface, config: SimulationConfig) -> Iterator[pd.DataFrame]:
    """Yield each repeat's results: one row for each setting and method."""
    simulator = MapSimulator(surface, config)
    columns = ["covariances", "strength", "size", "repeat", *MethodResult._fields]
    settings = list(itertools.product(config.covariances, config.strengths, config.sizes))
    for repeat in range(config.repeats):
        rows = [
            (*setting, repeat, *result)
            for setting in track_progress(settings, f"Repeat {repeat + 1}", len(settings))
            for result in simulator.run_repeat(*setting, repeat)
        ]
        yield pd.DataFrame(rows, columns=columns).dropna(axis=1, how="all")
